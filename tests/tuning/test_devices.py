"""A model on two devices without float64, as ``device_map`` spreads one. CPU tensors pose as theirs."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import qatkit
from qatkit.quantizers import adaround
from qatkit.run.engine import engine_of
from qatkit.tuning import pairs, refinement
from qatkit.tuning.refinement import METHODS
from tests.support import calibrated, snr

CPU, FIRST, SECOND = map(torch.device, ("cpu", "meta:1", "meta:2"))


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_meta = False

    @staticmethod
    def __new__(cls, inner, device):
        assert inner.dtype != torch.float64, "MPS has no float64"
        layout = inner.shape, inner.stride(), inner.storage_offset()
        self = cls._make_wrapper_subclass(cls, *layout, dtype=inner.dtype, device=device)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        devices = {t.device for t in tensors if isinstance(t, Remote) or t.dim()}
        assert len(devices) < 2 or func is torch.ops.aten.copy_.default, f"{func} mixes {devices}"
        device = kwargs.get("device") or next(iter(devices), CPU)
        kwargs |= {"device": CPU} if "device" in kwargs else {}
        inner_args, kwargs = tree_map(lambda t: t.inner if isinstance(t, Remote) else t, (args, kwargs))
        result = func(*inner_args, **kwargs)
        if args and result is inner_args[0]:
            return args[0]
        return tree_map(lambda t: Remote(t, device) if torch.is_tensor(t) and device != CPU else t, result)

    def tolist(self):
        return self.inner.tolist()

    def data_ptr(self):
        return self.inner.data_ptr()

    def __deepcopy__(self, memo):
        copy = Remote(self.inner.clone(), self.device)
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy


class Devices(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return Remote.__torch_dispatch__(func, types, args, kwargs)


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
