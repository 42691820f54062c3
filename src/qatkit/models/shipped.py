"""The scales of a checkpoint that ships in FP8 or MXFP4, by which its weights can keep their codes.

They are found by the values of a weight, and not by its name. transformers renames and stacks tensors as it loads them,
and a weight that has changed since, as by a merged adapter, has no codes to keep.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qatkit.formats.format import Format
from qatkit.formats.types import E2M1, exact_levels
from qatkit.kernels.cpu import memory
from qatkit.models.mapped import on_disk
from qatkit.models.reference import own_tensors
from qatkit.quantizers.block_quantizer import KeptQuantizer
from qatkit.run.engine import engine_of
from qatkit.snapshots import is_mapped

TILE, MX_BLOCK = 128, 32
_ATTRIBUTE = "_qatkit_shipped"


class KeptScales(NamedTuple):
    """The scales under which a weight's values are codes, as ``[outputs, blocks]``, for one expert after another.

    Attributes:
        block_height: how many rows of a matrix shipped with the same scales.
    """

    type: str
    scales: Tensor
    block_height: int = 1

    @property
    def format(self) -> Format:
        if self.type == "mxfp4":
            return Format(type=self.type)
        return Format(type=self.type, range="searched", block_size=TILE if self.block_height > 1 else None)


class _Matrix(NamedTuple):
    """One of the checkpoint's, with its scales as they are stored. Each row of those serves ``repeats`` of its rows."""

    stored: KeptScales
    rows: int
    repeats: int

    def per_row(self) -> KeptScales:
        return self.stored._replace(scales=self.stored.scales.float().repeat_interleave(self.repeats, 0)[: self.rows])


class Shipped:
    """What is known of a model's checkpoint. Copies of the model share it.

    Attributes:
        dtype: the type that the model would have, if it had not been widened to hold the values of its codes.
        types: those of its codes that some target can keep.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.types = dtype, set[str]()
        self._by_first_row = defaultdict[int, list[_Matrix]](list)

    def __deepcopy__(self, memo: Any) -> "Shipped":
        return self

    def attach(self, model: nn.Module) -> None:
        vars(model)[_ATTRIBUTE] = self

    def add(self, type: str, values: Tensor, scales: Tensor, block: Sequence[int], *, has_tiles: bool) -> None:
        """Note a matrix with a row for each output, unless its ``block`` is one that no target holds."""
        rows, columns = values.shape
        if type == "mxfp4":
            is_held = tuple(block) == (1, MX_BLOCK)
        else:
            is_held = tuple(block) == (TILE, TILE) and not columns % TILE if has_tiles else scales.shape[1] == 1
        if is_held:
            stored = KeptScales(type, scales, TILE if has_tiles and type != "mxfp4" else 1)
            self._by_first_row[_key(values[0])].append(_Matrix(stored, rows, block[0]))
            self.types.add(type)

    def parts_of(self, matrix: Tensor) -> list[KeptScales] | None:
        """Return the scales of the checkpoint's matrices that, one below another, make up this one."""
        parts = []
        while len(matrix):
            known = (each.per_row() for each in self._by_first_row.get(_key(matrix[0]), ()) if each.rows <= len(matrix))
            if (part := next((each for each in known if _levels(matrix, each) is not None), None)) is None:
                return None
            parts.append(part)
            matrix = matrix[len(part.scales) :]
        return parts


def shipped_of(model: nn.Module) -> Shipped | None:
    return next((vars(module)[_ATTRIBUTE] for module in model.modules() if _ATTRIBUTE in vars(module)), None)


def kept_scales(weight: Tensor, summed: int, shipped: Shipped | None) -> KeptScales | None:
    """Return the scales of a matrix or a stack whose values are all codes. ``summed`` is the axis of its inputs."""
    matrices, parts = weight.detach().movedim(summed, -1), list[KeptScales]()
    for matrix in matrices if matrices.dim() == 3 else [matrices]:
        if (found := (shipped and shipped.parts_of(matrix)) or _as_mxfp4(matrix, is_first=not parts)) is None:
            return None
        parts += found
    is_ragged = len(parts) > 1 and any(len(part.scales) % part.block_height for part in parts)
    if is_ragged or len({part.format for part in parts}) > 1:
        return None
    scales = torch.cat([part.scales.cpu() for part in parts])
    if is_mapped(weight):
        scales = on_disk(scales)
        memory.trim()
    return parts[0]._replace(scales=scales)


def _as_mxfp4(matrix: Tensor, *, is_first: bool) -> list[KeptScales] | None:
    """Tell MXFP4 without the checkpoint's scales, as after transformers has dequantized it."""
    if matrix.shape[1] % MX_BLOCK:
        return None
    found = _by_peaks(matrix[:1])  # One row rules out a float weight.
    if _levels(matrix, found) is None or (levels := _levels(matrix, found := _by_peaks(matrix))) is None:
        return None
    # A constant or ternary weight fits too, but never had such codes.
    return None if is_first and len(levels.float().abs().unique()) < len(E2M1) - 1 else [found]


def _by_peaks(rows: Tensor) -> KeptScales:
    """Give each block's peak the level 4 or 6, under which any values of MXFP4 are levels."""
    peaks = rows.unflatten(1, (-1, MX_BLOCK)).abs().amax(2).float()
    return KeptScales("mxfp4", torch.ones_like(peaks).ldexp(torch.frexp(peaks).exponent - 3))


def _levels(matrix: Tensor, part: KeptScales) -> Tensor | None:
    return exact_levels(matrix[: len(part.scales)], part.scales.to(matrix.device), part.type)


def _key(row: Tensor) -> int:
    # After ``numpy``, a tensor's memory can't be resized, which ``on_disk`` takes for the sign of a file.
    return hash(row.to("cpu", torch.float32, copy=True).numpy().tobytes())


@torch.no_grad()
def narrow(root: nn.Module) -> None:
    """Give a prepared model that was widened its checkpoint's float type again, once the exact values have served."""
    model: Any = next((module for module in root.modules() if _ATTRIBUTE in vars(module)), None)
    if model is None or (dtype := vars(model)[_ATTRIBUTE].dtype) == model.dtype:
        return
    engine = engine_of(root)
    for name, parameter in root.named_parameters():
        if isinstance(quantizer := engine.quantizers.get(name), KeptQuantizer):
            quantizer.pin(parameter)
    # These are the tensors that transformers leaves in float32 when it loads a model in 16 bits.
    lists = ["_keep_in_fp32_modules_strict"] + ["_keep_in_fp32_modules"] * (dtype == torch.float16)
    wide = [part for key in lists for part in getattr(model, key, None) or ()]
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.dtype == torch.float32 and not any(part in name for part in (*wide, engine.prefix)):
            tensor.data = _narrowed(tensor.data, dtype)
    tensors, floats = own_tensors(engine), engine.float_weights or {}
    for name in floats.keys() & tensors.keys():  # They are only ever read in the model's type.
        floats[name] = _narrowed(floats[name], tensors[name].dtype)
    engine.cache.clear()


def _narrowed(values: Tensor, dtype: torch.dtype) -> Tensor:
    return on_disk(values, dtype) if is_mapped(values) else values.to(dtype)
