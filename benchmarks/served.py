"""SmolLM2 for onnxruntime-genai and vLLM, with no data, beside the runtime's own builder and plain rounding.

Folders that OUTPUT holds already are scored as they are.
"""

import argparse
import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from compressed_tensors import quantization
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch import Tensor

import qatkit
from benchmarks import data, report
from qatkit.deploy.runtimes import genai as runtime

TARGETS = {"w4": "onnxruntime-genai", "w8a8": "onnxruntime-genai", "nvfp4": "vllm", "mxfp4": "vllm"}
ROWS, LENGTH = 12, 256


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.name, self.output = args.model, args.output
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
        lines = (args.sst2 / "validation.tsv").read_text(encoding="utf-8").splitlines()[1:]
        (reviews := self.output / "reviews.txt").write_text(
            "\n".join(line.partition("\t")[0] for line in lines), encoding="utf-8"
        )
        texts = {"WikiText-2": args.wikitext / "test.txt", "reviews": reviews}
        rows = {name: data.token_rows(path, self.tokenizer, LENGTH) for name, path in texts.items()}
        self.texts = {name: every[:: len(every) // ROWS][:ROWS].split(1) for name, every in rows.items()}
        with torch.no_grad():
            model = self.load(self.name, torch.float32)
            self.floats = {
                name: [model(row).logits.log_softmax(-1) for row in rows] for name, rows in self.texts.items()
            }

    def load(self, name: str | Path, dtype: torch.dtype | str = "auto") -> transformers.PreTrainedModel:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)

    @torch.no_grad()
    def divergences(self, logits: Callable[[Tensor], Tensor]) -> str:
        def mean(name: str) -> float:
            pairs = zip(self.floats[name], self.texts[name], strict=True)
            return statistics.mean(
                float((p.exp() * (p - logits(row).log_softmax(-1))).sum(-1).mean()) for p, row in pairs
            )

        return "KL " + ", ".join(f"{mean(name):.4f} on {name}" for name in self.texts)

    @functools.cached_property
    def batches(self) -> list[dict[str, Tensor]]:
        if not (path := self.output / "generated.pt").exists():
            torch.save(qatkit.generate_batches(self.load(self.name, torch.float32), self.tokenizer), path)
        return torch.load(path)

    def ours(self, recipe: str) -> Path:
        if not (folder := self.output / recipe).exists():
            model, batches, begin = self.load(self.name), self.batches, time.perf_counter()
            qatkit.finetune(
                qatkit.prepare(model, batches[0], recipe, target=TARGETS[recipe]), batches, effort="standard"
            )
            report.show(f"{recipe}, tuning", f"{(time.perf_counter() - begin) / 60:.1f} minutes")
            qatkit.save(model, self.output / f"{recipe}.safetensors")
            qatkit.export(model, batches[0], folder, tokenizer=self.tokenizer)
        return folder

    def genai(self, recipes: list[str]) -> None:
        if not (theirs := self.output / "builder").exists():
            options = "-m", self.name, "-o", theirs, "-p", "int4", "-e", "cpu", "-c", self.output / "cache"
            command = [
                sys.executable,
                "-m",
                "onnxruntime_genai.models.builder",
                *options,
                "--extra_options",
                "hf_token=false",
            ]
            subprocess.run(command, check=True, capture_output=True)
        folders = {"builder, int4": theirs} | {recipe: self.ours(recipe) for recipe in recipes}
        models = {name: runtime.load(folder) for name, folder in folders.items()}
        speeds = [{name: runtime.tokens_per_second(model, 128) for name, model in models.items()} for _ in range(5)]
        for name, model in models.items():
            size = sum(file.stat().st_size for file in folders[name].glob("model.onnx*"))
            speed = statistics.median(turn[name] for turn in speeds)
            scores = self.divergences(functools.partial(runtime.logits, model, prompt=LENGTH))
            report.show(name, f"{scores}; {size / 1e6:.1f} MB; {speed:.1f} tokens a second")

    def vllm(self, recipe: str) -> None:
        model = self.load(self.name, torch.float32)
        scheme = quantization.preset_name_to_scheme(f"{recipe.upper()}A16", ["Linear"]).weights
        for layer in model.model.layers.modules():
            if isinstance(layer, torch.nn.Linear):
                weight = layer.weight.data
                shared = generate_gparam(weight.min(), weight.max()) if recipe == "nvfp4" else None
                blocks = weight.unflatten(1, (-1, scheme.group_size))
                scale, zero = calculate_qparams(blocks.amin(2), blocks.amax(2), scheme, global_scale=shared)
                weight.copy_(quantization.fake_quantize(weight, scale, zero, scheme, global_scale=shared))
        report.show(f"{recipe}, plain rounding", self.divergences(lambda row: model(row).logits))
        model = self.load(self.ours(recipe))
        model.hf_quantizer.compressor.decompress_model(model)
        model = torch.nn.Module.float(model)
        report.show(recipe, self.divergences(lambda row: model(row).logits))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wikitext", type=Path, required=True, help="a folder with test.txt")
    parser.add_argument("--sst2", type=Path, required=True, help="a folder with validation.tsv")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--recipes", nargs="+", choices=TARGETS, default=list(TARGETS))
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    report.show_setup("onnxruntime", "onnxruntime-genai", "transformers", "compressed-tensors")
    bench = Bench(args)
    if for_genai := [recipe for recipe in args.recipes if TARGETS[recipe] != "vllm"]:
        bench.genai(for_genai)
    for recipe in args.recipes:
        if TARGETS[recipe] == "vllm":
            bench.vllm(recipe)


if __name__ == "__main__":
    main()
