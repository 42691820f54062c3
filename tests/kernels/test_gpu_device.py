"""What only a real GPU can show."""

import copy

import pytest
import torch
from torch import nn

import qatkit
from qatkit import kernels
from qatkit.kernels import Grid, dispatch, reference
from tests.support import ConvNet

pytest.importorskip("triton")
pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize("recipe", ["int8", "w4a8", "w4a4", "w4"])
def test_a_training_step_never_waits_for_the_device(recipe):
    convolutions = (nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU6())
    model = nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)).cuda()
    x = torch.randn(4, 3, 16, 16, device="cuda")
    assert dispatch.backend_for(x) is not reference
    optimizer = torch.optim.SGD(qatkit.prepare(model, x, recipe).parameters(), lr=0.01)
    try:
        for mode in ("default", "error", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("recipe", ["int8", "w4a4"])
def test_a_cuda_graph_replays_a_step(recipe):
    x = torch.randn(4, 3, 12, 12, device="cuda")
    eager = qatkit.prepare(ConvNet().cuda(), x, recipe)
    replayed, graph, stream = copy.deepcopy(eager), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step(model):
        model.zero_grad()
        model(x).square().mean().backward()

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for model in [eager, replayed] * 3:
            step(model)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        step(replayed)
    for _ in range(2):
        x.mul_(1.5)
        graph.replay()
        step(eager)
    torch.testing.assert_close(dict(replayed.named_buffers()), dict(eager.named_buffers()))
    torch.testing.assert_close(replayed.head.weight.grad, eager.head.weight.grad)


def test_sums_are_the_same_in_every_run():
    x, g = torch.randn(2, 16, 64, 56, 56, device="cuda")
    grid = Grid(torch.full((64, 1, 1), 0.1, device="cuda"), None, -8, 7)
    first = kernels.gradients(g, x, grid)
    for _ in range(5):
        assert all(map(torch.equal, kernels.gradients(g, x, grid), first))


def test_offsets_reach_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 6 << 30:
        pytest.skip("needs 6 GiB of GPU memory")
    x = torch.zeros(2**31 + 4096, dtype=torch.bfloat16, device="cuda")
    tail = x[-8192:].normal_().cpu()
    grid, seen = Grid(torch.tensor(0.125), None, -8, 7), torch.zeros(3, device="cuda")
    kernels.fake_quantize(x, grid.map(torch.Tensor.cuda), inplace=True, seen=seen)
    assert torch.equal(x[-8192:].cpu(), reference.quantize(tail, grid).values)
    assert seen.tolist() == [tail.min().item(), tail.max().item(), 0]


def test_kernels_run_on_the_tensors_own_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x, grid = torch.randn(5000), Grid(torch.tensor(0.125), None, -8, 7)
    found = kernels.fake_quantize(x.cuda(1), grid.map(lambda field: field.cuda(1)))
    assert torch.equal(found.cpu(), reference.quantize(x, grid).values)
