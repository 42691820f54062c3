"""Fine-tune a DistilBERT sentiment classifier with quantization, and export it as int8.

python examples/distilbert.py --data SST2
"""

import argparse
import csv
import random
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import qatkit

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

parser = argparse.ArgumentParser(description="Fine-tune DistilBERT with quantization, and export it as int8.")
parser.add_argument("--data", type=Path, required=True, help="a folder with train.tsv (columns: sentence, label)")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--output", type=Path, default=Path("distilbert.onnx"))
args = parser.parse_args()

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSequenceClassification.from_pretrained(NAME)
with (args.data / "train.tsv").open(encoding="utf-8") as file:
    rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
random.Random(0).shuffle(rows)


def encode(chunk: list[dict[str, str]]) -> dict[str, torch.Tensor]:
    sentences = [row["sentence"] for row in chunk]
    inputs = tokenizer(sentences, padding=True, truncation=True, return_token_type_ids=False, return_tensors="pt")
    return {**inputs, "labels": torch.tensor([int(row["label"]) for row in chunk])}


batches = [encode(rows[start : start + 16]) for start in range(0, len(rows), 16)]
example = {name: batches[0][name] for name in ("input_ids", "attention_mask")}

qatkit.prepare(model, example)
qatkit.calibrate(model, batches[:8])  # It takes the example's keys from each batch, and leaves the labels.

optimizer = torch.optim.AdamW(model.parameters(), lr=2e-6)
model.train()
for batch in batches[: args.steps]:
    optimizer.zero_grad()
    model(**batch).loss.backward()
    optimizer.step()

print(qatkit.export(model, example, args.output))
