"""What a run on a language model will cost. It is said before the work starts, and what can't fit is refused."""

import contextlib
import dataclasses
import math
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from qatkit.deploy.costs import export_costs
from qatkit.jobs.settings import Settings
from qatkit.run.engine import Engine
from qatkit.support import scratch
from qatkit.support.collectives import from_all_ranks, rank_count
from qatkit.support.errors import QuantizationError
from qatkit.support.sizes import rough_bytes
from qatkit.tuning import generation
from qatkit.tuning.batches import count_to_reach
from qatkit.tuning.hessian import SIDE
from qatkit.tuning.training.costs import TuningCosts, Work
from qatkit.tuning.training.effort import EFFORTS, Effort, effort_within
from qatkit.tuning.walker import Walker

# Where memory is short, text is generated in rows no longer than this, and output Hessians have blocks no larger.
_FRUGAL_LENGTH, _FRUGAL_SIDE = 256, 512
_LATER_BYTES = 300e6  # Compiled kernels, pools and the allocator's slack, which the process has yet to take.
_RUNTIME_SLOWNESS = 4  # A runtime's products, against PyTorch's. That varies widely with how it was built.
_COLD = 1.25  # What is timed finds its data in the caches, and its pages mapped. The real work does not.
_EXPORT_SECONDS = 5  # For the tokenizer, and to start the runtime's programs.
_FEWEST_BATCHES = 3  # To choose types on, for each rank. One in three only judges.
_CGROUP = Path("/sys/fs/cgroup")


class TextSize(NamedTuple):
    """How much text one rank has.

    Attributes:
        batches: how many tokens each batch of the user's data has. None if the model writes its own.
        tokens: how many are tuned on, and ``scored`` how many more are scored.
    """

    batches: list[int] | None
    tokens: int
    scored: int


class Estimate(NamedTuple):
    """The costs of a run, and the choices that make it fit.

    Attributes:
        memory: the peak bytes of all ranks on this machine, without files that are mapped.
        device_memory: the same on a GPU, or None without one.
        disk: the most bytes that the run has beside the output at once, with that.
        length: that of generated rows, if they can't be as long as usual.
        side: that of the output Hessians' blocks.
        can_time: whether there is memory to time the file in its runtime.
        parts: for each output, the seconds of its tuning and those of its export.
    """

    seconds: float
    memory: int
    device_memory: int | None
    disk: int
    length: int | None
    side: int
    can_time: bool
    parts: tuple[tuple[float, float], ...] = ()

    def __str__(self) -> str:
        minutes = self.seconds / 60
        time = f"{minutes / 60:.1f} hours" if minutes > 90 else f"{minutes:.0f} minutes" if minutes > 1.5 else None
        gpu = "" if self.device_memory is None else f", {rough_bytes(self.device_memory)} on the GPU"
        frugal = ". To fit that memory, it tunes on short rows and smaller Hessians" if self.side < SIDE else ""
        return (
            f"Expecting about {rough_bytes(self.memory)} of memory{gpu}, {rough_bytes(self.disk)} of disk and "
            f"{time or f'{self.seconds:.0f} seconds'}{frugal}"
        )

    def as_data(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("seconds", "memory", "device_memory", "disk")}


class RunCosts:
    """What the outputs of one run take together. All ranks call each method, and get the same."""

    def __init__(self, engines: list[Engine], device: torch.device, done: Path | None) -> None:
        """Take that of a prepared model for each output, and the folder with the work of a stopped run."""
        self.engines, self.device, self.done = engines, device, done
        self.model, self.exports = engines[0].root, [export_costs(engine.root) for engine in engines]
        self.tunings = [TuningCosts(Walker(e, device=device)) for e in self.engines if e.quantizers]

    def steps(self, settings: Settings) -> list[int]:
        """Return those of each output that is tuned."""
        if "steps" in settings.given:
            return [settings.steps or 0] * len(self.tunings)
        return [settings.effort_row.steps_for(tuning.walker.engine) for tuning in self.tunings]

    def estimate(self, settings: Settings, text: TextSize | None, spent: float) -> Estimate:
        """Return what the run takes, or raise if it can't fit.

        Args:
            text: None if nothing is tuned.
            spent: the seconds that loading has taken, which count too.
        """
        import psutil

        process, ranks = psutil.Process(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        used = process.memory_info().rss - getattr(process.memory_info(), "shared", 0)
        limit = settings.memory or min(from_all_ranks(ranks * used + _free_memory()))
        model, exports, device, done = self.model, self.exports, self.device, self.done
        is_cpu = device.type != "cuda"
        gpu_limit = 0 if is_cpu else min(from_all_ranks(torch.cuda.mem_get_info(device)[0]))
        base, timing = max(from_all_ranks(used)) + _LATER_BYTES, max(export.timing_memory for export in exports)
        written = sum(export.size for export in exports) + max(export.disk - export.size for export in exports)

        def costs(length: int | None, side: int) -> tuple[Estimate, list[Work]]:
            works, writing, on_device, on_cpu, disk = [], generation.Cost(0, 0, 0), 0, 0, written
            if text is not None:
                batches = text.batches or [a * b for a, b in generation.batch_shapes(model, text.tokens, length)]
                works = [Work(batches, text.scored, min(steps, len(batches)), side) for steps in self.steps(settings)]
                if text.batches is None and done is None:
                    writing = generation.estimate(model, text.tokens + text.scored, device, length)
                on_device, on_cpu = self.tunings[0].memory(max(works, key=lambda work: work.steps))
                most, lasting = zip(*map(TuningCosts.disk, self.tunings, works), strict=True)
                tuned = sum(p.nbytes for p in model.parameters() if scratch.is_mapped(p))
                disk = max(ranks * writing.disk, max(most) + sum(lasting[1:]), sum(lasting) + tuned + written)
            memory = ranks * (base + max(writing.memory, on_cpu + on_device * is_cpu))
            can_time = base + timing <= limit
            memory = max(memory, base + max(export.memory for export in exports), (base + timing) * can_time)
            gpu = None if is_cpu else on_device
            return Estimate(writing.seconds, int(memory), gpu, disk, length, side, can_time), works

        def fits(found: Estimate) -> bool:
            return found.memory <= limit and (found.device_memory or 0) <= gpu_limit

        frugal = settings.row_length or _FRUGAL_LENGTH, _FRUGAL_SIDE
        # Shapes alone may show that not even a block fits. Only otherwise is one timed, which shows its activations.
        _require_memory(costs(*frugal)[0], settings, limit, gpu_limit)
        for tuning in self.tunings if text else ():
            tuning.rates = self.tunings[0].rates
        found, works = costs(settings.row_length, SIDE)
        if not all(from_all_ranks(fits(found))):
            found, works = costs(*frugal)
        _require_memory(found, settings, limit, gpu_limit)
        _require_disk(found, settings, done)
        parts = [*map(self._seconds, range(len(works)), works), *[(0.0, 0.0)] * (len(exports) - len(works))]
        seconds = found.seconds + (self._choosing_seconds(works[0]) if settings.size and done is None else 0)
        parts = [(_COLD * tuning, _COLD * export + _EXPORT_SECONDS) for tuning, export in parts]
        seconds = spent + _COLD * seconds + sum(map(sum, parts))
        return from_all_ranks(found._replace(seconds=seconds, parts=tuple(parts)))[0]

    def effort_within(self, seconds: float, settings: Settings, text: Callable[[Settings], TextSize]) -> Effort:
        """Return the greatest effort that fits in the time, and also in the memory and on the disk."""

        def needs(effort: Effort) -> float:
            steps = max(map(effort.steps_for, self.engines))
            trial = dataclasses.replace(settings, fitted=effort, steps=steps)
            try:
                return self.estimate(trial, text(trial), 0).seconds
            except QuantizationError:
                return math.inf

        return effort_within(min(from_all_ranks(seconds)), needs)

    def _seconds(self, index: int, work: Work) -> tuple[float, float]:
        """Return the time to tune an output and to export it. Only the first needs the Hessians."""
        tuning, export, rates = self.tunings[index], self.exports[index], self.tunings[0].rates
        if index:
            untrained = work._replace(steps=0)
            training = tuning.seconds(work, 0) - tuning.seconds(untrained, 0)
            seconds = tuning.seconds(untrained._replace(batches=work.batches[:1])) + training
        else:
            rounded = len([*self.done.glob("*rounded-*")]) / max(len(tuning.rounded), 1) if self.done else 0
            seconds = tuning.seconds(work, max(0, 1 - rounded))
        flops = export.flops * rates.product * rates.exact + _RUNTIME_SLOWNESS * export.runtime_flops * rates.on_cpu
        return seconds, export.passes * sum(tuning.sizes.values()) * rates.load + flops

    def _choosing_seconds(self, work: Work) -> float:
        """Choosing the types takes about as long as rounding with the Hessians of its batches."""
        tuning = self.tunings[0]
        return tuning.seconds(Work(work.batches[: choosing_batches(work.batches, tuning.width)], 0, 0, work.side))


def choosing_batches(sizes: list[int], width: int) -> int:
    """Return on how many of a rank's batches, which have so many tokens, the types for a size are chosen."""
    tokens = max(EFFORTS["quick"].tokens, EFFORTS["quick"].tokens_for(width)) / rank_count()
    return max(_FEWEST_BATCHES, count_to_reach(tokens, sizes))


def _require_memory(found: Estimate, settings: Settings, limit: float, gpu_limit: int) -> None:
    memory, device_memory = (max(from_all_ranks(size or 0)) for size in (found.memory, found.device_memory))
    less = "; a smaller --batch-size or --max-length, or --effort quick, may take less"
    if memory > limit:
        room = f"--max-memory is {settings.max_memory}" if settings.memory else f"{rough_bytes(limit)} is free"
        raise QuantizationError(f"the run needs at least {rough_bytes(memory)} of memory, and {room}{less}")
    if device_memory > gpu_limit:
        raise QuantizationError(
            f"one block needs at least {rough_bytes(device_memory)} on the GPU, which has {rough_bytes(gpu_limit)} "
            "free; free it, or pass --device cpu"
        )


def _require_disk(found: Estimate, settings: Settings, done: Path | None) -> None:
    held = sum(file.stat().st_size for file in done.iterdir() if file.is_file()) if done else 0
    if found.disk - held > (free := min(from_all_ranks(shutil.disk_usage(settings.base.parent).free))):
        raise QuantizationError(
            f"the run needs about {rough_bytes(found.disk - held)} of disk beside {settings.output}, and that has "
            f"{rough_bytes(free)} left; free some space, or choose another --output"
        )


def _free_memory() -> int:
    """Return what the machine has free or, in a container, what its limit leaves."""
    import psutil

    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError, KeyError):  # There is no such file, or no limit in it.
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(used))
    return free
