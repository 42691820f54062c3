"""Passes over the graph that ``qatkit.capture`` returns. Each has ``apply(graph)``, which edits it and returns it."""

from qatkit.compat.paddle.passes.inputs import AddQuantDequantForResidual, AddQuantDequantPass, AddQuantDequantPassV2
from qatkit.compat.paddle.passes.linear import InsertQuantizeLinear
from qatkit.compat.paddle.passes.outputs import (
    AddQuantDequantForInferencePass,
    OutScaleForInferencePass,
    OutScaleForTrainingPass,
)
from qatkit.compat.paddle.passes.replacing import ReplaceFakeQuantDequantPass, TransformForMobilePass
from qatkit.compat.paddle.passes.transform import QuantizationTransformPass, QuantizationTransformPassV2
from qatkit.compat.paddle.passes.weights import ConvertToInt8Pass, QuantizationFreezePass, QuantWeightPass
from qatkit.passes.fusion import FoldBatchNormPass, HoistQuantizersPass, QuantizeConvolutionOutputsPass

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
