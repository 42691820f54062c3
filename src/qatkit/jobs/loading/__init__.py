"""From the MODEL argument to a float model with its preprocessing."""

import re
from pathlib import Path
from typing import Any

import torch

from qatkit.errors import QuantizationError
from qatkit.jobs.loading import function, hub
from qatkit.jobs.loading.preprocessing import LoadedModel


def load(name: str, *, data: Path | None, trust: bool, tokens: int | None, dtype: Any = torch.float32) -> LoadedModel:
    """``dtype`` may be "auto", for the one that the model is stored in."""
    if found := re.fullmatch(r"(.+\.py):(\w+)", name):
        return function.load(Path(found[1]), found[2], data=data, trust=trust, tokens=tokens, dtype=dtype)
    if name.endswith(".py"):
        raise QuantizationError(f"name the function that builds the model, as in {name}:build")
    if Path(name).is_file():
        raise QuantizationError(f"{name} is a file; give the model's folder, or load it in file.py:function")
    if not Path(name).exists() and not re.fullmatch(r"(hf[-_]hub:)?\w[\w.-]*(/[\w.-]+)?", name):
        raise QuantizationError(f"there is no folder {name}")
    return hub.load(name, trust=trust, tokens=tokens, dtype=dtype)
