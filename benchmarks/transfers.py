"""What would cross to a GPU and what would stay on the CPU, counted on a small Llama and scaled to large ones.

It needs no GPU. The minutes are an estimate, from the counts and the rates at the top of this file.
"""

import argparse
import copy
import math
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers

import qatkit
from benchmarks.counting import PHASES, count
from qatkit.deploy import costs
from qatkit.jobs.options import Options
from qatkit.quantizers.block_quantizer import BlockQuantizer
from qatkit.run.engine import engine_of
from qatkit.tuning.generation import batch_shapes, placement
from qatkit.tuning.hessian import SIDE, output_blocks
from qatkit.tuning.training.costs import TuningCosts, Work
from qatkit.tuning.training.effort import EFFORTS, Effort
from tests.devices import FIRST
from tests.language_models import build


class Gpu(NamedTuple):
    """Free bytes, the peak operations of products in a second, and the bytes of its own memory in a second."""

    free: float
    fp32: float
    tf32: float
    bf16: float
    bandwidth: float


GPUS = {"24 GB": Gpu(24e9, 83e12, 83e12, 165e12, 1e12), "80 GB": Gpu(83e9, 67e12, 495e12, 989e12, 3.35e12)}
EFFICIENCY = 0.5  # Of all those rates.
PCIE, DISK, PAGE_CACHE = 25e9, 2e9, 56e9  # Bytes in a second, and what is left of 64 GB to keep files in.
CPU_PRODUCTS, CPU_ELEMENTS = 1e12, 4e9  # In a second, on 16 cores.
ELEMENT_BYTES = 12  # Two operands and a result.
LOOP_STEP, BLOCK_CALL, SKIPPED_BLOCK = 8e-6, 1e-3, 1e-4  # Seconds: of the rounding kernel, and of Python for a block.
DEQUANTIZING = {8: 5, 4: 8}  # The bytes that a step of generation moves for each rounded weight.

TARGETS = {"gguf": ("llama.cpp", "q4_k_m", "small.gguf"), "vllm": ("vllm", None, "folder")}
MODELS = {"8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}  # Width, that of the MLP, blocks and heads.
WIDTH, DEPTH, LENGTH = 256, 4, 32
TOKENS, SCORED, STEPS = 18 * LENGTH, 2 * LENGTH, 1  # Of the first run. The second has twice as many of each.
LARGE_SCORED, STEP_TOKENS = 2048, 512
_SHARED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_DEVICE = ("fp32", "tf32", "bf16", "loop", "elements")
_PRODUCTS = ("fp32", "tf32", "bf16", "cpu products")


def small_llama(folder: Path, depth: int = DEPTH) -> Any:
    """Save one in which the MLP, the keys, the tables and the rows are about as large for its width as in Llama 3."""
    model, tokenizer = build(
        "llama3", WIDTH, intermediate_size=4 * WIDTH, num_key_value_heads=1, num_hidden_layers=depth
    )
    for part in (model.bfloat16(), tokenizer):
        part.save_pretrained(folder)
    return model


def counted_run(model: Any, folder: Path, target: str, times: int, steps: int) -> dict[str, Counter[str]]:
    """Count a run on the model in ``folder``, with so many ``times`` the text."""
    name, recipe, output = TARGETS[target]
    given = {"target": name, "recipe": recipe, "steps": steps, "max_length": LENGTH, "eval_samples": 2 * times}
    options = Options(model=str(folder), output=folder.parent / f"{times}-{output}", **given)
    return count(options, times * TOKENS, model.model.layers[1].mlp.up_proj.weight.detach())


def show_counts(once: dict[str, Counter[str]], twice: dict[str, Counter[str]], weights: int) -> None:
    print(
        "| phase | a block crosses | to, from: times the weights | to, from: hidden states per token and block ", end=""
    )
    print("| passes over files | device: operations per weight | CPU: products, elements per weight |")
    print("|---" * 7 + "|")
    for phase in (phase for phase in PHASES if phase in once):
        a, b = once[phase], twice[phase]
        state = 2 * WIDTH * DEPTH * (SCORED if phase == "scoring" else TOKENS)
        is_stepped = phase == "distillation"
        fixed = (a[key] if is_stepped else 2 * a[key] - b[key] for key in ("to", "from"))
        cells = [
            f"{a['crossed']}",
            ", ".join(f"{size / 2 / weights:.2f}" for size in fixed),
            "" if is_stepped else ", ".join(f"{(b[key] - a[key]) / state:.1f}" for key in ("to", "from")),
            f"{a['read'] / 2 / weights:.1f}",
            f"{sum(a[key] for key in _DEVICE) / weights:,.0f}",
            f"{a['cpu products'] / weights:.0f}, {a['cpu elements'] / weights:.1f}",
        ]
        print(f"| {phase} | {' | '.join(cells)} |")


def large_llama(name: str, small: Any) -> Any:
    """Return what the estimates ask of a walker, with a model that has no values. ``small`` is prepared."""
    width, inner, depth, heads = MODELS[name]
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth, "vocab_size": 128256}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=heads, num_key_value_heads=8)
    quantizers, known = {}, engine_of(small).quantizers
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        parameters = dict(model.named_parameters())
        for key, parameter in parameters.items():
            like = ".".join(str(int(part) % DEPTH) if part.isdigit() else part for part in key.split("."))
            if isinstance(known.get(like), BlockQuantizer):
                quantizer = quantizers[key] = copy.deepcopy(known[like])
                quantizer.name, quantizer.size = key, parameter.shape
                quantizer._make_state()
    blocks = [[key for key in parameters if f"layers.{place}." in key] for place in range(depth)]
    layers = [dict.fromkeys(key for key in block if key in quantizers) for block in blocks]
    shared = [[key for key in block if key.split(".")[-2] in group] for block in blocks for group in _SHARED]
    weights = SimpleNamespace(parameters=parameters, quantizers=quantizers, kept=(), is_stack=lambda key: False)
    weights.embedding, weights.head = "model.embed_tokens.weight", "lm_head.weight"
    weights.matrix_shape = lambda key: tuple(parameters[key].shape)
    walker = SimpleNamespace(model=model, weights=weights, layers=layers, block_names=blocks, device=FIRST)
    walker.spec = SimpleNamespace(experts=(), shared_inputs=shared)
    buffers = [buffer for quantizer in quantizers.values() for buffer in quantizer.buffers()]
    walker.engine = SimpleNamespace(plan=engine_of(small).plan, quantizers=quantizers)
    walker.engine.parameters, walker.engine.buffers = list, buffers.copy
    return walker


def scaled(phase: str, once: Counter[str], twice: Counter[str], ratios: dict[str, float]) -> Counter[str]:
    """Return a phase's counts for a large model. What the second run adds to the first grows with the text.

    The rest grows with the weights. That overstates the export, whose activations on a fixed text are among the rest.
    """
    found, size = Counter[str](), ratios["weights"]
    for key in once | twice:
        fixed, added, is_product = 2 * once[key] - twice[key], twice[key] - once[key], key in _PRODUCTS
        if phase == "distillation":
            growth = ratios["steps"] * (STEP_TOKENS / (2 * LENGTH) if is_product else 1)
            found[key] = size * (fixed + added * growth) * bool(growth)
        else:
            found[key] = fixed * size * (ratios["width"] if is_product and phase == "rounding" else 1)
            found[key] += added * ratios.get(phase, ratios["tokens"]) * (size if is_product else ratios["states"])
    return found


def seconds(counts: Counter[str], gpu: Gpu, is_cached: bool) -> float:
    """Nothing overlaps. All that leaves the GPU is written to disk, and unless it ``is_cached``, all input is read."""
    products = sum(counts[kind] / getattr(gpu, kind) for kind in ("fp32", "tf32", "bf16"))
    device = (products + ELEMENT_BYTES * counts["elements"] / gpu.bandwidth) / EFFICIENCY
    cpu = counts["cpu products"] / CPU_PRODUCTS + counts["cpu elements"] / CPU_ELEMENTS
    disk = counts["from"] + max(counts["read"], counts["to"]) * (not is_cached)
    return device + cpu + (counts["to"] + counts["from"]) / PCIE + disk / DISK


def loop_steps(rows: int, columns: int) -> int:
    """Return the steps of the rounding kernel for a matrix with both Hessians, as docs/gpu.md derives them."""
    side = output_blocks(rows, SIDE)[1]
    chunks = math.ceil(rows / (max(1, (1 << 27) // columns // side) * side))
    return chunks * (columns // 256 + math.ceil(side / 128) - 1) * (128 + 7) + 3 * columns // 256 * rows // 512


def text(model: Any, tokens: int, gpu: Gpu) -> tuple[float, float, str]:
    """Return the seconds to write the text, the CPU's operations, and where the product's plan keeps the weights."""
    lengths = [length for rows, length in batch_shapes(model, tokens) for _ in range(rows)]
    with mock.patch.multiple(placement, free_bytes=lambda device: gpu.free, _must_stay=lambda model: False):
        plan = placement.plan_for(model, lengths, FIRST)
    weights = placement.layer_weights(model)
    there, here = [w for w in weights if w not in plan.on_cpu], sum(w.numel() for w in plan.on_cpu)
    moved = sum(w.numel() * DEQUANTIZING.get(plan.bits.get(w, 0), 2) for w in there)
    moved += plan.rows * placement.cache_size(model.config).bytes_for(plan.passage // 2, plan.dtype)
    step = (moved / gpu.bandwidth + 2 * plan.rows * sum(map(torch.numel, there)) / gpu.bf16) / EFFICIENCY
    step += 2 * plan.rows * here / CPU_PRODUCTS + (2 * here > PAGE_CACHE) * 2 * here / DISK
    step += model.config.num_hidden_layers * BLOCK_CALL
    steps, size = plan.passage * math.ceil(plan.count / plan.rows), sum(w.nbytes for w in there)
    place = f"{max(plan.bits.values(), default=16)} bits" + f", {here / model.num_parameters():.0%} on the CPU" * (
        here > 0
    )
    return steps * step + size / PCIE + size / DISK, 2 * here * plan.rows * steps, place


def show_estimate(name: str, walker: Any, effort: Effort, runs: list[dict[str, Counter[str]]], small: int) -> None:
    model, (width, _, depth, _) = walker.model, MODELS[name]
    size, steps = model.num_parameters(), effort.language_steps
    tokens = max(effort.tokens_for(width), steps * STEP_TOKENS * 9 // 8)
    ratios = {"weights": size / small, "width": width / WIDTH, "states": width * depth / (WIDTH * DEPTH)}
    ratios |= {"tokens": tokens / TOKENS, "scoring": LARGE_SCORED / SCORED, "steps": steps / STEPS}
    phases = {phase: scaled(phase, runs[0][phase], runs[1][phase], ratios) for phase in runs[0] if phase != "estimate"}
    total, tuning = sum(phases.values(), Counter[str]()), TuningCosts(walker)
    with mock.patch.object(costs, "engine_of", lambda model: walker.engine):
        export = costs.export_costs(model)
    for gpu_name, gpu in GPUS.items():
        for length, side in ((None, SIDE), (256, 512)):  # As the command does, where memory is short.
            work = Work([a * b for a, b in batch_shapes(model, tokens, length)], LARGE_SCORED, steps, side)
            if (memory := tuning.memory(work))[0] <= gpu.free:
                break
        most, lasting = tuning.disk(work)
        times = {phase: seconds(counts, gpu, 2 * size < PAGE_CACHE) for phase, counts in phases.items()}
        times["text"], text_on_cpu, place = text(model, tokens + LARGE_SCORED, gpu)
        times["rounding"] += LOOP_STEP * sum(loop_steps(*walker.weights.matrix_shape(key)) for key in tuning.rounded)
        times["export"] += export.runtime_flops / CPU_PRODUCTS + 2 * export.size / DISK
        times["backward"] += len(work.batches) * depth * (6 * BLOCK_CALL + depth * SKIPPED_BLOCK)
        on_cpu = total["cpu products"] + total["cpu elements"] + text_on_cpu
        minutes = ", ".join(f"{phase} {time / 60:.0f}" for phase, time in times.items() if time >= 30)
        cells = [name, effort.name, gpu_name, f"{tokens:,}", f"{(total['to'] + total['from']) / 1e12:.1f} TB"]
        cells += [f"{on_cpu / (on_cpu + sum(total[key] for key in _DEVICE)):.2%}"]
        cells += [f"{memory[0] / 1e9:.0f} GB" + " (short rows)" * (length is not None)]
        cells += [f"{max(memory[1], export.memory) / 1e9:.1f} GB"]
        cells += [f"{max(most, lasting + 2 * size + export.disk) / 1e9:.0f} GB"]
        print(f"| {' | '.join(cells)} | {sum(times.values()) / 60:.0f} | {place} | {minutes} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=TARGETS, default="gguf")
    target = parser.parse_args().target
    with tempfile.TemporaryDirectory() as folder:
        small = small_llama(source := Path(folder) / "small")
        runs = [counted_run(small, source, target, times, times * STEPS) for times in (1, 2)]
    show_counts(*runs, weights := small.num_parameters())
    qatkit.prepare(small, torch.ones(1, 4, dtype=torch.int64), TARGETS[target][1], target=TARGETS[target][0])
    print(
        "\n| model | effort | GPU | tokens | PCIe | CPU share | GPU memory | memory | disk | minutes | text | phases |"
    )
    print("|---" * 12 + "|")
    for name in MODELS:
        walker = large_llama(name, small)
        for effort in EFFORTS.values():
            show_estimate(name, walker, effort, runs, weights)


if __name__ == "__main__":
    main()
