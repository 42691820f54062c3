"""The fast path for activations: all their grids are computed once, at the start of a training forward."""

from typing import Any

import torch
from torch import Tensor

from qatkit.formats.format import rule_of, type_of
from qatkit.formats.ranges import LOG_LIMIT, bounded
from qatkit.kernels import Codes, Grid, per_tensor, reference
from qatkit.kernels.dispatch import backend_for, has_memory, is_traced
from qatkit.quantizers.bank import Bank
from qatkit.quantizers.quantizer import Clip, Quantizer
from qatkit.run.engine import Engine
from qatkit.run.runner import OnGrid, Runner, Write
from qatkit.support.torch_internals import are_checkpoints, bare_apply, base, saved_tensor_hooks

_SMALL = 1 << 15  # A layer saves up to so many inputs as floats, since codes would cost more time than they are worth.


def learned_scales(steps: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scales of the range rule "learned" (LSQ), and their derivatives with respect to the offsets."""
    scales = steps * bounded(offsets).exp()
    return scales, scales * (offsets.abs() <= LOG_LIMIT)


def with_derivative(slopes: Tensor, offsets: Tensor) -> Tensor:
    """Make the derivatives from ``learned_scales`` differentiable in turn. An exponential is its own derivative."""
    return slopes * (offsets - offsets.detach()).nan_to_num().exp()


class _Learned(torch.autograd.Function):
    """Maps the offsets of many quantizers to their scales. An offset whose scale went unused gets no gradient."""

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


class FastStep:
    """The state of the fast path during one forward.

    Attributes:
        grids: by name, the grid of each activation that has a range. They are copies, which nothing writes to.
        layers: by site, each ``RoundedLayer`` that is waiting for its op to run.
        groups: the groups of layers that have been rounded so far.
        stale: whether the model has accessed a tensor's memory, as with ``.data``, and so may have changed a weight.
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
        can_be_joined = all(has_memory(p) and p.dtype == torch.float32 and p.device == steps.device for p in offsets)
        if not (is_usual and has_memory(steps) and can_be_joined):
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
        # The fields after the scale and the zero point are the same for the whole bank.
        rest = Grid(steps, None, sample.qmin, sample.qmax, inside=rule.inside, levels=number.levels)[2:]
        for quantizer, is_ready, scale, zero in zip(quantizers, ready, scales, zeros, strict=True):
            if is_ready:
                self.grids[quantizer.name] = Grid(scale, zero, *rest)

    def applies(self) -> bool:
        """Whether the running call is part of the graph that this step began, and of no checkpoint."""
        hooks = saved_tensor_hooks()
        return torch.is_grad_enabled() and (hooks is None or not are_checkpoints(hooks))

    def grid(self, quantizer: Quantizer, x: Tensor) -> Grid | None:
        grid = self.grids.get(quantizer.name)
        fits = grid is not None and type(x) is Tensor and grid.scale.device == x.device
        return grid if fits and self.applies() else None

    def quantize(self, run: Runner, quantizer: Quantizer, x: Tensor, clip: Clip, write: Write) -> OnGrid | None:
        """Quantize with the kernel that is bound to this shape, or return None if none can be."""
        name, grid = quantizer.name, self.grids.get(quantizer.name)
        if grid is None or type(x) is not Tensor or (run.masks and name in run.engine.by_rows):
            return None
        if not self.applies() or is_traced():
            return None
        scale = grid.scale
        if x.device != scale.device or (backend := backend_for(x)) is reference:
            return None
        key = backend, x.shape, x.stride(), x.dtype, clip
        if (kept := run.engine.fast_path.kernels.get(name)) is None or kept[0] != key or kept[1] != grid[2:4]:
            kernel = per_tensor.kernel_for(x, grid._replace(clip=clip), backend)
            kept = run.engine.fast_path.kernels[name] = key, grid[2:4], kernel
        if (kernel := kept[2]) is None or (scale.requires_grad and not kernel.learns):
            return None
        codes = Codes(steady=True) if name in run.engine.multiplied and kernel.loops.size > _SMALL else None
        inplace = write == "must" or (write == "may" and base(x) is None)
        seen = quantizer.statistics() if run.training else None
        if kernel.is_tiny and x.requires_grad and not scale.requires_grad and saved_tensor_hooks() is None:
            return OnGrid(per_tensor.fake_quantize_tiny(kernel, x, grid, inplace, seen), grid)
        return OnGrid(per_tensor.fake_quantize(kernel, x, grid, inplace, seen, codes), grid, codes)
