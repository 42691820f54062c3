"""Train LoRA adapters of a language model so that the merged weights survive 4 bits, and export those.

python examples/lora.py --model distilbert/distilgpt2 --data text.txt
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import qatkit

parser = argparse.ArgumentParser(description="Quantization-aware LoRA training.")
parser.add_argument("--model", required=True, help="a Hugging Face name or folder")
parser.add_argument("--data", type=Path, required=True, help="a text file")
parser.add_argument("--length", type=int, default=128)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--output", type=Path, default=Path("model.onnx"))
args = parser.parse_args()

torch.manual_seed(0)
ids = AutoTokenizer.from_pretrained(args.model)(args.data.read_text(encoding="utf-8"), return_tensors="pt").input_ids[0]
rows = ids.unfold(0, args.length, args.length)
example = {"input_ids": rows[:2], "use_cache": False}

config = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
model = get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), config)
qatkit.prepare(model, example, "w4")  # Each layer now computes with quantize(W + BA).

optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], 1e-3)
model.train()
for _ in range(args.steps):
    chosen = rows[torch.randint(len(rows), (4,))]
    optimizer.zero_grad()
    model(input_ids=chosen, labels=chosen, use_cache=False).loss.backward()
    optimizer.step()

print(qatkit.export(model, example, args.output))  # The file holds the merged weights, and no adapters.
