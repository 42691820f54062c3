"""ARQ: signed 8-bit weights on a given range."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qatkit import kernels
from qatkit.compat.checks import check_ordered, check_tensor
from qatkit.compat.mindspore.arithmetic import EPSILON, shaped, with_zero_gradients
from qatkit.compat.mindspore.operator import Operator, bits_among
from qatkit.kernels import Grid, divide
from qatkit.support.errors import QuantizationError


def signed_offset(low: Tensor, scale: Tensor) -> Tensor:
    """Return the zero point that gives ``low`` the code −128."""
    return -kernels.round_by(low / scale, "even") - 128


def signed_grid(scale: Tensor, offset: Tensor | None) -> Grid:
    return Grid(scale, offset, -128, 127, inside="all")


@dataclass(eq=False)
class WtsARQ(Operator):
    """``(w, w_min, w_max) → y``, with a zero point if ``offset_flag``. Clipped weights pass their gradient too."""

    _checks = bits_among(8)
    num_bits: int
    offset_flag: bool

    def __call__(self, w: Tensor, w_min: Tensor, w_max: Tensor) -> Tensor:
        check_tensor(self.name, "w", w)
        check_tensor(self.name, "w_min", w_min, device=w.device)
        if w_min.dim() != w.dim() or any(size not in (1, n) for size, n in zip(w_min.shape, w.shape, strict=True)):
            raise QuantizationError(
                f"{self.name}: w_min must have the shape of w, {list(w.shape)}, with 1 on the axes that share a range, "
                f"not {list(w_min.shape)}"
            )
        self._expect(w, w_min.shape, w_max=w_max)
        check_ordered(self.name, "w_min", w_min, "w_max", w_max)
        low, high = shaped(w, w_min.shape, w_min.detach().clamp_max(0), w_max.detach().clamp_min(0))
        if self.offset_flag:
            scale = high * (1 / 255) - low * (1 / 255)
        else:
            scale = torch.maximum(low.abs() / 128, divide(high, 127))
        scale = scale.masked_fill(scale < EPSILON, 1)
        grid = signed_grid(scale, signed_offset(low, scale) if self.offset_flag else None)
        return with_zero_gradients(kernels.fake_quantize(w, grid), w_min, w_max)
