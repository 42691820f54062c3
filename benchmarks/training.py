"""Time and memory of one eager training step: float, qatkit and its peers, taking turns in one run.

The peers come from ``pip install --group peers``. Peak memory is the model's parameters and buffers plus the most that
a step adds to them in PyTorch's allocator.
"""

import argparse
import copy
import gc
import json
import sys
import time
from dataclasses import asdict
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks import devices, memory, workloads
from benchmarks.rivals import RIVALS, Rival
from benchmarks.training_results import Result, plot, table
from benchmarks.workloads import Workload
from qatkit.support.errors import first_line


class Trainer:
    def __init__(self, model: nn.Module, workload: Workload) -> None:
        self.model, self.inputs, self.labels = model, workload.inputs, workload.labels
        # NNCF keeps bit widths in integer parameters.
        self.optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1e-5)

    def loss(self) -> Tensor:
        return nn.functional.cross_entropy(self.model(self.inputs), self.labels)

    def step(self) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.loss()
        loss.backward()
        self.optimizer.step()
        return loss.detach()


def start(rival: Rival, workload: Workload, result: Result) -> Trainer | None:
    """Prepare a copy of the model and take the untimed first two steps. A peer's failure goes into ``result``."""
    if not installed(rival.package):
        result.failure = "not installed"
        return None
    stage = "prepare"
    try:
        trainer = Trainer(rival.prepare(workload._replace(model=copy.deepcopy(workload.model))), workload)
        stage = "training"
        if not (trainer.step() + trainer.step()).isfinite():
            raise FloatingPointError("the loss is not finite")
    except Exception as error:
        if rival is RIVALS["float"] or rival.package == "qatkit":
            raise
        result.failure, result.detail = f"{stage} failed", f"{type(error).__name__}: {first_line(error)[:200]}"
        return None
    return trainer


def installed(package: str) -> bool:
    return package in sys.modules or find_spec(package) is not None


def measure(title: str, workload: Workload, names: list[str], rounds: int) -> list[Result]:
    device = workload.inputs.device
    results = {name: Result(title, RIVALS[name].title) for name in names}
    trainers: dict[str, Trainer] = {}
    for name, result in results.items():
        print(f"{title}: setting up {result.rival}", file=sys.stderr)
        if trainer := start(RIVALS[name], workload, result):
            trainers[name] = trainer
    for name, trainer in trainers.items():
        trainer.optimizer.zero_grad()
        results[name].peak_bytes = memory.peak_bytes(trainer.step, device) + memory.state_bytes(trainer.model)
    gc.collect()
    # A GPU's steps are short, and the host may queue the next while one runs.
    steps = 10 if device.type == "cuda" or title in workloads.SMALL.values() else 1
    for index in range(rounds):
        print(f"{title}: round {index + 1} of {rounds}", file=sys.stderr)
        for name, trainer in trainers.items():
            if steps > 1:
                devices.finish(trainer.step, device)
            begin = time.perf_counter()
            devices.finish(trainer.step, device, steps)
            results[name].samples.append((time.perf_counter() - begin) / steps)
    for name, trainer in trainers.items():
        results[name].saved_bytes = memory.saved_bytes(trainer.model, trainer.loss)
        results[name].compare(results["float"])
    return list(results.values())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=workloads.TITLES, default=list(workloads.TITLES))
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=list(RIVALS), help="float always runs")
    parser.add_argument("--rounds", type=int, default=4, help="timed turns of each rival")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--size", type=int, default=224, help="side of an image in pixels")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--threads", type=int, default=2)
    devices.add_argument(parser)
    parser.add_argument("--output", type=Path, help="folder for training.md, training.json and training.png")
    args = parser.parse_args()
    for name, least in {"rounds": 1, "batch": 2, "size": 1, "tokens": 1, "threads": 1}.items():
        if getattr(args, name) < least:
            parser.error(f"--{name} must be at least {least}")
    if args.output and not installed("matplotlib"):
        parser.error("--output needs matplotlib; run pip install --group peers")
    return args


def main() -> None:
    args = parse_arguments()
    if args.output:
        args.output.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(args.threads)
    names = list(dict.fromkeys(["float", *args.rivals]))
    shape = {"batch": args.batch, "size": args.size, "tokens": args.tokens}
    results: list[Result] = []
    for model in dict.fromkeys(args.models):
        workload = workloads.build(model, **shape, device=args.device)
        results += measure(workloads.TITLES[model], workload, names, args.rounds)

    hardware = devices.describe(args.device)
    versions = {
        RIVALS[name].package: version(RIVALS[name].package) for name in names if installed(RIVALS[name].package)
    }
    caption = f"{hardware}; batch {args.batch}, {args.size} px, {args.tokens} tokens; median of {args.rounds} rounds"
    text = f"{caption}; {', '.join(f'{name} {number}' for name, number in versions.items())}\n\n{table(results)}\n"
    print(text, end="")
    if args.output:
        record = {"hardware": hardware, **shape, "versions": versions, "results": [asdict(row) for row in results]}
        (args.output / "training.md").write_text(text)
        (args.output / "training.json").write_text(json.dumps(record, indent=2) + "\n")
        plot(results, caption, args.output / "training.png")


if __name__ == "__main__":
    main()
