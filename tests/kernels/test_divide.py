"""Division by a number gives the same bits on every device."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from qatkit import kernels
from qatkit.compat.paddle.ops.arithmetic import dequantize_by_threshold, threshold_grid
from qatkit.compat.paddle.passes.weights import bias_corrected
from qatkit.kernels import reference


class NoDivisionByNumbers(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket is torch.ops.aten.div:
            assert getattr(args[1], "device", None) == args[0].device, "CUDA would multiply by the reciprocal"
        return func(*args, **kwargs or {})


class Step(nn.Module):
    def forward(self, x):
        return kernels.divide(x, 127)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int32])
@pytest.mark.parametrize("number", [7, 127, 65535])
def test_the_division_of_other_devices_equals_the_cpus(dtype, number):
    for x in (100 * torch.randn(1000), torch.tensor(33.0)):
        torch.testing.assert_close(reference.divide(x.to(dtype), number), x.to(dtype) / number, rtol=0, atol=0)


def test_off_the_cpu_no_scale_comes_from_a_division_by_a_number():
    x, threshold = torch.empty(4, 4, device="meta"), torch.empty(4, 1, device="meta")
    with NoDivisionByNumbers():
        Step()(x)
        threshold_grid(threshold, 127, 0)
        dequantize_by_threshold(x, threshold[:, 0], 127, 0)
        bias_corrected(x, x, threshold, 127)


def test_the_compiler_cannot_rewrite_it_and_export_sees_a_plain_division():
    x, graphs = torch.empty(4, device="meta", requires_grad=True), []
    torch.compile(Step(), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(x)
    assert "qatkit.divide" in graphs[0].code
    assert "qatkit" not in torch.export.export(Step(), (x,)).graph_module.code
    x = torch.randn(4, requires_grad=True)
    torch.library.opcheck(torch.ops.qatkit.divide, (x, 127.0))
    assert torch.equal(torch.autograd.grad(torch.ops.qatkit.divide(x, 4.0).sum(), x)[0], torch.full((4,), 0.25))
