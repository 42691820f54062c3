"""Quantizers and quantized layers to place by hand."""

from qatkit.compat.paddle.layers.conv import QuantizedConv2D, QuantizedConv2DTranspose
from qatkit.compat.paddle.layers.fake_quant import (
    FakeQuantAbsMax,
    FakeQuantChannelWiseAbsMax,
    FakeQuantMovingAverageAbsMax,
    MovingAverageAbsMaxScale,
    QuantStub,
)
from qatkit.compat.paddle.layers.folded import Conv2dBnFoldQuant
from qatkit.compat.paddle.layers.linear import QuantizedLinear, QuantizedMatmul
from qatkit.compat.paddle.layers.lsq import FakeQuantActLSQPlus, FakeQuantWeightLSQPlus
from qatkit.compat.paddle.layers.outputs import FakeQuantMAOutputScaleLayer, MAOutputScaleLayer
from qatkit.compat.paddle.layers.parallel import QuantizedColumnParallelLinear, QuantizedRowParallelLinear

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
