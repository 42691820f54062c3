"""What must stay the same for ``--resume`` to go on with a stopped run: its settings, its model and its recipe."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

import qatkit
from qatkit.jobs.checkpoint import Checkpoint
from qatkit.jobs.settings import Settings
from qatkit.passes import defaults
from qatkit.passes.recipe import Recipe, as_data, as_recipe
from qatkit.targets import TARGETS


@contextlib.contextmanager
def resumable(settings: Settings, rank: int, say: Callable[[str], None]) -> Iterator[Checkpoint]:
    """Yield the run's checkpoint. Ctrl-C leaves one at any time, so that ``--resume`` is always the way to go on."""
    checkpoint = Checkpoint(settings.base, resume=settings.resume)
    checkpoint.require({"--steps": settings.steps, "--target": settings.target})
    if (recipe := settings.loaded_recipe) is not None:
        checkpoint.require({"--recipe": as_data(recipe)}, shown=isinstance(recipe, str))
    try:
        yield checkpoint
    except KeyboardInterrupt:
        if rank == 0 and not checkpoint.path.exists():
            checkpoint.write({}, stopping=True)
        way_on = f" Run the same command with --resume to go on from {checkpoint.path}"
        say("Stopped." + way_on * checkpoint.path.exists())
        raise


def recipe_for(settings: Settings, checkpoint: Checkpoint, model: nn.Module, example: Any) -> str | Recipe | None:
    """Return the recipe to prepare with. A stopped run keeps its own, although this release may have other defaults."""
    target, asked = TARGETS[settings.target], settings.loaded_recipe
    block_size = checkpoint.stored.get("block size", target.named_block_size)
    checkpoint.require({"block size": block_size})
    if not isinstance(name := checkpoint.stored.get("--recipe"), str):
        return asked
    if block_size != target.named_block_size:
        return as_recipe(name, dataclasses.replace(target, named_block_size=block_size))
    if asked is None and name != defaults.default_recipe(qatkit.capture(model, example), target)[0]:
        return name
    return asked


def model_digest(model: nn.Module) -> str:
    """Tell one float model from another by a few values of each parameter."""
    hashed = hashlib.sha256()
    for name, parameter in model.named_parameters():
        hashed.update(name.encode() + parameter.detach().flatten()[:256].cpu().view(torch.uint8).numpy().tobytes())
    return hashed.hexdigest()
