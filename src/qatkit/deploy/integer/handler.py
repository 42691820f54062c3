"""The handler of a converted model, which computes each site with integers.

Between ops, the user's forward still sees float tensors: each holds its codes times their scale, which loses nothing.
An integer op also records how to requantize its exact result, for the quantizer that receives that tensor next.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from qatkit.deploy.integer import arithmetic
from qatkit.deploy.integer.arithmetic import Requantize, as_int32, codes_of, values_of
from qatkit.deploy.integer.storage import IntegerBias, IntegerStore, IntegerWeight, is_placeholder
from qatkit.formats.format import type_of
from qatkit.formats.tensor import QuantizedTensor
from qatkit.kernels import Grid
from qatkit.kernels.grid import fits_a_byte
from qatkit.plan import Site
from qatkit.quantizers.quantizer import Clip, Quantizer
from qatkit.recording.calls import ROLES, WEIGHTED, Call, tensors_in
from qatkit.run.engine import child_name
from qatkit.run.runner import Grids, Handler, OnGrid, Runner, Write
from qatkit.run.simulation import SIMULATE, replace_weights
from qatkit.run.weights import channel_steps
from qatkit.support.errors import QuantizationError

_ANOTHER_PATH = "the float weights are gone; prepare and convert with an example that takes this path"


class IntegerHandler(Handler):
    """Runs one outermost call of a converted model."""

    requantizes = True

    def __init__(self, integers: IntegerStore) -> None:
        self.integers, self.layers_run = integers, 0
        self.results, self.grids = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def forward(self, run: Runner, call: Callable[[], Any]) -> Any:
        if run.training:
            raise QuantizationError(
                "a converted model can't be trained; call eval() on it, or train the prepared model and convert again"
            )
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return call()

    def op(self, run: Runner, call: Call) -> Any:
        operands, before = call.operands(), self.layers_run
        grid = self.grids.get(operands[0]) if operands else None
        if grid is not None and call.kind in ("avg_pool", "mean"):
            call.func = functools.partial(self._average, call.func, call.kind, operands[0], grid)
        result = run.dispatch(call)
        if call.kind in WEIGHTED:
            if run.frame and self.layers_run == before and any(map(is_placeholder, call.weights())):
                raise QuantizationError(f"{run.frame.path}:{call.kind} has no integer form, and {_ANOTHER_PATH}")
        elif grid is not None:
            # Only a guess, since most ops leave the grid. An average checks it.
            for tensor in tensors_in(result):
                self.grids.setdefault(tensor, grid)
        return result

    def _offer(self, values: Tensor, requantize: Requantize) -> Tensor:
        """Return ``values``, and remember how a quantizer can get their exact codes."""
        self.results[values] = values.clone(), requantize  # The copy shows if the model writes to them later.
        return values

    def activation(self, run: Runner, quantizer: Quantizer, x: Tensor, clip: Clip, write: Write) -> OnGrid:
        offered, requantize = self.results.get(x, (None, None))
        is_fixed = quantizer.enabled and quantizer.keeps_range and type_of(quantizer.format).is_integer
        if offered is not None and is_fixed and torch.equal(x, offered):
            grid = quantizer.grid(x)
            result = OnGrid(values_of(requantize(grid), grid, clip), grid)
            if write == "must":
                result = OnGrid(x.copy_(result.values), grid)
                del self.results[x]
        else:
            result = SIMULATE.activation(run, quantizer, x, clip, write)
        if result.grid is not None and not result.grid.scale.dim():
            self.grids[result.values] = result.grid
        return result

    def compute(self, run: Runner, site: Site, call: Call, grids: Grids) -> Any:
        first, second = grids.get(0), grids.get(1)
        if site.kind == "add" and site.result is not None and first is not None and second is not None:
            a, b = call.operands()[:2]
            requantize = arithmetic.of_sum(codes_of(a, first), first, codes_of(b, second), second)
            return self._offer(call.run(), requantize)
        if any(site.weights) and site.kind not in ROLES:
            replace_weights(
                run, site, call, lambda quantizer, _: self._weight(site, quantizer.name).unpacked().dequantize()
            )
        if site.kind not in ROLES or not any(site.weights) or (site.name, site.weight) not in self.integers.keys:
            return call.run()
        weight, shape = self._weight(site, site.weight), tuple(call.weights()[0].shape)
        if weight.settings["shape"] != (shape[::-1] if site.kind in ("matmul", "addmm") else shape):
            raise QuantizationError(f"{site.name} got a weight of another shape, {shape}, and {_ANOTHER_PATH}")
        if site.kind == "embedding":
            return _look_up(call, weight)
        bias = self.integers.biases.get(child_name(site.name))
        result = self._multiply(call, weight.unpacked(), bias, next(iter(grids.values()), None))
        if site.fold is not None:
            run.folded[id(result)] = result
        return result

    def _weight(self, site: Site, quantizer: str) -> IntegerWeight:
        self.layers_run += 1
        return self.integers.weights[self.integers.keys[site.name, quantizer]]

    def _average(self, func: Any, kind: str, x: Tensor, grid: Grid, /, *args: Any, **kwargs: Any) -> Tensor:
        means: Tensor = func(*args, **kwargs)
        codes = codes_of(x, grid)
        if not x.numel() or not torch.equal(codes.float() * grid.scale, x):
            return means
        call, count = Call(func, kind, args, kwargs), math.prod(x.shape[2:])
        if x.dim() > 2 and means.shape == (*x.shape[:2], *[1] * (x.dim() - 2)) and _covers_the_image(call, x):
            sums = codes.flatten(2).sum(2).view(means.shape)
            return self._offer(means, arithmetic.of_global_average(sums, count, grid))
        return self._offer(means, arithmetic.of_window_average(means.clone())) if kind == "avg_pool" else means

    def _multiply(self, call: Call, weight: QuantizedTensor, own: IntegerBias | None, grid: Grid | None) -> Tensor:
        x = call.get(ROLES[call.kind].input)
        bias = call.get(ROLES[call.kind].bias) if own is None else own.dequantized()
        alpha, beta = call.kwargs.get("alpha", 1), call.kwargs.get("beta", 1)
        spatial = [1] * (weight.codes.dim() - 2)
        product = call.run_on if spatial else F.linear  # Matrices are stored with a row for each output.
        if grid is None or weight.groups.block is not None:
            y = product(x, weight.dequantize())
        else:
            sums = product(codes_of(x, grid), weight.centered().double())
            if own is not None and own.values is not None and own.scale is not None:
                sums, bias = sums + own.values.view(-1, *spatial), None
            if weight.bits <= 8 and weight.is_integer and fits_a_byte(grid):
                sums = as_int32(sums)
            if grid.scale.dim():  # Per token.
                y = sums.float() * grid.scale * weight.scale
            else:
                step = channel_steps(grid.scale * weight.scale, sums, weight.codes.dim())
                y = sums.float() * step
                if bias is None and alpha == 1:
                    return self._offer(y, arithmetic.of_products(sums, step))
        y = y if alpha == 1 else y * alpha
        return y if bias is None else y + beta * (bias.view(-1, *spatial) if spatial else bias)


def _look_up(call: Call, table: IntegerWeight) -> Any:
    ids = call.get(ROLES["embedding"].input)
    stored = table.unpacked(ids.reshape(-1))
    rows = stored.dequantize()
    if (limit := call.option(3, "max_norm")) is not None:
        # convert shortens the rows. One that is longer than rounding explains was stored by a release that did not.
        p = call.option(4, "norm_type", 2.0)
        half_steps = stored.groups.expand(stored.scale, rows.shape).expand_as(rows) / 2
        rows = torch.where(rows.norm(p, 1, True) > limit + half_steps.norm(p, 1, True), rows.renorm(p, 0, limit), rows)
    return rows.view(*ids.shape, rows.shape[1])


def _covers_the_image(call: Call, x: Tensor) -> bool:
    """Whether an average with one result per channel is the plain mean of that channel."""
    if not call.func.__name__.startswith("avg_pool"):
        return True
    window, padding = torch.tensor(call.option(1, "kernel_size")), torch.tensor(call.option(3, "padding", 0))
    whole = bool((window == torch.tensor(x.shape[2:])).all()) if window.numel() in (1, x.dim() - 2) else False
    return whole and not padding.any() and call.option(6, "divisor_override") is None
