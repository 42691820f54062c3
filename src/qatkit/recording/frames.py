"""Following a model's forward: which module is running, and which of its recorded calls an op is.

Each module's ``forward`` is wrapped, and the outermost one turns on a ``TorchFunctionMode``. Within one call of a
module every tensor carries a label that says where it came from: an argument, a weight or a child module. An op is
known by its key: the labels of its operands (of its weight alone, for a weighted op), and a count among the ops of its
kind with the same labels. So an op that runs only in training or under some flag shifts no other op's key.
"""

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from qatkit.plan import Scope
from qatkit.recording import equivalents
from qatkit.recording.calls import WEIGHTED, Call, kind_of, operands_of, tensors_in
from qatkit.support.errors import warn
from qatkit.support.sharding import is_dtensor
from qatkit.support.torch_internals import function_modes, has_forward_hooks, traceable_attention

_PLAIN = (bool, int, float, str)


def lookup(root: nn.Module, path: str) -> Any:
    """Return the module or tensor at a dotted path."""
    found: Any = root
    for name in path.split(".") if path else ():
        found = getattr(found, name)
    return found


def _identity(tensor: Tensor) -> Any:
    # An id keeps no tensor alive, and every op overwrites the label at its result's id. Dynamo has no ids to give.
    # After a graph break a frame has both kinds of key, and a tensor's hash is its id.
    return tensor if is_dynamo_compiling() else -id(tensor)


def _uncompiled(function: Callable[..., Any], *args: Any) -> Any:
    """Warn and call ``function``, under ``torch.compiler.disable``. Dynamo can't enter a frame that is already open."""
    warn("a compiled part of a prepared model runs uncompiled; compile the whole model, without graph breaks")
    return function(*args)


class Frame:
    """One running call of a module."""

    def __init__(self, path: str, module: nn.Module, name: str | None, scope: Scope) -> None:
        self.path, self.module, self.name, self.scope = path, module, name, scope
        self.labels: dict[Any, str] = {}
        self.counts: dict[str, int] = {}
        self.arguments: dict[str, list[str]] = {}  # Labels for the tensors of some, in place of their names.

    def label(self, tensor: Tensor) -> str:
        return self.labels.get(tensor if is_dynamo_compiling() else -id(tensor), "")

    def first_label(self, tensors: list[Tensor]) -> str:
        for tensor in tensors:
            label = self.label(tensor)
            if label:
                return label
        return ""

    def mark(self, value: Any, label: str) -> None:
        if isinstance(value, Tensor):
            self.labels[_identity(value)] = label
        else:
            for tensor in tensors_in(value):
                self.labels[_identity(tensor)] = label

    def next_key(self, what: str, labels: str) -> str:
        """Return the key of the next call of ``what``, a kind of op or a child's path, on operands with ``labels``."""
        stem = f"{what}({labels})"
        count = self.counts.get(stem, 0)
        self.counts[stem] = count + 1
        return f"{stem}#{count}"

    def op_key(self, call: Call) -> str:
        tensors = call.weights()[:1] if call.kind in WEIGHTED else call.operands()
        return self.next_key(call.kind, ",".join([self.label(tensor) for tensor in tensors]))


class Interceptor(TorchFunctionMode):
    """The base of ``Recorder`` and ``Runner``. It sees every op of one outermost call, and tracks the current frame.

    Attributes:
        compiled: whether torch.compile is tracing this call.
    """

    def __init__(self, owner: Any, root: nn.Module) -> None:
        super().__init__()
        self.owner, self.root, self.compiled = owner, root, is_dynamo_compiling()
        self.frame: Frame | None = None

    def open_frame(self, forward: "ScopedForward", label: str) -> Frame:
        """Return the frame for a call of a module whose first argument has ``label`` in the current frame."""
        raise NotImplementedError

    def run_op(self, func: Any, kind: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an op. ``frame`` is None while code runs that is not part of the recorded model."""
        raise NotImplementedError

    def run_forward(self, forward: "ScopedForward", args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a module whose frame is open."""
        raise NotImplementedError

    def decomposes_embedding_bag(self, frame: Frame) -> bool:
        """Whether an ``embedding_bag`` in this frame runs as an embedding and a reduction."""
        return "embedding" in frame.scope.sites

    def run_module(self, forward: "ScopedForward", args: Any, kwargs: dict[str, Any]) -> Any:
        parent = self.frame
        given = "" if parent is None else parent.first_label(operands_of(args, {}) or operands_of((), kwargs))
        return self.run_frame(self.open_frame(forward, given), forward, given, args, kwargs)

    def run_frame(self, frame: Frame, forward: "ScopedForward", given: str, args: Any, kwargs: dict[str, Any]) -> Any:
        parent = self.frame
        for name, value in reversed(named_arguments(forward.names, args, kwargs)):
            if value is None or type(value) in _PLAIN:
                continue
            frame.mark(value, f"<{name}>")
            if frame.arguments:
                for tensor, label in zip(tensors_in(value), frame.arguments.get(str(name), ()), strict=False):
                    frame.mark(tensor, label)
        for read in frame.scope.reads:
            try:
                frame.mark(lookup(self.root, read[1:]) if read[0] == "/" else getattr(frame.module, read), read)
            except AttributeError:  # Such as the mask of a pruning that has been made permanent.
                continue
        self.frame = frame
        try:
            result = self.run_forward(forward, args, kwargs)
        finally:
            self.frame = parent
        if parent is not None:
            # Dropout and its like return their input in eval and a new tensor in training; both keep its label.
            label = forward.path if forward.has_weights else given
            parent.mark(result, label)
            if has_forward_hooks(forward.module) and any(map(is_dtensor, tensors_in(result))):
                _mark_after_hooks(forward.module, parent, label)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.compiled and is_dynamo_compiling():
            return torch.compiler.disable(_uncompiled)(self.__torch_function__, func, types, args, kwargs)
        kwargs = kwargs or {}
        frame, kind = self.frame, kind_of(func)
        if frame is None:
            return self.run_op(func, kind, args, kwargs)
        if func is F.multi_head_attention_forward:
            with self:
                return traceable_attention(*args, **kwargs)
        if func is F.embedding_bag and not args[0].is_nested and self.decomposes_embedding_bag(frame):
            with self:
                return equivalents.embedding_bag(*args, **kwargs)
        if kind in frame.scope.decomposed and equivalents.can_decompose(Call(func, kind, args, kwargs)):
            with self:
                return equivalents.DECOMPOSITIONS[kind](*args, **kwargs)
        result = self.run_op(func, kind, args, kwargs)
        if isinstance(result, Tensor) or (isinstance(result, tuple | list) and not isinstance(result, torch.Size)):
            operands = operands_of(args, kwargs)
            frame.mark(result, frame.first_label(operands[1:] + operands[:1] if kind in WEIGHTED else operands))
        return result


def _mark_after_hooks(module: nn.Module, frame: Frame, label: str) -> None:
    """Label what this call of ``module`` finally returns. Tensor parallelism's hooks rewrap it out of our sight."""

    def mark(module: nn.Module, args: Any, result: Any) -> None:
        handle.remove()
        frame.mark(result, label)

    handle = module.register_forward_hook(mark)


class ScopedForward:
    """Replaces a module's ``forward``. Unlike a hook, it also covers direct calls and cleans up after an exception."""

    method = "forward"

    def __init__(self, module: nn.Module, path: str, owner: Any) -> None:
        self.module, self.path, self.owner = module, path, owner
        self.replaced: Callable[..., Any] | None = module.__dict__.get(self.method)
        self.has_weights = next(module.parameters(), None) is not None
        self.names = positional_names(getattr(module, self.method))

    def original(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return getattr(type(self.module), self.method)(self.module, *args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for mode in reversed(function_modes()):
            if isinstance(mode, Interceptor) and mode.owner is self.owner:
                if not mode.compiled and is_dynamo_compiling():
                    return torch.compiler.disable(_uncompiled)(mode.run_module, self, args, kwargs)
                return mode.run_module(self, args, kwargs)
        return self.outermost(args, kwargs)

    def outermost(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a call for which the owner has no interceptor active yet. In this class the owner is the interceptor."""
        with self.owner:
            return self.owner.run_module(self, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        # Libraries read a forward's signature, name and code to learn what it accepts.
        if name not in ("__wrapped__", "__name__", "__qualname__", "__code__", "__annotations__", "__globals__"):
            raise AttributeError(name)
        wrapped = self.replaced or types.MethodType(getattr(type(self.module), self.method), self.module)
        return wrapped if name == "__wrapped__" else getattr(wrapped, name)


def named_arguments(names: tuple[str, ...], args: Any, kwargs: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Return the arguments of a call with their names or, past ``names``, their numbers."""
    return [*zip(names, args, strict=False), *enumerate(args[len(names) :]), *kwargs.items()]


def positional_names(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ()
    return tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))


def wrap(root: nn.Module, owner: Any, kind: type[ScopedForward] = ScopedForward) -> None:
    for path, module in root.named_modules():
        module.__dict__["forward"] = kind(module, path, owner)


def unwrap(root: nn.Module, owner: Any) -> None:
    for module in root.modules():
        for name, forward in list(vars(module).items()):
            if isinstance(forward, ScopedForward) and forward.owner is owner and forward.method == name:
                del module.__dict__[name]
                if forward.replaced is not None:
                    module.__dict__[name] = forward.replaced
