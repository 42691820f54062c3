"""The demo's work: a small network is trained on the bundled handwritten digits, quantized and measured."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import qatkit
from qatkit.files import publish_all, scratch
from qatkit.jobs import sessions
from qatkit.jobs.scoring import Score
from qatkit.jobs.sessions import export_float
from qatkit.progress import track

BATCH_SIZE, TIMED_BATCH = 32, 64


class Digits(NamedTuple):
    """Images of shape [N, 1, 8, 8] with values from 0 to 1, and their labels."""

    images: Tensor
    labels: Tensor


def run(folder: Path | None, say: Callable[[str], None]) -> tuple[dict[str, Score], int, qatkit.ExportResult]:
    """Return the scores by model, how many digits they are on, and the export. Keep the two files in ``folder``."""
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
    with scratch(folder) as staged:
        results = _run(Path(staged), say)
        if folder is not None:
            publish_all(Path(staged), folder / "int8.onnx")
    return results


def _run(folder: Path, say: Callable[[str], None]) -> tuple[dict[str, Score], int, qatkit.ExportResult]:
    torch.manual_seed(0)
    train, test = load_digits()
    example = train.images[:BATCH_SIZE]
    files = {"float": folder / "float.onnx", "int8": folder / "int8.onnx"}

    say(f"1/4 Training in float on {len(train.labels):,} handwritten digits")
    model = _network()
    _train(model, train, epochs=6, learning_rate=3e-3, description="Training")
    export_float(model, {"input": example}, files["float"])

    say("2/4 Preparing and calibrating")
    qatkit.prepare(model, example)
    qatkit.calibrate(model, train.images.split(BATCH_SIZE))
    with torch.no_grad():
        logits = {"calibrated": model(test.images)}

    say("3/4 Fine-tuning with quantization")
    _train(model, train, epochs=2, learning_rate=2e-4, description="Fine-tuning")

    say("4/4 Exporting and verifying")
    export = qatkit.export(model, example, files["int8"])
    logits |= {name: sessions.predict(path, [{"input": test.images}]) for name, path in files.items()}
    sizes = {name: path.stat().st_size for name, path in files.items()}
    seconds = sessions.latencies(files, {"input": test.images[:TIMED_BATCH]}, rounds=25)

    def score(name: str) -> Score:
        accuracy = float((logits[name].argmax(1) == test.labels).float().mean())
        return Score(accuracy=accuracy, size=sizes.get(name, 0), latency_ms=1e3 * seconds.get(name, 0))

    scores = {"float": score("float"), "int8, calibrated only": score("calibrated"), "int8, fine-tuned": score("int8")}
    return scores, len(test.labels), export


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
        block(32, 128, stride=2),
        block(128, 256),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(256, 10),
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
