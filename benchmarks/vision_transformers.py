"""DINOv2 and DETR with the default recipe in ONNX Runtime, beside its own dynamic quantizer and the float model."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from onnxruntime import quantization
from PIL import Image
from torch import Tensor, nn
from torchvision.ops import box_convert, box_iou

import qatkit
from benchmarks import report
from benchmarks.running import latencies
from qatkit.jobs.scoring.sessions import open_session
from qatkit.tuning.distillation import partners

BARS = ((0.7, 0.5), (0.7, 0.7), (0.9, 0.9))  # The score of a float box that counts, and of the box that keeps it.


def cosine(ours: list[Tensor], floats: list[Tensor]) -> str:
    return f"cosine {F.cosine_similarity(ours[0], floats[0]).mean():.4f}"


def boxes_above(score: float, logits: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    scores, labels = logits.softmax(-1)[:, :-1].max(-1)
    return box_convert(boxes[scores > score], "cxcywh", "xyxy"), labels[scores > score]


def kept_boxes(ours: list[Tensor], floats: list[Tensor]) -> str:
    """A box is kept by one of its class that overlaps it by half, and that keeps no other."""
    counts = []
    for confident, reported in BARS:
        kept = []
        for image in range(len(floats[0])):
            wanted, labels = boxes_above(confident, *(y[image] for y in floats))
            found, our_labels = boxes_above(reported, *(y[image] for y in ours))
            overlap = box_iou(wanted, found) * (labels[:, None] == our_labels)
            kept += (partners(torch.where(overlap >= 0.5, -overlap, torch.inf)) >= 0).tolist()
        counts.append(f"{sum(kept)} of {len(kept)} above {confident} stay above {reported}")
    return ", ".join(counts)


class Case(NamedTuple):
    name: str
    auto: Any
    outputs: tuple[str, ...]
    score: Callable[[list[Tensor], list[Tensor]], str]
    processing: dict[str, Any]


CASES = {
    "dinov2": Case("facebook/dinov2-small", transformers.AutoModel, ("pooler_output",), cosine, {}),
    "detr": Case(
        "facebook/detr-resnet-50",
        transformers.AutoModelForObjectDetection,
        ("logits", "pred_boxes"),
        kept_boxes,
        {"size": {"height": 320, "width": 384}},
    ),
}


class Network(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.model, self.outputs = case.auto.from_pretrained(case.name), case.outputs

    def forward(self, x: Tensor) -> list[Tensor]:
        result = self.model(x)
        return [result[name] for name in self.outputs]


def measure(case: Case, paths: list[Path], args: argparse.Namespace, folder: Path) -> None:
    """Photos of even classes tune, and those of odd ones are scored."""
    processor, model = (
        transformers.AutoImageProcessor.from_pretrained(case.name, **case.processing),
        Network(case).eval(),
    )

    def spread(some: list[Path], count: int) -> Tensor:
        photos = [Image.open(path).convert("RGB") for path in some[:: len(some) // count][:count]]
        return processor(photos, return_tensors="pt").pixel_values

    tuning, scored = spread(paths[::2], args.tuned), spread(paths[1::2], args.scored)
    files = {name: folder / f"{name}.onnx" for name in ("float", "quantize_dynamic", "qatkit")}
    torch.onnx.export(model, (scored[:1],), files["float"], external_data=False, verbose=False)
    quantization.quantize_dynamic(
        files["float"], files["quantize_dynamic"], ["MatMul", "Gemm"], per_channel=True, reduce_range=True
    )
    qatkit.refine(qatkit.prepare(model, tuning[:1]), tuning.split(2))
    qatkit.export(model, tuning[:1], files["qatkit"], dynamic_shapes=({},))

    def outputs(path: Path) -> list[Tensor]:
        session = open_session(path)
        return [torch.cat(parts) for parts in zip(*(session({"x": x}).values() for x in scored.split(1)), strict=True)]

    floats, seconds = outputs(files["float"]), latencies(files, {"x": scored[:1]}, rounds=5)
    for name in ("quantize_dynamic", "qatkit"):
        size = files[name].stat().st_size / files["float"].stat().st_size
        costs = f"{size:.3f} of float's size, {seconds['float'] / seconds[name]:.2f} of its speed"
        report.show(f"{Path(case.name).name}, {name}", f"{case.score(outputs(files[name]), floats)}; {costs}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of photos named <class index>_*.jpg")
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tuned", type=int, default=16, help="how many photos refine gets")
    parser.add_argument("--scored", type=int, default=50)
    args = parser.parse_args()
    report.show_setup("onnxruntime", "transformers")
    for name in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            measure(CASES[name], sorted(args.data.glob("*_*.jpg")), args, Path(scratch))


if __name__ == "__main__":
    main()
