"""Run ``qatkit quantize`` on a stand-in for a GPU, and count what each phase moves and computes."""

import contextlib
import functools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from qatkit.jobs import devices, job
from qatkit.jobs.options import Options
from qatkit.jobs.output import Output
from qatkit.jobs.scoring import blockwise as scoring
from qatkit.kernels.cpu.rounding import round_tiles
from qatkit.kernels.rounding import Wave, Work
from qatkit.quantizers import gptq
from qatkit.support import scratch
from qatkit.tuning import backward, generation, walker
from qatkit.tuning.hessian.language import LanguageHessians
from qatkit.tuning.rounding import blockwise, trials
from qatkit.tuning.training import costs, on_disk, trainer
from tests.devices import CPU, FIRST, Devices, Remote

PHASES = {
    "loading": [(job.Job, "run")],
    "estimate": [(job.Job, "_estimate")],
    "text": [(generation, "generated")],
    "search": [(scoring, "search_scales"), (on_disk, "search_scales")],
    "scoring": [(scoring.NextTokenScorer, name) for name in ("before_tuning", "after_tuning")],
    "validation": [(on_disk.OnDisk, "start"), (on_disk.OnDisk, "correct")],
    "smoothing": [(blockwise, "smoothing_factors")],
    "trials": [(trials.Trials, name) for name in ("start", "in_block", "at_ends")],
    "forward": [(backward.BackwardWalk, "go_forward")],
    "backward": [(LanguageHessians, name) for name in ("_start", "of_next_block", "of_ends")],
    "rounding": [(blockwise.BlockwiseRounding, "_round")],
    "distillation": [(trainer.Trainer, "run")],
    "writing": [(on_disk.OnDisk, "finish")],
    "export": [(Output, "export")],
}
"""Work belongs to the innermost of these functions."""

_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}  # Where the left factor is.
_UNTOUCHED = ("empty", "new_empty", "set", "_unsafe_view", "lift_fresh")
_LOOKUPS = ("index", "index_select", "embedding", "gather")
_CANDIDATE_OPERATIONS = 8  # In the rounding loop, for each weight.


class Counting(Devices):
    """Counts, by phase.

    Attributes:
        counts: the bytes sent "to" the device and "from" it, and those "read" from files of weights; how often the
            ``watched`` weight has "crossed"; the operations of the device's "fp32", "tf32" and "bf16" products, of its
            rounding "loop" and of "cpu products"; and the "elements" and "cpu elements" of all other operators.
    """

    def __init__(self, watched: Tensor) -> None:
        super().__init__()
        self.counts, self.phases, self.watched = defaultdict[str, Counter[str]](Counter), ["loading"], watched
        self._recent = deque[tuple[int, int]](maxlen=2)  # What is read again at once comes from the page cache.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = super().__torch_dispatch__(func, types, args, kwargs), func.overloadpacket.__name__.rstrip("_")
        given, made = ([x for x in tree_leaves(part) if isinstance(x, Tensor)] for part in (args, result))
        if func.is_view or name.startswith(_UNTOUCHED) or not made or any(x.is_meta for x in made):
            return result
        counts, is_remote = self.counts[self.phases[-1]], isinstance(made[0], Remote)
        sources = given[name == "copy" :]
        for x in () if name in _LOOKUPS else sources:
            if x.dtype == self.watched.dtype and scratch.is_mapped(x) and (x.data_ptr(), x.nbytes) not in self._recent:
                self._recent.append((x.data_ptr(), x.nbytes))
                counts["read"] += x.nbytes
        if name in ("copy", "_to_copy") and isinstance(source := sources[0], Remote) != is_remote:
            counts["to" if is_remote else "from"] += made[0].nbytes  # CUDA converts types on the CPU.
            counts["cpu elements"] += source.numel() * (source.dtype != made[0].dtype)
            counts["crossed"] += is_remote and source.dtype == self.watched.dtype and source.equal(self.watched)
        elif operations := _product_operations(name, given, made[0]):
            kind = "tf32" if torch.backends.cuda.matmul.allow_tf32 else "fp32"
            counts["cpu products" if not is_remote else "bf16" if made[0].itemsize == 2 else kind] += operations
        else:
            counts["elements" if is_remote else "cpu elements"] += max(
                x.numel() for x in made + ([] if name in _LOOKUPS else given)
            )
        return result

    def round_tiles(self, work: Work, wave: Wave) -> None:
        """The CPU's loop stands for the Triton kernel, and counts as the device's."""
        if isinstance(work.weights, Remote):
            tiles = sum(work.weights.inner[:, down, :, across].numel() for down, across in wave.places())
            candidates = 1 if work.tries is None else work.tries.shape[1]
            self.counts[self.phases[-1]]["loop"] += tiles * candidates * _CANDIDATE_OPERATIONS
        round_tiles(tree_map_only(Remote, lambda x: x.inner, work), wave)

    def in_phase(self, phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def counted(*args: Any, **kwargs: Any) -> Any:
            self.phases.append(phase)
            try:
                return function(*args, **kwargs)
            finally:
                self.phases.pop()

        return counted

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with torch.device("meta"):  # Its first use lists the constructors, and has to find the real ``torch.tensor``.
            torch.empty(0)
        loss = on_disk.OnDisk.held_back_loss
        changes = [
            # Tuning wins in a real model. In a random one with a few tokens, plain rounding may win by chance.
            (on_disk.OnDisk, "held_back_loss", lambda self, stage: loss(self, stage) + (stage == "start")),
            (devices, "choose", lambda name: FIRST),
            (torch, "tensor", functools.partial(_by_way_of_cpu, torch.tensor)),
            (gptq, "rounding_loop", lambda x: self.round_tiles),
            (walker, "SAVED_BYTES", 0),  # In a large model, distillation runs every block again for its backward.
            (costs.TuningCosts, "_time_inner_loop", lambda *_: 0.0),  # Only a real GPU rounds its matrix fast.
        ]
        for phase, places in PHASES.items():
            changes += [(owner, name, self.in_phase(phase, getattr(owner, name))) for owner, name in places]
        with contextlib.ExitStack() as stack:
            for change in changes:
                stack.enter_context(mock.patch.object(*change))
            with self:
                yield


def _by_way_of_cpu(make: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """``torch.tensor`` drops the values for a meta device, which the stand-in is, before any mode sees them."""
    return make(*args, **kwargs | {"device": CPU}).to(FIRST) if kwargs.get("device") == FIRST else make(*args, **kwargs)


def _product_operations(name: str, given: list[Tensor], result: Tensor) -> int:
    if name in _PRODUCTS:
        return 2 * result.numel() * given[_PRODUCTS[name]].shape[-1]
    if name == "linalg_cholesky_ex":
        return result.numel() * result.shape[-1] // 3
    return 4 * math.prod(given[0].shape) * given[1].shape[-2] if "scaled_dot_product" in name else 0


def count(options: Options, tokens: int, watched: Tensor) -> dict[str, Counter[str]]:
    """Return the counts of a run that tunes on so many tokens."""
    counting, done = Counting(watched), list[job.Results]()
    with mock.patch("qatkit.jobs.dataset.tuning_tokens", lambda *_: tokens), counting.installed():
        job.run_job(options, lambda line: None, done)
    assert done[0].data["verified"]
    return dict(counting.counts)
