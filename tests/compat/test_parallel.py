"""Two ranks against one ``QuantizedLinear``. The test runs this file once per rank."""

import copy
import itertools
import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from qatkit import nn as qnn

TYPES = [
    ("abs_max", "abs_max"),
    ("moving_average_abs_max", "moving_average_abs_max"),
    ("channel_wise_abs_max", "moving_average_abs_max"),
    ("lsq_weight", "lsq_act"),
    ("channel_wise_lsq_weight", "lsq_act"),
]


def compare(rank, group, types, column, sliced):
    def own(values, axis, split=True):
        return values.chunk(2, axis)[rank] if split else values

    def own_parameter(name, values):
        if name == "weight":
            return own(values, 0 if column else 1)
        per_output = name == "bias" or (name in ("weight_quantizer.s", "weight_quantizer.scale") and values.numel() > 1)
        return own(values, 0, column and per_output)

    full, shard = nn.Linear(8, 6), nn.Linear(8, 3) if column else nn.Linear(4, 6)
    shard.load_state_dict({name: own_parameter(name, values) for name, values in full.state_dict().items()})
    whole = qnn.QuantizedLinear(full, 4, 6, 0.8, *types)
    if column:
        part = qnn.QuantizedColumnParallelLinear(shard, 4, 6, 0.8, *types, group=group, gather_output=not sliced)
    else:
        part = qnn.QuantizedRowParallelLinear(shard, 4, 6, 0.8, *types, group=group, input_is_parallel=sliced)
    part = copy.deepcopy(part)
    sliced_input, sliced_output = sliced and not column, sliced and column
    for training in (True, True, False):
        x, g = torch.randn(2, 5, 8, requires_grad=True), torch.randn(2, 5, 6)
        local = own(x.detach(), -1, sliced_input).clone().requires_grad_()
        expected, found = whole.train(training)(x), part.train(training)(local)
        expected.backward(g)
        found.backward(own(g, -1, sliced_output))
        torch.testing.assert_close(found, own(expected, -1, sliced_output))
        torch.testing.assert_close(local.grad, own(x.grad, -1, sliced_input))
        for name, values in whole.state_dict().items():
            torch.testing.assert_close(part.state_dict()[name], own_parameter(name, values))
        for name, parameter in whole.named_parameters():
            torch.testing.assert_close(part.get_parameter(name).grad, own_parameter(name, parameter.grad))


def run_rank(rank, path):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", store=dist.FileStore(path, 2), rank=rank, world_size=2, timeout=timedelta(minutes=2)
    )
    pair, alone = dist.new_group([0, 1]), [dist.new_group([member]) for member in range(2)][rank]
    for types, column, sliced in itertools.product(TYPES, (True, False), (True, False)):
        compare(rank, pair if sliced else None, types, column, sliced)
    for group, expected in ((None, 2), (alone, rank + 1)):
        observer = qnn.MovingAverageAbsMaxScale(reduce_type="max", group=group)
        observer(torch.tensor([rank + 1.0]))
        assert observer.scale == expected
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_equal_one_layer(tmp_path):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [subprocess.Popen([sys.executable, __file__, rank, str(tmp_path / "store")], env=env) for rank in "01"]
    try:
        assert [process.wait(timeout=300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
