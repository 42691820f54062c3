"""DistilBERT on SST-2 at 8 and 4 bits in ONNX Runtime, against its float export."""

import argparse
import copy
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import qatkit
from benchmarks import data, overflow, report
from benchmarks.metrics import accuracy, closeness
from benchmarks.running import predict
from qatkit.jobs.scoring.sessions import export_float
from qatkit.tuning.calibration import METHODS

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Bench:
    """The training sentences, without their labels, calibrate and train; the validation sentences are scored."""

    def __init__(self, source: Path, folder: Path, steps: int) -> None:
        tokenizer, self.steps = AutoTokenizer.from_pretrained(NAME), steps
        self.model = AutoModelForSequenceClassification.from_pretrained(NAME).eval()
        self.train = [inputs for inputs, _ in data.sentences(source / "train.tsv", tokenizer, batch_size=16, seed=0)]
        validation = data.sentences(source / "validation.tsv", tokenizer, batch_size=8)
        self.batches, self.labels = [b for b, _ in validation], torch.cat([labels for _, labels in validation])
        self.files = {"float": folder / "float.onnx", "int8": folder / "quantized.onnx"}
        export_float(self.model, self.train[0], self.files["float"])
        self.floats = predict(self.files["float"], self.batches)
        report.show("float", f"{accuracy(self.floats, self.labels):.2%} of {len(self.labels)}")

    def score(self, label: str, model: nn.Module, target: str = "onnxruntime") -> Tensor:
        size = qatkit.export(model, self.train[0], self.files["int8"]).size / self.files["float"].stat().st_size
        logits = predict(self.files["int8"], self.batches, target)
        report.show(label, f"{accuracy(logits, self.labels):.2%}, {closeness(logits, self.floats)}, size {size:.3f}")
        return logits

    def calibrated(self, recipe: str, target: str = "onnxruntime", **options: str) -> nn.Module:
        model = qatkit.prepare(copy.deepcopy(self.model), self.train[0], recipe, target=target)
        qatkit.calibrate(model, self.train[:8], **options)
        return model

    def methods(self) -> None:
        for method in METHODS:
            self.score(f"int8, calibrated by {method}", self.calibrated("int8", method=method))

    def bits(self) -> None:
        overflow.compare(self, self.train[:16], {name: rows[:1] for name, rows in self.train[0].items()})

    def int8(self) -> None:
        model = self.calibrated("int8")
        self.score("int8, calibrated", model)
        qatkit.refine(model, self.train[:16])
        self.score("int8, refined", model)
        model = qatkit.finetune(self.calibrated("int8"), self.train, steps=self.steps)
        logits = self.score(f"int8, fine-tuned for {self.steps} steps", model)
        with torch.no_grad():
            report.show(
                "file against the model", closeness(logits, torch.cat([model(**b).logits for b in self.batches]))
            )
        report.show_kernels(self.files["int8"])
        self.latency()

    def latency(self) -> None:
        tokens = torch.cat([batch["input_ids"][batch["attention_mask"].bool()] for batch in self.batches])
        for size, length, rounds in ((1, 16, 30), (1, 128, 15), (8, 64, 8)):
            ids = tokens[: size * length].reshape(size, length)
            batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            report.show_speed(f"latency, [{size}, {length}]", self.files, batch, rounds=rounds)

    def w4(self) -> None:
        model = self.calibrated("w4")
        self.score("w4, rounded", model)
        self.score(f"w4, fine-tuned for {self.steps} steps", qatkit.finetune(model, self.train, steps=self.steps))
        report.show_kernels(self.files["int8"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with train.tsv and validation.tsv")
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--parts", nargs="+", choices=("methods", "bits", "int8", "w4"), default=("int8", "w4"))
    args = parser.parse_args()
    for name in ("train.tsv", "validation.tsv"):
        if not (args.data / name).is_file():
            parser.error(f"there is no {name} in {args.data}")
    report.show_setup("onnxruntime", "transformers")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args.data, Path(folder), args.steps)
        for part in args.parts:
            getattr(bench, part)()
    report.show_elapsed()


if __name__ == "__main__":
    main()
