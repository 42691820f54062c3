"""Time of a prepared model's forward in eval, beside the float model's. Calibration, tuning and scoring all run it."""

import argparse
import copy
from functools import partial

import torch

from benchmarks import report, workloads
from benchmarks.rivals import RIVALS
from qatkit.jobs.scoring.sessions import median_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=workloads.TITLES, default=["resnet18", "distilbert"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    report.show_setup()
    for name in args.models:
        workload = workloads.build(name, batch=16, size=224, tokens=64, device=torch.device("cpu"))
        prepared = RIVALS["qatkit"].prepare(workload._replace(model=copy.deepcopy(workload.model)))
        models = {"float": workload.model.eval(), "qatkit": prepared.eval()}
        with torch.no_grad():
            forwards = {rival: partial(model, workload.inputs) for rival, model in models.items()}
            floats, ours = median_seconds(forwards, rounds=args.rounds, calls=2).values()
        report.show(workloads.TITLES[name], f"float {floats:.3f} s, qatkit {ours:.3f} s: {ours / floats:.2f}")


if __name__ == "__main__":
    main()
