"""One run of a plan on the user's module: matching each module call and each op to what was recorded."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from qatkit.errors import QuantizationWarning
from qatkit.plan import UNREACHED, Scope, Site
from qatkit.recording.calls import WEIGHTED, Call
from qatkit.recording.frames import Frame, Interceptor, ScopedForward
from qatkit.run import recompute
from qatkit.torch_internals import in_function_forward, saved_tensor_hooks

if TYPE_CHECKING:
    from qatkit.run.engine import Engine

_UNKNOWN = Scope()


class _LiveFrame(Frame):
    """A frame that logs the keys it gives out, so that a checkpoint's rerun can be given the same."""

    def __init__(self, path: str, module: nn.Module, name: str | None, scope: Scope) -> None:
        super().__init__(path, module, name, scope)
        self.log: list[str] = []
        self.replayed: int | None = None
        self.hooks = None if torch.compiler.is_compiling() else saved_tensor_hooks()

    def next_key(self, what: str, labels: str) -> str:
        if self.replayed is not None and self.replayed < len(self.log):
            self.replayed += 1
            return self.log[self.replayed - 1]
        self.log.append(super().next_key(what, labels))
        return self.log[-1]


class Execution(Interceptor):
    """Finds the sites of one outermost call. Subclasses say what a site computes.

    Attributes:
        training: the mode of the outermost module. A batch norm put in eval by itself does not stop the ranges.
    """

    def __init__(self, engine: "Engine", training: bool) -> None:
        super().__init__(engine, engine.root)
        self.engine, self.training = engine, training

    def run_site(self, site: Site, call: Call) -> Any:
        raise NotImplementedError

    def open_frame(self, forward: ScopedForward, label: str) -> Frame:
        scopes, path, name = self.engine.plan.scopes, forward.path, None
        if self.frame is not None:
            self._follow_checkpoints(entering=True)
            name = self.frame.scope.calls.get(self.frame.child_key(path, label))
        # A call that was not recorded may use its module's first scope if its weights say which sites these are, or
        # if the user called the module directly and it has no other.
        if name is None and (forward.has_weights or (self.frame is None and f"{path}@1" not in scopes)):
            name = path
        return _LiveFrame(path, forward.module, name, _UNKNOWN if name is None else scopes.get(name, _UNKNOWN))

    def run_op(self, frame: Frame, func: Any, kind: str, args: Any, kwargs: dict[str, Any]) -> Any:
        sites = frame.scope.sites.get(kind)
        if sites is None and kind not in WEIGHTED:
            return func(*args, **kwargs)
        call, site = Call(func, kind, args, kwargs), None
        if sites is not None:
            self._follow_checkpoints(entering=False)
            key = frame.op_key(call)
            site = sites.get(key)
            if site is None and kind in WEIGHTED and "()#" not in key:
                # The same weight, used more often than in the example.
                site = sites.get(key.rpartition("#")[0] + "#0")
        if site is not None:
            return self.run_site(site, call)
        if kind in WEIGHTED and any(isinstance(weight, nn.Parameter) and weight.dim() > 1 for weight in call.weights()):
            self.report_unknown(f"{frame.path}:{kind}")
        return func(*args, **kwargs)

    def report_unknown(self, name: str) -> None:
        if not torch.compiler.is_compiling() and name not in self.engine.unplanned:
            self.engine.unplanned.add(name)
            message = f"{name} runs in float: {UNREACHED}"
            warnings.warn(message, QuantizationWarning, stacklevel=2)

    def _follow_checkpoints(self, *, entering: bool) -> None:
        frame = self.frame
        if not isinstance(frame, _LiveFrame) or torch.compiler.is_compiling():
            return
        if saved_tensor_hooks() == frame.hooks and not in_function_forward():
            return
        path, module, name, scope, log = frame.path, frame.module, frame.name, frame.scope, frame.log
        position = len(log) if frame.replayed is None else frame.replayed
        engine, training, kind = self.engine, self.training, type(self)

        def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
            def resumed(*args: Any, **kwargs: Any) -> Any:
                execution, again = kind(engine, training), _LiveFrame(path, module, name, scope)
                execution.frame, again.log, again.replayed = again, log, position
                with execution:
                    return function(*args, **kwargs)

            return resumed

        recompute.wrap_checkpoints(wrap, entering=entering)
