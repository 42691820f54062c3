"""distilgpt2 with 4-bit weights on WikiText-2 in ONNX Runtime: how much of rounding's loss distillation wins back."""

import argparse
import math
import tempfile
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import qatkit
from benchmarks import data, report
from qatkit.jobs.scoring.sessions import export_float

NAME = "distilbert/distilgpt2"
LENGTH = 256


class Logits(nn.Module):
    """The float model as PyTorch's exporter needs it: without a cache, and with one output."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.model(input_ids, use_cache=False).logits


def perplexity(path: Path, rows: Tensor) -> float:
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    total = 0.0
    for row in rows:
        logits = torch.from_numpy(session.run(None, {"input_ids": row[None].numpy()})[0])
        total += nn.functional.cross_entropy(logits[0, :-1], row[1:]).item()
    return math.exp(total / len(rows))


def run(source: Path, path: Path, steps: int, scored: int) -> None:
    report.show_setup("onnxruntime", "transformers")
    torch.manual_seed(0)
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME).eval()
    train, test = (data.token_rows(source / name, tokenizer, LENGTH) for name in ("validation.txt", "test.txt"))
    batches = [{"input_ids": rows, "use_cache": False} for rows in train[torch.randperm(len(train))].split(2)]
    test = test[:: max(1, len(test) // scored)][:scored]
    report.show("scored", f"{len(test)} rows of {LENGTH} tokens, spread over the test text")
    export_float(Logits(model).eval(), {"input_ids": train[:2]}, path)
    results = {"float": perplexity(path, test)}
    qatkit.prepare(model, batches[0], "w4")
    qatkit.export(model, batches[0], path)
    results["rounded"] = perplexity(path, test)
    qatkit.finetune(model, batches, steps=steps)
    exported = qatkit.export(model, batches[0], path)
    results["fine-tuned"] = perplexity(path, test)
    for name, value in results.items():
        report.show(f"perplexity, {name}", f"{value:.2f}")
    lost = results["rounded"] - results["float"]
    report.show(f"won back in {steps} steps", f"{(results['rounded'] - results['fine-tuned']) / lost:.1%}")
    report.show("size", f"{exported.size / exported.float_size:.3f}")
    report.show_kernels(path)
    report.show_elapsed()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with validation.txt and test.txt")
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--rows", type=int, default=64, help=f"how many rows of {LENGTH} tokens to score")
    args = parser.parse_args()
    for name in ("validation.txt", "test.txt"):
        if not (args.data / name).is_file():
            parser.error(f"there is no {name} in {args.data}")
    with tempfile.TemporaryDirectory() as folder:
        run(args.data, Path(folder) / "model.onnx", args.steps, args.rows)


if __name__ == "__main__":
    main()
