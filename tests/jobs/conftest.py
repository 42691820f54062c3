import json

import pytest

from qatkit.cli import main
from tests.jobs import samples


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Return a function that runs ``qatkit`` in an empty folder, and gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return stopped.value.code, json.loads(out) if "--json" in arguments and out else out, err

    return run


@pytest.fixture
def colours(tmp_path):
    (tmp_path / "net.py").write_text(samples.NETWORK)
    samples.photos(tmp_path / "photos")
