"""Each runtime's own quantizer, with a scale per channel and its usual calibration."""

from pathlib import Path

import torch
from onnxruntime import quantization
from torch import Tensor, nn

from qatkit.jobs.scoring.sessions import export_float


class Reader(quantization.CalibrationDataReader):
    def __init__(self, batches: list[Tensor]) -> None:
        self.feeds = ({"x": batch.numpy()} for batch in batches)

    def get_next(self) -> dict[str, object] | None:
        return next(self.feeds, None)


def _pt2e(model: nn.Module, samples: list[tuple[Tensor, ...]], quantizer: object, *, fold: bool) -> nn.Module:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    prepared = prepare_pt2e(torch.export.export(model, samples[0]).module(), quantizer)
    with torch.no_grad():
        for sample in samples:
            prepared(*sample)
    return convert_pt2e(prepared, fold_quantize=fold)


def _xnnpack(model: nn.Module, samples: list[tuple[Tensor, ...]], path: Path, *, is_dynamic: bool) -> None:
    from executorch import exir
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=is_dynamic)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    if is_dynamic:  # This step turns the numbers in sums into floats, those in BERT's indices too, which then fail.
        quantizer.transform_for_annotation = lambda module: module
    converted = _pt2e(model, samples, quantizer, fold=True)
    program = torch.export.export(converted, samples[0])
    path.write_bytes(
        exir.to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch().buffer
    )


def executorch(model: nn.Module, images: Tensor, path: Path) -> None:
    _xnnpack(model, [(image,) for image in images.split(1)], path, is_dynamic=False)


def executorch_dynamic(model: nn.Module, example: dict[str, Tensor], path: Path) -> None:
    """``XNNPACKQuantizer`` with a scale per token."""
    _xnnpack(model, [tuple(example.values())], path, is_dynamic=True)


def litert_dynamic(model: nn.Module, example: dict[str, Tensor], path: Path) -> None:
    """ai-edge-quantizer's recipe for int8 weights and a scale per token, which takes no data."""
    import litert_torch
    from ai_edge_quantizer import quantizer, recipe

    floats = litert_torch.convert(model, sample_kwargs=example, enable_x64=True).model_content()
    path.write_bytes(quantizer.Quantizer(bytearray(floats), recipe.dynamic_wi8_afp32()).quantize().quantized_model)


def litert(model: nn.Module, images: Tensor, path: Path) -> None:
    import litert_torch
    from litert_torch.quantize import pt2e_quantizer, quant_config

    config = pt2e_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = pt2e_quantizer.PT2EQuantizer().set_global(config)
    converted = _pt2e(model, [(image,) for image in images.split(1)], quantizer, fold=False)
    config = quant_config.QuantConfig(pt2e_quantizer=quantizer)
    litert_torch.convert(converted, sample_kwargs={"x": images[:1]}, quant_config=config).export(str(path))


def qnn(model: nn.Module, images: Tensor, path: Path) -> None:
    from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

    torch.onnx.export(model, (images[:1],), floats := path.with_name("float.onnx"), input_names=["x"], verbose=False)
    signed = quantization.QuantType.QInt8
    config = get_qnn_qdq_config(floats, Reader(list(images.split(1))), per_channel=True, weight_type=signed)
    quantization.quantize(floats, path, config)


def onnxruntime(model: nn.Module, images: Tensor, path: Path, *, signed: bool) -> None:
    """Signed weights are the faster ones with VNNI, and saturate without it."""
    export_float(model, {"x": images[:2]}, floats := path.with_name("float.onnx"))
    types = quantization.QuantType
    kinds = {"activation_type": types.QUInt8, "weight_type": types.QInt8 if signed else types.QUInt8}
    quantization.quantize_static(floats, path, Reader(list(images.split(8))), per_channel=True, **kinds)
