"""The module that holds one tensor's range and puts the tensor on its grid."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from qatkit import kernels
from qatkit.errors import QuantizationError
from qatkit.formats.format import Format, Role, code_range, is_dynamic
from qatkit.formats.groups import Groups, Tokens
from qatkit.formats.ranges import RANGE_RULES, Fitted, RangeRule, bounded, fit_grid, with_zero
from qatkit.kernels import Codes, Grid
from qatkit.kernels.dispatch import is_traced
from qatkit.kernels.grid import Rounding
from qatkit.quantizers.histogram import Histogram
from qatkit.quantizers.search import SEARCHES, shrunk
from qatkit.quantizers.shards import Spread, extremes, on_parts
from qatkit.sharding import is_spread, own_part, whole

UNSEEN = -1


class KeepsPrecision(nn.Module):
    """A module whose state moves between devices with its model, but keeps its types under ``model.to(dtype)``."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move, recurse)


class Quantizer(KeepsPrecision):
    """The range and the grid of one weight or activation. ``qatkit.quantizers(model)`` lists a model's.

    Calling it puts a tensor on the current grid and changes nothing.

    Attributes:
        name: the site's readable name.
        format: the format, with every default filled in.
        qmin: the least code.
        qmax: the greatest code.
        enabled: set it to False to leave the tensor in float.
        frozen: set it to True to keep training from moving the range.
    """

    _opaque = False  # Whether a subclass does its work in ``forward`` alone, and has no ``_grid``.
    _spread: Spread | None = None
    _range: Tensor
    _step: Tensor
    _zero: Tensor
    _memory: Tensor | None
    # Updates so far (UNSEEN; 0 while the range is only this rank's first batch), and non-finite values.
    _counts: Tensor

    def __init__(
        self, *, name: str, format: Format, role: Role, axis: int | None = None, size: tuple[int, ...] = ()
    ) -> None:
        super().__init__()
        self.name, self.format, self.enabled, self.frozen = name, format, True, False
        self.qmin, self.qmax = code_range(format, role)
        self._role, self._size = role, tuple(size)
        self._groups = Tokens() if format.granularity == "token" else Groups(axis, format.block_size)
        rule, shape = self._rule, self._groups.shape(self._size)
        self._follows = is_dynamic(format) or (role == "weight" and not rule.learn)
        self._ready = self._follows
        self._seen: Tensor | None = None
        self._cached: Any = None  # The quantized weight, while it is evaluated and does not change.
        self._latest: tuple[Tensor, Tensor | None] | None = None
        if not self._follows:
            self.register_buffer("_range", torch.zeros(*shape, 2, dtype=torch.float32))
            self.register_buffer("_step", torch.ones(shape, dtype=torch.float32))
            self.register_buffer("_zero", torch.zeros(shape, dtype=torch.int32))
            self.register_buffer("_counts", torch.tensor([UNSEEN, 0]))
            memory = rule.remember(format, torch.zeros(1, 2, dtype=torch.float32))[0]
            self.register_buffer("_memory", memory if memory.numel() else None)
        # Never a scalar, which FSDP2 refuses.
        self._learned = nn.Parameter(torch.zeros(*shape, rule.learned, dtype=torch.float32)) if rule.learn else None

    @property
    def _rule(self) -> RangeRule:
        return RANGE_RULES[self.format.range or ""]

    @property
    def _rounding(self) -> Rounding:
        return "e4m3" if self.format.type == "e4m3" else "even"

    @property
    def _search(self) -> str | None:
        """The search that finds a first range. Learning is slow to undo a start at the extremes of a coarse grid."""
        return self._rule.search or ("mse" if self._rule.learn and self.format.bits < 8 else None)

    @property
    def _calibrates(self) -> bool:
        """Whether ``calibrate`` sets this quantizer's range from data."""
        return self._role == "activation" and not self._follows

    @property
    def _commutes_with_fold(self) -> bool:
        """Whether a gain per channel, of either sign, can go into a weight's scales after it is quantized."""
        return self._groups.axis is not None and not self._rule.full_range

    @property
    def scale(self) -> Tensor:
        """The distance between two levels: a scalar, one per channel, or one per block in ONNX's layout.

        Per token, it holds the scales of the last input, in that input's shape with a last axis of 1.
        """
        return self._current()[0].detach().clone()

    @property
    def zero_point(self) -> Tensor:
        """The code of zero, as int32 in the shape of ``scale``."""
        scale, zero = self._current()
        return torch.zeros_like(scale, dtype=torch.int32) if zero is None else zero.detach().to(torch.int32, copy=True)

    @property
    def nonfinite(self) -> int:
        """How many NaNs and infinities were kept out of the range since calibration began."""
        return 0 if self._follows else int(self._counts[1])

    def forward(self, x: Tensor) -> Tensor:
        return self._quantize(x, self._grid(x)) if self.enabled else x

    def _quantize(self, x: Tensor, grid: Grid, codes: Codes | None = None) -> Tensor:
        if not is_spread(x):
            return self._groups.fake_quantize(x, grid, codes)
        return on_parts(x, self._groups, grid, Groups.fake_quantize)

    def _extremes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not is_spread(x):
            return self._groups.min_max(x)
        if self._spread is not None and self._spread.weight is x and self._spread.extremes is not None:
            return self._spread.extremes
        return extremes([(x, self._groups)])[0]

    def extra_repr(self) -> str:
        format = self.format
        width = f"{format.bits} bits" if format.type == "int" else format.type
        return f"{self.name}: {width} per {format.granularity}, range={format.range!r}"

    def _around(self, text: str) -> str:
        """Return how a printed graph shows this quantizer on the tensor ``text``."""
        if self.format.type != "int":
            return f"{self.format.type}({text})"
        return f"{'int' if self.format.symmetric else 'uint'}{self.format.bits}({text})"

    def _preprocessed(self, x: Tensor) -> Tensor:
        """Return ``x`` as it reaches the grid. A subclass may transform it first."""
        return x

    def _current(self) -> tuple[Tensor, Tensor | None]:
        if not self._follows:
            if not self._has_range():
                return self._step, None if self.format.symmetric else self._zero
            return self._stored_grid()[:2]
        return self._latest or (torch.ones(self._groups.shape(self._size)), None)

    def _has_range(self) -> bool:
        # The flag spares a GPU the wait for the counter. Buffers can be filled behind our back, as in an EMA copy.
        if not self._ready:
            self._ready = bool(self._counts[0] != UNSEEN)
        return self._ready

    def _grid(self, x: Tensor, *, may_start: bool = False) -> Grid:
        """Return the grid for ``x``. A weight, or with ``may_start`` an activation, sets an unset range."""
        if self._follows:
            grid = self._own_grid(x)
            if not is_traced():
                self._latest = grid.scale, grid.zero_point
            return grid
        self._ensure_range(x, may_start=may_start)
        return self._stored_grid()

    def _ensure_range(self, x: Tensor, *, may_start: bool) -> None:
        if not self._has_range():
            if not may_start and self._role != "weight":
                raise QuantizationError(
                    f"{self.name} has no range yet; call qatkit.calibrate(model, batches) or train on a batch first"
                )
            self._start_from(x)

    def _own_grid(self, x: Tensor) -> Grid:
        """Return the grid that covers ``x``. Nothing is clipped, so every element passes its gradient."""
        return self._covering(*self._extremes(x))._replace(inside="all")

    def _quantize_rows(self, rows: Tensor) -> Tensor:
        """Quantize some rows of a table whose scales follow its rows."""
        return self._groups.fake_quantize(rows, self._own_grid(rows))

    def _stored_grid(self) -> Grid:
        if self._learned is None:
            return self._grid_from(self._range, self._step, self._zero)
        return self._grid_from(self._range.clone(), self._step.clone(), self._zero)  # A graph keeps them.

    def _grid_from(self, ranges: Tensor, scale: Tensor, stored_zero: Tensor) -> Grid:
        rule, zero = self._rule, None if self.format.symmetric else stored_zero.float()
        if rule.learn and self._learned is not None:
            offsets = bounded(_gathered(self._learned.detach() if self.frozen else self._learned))
            scale, zero = rule.learn(Fitted(ranges, scale, zero, self.qmin, self.qmax), offsets)
        return Grid(scale, zero, self.qmin, self.qmax, self._rounding, rule.inside)

    def _fit(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.format.symmetric and self._rule.full_range:
            low = low * (self.qmax / -self.qmin)
        return fit_grid(low, high, self.qmin, self.qmax, bool(self.format.symmetric))

    def _covering(self, low: Tensor, high: Tensor) -> Grid:
        return Grid(*self._fit(low, high), self.qmin, self.qmax, self._rounding)

    def _start_from(self, x: Tensor) -> None:
        x = whole(x.detach())
        low, high = self._groups.min_max(x)
        empty = self._role == "activation" and bool(low > high)
        if self._search and self._role == "weight":
            low, high = shrunk(x, self._groups, low, high, self._covering)
        elif self._search:
            low, high = SEARCHES[self._search](Histogram().add(x), self._covering)
        self._start(low, high, updates=int(self._role == "weight"))
        if empty:  # No finite value: this grid serves for now, and the next tensor starts the range again.
            self._counts[0].fill_(UNSEEN)
            self._ready = False

    @torch.no_grad()
    def _start(self, low: Tensor, high: Tensor, *, updates: int = 1) -> None:
        """Take a range as the first one. Learned offsets are left as they are: a graph may hold them."""
        low, high = with_zero(low, high)
        scale, zero = self._fit(low, high)
        self._range.copy_(torch.stack([low, high], dim=-1))
        self._step.copy_(scale)
        if zero is not None:
            self._zero.copy_(zero)
        if self._memory is not None:
            self._memory.copy_(self._rule.remember(self.format, self._range[None])[0])
        self._counts[0].fill_(updates)
        self._ready = True

    def _count_nonfinite(self, count: Tensor) -> None:
        if not self._follows:
            self._counts[1] = count

    @torch.no_grad()
    def _reset(self) -> None:
        """Forget everything that data and training have set."""
        self._seen = None
        if not self._follows:
            self._ready = False
            self._counts.copy_(torch.tensor([UNSEEN, 0]))
            self._range.zero_()
            self._step.fill_(1)
            self._zero.zero_()
            if self._memory is not None:
                self._memory.copy_(self._rule.remember(self.format, self._range[None])[0])
            for parameter in self.parameters():
                parameter.zero_()

    def _statistics(self) -> Tensor:
        """Return this step's statistics. They stay out of the buffers, which DDP overwrites with rank 0's."""
        if self._seen is None or self._seen.device != self._step.device:
            self._seen = empty_statistics(self._step.device)
        return self._seen

    def _observe(self, x: Tensor, clip: tuple[float, float] | None = None) -> None:
        if not self._follows:
            x = x if clip is None else x.clamp(*clip)
            self._ensure_range(x, may_start=True)
            kernels.observe(own_part(x), self._statistics())

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cached": None, "_spread": None}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if any(key.startswith(prefix) for key in state_dict):
            self._ready, self._seen = self._follows, None


def _gathered(offsets: Any) -> Tensor:
    """Return learned offsets whole. They are sharded here if FSDP made a unit of the first layer, which hosts them."""
    if not is_spread(offsets):
        return offsets
    from torch.distributed.tensor import Partial

    return offsets.full_tensor(grad_placements=[Partial("avg")] * offsets.device_mesh.ndim)


def recheck_ranges(model: nn.Module) -> None:
    """Have a model's quantizers look again whether they have a range, after their buffers were put back."""
    for module in model.modules():
        if isinstance(module, Quantizer):
            module._ready = module._follows


def empty_statistics(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        seen = torch.zeros(3, dtype=torch.float32, device=device)  # Filled there: a copy from the host would wait.
        seen[0].fill_(math.inf)
        seen[1].fill_(-math.inf)
        return seen
