"""What language models cost: a training step with ggml's types, and the command's memory as a model gets deeper.

The second runs ``qatkit quantize`` on random Llamas in bfloat16, and divides the growth of its peak RssAnon by that of
the weights. Linux only.
"""

import argparse
import copy
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers

import qatkit
from benchmarks import watching
from qatkit.jobs.scoring.sessions import median_seconds
from qatkit.targets import TARGETS
from tests.language_models import VOCABULARY, tokenizer

HEAD_SIZE = 64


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


def save_random_llama(folder: Path, width: int, layers: int) -> int:
    """Return the bytes of its weights. The vocabulary is small, so that the head's peak hides no growth."""
    heads = {"num_attention_heads": width // HEAD_SIZE, "num_key_value_heads": width // HEAD_SIZE // 4}
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes, **heads)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return sum(parameter.nbytes for parameter in model.parameters())


def memory(args: argparse.Namespace) -> None:
    options = ["--target", args.target, "--effort", args.effort]
    options += [
        f"--{name}={value}" for name, value in (("max-memory", args.max_memory), ("recipe", args.recipe)) if value
    ]
    weights, peaks = [], []
    for layers in args.layers:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            weights.append(save_random_llama(model := Path(folder, "model"), args.width, layers))
            output = Path(folder, "quantized.gguf" if TARGETS[args.target].ggml else "quantized")
            costs = watching.quantize(model, output, options, args.threads)
        peaks.append(costs["peak_gb"] * 1e9)
        print(f"{layers} layers, {weights[-1] / 1e6:.0f} MB of weights: {watching.described(costs)}", flush=True)
    more_memory, more_weights = peaks[1] - peaks[0], weights[1] - weights[0]
    print(f"{more_memory / 1e6:.0f} MB more memory: {more_memory / more_weights:.2f} for each byte more of weights")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["training", "memory"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calls", type=int, default=2)
    group = parser.add_argument_group("memory")
    group.add_argument("--layers", type=int, nargs=2, default=[3, 17])
    group.add_argument("--width", type=int, default=512, help="a multiple of 256")
    group.add_argument("--folder", type=Path, default=".", help="for the temporary files; on a disk, not in memory")
    group.add_argument(
        "--target", default="llama.cpp", choices=[n for n, t in TARGETS.items() if t.is_for_language_models]
    )
    group.add_argument("--recipe", help="for the command")
    group.add_argument("--effort", default="quick", help="for the command")
    group.add_argument("--max-memory", help="for the command")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    (training if args.part == "training" else memory)(args)


if __name__ == "__main__":
    main()
