"""Checkpoints that ship in FP8 or MXFP4, read as the float values that their codes stand for.

transformers can dequantize these too. But it takes a block's size from the number of scales, which is wrong where the
last block is cut short, as in DeepSeek's attention, and it rounds the values to 16 bits.
"""

import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit.formats.types import E2M1
from qatkit.jobs.loading.source import Source
from qatkit.models.mapped import INDEX, ONE_FILE, stored_tensors
from qatkit.models.shipped import MX_BLOCK, TILE, Shipped
from qatkit.support.errors import QuantizationError

_CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")  # The last is MLX's.
_FLOAT_FORMATS = ("float-quantized", "naive-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision")
# The endings of the names of a weight's scales, of its codes, and of the weight itself. The first that fits counts.
_ENDINGS = (
    ("weight_scale", "weight_packed", "weight"),
    ("_scale_inv", "", ""),
    ("_scale", "", ""),
    (".scale", ".weight", ".weight"),
    (".qscale_weight", ".weight", ".weight"),
    ("_scales", "_blocks", ""),
)
_NOT_A_WEIGHT = re.compile(r"[._](input_scale|activation_scale|zero_point|weight_shape)$")


def quantization_in(settings: dict[str, Any]) -> dict[str, Any]:
    """Return what a config says of how its weights are quantized, which is nothing for a float model."""
    found = (part.get(key) for part in (settings, settings.get("text_config") or {}) for key in _CONFIG_KEYS)
    return next((each for each in found if isinstance(each, dict) and each), {})


def forget_quantization(config: Any) -> None:
    for part in (config, getattr(config, "text_config", None) or config):
        for key in _CONFIG_KEYS:
            vars(part).pop(key, None)


def is_readable(quantization: dict[str, Any]) -> bool:
    """Whether all weights are in FP8, in MXFP4 or in float, and the model needs no ops beyond its own."""
    if (method := quantization.get("quant_method")) != "compressed-tensors":
        return method in ("fp8", "mxfp4")
    is_sparse = (quantization.get("sparsity_config") or {}).get("format", "dense") != "dense"
    if is_sparse or quantization.get("transform_config") or quantization.get("format") not in _FLOAT_FORMATS:
        return False
    return all(
        each.get("type") == "float"
        and each.get("symmetric", True)
        and each.get("actorder") not in (True, "group", "dynamic")
        and (each.get("num_bits") == 8 or each.get("group_size") == MX_BLOCK)
        for each in _weight_formats(quantization)
    )


def _weight_formats(quantization: dict[str, Any]) -> list[dict[str, Any]]:
    return [group["weights"] for group in (quantization.get("config_groups") or {}).values() if group.get("weights")]


class _Deferred(NamedTuple):
    """Is indexed like a tensor of a safetensors file, so that ``from_pretrained`` computes each only in its turn."""

    compute: Callable[[], Tensor]

    def __getitem__(self, index: Any) -> Any:
        return self.compute()[index]


def load(kind: Any, source: Source, quantization: dict[str, Any], dtype: torch.dtype, **options: Any) -> Any:
    """Return the model, which knows its checkpoint's scales, and the notes of ``from_pretrained``."""
    shipped = Shipped(dtype)
    tensors, dtype = _float_tensors(source, quantization, dtype, shipped)
    model, notes = kind.from_pretrained(None, state_dict=tensors, dtype=dtype, **options)
    shipped.attach(model)
    return model, notes


def require_no_codes(source: Source, unused: Iterable[str]) -> None:
    """Refuse codes that a config does not declare. transformers takes them for values, without their scales."""
    has_scales = any("scale" in name for name in unused) and source.fetch(INDEX, ONE_FILE)
    if has_scales and (found := _pairs(stored_tensors(source.fetch))):
        raise QuantizationError(
            f"{min(found)} is stored as codes with scales, and its config.json has no quantization_config; put that "
            "back, or give the float model"
        )


def _float_tensors(
    source: Source, quantization: dict[str, Any], dtype: torch.dtype, shipped: Shipped
) -> tuple[dict[str, Any], Any]:
    """Return a ``state_dict`` for ``from_pretrained``, and ``dtype`` or, if that would round the values, float32."""
    stored = stored_tensors(source.fetch)
    declared = [
        quantization.get("weight_block_size"),
        *(f.get("block_structure") for f in _weight_formats(quantization)),
    ]
    dequantized = functools.partial(_dequantized, [block for block in declared if block], shipped)
    tensors: dict[str, Any] = {name: tensor for name, tensor in stored.items() if not _NOT_A_WEIGHT.search(name)}
    for weight, (codes, scales) in _pairs(stored).items():
        if dtype != torch.float32 and not (dtype == torch.bfloat16 and _are_powers_of_two(stored[scales])):
            dtype = torch.float32
        del tensors[codes], tensors[scales]
        tensors[weight] = _Deferred(functools.partial(dequantized, codes, stored[codes], stored[scales]))
    if name := next((name for name in stored if tensors.get(name) is stored[name] and _is_fp8(stored[name])), None):
        raise QuantizationError(f"its checkpoint lacks the scale of {name}; download it again")
    return tensors, dtype


def _pairs(stored: dict[str, Tensor]) -> dict[str, tuple[str, str]]:
    """Return, by the name of each quantized weight, the names of its codes and of its scales."""
    pairs: dict[str, tuple[str, str]] = {}
    for name in stored:
        for scales, codes, weight in _ENDINGS:
            held = stored.get((stem := name.removesuffix(scales)) + codes) if name.endswith(scales) else None
            if held is not None and (_is_fp8(held) or held.dtype in (torch.uint8, torch.int8)):
                pairs.setdefault(stem + weight, (stem + codes, name))
    return pairs


def _is_fp8(stored: Tensor) -> bool:
    return stored.is_floating_point() and stored.itemsize == 1


def _values(scales: Tensor) -> Tensor:
    """Bytes are the exponents of E8M0."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def _are_powers_of_two(scales: Tensor) -> bool:
    return scales.dtype == torch.uint8 or bool((torch.frexp(scales.float()).mantissa == 0.5).all())


def _dequantized(blocks: list[list[int]], shipped: Shipped, name: str, codes: Tensor, stored_scales: Tensor) -> Tensor:
    scales = _values(stored_scales)
    if not scales.isfinite().all():
        raise QuantizationError(f"{name} has a scale that is infinite or NaN; download it again")
    is_gpt_oss = name.endswith("_blocks")  # Its codes have an axis for the groups, and its weights are transposed.
    codes = codes.flatten(-2) if is_gpt_oss else codes
    if codes.is_floating_point():
        values = codes.float()
    else:
        nibbles = torch.outer(torch.tensor([1.0, -1.0]), torch.tensor(E2M1)).flatten()  # The sign is the top bit.
        by_byte = torch.stack([nibbles.repeat(16), nibbles.repeat_interleave(16)], 1)  # The low half comes first.
        values = by_byte[codes.view(torch.uint8).int()].flatten(-2)
    scales = scales.reshape(scales.shape + (1,) * (values.dim() - scales.dim()))
    rows, columns = _block(name, values.shape[-2:], scales.shape[-2:], blocks or [[TILE, TILE]])
    per_row = scales.repeat_interleave(rows, -2)[..., : values.shape[-2], :]
    for index, part in enumerate(values.split(columns, -1)):
        part.mul_(per_row[..., index : index + 1])
    type = {torch.float8_e4m3fn: "e4m3", torch.uint8: "mxfp4", torch.int8: "mxfp4"}.get(codes.dtype)
    add = functools.partial(shipped.add, has_tiles=scales.shape[-1] > 1 or (bool(blocks) and rows == TILE))
    stack = values.reshape(-1, *values.shape[-2:])
    held = _as_held(stored_scales, type).reshape(-1, *scales.shape[-2:])
    for matrix, own in zip(stack, held.expand(len(stack), -1, -1), strict=True):
        if type is not None:
            add(type, matrix, own, (rows, columns))
        if type == "e4m3" and values.dim() == 3:  # Some checkpoints have their experts with a column for each output.
            add(type, matrix.T, own.T, (columns, rows))
    return values.mT.contiguous() if is_gpt_oss else values


def _as_held(scales: Tensor, type: str | None) -> Tensor:
    """Return scales for ``Shipped`` to hold. Those of a usual checkpoint stay in its file."""
    scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    return scales.to(torch.float8_e8m0fnu) if type == "mxfp4" else scales


def _block(name: str, shape: Sequence[int], counts: Sequence[int], declared: Sequence[Sequence[int]]) -> Sequence[int]:
    """Return how many rows and columns share a scale. Only the config's own blocks may be cut short at the edges."""
    for block in declared:
        if [math.ceil(size / side) for size, side in zip(shape, block, strict=True)] == list(counts):
            return block
    if any(size % count for size, count in zip(shape, counts, strict=True)):
        raise QuantizationError(f"{name} has the shape {list(shape)}, which {list(counts)} scales do not cover")
    return [size // count for size, count in zip(shape, counts, strict=True)]
