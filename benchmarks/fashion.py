"""A small depthwise-separable network on Fashion-MNIST at 4 and 2 bits: calibration, ``finetune`` and Brevitas."""

import argparse
import copy
import dataclasses
import itertools
import multiprocessing
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import qatkit
from benchmarks import fashion_brevitas, fashion_data, report
from benchmarks.metrics import accuracy
from benchmarks.running import predict

FLOAT_STEPS, BATCH = 3000, 128
BREVITAS_RATE = 5e-3  # At 2 bits, 3e-3 and 1e-2 did equally well on held-out training images, and 1e-3 worse.


def stream(folder: Path, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    images, labels = fashion_data.read(folder, "train")
    generator = torch.Generator().manual_seed(seed)
    while True:
        for chosen in torch.randperm(len(images), generator=generator).split(BATCH)[:-1]:
            yield images[chosen], labels[chosen]


def train(model: nn.Module, batches: Iterator[tuple[Tensor, Tensor]], steps: int, rate: float, decay: float) -> None:
    optimizer = torch.optim.AdamW(model.train().parameters(), rate, weight_decay=decay, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps, pct_start=0.1)
    for images, labels in itertools.islice(batches, steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        schedule.step()
    model.eval()


@torch.no_grad()
def score(model: nn.Module, folder: Path, *, exported: bool = False) -> float:
    images, labels = fashion_data.read(folder, "t10k")
    if not exported:
        return 100 * accuracy(torch.cat([model(batch) for batch in images.split(250)]), labels)
    with tempfile.TemporaryDirectory() as scratch:
        path = qatkit.export(model, images[:8], Path(scratch) / "model.onnx").path
        return 100 * accuracy(predict(path, [{"input": batch} for batch in images.split(250)]), labels)


def float_model(folder: Path, seed: int) -> nn.Sequential:
    torch.manual_seed(seed)
    model = fashion_data.network()
    train(model, stream(folder, seed), FLOAT_STEPS, 2e-2, 0.05)
    return model


def contest(folder: Path, steps: int, model: nn.Sequential, seed: int, bits: int) -> dict[str, float]:
    """Every rival starts from ``model``, and gets the same batches and number of steps."""
    batches = partial(stream, folder, 100 + seed)
    calibration = [images for images, _ in itertools.islice(batches(), 8)]
    recipe = dataclasses.replace(qatkit.Recipe.named("w4a4"), weight=qatkit.Format(bits=bits, range="learned"))
    scores = {"float": score(model, folder)}
    for name, dampening in (("finetune", 0.0), ("finetune, dampening=0.2", 0.2)):
        ours = qatkit.prepare(copy.deepcopy(model), calibration[0], dataclasses.replace(recipe, dampening=dampening))
        qatkit.calibrate(ours, calibration)
        if not dampening:
            scores["calibration alone"] = score(ours, folder, exported=True)
        scores[name] = score(qatkit.finetune(ours, batches(), steps=steps), folder, exported=True)
    theirs = fashion_brevitas.quantized(model, bits, calibration)
    train(theirs, batches(), steps, BREVITAS_RATE, 0.0)
    return scores | {"Brevitas": score(theirs, folder)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with Fashion-MNIST's four .gz files")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    if not (args.data / "t10k-images-idx3-ubyte.gz").is_file():
        parser.error(f"there is no t10k-images-idx3-ubyte.gz in {args.data}")
    report.show_setup("onnxruntime", "brevitas")
    # A network this small uses cores better as one process on each.
    with multiprocessing.get_context("spawn").Pool(torch.get_num_threads(), torch.set_num_threads, (1,)) as pool:
        models = pool.map(partial(float_model, args.data), range(args.seeds), 1)
        jobs = [(model, seed, bits) for bits in (4, 2) for seed, model in enumerate(models)]
        results = pool.starmap(partial(contest, args.data, args.steps), jobs, 1)
    for bits, runs in ((4, results[: args.seeds]), (2, results[args.seeds :])):
        for name in runs[0]:
            scores = [run[name] for run in runs]
            report.show(
                f"w{bits}a4, {name}", f"{statistics.mean(scores):.2f}% ({', '.join(f'{s:.2f}' for s in scores)})"
            )
    report.show_elapsed()


if __name__ == "__main__":
    main()
