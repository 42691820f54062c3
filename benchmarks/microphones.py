"""File sizes and arenas of keyword spotters with random weights: ``python -m benchmarks.microphones [TARGET ...]``."""

import sys
import tempfile
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

import qatkit
from qatkit.targets import TARGETS

FRAMES, WORDS = 49, 12


class Recurrent(nn.Module):
    def __init__(self, kind: type[nn.LSTM | nn.GRU]) -> None:
        super().__init__()
        self.layer, self.head = kind(40, 64, batch_first=True), nn.Linear(64, WORDS)

    def forward(self, frames: Tensor) -> Tensor:
        return self.head(self.layer(frames)[0][:, -1])


def ds_cnn() -> nn.Module:
    convolutions = [nn.Conv2d(1, 64, (10, 4), 2, (5, 1))]
    for _ in range(4):
        convolutions += nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.Conv2d(64, 64, 1)
    blocks = (nn.Sequential(convolution, nn.BatchNorm2d(64), nn.ReLU()) for convolution in convolutions)
    return nn.Sequential(*blocks, nn.AvgPool2d((25, 5)), nn.Flatten(), nn.Linear(64, WORDS))


def main() -> None:
    warnings.simplefilter("ignore", qatkit.QuantizationWarning)
    print("| model | target | file, bytes | of float | arena, bytes |\n|---|---|---|---|---|")
    for target in sys.argv[1:] or ("litert-micro", "executorch", "qnn"):
        torch.manual_seed(0)
        models = {"DS-CNN": ds_cnn(), "LSTM": Recurrent(nn.LSTM), "GRU": Recurrent(nn.GRU)}
        for name, model in models.items():
            batch = torch.randn(32, 1, FRAMES, 10) if name == "DS-CNN" else torch.randn(32, FRAMES, 40)
            qatkit.calibrate(qatkit.prepare(model.eval(), batch[:1], target=target), [batch])
            with tempfile.TemporaryDirectory() as folder:
                result = qatkit.export(model, batch[:1], Path(folder, f"model{TARGETS[target].suffix}"))
            ratio = result.size / result.float_size
            print(f"| {name} | {target} | {result.size} | {ratio:.2f} | {result.arena_size or ''} |", flush=True)


if __name__ == "__main__":
    main()
