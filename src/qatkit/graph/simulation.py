"""What a site computes in training and evaluation: the deployed model's arithmetic, in floats, with gradients."""

import math
import weakref
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

from qatkit import kernels
from qatkit.graph import folding, recompute
from qatkit.graph.calls import ROLES, Argument, Call
from qatkit.graph.execution import Execution
from qatkit.graph.frames import ScopedForward, lookup
from qatkit.graph.plan import Site
from qatkit.kernels import Grid
from qatkit.quantizers.quantizer import Quantizer

if TYPE_CHECKING:
    from qatkit.graph.engine import Engine

Clip = tuple[float, float] | None
Write = Literal["never", "may", "must"]

# Autograd does not save the results of these, so the quantizer after them can overwrite them.
_UNSAVED_RESULT = frozenset({"conv", "conv_transpose", "batch_norm", "add", "cat", "avg_pool", "mean"})


class OnGrid(NamedTuple):
    """A quantized tensor and its grid; no grid if it was left in float."""

    values: Tensor
    grid: Grid | None


class _Known(NamedTuple):
    """What a quantizer made of a tensor earlier in this run. ``values`` is None where that is the tensor itself."""

    watcher: Any
    conditions: tuple[Any, ...]
    values: Tensor | None
    version: int
    grid: Grid | None


class Simulation(Execution):
    """Fake-quantizes at every site. Subclasses change what happens to an ``activation`` or in a ``weighted`` op."""

    def __init__(self, engine: "Engine", training: bool) -> None:
        super().__init__(engine, training)
        self.rerun = not torch.compiler.is_compiling() and recompute.in_backward()
        self.delayed = training and engine.steps < engine.plan.quant_delay
        self.known: dict[int, _Known] = {}

    def run_outermost(self, forward: ScopedForward, args: Any, kwargs: dict[str, Any]) -> Any:
        clock = self.engine.clock
        if self.training and self.rerun:
            clock.backward_began()
        elif self.training:
            clock.forward_began()
            self.delayed = self.engine.steps < self.engine.plan.quant_delay
        try:
            result = super().run_outermost(forward, args, kwargs)
        finally:
            self.known.clear()
        if self.training and not self.rerun:
            clock.forward_ended(result)
        return result

    def run_site(self, site: Site, call: Call) -> Any:
        in_place = call.is_in_place()
        grids: dict[int, Grid | None] = {}

        def quantize_input(index: int, x: Tensor) -> Tensor:
            if index not in site.inputs:
                return x
            name, overwritten = site.inputs[index], in_place and not index
            if self.engine.quantizers[name]._opaque:
                return self._shared_opaque(name, x, overwritten)
            x, grids[index] = self.activation(name, x, write="must" if overwritten else "never")
            return x

        if site.inputs:
            call.map_operands(quantize_input)
        if site.output is None:
            result = self.compute(site, call, grids)
        else:
            result = self._with_output(site, site.output, call, grids)
        return self._observed(site, result, in_place) if site.observers else result

    def _with_output(self, site: Site, name: str, call: Call, grids: dict[int, Grid | None]) -> Tensor:
        in_place, clip = call.is_in_place(), call.clip()
        if clip is not None:
            return self.activation(name, call.operands()[0], clip, "must" if in_place else "never").values
        if call.kind in _UNSAVED_RESULT:
            return self.activation(name, self.compute(site, call, grids), None, "must" if in_place else "may").values
        if not in_place:
            return self.activation(name, self.compute(site, call, grids)).values
        target = call.operands()[0]
        call.map_operands(lambda index, x: x if index else x.clone())
        return target.copy_(self.activation(name, self.compute(site, call, grids)).values)

    def _observed(self, site: Site, result: Any, in_place: bool) -> Any:
        leaves, structure = pytree.tree_flatten(result)
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        for index, name in site.observers.items():
            if index < len(places):
                x = leaves[places[index]]
                y = self.opaque(self.engine.quantizers[name], x)
                if in_place and y is not x:
                    # Through .data in training: the op may have saved its result, and the gradient is the identity.
                    (x.data if x.requires_grad else x).copy_(y.detach())
                else:
                    leaves[places[index]] = y
        return pytree.tree_unflatten(leaves, structure)

    def opaque(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        """Call a quantizer that is a layer of its own, with its own updates."""
        with self.outside_sites():
            return quantizer(x)

    def _shared_opaque(self, name: str, x: Tensor, overwritten: bool) -> Tensor:
        """Call it once for all the ops that take ``x``, so that its state moves once."""
        conditions, known = self._conditions(name, x), self.known.get(id(x))
        if conditions and known and known.conditions == (*conditions, x._version) and known.values is not None:
            y = known.values
        else:
            y = self.opaque(self.engine.quantizers[name], x.clone() if overwritten else x)
            if conditions and y is not x:
                self._remember(x, conditions, y, None)
        return x.copy_(y) if overwritten else y

    def compute(self, site: Site, call: Call, grids: dict[int, Grid | None]) -> Any:
        """Run the op on inputs that are quantized already."""
        if any(site.weights) and self.engine.quantizers[site.weights[0] or ""]._opaque:
            return self.weighted_opaque(site, call)
        if any(site.weights):
            return self.weighted(site, call, next(iter(grids.values()), None))
        if site.kind == "batch_norm" and self.batch_norm_is_frozen():
            call.set(Argument(5, ("training",)), False)
        return call.run()

    def weighted_opaque(self, site: Site, call: Call) -> Any:
        quantizers, weight = self.engine.quantizers, ROLES[site.kind].weight
        quantizer: Any = quantizers[site.weights[0] or ""]
        if quantizer._multiplies_codes and type(self) is Simulation:
            return quantizer._run_on_codes(site, call, quantizers[next(iter(site.inputs.values()))])
        call.set(weight, self.opaque(quantizer, call.get(weight)))
        with self.outside_sites():
            return call.run()

    def batch_norm_is_frozen(self) -> bool:
        after = self.engine.plan.freeze_bn
        return after is not None and self.engine.steps >= after

    def activation(self, name: str, x: Tensor, clip: Clip = None, write: Write = "never") -> OnGrid:
        """Clamp ``x`` to ``clip`` and quantize it. ``write`` says whether the result goes into x's own memory."""
        quantizer = self.engine.quantizers[name]
        conditions = self._conditions(name, x) if quantizer.enabled and not self.delayed else None
        if conditions is not None:
            known = self.known.get(id(x)) if clip is None else None
            if known and known.conditions == (*conditions, x._version):
                if known.values is None:
                    return OnGrid(x, known.grid)
                if write != "must" and known.values._version == known.version:
                    return OnGrid(known.values, known.grid)
        result = self.quantize(quantizer, x, clip, write)
        if conditions is not None and result.grid is not None and not result.values.is_inference():
            self._remember(result.values, conditions, None, result.grid)
            if result.values is not x and clip is None:
                self._remember(x, conditions, result.values, result.grid)
        return result

    def _conditions(self, name: str, x: Tensor) -> tuple[Any, ...] | None:
        """Return what must be the same for a result to be used again, or None if that can't be told."""
        if torch.compiler.is_compiling() or x.is_inference():
            return None
        # A checkpoint's rerun knows nothing of what happened outside it, and has to save the same tensors.
        return name, torch.is_grad_enabled(), recompute.saved_tensor_hooks()

    def _remember(self, x: Tensor, conditions: tuple[Any, ...], values: Tensor | None, grid: Grid | None) -> None:
        key, known = id(x), self.known
        watcher = weakref.ref(x, lambda _: known.pop(key, None))
        known[key] = _Known(watcher, (*conditions, x._version), values, 0 if values is None else values._version, grid)

    def quantize(self, quantizer: Quantizer, x: Tensor, clip: Clip, write: Write) -> OnGrid:
        observes = self.training and not self.rerun
        if not quantizer.enabled or self.delayed:
            x = clamp(x, clip, write)
            if observes and quantizer.enabled:
                quantizer._observe(x)
            return OnGrid(x, None)
        first = clip is not None and not quantizer._has_range()
        grid = quantizer._grid(clamp(x.detach(), clip, "never") if first else x, may_start=self.training)
        inplace = write == "must" or (write == "may" and not x._is_view() and not grid.scale.requires_grad)
        seen = quantizer._statistics() if observes and not quantizer._follows else None
        return OnGrid(kernels.fake_quantize(x, grid._replace(clip=clip), inplace=inplace, seen=seen), grid)

    def weighted(self, site: Site, call: Call, input_grid: Grid | None) -> Any:
        if self.delayed:
            return call.run()
        if site.kind not in ROLES:
            return self._recurrent(site, call)
        roles, quantizer = ROLES[site.kind], self.engine.quantizers[site.weights[0] or ""]
        if not quantizer.enabled:
            return call.run()
        if site.kind == "embedding" and quantizer._follows and quantizer._groups.axis is not None:
            # Each row has scales of its own, so quantizing the rows that were looked up spares the rest of the table.
            rows = call.run()
            return quantizer._quantize_rows(rows.reshape(-1, rows.shape[-1])).view(rows.shape)
        weight, bias = call.get(roles.weight), call.get(roles.bias)
        rounds_bias = site.integer_bias and input_grid is not None and self._bias_is_deployed(site)
        whole = not quantizer._commutes_with_fold
        affine = folding.affine_of(self.root, site.fold) if site.fold and (whole or rounds_bias) else None
        gain = None if affine is None else folding.without_zeros(affine.gain)
        if whole and affine is not None and gain is not None:
            folded = weight * folding.per_channel(gain, weight, site.axis)
            grid = quantizer._grid(folded.detach() * folding.per_channel(affine.gain != 0, weight, site.axis))
            weight = (quantizer._groups.fake_quantize(folded, grid) / folding.per_channel(gain, weight, site.axis)).to(
                weight.dtype
            )
            step = grid.scale.detach()
        else:
            grid = quantizer._grid(weight)
            weight = quantizer._groups.fake_quantize(weight, grid)
            step = grid.scale.detach() if affine is None else grid.scale.detach() * affine.gain.abs()
        call.set(roles.weight, weight)
        deployed = folding.folded_bias(bias, affine) if rounds_bias else None
        if deployed is not None and input_grid is not None and roles.bias is not None:
            error = folding.round_bias(deployed, step * input_grid.scale.detach()) - deployed
            error = error if gain is None else error / gain
            call.set(roles.bias, error.to(weight.dtype) if bias is None else bias + error.to(bias.dtype))
        return call.run()

    def _bias_is_deployed(self, site: Site) -> bool:
        """Whether the op's bias is the deployed one, which it is not while a batch norm uses the batch's statistics."""
        return site.fold is None or self.batch_norm_is_frozen() or not lookup(self.root, site.fold.module).training

    def _recurrent(self, site: Site, call: Call) -> Any:
        pairs = [(weight, name) for weight, name in zip(call.weights(), site.weights, strict=True) if name]

        def quantize_weight(index: int, operand: Tensor) -> Tensor:
            for weight, name in pairs:
                if weight is operand:
                    return self.recurrent_weight(site, name, weight)
            return operand

        call.map_operands(quantize_weight)
        return call.run()

    def recurrent_weight(self, site: Site, name: str, weight: Tensor) -> Tensor:
        return self.engine.quantizers[name](weight)


def clamp(x: Tensor, clip: Clip, write: Write) -> Tensor:
    """Do by itself the ReLU that a quantizer would have absorbed."""
    if clip is None:
        return x
    if clip == (0.0, math.inf):
        return F.relu(x, inplace=write == "must")
    return F.hardtanh(x, *clip, inplace=write == "must")
