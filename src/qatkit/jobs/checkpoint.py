"""The file from which ``--resume`` goes on, and what must stay the same for that: settings, model and recipe.

It is a safetensors file with the tensors of ``Trainer.state``, or with none if training had not begun. Its metadata has
one key, ``"qatkit_run"``, whose JSON holds ``version``, which is 3, and the ``settings`` that must stay the same. A
language model's finished work lies in a folder beside it, a ``Store``.

A run with several outputs has one checkpoint. Its settings tell which are "finished", and its tensors are of the next.

Versions 1 and 2 have no such folder, hold the rounded weights themselves, and drew a language model's rows otherwise.
Version 1 has no "block size" among its settings.
"""

import contextlib
import dataclasses
import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

import qatkit
from qatkit.deploy.result import format_bytes
from qatkit.jobs.ranks import Process
from qatkit.jobs.settings import Settings
from qatkit.passes import defaults
from qatkit.passes.recipe import Recipe, as_data, as_recipe
from qatkit.support import files, scratch
from qatkit.support.errors import QuantizationError, explained, warn
from qatkit.support.store import Store, Tensors
from qatkit.targets import TARGETS

VERSION = 3
_KEY = "qatkit_run"
_NO_STEPS = {"progress": torch.zeros(1, dtype=torch.int64, device="cpu")}
_LATER_SETTINGS = (  # Not in each release.
    "block size", "--template", "--size", "--minutes", "list of outputs", "--max-loss", "--layout", "--input-type",
)  # fmt: skip
_UNRECORDED_BATCH_SIZE = 2  # Earlier releases stored null for this default of a language model.


class Checkpoint:
    """Lies beside the output.

    Attributes:
        settings: those that are known so far, by the option that sets each.
        state: what it held at the start, if training had begun.
        stored: the settings of that.
        reserve: the bytes that it must leave free on its disk, for the output.
        folder: where a language model's run keeps each piece of work as soon as it is done.
        is_early: whether it has only been written in case the process is killed, so that an error may delete it.
    """

    def __init__(self, output: Path, *, resume: bool) -> None:
        self.path = output.with_name(f"{output.stem}.checkpoint.safetensors")
        self.folder, self.is_early = output.with_name(f"{output.stem}.checkpoint.qatkit"), False
        self.settings: dict[str, Any] = {}
        self.state: Tensors | None = None
        self.stored: dict[str, Any] = {}
        self.reserve, self._version = 0, VERSION
        self._is_ours, self._has_folder = self.path.exists(), False
        if not self._is_ours:
            if resume:
                raise QuantizationError(f"--resume: there is no checkpoint {self.path}; leave it out to start afresh")
            return
        damaged = f"{self.path} is damaged; delete it to start afresh"
        with explained(damaged, (SafetensorError, ValueError, TypeError, KeyError)), safe_open(self.path, "pt") as file:
            notes, names = json.loads(file.metadata()[_KEY]), list(file.keys())
            self._version, stored = int(notes["version"]), dict.fromkeys(_LATER_SETTINGS) | notes["settings"]
            if stored.get("--batch-size", 0) is None:
                stored["--batch-size"] = _UNRECORDED_BATCH_SIZE
            # Copies, since these map the file, and Windows neither replaces nor deletes one that is mapped.
            state = scratch.copies({name: file.get_tensor(name) for name in names}) if resume else {}
        if self._version > VERSION:
            raise QuantizationError(f"{self.path} has format version {notes['version']}; upgrade qatkit")
        if names and not resume:
            raise QuantizationError(f"{self.path} holds an unfinished run; pass --resume to go on, or delete it")
        if state:
            self.state, self.stored = state, stored

    def require(self, settings: dict[str, Any], *, shown: bool = True) -> None:
        """Note these settings, and refuse a stored run that had others."""
        for option, value in json.loads(json.dumps(settings)).items():
            if self.stored.get(option, value) != value:
                was = f"{option} {self.stored[option]}, not {value}" if shown else f"another {option}"
                raise QuantizationError(f"--resume: {self.path} was made with {was}; give the same, or delete it")
            self.settings[option] = value

    @property
    def known(self) -> dict[str, Any]:
        """The settings of this run and of the stopped one."""
        return self.stored | self.settings

    @property
    def progress(self) -> Tensors | None:
        """The ``state``, if a step has been taken."""
        return self.state if len(self.state or ()) > 1 else None

    def once(self, name: str, decide: Callable[[], Any]) -> Any:
        """Return what this run or the stopped one has decided, as JSON data, or else decide it now."""
        if name not in self.settings:
            self.require({name: self.stored[name] if name in self.stored else decide()})
        return self.settings[name]

    @property
    def finished(self) -> list[dict[str, Any]]:
        """What ``--json`` tells of each output that is written, in a run with several."""
        return self.known.get("finished", [])

    def finish(self, data: dict[str, Any]) -> None:
        """Note that one more output is written, and that the next has taken no step."""
        self.settings["finished"] = [*self.finished, data]
        self.write(_NO_STEPS, stopping=True)

    def require_data(self, digest: str | None, *, is_for_language_model: bool) -> None:
        """Likewise for the samples. What an earlier version tuned is kept, although it drew other rows."""
        stored = self.stored.get("--data")
        if self._version < VERSION and is_for_language_model and stored and digest and stored != digest:
            warn(f"{self.path} is from an earlier release, which cut texts otherwise; the run goes on with other rows")
            del self.stored["--data"]
        self.require({"--data": digest}, shown=False)

    def require_tensors(self, tensors: Tensors) -> None:
        """Refuse a stored run that lacks one of the prepared model's tensors."""
        for name, tensor in tensors.items():
            if self.progress and getattr(self.progress.get(f"best/{name}"), "shape", None) != tensor.shape:
                raise QuantizationError(f"--resume: {self.path} is of another model, without this {name}; delete it")

    def open_store(self, process: Process) -> Store:
        """Return the store of a language model's run. A rank that can't see the first one's folder keeps nothing."""

        def make() -> None:
            if self.state is None:  # A run that was killed before it wrote the file may have left one.
                shutil.rmtree(self.folder, ignore_errors=True)
            with files.writing(self.folder):
                self.folder.mkdir(exist_ok=True)
            files.clear_leftovers(self.folder)
            self._has_folder = True

        process.on_first(make)
        return Store(self.folder if self.folder.is_dir() else None)

    @property
    def has_work(self) -> bool:
        return self._has_folder and any(self.folder.glob("*.safetensors"))

    def write_early(self) -> None:
        """Have the store's work, and what has been decided, count from now on, even if the process is killed."""
        if self.state is None or self.state.keys() == _NO_STEPS.keys():
            self.write(_NO_STEPS)
            self.is_early = self.state is None and not self.finished

    def write(self, state: Tensors, *, stopping: bool = False) -> None:
        """A checkpoint is a precaution: where it can't be written, a warning says so and the run goes on."""
        if not self._is_ours and self.path.exists():
            raise QuantizationError(f"{self.path} has appeared, and is another run's; choose another --output")
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in state.items()}
        size, free = sum(tensor.nbytes for tensor in tensors.values()), shutil.disk_usage(self.path.parent).free
        try:
            if not stopping and size + self.reserve > free:
                raise QuantizationError(
                    f"{self.path} would take {format_bytes(size)}, and leave no room for the output"
                )
            notes = {"version": VERSION, "settings": self.known}
            files.write_tensors(tensors, {_KEY: json.dumps(notes)}, self.path)
            self._is_ours, self.is_early = True, False
        except QuantizationError as error:
            warn(
                f"{error}. The work since the last checkpoint can't be resumed"
                + ", but the run goes on" * (not stopping)
            )

    def delete(self) -> None:
        try:
            if self._is_ours:
                self.path.unlink(missing_ok=True)
            self.clear_folder()
        except OSError as error:
            warn(f"{self.path} is no longer needed, but could not be deleted: {error.strerror}")

    def clear_folder(self) -> None:
        """Delete the store, unless a file is there that leads a later run to it."""
        if self._has_folder and not self.path.exists():
            shutil.rmtree(self.folder, ignore_errors=True)


@contextlib.contextmanager
def resumable(outputs: list[Settings], rank: int, say: Callable[[str], None]) -> Iterator[Checkpoint]:
    """Yield the run's checkpoint. Ctrl-C leaves one at any time, so that ``--resume`` is always the way to go on."""
    settings, is_one = outputs[0], len(outputs) == 1
    checkpoint = Checkpoint(settings.base, resume=settings.resume)
    several = None if is_one else [[each.output.name, as_data(each.loaded_recipe), each.most_bytes] for each in outputs]
    checkpoint.require({"list of outputs": several}, shown=False)
    checkpoint.require({"--target": settings.target, "--minutes": settings.minutes, "--effort": settings.effort})
    checkpoint.require({"--size": settings.most_bytes, "--max-loss": settings.max_loss})
    checkpoint.require({"--layout": settings.layout, "--input-type": settings.input_type})
    if settings.steps is not None:
        checkpoint.require({"--steps": settings.steps})
    if (recipe := settings.loaded_recipe) is not None and is_one:
        checkpoint.require({"--recipe": as_data(recipe)}, shown=isinstance(recipe, str))
    try:
        yield checkpoint
    except KeyboardInterrupt:
        if rank == 0 and not checkpoint.path.exists() and not settings.dry_run:
            checkpoint.write(_NO_STEPS if checkpoint.has_work else {}, stopping=True)
        way_on = f" Run the same command with --resume to go on from {checkpoint.path}"
        say("Stopped." + way_on * checkpoint.path.exists())
        raise
    except Exception:
        if checkpoint.is_early:
            checkpoint.delete()
        elif checkpoint.finished and checkpoint.path.exists():
            say(f"With --resume, the same command skips the finished outputs, and goes on from {checkpoint.path}")
        raise
    finally:
        checkpoint.clear_folder()


def recipe_for(settings: Settings, checkpoint: Checkpoint, model: nn.Module, example: Any) -> str | Recipe | None:
    """Return the recipe to prepare with. A stopped run keeps its own, although this release may have other defaults."""
    target, asked = TARGETS[settings.target], settings.loaded_recipe
    block_size = checkpoint.stored.get("block size", target.named_block_size)
    checkpoint.require({"block size": block_size})
    if settings.chooses_bits and target.is_for_language_models:
        return asked or target.recipes[0]  # The default for a checkpoint in FP8 would leave no widths to choose.
    if not isinstance(name := checkpoint.stored.get("--recipe"), str):
        return asked
    if block_size != target.named_block_size:
        return as_recipe(name, dataclasses.replace(target, named_block_size=block_size))
    if asked is None and name != defaults.default_recipe(model, target, lambda: qatkit.capture(model, example))[0]:
        return name
    return asked


def model_digest(model: nn.Module) -> str:
    """Tell one float model from another by a few values of each parameter."""
    hashed = hashlib.sha256()
    for name, parameter in model.named_parameters():
        hashed.update(name.encode() + parameter.detach().flatten()[:256].cpu().view(torch.uint8).numpy().tobytes())
    return hashed.hexdigest()
