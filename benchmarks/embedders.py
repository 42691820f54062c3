"""An embedder and a reranker as GGUF files from the command, in llama-embedding against the float models in PyTorch."""

import argparse
import contextlib
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

from qatkit.cli.app import main as command
from qatkit.deploy.runtimes import llama_cpp
from qatkit.jobs.dataset import built_in
from qatkit.jobs.tasks import TASKS

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTENCES, LENGTH, PASSAGES_PER_QUERY = 100, 512, 4


def in_llama_cpp(name: str, recipe: str, texts: list[str]) -> torch.Tensor:
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.suppress(SystemExit):
            command(["quantize", name, "-o", str(path := Path(folder, "model.gguf")), "--recipe", recipe])
        return llama_cpp.pooled(path, texts, LENGTH)


def embedder(recipe: str, table: Path) -> None:
    texts = [row.partition("\t")[0] for row in table.read_text(encoding="utf-8").splitlines()[1 : SENTENCES + 1]]
    model, tokenizer = (auto.from_pretrained(EMBEDDER) for auto in (transformers.AutoModel, transformers.AutoTokenizer))
    with torch.no_grad():
        wanted = torch.cat([model(**tokenizer(text, return_tensors="pt"))[0].mean(1) for text in texts])
    cosines = F.cosine_similarity(in_llama_cpp(EMBEDDER, recipe, texts), wanted)
    print(f"{EMBEDDER}, {len(texts)} sentences: cosine {cosines.mean():.5f} on average, at least {cosines.min():.5f}")


def reranker(recipe: str) -> None:
    pairs = [list(sample.content) for sample in built_in.samples(TASKS["reranker"])]  # Each query's answer is first.
    model = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)
    batch = transformers.AutoTokenizer.from_pretrained(RERANKER)(pairs, padding=True, return_tensors="pt")
    found = in_llama_cpp(RERANKER, recipe, ["\t".join(pair) for pair in pairs])[:, 0]
    for name, types in (("with", batch.token_type_ids), ("without", None)):
        with torch.no_grad():
            wanted = model(batch.input_ids, batch.attention_mask, types).logits[:, 0]
        both = torch.stack([found, wanted])
        answered = (both.view(2, -1, PASSAGES_PER_QUERY).argmax(2) == 0).sum(1).tolist()
        print(
            f"{RERANKER}, {len(pairs)} pairs, against float {name} token types: scores from {wanted.min():.1f} to "
            f"{wanted.max():.1f} are off by {(found - wanted).abs().max():.2f} at most, rank correlation "
            f"{both.argsort().argsort().float().corrcoef()[0, 1]:.4f}; the answer is first for {answered[0]} queries "
            f"in the file and {answered[1]} in float"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with SST-2's validation.tsv")
    parser.add_argument("--recipe", default="q8_0")
    arguments = parser.parse_args()
    embedder(arguments.recipe, arguments.data / "validation.tsv")
    reranker(arguments.recipe)
