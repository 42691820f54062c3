"""Print as JSON the seconds that importing qatkit and one first use take. Meaningful only in a fresh process."""

import argparse
import importlib
import json
import time
from collections.abc import Callable
from functools import partial


def fake_quantize() -> None:
    import torch

    import qatkit

    qatkit.fake_quantize(torch.randn(64, 64, requires_grad=True), 0.02, 0, -128, 127).sum().backward()


def train(*, prepared: bool) -> None:
    import torch
    from torch import nn

    import qatkit

    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 6 * 6, 4))
    x = torch.randn(4, 3, 8, 8)
    if prepared:
        qatkit.prepare(model, x)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    model(x).square().mean().backward()
    optimizer.step()


USES: dict[str, Callable[[], None]] = {
    "fake_quantize": fake_quantize,
    "qatkit_step": partial(train, prepared=True),
    "float_step": partial(train, prepared=False),
}


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("use", choices=USES)
    use = USES[parser.parse_args().use]
    times = {name: seconds(partial(importlib.import_module, name)) for name in ("torch", "qatkit")}
    print(json.dumps(times | {"use": seconds(use)}))


if __name__ == "__main__":
    main()
