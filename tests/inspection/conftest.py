import pytest

from qatkit.cli import main


@pytest.fixture
def run(capfd, monkeypatch):
    def run(*arguments, columns=80):
        monkeypatch.setenv("COLUMNS", str(columns))
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(["inspect", *map(str, arguments)])
        return stop.value.code, *capfd.readouterr()

    return run
