"""CPU tensors that pose as those of other devices, which have no float64 and refuse to mix."""

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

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
        is_remote = device not in (CPU, torch.device("meta"))  # Models are built on the real meta device.
        kwargs |= {"device": CPU} if "device" in kwargs and is_remote else {}
        inner_args, kwargs = tree_map(lambda t: t.inner if isinstance(t, Remote) else t, (args, kwargs))
        result = func(*inner_args, **kwargs)
        if args and result is inner_args[0]:
            return args[0]
        return tree_map(lambda t: Remote(t, device) if torch.is_tensor(t) and is_remote else t, result)

    def tolist(self):
        return self.inner.tolist()

    def new_tensor(self, data, dtype=None):
        return Remote(self.inner.new_tensor(data, dtype=dtype), self.device)

    def data_ptr(self):
        return self.inner.data_ptr()

    def __deepcopy__(self, memo):
        copy = Remote(self.inner.clone(), self.device)
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy


class Devices(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return Remote.__torch_dispatch__(func, types, args, kwargs)
