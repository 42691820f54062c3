"""Fashion-MNIST, and a small depthwise-separable network for it."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

BLOCKS = ((64, 2), (128, 2), (256, 1))
"""The output channels and the stride of each depthwise-separable block."""


def read(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    """Return the images, in [0, 1], and the labels of ``"train"`` or ``"t10k"``."""
    images, labels = (
        np.frombuffer(gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=offset)
        for name, offset in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return torch.from_numpy(images / np.float32(255)).view(-1, 1, 28, 28), torch.from_numpy(labels.astype(np.int64))


def network() -> nn.Sequential:
    def layer(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]

    width, layers = 32, layer(1, 32, 3, 2)
    for outputs, stride in BLOCKS:
        layers += [*layer(width, width, 3, stride, width), *layer(width, outputs, 1)]
        width = outputs
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))
    return model.to(memory_format=torch.channels_last)


def gated_network() -> nn.Sequential:
    """Return MobileNetV3's kind of blocks, with hardswish, squeeze-excite and sums."""
    from torchvision.models.mobilenetv3 import InvertedResidual, InvertedResidualConfig

    def block(inputs: int, wide: int, outputs: int, stride: int) -> nn.Module:
        return InvertedResidual(
            InvertedResidualConfig(inputs, 3, wide, outputs, True, "HS", stride, 1, 1.0), nn.BatchNorm2d
        )

    def layer(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
        return [
            nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
            nn.BatchNorm2d(outputs),
            nn.Hardswish(),
        ]

    blocks = block(16, 32, 24, 2), block(24, 64, 24, 1), block(24, 64, 48, 2), block(48, 128, 48, 1)
    model = nn.Sequential(
        *layer(1, 16, 3, 2), *blocks, *layer(48, 128, 1, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
    )
    return model.to(memory_format=torch.channels_last)
