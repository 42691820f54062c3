"""Putting an engine on the user's model, and taking it off."""

import functools
import sys
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from qatkit.recording.adapters import merge_adapters
from qatkit.recording.frames import Interceptor, ScopedForward, lookup, unwrap, wrap
from qatkit.run.edits import Edits
from qatkit.run.engine import ATTRIBUTE, ENGINES, Engine
from qatkit.run.runner import Runner
from qatkit.run.simulation import SIMULATE
from qatkit.support.pickling import Versioned
from qatkit.support.torch_internals import (
    before_load_state_dict,
    children,
    constant_result,
    function_modes,
    mode_at,
    mode_count,
    remove_hooks,
)


class PlannedForward(Versioned, ScopedForward):
    """The ``forward`` of each module of a prepared model. Its owner is the engine."""

    kind = "forward"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and (count := mode_count()):
            run = mode_at(count - 1)
            if type(run) is Runner and run.step is not None and run.engine is self.owner:
                return run.run_fast(self, args, kwargs)
        return ScopedForward.__call__(self, *args, **kwargs)

    def outermost(self, args: Any, kwargs: dict[str, Any]) -> Any:
        engine = self.owner
        handler = engine.handlers[-1] if engine.handlers else engine.usual_handler() or SIMULATE
        if handler is None:
            return self.original(*args, **kwargs)
        if is_dynamo_compiling():
            allow_recursion(engine.number)
        has_late_hooks = follow_edits(engine.number)
        runner = Runner(engine, handler, self.module.training and not engine.handlers)
        if not has_late_hooks or torch.compiler.is_compiling():
            return runner.run_outermost(self, args, kwargs)
        with engine.edits.watching_late_hooks():
            return runner.run_outermost(self, args, kwargs)


class PlannedMethod(PlannedForward):
    """Wraps a method, such as ``encode``, that the recorded forward called, so that a direct call is quantized too."""

    kind = "method"

    def __init__(self, module: nn.Module, path: str, owner: Engine, method: str) -> None:
        self.method = method
        super().__init__(module, path, owner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_running = any(isinstance(mode, Interceptor) and mode.owner is self.owner for mode in function_modes())
        if is_running or f"{self.path}:{self.method}" not in self.owner.plan.methods:
            return self.original(*args, **kwargs)
        return self.outermost(args, kwargs)


@constant_result  # So torch.compile runs it once, before it traces the model.
def follow_edits(number: int) -> bool:
    """Check an engine's plan against its model, and return whether hooks have been added since the last time."""
    engine = ENGINES[number]
    if not engine.plan.scopes and not engine.layers:  # Export's own, for a model of hand-placed layers or of none.
        return False
    engine.edits = engine.edits or Edits(engine, functools.partial(_wrap, engine))
    engine.edits.check()
    return bool(engine.edits.late_hooks)


@constant_result
def allow_recursion(number: int) -> bool:
    """Raise Python's recursion limit. torch.compile takes a dozen frames per call, and we add six calls per module."""
    depth = max(path.count(".") for path, _ in ENGINES[number].root.named_modules())
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 2000 + 200 * depth))
    return True


def _wrap(engine: Engine, module: nn.Module, path: str) -> ScopedForward:
    forward = vars(module)["forward"] = PlannedForward(module, path, engine)
    return forward


def attach(engine: Engine) -> None:
    root = engine.root
    if children(engine.host()[1]).get(ATTRIBUTE) is not engine:
        merge_adapters(root)
        wrap(root, engine, PlannedForward)
        for path, _, method in (name.rpartition(":") for name in engine.plan.methods):
            if hasattr(module := lookup(root, path), method):
                vars(module)[method] = PlannedMethod(module, path, engine, method)
        engine.train(root.training).mount()
        before_load_state_dict(root, engine.before_load)
        root.register_load_state_dict_post_hook(engine.after_load)
        follow_edits(engine.number)


def detach(engine: Engine) -> None:
    """Remove the engine, its wrappers and its hooks, which leaves the plain float model."""
    unwrap(engine.root, engine)
    del children(engine.host()[1])[ATTRIBUTE]
    remove_hooks(engine.root, lambda hook: getattr(hook, "__self__", None) is engine)
