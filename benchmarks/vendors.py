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


def _pt2e(model: nn.Module, images: Tensor, quantizer: object, *, fold: bool) -> nn.Module:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    prepared = prepare_pt2e(torch.export.export(model, (images[:1],)).module(), quantizer)
    with torch.no_grad():
        for image in images.split(1):
            prepared(image)
    return convert_pt2e(prepared, fold_quantize=fold)


def executorch(model: nn.Module, images: Tensor, path: Path) -> None:
    from executorch import exir
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config(is_per_channel=True))
    program = torch.export.export(_pt2e(model, images, quantizer, fold=True), (images[:1],))
    path.write_bytes(
        exir.to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch().buffer
    )


def litert(model: nn.Module, images: Tensor, path: Path) -> None:
    import litert_torch
    from litert_torch.quantize import pt2e_quantizer, quant_config

    config = pt2e_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = pt2e_quantizer.PT2EQuantizer().set_global(config)
    converted, config = _pt2e(model, images, quantizer, fold=False), quant_config.QuantConfig(pt2e_quantizer=quantizer)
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
