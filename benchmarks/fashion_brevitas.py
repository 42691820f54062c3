"""The same network and widths in Brevitas, with learned scales that start from the least squared error."""

import copy

import torch
from torch import Tensor, nn


def quantized(model: nn.Sequential, weight_bits: int, calibration: list[Tensor]) -> nn.Module:
    """Return a copy with 4-bit activations. The first and the last layer have 8 bits for weights and inputs."""
    import brevitas.nn as qnn
    from brevitas.graph.calibrate import calibration_mode
    from brevitas.inject.enum import ScalingImplType
    from brevitas.quant import Int8WeightPerChannelFloatMSE, Uint8ActPerTensorFloat

    learned = Int8WeightPerChannelFloatMSE.let(
        scaling_impl_type=ScalingImplType.PARAMETER_FROM_STATS, narrow_range=False
    )
    last_relu = [module for module in model if isinstance(module, nn.ReLU)][-1]
    layers: list[nn.Module] = [qnn.QuantIdentity(Uint8ActPerTensorFloat)]
    for module in model:
        if isinstance(module, nn.ReLU):
            layers.append(qnn.QuantReLU(bit_width=8 if module is last_relu else 4))
            continue
        if isinstance(module, nn.Conv2d):
            shape = module.in_channels, module.out_channels, module.kernel_size, module.stride, module.padding
            bits = 8 if module is model[0] else weight_bits
            layer = qnn.QuantConv2d(
                *shape, groups=module.groups, bias=False, weight_quant=learned, weight_bit_width=bits
            )
        elif isinstance(module, nn.Linear):
            layer = qnn.QuantLinear(module.in_features, module.out_features, bias=True, weight_quant=learned)
        else:
            layers.append(copy.deepcopy(module))
            continue
        for name, parameter in module.named_parameters():
            getattr(layer, name).data.copy_(parameter)
        layers.append(layer)
    result = nn.Sequential(*layers).to(memory_format=torch.channels_last).eval()
    with torch.no_grad(), calibration_mode(result):
        for batch in calibration:
            result(batch)
    return result
