"""The demo's task: the bundled handwritten digits, a network for them, and its training loop."""

import gzip
from importlib import resources
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qatkit.progress import track

BATCH_SIZE = 32


class Digits(NamedTuple):
    """Images of shape [N, 1, 8, 8] with values from 0 to 1, and their labels."""

    images: Tensor
    labels: Tensor


def load_digits() -> tuple[Digits, Digits]:
    """Return a fixed split: two thirds to train on, and one third to score."""
    packed = (resources.files("qatkit.cli") / "data" / "digits.csv.gz").read_bytes()
    rows = torch.from_numpy(np.loadtxt(gzip.decompress(packed).decode().splitlines(), delimiter=",", dtype=np.int64))
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    train, test = (
        Digits(part[:, :-1].reshape(-1, 1, 8, 8) / 16, part[:, -1]) for part in rows.tensor_split([len(rows) * 2 // 3])
    )
    return train, test


def network() -> nn.Module:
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


def train(model: nn.Module, data: Digits, *, epochs: int, learning_rate: float, description: str) -> None:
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
