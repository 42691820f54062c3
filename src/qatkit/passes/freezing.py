"""A layer's weights as the integers that get deployed."""

from typing import NamedTuple

import torch
from torch import Tensor

from qatkit.errors import QuantizationError
from qatkit.formats.groups import Groups
from qatkit.formats.ranges import SMALLEST_SCALE
from qatkit.plan import Site
from qatkit.quantizers.quantizer import Quantizer
from qatkit.run import folding
from qatkit.run.engine import Engine


class FrozenWeight(NamedTuple):
    """``weight = (codes - zero_point) * scale``, with the scales laid out by ``groups``.

    Attributes:
        zero_point: None for signed codes around 0.
    """

    name: str
    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    groups: Groups
    bits: int

    @property
    def is_fp8(self) -> bool:
        return self.codes.dtype == torch.float8_e4m3fn

    def transposed(self) -> "FrozenWeight":
        axis, block = self.groups
        scale, zero = (t if t is None or t.dim() < 2 else t.t() for t in (self.scale, self.zero_point))
        assert scale is not None
        groups = Groups(None if axis is None else 1 - axis, block)
        return self._replace(codes=self.codes.t(), scale=scale, zero_point=zero, groups=groups)


class FrozenLayer(NamedTuple):
    """A weighted op with its batch norm folded in.

    Attributes:
        bias: int32 codes at ``bias_scale``, or floats if that is None.
    """

    weight: FrozenWeight
    bias: Tensor | None = None
    bias_scale: Tensor | None = None


def _narrow(codes: Tensor, bits: int, signed: bool) -> Tensor:
    return codes.to((torch.int8 if signed else torch.uint8) if bits <= 8 else torch.int32)


@torch.no_grad()
def freeze_weight(quantizer: Quantizer, weight: Tensor) -> FrozenWeight:
    if torch.isnan(weight).any():
        raise QuantizationError(f"{quantizer.name} holds NaN, which no integer can store; training has diverged")
    grid, groups, bits = quantizer._grid(weight), quantizer._groups, quantizer.format.bits
    codes, zero = groups.codes(weight, grid), grid.zero_point
    if zero is not None:
        codes = codes + groups.spread(zero, weight.shape)
        zero = _narrow(zero, bits, signed=False)
    codes = codes.to(torch.float8_e4m3fn) if grid.rounding == "e4m3" else _narrow(codes, bits, zero is None)
    return FrozenWeight(quantizer.name, codes, grid.scale.detach().float().clone(), zero, groups, bits)


@torch.no_grad()
def freeze_layer(
    engine: Engine, site: Site, weight: Tensor, bias: Tensor | None, input_scale: Tensor | None
) -> FrozenLayer:
    """Return the integers of one weighted op. ``bias`` is None if the op has none, or keeps it outside."""
    quantizer = engine.quantizers[site.weight]
    affine = None if site.fold is None else folding.affine_of(engine.root, site.fold)
    if affine is None:
        frozen = freeze_weight(quantizer, weight)
    elif not quantizer._commutes_with_fold:
        frozen = freeze_weight(quantizer, weight * folding.per_channel(affine.gain, weight, site.axis))
    else:
        frozen = _fold_into_scales(freeze_weight(quantizer, weight), affine.gain)
    bias = folding.folded_bias(bias, affine)
    if bias is not None and not torch.isfinite(bias).all():
        raise QuantizationError(f"{site.name} has a bias or batch norm that is not finite; training has diverged")
    if bias is None or input_scale is None or not site.integer_bias:
        return FrozenLayer(frozen, bias)
    frozen = _make_room(frozen, bias.abs() / folding.BIAS_LIMIT / input_scale)
    step = input_scale * frozen.scale
    return FrozenLayer(frozen, torch.round(bias / step).to(torch.int32), step)


def _fold_into_scales(frozen: FrozenWeight, gain: Tensor) -> FrozenWeight:
    """Multiply each channel by ``gain``: its size goes into the scale and its sign into the codes."""
    sign = frozen.groups.spread(gain.sign(), frozen.codes.shape).int()
    scale = (frozen.scale * gain.abs()).clamp_min(SMALLEST_SCALE)
    if frozen.zero_point is None:
        return frozen._replace(codes=(frozen.codes.float() * sign).to(frozen.codes.dtype), scale=scale)
    zero = torch.where(gain < 0, 2**frozen.bits - 1 - frozen.zero_point.int(), frozen.zero_point.int())
    codes = centered_codes(frozen) * sign + frozen.groups.spread(zero, frozen.codes.shape)
    return frozen._replace(codes=codes.to(frozen.codes.dtype), scale=scale, zero_point=zero.to(frozen.codes.dtype))


def centered_codes(frozen: FrozenWeight) -> Tensor:
    """Return integer codes less their zero point, as int32."""
    zero = frozen.zero_point
    return frozen.codes.int() - (0 if zero is None else frozen.groups.spread(zero.int(), frozen.codes.shape))


def _make_room(frozen: FrozenWeight, least_scale: Tensor) -> FrozenWeight:
    """Coarsen the channels whose bias would overflow int32. Their products vanish beside the bias anyway."""
    scale = torch.maximum(frozen.scale, least_scale if frozen.scale.dim() else least_scale.max())
    if torch.equal(scale, frozen.scale):
        return frozen
    centered = centered_codes(frozen)
    shrunk = torch.round(centered * frozen.groups.spread(frozen.scale / scale, centered.shape)).int()
    return frozen._replace(codes=(frozen.codes + (shrunk - centered)).to(frozen.codes.dtype), scale=scale)
