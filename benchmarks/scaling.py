"""What qatkit costs at start-up, how prepare, calibrate and export grow, and how long a language model's export is."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import qatkit
from benchmarks import memory, report
from benchmarks.first_use import seconds

FACTOR = 10
SHAPE = (8, 16, 32, 32)
TEXT = "Quantization-aware training lets a model learn to live with the rounding of its weights."


def fresh_process(use: str, cache: Path) -> dict[str, float]:
    # Naming the one locator keeps Numba from falling back on the folders that earlier runs have filled.
    numba = {"NUMBA_CACHE_DIR": str(cache), "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    command = [sys.executable, "-m", "benchmarks.first_use", use]
    done = subprocess.run(
        command, env=os.environ | numba, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def show_startup(folder: Path) -> None:
    # Nobody can make a folder inside a file, whereas permissions would not stop root.
    (folder / "file").touch()
    baseline = fresh_process("float_step", folder / "float")
    runs = [baseline]
    print("\n| first use | Numba's cache | time | more than float |\n|---|---|--:|--:|")
    print(f"| a training step in float | | {baseline['use']:.2f} s | |", flush=True)
    for use, title in {
        "fake_quantize": "fake_quantize and backward",
        "qatkit_step": "prepare and a training step",
    }.items():
        # The cold run fills the cache that the warm one reads.
        for state, cache in {"cold": folder / use, "warm": folder / use, "unwritable": folder / "file" / use}.items():
            runs.append(run := fresh_process(use, cache))
            added = f"{run['use'] - baseline['use']:.2f} s" if use == "qatkit_step" else ""
            print(f"| {title} | {state} | {run['use']:.2f} s | {added} |", flush=True)
    first, second = (statistics.median(run[name] for run in runs) for name in ("torch", "qatkit"))
    print(f"\n`import torch` takes {first:.2f} s, `import qatkit` adds {second:.2f} s (medians of {len(runs)}).")


def network(layers: int) -> nn.Module:
    width = SHAPE[1]
    blocks = (
        nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()) for _ in range(layers)
    )
    model = nn.Sequential(*blocks)
    # Fitted statistics keep the signal from fading with depth.
    torch.optim.swa_utils.update_bn(batches(1), model)
    return model


def batches(count: int) -> Iterator[Tensor]:
    """Make each batch on demand, so that only ``calibrate`` can be what holds on to them."""
    return (torch.randn(SHAPE) for _ in range(count))


def stage_seconds(layers: int, count: int, folder: Path) -> dict[str, float]:
    model, example = network(layers), torch.randn(SHAPE)
    return {
        "prepare": seconds(partial(qatkit.prepare, model, example)),
        "calibrate": seconds(partial(qatkit.calibrate, model, batches(count))),
        "export": seconds(partial(qatkit.export, model, example, folder / "model.onnx")),
    }


def show_row(title: str, small: float, large: float, unit: str) -> None:
    print(f"| {title} | {small:,.1f} {unit} | {large:,.1f} {unit} | {large / small:.1f} |", flush=True)


def show_layers(layers: int, count: int, rounds: int, folder: Path) -> None:
    stage_seconds(2, 1, folder)  # Pays for imports and compilation.
    runs = [[stage_seconds(n, count, folder) for n in (layers, FACTOR * layers)] for _ in range(rounds)]
    print(f"\n| {count} batches | {layers} layers | {FACTOR * layers} layers | ratio |\n|---|--:|--:|--:|")
    for stage in runs[0][0]:
        small, large = (1e3 * statistics.median(run[index][stage] for run in runs) for index in range(2))
        show_row(stage, small, large, "ms")


def show_batches(layers: int, count: int, rounds: int) -> None:
    model = qatkit.prepare(network(layers), torch.randn(SHAPE))

    def calibrate(length: int) -> None:
        qatkit.calibrate(model, batches(length))

    calibrate(1)
    works = [partial(calibrate, length) for length in (count, FACTOR * count)]
    runs = [[seconds(work) for work in works] for _ in range(rounds)]
    print(f"\n| {layers} layers | {count} batches | {FACTOR * count} batches | ratio |\n|---|--:|--:|--:|")
    show_row("calibrate", *(1e3 * statistics.median(times) for times in zip(*runs, strict=True)), "ms")
    show_row("its peak memory", *(memory.peak_bytes(work, torch.device("cpu")) / 1e6 for work in works), "MB")


def show_export(name: str, folder: Path) -> None:
    """Run alone, this also pays for the exporter's imports, as a user's one export does."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    example = dict(AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt"))
    qatkit.prepare(model, example, "w4")
    start = time.process_time()
    elapsed = seconds(partial(qatkit.export, model, example, folder / "language_model.onnx"))
    print("\n| verified export at `w4` | time | CPU time |\n|---|--:|--:|")
    print(f"| {name} | {elapsed:.1f} s | {time.process_time() - start:.1f} s |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=("startup", "export", "layers", "batches"), help="default: all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for the export part")
    parser.add_argument("--layers", type=int, default=8, help="convolutions in the smaller model")
    parser.add_argument("--batches", type=int, default=10, help="batches in the shorter calibration")
    parser.add_argument("--rounds", type=int, default=1, help="repeats of the layers and batches parts")
    args = parser.parse_args()
    if min(args.layers, args.batches, args.rounds) < 1:
        parser.error("--layers, --batches and --rounds must be at least 1")
    report.show_setup("numba", "onnxruntime")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        parts = {
            "startup": partial(show_startup, Path(scratch)),
            "export": partial(show_export, args.model, Path(scratch)),
            "layers": partial(show_layers, args.layers, args.batches, args.rounds, Path(scratch)),
            "batches": partial(show_batches, args.layers, args.batches, args.rounds),
        }
        for name in dict.fromkeys(args.parts or parts):
            parts[name]()


if __name__ == "__main__":
    main()
