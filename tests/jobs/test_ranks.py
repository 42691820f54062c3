import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from subprocess import run

import pytest
import torch

from qatkit import QuantizationError
from qatkit.jobs import devices, ranks
from tests.support import torchrun

# The default group stands for NCCL's. Its timeout can't be short in a test, so it records who waits in it instead.
SLOW_EXPORTS = """
import pathlib, time, torch.distributed as dist
import qatkit
from qatkit.jobs.checkpoint import Checkpoint
from qatkit.jobs.scoring import sessions

busy = pathlib.Path(__file__).with_name("busy")

def watched(collective):
    def call(*given, group=None, **more):
        if group is not None or dist.get_rank() == 0:
            return collective(*given, group=group, **more)
        busy.touch()
        result = collective(*given, **more)
        busy.unlink()
        return result
    return call

def alone(work):
    def call(*given, **options):
        result = work(*given, **options)
        assert any(time.sleep(0.3) or not busy.exists() for _ in range(100)), "a rank waits in the default group"
        return result
    return call

for name in ("all_reduce", "barrier", "broadcast"):
    setattr(dist, name, watched(getattr(dist, name)))
sessions.export_float, qatkit.export, Checkpoint.write = map(
    alone, (sessions.export_float, qatkit.export, Checkpoint.write)
)
"""


@pytest.mark.slow
def test_under_torchrun_all_ranks_train_and_none_waits_in_their_group_while_one_writes(colours, tmp_path):
    with (tmp_path / "net.py").open("a") as file:
        file.write(SLOW_EXPORTS)
    paths = (f"{tmp_path}/net.py:build", "--data", tmp_path / "photos", "-o", tmp_path / "out.onnx")
    done = torchrun(2, "-m", "qatkit", "quantize", *paths, "--steps", 4, "--batch-size", 4, "--json", "--device", "cpu")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["ranks"], result["verified"], result["scores"]["trained"]["accuracy"]) == (2, True, 1)
    assert result["device"] == "cpu"


@pytest.mark.slow
def test_the_death_of_the_first_rank_ends_the_others_without_a_launcher():
    program = (
        "import os, torch; from qatkit.jobs import ranks; process = ranks.join(torch.device('cpu')); "
        "process.on_first(lambda: None); process.on_first(lambda: os._exit(9))"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    place["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"

    def start(rank):
        env = os.environ | place | {"RANK": rank}
        return run([sys.executable, "-c", program], env=env, capture_output=True, text=True, timeout=300)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(start, "01")
    assert (first.returncode, second.returncode) == (9, 1)
    assert "rank 1 lost another rank" in second.stderr


@pytest.fixture
def machine(monkeypatch):
    """Return a function that pretends to have some GPUs, and to be the last of some ranks."""

    def pretend(gpus, count):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus not in (0, "mps"))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: gpus == "mps")
        launch = {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "LOCAL_RANK": count - 1}
        for name, value in launch.items() if count > 1 else ():
            monkeypatch.setenv(name, str(value))

    return pretend


@pytest.mark.parametrize(
    ("name", "gpus", "count", "expected"),
    [
        (None, 0, 1, "cpu"),
        (None, "mps", 1, "cpu"),
        (None, 2, 1, "cuda:0"),
        (None, 2, 2, "cuda:1"),
        ("cuda", 4, 3, "cuda:2"),
        ("cuda:1", 2, 1, "cuda:1"),
        ("cpu", 1, 2, "cpu"),
        ("mps", "mps", 1, "mps"),
    ],
)
def test_each_rank_gets_its_device(machine, name, gpus, count, expected):
    machine(gpus, count)
    assert str(devices.choose(name)) == expected


@pytest.mark.parametrize(
    ("name", "gpus", "count", "message"),
    [
        ("cuda", 0, 1, "--device cpu"),
        ("cuda:2", 2, 1, "2 GPUs; pass cuda:1"),
        ("cuda:0", 2, 2, "CUDA_VISIBLE_DEVICES"),
        (None, 1, 2, "--nproc-per-node"),
        ("mps", 0, 1, "no Apple GPU"),
        ("mps", "mps", 2, "without torchrun"),
        ("cuda:-1", 2, 1, "none of"),
    ],
)
def test_a_device_that_is_not_there_is_refused(machine, name, gpus, count, message):
    machine(gpus, count)
    with pytest.raises(QuantizationError, match=message):
        devices.choose(name)


@pytest.mark.parametrize(
    ("device", "has_nccl", "backend"),
    [("cuda:1", True, "cpu:gloo,cuda:nccl"), ("cuda:1", False, "gloo"), ("cpu", True, "gloo")],
)
def test_the_backend_follows_the_device(machine, monkeypatch, device, has_nccl, backend):
    machine(2, 2)
    calls = []
    monkeypatch.setattr(torch.cuda, "set_device", lambda chosen: calls.append(str(chosen)))
    monkeypatch.setattr(ranks.dist, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(ranks.dist, "init_process_group", lambda backend, timeout: calls.append(backend))
    monkeypatch.setattr(ranks.dist, "get_rank", lambda: 1)
    monkeypatch.setattr(ranks.dist, "new_group", lambda backend, timeout: (backend, timeout.days))
    assert ranks.join(torch.device(device)).waiting_group == ("gloo", 1)
    assert calls == [device] * (device != "cpu") + [backend]
