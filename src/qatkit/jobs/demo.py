"""The demo's work: small networks are trained on the bundled handwritten digits, quantized and measured."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import qatkit
from qatkit.jobs.scoring.sessions import export_float, median_seconds, open_session
from qatkit.jobs.tasks.measures import Scores
from qatkit.support.files import publish_all, scratch
from qatkit.support.progress import track

BATCH_SIZE, TIMED_BATCH, SEEDS = 32, 256, 3
TWO_BITS = qatkit.Recipe(weight=qatkit.Format(bits=2, range="learned"), edge_bits=8)
FLOAT, INT8, ROUNDED, TRAINED = "float", "int8, rounded", "2-bit weights, rounded", "2-bit weights, trained"
FILES = {FLOAT: "float.onnx", INT8: "int8.onnx", TRAINED: "w2a8.onnx"}


class Digits(NamedTuple):
    """Images of shape [N, 1, 8, 8] with values from 0 to 1, and their labels."""

    images: Tensor
    labels: Tensor


class DemoResults(NamedTuple):
    """``accuracies`` has each model's by seed. ``files`` and the 2-bit ``export`` are the first seed's."""

    accuracies: dict[str, list[float]]
    files: dict[str, Scores]
    samples: int
    export: qatkit.ExportResult


def run(folder: Path | None, say: Callable[[str], None]) -> DemoResults:
    """Keep the files in ``folder``."""
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
    with scratch(folder) as staged:
        results = _run(staged, say)
        if folder is not None:
            publish_all(staged, folder / FILES[INT8])
    return results


def _run(folder: Path, say: Callable[[str], None]) -> DemoResults:
    train, test = load_digits()
    runs = []
    for seed in range(SEEDS):
        say(f"Seed {seed + 1} of {SEEDS}: training on {len(train.labels):,} handwritten digits, then at 2 bits")
        torch.manual_seed(seed)
        runs.append(_models(train))
    with torch.no_grad():
        accuracies = {
            name: [float((models[name](test.images).argmax(1) == test.labels).float().mean()) for models in runs]
            for name in runs[0]
        }

    say("Exporting and verifying the first seed's models")
    files, example = {name: folder / file for name, file in FILES.items()}, train.images[:BATCH_SIZE]
    export_float(runs[0][FLOAT], {"input": example}, files[FLOAT])
    exports = {name: qatkit.export(runs[0][name], example, files[name]) for name in (INT8, TRAINED)}
    rivals = {name: partial(open_session(path), {"input": test.images[:TIMED_BATCH]}) for name, path in files.items()}
    seconds = median_seconds(rivals, rounds=25)
    scores = {name: {"size": path.stat().st_size, "latency_ms": 1e3 * seconds[name]} for name, path in files.items()}
    return DemoResults(accuracies, scores, len(test.labels), exports[TRAINED])


def _models(data: Digits) -> dict[str, nn.Module]:
    model = _network()
    _train(model, data, epochs=8, learning_rate=5e-3, description="Training")
    models = {FLOAT: model}
    for name, recipe in ((INT8, qatkit.Recipe()), (ROUNDED, TWO_BITS)):
        models[name] = qatkit.prepare(copy.deepcopy(model), data.images[:BATCH_SIZE], recipe)
        qatkit.calibrate(models[name], data.images.split(256))
    models[TRAINED] = copy.deepcopy(models[ROUNDED])
    _train(models[TRAINED], data, epochs=5, learning_rate=2e-3, description="Training at 2 bits")
    return models


def load_digits() -> tuple[Digits, Digits]:
    """Return a fixed split: two thirds to train on, and one third to score."""
    rows = torch.from_numpy(np.loadtxt(Path(__file__).parent / "data/digits.csv.gz", delimiter=",", dtype=np.int64))
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    train, test = (
        Digits(part[:, :-1].reshape(-1, 1, 8, 8) / 16, part[:, -1]) for part in rows.tensor_split([len(rows) * 2 // 3])
    )
    return train, test


def _network() -> nn.Module:
    def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

    return nn.Sequential(
        block(1, 32),
        block(32, 64, stride=2),
        block(64, 64),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )


def _train(model: nn.Module, data: Digits, *, epochs: int, learning_rate: float, description: str) -> None:
    """An ordinary loop, the same for the float model and the prepared one. It leaves the model in eval mode."""
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(data.labels)).split(BATCH_SIZE)]
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, total_steps=len(batches))
    model.train()
    for batch in track(batches, description):
        optimizer.zero_grad()
        F.cross_entropy(model(data.images[batch]), data.labels[batch]).backward()
        optimizer.step()
        schedule.step()
    model.eval()
