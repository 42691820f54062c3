"""What the machine and other runs can do to a run: none of it costs the user a file."""

import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import types
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import qatkit
from qatkit.jobs import demo, shortages, training
from qatkit.jobs.checkpoint import Checkpoint
from qatkit.jobs.scoring import sessions
from qatkit.support import files
from qatkit.support.errors import explained
from tests.jobs.samples import COLOURS, left_behind
from tests.support import file_size_limit


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def test_a_second_run_to_the_same_output_is_refused(command, colours, monkeypatch):
    def meanwhile(*_):
        second.extend(command(*COLOURS))
        raise KeyboardInterrupt

    second = []
    monkeypatch.setattr(sessions, "export_float", meanwhile)
    assert (command(*COLOURS)[0], left_behind()) == (130, {"out.checkpoint.safetensors"})
    assert (second[0], second[2].split(";")[0]) == (1, "error: another run is writing out.onnx")


def test_a_killed_run_blocks_no_other_and_its_files_are_cleared(command, colours, monkeypatch):
    holder = "import filelock, os; held = filelock.FileLock('.out.qatkit.lock').acquire(); os._exit(9)"
    subprocess.run([sys.executable, "-c", holder])
    Path(".out.qatkit/float").mkdir(parents=True)
    assert left_behind() == {".out.qatkit", ".out.qatkit.lock"}
    monkeypatch.setattr(sessions, "export_float", raising(qatkit.QuantizationError("got this far")))
    assert (command(*COLOURS, "--json")[1]["error"], left_behind()) == ("got this far", set())


def test_a_checkpoint_that_appears_during_a_run_is_left_alone(tmp_path):
    checkpoint = Checkpoint(tmp_path / "out.onnx", resume=False)
    checkpoint.path.write_text("theirs")
    with pytest.raises(qatkit.QuantizationError, match="another run's"):
        checkpoint.write({})
    checkpoint.delete()
    assert checkpoint.path.read_text() == "theirs"


@pytest.mark.parametrize(
    ("owner", "name"),
    [(sessions, "export_float"), (qatkit, "export"), (qatkit, "report")],
    ids=["float", "quantized", "report"],
)
@pytest.mark.slow
def test_running_out_of_room_is_one_line_and_keeps_the_old_files(command, colours, monkeypatch, owner, name):
    def cramped(*given):
        with file_size_limit(1000):
            return real(*given)

    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, cramped)
    old = {"out.onnx", "page.html"}
    for file in old:
        Path(file).write_text("old")
    status, result, err = command(*COLOURS, "--steps", 0, "--report", "page.html", "--json")
    assert (status, result["verified"], left_behind()) == (1, False, old)
    assert err.splitlines()[-1] == f"error: {result['error']}"
    assert result["error"].startswith("could not write") and ".out.qatkit" not in result["error"]
    assert "File too large; raise the limit" in result["error"]
    assert {Path(file).read_text() for file in old} == {"old"}


@pytest.mark.slow
def test_a_checkpoint_that_cannot_be_written_does_not_cost_the_run(command, colours, monkeypatch):
    def cramped(*given, **options):
        with file_size_limit(1000):
            real(*given, **options)

    real = Checkpoint.write
    monkeypatch.setattr(Checkpoint, "write", cramped)
    status, _, err = command(*COLOURS, "--steps", 1)
    assert (status, left_behind()) == (0, {"out.onnx"})
    assert re.search("warning: could not write .*File too large.*the run goes on", err)


def test_a_checkpoint_leaves_room_for_the_output_unless_the_run_stops(tmp_path):
    checkpoint = Checkpoint(tmp_path / "out.onnx", resume=False)
    checkpoint.reserve = 2 * shutil.disk_usage(tmp_path).total
    with pytest.warns(qatkit.QuantizationWarning, match="no room for the output"):
        checkpoint.write({"step": torch.ones(1)})
    assert not checkpoint.path.exists()
    checkpoint.write({"step": torch.ones(1)}, stopping=True)
    assert checkpoint.path.exists()


def test_a_disk_too_small_for_the_codes_is_refused_before_training(command, colours, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=100))
    monkeypatch.setattr(training, "train", raising(AssertionError("it trained")))
    status, result, _ = command(*COLOURS, "--json")
    assert (status, left_behind()) == (1, set())
    assert "free some space" in result["error"]


def test_scratch_folders_of_killed_processes_go_and_those_in_use_stay(tmp_path):
    with files.scratch(tmp_path) as living:
        (living / "codes").touch()
        killed = shutil.copytree(living.parent, f"{living.parent}-killed")  # Nobody holds the copy's lock.
        with files.scratch(tmp_path):
            assert (living / "codes").exists() and not Path(killed).exists()
    assert not list(tmp_path.iterdir())


def test_a_sealed_file_replaces_only_one_that_nobody_has_edited(tmp_path):
    path = tmp_path / "Modelfile"
    for text in ("first", "second"):
        files.write(path, files.sealed(text))
    path.write_bytes(edited := path.read_bytes() + b" and mine")
    with pytest.warns(qatkit.QuantizationWarning, match="was kept"):
        files.write(path, files.sealed("third"))
    assert path.read_bytes() == edited and edited.endswith(b"second and mine")


def test_a_demo_that_fails_keeps_the_old_files(command, monkeypatch):
    monkeypatch.setattr(demo, "_train", lambda model, *_, **__: model.eval())
    monkeypatch.setattr(demo, "export_float", lambda _, __, path: path.write_text("new"))
    monkeypatch.setattr(qatkit, "prepare", raising(OSError(errno.ENOSPC, "no room")))
    Path("float.onnx").write_text("old")
    status, _, err = command("demo", "--output", ".")
    assert (status, left_behind(), Path("float.onnx").read_text()) == (1, {"float.onnx"}, "old")
    assert err == "error: could not write a file: No space left on device; free some space on its disk\n"


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        OSError(errno.ENOMEM, "no memory"),
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."),
        Exception("[ONNXRuntimeError] : 6 : RUNTIME_EXCEPTION : std::bad_alloc"),
    ],
)
def test_out_of_memory_is_itself_inside_any_other_error(error):
    refused = pytest.raises(qatkit.QuantizationError, match=r"^out of memory \(.*\); take less$")
    with refused, shortages.named("outer"), shortages.named("take less"), explained("the model rejected batch 0"):
        raise error


def test_no_room_for_temporary_files_is_not_blamed_on_the_model(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    refused = pytest.raises(qatkit.QuantizationError, match=r"^could not write a temporary file; .*TMPDIR")
    with refused, shortages.named(""), explained("could not trace the model"), file_size_limit(0):
        tempfile.gettempdir()


@pytest.mark.parametrize("place", ["model", "image"])
def test_out_of_memory_is_the_json_error(command, colours, monkeypatch, place):
    if place == "model":
        monkeypatch.setattr(torch.nn.Linear, "forward", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    else:
        monkeypatch.setattr(Image, "open", raising(MemoryError()))
    status, result, err = command(*COLOURS, "--json")
    assert (status, left_behind(), "warning" in err) == (1, set(), False)
    assert result["error"].startswith("out of memory")
    assert "--batch-size" in result["error"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_nothing_is_open_or_mapped_when_it_is_renamed_or_deleted(command, colours, monkeypatch, tmp_path):
    """Windows refuses that. A runtime's session counts as holding its file, as it does where it maps the weights."""

    def strict(function):
        def call(*paths, **options):
            held = Path("/proc/self/maps").read_text()
            held += " ".join([*opened.values(), *map(os.path.realpath, Path("/proc/self/fd").iterdir())])
            for path in map(os.path.abspath, () if options.get("dir_fd") else paths):
                touched.add(Path(path).name)
                assert path not in re.sub(r"\S+\.lock", "", held), path
            return function(*paths, **options)

        return call

    def open_session(path, target):
        opened[session := real(path, target)] = os.path.abspath(path)
        return session

    opened, real, touched = weakref.WeakKeyDictionary(), sessions.open_session, set()
    monkeypatch.setattr(sessions, "open_session", open_session)
    for module, name in ((os, "replace"), (os, "unlink"), (shutil, "rmtree")):
        monkeypatch.setattr(module, name, strict(getattr(module, name)))
    shutil.copy(Path(__file__).with_name("run-v1.safetensors"), "out.checkpoint.safetensors")
    status, result, _ = command(*COLOURS, "--recipe", "w4a4", "--steps", 12, "--resume", "--json")
    assert (status, result["scores"]["trained"]["accuracy"], left_behind()) == (0, 1, {"out.onnx"})
    assert {"out.checkpoint.safetensors", "out.onnx", ".out.qatkit"} <= touched


def test_a_file_that_another_program_holds_is_named(tmp_path, monkeypatch):
    checkpoint = Checkpoint(tmp_path / "out.onnx", resume=False)
    checkpoint.write({})
    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, raising(PermissionError(errno.EACCES, "Access is denied")))
    with pytest.raises(qatkit.QuantizationError, match=r"page\.html: Access is denied; .*close any program"):
        files.write(tmp_path / "page.html", b"new")
    with pytest.warns(qatkit.QuantizationWarning, match="could not be deleted"):
        checkpoint.delete()


@pytest.mark.skipif(sys.platform == "win32", reason="another signal stands for it")
def test_ctrl_break_stops_a_run_as_ctrl_c_does(monkeypatch):
    monkeypatch.setattr(signal, "SIGBREAK", signal.SIGUSR1, raising=False)
    with training.StopSignals().listening(), pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGBREAK)


def test_external_data_is_in_place_before_the_file_that_names_it(tmp_path, monkeypatch):
    for name in ("a.onnx", "a.onnx.data"):
        (tmp_path / name).touch()
    order = []
    monkeypatch.setattr(files, "publish", lambda _, path: order.append(path))
    files.publish_all(tmp_path, Path("out/a.onnx"))
    assert order == [Path("out/a.onnx.data"), Path("out/a.onnx")]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_only_a_language_models_checkpoint_of_an_earlier_version_goes_on_with_other_rows(tmp_path, version):
    notes = json.dumps({"version": version, "settings": {"--data": "theirs"}})
    save_file({"progress": torch.ones(1)}, tmp_path / "out.checkpoint.safetensors", {"qatkit_run": notes})
    checkpoint, refused = (
        Checkpoint(tmp_path / "out.gguf", resume=True),
        partial(pytest.raises, qatkit.QuantizationError),
    )
    with refused(match="another --data"):
        checkpoint.require_data("ours", is_for_language_model=False)
    with pytest.warns(qatkit.QuantizationWarning, match="earlier release") if version < 3 else refused():
        checkpoint.require_data("ours", is_for_language_model=True)
    assert checkpoint.stored["block size"] is None


def test_a_language_models_checkpoint_that_left_the_batch_size_open_resumes_with_the_default(tmp_path):
    notes = json.dumps({"version": 2, "settings": {"--batch-size": None}})
    save_file({"progress": torch.ones(1)}, tmp_path / "out.checkpoint.safetensors", {"qatkit_run": notes})
    checkpoint = Checkpoint(tmp_path / "out.gguf", resume=True)
    checkpoint.require({"--batch-size": 2})
    with pytest.raises(qatkit.QuantizationError, match="--batch-size 2, not 4"):
        checkpoint.require({"--batch-size": 4})
