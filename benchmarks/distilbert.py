"""DistilBERT on SST-2 after a short QAT run, in ONNX Runtime, against its float export."""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import qatkit
from benchmarks import data, report
from benchmarks.metrics import accuracy, closeness
from qatkit.cli.baseline import export_float
from qatkit.cli.sessions import predict
from qatkit.progress import track

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def fine_tune(model: nn.Module, batches: list[tuple[dict[str, Tensor], Tensor]]) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-6)
    model.train()
    for inputs, labels in track(batches, "Fine-tuning"):
        optimizer.zero_grad()
        model(**inputs, labels=labels).loss.backward()
        optimizer.step()
    model.eval()


@torch.no_grad()
def logits_of(model: nn.Module, batches: list[dict[str, Tensor]]) -> Tensor:
    return torch.cat([model(**batch).logits for batch in batches])


def run(source: Path, folder: Path, steps: int) -> None:
    report.show_setup("onnxruntime", "transformers")
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForSequenceClassification.from_pretrained(NAME).eval()
    train = data.sentences(source / "train.tsv", tokenizer, batch_size=16, seed=0)
    validation = data.sentences(source / "validation.tsv", tokenizer, batch_size=8)
    batches, labels = [inputs for inputs, _ in validation], torch.cat([labels for _, labels in validation])
    example = train[0][0]
    files = {"float": folder / "float.onnx", "int8": folder / "int8.onnx"}

    export_float(model, example, files["float"])
    qatkit.prepare(model, example)
    qatkit.calibrate(model, [inputs for inputs, _ in train[:8]])
    calibrated = logits_of(model, batches)
    start = time.perf_counter()
    fine_tune(model, train[:steps])
    report.show("fine-tuning", f"{len(train[:steps])} steps in {time.perf_counter() - start:.0f} s")
    print(qatkit.export(model, example, files["int8"]))

    report.show_kernels(files["int8"])
    report.show_size(files)
    simulated = logits_of(model, batches)
    floats, integers = predict(files["float"], batches), predict(files["int8"], batches)
    scored = {"float file": floats, "calibrated model": calibrated, "trained model": simulated, "int8 file": integers}
    for name, logits in scored.items():
        report.show(f"accuracy, {name}", f"{accuracy(logits, labels):.2%} of {len(labels)}")
    report.show("int8 file against the trained model", closeness(integers, simulated))
    report.show("int8 file against float", closeness(integers, floats))

    lengths = [batch["input_ids"].shape[1] for batch in batches]
    report.show("shape of the example", list(example["input_ids"].shape))
    report.show("shapes scored", f"[{len(batches[0]['input_ids'])}, {min(lengths)} to {max(lengths)}]")
    tokens = torch.cat([batch["input_ids"][batch["attention_mask"].bool()] for batch in batches])
    for size, length, rounds in ((1, 16, 30), (1, 128, 15), (8, 64, 8)):
        ids = tokens[: size * length].reshape(size, length)
        batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        report.show_speed(f"latency, [{size}, {length}]", files, batch, rounds=rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with train.tsv and validation.tsv")
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    for name in ("train.tsv", "validation.tsv"):
        if not (args.data / name).is_file():
            parser.error(f"there is no {name} in {args.data}")
    with tempfile.TemporaryDirectory() as folder:
        run(args.data, Path(folder), args.steps)


if __name__ == "__main__":
    main()
