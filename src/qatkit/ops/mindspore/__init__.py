"""MindSpore's quantization operators, called as ``Name(**attributes)(*inputs)``."""

from qatkit.compat.mindspore.arq import WtsARQ
from qatkit.compat.mindspore.carrier import FakeQuantParam, QuantDtype
from qatkit.compat.mindspore.fold_outputs import (
    BatchNormFold2,
    BatchNormFold2D,
    BatchNormFold2Grad,
    BatchNormFold2GradD,
    BatchNormFold2GradReduce,
)
from qatkit.compat.mindspore.fold_statistics import BatchNormFold, BatchNormFoldD, BatchNormFoldGrad, BatchNormFoldGradD
from qatkit.compat.mindspore.fold_weights import CorrectionMul, CorrectionMulGrad, CorrectionMulGradReduce
from qatkit.compat.mindspore.ifmr import IFMR
from qatkit.compat.mindspore.learned import (
    FakeLearnedScaleQuantPerChannel,
    FakeLearnedScaleQuantPerChannelGrad,
    FakeLearnedScaleQuantPerChannelGradD,
    FakeLearnedScaleQuantPerChannelGradDReduce,
    FakeLearnedScaleQuantPerLayer,
    FakeLearnedScaleQuantPerLayerGrad,
    FakeLearnedScaleQuantPerLayerGradD,
    FakeLearnedScaleQuantPerLayerGradDReduce,
)
from qatkit.compat.mindspore.minmax import (
    FakeQuantPerChannel,
    FakeQuantPerChannelGrad,
    FakeQuantPerLayer,
    FakeQuantPerLayerGrad,
)
from qatkit.compat.mindspore.minmax_vars import (
    FakeQuantWithMinMaxVars,
    FakeQuantWithMinMaxVarsGradient,
    FakeQuantWithMinMaxVarsPerChannel,
    FakeQuantWithMinMaxVarsPerChannelGradient,
)
from qatkit.compat.mindspore.ranges import MinMaxUpdatePerChannel, MinMaxUpdatePerLayer
from qatkit.compat.mindspore.ulq import ActsULQ, ActsULQInputGrad, ActULQClampMaxGrad, ActULQClampMinGrad

__all__ = [
    "IFMR",
    "ActULQClampMaxGrad",
    "ActULQClampMinGrad",
    "ActsULQ",
    "ActsULQInputGrad",
    "BatchNormFold",
    "BatchNormFold2",
    "BatchNormFold2D",
    "BatchNormFold2Grad",
    "BatchNormFold2GradD",
    "BatchNormFold2GradReduce",
    "BatchNormFoldD",
    "BatchNormFoldGrad",
    "BatchNormFoldGradD",
    "CorrectionMul",
    "CorrectionMulGrad",
    "CorrectionMulGradReduce",
    "FakeLearnedScaleQuantPerChannel",
    "FakeLearnedScaleQuantPerChannelGrad",
    "FakeLearnedScaleQuantPerChannelGradD",
    "FakeLearnedScaleQuantPerChannelGradDReduce",
    "FakeLearnedScaleQuantPerLayer",
    "FakeLearnedScaleQuantPerLayerGrad",
    "FakeLearnedScaleQuantPerLayerGradD",
    "FakeLearnedScaleQuantPerLayerGradDReduce",
    "FakeQuantParam",
    "FakeQuantPerChannel",
    "FakeQuantPerChannelGrad",
    "FakeQuantPerLayer",
    "FakeQuantPerLayerGrad",
    "FakeQuantWithMinMaxVars",
    "FakeQuantWithMinMaxVarsGradient",
    "FakeQuantWithMinMaxVarsPerChannel",
    "FakeQuantWithMinMaxVarsPerChannelGradient",
    "MinMaxUpdatePerChannel",
    "MinMaxUpdatePerLayer",
    "QuantDtype",
    "WtsARQ",
]
