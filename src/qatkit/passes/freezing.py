"""A layer's weights as the integers that get deployed."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from qatkit.formats.tensor import QuantizedTensor
from qatkit.formats.types import SMALLEST_SCALE
from qatkit.kernels import Grid
from qatkit.plan import Site
from qatkit.quantizers.quantizer import Quantizer
from qatkit.run import folding
from qatkit.support.errors import QuantizationError


class FrozenLayer(NamedTuple):
    """One use of a quantized weight, with its batch norm folded in.

    Attributes:
        own_bias: whether ``bias`` stands for the op's; otherwise the op computes its own as the float model does.
        bias: int32 codes at ``bias_scale``, or floats if that is None.
        hand_placed: whether the model's own code quantizes it, outside any site.
    """

    site: Site
    weight: QuantizedTensor
    own_bias: bool = False
    bias: Tensor | None = None
    bias_scale: Tensor | None = None
    hand_placed: bool = False

    @property
    def name(self) -> str:
        return self.site.name

    def float_bias(self) -> Tensor | None:
        return self.bias if self.bias is None or self.bias_scale is None else self.bias * self.bias_scale


@torch.no_grad()
def freeze_layer(
    quantizer: Quantizer, root: nn.Module, site: Site, weight: Tensor, bias: Tensor | None, input_grid: Grid | None
) -> FrozenLayer:
    """Return the integers of one weight of a weighted op."""
    weight = weight if quantizer.transform is None else quantizer.transform(weight, True)
    frozen = quantizer.to_codes(folding.as_quantized(root, site, quantizer, weight))
    if site.fold is None and not site.integer_bias:
        return FrozenLayer(site, frozen)
    affine = None if site.fold is None else folding.affine_of(root, site.fold)
    if affine is not None and quantizer.commutes_with_fold:
        frozen = _fold_into_scales(frozen, affine.gain)
    if bias is None and site.kind.startswith("conv"):
        bias = torch.zeros(weight.shape[site.axis])  # An exporter would build a float one at run time.
    bias = folding.folded_bias(bias, affine)
    if bias is not None and not torch.isfinite(bias).all():
        raise QuantizationError(f"{site.name} has a bias or batch norm that is not finite; training has diverged")
    if bias is None or input_grid is None or not site.integer_bias:
        return FrozenLayer(site, frozen, True, bias)
    input_scale = input_grid.scale.detach()
    frozen = _make_room(frozen, bias.abs() / folding.BIAS_LIMIT / input_scale)
    step = input_scale * frozen.scale
    return FrozenLayer(site, frozen, True, torch.round(bias / step).to(torch.int32), step)


def _fold_into_scales(frozen: QuantizedTensor, gain: Tensor) -> QuantizedTensor:
    """Multiply each channel by ``gain``: its size goes into the scale and its sign into the codes."""
    shape, dtype, zero = frozen.codes.shape, frozen.codes.dtype, frozen.zero_point
    codes = frozen.centered() * frozen.groups.expand(gain.sign(), shape).int()
    if zero is not None:
        zero = torch.where(gain < 0, 2**frozen.bits - 1 - zero.int(), zero.int())
        codes, zero = codes + frozen.groups.expand(zero, shape), zero.to(dtype)
    scale = (frozen.scale * gain.abs()).clamp_min(SMALLEST_SCALE)
    return frozen._replace(codes=codes.to(dtype), scale=scale, zero_point=zero)


def _make_room(frozen: QuantizedTensor, least_scale: Tensor) -> QuantizedTensor:
    """Coarsen the scale of each channel whose bias would overflow int32. Its products are negligible beside it."""
    scale = torch.maximum(frozen.scale, least_scale if frozen.scale.dim() else least_scale.max())
    if torch.equal(scale, frozen.scale):
        return frozen
    centered = frozen.centered()
    shrunk = torch.round(centered * frozen.groups.expand(frozen.scale / scale, centered.shape)).int()
    return frozen._replace(codes=(frozen.codes + (shrunk - centered)).to(frozen.codes.dtype), scale=scale)
