"""From ``--device`` to the device that this process trains on."""

import os
import re

import torch

from qatkit.jobs import ranks
from qatkit.support.errors import QuantizationError
from qatkit.support.printing import counted

_GPU_SHARE = 0.5  # Of a GPU's free memory. The rest is for the work.


def choose(name: str | None) -> torch.device:
    """Without a name, that is a CUDA GPU if there is one. Under torchrun each rank takes its own."""
    name = ("cuda" if torch.cuda.is_available() else "cpu") if name is None else name.lower()
    if not (found := re.fullmatch(r"cpu|mps|cuda(?::([0-9]+))?", name)):
        raise QuantizationError(f"--device: {name!r} is none of cpu, cuda, cuda:N, mps")
    if name.startswith("cuda"):
        return _gpu(name, found[1])
    if name == "mps" and not torch.backends.mps.is_available():
        raise QuantizationError("--device mps: PyTorch finds no Apple GPU here; pass --device cpu")
    if name == "mps" and ranks.count() > 1:
        raise QuantizationError("--device mps: ranks can't share it; run without torchrun, or pass --device cpu")
    return torch.device(name)


def has_room(device: torch.device, size: int) -> bool:
    """Whether a model of so many bytes can move to the device whole."""
    return device.type != "cuda" or size < _GPU_SHARE * torch.cuda.mem_get_info(device)[0]


def _gpu(name: str, given: str | None) -> torch.device:
    if not torch.cuda.is_available():
        cause = "PyTorch finds no CUDA GPU" if torch.backends.cuda.is_built() else "this PyTorch was built without CUDA"
        raise QuantizationError(f"--device {name}: {cause}; pass --device cpu")
    count, local = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
    here = int(os.environ.get("LOCAL_WORLD_SIZE", local + 1))
    if given is not None and here > 1:
        raise QuantizationError(
            f"--device {name}: each rank needs its own GPU; pass --device cuda, and choose with CUDA_VISIBLE_DEVICES"
        )
    if here > count:
        raise QuantizationError(
            f"{here} ranks need a GPU each, and PyTorch finds {count}; lower --nproc-per-node, or pass --device cpu"
        )
    if (index := int(given or local)) >= count:
        raise QuantizationError(
            f"--device {name}: PyTorch finds {counted(count, 'GPU')}; pass cuda:{count - 1} at most"
        )
    return torch.device("cuda", index)
