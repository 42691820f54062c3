"""The forward of a linear layer or a convolution on the codes of its operands. Backward stays in float.

The sums are exact, as a runtime's are. On a CPU, oneDNN takes uint8 inputs and int8 weights. On a GPU, cuBLAS takes
int8 for both, and has no convolution.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qatkit.kernels import reference
from qatkit.kernels.dispatch import backend_for, is_traced
from qatkit.kernels.grid import Grid, fits_a_byte
from qatkit.support.torch_internals import bare_apply, integer_matmul, onednn_pack, onednn_product

_PAIR_LIMIT = 2**15 - 1  # Without VNNI, x86 adds each pair of products in 16 bits.
_LONGEST_SUM = 2**31 // (255 * 128)
_NARROWEST_GROUP = 4
_GPU_MULTIPLE, _FEWEST_GPU_ROWS = 8, 24
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Geometry(NamedTuple):
    """The options of a convolution, with a number for each of its axes."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


class WeightGrid(NamedTuple):
    """The symmetric grid that a weight lies on.

    Attributes:
        scale: one, or one for each output.
        paired: whether the scale covers the weight's ``pair_sums`` too.
        packed: where to keep the codes in the kernel's own layout, for as long as the weight stays as it is.
    """

    scale: Tensor
    qmin: float
    qmax: float
    paired: bool = False
    packed: dict[Any, Tensor] | None = None


class _Overhead(NamedTuple):
    """What the integer path adds for a call and for each element, as the multiplications that it takes to repay it."""

    call: int
    input: int
    weight: int
    output: int


_OVERHEADS = {  # By the device, and by whether it is a convolution, whose tensors have to change their layout.
    ("cpu", False): _Overhead(1 << 24, 32, 128, 0),
    ("cpu", True): _Overhead(1 << 24, 96, 128, 160),
    ("cuda", False): _Overhead(1 << 32, 384, 384, 256),  # This follows from the memory's speed, and is not measured.
}


@functools.lru_cache(4096)
def repays(device: str, shape: torch.Size, weight: torch.Size, geometry: Geometry | None) -> bool:
    """Whether codes are faster for these shapes. It is a rule and not a timing, so that runs repeat."""
    overhead, depth = _OVERHEADS.get((device, geometry is not None)), math.prod(weight[1:])
    if overhead is None or not 0 < depth <= _LONGEST_SUM or not shape:
        return False
    if geometry is None:
        rows, fits = shape.numel() // depth, len(weight) == 2 and shape[-1] == depth
        if device == "cuda":
            fits = fits and rows >= _FEWEST_GPU_ROWS and not any(n % _GPU_MULTIPLE for n in (rows, *weight))
    elif fits := len(shape) == len(weight) and shape[1] == weight[1] * geometry.groups:
        reaches = [dilation * (size - 1) for dilation, size in zip(geometry.dilation, weight[2:], strict=True)]
        axes = list(zip(shape[2:], geometry.stride, geometry.padding, reaches, strict=True))
        rows = shape[0] * math.prod(max(0, (n + 2 * pad - reach - 1) // step + 1) for n, step, pad, reach in axes)
        is_wide = geometry.groups == 1 or weight[1] >= _NARROWEST_GROUP
        fits = is_wide and all(pad <= reach for _, _, pad, reach in axes)
    if not fits:
        return False
    counts = 1, shape.numel(), weight.numel(), rows * weight[0]
    return rows * weight.numel() > sum(cost * count for cost, count in zip(overhead, counts, strict=True))


def multiply(
    x: Tensor, grid: Grid, weight: Tensor, codes: WeightGrid, bias: Tensor | None, geometry: Geometry | None
) -> Tensor | None:
    """Return the layer's result without gradients, or None where integers would not be exact. Ask ``repays`` first.

    ``grid`` is that of ``x``. It has one scale or, without a zero point, one for each row. A CPU checks that both
    operands lie on their grids, which NaN never does. A GPU would have to wait for that, so there the caller must know.
    """
    per_row = geometry is None and grid.zero_point is None and grid.scale.shape == (*x.shape[:-1], 1)
    limit = max(-codes.qmin, codes.qmax)
    if not (fits_a_byte(grid) and (per_row or grid.scale.numel() == 1)) or limit > 128 or is_traced():
        return None
    if backend_for(x, weight, bias, grid.scale) is reference or torch.is_autocast_enabled(x.device.type):
        return None
    if any(t.dtype != torch.float32 for t in (x, weight, grid.scale, codes.scale, *([] if bias is None else [bias]))):
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    with torch.no_grad():
        if x.is_cuda:
            return on_any_device(x, grid, weight, codes, bias) if _gpu_gains(x.device) else None
        pair = limit + 1 if codes.paired else 2 * limit
        fits = torch.backends.mkldnn.enabled and (grid.qmax - grid.qmin) * pair <= exact_pairs()
        return _on_cpu(x, grid, weight, codes, bias, geometry) if fits else None


@functools.cache
def exact_pairs() -> float:
    """Return the greatest sum of two products that this CPU's kernels get right, or 0 if they are not to be used."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512") or not torch.backends.mkldnn.is_available():
        return 0
    options: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}
    one, x = torch.ones((), **options), torch.full((2, 64, 8, 64), 252, **options)

    def is_exact(filters: Tensor) -> bool:
        grid, codes = Grid(one, 3 * one, 0, 255), WeightGrid(one, -127, 127)
        matrix, padded = filters[..., 0, 0], Geometry((1, 1), (1, 1), (1, 1), 1)
        product, image = _on_cpu(x, grid, matrix, codes, None, None), _on_cpu(x, grid, filters, codes, None, padded)
        wanted = F.linear(x.double(), matrix.double()), F.conv2d(x.double(), filters.double(), None, *padded)
        return all(y is not None and y.equal(right.float()) for y, right in zip((product, image), wanted, strict=True))

    # One weight of each pair is large, so that any other way to pair them overflows.
    firsts = (torch.arange(64 * 32 * 9, **options).sin() > 0).view(64, 32, 1, 3, 3)
    paired = torch.cat([firsts, ~firsts], 2).flatten(1, 2).to(x) * 127
    return math.inf if is_exact(torch.full_like(paired, 127)) else _PAIR_LIMIT * is_exact(paired)


def _on_cpu(
    x: Tensor, grid: Grid, weight: Tensor, codes: WeightGrid, bias: Tensor | None, geometry: Geometry | None
) -> Tensor | None:
    from qatkit.kernels.cpu.backend import exact_codes

    is_last = geometry is not None and _is_channels_last(x)
    zero = 0.0 if grid.zero_point is None else float(grid.zero_point)
    offset, per_row = zero - float(grid.qmin), grid.scale.numel() > 1
    inputs = exact_codes(x if is_last else x.contiguous(), grid.scale, -offset, float(grid.qmax) - zero, offset)
    if inputs is None or not offset.is_integer():
        return None
    steps = (codes.scale.flatten() * (1 if per_row else grid.scale.reshape(()))).expand(len(weight)).contiguous()
    kept, key = {} if codes.packed is None else codes.packed, (geometry, geometry and (x.shape, offset == 0))
    if (packed := kept.get(key)) is None:
        if (levels := exact_codes(weight.contiguous(), codes.scale, codes.qmin, min(codes.qmax, 127), 0)) is None:
            return None
        packed = onednn_pack(levels.view(torch.int8), x.shape, int(offset), geometry)
        kept.clear()
        kept[key] = packed
    if geometry is not None:
        y = onednn_product(_channels_last(inputs), int(offset), packed, steps, bias, geometry)
        return y if is_last or _is_channels_last(weight) else _channels_first(y)
    y = onednn_product(inputs, int(offset), packed, steps, None if per_row else bias, None)
    return _scaled(y, grid.scale, bias) if per_row else y


def _is_channels_last(x: Tensor) -> bool:
    """Whether a convolution of this tensor gives a result in that layout."""
    layout = _CHANNELS_LAST.get(x.dim())
    return layout is not None and x.stride(1) == 1 and x.stride(-1) != 1 and x.is_contiguous(memory_format=layout)


def _channels_first(y: Tensor) -> Tensor:
    if y.is_contiguous() or not y.movedim(1, -1).is_contiguous():
        return y.contiguous()
    return _transposed(y.movedim(1, -1).flatten(1, -2)).view(y.shape)


def _channels_last(x: Tensor) -> Tensor:
    last = x.movedim(1, -1)
    return (_transposed(x.flatten(2)).view(last.shape) if x.is_contiguous() else last.contiguous()).movedim(-1, 1)


def _transposed(matrices: Tensor) -> Tensor:
    """A shuffle of the channels of one pixel is a transposition, and three to ten times as fast as ``contiguous``."""
    count, rows, columns = matrices.shape
    size = rows * columns
    pixels = matrices.as_strided((count, size, 1, 1), (size, 1, size, size))
    return F.channel_shuffle(pixels, rows).view(count, columns, rows)


def _scaled(y: Tensor, rows: Tensor, bias: Tensor | None) -> Tensor:
    return y.mul_(rows) if bias is None else torch.addcmul(bias, y, rows, out=y)


def _gpu_gains(device: torch.device) -> bool:
    """Against TF32, converting the operands would cost more than integers save."""
    is_exact = torch.backends.cuda.matmul.fp32_precision != "tf32"
    return is_exact and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)


def on_any_device(x: Tensor, grid: Grid, weight: Tensor, codes: WeightGrid, bias: Tensor | None) -> Tensor:
    """Multiply signed codes, without reading anything back from the device."""
    middle = torch.full_like(grid.scale.flatten()[0], float(grid.qmin) + 128)
    middle = middle if grid.zero_point is None else middle - grid.zero_point.reshape(())
    inputs = (x / grid.scale).round_().sub_(middle).to(torch.int8).reshape(-1, x.shape[-1])
    levels = (weight / codes.scale.reshape(-1, 1)).round_().to(torch.int8).contiguous()
    sums = integer_matmul(inputs.contiguous(), levels.T).add_(middle.int() * levels.sum(1, dtype=torch.int32))
    # No code stands for NaN, so it goes into the scale of its row.
    columns, rows = codes.scale.flatten() + 0 * weight.sum(1), grid.scale + 0 * x.sum(-1, keepdim=True)
    return _scaled((sums * columns).view(*x.shape[:-1], -1), rows, bias)


def with_gradients(y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry | None) -> Tensor:
    """Give the result of ``multiply`` the gradients of the float op."""
    return _apply(x, weight, bias, geometry, [y]) if torch.is_grad_enabled() else y


class _FloatBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, _: Any, geometry: Geometry | None, result: list[Tensor]) -> Tensor:
        ctx.geometry, needs = geometry, ctx.needs_input_grad
        ctx.save_for_backward(x if geometry or needs[1] else None, weight if geometry or needs[0] else None)
        return result.pop().data  # No view, which the model could not write to.

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x, weight), geometry, needs = ctx.saved_tensors, ctx.geometry, ctx.needs_input_grad[:3]
        if geometry is not None:
            options = *geometry[:3], False, [0] * len(geometry.stride), geometry.groups, needs
            found = torch.ops.aten.convolution_backward(g, x, weight, weight.shape[:1], *options)
            return *(own if need else None for own, need in zip(found, needs, strict=True)), None, None
        rows = g.reshape(-1, g.shape[-1])
        dx = (rows @ weight).view(*g.shape[:-1], -1) if needs[0] else None
        dw = rows.T @ x.reshape(len(rows), -1) if needs[1] else None
        return dx, dw, rows.sum(0) if needs[2] else None, None, None


_apply = bare_apply(_FloatBackward)
