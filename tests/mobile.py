"""Tiny networks with the ops of mobile ones and of detectors."""

import torch
import torch.nn.functional as F
from torch import nn


def block(inputs, outputs, activation, size=3, **options):
    convolution = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False, **options)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation)


class Gated(nn.Module):
    """Hardswish, squeeze-excite, SiLU, a sum, a concatenation, a batch norm by itself, pools and resizing."""

    def __init__(self):
        super().__init__()
        self.stem = block(3, 8, nn.Hardswish(inplace=True), stride=2)
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
        self.depthwise = block(8, 8, nn.SiLU(inplace=True), groups=8)
        self.left, self.right = block(8, 4, nn.ReLU6(), 1), block(8, 4, nn.LeakyReLU())
        self.norm, self.head = nn.BatchNorm2d(8), nn.Linear(8, 5)
        nn.init.uniform_(self.norm.weight, -1, 1)
        nn.init.normal_(self.norm.bias, 0.2, 0.1)

    def forward(self, x):
        x = self.stem((x - 0.5) / 0.25)
        x = x * self.gate(x)
        x = x + self.depthwise(x)
        x = F.relu(self.norm(torch.cat([self.left(x), self.right(x)], 1)))
        x = F.interpolate(F.avg_pool2d(F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 3, 1), 2), scale_factor=2, mode="bilinear")
        return self.head(x.mean((2, 3))).softmax(-1)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.position = nn.Conv2d(3, 16, 4, 4), nn.Parameter(torch.randn(1, 16, 16))
        self.norm, self.qkv, self.head = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 5)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2) + self.position
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4).unbind()
        x = x + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return self.head(F.gelu(x)[:, 0])


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.boxes, self.scores = (nn.ModuleList(nn.Conv2d(8, n, 1) for _ in range(2)) for n in (4, 3))

    def forward(self, levels):
        def joined(layers):
            return torch.cat([layer(x).flatten(2) for layer, x in zip(layers, levels, strict=True)], 2)

        return {"boxes": joined(self.boxes), "scores": joined(self.scores)}


class Detector(nn.Module):
    """Returns boxes in pixels beside their scores: all of them, or those that it ``picks``."""

    def __init__(self, picks=False):
        super().__init__()
        self.first, self.second, self.head = block(3, 8, nn.ReLU(), stride=2), block(8, 8, nn.ReLU(), stride=2), Heads()
        self.picks = picks

    def forward(self, images):
        maps = self.head([x := self.first(images), self.second(x)])
        found = torch.cat([maps["boxes"].exp() * 320, maps["scores"].sigmoid()], 1)
        if not self.picks:
            return found
        kept = found[0].T[found[0, 4] > 0.5]
        return kept[: int(kept[:, 4].sum())]


def pictures(count=1):
    return torch.rand(count, 3, 16, 16)
