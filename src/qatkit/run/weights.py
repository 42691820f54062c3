"""A weighted op's weight and bias as the deployed model has them, in floats and with gradients."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qatkit import kernels
from qatkit.collectives import is_distributed
from qatkit.kernels import Codes, Grid
from qatkit.quantizers.oscillation import dampened
from qatkit.quantizers.quantizer import Quantizer
from qatkit.run import folding
from qatkit.run.folding import Affine
from qatkit.sharding import beside


class SimulatedWeight(NamedTuple):
    """``step`` is the scale of the deployed weight, which has the batch norm folded in."""

    values: Tensor
    step: Tensor
    codes: Codes | None = None


def simulate_weight(
    quantizer: Quantizer,
    grid_of: Callable[[Tensor], Grid],
    weight: Tensor,
    axis: int,
    affine: Affine | None,
    dampening: float = 0.0,
) -> SimulatedWeight:
    """Quantize ``weight`` so that, after the batch norm ``affine``, the op computes what the folded one will."""
    if affine is not None and not quantizer._commutes_with_fold:
        gain = folding.per_channel(folding.without_zeros(affine.gain), weight, axis)
        folded = weight * gain
        grid = grid_of(folded.detach() * folding.per_channel(affine.gain != 0, weight, axis))
        values = (quantizer._quantize(dampened(folded, quantizer, grid, axis, dampening), grid) / gain).to(weight.dtype)
        return SimulatedWeight(values, grid.scale.detach())
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        quantizer._cached = None
        grid, codes = grid_of(weight), None if torch.compiler.is_compiling() else Codes()
        weight = dampened(weight, quantizer, grid, axis, dampening)
        result = SimulatedWeight(quantizer._quantize(weight, grid, codes), grid.scale.detach(), codes)
    elif is_distributed():  # A cache would keep whole, on every rank, the weights that FSDP shards.
        grid = grid_of(weight)
        result = SimulatedWeight(quantizer._quantize(weight, grid), grid.scale.detach())
    else:
        result = _without_gradients(quantizer, grid_of, weight)
    return result if affine is None else result._replace(step=result.step * affine.gain.abs())


def _without_gradients(quantizer: Quantizer, grid_of: Callable[[Tensor], Grid], weight: Tensor) -> SimulatedWeight:
    """Quantize a weight only if it has changed. A write through ``.data`` leaves no trace but in the bytes."""
    grid = None if quantizer._follows else grid_of(weight)
    sums = [kernels.checksum(tensor) for tensor in (weight, *(grid.tensors() if grid else ()))]
    key, cached = (weight.shape, weight.stride(), weight.dtype, sums), quantizer._cached
    if cached is not None and cached[0] == key:
        return cached[1]
    grid = grid or grid_of(weight)
    result = SimulatedWeight(quantizer._quantize(weight, grid), grid.scale.detach())
    quantizer._cached = None if None in sums else (key, result)
    return result


def simulate_bias(bias: Tensor | None, step: Tensor, affine: Affine | None, dtype: torch.dtype) -> Tensor | None:
    """Return the op's bias, moved so that the folded one is a whole number of ``step``."""
    deployed = folding.folded_bias(bias, affine)
    if deployed is None:
        return None
    error = folding.round_bias(deployed, beside(deployed, step)) - deployed
    error = error if affine is None else error / folding.without_zeros(affine.gain)
    return error.to(dtype) if bias is None else bias + error.to(bias.dtype)
