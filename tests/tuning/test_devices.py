"""A model on two devices without float64, as ``device_map`` spreads one."""

import pytest
import torch
from torch import nn

import qatkit
from qatkit.run.engine import engine_of
from qatkit.tuning import refinement
from qatkit.tuning.refinement import METHODS
from qatkit.tuning.rounding import adaround
from qatkit.tuning.smoothing import pairs
from tests.devices import CPU, FIRST, SECOND, Devices, Remote
from tests.support import calibrated, snr


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 8)
        self.first.weight.data[0] *= 30  # For equalization to have work.
        self.second.weight.data[:, 0] /= 30
        self.second.weight.data[::2, ::3] = 0

    def forward(self, x):
        hidden = self.first(x)
        return self.second(hidden.to(self.second.weight.device))


def spread(model):
    quantizers = engine_of(model).quantizers
    for device, name in ((FIRST, "first"), (SECOND, "second")):
        for module in (getattr(model, name), *(q for key, q in quantizers.items() if key.startswith(name))):
            for key, tensor in (*module.named_parameters(), *module.named_buffers()):
                moved = Remote(tensor.detach(), device)
                setattr(module, key, nn.Parameter(moved) if isinstance(tensor, nn.Parameter) else moved)
    return model


@pytest.mark.parametrize(
    "call",
    [
        lambda model, batches: qatkit.refine(model, batches, methods=set(METHODS) - {"equalization"}),
        lambda model, batches: qatkit.refine(model, batches, methods="equalization"),
        lambda model, batches: qatkit.finetune(model, batches, steps=2),
        qatkit.report,
    ],
    ids=["refine", "equalization", "finetune", "report"],
)
@pytest.mark.slow
def test_each_tensor_is_worked_on_where_it_is(call, monkeypatch):
    tensor, adam = torch.tensor, torch.optim.Adam
    monkeypatch.setattr(torch, "tensor", lambda data, device=CPU, **options: tensor(data, **options).to(device))
    monkeypatch.setattr(torch.optim, "Adam", lambda *args, fused, **options: adam(*args, **options))
    monkeypatch.setattr(pairs, "_is_plain", lambda _: True)
    monkeypatch.setattr(refinement, "set_ranges", lambda *_: None)
    monkeypatch.setattr(adaround, "ITERATIONS", 2)
    x, results = torch.randn(64, 16), []
    for place in (lambda model: model, spread):
        torch.manual_seed(1)
        model = place(calibrated(Net().eval(), x, "w4a8"))
        with Devices():
            call(model, [x])
            results.append(model(x.to(model.first.weight.device)).detach().cpu())
    assert snr(*results) > 60
