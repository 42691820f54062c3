"""What the two shortcuts that rest on reference counts save in a whole training step.

The variants take turns on one model, in a new order in each round.
"""

import argparse
import contextlib
import random
import statistics
import time
from unittest import mock

import torch

from benchmarks import workloads
from benchmarks.rivals import RIVALS
from benchmarks.training import Trainer
from qatkit.kernels import ownership
from qatkit.kernels.cpu import memory

NO_OVERWRITING = [(ownership, "_WORTH_OVERWRITING", 1 << 62)]
NO_POOL = [(memory, "_POOL_BYTES", 0), (memory, "_SCRATCH_BYTES", 0)]
VARIANTS = {"both": [], "no overwriting": NO_OVERWRITING, "no pool": NO_POOL, "neither": NO_OVERWRITING + NO_POOL}


def timed(trainer: Trainer, settings: list[tuple[object, str, int]]) -> float:
    with contextlib.ExitStack() as stack:
        for setting in settings:
            stack.enter_context(mock.patch.object(*setting))
        begin = time.perf_counter()
        trainer.step()
        return time.perf_counter() - begin


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=workloads.TITLES, default=["resnet18", "mobilenet_v2"])
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    torch.set_num_threads(2)
    for name in args.models:
        workload = workloads.build(name, batch=16, size=224, tokens=64, device=torch.device("cpu"))
        trainer, times = Trainer(RIVALS["qatkit"].prepare(workload), workload), {variant: [] for variant in VARIANTS}
        trainer.step()
        for _ in range(args.rounds):
            for variant in random.sample(list(VARIANTS), len(VARIANTS)):
                times[variant].append(timed(trainer, VARIANTS[variant]))
        medians = {variant: statistics.median(found) for variant, found in times.items()}
        ratios = ", ".join(f"{variant} {seconds / medians['both']:.3f}" for variant, seconds in medians.items())
        print(f"{workloads.TITLES[name]}, {medians['both']:.2f} s: {ratios}")


if __name__ == "__main__":
    main()
