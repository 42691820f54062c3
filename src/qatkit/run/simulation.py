"""What a site computes in training and evaluation: the deployed model's arithmetic, in floats, with gradients."""

import math
import weakref
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qatkit import kernels
from qatkit.kernels import Codes, Grid
from qatkit.plan import Site
from qatkit.quantizers.quantizer import Quantizer
from qatkit.quantizers.shards import Spread, on_parts
from qatkit.recording.calls import ROLES, Argument, Call
from qatkit.recording.frames import ScopedForward, lookup
from qatkit.run import compiled, folding, opaque, parallel
from qatkit.run.saving import run_saving_codes
from qatkit.run.stepping import Stepping
from qatkit.run.weights import SimulatedWeight, simulate_bias, simulate_weight
from qatkit.sharding import is_spread
from qatkit.torch_internals import saved_tensor_hooks

if TYPE_CHECKING:
    from qatkit.run.engine import Engine

Clip = tuple[float, float] | None
Write = Literal["never", "may", "must"]

# Autograd does not save the results of these, so the quantizer after them can overwrite them.
_UNSAVED_RESULT = frozenset({"conv", "conv_transpose", "batch_norm", "add", "cat", "avg_pool", "mean"})


class OnGrid(NamedTuple):
    """A quantized tensor and its grid; no grid if it was left in float."""

    values: Tensor
    grid: Grid | None
    codes: Codes | None = None


class _Known(NamedTuple):
    """What a quantizer made of a tensor earlier in this run. ``values`` is None where that is the tensor itself."""

    watcher: Any
    conditions: tuple[Any, ...]
    values: Tensor | None
    version: int
    grid: Grid | None
    codes: Codes | None


class Simulation(Stepping):
    """Fake-quantizes at every site. Subclasses change what happens to an ``activation`` or in a ``weighted`` op."""

    shares_opaque_results = True

    def __init__(self, engine: "Engine", training: bool) -> None:
        super().__init__(engine, training)
        self.trusts_producers = training  # Otherwise every input is quantized again, as the file does.
        self.known: dict[int, _Known] = {}

    @property
    def delayed(self) -> bool:
        return self.training and self.engine.delaying

    def run_outermost(self, forward: ScopedForward, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return super().run_outermost(forward, args, kwargs)
        finally:
            self.known.clear()

    def run_site(self, site: Site, call: Call) -> Any:
        in_place = call.is_in_place()
        grids: dict[int, Grid | None] = {}

        def quantize_input(index: int, x: Tensor) -> Tensor:
            if index not in site.inputs:
                return x
            name, overwritten = site.inputs[index], in_place and not index
            if self.engine.quantizers[name]._opaque:
                return opaque.on_input(self, name, x, overwritten)
            if name in self.engine.produced and self.trusts_producers:
                grids[index] = self._grid_upstream(self.engine.quantizers[name], x)
                return x
            result = self.activation(name, x, write="must" if overwritten else "never")
            grids[index] = result.grid
            return result.values

        if site.inputs:
            call.map_operands(quantize_input)
        if site.output is None:
            result = self.compute(site, call, grids)
        else:
            result = self._with_output(site, site.output, call, grids)
        return opaque.on_results(self, site, result, in_place) if site.observers else result

    def _grid_upstream(self, quantizer: Quantizer, x: Tensor) -> Grid | None:
        """Return the grid that an earlier site put ``x`` on. Dropout may have scaled it since, so it stays as is."""
        if not (self.training and quantizer.enabled) or self.delayed:
            return None
        if self.compiled:
            return compiled.grid_of(self.engine, quantizer, x, True, observes=False)
        known = self.known.get(id(x))
        if known is not None and known.conditions[0] == quantizer.name:
            return known.grid
        with torch.no_grad():
            return quantizer._grid(x, may_start=True)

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

    def opaque(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        """Call a quantizer that is a layer of its own, with its own updates."""
        with self.outside_sites():
            return quantizer(x)

    def compute(self, site: Site, call: Call, grids: dict[int, Grid | None]) -> Any:
        """Run the op on inputs that are quantized already."""
        if any(site.weights) and self.engine.quantizers[site.weight]._opaque:
            # Subclasses have to see the weight go through its quantizer.
            return opaque.on_weight(self, site, call, may_multiply_codes=type(self) is Simulation)
        if any(site.weights):
            return self.weighted(site, call, next(iter(grids.values()), None))
        if site.kind == "batch_norm" and self.engine.batch_norm_frozen:
            call.set(Argument(5, ("training",)), False)
        return call.run()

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
            self._remember(result.values, conditions, None, result.grid, result.codes)
            if result.values is not x and clip is None:
                self._remember(x, conditions, result.values, result.grid)
        return result

    def _conditions(self, name: str, x: Tensor) -> tuple[Any, ...] | None:
        """Return what must be the same for a result to be used again, or None if that can't be told."""
        if torch.compiler.is_compiling() or x.is_inference():
            return None
        # A checkpoint's rerun knows nothing of what happened outside it, and has to save the same tensors.
        return name, torch.is_grad_enabled(), saved_tensor_hooks()

    def _remember(
        self,
        x: Tensor,
        conditions: tuple[Any, ...],
        values: Tensor | None,
        grid: Grid | None,
        codes: Codes | None = None,
    ) -> None:
        key, known = id(x), self.known
        watcher = weakref.ref(x, lambda _: known.pop(key, None))
        version = 0 if values is None else values._version
        known[key] = _Known(watcher, (*conditions, x._version), values, version, grid, codes)

    def quantize(self, quantizer: Quantizer, x: Tensor, clip: Clip, write: Write) -> OnGrid:
        if not quantizer.enabled:
            return OnGrid(clamp(x, clip, write), None)
        if self.compiled:
            return self._quantize_compiled(quantizer, x, clip, write)
        observes = self.training and not self.rerun
        if self.delayed:
            x = clamp(x, clip, write)
            if observes:
                quantizer._observe(x)
            return OnGrid(x, None)
        first = clip is not None and not quantizer._has_range()
        grid = quantizer._grid(clamp(x.detach(), clip, "never") if first else x, may_start=self.training)
        inplace = write == "must" or (write == "may" and not x._is_view() and not grid.scale.requires_grad)
        seen = quantizer._statistics() if observes and not quantizer._follows else None
        codes = Codes() if torch.is_grad_enabled() and quantizer.name in self.engine.multiplied else None
        if is_spread(x):
            work = grid._replace(clip=clip)
            y = on_parts(x, quantizer._groups, work, lambda _, part, own: kernels.fake_quantize(part, own, seen=seen))
            return OnGrid(x.copy_(y) if write == "must" else y, grid)
        work = grid if self.engine.mesh is None else parallel.averaged_over(self.engine.mesh, grid)
        y = kernels.fake_quantize(x, work._replace(clip=clip), inplace=inplace, seen=seen, codes=codes)
        return OnGrid(y, grid, codes)

    def _quantize_compiled(self, quantizer: Quantizer, x: Tensor, clip: Clip, write: Write) -> OnGrid:
        grid = compiled.grid_of(self.engine, quantizer, x, self.training, clip)
        if self.delayed:
            # The result has to depend on the grid, or the compiler would drop the observation with it.
            y = clamp(x, clip, "never") + (0 * grid.scale.detach()).to(x.dtype)
            return OnGrid(x.copy_(y) if write == "must" else y, None)
        return OnGrid(kernels.fake_quantize(x, grid._replace(clip=clip), inplace=write == "must"), grid)

    def weighted(self, site: Site, call: Call, input_grid: Grid | None) -> Any:
        if self.delayed:
            return call.run()
        if site.kind not in ROLES:
            return self._recurrent(site, call)
        roles, quantizer = ROLES[site.kind], self.engine.quantizers[site.weight]
        if not quantizer.enabled:
            return call.run()
        if is_spread(stored := call.get(roles.weight)):
            self.engine.mesh = stored.device_mesh
            quantizer._spread = quantizer._spread or Spread(stored.device_mesh)
        elif site.kind == "embedding" and quantizer._follows and quantizer._groups.axis is not None:
            # Each row has scales of its own, so quantizing the rows that were looked up spares the rest of the table.
            rows = call.run()
            return quantizer._quantize_rows(rows.reshape(-1, rows.shape[-1])).view(rows.shape)
        rounds_bias = site.integer_bias and input_grid is not None and self._bias_is_deployed(site)
        needs_fold = site.fold is not None and (rounds_bias or not quantizer._commutes_with_fold)
        affine = folding.affine_of(self.root, site.fold) if site.fold and needs_fold else None
        weight = self._weight(quantizer, stored, site, affine)
        call.set(roles.weight, weight.values)
        if rounds_bias and input_grid is not None and roles.bias is not None:
            step = weight.step * input_grid.scale.detach()
            call.set(roles.bias, simulate_bias(call.get(roles.bias), step, affine, weight.values.dtype))
        if self.compiled or not torch.is_grad_enabled():
            return call.run()
        x = call.get(roles.input)
        known = self.known.get(id(x))
        codes = known.codes if known and known.values is None and known.conditions[-1] == x._version else None
        return run_saving_codes(call, [(x, codes), (weight.values, weight.codes)])

    def _weight(
        self, quantizer: Quantizer, weight: Tensor, site: Site, affine: folding.Affine | None
    ) -> SimulatedWeight:
        grid_of = partial(self._grid, quantizer)
        return simulate_weight(quantizer, grid_of, weight, site.axis, affine, self.engine.plan.dampening)

    def _grid(self, quantizer: Quantizer, x: Tensor) -> Grid:
        return compiled.grid_of(self.engine, quantizer, x, self.training) if self.compiled else quantizer._grid(x)

    def _bias_is_deployed(self, site: Site) -> bool:
        """Whether the op's bias is the deployed one, which it is not while a batch norm uses the batch's statistics."""
        return site.fold is None or self.engine.batch_norm_frozen or not lookup(self.root, site.fold.module).training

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
        quantizer = self.engine.quantizers[name]
        if not quantizer.enabled:
            return weight
        return self._weight(quantizer, weight, site, None).values


def clamp(x: Tensor, clip: Clip, write: Write) -> Tensor:
    """Do by itself the ReLU that a quantizer would have absorbed."""
    if clip is None:
        return x
    if clip == (0.0, math.inf):
        return F.relu(x, inplace=write == "must")
    return F.hardtanh(x, *clip, inplace=write == "must")
