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
    codes, scale = weight.codes.cpu(), weight.scale.cpu().reshape(len(weight.codes), -1)
    if weight.type in _FP4:
        found = {"weight_packed": _packed(e2m1_codes(codes), 4)}
        if tensor_scale is None:
            return found | {"weight_scale": e8m0_codes(scale)}
        shared = tensor_scale.cpu().reshape(1).clone()
        return found | {"weight_scale": (scale * shared).to(torch.float8_e4m3fn), "weight_global_scale": shared}
    if weight.is_integer and input is None:
        packed = _packed(codes.view(torch.uint8) + 2 ** (weight.bits - 1), weight.bits).view(torch.int32)
        shape = torch.tensor(codes.shape, device="cpu")
        return {"weight_packed": packed, "weight_scale": scale.bfloat16(), "weight_shape": shape}
    static = {} if input is None or input.per_token else {"input_scale": input.grid.scale.cpu().reshape(1).clone()}
    return {"weight": codes, "weight_scale": scale[:: weight.block_height].clone()} | static


def _packed(codes: Tensor, bits: int) -> Tensor:
    return (codes[:, ::2] | codes[:, 1::2] << 4 if bits == 4 else codes).contiguous()
