"""Passes over the graph that ``qatkit.capture`` returns. Each has ``apply(graph)``, which edits it and returns it."""

from qatkit.passes.formats import ReplaceFakeQuantDequantPass, TransformForMobilePass
from qatkit.passes.fusion import FoldBatchNormPass, HoistQuantizersPass, QuantizeConvolutionOutputsPass
from qatkit.passes.inputs import AddQuantDequantForResidual, AddQuantDequantPass, AddQuantDequantPassV2
from qatkit.passes.linear import InsertQuantizeLinear
from qatkit.passes.outputs import AddQuantDequantForInferencePass, OutScaleForInferencePass, OutScaleForTrainingPass
from qatkit.passes.transform import QuantizationTransformPass, QuantizationTransformPassV2
from qatkit.passes.weights import ConvertToInt8Pass, QuantizationFreezePass, QuantWeightPass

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
