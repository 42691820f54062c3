"""Choosing the device that a benchmark runs on, and timing work there."""

import argparse
from collections.abc import Callable, Mapping
from functools import partial

import torch

from qatkit.jobs.scoring.sessions import median_seconds


def _device(name: str) -> torch.device:
    if name not in ("cpu", "cuda"):
        raise argparse.ArgumentTypeError(f"choose cpu or cuda, not {name!r}")
    if name == "cuda" and not torch.cuda.is_available():
        raise argparse.ArgumentTypeError("PyTorch finds no CUDA device")
    return torch.device(name)


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=_device, default="cpu", metavar="{cpu,cuda}")


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.backends.cpu.get_cpu_capability()} CPU, {torch.get_num_threads()} threads"


def finish(work: Callable[[], object], device: torch.device, times: int = 1) -> None:
    """Call ``work`` and wait until the device has done it."""
    for _ in range(times):
        work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds_per_call(
    rivals: Mapping[str, Callable[[], object]], device: torch.device, *, rounds: int, calls: int
) -> dict[str, float]:
    """Like ``median_seconds``. A GPU is waited for once per burst of calls, as a training step would queue them."""
    burst = 20 if device.type == "cuda" else 1
    bursts = {name: partial(finish, rival, device, burst) for name, rival in rivals.items()}
    return {name: time / burst for name, time in median_seconds(bursts, rounds=rounds, calls=calls).items()}
