"""The one module behind every quantizer and observer whose threshold comes from greatest magnitudes."""

from typing import NamedTuple

import torch
from torch import Tensor

from qatkit.compat.checks import check_tensor
from qatkit.compat.paddle.ops import thresholds
from qatkit.compat.paddle.ops.arguments import check_bits, check_channels, check_device, check_rate
from qatkit.compat.paddle.ops.arithmetic import broadcast_threshold, quantize_by_threshold, threshold_grid, top_code
from qatkit.kernels import Grid
from qatkit.quantizers.quantizer import HandPlacedQuantizer
from qatkit.support.checks import check_choice, check_integer
from qatkit.support.collectives import Ranks

DYNAMIC_RULES = ("abs_max", "channel_wise_abs_max")
RULES = (*DYNAMIC_RULES, "moving_average_abs_max", "range_abs_max")


class InitialState(NamedTuple):
    """Where the threshold starts, and the two sums of the moving average."""

    scale: float = thresholds.INITIAL_SCALE
    state: float = 1.0
    accum: float = 1.0


class AbsMaxQuantizer(HandPlacedQuantizer):
    """Fake quantization with Paddle's arithmetic and an unclipped straight-through gradient.

    The dynamic rules take the threshold from each tensor, in eval too. The other two update their state in training,
    before they quantize, and use the stored threshold in eval.

    Args:
        rule: one of ``RULES``.
        round_type: 1 for ties away from zero and symmetric codes; 0 for ties to even and one more negative code.
        axis: the channel axis of ``channel_wise_abs_max``. A negative one counts from the end.
        channels: the length of that axis, which is needed only to record the thresholds.
        rate: the weight of the past in ``moving_average_abs_max``.
        window: the number of batches that ``range_abs_max`` remembers.
        records: whether a dynamic rule keeps its latest threshold in ``scale``. Results never depend on it.
        observe_only: track the threshold, and return the tensor as it is.
        ranks: the ranks that each hold a part of the tensor, and agree on the threshold of the whole.
    """

    axis: int | None
    channels: int | None
    scale: Tensor
    state: Tensor
    accum: Tensor
    ring: Tensor
    counter: Tensor

    def __init__(
        self,
        rule: str,
        *,
        bits: int = 8,
        round_type: int = 1,
        axis: int = 0,
        channels: int | None = None,
        rate: float = 0.9,
        window: int = 10000,
        initial: InitialState | None = None,
        records: bool = True,
        observe_only: bool = False,
        ranks: Ranks | None = None,
        dtype: torch.dtype = torch.float32,
        name: str | None = None,
    ) -> None:
        super().__init__()
        owner = type(self).__name__
        check_choice(owner, "rule", rule, RULES)
        check_bits(owner, "quant_bits", bits)
        check_integer(owner, "round_type", round_type, 0, 1)
        check_rate(owner, rate)
        check_integer(owner, "window_size", window, 1)
        self.name, self.rule, self.bits, self.round_type = name, rule, bits, round_type
        self.rate, self.observe_only, self.ranks = rate, observe_only, ranks
        self.dynamic = rule in DYNAMIC_RULES
        self.records = records or not self.dynamic
        self.axis, self.channels = (axis, channels) if rule == "channel_wise_abs_max" else (None, None)
        if self.axis is not None and self.records:
            check_integer(owner, "channel_num", channels, 1)
        initial = initial or InitialState()
        if self.records:
            self.register_buffer("scale", torch.full((self.channels or 1,), initial.scale, dtype=dtype))
        if rule == "moving_average_abs_max":
            self.register_buffer("state", torch.full((1,), initial.state, dtype=dtype))
            self.register_buffer("accum", torch.full((1,), initial.accum, dtype=dtype))
        elif rule == "range_abs_max":
            self.register_buffer("ring", torch.zeros(window, dtype=dtype))
            self.register_buffer("counter", torch.zeros(1, dtype=torch.int64))

    def threshold(self, x: Tensor) -> Tensor:
        """Return the vector of thresholds that eval would use for ``x``. It changes no state."""
        return thresholds.abs_max(self._peak(x)) if self.dynamic else self.scale.clone()

    def grid(self, x: Tensor, *, codes: bool = False) -> Grid:
        """Return the grid that eval would use, shaped to broadcast to ``x``; with ``codes``, one that yields codes."""
        threshold = broadcast_threshold(self.threshold(x), x, self.axis)
        return threshold_grid(threshold, top_code(self.bits), self.round_type, codes=codes)

    def update(self, x: Tensor) -> Tensor:
        """Do to the state what a forward pass does, and return the thresholds for ``x``."""
        owner = type(self).__name__
        check_tensor(owner, "x", x)
        if self.axis is not None:
            check_channels(owner, x, self.axis, self.channels)
        if self.records:
            check_device(owner, x, self.scale)
        if self.dynamic:
            threshold = self.threshold(x)
            if self.records and thresholds.may_write(x):
                self.scale.copy_(threshold)
            return threshold
        if self.training and thresholds.may_write(x):
            if self.rule == "range_abs_max":
                thresholds.update_window(self._peak(x), self.scale, self.ring, self.counter)
            else:
                thresholds.update_moving_average(self._peak(x), self.scale, self.state, self.accum, self.rate)
        return self.threshold(x)

    def forward(self, x: Tensor) -> Tensor:
        threshold, top = self.update(x), top_code(self.bits)
        return x if self.observe_only else quantize_by_threshold(x, threshold, top, self.round_type, self.axis)

    def extra_repr(self) -> str:
        label = f"{self.name}: " if self.name else ""
        return f"{label}{self.rule}, {'observing' if self.observe_only else f'{self.bits} bits'}"

    def _peak(self, x: Tensor) -> Tensor:
        peaks = thresholds.peak(x, self.axis)
        return peaks if self.ranks is None or x.is_meta else self.ranks.max(peaks)
