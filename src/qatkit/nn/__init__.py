"""Quantizers and quantized layers to place by hand."""

from qatkit.nn.conv import QuantizedConv2D, QuantizedConv2DTranspose
from qatkit.nn.fake_quant import (
    FakeQuantAbsMax,
    FakeQuantChannelWiseAbsMax,
    FakeQuantMovingAverageAbsMax,
    MovingAverageAbsMaxScale,
    QuantStub,
)
from qatkit.nn.folded import Conv2dBnFoldQuant
from qatkit.nn.linear import QuantizedLinear, QuantizedMatmul
from qatkit.nn.lsq import FakeQuantActLSQPlus, FakeQuantWeightLSQPlus
from qatkit.nn.outputs import FakeQuantMAOutputScaleLayer, MAOutputScaleLayer
from qatkit.nn.parallel import QuantizedColumnParallelLinear, QuantizedRowParallelLinear

__all__ = [
    "Conv2dBnFoldQuant",
    "FakeQuantAbsMax",
    "FakeQuantActLSQPlus",
    "FakeQuantChannelWiseAbsMax",
    "FakeQuantMAOutputScaleLayer",
    "FakeQuantMovingAverageAbsMax",
    "FakeQuantWeightLSQPlus",
    "MAOutputScaleLayer",
    "MovingAverageAbsMaxScale",
    "QuantStub",
    "QuantizedColumnParallelLinear",
    "QuantizedConv2D",
    "QuantizedConv2DTranspose",
    "QuantizedLinear",
    "QuantizedMatmul",
    "QuantizedRowParallelLinear",
]
