"""One layer as compressed-tensors stores it: its tensors, and the scheme in the config that says how to read them."""

from typing import Any

import torch
from torch import Tensor

from qatkit.deploy.freeze.frozen import FrozenActivation
from qatkit.formats.tensor import QuantizedTensor
from qatkit.formats.types import e2m1_codes, e8m0_codes

_FLOAT = {"type": "float", "num_bits": 4}
_FP4 = {
    "mxfp4": _FLOAT | {"strategy": "group", "scale_dtype": "torch.uint8"},
    "nvfp4": _FLOAT | {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"},
}


def scheme(weight: QuantizedTensor, input: FrozenActivation | None) -> dict[str, Any]:
    common: dict[str, Any] = {
        "type": "int" if weight.is_integer else "float",
        "num_bits": weight.bits,
        "symmetric": True,
    }
    block = None if weight.type == "e4m3" else weight.groups.block  # An expert's channel is a block as long as a row.
    weights = common | {"strategy": "group" if block else "channel", "group_size": block, "dynamic": False}
    inputs = input and common | {"strategy": "token" if input.per_token else "tensor", "dynamic": input.per_token}
    if (side := weight.block_height) > 1:  # vLLM then gives each block of a token a scale of its own.
        weights |= {"strategy": "block", "block_structure": [side, weight.groups.block]}
        inputs = inputs and inputs | {"strategy": "group", "group_size": weight.groups.block}
    layout = (
        f"{weight.type}-pack" if weight.type in _FP4 else "pack" if weight.is_integer and not input else common["type"]
    )
    return {
        "weights": weights | _FP4.get(weight.type, {}),
        "input_activations": inputs,
        "format": f"{layout}-quantized",
    }


def tensors(weight: QuantizedTensor, input: FrozenActivation | None, tensor_scale: Tensor | None) -> dict[str, Tensor]:
    pieces = [_rows(piece, input, tensor_scale) for piece in weight.pieces()]
    found = {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
    if tensor_scale is not None:
        found["weight_global_scale"] = tensor_scale.cpu().reshape(1).clone()
    elif weight.is_integer and input is None:
        found["weight_shape"] = torch.tensor(weight.codes.shape, device="cpu")
    elif weight.type not in _FP4 and input is not None and not input.per_token:
        found["input_scale"] = input.grid.scale.cpu().reshape(1).clone()
    return found


def _rows(weight: QuantizedTensor, input: FrozenActivation | None, tensor_scale: Tensor | None) -> dict[str, Tensor]:
    codes, scale = weight.codes.cpu(), weight.scale.cpu().reshape(len(weight.codes), -1)
    if weight.type in _FP4:
        scale = e8m0_codes(scale) if tensor_scale is None else (scale * tensor_scale.cpu()).to(torch.float8_e4m3fn)
        return {"weight_packed": _packed(e2m1_codes(codes), 4), "weight_scale": scale}
    if weight.is_integer and input is None:
        packed = _packed(codes.view(torch.uint8) + 2 ** (weight.bits - 1), weight.bits).view(torch.int32)
        return {"weight_packed": packed, "weight_scale": scale.bfloat16()}
    return {"weight": codes, "weight_scale": scale[:: weight.block_height]}


def _packed(codes: Tensor, bits: int) -> Tensor:
    return (codes[:, ::2] | codes[:, 1::2] << 4 if bits == 4 else codes).contiguous()
