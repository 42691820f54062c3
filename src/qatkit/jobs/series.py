"""The outputs of one run, one for each recipe or size: their names, and what they share."""

import contextlib
import dataclasses
import functools
import os
import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from qatkit.formats.format import resolve
from qatkit.jobs import devices, ranks, training
from qatkit.jobs.checkpoint import resumable
from qatkit.jobs.estimate import Estimate
from qatkit.jobs.options import Options
from qatkit.jobs.output import Output
from qatkit.jobs.settings import Settings, settings_for
from qatkit.passes.recipe import RECIPES, as_recipe
from qatkit.support import scratch
from qatkit.support.errors import QuantizationError
from qatkit.support.store import Store
from qatkit.targets import TARGETS

_RECIPE, _SIZE = "{recipe}", "{size}"
_FLOAT_BITS = 16


class Series:
    """The outputs are made in turn, a language model's coarsest first.

    Attributes:
        outputs: the settings of each. Where a name has to tell the types of a size, it has that size until ``name``.
        first: the index of the first one that a stopped run has not finished. It plans for the later ones too.
        estimate: that of all those.
    """

    def __init__(self, options: Options, say: Callable[[str], None]) -> None:
        """Raise if anything is wrong with any of the outputs."""
        self.say, self.started, each = say, time.monotonic(), _for_each_output(options)
        with warnings.catch_warnings(action="ignore") if len(each) > 1 else contextlib.nullcontext():
            settled = sorted(((settings_for(_named(own)), own) for own in each), key=lambda pair: _order(pair[0]))
        self.outputs, self._options = [settings for settings, _ in settled], [own for _, own in settled]
        _check_together(self.outputs)
        self.is_one, self.device, self.stop = len(each) == 1, devices.choose(options.device), training.StopSignals()
        self.estimate: Estimate | None = None
        self._stack = contextlib.ExitStack()

    @contextlib.contextmanager
    def running(self) -> Iterator[Self]:
        with self.stop.listening(), self._stack as stack:
            self.process = ranks.join(self.device, None if self.is_one else 0)
            for settings in self.outputs if self.process.rank == 0 else ():
                stack.enter_context(Output(settings).claimed())
            stack.enter_context(scratch.located(self.outputs[0].base.parent))
            self.checkpoint = stack.enter_context(resumable(self.outputs, self.process.rank, self.say))
            self.first = len(self.checkpoint.finished)
            yield self

    def begin(self, index: int) -> None:
        """The ranks part before each export, which must reach no collective. Here they wait for it, and meet again."""
        if index > self.first:
            self.process, self.checkpoint.state = ranks.join(self.device, index), None
        if not self.is_one and not self.outputs[0].dry_run:
            settings = self.outputs[index]
            self.say(f"Output {index + 1} of {len(self.outputs)}: {settings.size or settings.recipe}")

    def finish(self, index: int, output: Output, data: dict[str, Any]) -> None:
        """On the first rank, note that an output is written, and free the disk that only it needed."""
        if index + 1 == len(self.outputs):
            self.checkpoint.delete()
            return
        self.checkpoint.finish(data)
        self.say(f"Finished {output.path}")
        shutil.rmtree(output.staging, ignore_errors=True)
        self.clear_store(f"output{index}-")

    def clear_store(self, prefix: str) -> None:
        """On the first rank, delete the part of the store that belongs to one output or candidate."""
        for file in self.checkpoint.folder.glob(f"{prefix}*"):
            with contextlib.suppress(OSError):  # Windows deletes no file that is still mapped.
                file.unlink()

    @functools.cached_property
    def store(self) -> Store:
        """That of a language model's run. Each of several outputs, and each candidate, has a branch of it."""
        return self.checkpoint.open_store(self.process)

    def name(self, labels: list[str]) -> None:
        """Put the label of each size's types into its names. Where two sizes get the same, the later adds its size."""
        for index in range(self.first, len(self.outputs)):
            options, label = self._options[index], labels[index]
            if label in labels[:index] and _SIZE not in str(options.output):
                label = f"{label}-{_in_name(options.size)}"
            named, before = settings_for(_named(options, label)), self.outputs[index]
            self.outputs[index] = dataclasses.replace(before, output=named.output, report=named.report)
            if self.process.rank == 0 and named.output != before.output:
                self._stack.enter_context(Output(self.outputs[index]).claimed())

    def minutes_to_tune(self, index: int, preparing: float) -> float | None:
        """Return an output's share of the time that is left. With no estimate, export takes as ``preparing`` did."""
        if (minutes := self.outputs[index].minutes) is None:
            return None
        left = self.started + 60 * minutes - time.monotonic()
        if self.estimate is None:
            return ((left + preparing) / (len(self.outputs) - index) - 2 * preparing) / 60
        tuning, exports = zip(*self.estimate.parts[index - self.first :], strict=True)
        return (left - sum(exports)) * tuning[0] / sum(tuning) / 60


@contextlib.contextmanager
def in_own_folder(output: str | Path) -> Iterator[None]:
    """Make the folder for outputs whose name has a placeholder, if it is missing. It stays only if it gets a file."""
    path = Path(output)
    is_needed = any(place in path.name for place in (_RECIPE, _SIZE)) and "{" not in path.parent.name
    is_ours = False
    with contextlib.suppress(OSError):  # It is there already, or the check of the outputs will say what is wrong.
        if is_needed:
            path.parent.mkdir()
            is_ours = True
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            if is_ours:
                path.parent.rmdir()


def _for_each_output(options: Options) -> list[Options]:
    """Return options with one recipe and one size each."""
    recipes, sizes = _listed("--recipe", options.recipe), _listed("--size", options.size)
    if len(recipes) > 1 and options.size is not None:
        raise QuantizationError("--size goes with one --recipe at most; give several sizes, or several recipes")
    if len(recipes) > 1 and options.max_loss is not None:
        raise QuantizationError("--max-loss writes one file, and goes with one --recipe at most")
    for option, path in (("--output", options.output), ("--report", options.report)):
        if _SIZE in str(path) and options.size is None:
            raise QuantizationError(f"{option}: {_SIZE} needs --size")
        if _RECIPE in str(path) and options.size is None and options.recipe is None:
            raise QuantizationError(f"{option}: {_RECIPE} needs --recipe or --size")
        if path and len(recipes) * len(sizes) > 1 and _RECIPE not in str(path) and _SIZE not in str(path):
            kind, place = ("recipe", _RECIPE) if len(recipes) > 1 else ("size", _SIZE)
            raise QuantizationError(f"{option}: each {kind} needs its own name, so put {place} into {path}")
    return [dataclasses.replace(options, recipe=recipe, size=size) for recipe in recipes for size in sizes]


def _listed(option: str, text: str | None) -> list[str | None]:
    """Split at the commas, except those within the name of a recipe's file."""
    if text is None or "," not in text:
        return [text]
    parts, found = text.split(","), list[str | None]()
    while parts:
        counts = range(len(parts), 1, -1) if option == "--recipe" else ()
        count = next((count for count in counts if os.path.isfile(",".join(parts[:count]).strip())), 1)
        if not (item := ",".join(parts[:count]).strip()):
            raise QuantizationError(f"{option}: {text!r} has a comma too many")
        found, parts = [*found, item], parts[count:]
    return found


def _named(options: Options, label: str | None = None) -> Options:
    """Fill in the names of the output and the report. A recipe's file is known by its stem."""
    recipe, size = options.recipe or "", _in_name(options.size)
    recipe = label or size or (recipe if recipe.lower() in RECIPES else Path(recipe).stem)
    output, report = (
        str(path).replace(_SIZE, size).replace(_RECIPE, recipe) for path in (options.output, options.report)
    )
    return dataclasses.replace(options, output=output, report=options.report and Path(report))


def _in_name(size: str | None) -> str:
    return (size or "").replace(" ", "")


def _order(settings: Settings) -> tuple[bool, int]:
    """The changes of channels that all outputs share are chosen for the first, and matter most with the fewest bits."""
    if not TARGETS[settings.target].is_for_language_models:
        return False, 0
    weight = None if settings.loaded_recipe is None else as_recipe(settings.loaded_recipe).weight
    return settings.is_float, settings.most_bytes or (resolve(weight, "weight").bits if weight else _FLOAT_BITS)


def _check_together(outputs: list[Settings]) -> None:
    seen = set[str]()
    for settings in outputs:
        if (name := str(settings.output.resolve()).casefold()) in seen:  # Some file systems ignore the case.
            raise QuantizationError(f"--output: two of the outputs would be {settings.output}")
        seen.add(name)
        if settings.target != (first := outputs[0]).target:
            raise QuantizationError(
                f"--recipe {first.recipe} is for {first.target}, and {settings.recipe} for {settings.target}; give "
                "--target, or make them in two runs"
            )
