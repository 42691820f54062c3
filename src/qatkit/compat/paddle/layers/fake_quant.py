"""Paddle's abs-max quantizers and its observer, under their own names and arguments.

With ``reduce_type="max"``, the ranks of ``group`` (by default all) take the greatest of their batches' magnitudes.
"""

import torch
import torch.distributed as dist

from qatkit.compat.paddle.layers.absmax import AbsMaxQuantizer, InitialState
from qatkit.compat.paddle.ops.arguments import common_options
from qatkit.support.checks import check_bool, check_integer
from qatkit.support.errors import QuantizationError

_ZEROS = InitialState(0.0, 0.0, 0.0)


class FakeQuantAbsMax(AbsMaxQuantizer):
    """Quantizes each tensor up to its own greatest magnitude, which ``quant_on_weight`` records in ``scale``."""

    def __init__(
        self,
        name: str | None = None,
        quant_bits: int = 8,
        dtype: str | torch.dtype = "float32",
        quant_on_weight: bool = False,
        reduce_type: str | None = None,
        *,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        check_bool(type(self).__name__, "quant_on_weight", quant_on_weight)
        options = common_options(self, name, dtype, reduce_type, group)
        super().__init__("abs_max", bits=quant_bits, records=quant_on_weight, **options)


class FakeQuantMovingAverageAbsMax(AbsMaxQuantizer):
    """Quantizes up to ``scale = accum / state``, a moving average of the training batches' greatest magnitudes."""

    def __init__(
        self,
        name: str | None = None,
        moving_rate: float = 0.9,
        quant_bits: int = 8,
        dtype: str | torch.dtype = "float32",
        reduce_type: str | None = None,
        *,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        options = common_options(self, name, dtype, reduce_type, group)
        super().__init__("moving_average_abs_max", bits=quant_bits, rate=moving_rate, **options)


class FakeQuantChannelWiseAbsMax(AbsMaxQuantizer):
    """Quantizes each channel of a weight up to its own greatest magnitude, and records those in ``scale``."""

    def __init__(
        self,
        name: str | None = None,
        channel_num: int | None = None,
        quant_bits: int = 8,
        quant_axis: int = 0,
        dtype: str | torch.dtype = "float32",
        quant_on_weight: bool = False,
        reduce_type: str | None = None,
        *,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        owner = type(self).__name__
        if quant_on_weight is not True:
            raise QuantizationError(f"{owner}: only weights have a scale per channel; pass quant_on_weight=True")
        check_integer(owner, "quant_axis", quant_axis, 0)
        options = common_options(self, name, dtype, reduce_type, group)
        super().__init__(
            "channel_wise_abs_max", bits=quant_bits, axis=quant_axis, channels=channel_num, initial=_ZEROS, **options
        )


class MovingAverageAbsMaxScale(AbsMaxQuantizer):
    """Returns its input, and keeps in ``scale`` a moving average of the training batches' greatest magnitudes."""

    def __init__(
        self,
        name: str | None = None,
        moving_rate: float = 0.9,
        dtype: str | torch.dtype = "float32",
        reduce_type: str | None = None,
        *,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        options = common_options(self, name, dtype, reduce_type, group)
        super().__init__("moving_average_abs_max", rate=moving_rate, initial=_ZEROS, observe_only=True, **options)


QuantStub = MovingAverageAbsMaxScale
