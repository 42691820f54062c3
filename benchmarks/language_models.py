"""What ggml's types cost: a training step against float, and the peak memory of tuning a random Llama. Linux only."""

import argparse
import copy
import time
from functools import partial

import torch
import transformers

import qatkit
from benchmarks.tuning_memory import peak
from qatkit.jobs.scoring.sessions import median_seconds

TINY_LLAMA = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}


def step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, ids: torch.Tensor) -> None:
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def training(args: argparse.Namespace) -> None:
    models = {"float": transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()}
    ids = torch.randint(models["float"].config.vocab_size, (8, 256))
    example = {"input_ids": ids[:1, :8], "use_cache": False}
    models |= {name: qatkit.prepare(copy.deepcopy(models["float"]), example, name) for name in ("q4_0", "q4_k_m")}
    steps = {name: partial(step, m, torch.optim.AdamW(m.parameters(), 1e-5), ids) for name, m in models.items()}
    seconds = median_seconds(steps, rounds=1, calls=args.calls)
    print(", ".join(f"{name} {value:.1f} s ({value / seconds['float']:.2f})" for name, value in seconds.items()))


def memory(args: argparse.Namespace) -> None:
    config = transformers.LlamaConfig(vocab_size=32000, num_hidden_layers=args.layers, **TINY_LLAMA)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    batches = [{"input_ids": ids} for ids in torch.randint(32000, (args.tokens // 256, 1, 256))]
    begin = time.perf_counter()
    qatkit.refine(qatkit.prepare(model, batches[0], "q4_0"), batches)
    minutes = (time.perf_counter() - begin) / 60
    print(f"weights {weights / 1e9:.2f} GB, process {(peak() - weights) / 1e9:.2f} GB more, {minutes:.1f} minutes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["training", "memory"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calls", type=int, default=2)
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--tokens", type=int, default=512)
    args = parser.parse_args()
    torch.set_num_threads(2)
    (training if args.part == "training" else memory)(args)


if __name__ == "__main__":
    main()
