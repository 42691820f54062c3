"""The peak memory and the time of tuning one very wide or very tall layer, each in a process of its own. Linux only."""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn

import qatkit
from qatkit.tuning.rounding import adaround

LAYERS = {
    "small": (lambda: nn.Linear(64, 64), (16, 64)),
    "wide": (lambda: nn.Linear(32768, 10), (16, 32768)),
    "wider": (lambda: nn.Linear(327680, 10), (16, 327680)),
    "conv": (lambda: nn.Conv2d(4096, 8, 3, padding=1), (4, 4096, 16, 16)),
    "head": (lambda: nn.Linear(256, 50_000), (16, 256)),
    "taller": (lambda: nn.Linear(256, 500_000), (16, 256)),
}
CALLS = {
    "refine": qatkit.refine,
    "adaround": lambda model, batches: qatkit.refine(model, batches, methods="adaround"),
    "equalization": lambda model, batches: qatkit.refine(model, batches, methods="equalization"),
    "finetune": lambda model, batches: qatkit.finetune(model, batches, steps=2),
    "report": qatkit.report,
    "choose_bits": lambda model, batches: qatkit.choose_bits(model, batches, error=0.1),
}


def peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def tune(layer: str, call: str, recipe: str) -> tuple[int, float]:
    """Return the bytes of the layer's weight, and the seconds of the call."""
    make, shape = LAYERS[layer]
    model, batches = nn.Sequential(nn.GroupNorm(1, shape[1]), make()), list(torch.randn(4, *shape))
    qatkit.calibrate(qatkit.prepare(model, batches[0], recipe), batches)
    begin = time.perf_counter()
    CALLS[call](model, batches)
    return model[1].weight.nbytes, time.perf_counter() - begin


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=["wide", "conv", "head"])
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=list(CALLS))
    parser.add_argument("--recipe", default="int8")
    args = parser.parse_args()
    cases = [(layer, call) for layer in args.layers for call in args.calls]
    if len(cases) > 1:
        for layer, call in cases:
            options = ["--layers", layer, "--calls", call, "--recipe", args.recipe]
            subprocess.run([sys.executable, "-m", __spec__.name, *options], check=True)
        return
    adaround.ITERATIONS = 3  # More take no more memory.
    tune("small", cases[0][1], args.recipe)
    before = peak()
    weight, seconds = tune(*cases[0], args.recipe)
    used = peak() - before
    print(f"{', '.join(cases[0])}: {used / 1e6:,.0f} MB, {used / weight:.1f} times the weight, {seconds:.1f} s")


if __name__ == "__main__":
    main()
