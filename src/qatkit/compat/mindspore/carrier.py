"""An operator that computes nothing and carries quantization parameters as attributes."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, Self

from torch import Tensor

from qatkit.compat.checks import check_tensor
from qatkit.support.checks import check_bool
from qatkit.support.errors import QuantizationError

_NAME = "FakeQuantParam"


class QuantDtype(IntEnum):
    """Signed and unsigned integer types of 1 to 16 bits, numbered as MindSpore numbers them."""

    INT1, INT2, INT3, INT4, INT5, INT6, INT7, INT8 = range(8)
    INT9, INT10, INT11, INT12, INT13, INT14, INT15, INT16 = range(8, 16)
    UINT1, UINT2, UINT3, UINT4, UINT5, UINT6, UINT7, UINT8 = range(100, 108)
    UINT9, UINT10, UINT11, UINT12, UINT13, UINT14, UINT15, UINT16 = range(108, 116)


def _listed(name: str, value: Any, kind: type) -> Sequence[Any]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, bool) or not isinstance(value, kind):
        raise QuantizationError(f"{_NAME}: {name} must be of type {kind.__name__}, list or tuple, not {value!r}")
    return [value]


class FakeQuantParam:
    """``(x) → x``. Every argument, extra keywords too, becomes an attribute; ``quant_dtype`` as a plain integer."""

    attr_value_linear_quant_algo_name = "linear_quant_algo"
    attr_key_linear_quant_scale = "linear_quant_scale"
    attr_key_linear_quant_zero_point = "linear_quant_zero_point"

    def __init__(self, quant_dtype: QuantDtype, quant_algo_name: str, is_per_channel: bool, **kwargs: Any) -> None:
        if not isinstance(quant_dtype, QuantDtype):
            raise QuantizationError(f"{_NAME}: quant_dtype must be a member of QuantDtype, not {quant_dtype!r}")
        if not isinstance(quant_algo_name, str):
            raise QuantizationError(f"{_NAME}: quant_algo_name must be a string, not {quant_algo_name!r}")
        check_bool(_NAME, "is_per_channel", is_per_channel)
        self.name = _NAME
        self.quant_dtype, self.quant_algo_name, self.is_per_channel = int(quant_dtype), quant_algo_name, is_per_channel
        vars(self).update(kwargs)

    @classmethod
    def linear_quant_param(
        cls,
        quant_dtype: QuantDtype,
        scale: float | Sequence[float],
        zp: int | Sequence[int],
        is_per_channel: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Return a carrier of scales and zero points. A single number is stored as a list of one."""
        kwargs[cls.attr_key_linear_quant_scale] = _listed("scale", scale, float)
        kwargs[cls.attr_key_linear_quant_zero_point] = _listed("zp", zp, int)
        return cls(quant_dtype, cls.attr_value_linear_quant_algo_name, is_per_channel, **kwargs)

    def __call__(self, x: Tensor) -> Tensor:
        check_tensor(_NAME, "x", x, dtypes=None)
        return x
