"""A weighted op's weight and bias as the deployed model has them, in floats and with gradients."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qatkit import kernels
from qatkit.formats.groups import Pairs
from qatkit.formats.tensor import QuantizedTensor
from qatkit.kernels import Codes, Grid
from qatkit.kernels.cpu import memory
from qatkit.kernels.dispatch import has_memory
from qatkit.kernels.products import WeightGrid
from qatkit.quantizers.oscillation import dampened
from qatkit.quantizers.quantizer import Quantizer
from qatkit.recording.calls import ROLES, Argument, Call
from qatkit.run import compiled, folding
from qatkit.run.folding import Affine
from qatkit.run.runner import Runner
from qatkit.run.saved_tensors import Recompute, unchanged
from qatkit.snapshots import is_mapped, is_on_disk
from qatkit.support.collectives import is_distributed
from qatkit.support.sharding import beside
from qatkit.support.torch_internals import version


class SimulatedWeight(NamedTuple):
    """A fake-quantized weight.

    Attributes:
        step: the scale of the deployed weight, which has the batch norm folded in.
        codes: what backward keeps in the place of the values.
        grid: that of the values, if an integer kernel can take their codes.
    """

    values: Tensor
    step: Tensor
    codes: Codes | Recompute | None = None
    grid: WeightGrid | None = None


def simulate_weight(
    run: Runner, quantizer: Quantizer, weight: Tensor, axis: int, affine: Affine | None = None
) -> SimulatedWeight:
    """Quantize ``weight`` so that, after the batch norm ``affine``, the op computes what the folded one will."""
    dampening = run.engine.plan.dampening
    if affine is not None and not quantizer.commutes_with_fold:
        gain = folding.per_channel(folding.without_zeros(affine.gain), weight, axis)
        folded = weight * gain
        grid = _grid(run, quantizer, folded.detach() * folding.per_channel(affine.gain != 0, weight, axis))
        values = (quantizer.quantize(dampened(folded, quantizer, grid, axis, dampening), grid) / gain).to(weight.dtype)
        return SimulatedWeight(values, grid.scale.detach())
    # A cache would keep whole, on every rank, the weights that FSDP shards.
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or is_distributed():
        grid, codes, again = _grid(run, quantizer, weight), None, None
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            run.engine.cache.clear()
            again = _recompute(quantizer, weight, grid)
            codes = None if again else Codes()
        weight = dampened(weight, quantizer, grid, axis, dampening)
        result = _rounded(quantizer, weight, grid, axis, codes)._replace(codes=again or codes)
    elif _is_on_disk(run, weight):  # Here it would hold the model in memory.
        if weight.nbytes >= memory.POOLED:
            memory.trim()
        result = _rounded(quantizer, weight, _grid(run, quantizer, weight), axis)
    else:
        result = _cached(run, quantizer, weight, axis)
    return result if affine is None else result._replace(step=result.step * affine.gain.abs())


def _rounded(
    quantizer: Quantizer, weight: Tensor, grid: Grid, axis: int, codes: Codes | None = None
) -> SimulatedWeight:
    values, scale = quantizer.quantize(weight, grid, codes), grid.scale.detach()
    is_symmetric = grid.is_affine and grid.levels == "int" and grid.zero_point is None
    if torch.compiler.is_compiling() or not is_symmetric or quantizer.groups not in ((axis, None), (None, None)):
        return SimulatedWeight(values, scale)
    paired = isinstance(quantizer.groups, Pairs)
    return SimulatedWeight(values, scale, None, WeightGrid(scale, float(grid.qmin), float(grid.qmax), paired, {}))


def _is_on_disk(run: Runner, weight: Tensor) -> bool:
    """A weight that is computed, as with an adapter, is as large as the parameter that it comes from."""
    return is_mapped(weight) if isinstance(weight, nn.Parameter) else is_on_disk(run.engine.root)


def _recompute(quantizer: Quantizer, weight: Tensor, grid: Grid) -> Recompute | None:
    """Return a function that rounds a parameter again in backward. For blocks it is cheaper to save the codes."""
    if (
        type(weight) is not nn.Parameter
        or quantizer.groups.block is not None
        or weight.is_inference()
        or not has_memory(weight)
    ):
        return None
    kept, saved = grid.map(lambda field: field.detach().clone() if quantizer.keeps_range else field), version(weight)

    def again() -> Tensor:
        with torch.no_grad():
            return quantizer.quantize(unchanged(weight, saved), kept)

    return again


def _grid(run: Runner, quantizer: Quantizer, weight: Tensor) -> Grid:
    if run.compiled:
        return compiled.grid_of(run.engine, quantizer, weight, run.training)
    shared, extremes = run.extremes.get(quantizer.name, (None, None))
    return quantizer.grid(weight, extremes) if shared is weight else quantizer.next_grid(weight, run.training)


def _cached(run: Runner, quantizer: Quantizer, weight: Tensor, axis: int) -> SimulatedWeight:
    """Quantize a weight only if it has changed. A write through ``.data`` leaves no trace but in the bytes."""
    grid = None if quantizer.dynamic else _grid(run, quantizer, weight)
    sums = [kernels.checksum(tensor) for tensor in (weight, *(grid.tensors() if grid else ()))]
    key = quantizer, quantizer.qmin, quantizer.qmax, weight.shape, weight.stride(), weight.dtype, axis, sums
    cached = run.engine.cache.pop(quantizer.name, None)
    if cached is None or cached[0] != key:
        cached = key, _rounded(quantizer, weight, grid or _grid(run, quantizer, weight), axis)
    if None not in sums:
        run.engine.cache[quantizer.name] = cached
    return cached[1]


def within_norm(call: Call, table: Tensor) -> Tensor:
    """Return an embedding's table with its rows shortened to ``max_norm``, as PyTorch does on their first use."""
    if call.kind != "embedding" or (limit := call.option(3, "max_norm")) is None:
        return table
    norms = torch.linalg.vector_norm(table.detach(), call.option(4, "norm_type", 2.0), 1, keepdim=True)
    return table * torch.where(norms > limit, limit / (norms + 1e-7), 1.0)


def table_to_round(call: Call, table: Tensor) -> Tensor:
    """Return an embedding's table, having taken from the call the two options that must act before the rounding."""
    if call.option(6, "sparse") and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        table = _SparseGradient.apply(table)
        call.set(Argument(6, ("sparse",)), False)
    if call.option(3, "max_norm") is not None:
        table = within_norm(call, table)
        call.set(Argument(3, ("max_norm",)), None)
    return table


class _SparseGradient(torch.autograd.Function):
    """The identity. The kernels take only dense gradients, and an optimizer such as ``SparseAdam`` only sparse ones."""

    @staticmethod
    def forward(ctx: Any, table: Tensor) -> Tensor:
        return table.view_as(table)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor:  # type: ignore[override]
        return g.to_sparse(1)


def multiply_codes(call: Call, grid: Grid, weight: QuantizedTensor) -> Tensor:
    """Multiply the codes of an input that lies on ``grid`` by the weight's, then scale the sums and add the bias."""
    roles, step = ROLES[call.kind], grid.output_step
    x, bias, shape = call.get(roles.input), call.get(roles.bias), (-1, *[1] * (weight.codes.dim() - 2))
    codes = torch.where(step > 0, torch.round(x / step), 0).to(x.dtype)
    sums = call.run_on(codes, weight.centered().to(x.dtype), None if bias is None else torch.zeros_like(bias))
    y = sums * channel_steps(step * weight.scale, sums, weight.codes.dim()).to(sums.dtype)
    if bias is None:
        return y
    return y + (bias.reshape(shape) if call.kind.startswith("conv") else bias * call.kwargs.get("beta", 1))


def channel_steps(steps: Tensor, sums: Tensor, rank: int) -> Tensor:
    """Shape a layer's steps for its ``sums``. The groups of a transposed convolution share theirs."""
    return steps.reshape(-1).repeat(sums.shape[1 - rank] // steps.numel()).view(-1, *[1] * (rank - 2))


def simulate_bias(bias: Tensor | None, step: Tensor, affine: Affine | None, dtype: torch.dtype) -> Tensor | None:
    """Return the op's bias, moved so that the folded one is a whole number of ``step``."""
    deployed = folding.folded_bias(bias, affine)
    if deployed is None:
        return None
    error = folding.round_bias(deployed, beside(deployed, step)) - deployed
    error = error if affine is None else error / folding.without_zeros(affine.gain)
    return error.to(dtype) if bias is None else bias + error.to(bias.dtype)
