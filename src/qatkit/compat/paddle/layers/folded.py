"""A convolution and its batch norm, trained on the quantized weight that they will be deployed as."""

from typing import Any

import torch
from torch import Tensor, nn

from qatkit import kernels
from qatkit.compat.checks import check_tensor, has_readable_values
from qatkit.compat.mindspore.arithmetic import snapshot
from qatkit.compat.mindspore.fold_outputs import OutputCorrection
from qatkit.compat.mindspore.fold_statistics import deviation, track_statistics
from qatkit.compat.mindspore.fold_weights import WeightCorrection
from qatkit.compat.mindspore.minmax import range_grid
from qatkit.compat.mindspore.ranges import updated_range
from qatkit.support.checks import check_bool, check_integer
from qatkit.support.errors import QuantizationError
from qatkit.support.torch_internals import convolve

_NAME = "Conv2dBnFoldQuant"
_FIRST_BOUND = 6.0


class Conv2dBnFoldQuant(nn.Module):
    """``bn(conv(x))``, with the weight quantized after the batch norm has been folded into it.

    The weight is folded with the running deviation, which moves slowly. Until the statistics freeze, a second
    convolution in float measures the batch, and the output is rescaled to what the batch's statistics would give.
    Once they are frozen, and in eval mode, the layer is one convolution.

    Args:
        conv: kept as it is, so its parameters are shared.
        bn: likewise. It supplies ``eps`` and ``momentum``, and its running statistics are the ones updated.
        num_bits: the width of the weight's codes, 2 to 16.
        per_channel: one range for each output channel, in place of one for the whole weight.
        symmetric: widen the range to be symmetric about zero.
        narrow_range: leave out the lowest code.
        quant_delay: how many training calls use the float weight. Eval mode always quantizes.
        freeze_bn: how many training calls use and track the batch's statistics.
        enabled: False leaves the weight in float. It is an attribute too, and can change at any time.

    Attributes:
        step: the training calls so far.
        weight_min: the low end of the folded weight's range, as of the last training call; −6 before the first.
        weight_max: the high end; 6 before the first.
    """

    step: Tensor
    weight_min: Tensor
    weight_max: Tensor

    def __init__(
        self,
        conv: nn.Conv2d,
        bn: nn.BatchNorm2d,
        *,
        num_bits: int = 8,
        per_channel: bool = False,
        symmetric: bool = False,
        narrow_range: bool = False,
        quant_delay: int = 0,
        freeze_bn: int = 100_000,
        enabled: bool = True,
    ) -> None:
        super().__init__()
        _check_pair(conv, bn)
        check_integer(_NAME, "num_bits", num_bits, 2, 16)
        check_integer(_NAME, "quant_delay", quant_delay, 0)
        check_integer(_NAME, "freeze_bn", freeze_bn, 0)
        flags = {"per_channel": per_channel, "symmetric": symmetric, "narrow_range": narrow_range, "enabled": enabled}
        for name, flag in flags.items():
            check_bool(_NAME, name, flag)
        self.conv, self.bn, self.training = conv, bn, conv.training
        self.num_bits, self.quant_delay, self.freeze_bn = num_bits, quant_delay, freeze_bn
        self.per_channel, self.symmetric, self.narrow_range, self.enabled = flags.values()
        bound = conv.weight.new_full((conv.out_channels if per_channel else 1,), _FIRST_BOUND)
        self.register_buffer("weight_min", -bound)
        self.register_buffer("weight_max", bound)
        self.register_buffer("step", torch.zeros((), dtype=torch.int64, device=bound.device))

    def forward(self, x: Tensor) -> Tensor:
        check_tensor(_NAME, "x", x)
        if x.dim() != 4 or x.shape[1] != self.conv.in_channels:
            raise QuantizationError(f"{_NAME}: x must be [N, {self.conv.in_channels}, H, W], not {list(x.shape)}")
        if not self.training:
            return convolve(self.conv, x, *self.folded())
        live = snapshot(self.step) < self.freeze_bn
        # Where the step can't be read, as under torch.compile, both convolutions run and tensors pick the result.
        if self.bn.training and x.shape[0] != 0 and (not has_readable_values(live) or live):
            y = self._with_batch_statistics(x, live)
        else:
            y = convolve(self.conv, x, *self._fold(training=True))
        self.step.add_(1)
        return y

    def folded(self) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias of the one convolution that eval mode runs."""
        return self._fold(training=False)

    def extra_repr(self) -> str:
        names = "num_bits", "per_channel", "symmetric", "narrow_range", "quant_delay", "freeze_bn", "enabled"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _batch_norm(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return gamma, beta, and the running mean and variance."""
        bn = self.bn
        mean, variance = bn.running_mean, bn.running_var
        assert mean is not None and variance is not None
        gamma = torch.ones_like(mean) if bn.weight is None else bn.weight
        return gamma, torch.zeros_like(mean) if bn.bias is None else bn.bias, mean, variance

    def _fold(self, *, training: bool) -> tuple[Tensor, Tensor]:
        gamma, beta, mean, variance = self._batch_norm()
        std = deviation(variance, self.bn.eps)
        centre = kernels.widen(mean).clone() if self.conv.bias is None else kernels.widen(mean) - self.conv.bias
        weight = self._weight(gamma, std, training=training)
        return weight, (beta - gamma * centre / std).to(weight.dtype)

    def _with_batch_statistics(self, x: Tensor, live: Tensor) -> Tensor:
        conv, bn = self.conv, self.bn
        gamma, beta, mean, variance = self._batch_norm()
        count = bn.num_batches_tracked
        assert count is not None
        # Without a momentum PyTorch weighs all batches alike.
        kept = count.to(kernels.widen(mean).dtype) / (count + 1) if bn.momentum is None else 1 - bn.momentum
        measured = convolve(conv, x, conv.weight, conv.bias)
        batch_mean, batch_std, old_mean, old_std = track_statistics(measured, mean, variance, live, kept, bn.eps)
        count.add_(live)
        bias = None if conv.bias is None else WeightCorrection.apply(conv.bias, gamma, old_std, (conv.out_channels,))
        y = convolve(conv, x, self._weight(gamma, old_std, training=True), bias)
        return OutputCorrection.apply(y, beta, gamma, live, batch_std, batch_mean, old_std, old_mean)

    def _weight(self, gamma: Tensor, std: Tensor, *, training: bool) -> Tensor:
        channels = (self.conv.out_channels, 1, 1, 1)
        weight = WeightCorrection.apply(self.conv.weight, gamma, std, channels)
        if not self.enabled:
            return weight
        groups = channels if self.per_channel else (1,)
        if training:
            low, high = updated_range(weight, groups, self.weight_min, self.weight_max, decay=0.0)
            self.weight_min.copy_(low)
            self.weight_max.copy_(high)
        rules = self.num_bits, self.narrow_range, self.symmetric
        quantized = kernels.fake_quantize(weight, range_grid(weight, groups, self.weight_min, self.weight_max, *rules))
        if training and self.quant_delay:
            return torch.where(snapshot(self.step) < self.quant_delay, weight, quantized)
        return quantized


def _check_pair(conv: Any, bn: Any) -> None:
    if not isinstance(conv, nn.Conv2d):
        raise QuantizationError(f"{_NAME}: conv must be a torch.nn.Conv2d, not {type(conv).__name__}")
    if not isinstance(bn, nn.BatchNorm2d):
        raise QuantizationError(f"{_NAME}: bn must be a torch.nn.BatchNorm2d, not {type(bn).__name__}")
    if nn.parameter.is_lazy(conv.weight):
        raise QuantizationError(f"{_NAME}: conv is lazy and has no weight yet; run it once first")
    if bn.num_features != conv.out_channels:
        raise QuantizationError(f"{_NAME}: bn has {bn.num_features} features, but conv has {conv.out_channels} outputs")
    if not bn.track_running_stats or bn.running_mean is None:
        raise QuantizationError(f"{_NAME}: bn has no running statistics to fold; give it track_running_stats=True")
