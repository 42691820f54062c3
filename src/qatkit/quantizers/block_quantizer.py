"""The quantizer of a weight whose state is its block scales, exactly as the file will hold them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.formats.blocks import BlockScales, tensor_scale_for
from qatkit.formats.format import Format, is_searched, searched_type
from qatkit.formats.pieces import Rows, is_finite, row_pieces
from qatkit.formats.ranges import SEARCHED, bounded
from qatkit.formats.tensor import QuantizedTensor
from qatkit.formats.types import exact_levels
from qatkit.kernels import Grid
from qatkit.kernels.dispatch import has_memory, is_traced
from qatkit.quantizers import shards
from qatkit.quantizers.quantizer import UNSEEN, Quantizer, Range
from qatkit.quantizers.scale_search import round_blocks
from qatkit.support import scratch
from qatkit.support.errors import QuantizationError, warn
from qatkit.support.pickling import State
from qatkit.support.sharding import own_part, whole
from qatkit.support.torch_internals import in_transform


class BlockQuantizer(Quantizer):
    """A search on the first weight that it sees sets the scales. Training then learns a factor on each super-scale.

    The buffer ``_units`` holds the super-scales; its name is part of the stored format.

    Attributes:
        number: its number type, whose ``blocks`` say how the scales are stored.
        fused: the quantizers of all the weights that the runtime joins into one matrix with this one, itself included.
    """

    kind = "block quantizer"
    _units: Tensor
    _multipliers: Tensor | None

    def _make_state(self) -> None:
        format, (rows, length) = self.format, self.as_rows(torch.empty(self.size, device="meta")).shape
        if len(self.size) > 2 and format.range == "searched" and format.block_size == length:
            format = dataclasses.replace(format, granularity="channel", block_size=None)  # Each expert's channels.
        self.number, self.fused = searched_type(format, length), [self]
        assert self.number.blocks is not None
        self.blocks = blocks = self.number.blocks
        parts = 1 + blocks.shifts
        # The multipliers are stored as floats, so that averaging two models' buffers averages them too.
        multipliers = torch.ones(rows, length // blocks.size, parts, dtype=torch.float16) if blocks.group > 1 else None
        self.register_buffer("_units", torch.zeros(rows, length // blocks.span, parts, dtype=torch.float16))
        self.register_buffer("_multipliers", multipliers)
        self.register_buffer("_counts", torch.tensor([UNSEEN, 0]))
        self._learned = nn.Parameter(torch.zeros(self._units.shape, dtype=torch.float32))

    def map_like(self, weight: Tensor) -> None:
        """Move the state to the disk if the weight lies in a file, since it grows with the model too."""
        if is_traced() or in_transform() or not (has_memory(weight) and scratch.is_mapped(weight)):
            return
        for tensor in (*self.parameters(), *self.buffers()):
            is_plain = type(tensor.data) is Tensor and tensor.is_cpu
            if is_plain and tensor.nbytes >= scratch.SMALLEST and not scratch.is_mapped(tensor):
                tensor.data = scratch.copy(tensor)  # A file for each, since torch.save wants one type in a storage.

    def as_rows(self, like_weight: Tensor) -> Tensor:
        """Return the weight or its scales with a row for each output, of one expert after another."""
        return self.groups.as_rows(like_weight, len(self.size))

    def from_rows(self, rows: Tensor) -> Tensor:
        return self.groups.from_rows(rows, self.size)

    def scales(self, start: BlockScales | None = None) -> BlockScales:
        """Return the scales that the file would hold now: the searched ones, or ``start``, times what was learned."""
        super_scales, multipliers = start or (self._units, self._multipliers)
        scales = BlockScales(super_scales, None if multipliers is None else multipliers.round())
        return scales.moved(self._offsets(), self.blocks.mantissa, self.tensor_scale(super_scales))

    def _scales_of(self, some: Rows, tensor_scale: Tensor | None) -> BlockScales:
        """Return ``scales().rows(some)``."""
        super_scales, multipliers = BlockScales(self._units, self._multipliers).rows(some)
        scales = BlockScales(super_scales, None if multipliers is None else multipliers.round())
        return scales.moved(self._offsets(some), self.blocks.mantissa, tensor_scale)

    def _offsets(self, some: Rows | None = None) -> Tensor:
        assert self._learned is not None
        learned = shards.gathered(self._learned.detach() if self.frozen else self._learned)
        return bounded(learned if some is None else learned[some])

    def greatest_super_scale(self, super_scales: Tensor | None = None) -> Tensor:
        return ((self._units if super_scales is None else super_scales).float() * self._offsets().detach().exp()).amax()

    def tensor_scale(self, super_scales: Tensor | None = None) -> Tensor | None:
        """Return NVFP4's scale for the whole tensor, which all fused weights share. Other types have none."""
        if not self.blocks.tensor_scale:
            return None
        peaks = [
            other.greatest_super_scale(super_scales if other is self else None).to(self._units.device)
            for other in self.fused
        ]
        return tensor_scale_for(torch.stack(peaks).amax())

    @torch.no_grad()
    def set_scales(self, scales: BlockScales) -> None:
        """Take the result of a search, from any device. The learned offsets stay, since a graph may hold them."""
        self._units.copy_(scales.super_scales)
        if self._multipliers is not None and scales.multipliers is not None:
            self._multipliers.copy_(scales.multipliers)
        self._counts[0].fill_(1)
        self._ready = True

    def stored_grid(self, kept: tuple[Tensor, Tensor, Tensor] | None = None) -> Grid:
        start = None
        if kept is not None:
            parts, both = self._units.shape[2], torch.stack(kept[1:], -1)
            per_block = self.as_rows(both) if self.groups.block else both.unsqueeze(1)
            super_scales = per_block[:, :: self.blocks.group, :parts]
            start = BlockScales(super_scales, None if self._multipliers is None else self.as_rows(kept[0])[..., :parts])
        scale, shift = (None if t is None else self.from_rows(t) for t in self.scales(start).per_block())
        assert scale is not None
        scale = self._divisor(scale if self.groups.block else scale.flatten())
        return Grid(scale, None, self.qmin, self.qmax, shift=shift, levels=self.number.levels)

    def range(self) -> Range:
        """Pack the state into a ``Range`` for a compiled graph. ``stored_grid`` unpacks it again."""
        multipliers = torch.ones_like(self._units) if self._multipliers is None else self._multipliers
        super_scales = self._units.repeat_interleave(multipliers.shape[1] // self._units.shape[1], 1)
        shape = (*self.groups.shape(self.size), 2)
        ends, super_scales = (
            self.from_rows(t.float().expand(-1, -1, 2)).contiguous().view(shape) for t in (multipliers, super_scales)
        )
        return Range(ends, super_scales[..., 0].contiguous(), super_scales[..., 1].contiguous(), self._counts, None)

    def _current(self) -> tuple[Tensor, Tensor | None]:
        return self.stored_grid()[:2] if self.has_range() else (torch.ones(self.groups.shape(self.size)), None)

    @property
    def commutes_with_fold(self) -> bool:
        return False

    def extra_repr(self) -> str:
        return super().extra_repr() if self.format.range in SEARCHED else f"{self.name}: {self.format.type}"

    def has_range(self, *, recheck: bool = False) -> bool:
        if recheck or not self._ready:
            self._ready = bool(self._units.any())
        return self._ready

    def require_range(self, x: Tensor, *, may_start: bool) -> None:
        if self._units.device != x.device and not x.is_meta:
            self.to(x.device)
        if x.shape != self.size:
            raise QuantizationError(
                f"the shape of {self.name} has changed since prepare, from {list(self.size)} to {list(x.shape)}, and "
                "its scales no longer fit; make such changes, as resize_token_embeddings, before prepare"
            )
        self.map_like(x)
        if not self.has_range():
            weight = whole(x.detach())
            pieces = (self.groups.take_rows(weight, some) for some in self._pieces())
            with torch.autocast(x.device.type, enabled=False):  # The search needs float32, and its scales are float16.
                self.set_scales(BlockScales.concatenated(round_blocks(rows, self.number).scales for rows in pieces))

    def _pieces(self) -> list[Rows]:
        return row_pieces(self.groups.matrix_shape(self.size))

    @torch.no_grad()
    def reset(self) -> None:
        assert self._learned is not None
        self._units.zero_()
        self._counts[0].fill_(UNSEEN)
        own_part(self._learned).zero_()
        self._ready = False

    def to_codes(self, weight: Tensor) -> QuantizedTensor:
        return self.codes_on_demand(weight).whole()

    @torch.no_grad()
    def codes_on_demand(self, weight: Tensor) -> QuantizedTensor:
        """Return the weight without holding its codes. It, and the scales, must not change while that is in use."""
        self.require_range(weight, may_start=False)
        return self._on_demand(functools.partial(self._rounded_rows, weight.detach(), self.tensor_scale()))

    def _on_demand(self, make_rows: Callable[[Rows], QuantizedTensor]) -> QuantizedTensor:
        format = self.format
        codes = torch.empty(self.size, dtype=self.number.dtype(format.bits, True), device="meta")
        scale = torch.empty(self.groups.shape(self.size), dtype=torch.float32, device="meta")
        return QuantizedTensor(
            self.name, codes, scale, None, self.groups, format.bits, format.type, make_rows=make_rows
        )

    @torch.no_grad()
    def _rounded_rows(self, weight: Tensor, tensor_scale: Tensor | None, some: Rows) -> QuantizedTensor:
        rows, groups = self.groups.take_rows(weight, some), self.groups.of_matrix()
        if not is_finite(rows):
            raise QuantizationError(f"{self.name} is not finite, which no code can store; training has diverged")
        scales = self._scales_of(some, tensor_scale)
        scale, shift = scales.per_block()
        if shift is not None:
            rows = (rows.float().unflatten(1, (shift.shape[1], -1)) - shift.unsqueeze(2)).flatten(1)
        scale = self._divisor(scale if groups.block else scale.flatten())
        codes = groups.codes(rows, Grid(scale, None, self.qmin, self.qmax, levels=self.number.levels))
        return self._rows(codes.to(self.number.dtype(self.format.bits, True)), scale, scales)

    def _rows(self, codes: Tensor, scale: Tensor, scales: BlockScales) -> QuantizedTensor:
        format = self.format
        return QuantizedTensor(self.name, codes, scale, None, self.groups.of_matrix(), format.bits, format.type, scales)

    def _divisor(self, scale: Tensor) -> Tensor:
        """Return the scales as the kernels get them."""
        return scale


class KeptQuantizer(BlockQuantizer):
    """Holds the scales that a weight shipped with, in float32. Nothing searches or learns them, so its codes stay.

    Attributes:
        block_height: how many rows of a matrix have the same scales.
    """

    kind = "kept quantizer"
    _pinned: QuantizedTensor | None = None

    def __init__(self, *, block_height: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.block_height, self.frozen = block_height, True

    def _make_state(self) -> None:
        super()._make_state()
        self._units, self._learned = self._units.float(), None

    def scales(self, start: BlockScales | None = None) -> BlockScales:
        return start or BlockScales(self._units)

    def _scales_of(self, some: Rows, tensor_scale: Tensor | None) -> BlockScales:
        return self.scales().rows(some)

    def _divisor(self, scale: Tensor) -> Tensor:
        """A block of zeros may have shipped with any scale, and the kernels divide by it."""
        least = torch.finfo(torch.float32).tiny
        return scale.where(scale.abs() >= least, least)

    def reset(self) -> None:
        """No data has set these scales."""

    def pin(self, weight: Tensor) -> None:
        """Hold on to the codes before the weight is cast to 16 bits, in which float16 may merge the smallest ones."""
        pinned = self.to_codes(weight)
        self._pinned = pinned._replace(codes=scratch.copy(pinned.codes)) if scratch.is_mapped(weight) else pinned

    @torch.no_grad()
    def codes_on_demand(self, weight: Tensor) -> QuantizedTensor:
        rounded, pinned, weight = super().codes_on_demand(weight), self._pinned, weight.detach()
        if pinned is not None and all(
            pinned.rows(some).dequantize().to(weight).equal(self.groups.take_rows(weight, some))
            for some in self._pieces()
        ):
            return self._on_demand(pinned.rows)._replace(block_height=self.block_height, is_kept=pinned.is_kept)
        if any(self._exact_levels(weight, some) is None for some in self._pieces()):
            warn(
                f"{self.name} has changed since prepare, and is rounded with the scales that it shipped with; to have "
                "new ones searched, name it in a rule"
            )
            return rounded._replace(block_height=self.block_height)
        kept = self._on_demand(functools.partial(self._kept_rows, weight))
        return kept._replace(block_height=self.block_height, is_kept=True)

    def _exact_levels(self, weight: Tensor, some: Rows) -> Tensor | None:
        return exact_levels(self.groups.take_rows(weight, some), self._units[some][..., 0], self.format.type)

    def _kept_rows(self, weight: Tensor, some: Rows) -> QuantizedTensor:
        levels, scales = self._exact_levels(weight, some), self.scales().rows(some)
        assert levels is not None
        scale = scales.super_scales[..., 0]
        return self._rows(levels, scale if self.groups.block else scale.flatten(), scales)

    def spec(self) -> dict[str, Any]:
        return super().spec() | {"block_height": self.block_height}

    def restore(self, state: State) -> None:
        spec = dict(state["spec"])
        block_height = spec.pop("block_height")
        super().restore(state | {"spec": spec})
        self.block_height = block_height


def quantizer_for(format: Format, **arguments: Any) -> Quantizer:
    if "block_height" in arguments:
        return KeptQuantizer(format=format, **arguments)
    return (BlockQuantizer if is_searched(format) else Quantizer)(format=format, **arguments)
