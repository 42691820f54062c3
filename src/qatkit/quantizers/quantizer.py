"""The module that holds one tensor's range and puts the tensor on its grid."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from qatkit import kernels
from qatkit.formats.blocks import shortened
from qatkit.formats.format import Format, Role, code_range, is_dynamic, rule_of, type_of
from qatkit.formats.groups import Groups, Pairs, Tokens
from qatkit.formats.pieces import is_finite
from qatkit.formats.ranges import Fitted, bounded
from qatkit.formats.tensor import QuantizedTensor
from qatkit.formats.types import cover, with_zero
from qatkit.kernels import Codes, Grid
from qatkit.kernels.dispatch import is_traced
from qatkit.kernels.rows import ANCHOR_COLUMNS
from qatkit.quantizers import anchors, shards
from qatkit.quantizers.histogram import Histogram
from qatkit.quantizers.search import SEARCHES, best_weight_range
from qatkit.support.errors import QuantizationError, explained
from qatkit.support.pickling import State, Versioned, put_tensors, tensors_of
from qatkit.support.sharding import is_dtensor, own_part, whole
from qatkit.support.torch_internals import in_transform

UNSEEN = -1

Clip = tuple[float, float] | None


class KeepsPrecision(nn.Module):
    """A module whose state moves between devices with its model, but keeps its types under ``model.to(dtype)``."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move, recurse)


class HandPlacedQuantizer(KeepsPrecision):
    """A layer that quantizes its input by a rule of its own, or only observes it. A recording makes it one node."""

    observe_only: bool


class Range(NamedTuple):
    """The buffers of a quantizer that keeps a range.

    Attributes:
        counts: the updates so far (``UNSEEN``; 0 while the range is only this rank's first batch), and how many values
            were not finite.
        anchor: what keeps a chosen range under a rule that moves (see ``anchors``).
    """

    ends: Tensor
    scale: Tensor
    zero_point: Tensor
    counts: Tensor
    memory: Tensor | None
    anchor: Tensor | None = None


class Quantizer(Versioned, KeepsPrecision):
    """The range and the grid of one weight or activation. ``qatkit.quantizers(model)`` lists a model's.

    Calling it puts a tensor on the current grid and changes nothing. Public are the attributes below, ``scale``,
    ``zero_point`` and ``nonfinite``; the other members serve qatkit itself.

    Attributes:
        name: the site's readable name.
        format: the format, with every default filled in.
        qmin: the least code.
        qmax: the greatest code.
        enabled: set it to False to leave the tensor in float.
        frozen: set it to True to keep training from moving the range.
    """

    kind = "quantizer"
    transform: Any = None  # What a subclass does to a tensor before it reaches the grid.
    takes_folds = True  # Whether a batch norm can be folded into a weight that this quantizes.
    multiplies_codes = False  # Whether a layer with this weight multiplies codes, and scales the sums afterwards.
    _range: Tensor
    _step: Tensor
    _zero: Tensor
    _counts: Tensor
    _memory: Tensor | None
    _anchor: Tensor | None

    def __init__(
        self, *, name: str, format: Format, role: Role, axis: int | None = None, size: tuple[int, ...] = ()
    ) -> None:
        super().__init__()
        self.name, self.format, self.enabled, self.frozen = name, format, True, False
        self.qmin, self.qmax = code_range(format, role)
        self.role, self.size = role, tuple(size)
        kind = Pairs if rule_of(format).pairs else Groups
        self.groups = Tokens() if format.granularity == "token" else kind(axis, format.block_size)
        # A dynamic grid is computed from each tensor. Any other has its range in these buffers, or in a subclass's.
        self.dynamic = is_dynamic(format) or (role == "weight" and not rule_of(format).learn)
        self.keeps_range, self._ready = not self.dynamic, self.dynamic
        self._seen: Tensor | None = None
        self._followed: Tensor | None = None
        self._latest: tuple[Tensor, Tensor | None] | None = None
        self._make_state()

    def _make_state(self) -> None:
        format, rule, shape = self.format, rule_of(self.format), self.groups.shape(self.size)
        if self.keeps_range:
            self.register_buffer("_range", torch.zeros(*shape, 2, dtype=torch.float32))
            self.register_buffer("_step", torch.ones(shape, dtype=torch.float32))
            self.register_buffer("_zero", torch.zeros(shape, dtype=torch.int32))
            self.register_buffer("_counts", torch.tensor([UNSEEN, 0]))
            memory = rule.remember(format, torch.zeros(1, 2, dtype=torch.float32))[0]
            self.register_buffer("_memory", memory if memory.numel() else None)
            self.register_buffer("_anchor", torch.zeros(ANCHOR_COLUMNS, dtype=torch.float32) if rule.update else None)
        # Never a scalar, which FSDP2 refuses.
        self._learned = nn.Parameter(torch.zeros(*shape, rule.learned, dtype=torch.float32)) if rule.learn else None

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
        return int(self._counts[1]) if self.keeps_range else 0

    def _current(self) -> tuple[Tensor, Tensor | None]:
        if not self.keeps_range:
            return self._latest or (torch.ones(self.groups.shape(self.size)), None)
        return self.stored_grid()[:2] if self.has_range() else (self._step, self._zero)

    def forward(self, x: Tensor) -> Tensor:
        return self.quantize(x, self.grid(x)) if self.enabled else x

    def extra_repr(self) -> str:
        format = self.format
        width = f"{format.bits} bits" if format.type == "int" else format.type
        return f"{self.name}: {width} per {format.granularity}, range={format.range!r}"

    def around(self, text: str) -> str:
        """Return how a printed graph shows this quantizer on the tensor ``text``."""
        format, number = self.format, type_of(self.format)
        return f"{number.label(format.bits, bool(format.symmetric)) if number.is_integer else format.type}({text})"

    # The grid.

    @property
    def rounds(self) -> bool:
        """Whether a run puts the tensor on this quantizer's grid."""
        return self.enabled

    @property
    def commutes_with_fold(self) -> bool:
        """Whether a gain per channel, of either sign, can go into a weight's scales after it is quantized."""
        keeps_scales = type_of(self.format).scale_dtype == torch.float32
        return self.groups.axis is not None and keeps_scales and not rule_of(self.format).full_range

    def grid(self, x: Tensor, extremes: tuple[Tensor, Tensor] | None = None) -> Grid:
        """Return the grid for ``x``, whose ``extremes`` may be given. A weight that has no range yet gets one."""
        if self.keeps_range:
            self.require_range(x, may_start=False)
            return self.stored_grid()
        if extremes is None:
            extremes = shards.extremes([(x, self.groups)])[0] if is_dtensor(x) else self.groups.min_max(x)
        grid = self.covering(*extremes)._replace(inside="all")  # Nothing is clipped, so all gradients pass.
        if not is_traced() and not in_transform():
            self._latest = grid.scale, grid.zero_point
        return grid

    def next_grid(self, x: Tensor, training: bool) -> Grid:
        """Return the grid for ``x`` in a forward. In training, an activation that has no range yet gets one too."""
        if self.keeps_range:
            self.require_range(x, may_start=training)
            return self.stored_grid()
        return self.grid(x)

    def covering(self, low: Tensor, high: Tensor) -> Grid:
        """Return the grid that this quantizer would have for a range."""
        format, number = self.format, type_of(self.format)
        if fixed := rule_of(format).fixed:
            start, length = fixed
            last = 1 - 2.0 ** (1 - format.bits) if format.symmetric else start + length * (1 - 2.0**-format.bits)
            low, high = torch.full_like(low, -last if format.symmetric else start), torch.full_like(high, last)
        elif format.symmetric and rule_of(format).full_range:
            low = low * (self.qmax / -self.qmin)
        scale, zero = cover(low, high, self.qmin, self.qmax, bool(format.symmetric))
        return Grid(self._as_stored(scale), zero, self.qmin, self.qmax, levels=number.levels)

    def _as_stored(self, scale: Tensor) -> Tensor:
        is_short = self.format.short_scales and self.groups.block is not None
        return shortened(scale.float()).to(scale.dtype) if is_short else type_of(self.format).stored(scale)

    def stored_grid(self, kept: tuple[Tensor, Tensor, Tensor] | None = None) -> Grid:
        """Return the grid of the stored range or, with ``kept``, of a copy of its ends, scale and zero point."""
        if kept is None and not self.training and not is_traced() and not in_transform():
            self.follow_range()
        ends, scale, stored_zero = kept or (self._range, self._step, self._zero)
        rule, number = rule_of(self.format), type_of(self.format)
        zero = None if self.format.symmetric else stored_zero.float()
        if rule.learn and self._learned is not None:
            offsets = bounded(shards.gathered(self._learned.detach() if self.frozen else self._learned))
            # Copies, since the graph keeps them.
            scale, zero = rule.learn(Fitted(ends.clone(), scale.clone(), zero, self.qmin, self.qmax), offsets)
            scale = self._as_stored(scale)
        return Grid(scale, zero, self.qmin, self.qmax, inside=rule.inside, levels=number.levels)

    @torch.no_grad()
    def follow_range(self) -> None:
        """Refit the scale and the zero point to the range, which an average of models changes without them."""
        ends = self._range
        if not (ends.is_cpu and self._followed is not None and torch.equal(ends, self._followed)):
            grid = self.covering(*ends.unbind(-1))
            self._step.data.copy_(grid.scale)  # Through .data, since a waiting graph may hold these very values.
            if grid.zero_point is not None:
                self._zero.data.copy_(grid.zero_point)
            self._followed = ends.clone() if ends.is_cpu else None

    def quantize(self, x: Tensor, grid: Grid, codes: Codes | None = None) -> Tensor:
        if is_dtensor(x):
            return shards.on_parts(x, self.groups, grid, Groups.fake_quantize)
        return self.groups.fake_quantize(x, grid, codes)

    @torch.no_grad()
    def to_codes(self, weight: Tensor) -> QuantizedTensor:
        if not is_finite(weight) and weight.isnan().any():
            raise QuantizationError(f"{self.name} holds NaN, which no integer can store; training has diverged")
        return QuantizedTensor.of(self.name, weight, self.grid(weight), self.groups, self.format.bits, self.format.type)

    # The range.

    @property
    def calibrates(self) -> bool:
        """Whether ``calibrate`` sets this quantizer's range from data."""
        return self.role == "activation" and self.keeps_range

    @property
    def learned(self) -> Tensor | None:
        """The offsets from the calibrated grid that an optimizer trains."""
        return self._learned

    def cast_learned(self, fn: Callable[[Tensor], Tensor]) -> None:
        """Let a cast of the model reach the offsets. The grid that they give is still computed in float32."""
        assert self._learned is not None
        self._learned.grad, self._learned.data = None, fn(self._learned.data)

    @property
    def search(self) -> str | None:
        """The name of the search for the first range, if any. Learned grids under 8 bits start better from one."""
        rule = rule_of(self.format)
        return rule.search or ("mse" if rule.learn and self.format.bits < 8 else None)

    def range(self) -> Range:
        return Range(self._range, self._step, self._zero, self._counts, self._memory, self._anchor)

    def addresses(self) -> list[Any]:
        """Return the addresses of the buffers and the statistics, by which a ``Bank`` notices that one has moved."""
        return [None if t is None else t.data_ptr() for t in (*self._buffers.values(), self._seen)]

    def calibrated_scale(self) -> Tensor:
        """Return the scale that learned offsets start from."""
        if not self.training:
            self.follow_range()
        return self._buffers["_step"]  # type: ignore[return-value]

    def show(self, scale: Tensor) -> None:
        """Note the scale of a weight that the fast path has rounded, so that the ``scale`` property shows it."""
        vars(self)["_latest"] = scale, None

    def has_range(self, *, recheck: bool = False) -> bool:
        """Whether data has set the range. A yes is cached; pass ``recheck`` after the buffers have been restored."""
        # The flag spares a GPU the wait for the counter. Buffers can be filled behind our back, as in an EMA copy.
        if self.keeps_range and (recheck or not self._ready):
            self._ready = bool((self._counts[0] != UNSEEN) | self._range.any())
        return self._ready

    def require_range(self, x: Tensor, *, may_start: bool) -> None:
        """If there is no range yet, take it from ``x``: always for a weight, and otherwise only with ``may_start``."""
        if self._step.device != x.device and not x.is_meta:  # The model is spread over devices.
            self.to(x.device)
        if self.role == "weight" and x.shape != self.size and self.groups.shape(x.shape) != self._step.shape:
            raise QuantizationError(
                f"the shape of {self.name} has changed since prepare, from {list(self.size)} to {list(x.shape)}, and "
                "its learned steps no longer fit; prepare the model at this size, or use range='minmax' for it"
            )
        if self.has_range():
            return
        if not may_start and self.role != "weight":
            raise QuantizationError(
                f"{self.name} has no range yet; call qatkit.calibrate(model, batches) or train on a batch first"
            )
        x = whole(x.detach())
        low, high = self.groups.min_max(x)
        empty = self.role == "activation" and bool(low > high)
        if self.search and self.role == "weight":
            low, high = best_weight_range(x, self.groups, low, high, self.covering)
        elif self.search:
            low, high = SEARCHES[self.search](Histogram().add(x), self.covering)
        # With no finite value this grid serves for now, and the next tensor starts the range again.
        self.set_range(low, high, updates=UNSEEN if empty else int(self.role == "weight"))

    @torch.no_grad()
    def set_range(self, low: Tensor, high: Tensor, *, updates: int = 1) -> None:
        """Start over from this range. The learned offsets are left as they are, since a graph may hold them.

        With ``updates`` above zero the range counts as calibrated, and training keeps it until the data changes.
        """
        low, high = with_zero(low, high)
        grid, ends = self.covering(low, high), torch.stack([low, high], dim=-1).to(self._range)
        if self._anchor is not None and updates > 0:
            self._anchor.copy_(anchors.replaced_anchor(self._anchor, self._range, ends))
        elif self._anchor is not None:
            self._anchor.zero_()
        self._range.copy_(ends)
        self._step.copy_(grid.scale)
        if grid.zero_point is not None:
            self._zero.copy_(grid.zero_point)
        if self._memory is not None:
            self._memory.copy_(rule_of(self.format).remember(self.format, self._range[None])[0])
        self._counts[0].fill_(updates)
        self._ready, self._followed = updates != UNSEEN, None

    @torch.no_grad()
    def reset(self) -> None:
        """Forget everything that data and training have set."""
        self._seen = None
        if self.keeps_range:
            self.set_range(*torch.zeros_like(self._range).unbind(-1), updates=UNSEEN)
            self._step.fill_(1)
            self._counts[1].zero_()
            for parameter in self.parameters():
                parameter.zero_()

    def statistics(self) -> Tensor:
        """Return this step's statistics. They stay out of the buffers, which DDP overwrites with rank 0's."""
        if self._seen is None or self._seen.device != self._buffers["_step"].device:  # type: ignore[union-attr]
            self._seen = empty_statistics(self._step.device)
        return self._seen

    def observe(self, x: Tensor, clip: Clip = None) -> None:
        """Add a training batch to the statistics, without quantizing it."""
        if self.keeps_range:
            x = x if clip is None else x.clamp(*clip)
            self.require_range(x, may_start=True)
            kernels.observe(own_part(x), self.statistics())

    # What is stored.

    def spec(self) -> dict[str, Any]:
        """Return the plan's entry for this quantizer, which ``from_spec`` takes."""
        fields = dataclasses.asdict(self.format)
        return {"format": fields, "role": self.role, "axis": self.groups.axis, "size": list(self.size)}

    @classmethod
    def from_spec(cls, name: str, spec: dict[str, Any]) -> "Quantizer":
        return cls(name=name, **arguments_of(spec))

    def fits(self, spec: dict[str, Any]) -> bool:
        """Whether this quantizer can take the state of the one that a stored plan describes."""
        return "format" in spec and arguments_of(spec) == arguments_of(self.spec())

    def state(self) -> State:
        switches = {"enabled": self.enabled, "frozen": self.frozen, "training": self.training}
        return {"name": self.name, "spec": self.spec(), "tensors": tensors_of(self), "latest": self._latest} | switches

    def restore(self, state: State) -> None:
        Quantizer.__init__(self, name=state["name"], **arguments_of(state["spec"]))
        self._take(state)

    def _take(self, state: State) -> None:
        put_tensors(self, state["tensors"] | self.not_stored(state["tensors"]))
        self.enabled, self.frozen, self._latest = state["enabled"], state["frozen"], state["latest"]
        self.train(state["training"])

    def not_stored(self, stored: dict[str, Any], prefix: str = "") -> dict[str, Tensor]:
        """Return initial values for the buffers that a state from an earlier release lacks."""
        ends, key = stored.get(f"{prefix}_range"), f"{prefix}_anchor"
        is_lacking = ends is not None and key not in stored and self._buffers.get("_anchor") is not None
        return {key: ends.new_zeros(ANCHOR_COLUMNS)} if is_lacking else {}  # type: ignore[union-attr]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        state_dict.update(self.not_stored(state_dict, prefix))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if any(key.startswith(prefix) for key in state_dict):
            self._ready, self._seen, self._followed = not self.keeps_range, None, None


def arguments_of(spec: dict[str, Any]) -> dict[str, Any]:
    """Return a stored quantizer's arguments, with defaults for the format's fields that its writer did not have."""
    with explained("the checkpoint has a format that is unknown here; upgrade qatkit", (TypeError,)):
        return {**spec, "format": Format(**spec["format"])}


def empty_statistics(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        seen = torch.zeros(3, dtype=torch.float32, device=device)  # Filled there: a copy from the host would wait.
        seen[0].fill_(math.inf)
        seen[1].fill_(-math.inf)
        return seen
