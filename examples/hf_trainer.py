"""Quantization-aware training in Hugging Face's Trainer, with resuming and ``save_pretrained``.

python examples/hf_trainer.py --model distilbert/distilbert-base-uncased --data train.tsv
"""

import argparse
import csv
from pathlib import Path

from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

import qatkit

parser = argparse.ArgumentParser(description="Train a text classifier with quantization in Trainer.")
parser.add_argument("--model", required=True, help="a Hugging Face name or folder")
parser.add_argument("--data", type=Path, required=True, help="a TSV file with the columns sentence and label")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--output", type=Path, default=Path("run"))
parser.add_argument("--resume", help="a checkpoint's folder")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForSequenceClassification.from_pretrained(args.model)
with args.data.open(encoding="utf-8") as file:
    rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
dataset = [{**tokenizer(row["sentence"], truncation=True), "labels": int(row["label"])} for row in rows]
example = tokenizer([row["sentence"] for row in rows[:8]], padding=True, truncation=True, return_tensors="pt")

model.gradient_checkpointing_enable()
qatkit.prepare(model, example, "w4a8")  # Also when resuming: the checkpoint then brings the ranges.
settings = TrainingArguments(
    args.output,
    max_steps=args.steps,
    save_steps=max(1, args.steps // 2),
    learning_rate=2e-5,
    report_to="none",
)
Trainer(model, settings, train_dataset=dataset, processing_class=tokenizer).train(args.resume)
model.save_pretrained(args.output / "final")

# from_pretrained gives the float model, and lists qatkit's keys as unexpected. load then puts those back.
reloaded = qatkit.load(AutoModelForSequenceClassification.from_pretrained(args.output / "final"), args.output / "final")
print(qatkit.export(reloaded, example, args.output / "model.onnx"))
