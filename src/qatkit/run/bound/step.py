"""One training forward's grids and weights, worked out for many sites at once and not at each.

A site whose call is not what the last step saw takes the plain path, which computes the same. So does all inside a
checkpoint, whose rerun has to save the same tensors, one site at a time.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit.formats.format import rule_of, type_of
from qatkit.formats.ranges import LOG_LIMIT, bounded
from qatkit.kernels import Codes, Grid, reference, whole
from qatkit.kernels.dispatch import backend_for, has_memory, is_traced
from qatkit.quantizers.bank import Bank
from qatkit.quantizers.quantizer import Clip, Quantizer
from qatkit.run.engine import Engine
from qatkit.run.runner import OnGrid, Runner, Write
from qatkit.support.torch_internals import are_checkpoints, bare_apply, base, saved_tensor_hooks, version


class Earlier(NamedTuple):
    """What a quantizer made of a tensor earlier in this run. ``values`` is None where that is the tensor itself."""

    values: Tensor | None
    version: int
    grid: Grid | None
    codes: Codes | None = None


def conditions_of(quantizer: Quantizer) -> tuple[Any, ...]:
    """Return what must be the same for a result to be used again."""
    # A checkpoint's rerun knows nothing of what happened outside it, and has to save the same tensors.
    return quantizer.name, torch.is_grad_enabled(), saved_tensor_hooks()


def learned_scales(steps: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scales of the rule "learned", and their derivatives by the offsets."""
    scales = steps * bounded(offsets).exp()
    return scales, scales * (offsets.abs() <= LOG_LIMIT)


def with_derivative(slopes: Tensor, offsets: Tensor) -> Tensor:
    """Return those derivatives for a second one. An exponential is its own."""
    return slopes * (offsets - offsets.detach()).nan_to_num().exp()


class _Learned(torch.autograd.Function):
    """From the offsets of many quantizers to their scales. One that nothing used gets no gradient."""

    @staticmethod
    def forward(ctx: Any, steps: Tensor, *offsets: Tensor) -> tuple[Tensor, ...]:
        scales, ctx.slopes = learned_scales(steps, torch.cat(offsets))
        ctx.offsets = offsets
        ctx.set_materialize_grads(False)
        return scales.unbind()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        zero = ctx.slopes.new_zeros(()) if any(g is None for g in gradients) else None
        slopes = with_derivative(ctx.slopes, torch.cat(ctx.offsets)) if torch.is_grad_enabled() else ctx.slopes
        found = (torch.stack([zero if g is None else g for g in gradients]) * slopes).unsqueeze(1).unbind()  # type: ignore[misc]
        return None, *(None if g is None else own for g, own in zip(gradients, found, strict=True))


_apply_learned = bare_apply(_Learned)


class Step:
    """Lives for one forward.

    Attributes:
        grids: by name, the grid of each activation that has one already. They are copies, which nothing writes to.
        layers: by site, what ``bound_weights`` has ready, from the ``groups`` that it has rounded.
        stale: whether the model has reached for a tensor's memory, as with ``.data``, and so may have changed a weight.
    """

    def __init__(self, engine: Engine, training: bool) -> None:
        self.grids: dict[str, Grid] = {}
        self.layers: dict[str, Any] = {}
        self.groups: set[Any] = set()
        self.stale = False
        for bank in engine.banks():
            self._add(bank, training)

    def _add(self, bank: Bank, training: bool) -> None:
        quantizers = bank.quantizers
        sample, steps = quantizers[0], bank.kept.scale
        rule, number = rule_of(sample.format), type_of(sample.format)
        offsets: list[Any] = [quantizer.learned for quantizer in quantizers] if rule.learn else []
        is_usual = (not rule.learn or sample.format.range == "learned") and number.scale_dtype == torch.float32
        if (
            not is_usual
            or not has_memory(steps)
            or not all(has_memory(p) and p.dtype == torch.float32 and p.device == steps.device for p in offsets)
        ):
            return
        ready = [quantizer.has_range() for quantizer in quantizers]
        if not training:
            for quantizer in (q for q, is_ready in zip(quantizers, ready, strict=True) if is_ready):
                quantizer.follow_range()
        if not offsets:
            scales = steps.clone().unbind()
        elif sample.frozen or not any(p.requires_grad for p in offsets):
            scales = learned_scales(steps, torch.cat(offsets).detach())[0].unbind()
        else:
            scales = _apply_learned(steps, *offsets)
        zeros = [None] * len(scales) if sample.format.symmetric else bank.kept.zero_point.float().unbind()
        rest: tuple[Any, ...] = (
            sample.qmin,
            sample.qmax,
            "even",
            rule.inside,
            None,
            None,
            None,
            None,
            None,
            number.levels,
        )
        for quantizer, is_ready, scale, zero in zip(quantizers, ready, scales, zeros, strict=True):
            if is_ready:
                self.grids[quantizer.name] = Grid(scale, zero, *rest)

    def applies(self) -> bool:
        """Whether the running call is part of the graph that this step began, and of no checkpoint."""
        hooks = saved_tensor_hooks()
        return torch.is_grad_enabled() and (hooks is None or not are_checkpoints(hooks))

    def grid(self, quantizer: Quantizer, x: Tensor) -> Grid | None:
        grid = self.grids.get(quantizer.name)
        return (
            grid
            if grid is not None and type(x) is Tensor and grid.scale.device == x.device and self.applies()
            else None
        )

    def activation(
        self, run: Runner, quantizer: Quantizer, x: Tensor, clip: Clip, write: Write, small: int
    ) -> OnGrid | None:
        """Do what ``Simulate.activation`` does, in the usual case."""
        name, hooks = quantizer.name, saved_tensor_hooks()
        grid = self.grids.get(name)
        if grid is None or type(x) is not Tensor or not quantizer.enabled or (run.masks and name in run.engine.by_rows):
            return None
        if not torch.is_grad_enabled() or (hooks is not None and are_checkpoints(hooks)) or is_traced():
            return None
        conditions, scale = (name, True, hooks), grid.scale
        if clip is None and (earlier := run.recall(x, conditions)) is not None:
            if earlier.values is None:
                return OnGrid(x, earlier.grid)
            if write != "must" and version(earlier.values) == earlier.version:
                return OnGrid(earlier.values, earlier.grid)
        if x.device != scale.device or (backend := backend_for(x)) is reference:
            return None
        key = backend, x.shape, x.stride(), x.dtype, clip
        if (kept := run.engine.bound.kernels.get(name)) is None or kept[0] != key or kept[1] != grid[2:4]:
            kept = run.engine.bound.kernels[name] = key, grid[2:4], whole.bind(x, grid._replace(clip=clip), backend)
        if (bound := kept[2]) is None or (scale.requires_grad and not bound.learns):
            return None
        codes = Codes(steady=True) if name in run.engine.multiplied and bound.loops.size > small else None
        inplace = write == "must" or (write == "may" and base(x) is None)
        y = whole.fake_quantize(bound, x, grid, inplace, quantizer.statistics() if run.training else None, codes)
        run.remember(y, conditions, Earlier(None, 0, grid, codes))
        if y is not x and clip is None:
            run.remember(x, conditions, Earlier(y, version(y), grid))
        return OnGrid(y, grid, codes)

    def codes(self, run: Runner, name: str, x: Tensor) -> Codes | None:
        earlier = run.recall(x, (name, True, saved_tensor_hooks()))
        return None if earlier is None else earlier.codes
