import pytest
import torch

from qatkit import ops

ONES = torch.ones(3)
CALLS = {
    "CorrectionMul": lambda x, k: ops.CorrectionMul(channel_axis=1)(x, k, 2 * ONES),
    "BatchNormFold2": lambda x, k: ops.BatchNormFold2(freeze_bn=5)(x, *(k + i for i in range(6)), torch.zeros(1).int()),
    "MinMaxVars": lambda x, k: ops.FakeQuantWithMinMaxVars()(x, -k[:1], k[1:2]),
    "dequantize": lambda x, k: ops.fake_dequantize_max_abs(x, k[:1].detach(), max_range=127.0),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_operators_with_their_own_backward_keep_their_gradients_when_compiled(name):
    inputs = torch.randn(4, 3, 2, 2, requires_grad=True), (ONES + torch.rand(3)).requires_grad_()
    results = [call(*inputs) for call in (CALLS[name], torch.compile(CALLS[name], fullgraph=True, backend="aot_eager"))]
    eager, compiled = (torch.autograd.grad(y.sum(), inputs, materialize_grads=True) for y in results)
    assert eager[0].any()
    torch.testing.assert_close(compiled, eager)
