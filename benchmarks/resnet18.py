"""ResNet-18 at 8 and 4 bits in ONNX Runtime, against its float export and ONNX Runtime's own quantizer."""

import argparse
import copy
import itertools
import random
import tempfile
from pathlib import Path

import timm
import torch
from onnxruntime import quantization
from torch import Tensor, nn

import qatkit
from benchmarks import data, overflow, report
from benchmarks.metrics import accuracy, closeness
from benchmarks.running import predict
from benchmarks.vendors import Reader
from qatkit.jobs.scoring.sessions import export_float
from qatkit.tuning.calibration import METHODS


class Bench:
    """The even classes calibrate and train; the odd ones are scored."""

    def __init__(self, paths: list[Path], folder: Path, steps: int) -> None:
        self.model, self.steps = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), steps
        config = timm.data.resolve_model_data_config(self.model)
        transform = timm.data.create_transform(**config)
        crop = timm.data.create_transform(**config, is_training=True, scale=(0.25, 1.0), color_jitter=0.2)
        self.training = data.Augmented(paths[::2], crop, batch_size=16)
        self.calibration = list(data.photos(paths[::10], transform)[0].split(10))
        self.images, self.labels = data.photos(paths[1::2], transform)
        self.example, self.batches = self.calibration[0][:4], [{"x": batch} for batch in self.images.split(10)]
        self.files = {"float": folder / "float.onnx", "int8": folder / "quantized.onnx"}
        export_float(self.model, {"x": self.example}, self.files["float"])
        self.floats = predict(self.files["float"], self.batches)
        report.show("float", f"top-1 {accuracy(self.floats, self.labels):.1%} of {len(self.labels)}")

    def score(self, label: str, model: nn.Module | None = None, target: str = "onnxruntime") -> Tensor:
        if model is not None:
            qatkit.export(model, self.example, self.files["int8"])
        logits = predict(self.files["int8"], self.batches, target)
        size = self.files["int8"].stat().st_size / self.files["float"].stat().st_size
        report.show(
            label, f"top-1 {accuracy(logits, self.labels):.1%}, {closeness(logits, self.floats)}, size {size:.3f}"
        )
        return logits

    def calibrated(self, recipe: str, target: str = "onnxruntime", **options: str) -> nn.Module:
        model = qatkit.prepare(copy.deepcopy(self.model), self.example, recipe, target=target)
        qatkit.calibrate(model, self.calibration, **options)
        return model

    def methods(self) -> None:
        for method in METHODS:
            self.score(f"int8, calibrated by {method}", self.calibrated("int8", method=method))

    def bits(self) -> None:
        overflow.compare(self, list(itertools.islice(self.training, 16)), {"x": self.images[:1]})

    def latency(self) -> None:
        for size, rounds in ((1, 30), (8, 10)):
            report.show_speed(f"latency, batch {size}", self.files, {"x": self.images[:size]}, rounds=rounds)

    def int8(self) -> None:
        unsigned = quantization.QuantType.QUInt8  # Signed weights saturate without VNNI.
        quantization.quantize_static(
            *self.files.values(),
            Reader(self.calibration),
            per_channel=True,
            activation_type=unsigned,
            weight_type=unsigned,
        )
        self.score("int8, ONNX Runtime's quantizer")
        model = self.calibrated("int8")
        qatkit.refine(model, itertools.islice(self.training, 16))
        logits = self.score("int8, refined", model)
        with torch.no_grad():
            report.show("file against the model", closeness(logits, torch.cat([model(**b) for b in self.batches])))
        report.show_kernels(self.files["int8"])
        self.latency()

    def w4a8(self) -> None:
        model = self.calibrated("w4a8")
        self.score("w4a8, calibrated", model)
        qatkit.finetune(model.to(memory_format=torch.channels_last), self.training, steps=self.steps)
        self.score(f"w4a8, fine-tuned for {self.steps} steps", model)
        report.show_kernels(self.files["int8"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of photos named <class index>_*.jpg")
    parser.add_argument("--parts", nargs="+", choices=("methods", "bits", "int8", "w4a8"), default=("int8", "w4a8"))
    parser.add_argument("--steps", type=int, default=200, help="of fine-tuning at 4 bits")
    args = parser.parse_args()
    paths = sorted(args.data.glob("*_*.jpg"))
    if len(paths) < 40:
        parser.error(f"{args.data} needs at least 40 photos named <class index>_*.jpg, and has {len(paths)}")
    report.show_setup("onnxruntime", "timm")
    random.seed(0)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(paths, Path(folder), args.steps)
        for part in args.parts:
            getattr(bench, part)()
    report.show_elapsed()


if __name__ == "__main__":
    main()
