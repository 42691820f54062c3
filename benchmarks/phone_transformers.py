"""all-MiniLM-L6-v2 and ViT-B/16 on phones with the default recipe, beside LiteRT's and ExecuTorch's quantizers."""

import argparse
import copy
import csv
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor, nn

import qatkit
from benchmarks import report, vendors
from benchmarks.metrics import closeness
from benchmarks.running import NamedTensors, first_output
from qatkit.deploy.result import format_bytes
from qatkit.deploy.runtimes.runtime import runtime_of
from qatkit.targets import TARGETS

MINILM, VIT = "sentence-transformers/all-MiniLM-L6-v2", "google/vit-base-patch16-224"
STAGES = ("calibrated", "refined", "vendor")
RIVALS = {"litert": vendors.litert_dynamic, "executorch": vendors.executorch_dynamic}
LENGTH = 64


class Embedder(nn.Module):
    """The mean over a sentence's tokens."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens, mask = self.encoder(input_ids, attention_mask).last_hidden_state, attention_mask.unsqueeze(-1).float()
        return (tokens * mask).sum(1) / mask.sum(1)


class Classifier(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.network(pixel_values).logits


def split(samples: NamedTensors, size: int) -> list[NamedTensors]:
    parts = zip(*(x.split(size) for x in samples.values()), strict=True)
    return [dict(zip(samples, tensors, strict=True)) for tensors in parts]


def compare(
    args: argparse.Namespace,
    model: nn.Module,
    tuning: NamedTensors,
    scored: NamedTensors,
    score: Callable[[Tensor, Tensor], str],
) -> None:
    """Sizes are over that of the float32 parameters which the model's results depend on."""
    example, batches = split(tuning, 1)[0], split(tuning, 8)
    float_bytes = sum(parameter.nbytes for parameter in model.parameters())
    with torch.no_grad():
        floats = torch.cat([model(**batch) for batch in split(scored, 8)])
    for stage in args.stages:
        for target in (name for name in args.targets if stage != "vendor" or name in RIVALS):
            with tempfile.TemporaryDirectory() as folder:
                path, note = Path(folder, f"model{TARGETS[target].suffix}"), ""
                if stage == "vendor":
                    RIVALS[target](copy.deepcopy(model), example, path)
                else:
                    ours = qatkit.prepare(copy.deepcopy(model), example, target=target)
                    (qatkit.refine if stage == "refined" else qatkit.calibrate)(ours, batches)
                    note = ", verified" * qatkit.export(ours, example, path, verify=not args.no_verify).verified
                    del ours
                session, size = runtime_of(TARGETS[target]).load(path), path.stat().st_size
                found = torch.cat([first_output(session, sample) for sample in split(scored, 1)])
            sizes = f"{format_bytes(size)}, {size / float_bytes:.3f} of float's"
            report.show(f"{target}, {stage}", f"{score(found, floats)}; {sizes}{note}")


def minilm(args: argparse.Namespace) -> None:
    """128 training sentences tune it, and the first validation sentences are scored."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)

    def sentences(name: str, count: int) -> NamedTensors:
        with (args.sst2 / name).open(encoding="utf-8") as file:
            texts = [row["sentence"] for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)]
        tokens = tokenizer(texts[:count], padding="max_length", truncation=True, max_length=LENGTH, return_tensors="pt")
        return {name: tokens[name] for name in ("input_ids", "attention_mask")}

    def cosine(found: Tensor, floats: Tensor) -> str:
        cosines = F.cosine_similarity(found, floats)
        return f"cosine {cosines.mean():.5f}, the least {cosines.min():.5f}"

    model = Embedder(transformers.AutoModel.from_pretrained(MINILM, add_pooling_layer=False)).eval()
    compare(args, model, sentences("train.tsv", 128), sentences("validation.tsv", args.samples), cosine)


def vit(args: argparse.Namespace) -> None:
    """16 photos of even classes tune it, and photos of odd classes are scored."""
    processor = transformers.AutoImageProcessor.from_pretrained(VIT)
    paths = sorted(args.photos.glob("*_*.jpg"), key=lambda path: int(path.name.partition("_")[0]))

    def photos(some: list[Path], count: int) -> NamedTensors:
        chosen = [some[index * len(some) // count] for index in range(count)]
        return dict(processor([Image.open(path).convert("RGB") for path in chosen], return_tensors="pt"))

    model = Classifier(transformers.AutoModelForImageClassification.from_pretrained(VIT)).eval()
    compare(args, model, photos(paths[::2], 16), photos(paths[1::2], args.samples), closeness)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sst2", type=Path, help="for MiniLM, a folder with SST-2's train.tsv and validation.tsv")
    parser.add_argument("--photos", type=Path, help="for ViT, a folder with a photo <class index>_*.jpg of each class")
    parser.add_argument("--targets", nargs="+", choices=(*RIVALS, "qnn"), default=tuple(RIVALS))
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--samples", type=int, default=200, help="how many sentences and photos are scored")
    parser.add_argument("--no-verify", action="store_true", help="halves the time of an export")
    args = parser.parse_args()
    if not (args.sst2 or args.photos):
        parser.error("give --sst2 or --photos")
    report.show_setup("executorch", "litert-torch", "ai-edge-quantizer")
    if args.sst2:
        minilm(args)
    if args.photos:
        vit(args)
    report.show_elapsed()


if __name__ == "__main__":
    main()
