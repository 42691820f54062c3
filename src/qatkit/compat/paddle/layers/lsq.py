"""Paddle's LSQ+ quantizers (Bhalgat et al., 2020), which train a step and, for activations, an offset."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qatkit import kernels
from qatkit.compat.checks import check_tensor
from qatkit.compat.paddle.ops.arguments import check_bits, check_channels, check_device, common_options
from qatkit.compat.paddle.ops.arithmetic import top_code
from qatkit.compat.paddle.ops.thresholds import may_write
from qatkit.formats.groups import Groups
from qatkit.kernels import Grid
from qatkit.kernels.dispatch import is_traced
from qatkit.quantizers.quantizer import KeepsPrecision
from qatkit.support.checks import check_bool, check_integer
from qatkit.support.collectives import Ranks
from qatkit.support.torch_internals import is_exporting

_LEAST_STEP = 1e-12
_KEPT, _BLENDED = 0.9, 0.1


class LearnedStepQuantizer(KeepsPrecision):
    """What the two LSQ+ quantizers share. They differ in how they estimate the step from a tensor.

    Attributes:
        s: the step, 0-d or one per channel.
        beta: the offset, or None where it is fixed at 0.
        g: the factor on their gradients, 0 until the first training call fixes it.
        calls: the training calls so far, up to ``batch_init``.
        ranks: the ranks that each hold a part of what shares a step. They pool statistics and add up gradients.
        channel_ranks: the ranks that each hold other channels of the tensor. They matter to ``g`` alone.
    """

    qmin: int
    qmax: int
    beta: nn.Parameter | None
    g: Tensor
    calls: Tensor

    def __init__(
        self,
        bits: int,
        all_positive: bool,
        batch_init: int,
        *,
        axis: int | None = None,
        channels: int | None = None,
        offset: bool = False,
        ranks: Ranks | None,
        dtype: torch.dtype,
        name: str | None,
    ) -> None:
        super().__init__()
        owner = type(self).__name__
        check_bits(owner, "quant_bits", bits)
        check_bool(owner, "all_positive", all_positive)
        check_integer(owner, "batch_init", batch_init, 0)
        self.name, self.bits, self.batch_init = name, bits, max(batch_init, 1)
        self.qmin, self.qmax = (0, 2**bits - 1) if all_positive else (-top_code(bits) - 1, top_code(bits))
        self.axis, self.channels, self.ranks = axis, channels, ranks
        self.channel_ranks: Ranks | None = None
        self._warm = False
        self.s = nn.Parameter(torch.ones(() if channels is None else (channels,), dtype=dtype))
        self.register_parameter("beta", nn.Parameter(torch.zeros((), dtype=dtype)) if offset else None)
        self.register_buffer("g", torch.zeros((), dtype=dtype))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        owner = type(self).__name__
        check_tensor(owner, "x", x)
        check_device(owner, x, self.s)
        if self.axis is not None:
            check_channels(owner, x, self.axis, self.channels)
        if self.training and may_write(x):
            self._update(x)
        step = self._learned(self.s, self.s.detach().clamp(min=_LEAST_STEP), x)
        shift = None if self.beta is None else self._learned(self.beta, self.beta.detach(), x)
        step = Groups(self.axis).expand(step, x.shape)
        return kernels.fake_quantize(x, Grid(step, None, self.qmin, self.qmax, "away", "unrounded", shift=shift))

    def extra_repr(self) -> str:
        label = f"{self.name}: " if self.name else ""
        return f"{label}codes {self.qmin} to {self.qmax} per {'tensor' if self.axis is None else 'channel'}"

    def _estimate(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the step that suits ``x`` (not finite if it has no finite value), and where the lowest level goes."""
        raise NotImplementedError

    def _learned(self, parameter: Tensor, value: Tensor, x: Tensor) -> Tensor:
        """Return ``value``, through which ``parameter`` gets the gradient times g."""
        if parameter.requires_grad and torch.is_grad_enabled() and not is_exporting():
            shared = parameter if self.ranks is None or x.is_meta else self.ranks.copy(parameter)
            value = value + (shared - parameter.detach()) * self._gradient_factor(x)
        return value.to(x.device, kernels.arithmetic_dtype(x))

    def _gradient_factor(self, x: Tensor) -> Tensor:
        ranks = self.ranks or self.channel_ranks
        count = max(x.numel(), 1) * (1 if ranks is None else ranks.size)
        return torch.where(self.g > 0, self.g, (count * self.qmax) ** -0.5)

    @torch.no_grad()
    def _update(self, x: Tensor) -> None:
        # The flag spares later calls the statistics. Traced code can't read the counter, and masks the writes instead.
        if not self._warm and not is_traced():
            self._warm = int(self.calls) >= self.batch_init
        if not self._warm:
            self._warm_up(x)
        self.s.clamp_(min=_LEAST_STEP)

    def _warm_up(self, x: Tensor) -> None:
        estimate, low = self._estimate(x.detach())
        usable = estimate.to(self.s.dtype).isfinite() & (self.calls < self.batch_init)

        def blend(parameter: Tensor, value: Tensor) -> None:
            value = torch.where(self.calls == 0, value, _KEPT * parameter + _BLENDED * value)
            parameter.copy_(torch.where(usable, value, parameter))

        blend(self.s, estimate.clamp(min=_LEAST_STEP))
        if self.beta is not None and low is not None:
            blend(self.beta, low - self.s * self.qmin)
        self.g.copy_(torch.where(usable.any(), self._gradient_factor(x), self.g))
        self.calls.add_(usable.any())

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._warm = False


class FakeQuantActLSQPlus(LearnedStepQuantizer):
    """LSQ+ for activations. The levels start out spanning the batch; ``symmetric`` fixes the offset at 0."""

    def __init__(
        self,
        quant_bits: int,
        all_positive: bool = False,
        symmetric: bool = False,
        batch_init: int = 20,
        dtype: str | torch.dtype = "float32",
        name: str | None = None,
        reduce_type: str | None = None,
        *,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        check_bool(type(self).__name__, "symmetric", symmetric)
        options = common_options(self, name, dtype, reduce_type, group)
        super().__init__(quant_bits, all_positive, batch_init, offset=not symmetric, **options)

    def _estimate(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        low, high = kernels.min_max(x)
        if self.ranks is not None:
            depth, high = self.ranks.max(torch.stack([-low, high])).unbind()
            low = -depth
        return kernels.divide(high - low, self.qmax - self.qmin), low


class FakeQuantWeightLSQPlus(LearnedStepQuantizer):
    """LSQ+ for weights. The step starts at (|mean| + 3 deviations) / (2^bits - 1).

    With ``per_channel`` there are ``channel_num`` steps along axis 0, or along axis 1 with ``quant_linear``. That is
    for weights laid out as [in, out], which those of ``torch.nn.Linear`` are not.
    """

    def __init__(
        self,
        quant_bits: int,
        all_positive: bool = False,
        per_channel: bool = False,
        batch_init: int = 20,
        channel_num: int | None = None,
        quant_linear: bool = False,
        dtype: str | torch.dtype = "float32",
        name: str | None = None,
        reduce_type: str | None = None,
        *,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        owner = type(self).__name__
        check_bool(owner, "per_channel", per_channel)
        check_bool(owner, "quant_linear", quant_linear)
        if per_channel or channel_num is not None:
            check_integer(owner, "channel_num", channel_num, 1)
        axis, channels = (int(quant_linear), channel_num) if per_channel else (None, None)
        options = common_options(self, name, dtype, reduce_type, group)
        super().__init__(quant_bits, all_positive, batch_init, axis=axis, channels=channels, **options)

    def _estimate(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        rows = kernels.widen(x if self.axis is None else x.movedim(self.axis, 0)).reshape(self.channels or 1, -1)
        finite = rows.isfinite()

        def total(values: Tensor) -> Tensor:
            sums = torch.where(finite, values, 0).sum(1, keepdim=True)
            return sums if self.ranks is None else self.ranks.sum(sums)

        count = total(finite.long())
        mean = total(rows) / count
        deviation = (total((rows - mean).square()) / (count - 1).clamp(min=1)).sqrt()
        return kernels.divide(mean.abs() + 3 * deviation, self.qmax - self.qmin).reshape(self.s.shape), None
