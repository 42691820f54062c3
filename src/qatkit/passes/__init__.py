"""Passes over the graph that ``qatkit.capture`` returns. Each has ``apply(graph)``, which edits it and returns it."""

from qatkit.passes.fusion import FoldBatchNormPass, HoistQuantizersPass, QuantizeConvolutionOutputsPass
from qatkit.passes.paddle.inputs import AddQuantDequantForResidual, AddQuantDequantPass, AddQuantDequantPassV2
from qatkit.passes.paddle.linear import InsertQuantizeLinear
from qatkit.passes.paddle.outputs import (
    AddQuantDequantForInferencePass,
    OutScaleForInferencePass,
    OutScaleForTrainingPass,
)
from qatkit.passes.paddle.replacing import ReplaceFakeQuantDequantPass, TransformForMobilePass
from qatkit.passes.paddle.transform import QuantizationTransformPass, QuantizationTransformPassV2
from qatkit.passes.paddle.weights import ConvertToInt8Pass, QuantizationFreezePass, QuantWeightPass

__all__ = [
    "AddQuantDequantForInferencePass",
    "AddQuantDequantForResidual",
    "AddQuantDequantPass",
    "AddQuantDequantPassV2",
    "ConvertToInt8Pass",
    "FoldBatchNormPass",
    "HoistQuantizersPass",
    "InsertQuantizeLinear",
    "OutScaleForInferencePass",
    "OutScaleForTrainingPass",
    "QuantWeightPass",
    "QuantizationFreezePass",
    "QuantizationTransformPass",
    "QuantizationTransformPassV2",
    "QuantizeConvolutionOutputsPass",
    "ReplaceFakeQuantDequantPass",
    "TransformForMobilePass",
]
