"""What the operators share: validated attributes, the channel axis and the count of calls for ``quant_delay``."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from qatkit.compat.checks import check_float, check_positive, check_tensor
from qatkit.compat.mindspore.arithmetic import along
from qatkit.support.checks import check_bool, check_integer
from qatkit.support.errors import QuantizationError


def _check_freeze_bn(owner: str, name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise QuantizationError(f"{owner}: {name} must be an integer, the step at which to freeze, not {value!r}")


def _check_search_range(owner: str, name: str, value: Any) -> None:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise QuantizationError(f"{owner}: {name} must be a pair of floats, not {value!r}")
    for index, end in enumerate(value):
        check_positive(owner, f"{name}[{index}]", end)
    if value[0] > value[1]:
        raise QuantizationError(f"{owner}: {name} must give the smaller factor first, not {value!r}")


Check = Callable[[str, str, Any], None]
_FLAGS = "ema fixed_min is_training narrow_range neg_trunc offset_flag reduce symmetric training with_offset"
_CHECKS: dict[str, Check] = {
    **dict.fromkeys(_FLAGS.split(), check_bool),
    **dict.fromkeys(("channel_axis", "quant_delay"), partial(check_integer, low=0)),
    **dict.fromkeys(("ema_decay", "momentum", "min_percentile", "max_percentile"), partial(check_float, low=0, high=1)),
    **dict.fromkeys(("epsilon", "search_step"), check_positive),
    "freeze_bn": _check_freeze_bn,
    "search_range": _check_search_range,
}


def bits_among(*choices: int) -> dict[str, Check]:
    """Return the ``_checks`` of an operator that takes only these widths."""

    def check(owner: str, name: str, value: Any) -> None:
        if not isinstance(value, int) or value not in choices:
            raise QuantizationError(f"{owner}: {name} must be {' or '.join(map(str, choices))}, not {value!r}")

    return {"num_bits": check}


@dataclasses.dataclass(eq=False)
class Operator:
    """An operator's attributes are its dataclass fields, each checked by the rule for its name.

    A per-channel operator subclasses its per-layer form with one more field, ``channel_axis``.
    """

    _checks: ClassVar[dict[str, Check]] = {}

    def __post_init__(self) -> None:
        self.name = type(self).__name__
        self._calls = 0
        for field in dataclasses.fields(self):
            check = self._checks.get(field.name) or _CHECKS[field.name]
            check(self.name, field.name, getattr(self, field.name))
        if getattr(self, "ema", False) and getattr(self, "ema_decay", None) == 0:
            raise QuantizationError(f"{self.name}: ema=True needs an ema_decay above 0")

    def _groups(self, x: Tensor, name: str = "x", /, **vectors: Tensor) -> tuple[int, ...]:
        """Check the main input and vectors with a value per group. Return the shape in which those broadcast to it."""
        check_tensor(self.name, name, x, min_rank=1)
        axis = getattr(self, "channel_axis", None)
        if axis is not None and x.dim() == 1:
            axis = 0
        if axis is not None and axis >= x.dim():
            raise QuantizationError(f"{self.name}: channel_axis={axis} is no axis of {name}, of shape {list(x.shape)}")
        groups = (1,) if axis is None else along(x, axis)
        self._expect(x, groups[:1], **vectors)
        return groups

    def _expect(self, x: Tensor, shape: Sequence[int], **tensors: Tensor) -> None:
        """Check float inputs that must have ``shape`` and the device of ``x``."""
        for name, tensor in tensors.items():
            check_tensor(self.name, name, tensor, shape=shape, device=x.device)

    def _waits(self, quant_delay: int) -> bool:
        """Count a call, and tell whether it falls within the delay."""
        # The count stops at the delay, since torch.compile guards on its value.
        if self._calls >= quant_delay:
            return False
        self._calls += 1
        return True
