"""What a site of a converted model computes.

Between ops, the user's forward still sees float tensors: each holds its codes times their scale, which loses nothing.
An integer op also leaves word of how to requantize its result, for the quantizer that gets that very tensor.
"""

import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from qatkit.deploy.integer import arithmetic as arithmetic
from qatkit.deploy.integer.storage import IntegerBias, IntegerWeight, is_placeholder
from qatkit.errors import QuantizationError
from qatkit.kernels import Grid
from qatkit.kernels.codes import fits_a_byte
from qatkit.plan import Site
from qatkit.recording.calls import ROLES, WEIGHTED, Call, operands_of, tensors_in
from qatkit.recording.frames import Frame, ScopedForward
from qatkit.run.simulation import Clip, OnGrid, Simulation, Write

if TYPE_CHECKING:
    from qatkit.deploy.integer.engine import IntegerEngine

_ANOTHER_PATH = "the float weights are gone; prepare and convert with an example that takes this path"


class _Result(NamedTuple):
    """An integer op's result. The copy of its values tells whether the model has written to it since."""

    values: Tensor
    requantize: arithmetic.Requantize


class IntegerRun(Simulation):
    """One outermost call of a converted model."""

    engine: "IntegerEngine"

    def __init__(self, engine: Any, training: bool) -> None:
        if training:
            raise QuantizationError(
                "a converted model can't be trained; call eval() on it, or train the prepared model and convert again"
            )
        super().__init__(engine, training=False)
        self.results, self.grids, self.normalized = (WeakIdKeyDictionary() for _ in range(3))
        self.layers_run = 0

    def run_outermost(self, forward: ScopedForward, args: Any, kwargs: dict[str, Any]) -> Any:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return super().run_outermost(forward, args, kwargs)

    def run_op(self, frame: Frame, func: Any, kind: str, args: Any, kwargs: dict[str, Any]) -> Any:
        operands, before = operands_of(args, kwargs), self.layers_run
        grid = self.grids.get(operands[0]) if operands else None
        if grid is not None and kind in ("avg_pool", "mean"):
            func = functools.partial(self._average, func, kind, operands[0], grid)
        result = super().run_op(frame, func, kind, args, kwargs)
        if kind in WEIGHTED:
            if self.layers_run == before and any(map(is_placeholder, Call(func, kind, args, kwargs).weights())):
                raise QuantizationError(f"{frame.path}:{kind} has no integer form, and {_ANOTHER_PATH}")
        elif grid is not None:
            # Only a guess, since most ops leave the grid. An average checks it.
            for tensor in tensors_in(result):
                self.grids.setdefault(tensor, grid)
        return result

    def _offer(self, values: Tensor, requantize: arithmetic.Requantize) -> Tensor:
        self.results[values] = _Result(values.clone(), requantize)
        return values

    def activation(self, name: str, x: Tensor, clip: Clip = None, write: Write = "never") -> OnGrid:
        quantizer, offered = self.engine.quantizers[name], self.results.get(x)
        requantizes = quantizer.enabled and not quantizer._follows and quantizer.format.type == "int"
        if offered is not None and requantizes and torch.equal(x, offered.values):
            grid = quantizer._grid(x)
            values = arithmetic.values_of(offered.requantize(grid), grid, clip)
            if write == "must":
                values = x.copy_(values)
                del self.results[x]
            result = OnGrid(values, grid)
        else:
            result = super().activation(name, x, clip, write)
        if result.grid is not None and not result.grid.scale.dim():
            self.grids[result.values] = result.grid
        return result

    def compute(self, site: Site, call: Call, grids: dict[int, Grid | None]) -> Any:
        if site.folded and call.operands()[0] in self.normalized:
            return call.operands()[0]
        first, second = grids.get(0), grids.get(1)
        if site.kind == "add" and site.result is not None and first is not None and second is not None:
            a, b = call.operands()[:2]
            codes = arithmetic.codes_of(a, first), arithmetic.codes_of(b, second)
            return self._offer(call.run(), arithmetic.of_sum(codes[0], first, codes[1], second))
        return super().compute(site, call, grids)

    def _average(self, func: Any, kind: str, x: Tensor, grid: Grid, /, *args: Any, **kwargs: Any) -> Tensor:
        means: Tensor = func(*args, **kwargs)
        codes = arithmetic.codes_of(x, grid)
        if not x.numel() or not torch.equal(codes.float() * grid.scale, x):
            return means
        call, count = Call(func, kind, args, kwargs), math.prod(x.shape[2:])
        if x.dim() > 2 and means.shape == (*x.shape[:2], *[1] * (x.dim() - 2)) and _covers_the_image(call, x):
            sums = codes.flatten(2).sum(2).view(means.shape)
            return self._offer(means, arithmetic.of_global_average(sums, count, grid))
        return self._offer(means, arithmetic.of_window_average(means.clone())) if kind == "avg_pool" else means

    def recurrent_weight(self, site: Site, name: str, weight: Tensor) -> Tensor:
        stored = self.engine.weight_of(site, name)
        if stored is None:
            return weight
        self.layers_run += 1
        return stored.dequantized()

    def weighted(self, site: Site, call: Call, input_grid: Grid | None) -> Any:
        if site.kind not in ROLES:
            return super().weighted(site, call, input_grid)
        weight, roles = self.engine.weight_of(site, site.weight), ROLES[site.kind]
        if weight is None:
            return call.run()
        self.layers_run += 1
        shape = tuple(call.get(roles.weight).shape)
        if weight.shape != (shape[::-1] if site.kind in ("matmul", "addmm") else shape):
            raise QuantizationError(f"{site.name} got a weight of another shape, {shape}, and {_ANOTHER_PATH}")
        if site.kind == "embedding":
            return _look_up(call, weight)
        result = self._multiply(site, call, weight, self.engine.bias_of(site), input_grid)
        if site.fold is not None:
            self.normalized[result] = True
        return result

    def _multiply(
        self, site: Site, call: Call, weight: IntegerWeight, own: IntegerBias | None, grid: Grid | None
    ) -> Tensor:
        x = call.get(ROLES[site.kind].input)
        bias = call.get(ROLES[site.kind].bias) if own is None else own.dequantized()
        alpha, beta = call.kwargs.get("alpha", 1), call.kwargs.get("beta", 1)
        spatial = [1] * (len(weight.shape) - 2)
        if grid is None or weight.groups.block is not None:
            y = _product(call, x, weight.dequantized())
        else:
            sums = _product(call, arithmetic.codes_of(x, grid), weight.centered().double())
            if own is not None and own.values is not None and own.scale is not None:
                sums, bias = sums + own.values.view(-1, *spatial), None
            if weight.bits <= 8 and not weight.codes.is_floating_point() and fits_a_byte(grid):
                sums = arithmetic.as_int32(sums)
            if grid.scale.dim():  # Per token.
                y = sums.float() * grid.scale * weight.scale
            else:
                step = (grid.scale * weight.scale).reshape(-1)
                # The groups of a transposed convolution share their scales.
                step = step.repeat(sums.shape[-1 - len(spatial)] // len(step)).view(-1, *spatial)
                y = sums.float() * step
                if bias is None and alpha == 1:
                    return self._offer(y, arithmetic.of_products(sums, step))
        y = y if alpha == 1 else y * alpha
        return y if bias is None else y + beta * (bias.view(-1, *spatial) if spatial else bias)


def _product(call: Call, x: Tensor, weight: Tensor) -> Any:
    """Run a layer on other operands, without its bias. Matrices are stored with a row for each output."""
    if not call.kind.startswith("conv"):
        return F.linear(x, weight)
    roles = ROLES[call.kind]
    for role, value in zip(roles, (x, weight, None), strict=True):
        assert role is not None
        call.set(role, value)
    return call.run()


def _look_up(call: Call, table: IntegerWeight) -> Any:
    ids = call.get(ROLES["embedding"].input)
    rows = table.dequantized(ids.reshape(-1))
    limit = call.option(3, "max_norm")
    if limit is not None:
        rows = rows.renorm(call.option(4, "norm_type", 2.0), 0, limit)
    return rows.view(*ids.shape, table.shape[1])


def _covers_the_image(call: Call, x: Tensor) -> bool:
    """Whether an average with one result per channel is the plain mean of that channel."""
    if not call.func.__name__.startswith("avg_pool"):
        return True
    window, padding = torch.tensor(call.option(1, "kernel_size")), torch.tensor(call.option(3, "padding", 0))
    whole = bool((window == torch.tensor(x.shape[2:])).all()) if window.numel() in (1, x.dim() - 2) else False
    return whole and not padding.any() and call.option(6, "divisor_override") is None
