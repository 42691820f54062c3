"""The handler for training and evaluation. It computes the deployed model's arithmetic in floats, with gradients."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit import kernels
from qatkit.formats.groups import Pairs
from qatkit.kernels import Codes, Grid
from qatkit.kernels.dispatch import fused_kernels_allowed, is_traced
from qatkit.kernels.rows import round_rows
from qatkit.plan import Site
from qatkit.quantizers.bank import put_back_statistics, statistics_of
from qatkit.quantizers.quantizer import Clip, Quantizer
from qatkit.quantizers.shards import on_parts
from qatkit.recording.calls import ROLES, Argument, Call
from qatkit.recording.equivalents import is_frozen_norm
from qatkit.recording.frames import lookup
from qatkit.run import compiled, folding, parallel
from qatkit.run.engine import Engine
from qatkit.run.fast_path.step import FastStep
from qatkit.run.fast_path.weights import FastPath, rounds_as_rows
from qatkit.run.products import run_layer
from qatkit.run.runner import FLOAT, Grids, Handler, OnGrid, Runner, Write, clamp
from qatkit.run.weights import multiply_codes, simulate_bias, simulate_weight, table_to_round
from qatkit.snapshots import is_mapped
from qatkit.support.collectives import is_distributed
from qatkit.support.errors import QuantizationError, warn
from qatkit.support.sharding import is_dtensor
from qatkit.support.torch_internals import are_checkpoints, base, in_transform, saved_tensor_hooks, version


class CachedResult(NamedTuple):
    """What a quantizer made of a tensor earlier in this run. ``values`` is None if the tensor is itself the result."""

    values: Tensor | None
    version: int
    grid: Grid | None
    codes: Codes | None = None


def cache_key(quantizer: Quantizer) -> tuple[Any, ...]:
    """Return what must be unchanged for a ``CachedResult`` to be used again."""
    # A checkpoint's rerun knows nothing of what happened outside it, and has to save the same tensors.
    return quantizer.name, torch.is_grad_enabled(), saved_tensor_hooks()


def _cached_result(run: Runner, quantizer: Quantizer, x: Tensor) -> CachedResult | None:
    return None if torch.compiler.is_compiling() else run.recall(x, cache_key(quantizer))


@dataclass
class Simulate(Handler):
    """Fake-quantizes at every site.

    Attributes:
        float_weights: the quantizers whose weights stay as they are.
    """

    sites: Collection[str] | None = None
    float_weights: Collection[str] = ()
    requantizes: bool = True  # The exported file does so too.

    def forward(self, run: Runner, call: Callable[[], Any]) -> Any:
        """Make an outermost call: keep the step clock, let the ranks agree, and discard its statistics if it fails."""
        engine, clock = run.engine, run.engine.clock
        if run.compiled:
            return compiled.ending_step(engine, call()) if run.training else call()
        steps = run.training and not run.rerun
        if steps:
            _check_capture(engine)
            clock.forward_began()
        elif run.training:
            clock.backward_began()
        if is_distributed() and not run.rerun and not torch.compiler.is_compiling():
            parallel.start_learned_weights(engine)
            run.extremes = parallel.weight_extremes(engine)
        if torch.is_grad_enabled() and not (run.rerun or is_traced() or in_transform() or engine.meshes):
            _start_fast_step(run)
        earlier = statistics_of(engine.activations()) if steps and clock.gathered else None
        try:
            result = call()
        except BaseException:
            if steps:
                put_back_statistics(engine.activations(), earlier)
            raise
        if steps:
            clock.forward_ended(result)
        return result

    def grid_upstream(self, run: Runner, quantizer: Quantizer, x: Tensor) -> Grid | None:
        if not (run.training and quantizer.enabled) or run.engine.delaying:
            return None
        if run.compiled:
            return compiled.grid_of(run.engine, quantizer, x, True, observes=False)
        if run.step is not None and (grid := run.step.grids.get(quantizer.name)) is not None:
            return grid
        if (earlier := _cached_result(run, quantizer, x)) is not None:
            return earlier.grid
        with torch.no_grad():
            return quantizer.next_grid(x, True)

    def activation(self, run: Runner, quantizer: Quantizer, x: Tensor, clip: Clip, write: Write) -> OnGrid:
        if torch.compiler.is_compiling() or not quantizer.enabled or (run.training and run.engine.delaying):
            return _quantize(run, quantizer, x, clip, write)
        key = cache_key(quantizer)
        if clip is None and (earlier := run.recall(x, key)) is not None:
            if earlier.values is None:
                return OnGrid(x, earlier.grid)
            if write != "must" and version(earlier.values) == earlier.version:
                return OnGrid(earlier.values, earlier.grid)
        bound = run.step and run.step.quantize(run, quantizer, x, clip, write)
        y, grid, codes = result = bound or _quantize(run, quantizer, x, clip, write)
        if not y.is_inference():
            run.remember(y, key, CachedResult(None, 0, grid, codes))
            if y is not x and clip is None:
                run.remember(x, key, CachedResult(y, version(y), grid))
        return result

    def compute(self, run: Runner, site: Site, call: Call, grids: Grids) -> Any:
        if not any(site.weights):
            if site.kind == "batch_norm" and run.engine.batch_norm_frozen:
                call.set(Argument(5, ("training",)), False)
            return call.run()
        if (run.training and run.engine.delaying) or site.weight in self.float_weights:
            return FLOAT.compute(run, site, call, grids)
        if site.kind in ROLES:
            return _layer(run, site, call, next(iter(grids.values()), None))
        replace_weights(run, site, call, functools.partial(_weight_alone, run))
        return call.run()


SIMULATE = Simulate()


def _start_fast_step(run: Runner) -> None:
    """Put this forward on the fast path, if it is an ordinary simulation outside any checkpoint."""
    engine, hooks = run.engine, saved_tensor_hooks()
    if (
        run.handler == SIMULATE
        and fused_kernels_allowed()
        and not (run.training and engine.delaying)
        and not (hooks and are_checkpoints(hooks))
    ):
        engine.fast_path = engine.fast_path or FastPath(engine)
        engine.fast_path.regroup(engine)
        engine.cache.clear()
        run.step = FastStep(engine, engine.training)


def _check_capture(engine: Engine) -> None:
    """Refuse to be captured in a CUDA graph while steps are still being counted, since a replay counts none."""
    waiting = engine.delaying or (engine.plan.freeze_bn is not None and not engine.batch_norm_frozen)
    if waiting and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise QuantizationError(
            "a replayed CUDA graph counts no steps, so quant_delay and freeze_bn would never come to an end; capture "
            "the step after they have, or leave them out of the recipe"
        )


def _quantize(run: Runner, quantizer: Quantizer, x: Tensor, clip: Clip, write: Write) -> OnGrid:
    if quantizer.transform is not None:
        x = run.transformed(quantizer, x, write)
    if not quantizer.rounds:
        return OnGrid(clamp(x, clip, write))
    engine, delayed = run.engine, run.training and run.engine.delaying
    # Padding is observed as zero, which lies in every range and so moves none.
    real = run.real_rows(quantizer, x) if run.training and not run.rerun and quantizer.keeps_range else None
    observed = x if real is None else x.detach().masked_fill(~real.unsqueeze(-1), 0)
    if run.compiled:
        grid = compiled.grid_of(engine, quantizer, observed, run.training, clip)
        if delayed:  # The result has to depend on the grid, or the compiler would drop the observation with it.
            y = clamp(x, clip, "never") + (0 * grid.scale.detach()).to(x.dtype)
            return OnGrid(x.copy_(y) if write == "must" else y)
        return OnGrid(quantizer.groups.fake_quantize(x, grid._replace(clip=clip), inplace=write == "must"), grid)
    observes = run.training and not run.rerun
    if observes and (delayed or real is not None):
        quantizer.observe(observed.detach(), clip)
        observes = False
    first = not quantizer.has_range()
    if delayed or (first and _is_idle(run, quantizer, x)):
        return OnGrid(clamp(x, clip, write))
    grid = (run.step and run.step.grid(quantizer, x)) or quantizer.next_grid(
        clamp(x.detach(), clip, "never") if first else x, run.training
    )
    seen = quantizer.statistics() if observes and quantizer.keeps_range else None
    work = grid if clip is None else grid._replace(clip=clip)
    if is_dtensor(x):
        y = on_parts(x, quantizer.groups, work, lambda _, part, own: kernels.fake_quantize(part, own, seen=seen))
        return OnGrid(x.copy_(y) if write == "must" else y, grid)
    if engine.meshes:
        work = parallel.averaged(engine, work)
    inplace = write == "must" or (write == "may" and base(x) is None and not grid.scale.requires_grad)
    codes = Codes() if torch.is_grad_enabled() and quantizer.name in engine.multiplied else None
    return OnGrid(quantizer.groups.fake_quantize(x, work, codes, inplace=inplace, seen=seen, compact=True), grid, codes)


def _is_idle(run: Runner, quantizer: Quantizer, x: Tensor) -> bool:
    """Whether a quantizer without a range lies on a branch that the data never took, and so is passed over."""
    if x.numel() and (run.training or not any(other.has_range() for other in run.engine.activations())):
        return False
    if x.numel():
        warn(f"{quantizer.name} stays in float, since no data reached it in calibration or training")
    return True


def replace_weights(run: Runner, site: Site, call: Call, replace: Callable[[Quantizer, Tensor], Tensor]) -> None:
    """Put ``replace(quantizer, weight)`` in the place of each quantized weight of a recurrent op."""
    named = zip(call.weights(), site.weights, strict=True)
    pairs = [(weight, run.engine.quantizers[name]) for weight, name in named if name]

    def one(index: int, operand: Tensor) -> Tensor:
        for weight, quantizer in pairs:
            if weight is operand and quantizer.rounds:
                return replace(quantizer, weight)
        return operand

    call.map_operands(one)


def _weight_alone(run: Runner, quantizer: Quantizer, weight: Tensor) -> Tensor:
    """Quantize a weight that has no bias or batch norm. All the ops that read it in this run share the result."""
    if (earlier := _cached_result(run, quantizer, weight)) is not None and earlier.values is not None:
        return earlier.values
    values = simulate_weight(run, quantizer, weight, 0).values
    if not torch.compiler.is_compiling():
        remember = run.remember_briefly if is_mapped(weight) and not torch.is_grad_enabled() else run.remember
        remember(weight, cache_key(quantizer), CachedResult(values, 0, None))
    return values


def in_float(run: Runner, site: Site, call: Call) -> Any:
    """Run a layer whose weight is not rounded. A quantizer from a Paddle-style pass may still transform it."""
    role, quantizer = ROLES[site.kind].weight, run.engine.quantizers[site.weight]
    if quantizer.transform is None:
        return call.run()
    call.set(role, run.transformed(quantizer, call.get(role)))
    return run.without_sites(call.run)


def _follows_batch(run: Runner, path: str) -> bool:
    """Whether a batch norm uses the batch's statistics."""
    norms = {} if run.step is None else run.engine.fast_path.norms
    if (norm := norms.get(path)) is None:
        norm = norms[path] = lookup(run.root, path)
    return norm.training and not run.engine.batch_norm_frozen and not is_frozen_norm(norm)


def _has_row_scales(quantizer: Quantizer) -> bool:
    axis, block = quantizer.groups
    return axis == 0 or block is not None


def _layer(run: Runner, site: Site, call: Call, input_grid: Grid | None) -> Any:
    """Run a convolution, a matrix product or an embedding with its weight and its bias as they will be deployed."""
    engine, roles = run.engine, ROLES[site.kind]
    quantizer, stored = engine.quantizers[site.weight], call.get(roles.weight)
    if not quantizer.rounds:
        return in_float(run, site, call)
    if quantizer.transform is not None:
        stored = quantizer.transform(stored, True)
    elif is_dtensor(stored):
        engine.meshes[quantizer.name] = stored.device_mesh
    elif site.kind == "embedding" and quantizer.dynamic and _has_row_scales(quantizer):
        # Each row has scales of its own, so quantizing the rows that were looked up spares the rest of the table.
        result = call.run()
        rows, paired = result.reshape(-1, result.shape[-1]), isinstance(quantizer.groups, Pairs)
        if (
            run.step is not None
            and rounds_as_rows(quantizer)
            and (rounded := round_rows(rows, quantizer.qmin, quantizer.qmax, paired)) is not None
        ):
            return rounded.view(result.shape)
        grid = quantizer.covering(*quantizer.groups.min_max(rows))._replace(inside="all")
        return quantizer.quantize(rows, grid).view(result.shape)
    elif site.kind == "embedding":
        stored = table_to_round(call, stored)
    if quantizer.multiplies_codes and input_grid is not None:
        return multiply_codes(call, input_grid, quantizer.to_codes(stored))
    # While a batch norm uses the batch's statistics, the op's bias is not the deployed one.
    rounds_bias = site.integer_bias and input_grid is not None
    rounds_bias = rounds_bias and not (site.fold is not None and _follows_batch(run, site.fold.module))
    source, bias, grouped = next(iter(site.inputs.values()), None), call.get(roles.bias), None
    if run.step is not None and site.kind in ("conv", "linear") and not engine.plan.dampening and run.step.applies():
        grouped = engine.fast_path.rounded_layer(engine, run.step, site, stored, bias, source if rounds_bias else None)
    if grouped is not None:
        weight, bias = grouped.weight, grouped.bias
    else:
        affine = None
        if site.fold is not None and (rounds_bias or not quantizer.commutes_with_fold):
            affine = folding.affine_of(run.root, site.fold)
        weight = simulate_weight(run, quantizer, stored, site.axis, affine)
        if rounds_bias and input_grid is not None and roles.bias is not None:
            bias = simulate_bias(bias, weight.step * input_grid.scale.detach(), affine, weight.values.dtype)
    call.set(roles.weight, weight.values)
    if rounds_bias and roles.bias is not None:
        call.set(roles.bias, bias)
    if run.compiled:
        return call.run()
    x = call.get(roles.input)
    earlier = None if source is None else _cached_result(run, engine.quantizers[source], x)
    if earlier is None and x.is_cuda and run.training and source in run.made:
        input_grid = None  # Dropout may have taken it off its grid, which only a CPU can check in passing.
    return run_layer(call, x, input_grid, None if earlier is None else earlier.codes, weight)
