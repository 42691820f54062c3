import os
import re
import subprocess
import sys
import warnings

import onnx
import pytest

import qatkit
from qatkit.cli import main
from qatkit.jobs import demo
from qatkit.jobs.scoring import sessions
from qatkit.support.errors import warn


@pytest.mark.slow
def test_demo_reports_the_files_that_it_wrote(tmp_path):
    folder = tmp_path / "new" / "[files]"
    command = [sys.executable, "-c", "from qatkit.cli import main; main()", "demo", "--output", str(folder)]
    run = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert (run.returncode, run.stderr) == (0, "")
    assert str(folder) in run.stdout
    assert "4 integer layers, 0 float" in " ".join(run.stdout.split())

    floats, int8, rounded, trained = (float(found) for found in re.findall(r"([\d.]+)%", run.stdout))
    assert min(floats, int8, trained) >= 97.5
    assert abs(floats - int8) <= 0.5
    assert rounded < floats - 2 and trained > floats - 1
    assert len(re.findall(r"[\d.]+ ms", run.stdout)) == 3

    files = [folder / name for name in demo.FILES.values()]
    assert sorted(folder.iterdir()) == files
    _, test = demo.load_digits()
    first_seeds = [float(found) for found in re.findall(r"% │ +([\d.]+)", run.stdout)]
    for path, accuracy in zip(files, [*first_seeds[:2], first_seeds[3]], strict=True):
        (logits,) = sessions.open_session(path)({"input": test.images}).values()
        right = logits.argmax(1) == test.labels
        assert 100 * right.float().mean().item() == pytest.approx(accuracy, abs=0.25)
    ratio = files[0].stat().st_size / files[1].stat().st_size
    assert ratio > 3.3
    assert f"{ratio:.1f}x smaller" in run.stdout
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(files[1]).graph.node}


def test_a_refusal_is_one_line(monkeypatch, capsys):
    def refuse():
        raise qatkit.QuantizationError("no data;\ngive it some")

    monkeypatch.setattr(demo, "load_digits", refuse)
    with pytest.raises(SystemExit) as stopped:
        main(["demo"])
    assert stopped.value.code == 1
    assert capsys.readouterr().err == "error: no data; give it some\n"


def test_a_warning_is_shown_once_and_the_converter_s_log_is_off(monkeypatch, capsys):
    def repeat():
        for message in ("an op is in float", "a layer is too", "an op is in float"):
            with warnings.catch_warnings(action="default"):
                warn(message)
        raise qatkit.QuantizationError(f"level {os.environ['TF_CPP_MIN_LOG_LEVEL']}")

    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)
    monkeypatch.setattr(demo, "load_digits", repeat)
    with pytest.raises(SystemExit):
        main(["demo"])
    assert capsys.readouterr().err == "warning: an op is in float\nwarning: a layer is too\nerror: level 2\n"


def test_a_folder_that_cannot_be_made_is_one_line(tmp_path, capsys):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit) as stopped:
        main(["demo", "--output", str(tmp_path / "file" / "folder")])
    assert stopped.value.code == 1
    out, err = capsys.readouterr()
    assert out == ""
    assert err.startswith("error: ")
    assert err.count("\n") == 1
