"""Each library's int8 quantization-aware training, with per-channel weights and per-tensor activations.

A set-up may change the workload's model, and returns the module to train. Peers are imported only when asked for.
"""

import contextlib
import logging
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

import qatkit
from benchmarks.workloads import TextClassifier, Workload
from qatkit import Format, Recipe
from qatkit.deploy.runtimes import openvino


def _float(workload: Workload) -> nn.Module:
    return workload.model


def _qatkit(workload: Workload, recipe: str | Recipe = "int8") -> nn.Module:
    model = qatkit.prepare(workload.model, workload.sample, recipe)
    qatkit.calibrate(model, [workload.sample])
    return model


def _qatkit_learned(workload: Workload) -> nn.Module:
    return _qatkit(workload, Recipe(weight=Format(range="learned"), activation=Format(range="learned")))


def _torchao(workload: Workload) -> nn.Module:
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config(is_qat=True))
    # After a non-strict export the quantizer fails to match ResNet's residual blocks.
    strict = not isinstance(workload.model, TextClassifier)
    exported = torch.export.export(workload.model, (workload.inputs,), strict=strict).module()
    return prepare_qat_pt2e(exported, quantizer).to(workload.inputs.device)


def _fx(workload: Workload) -> nn.Module:
    from torch.ao.quantization import get_default_qat_qconfig_mapping
    from torch.ao.quantization.quantize_fx import prepare_qat_fx

    model = prepare_qat_fx(workload.model, get_default_qat_qconfig_mapping("x86"), (workload.sample,))
    return model.to(workload.inputs.device)


def _turn_telemetry_off() -> None:
    """NNCF and OpenVINO's converter report usage over the network, starting when they are imported."""
    os.environ["NNCF_CI"] = "1"
    # NNCF_CI alone stops the events, but NNCF still starts the client if it can import it.
    sys.modules.setdefault("openvino_telemetry", None)
    with contextlib.suppress(qatkit.QuantizationError):  # NNCF trains without OpenVINO too.
        openvino.library()


def _nncf(workload: Workload) -> nn.Module:
    _turn_telemetry_off()
    # NNCF builds its C++ kernels on first use, which can outlast its default limit of a minute.
    os.environ.setdefault("NNCF_EXTENSION_LOAD_TIMEOUT", "600")
    import nncf

    nncf.set_log_level(logging.WARNING)
    model = nncf.quantize(
        workload.model.eval(),
        nncf.Dataset([workload.sample]),
        subset_size=1,
        model_type=nncf.ModelType.TRANSFORMER if isinstance(workload.model, TextClassifier) else None,
        # These two only correct the weights before training, which has no bearing on the cost of a step.
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            disable_bias_correction=True, smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=-1)
        ),
    )
    return model.train()


def _brevitas(workload: Workload) -> nn.Module:
    from brevitas.graph.quantize import LAYERWISE_COMPUTE_LAYER_MAP, layerwise_quantize
    from brevitas.quant import Int8ActPerTensorFloat, Int8WeightPerChannelFloat

    # By default the first 300 steps gather percentiles and cost more than the rest, which are the ones to time.
    quantizers = {
        "weight_quant": Int8WeightPerChannelFloat,
        "input_quant": Int8ActPerTensorFloat.let(collect_stats_steps=1),
    }
    layers = {}
    for kind in (nn.Conv2d, nn.Linear):
        layer, defaults = LAYERWISE_COMPUTE_LAYER_MAP[kind]
        layers[kind] = (layer, defaults | quantizers)
    model = layerwise_quantize(workload.model, compute_layer_map=layers).to(workload.inputs.device)
    with torch.no_grad():
        model(workload.sample)
    return model


class Rival(NamedTuple):
    title: str
    package: str
    prepare: Callable[[Workload], nn.Module]


RIVALS = {
    "float": Rival("float", "torch", _float),
    "qatkit": Rival("qatkit", "qatkit", _qatkit),
    "qatkit-learned": Rival("qatkit, learned steps", "qatkit", _qatkit_learned),
    "torchao": Rival("torchao PT2E", "torchao", _torchao),
    "fx": Rival("torch.ao FX", "torch", _fx),
    "nncf": Rival("NNCF", "nncf", _nncf),
    "brevitas": Rival("Brevitas, layerwise", "brevitas", _brevitas),
}
