"""What a run on a language model will cost. It is said before the work starts, and what can't fit is refused."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch

from qatkit.deploy.costs import export_costs
from qatkit.jobs.settings import Settings
from qatkit.run.engine import engine_of
from qatkit.support import scratch
from qatkit.support.collectives import from_all_ranks
from qatkit.support.errors import QuantizationError
from qatkit.support.sizes import rough_bytes
from qatkit.tuning import generation
from qatkit.tuning.hessian import SIDE
from qatkit.tuning.training.costs import TuningCosts, Work
from qatkit.tuning.walker import Walker

# Where memory is short, text is generated in rows no longer than this, and output Hessians have blocks no larger.
_FRUGAL_LENGTH, _FRUGAL_SIDE = 256, 512
_LATER_BYTES = 300e6  # Compiled kernels, pools and the allocator's slack, which the process has yet to take.
_RUNTIME_SLOWNESS = 4  # A runtime's products, against PyTorch's. That varies widely with how it was built.
_COLD = 1.25  # What is timed finds its data in the caches, and its pages mapped. The real work does not.
_EXPORT_SECONDS = 5  # For the tokenizer, and to start the runtime's programs.
_CGROUP = Path("/sys/fs/cgroup")


class Text(NamedTuple):
    """One rank's text.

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
    """

    seconds: float
    memory: int
    device_memory: int | None
    disk: int
    length: int | None
    side: int
    can_time: bool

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


def estimate(
    model: Any, settings: Settings, text: Text | None, device: torch.device, done: Path | None, spent: float
) -> Estimate:
    """Return what the run takes, or raise if it can't fit. All ranks call this, and get the same.

    Args:
        text: None if nothing is tuned.
        done: the folder with the work of a stopped run.
        spent: the seconds that loading has taken, which count too.
    """
    import psutil

    process, ranks = psutil.Process(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    used = process.memory_info().rss - getattr(process.memory_info(), "shared", 0)
    limit = settings.memory or min(from_all_ranks(ranks * used + _free_memory()))
    export, is_cpu = export_costs(model), device.type != "cuda"
    gpu_limit = 0 if is_cpu else min(from_all_ranks(torch.cuda.mem_get_info(device)[0]))
    tuning = None if text is None else TuningCosts(Walker(engine_of(model), device=device))
    base = max(from_all_ranks(used)) + _LATER_BYTES

    def costs(length: int | None, side: int) -> tuple[Estimate, Work | None]:
        work, writing, on_device, on_cpu, disk = None, generation.Cost(0, 0, 0), 0, 0, export.disk
        if text is not None and tuning is not None:
            batches = text.batches or [a * b for a, b in generation.batch_shapes(model, text.tokens, length)]
            work = Work(batches, text.scored, min(settings.steps or 0, len(batches)), side)
            if text.batches is None and done is None:
                writing = generation.estimate(model, text.tokens + text.scored, device, length)
            (on_device, on_cpu), (most, lasting) = tuning.memory(work), tuning.disk(work)
            tuned = sum(p.nbytes for p in model.parameters() if scratch.is_mapped(p))
            disk = max(ranks * writing.disk, most, lasting + tuned + export.disk)
        memory = max(ranks * (base + max(writing.memory, on_cpu + on_device * is_cpu)), base + export.memory)
        can_time = base + export.timing_memory <= limit
        memory = max(memory, (base + export.timing_memory) * can_time)
        return Estimate(writing.seconds, int(memory), None if is_cpu else on_device, disk, length, side, can_time), work

    def fits(found: Estimate) -> bool:
        return found.memory <= limit and (found.device_memory or 0) <= gpu_limit

    frugal = settings.row_length or _FRUGAL_LENGTH, _FRUGAL_SIDE
    # Shapes alone may show that not even a block fits. Only otherwise is one timed, which also shows its activations.
    _require_memory(costs(*frugal)[0], settings, limit, gpu_limit)
    rates = None if tuning is None else tuning.rates
    found, work = costs(settings.row_length, SIDE)
    if not all(from_all_ranks(fits(found))):
        found, work = costs(*frugal)
    _require_memory(found, settings, limit, gpu_limit)
    held = sum(file.stat().st_size for file in done.iterdir() if file.is_file()) if done else 0
    if found.disk - held > (free := min(from_all_ranks(shutil.disk_usage(settings.base.parent).free))):
        raise QuantizationError(
            f"the run needs about {rough_bytes(found.disk - held)} of disk beside {settings.output}, and that has "
            f"{rough_bytes(free)} left; free some space, or choose another --output"
        )
    seconds = found.seconds
    if tuning is not None and work is not None and rates is not None:
        rounded = len([*done.glob("rounded-*")]) / max(len(tuning.rounded), 1) if done else 0
        seconds += tuning.seconds(work, 1 - rounded) + export.passes * sum(tuning.sizes.values()) * rates.load
        seconds += export.flops * rates.product * rates.exact + _RUNTIME_SLOWNESS * export.runtime_flops * rates.on_cpu
    return from_all_ranks(found._replace(seconds=spent + _COLD * seconds + _EXPORT_SECONDS))[0]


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


def _free_memory() -> int:
    """Return what the machine has free or, in a container, what its limit leaves."""
    import psutil

    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError, KeyError):  # There is no such file, or no limit in it.
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(used))
    return free
