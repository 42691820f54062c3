"""Tiny models and checks that several test files share."""

import contextlib
import copy
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qatkit
from qatkit.deploy.runtimes import ort

needs_integer_kernels = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs x86 with AVX2"
)


class Block(nn.Module):
    """A residual block in torchvision's style: one ReLU module used twice, and work done in place."""

    def __init__(self, width=8):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x
        return self.relu(out)


class ConvNet(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU6(), nn.MaxPool2d(2))
        self.blocks = nn.Sequential(block(), block())
        self.head = nn.Linear(8, 5)
        with torch.no_grad():
            for norm in (module for module in self.modules() if isinstance(module, nn.BatchNorm2d)):
                norm.weight.uniform_(0.5, 1.5)
                norm.bias.normal_(0, 0.3)
                norm.running_mean.normal_(0, 0.2)
                norm.running_var.uniform_(0.3, 1.0)

    def forward(self, x):
        return self.head(F.adaptive_avg_pool2d(self.blocks(self.stem(x)), 1).flatten(1))

    def predict(self, x):
        return self(x).argmax(1)


class TextNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 32)
        self.q, self.k, self.v = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32)
        self.head = nn.Linear(32, 4)

    def forward(self, ids, mask, double=False):
        x = self.embed(ids)
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        scores = self.q(x) @ self.k(x).transpose(1, 2) + (1.0 - mask[:, None, :]) * torch.finfo(x.dtype).min
        x = x + scores.softmax(-1) @ self.v(x)
        return {"logits": self.head(x[:, 0]) * (2 if double else 1), "hidden": x}


class Net(nn.Module):
    """A model with these parts, whose forward is ``function(self, x)``."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def images(count=4):
    return torch.randn(count, 3, 12, 12)


def text(count=3, length=7):
    mask = torch.ones(count, length)
    mask[0, length // 2 + 1 :] = 0
    return {"ids": torch.randint(50, (count, length)), "mask": mask}


def calibrated(model, example, *args, **kwargs):
    qatkit.prepare(model, example, *args, **kwargs)
    qatkit.calibrate(model, [example])
    return model


def snr(expected, found):
    expected, found = torch.as_tensor(expected).detach().double(), torch.as_tensor(found).detach().double()
    return 10 * torch.log10(expected.square().sum() / (expected - found).square().sum()).item()


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def assert_same_state(model, before):
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def scales(model):
    return {name: quantizer.scale for name, quantizer in qatkit.quantizers(model).items()}


def run_file(path, **feeds):
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    return [torch.from_numpy(out) for out in session.run(None, {k: v.numpy() for k, v in feeds.items()})]


@torch.no_grad()
def output(model, *inputs):
    return model.eval()(*inputs)


def assert_ships(model, example, folder, *others):
    """Export, and compare the file with the model on the example and on other inputs."""
    result = qatkit.export(model, example, folder / "model.onnx")
    for x in (example, *others):
        assert snr(output(model, x), run_file(result.path, **{next(iter(result.inputs)): x})[0]) > 35
    return result


def runtime_ops(path):
    """Count the ops of the graph that ONNX Runtime makes of a file."""
    return Counter(node.op_type for node in ort.optimized_graph(path, path.parent).node)


def torchrun(ranks, *arguments):
    """Run from the repository's root, with gloo on the loopback interface."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *launcher, *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[1], env=env, capture_output=True, text=True, timeout=500)


@contextlib.contextmanager
def file_size_limit(size):
    """Make writes fail as on a full disk, in native code too."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
