"""Putting an engine on the user's model, and taking it off."""

from typing import Any

import torch

from qatkit.pickling import Versioned
from qatkit.recording.adapters import merge_adapters
from qatkit.recording.frames import ScopedForward, unwrap, wrap
from qatkit.run.engine import ATTRIBUTE, Engine
from qatkit.run.runner import Runner
from qatkit.run.simulation import SIMULATE
from qatkit.torch_internals import before_load_state_dict, children, remove_hooks


class PlannedForward(Versioned, ScopedForward):
    """The ``forward`` of each module of a prepared model. Its owner is the engine."""

    kind = "forward"

    def outermost(self, args: Any, kwargs: dict[str, Any]) -> Any:
        engine = self.owner
        handler = engine.handlers[-1] if engine.handlers else engine.usual_handler() or SIMULATE
        if handler is None:
            return self.original(*args, **kwargs)
        if not engine.has_adapters and not torch.compiler.is_compiling() and "peft_config" in vars(engine.root):
            engine.has_adapters = True
            merge_adapters(engine.root)
        return Runner(engine, handler, self.module.training and not engine.handlers).run_outermost(self, args, kwargs)


def attach(engine: Engine) -> None:
    root, host = engine.root, engine.host()[1]
    if children(host).get(ATTRIBUTE) is not engine:
        merge_adapters(root)
        wrap(root, engine, PlannedForward)
        host.add_module(ATTRIBUTE, engine.train(root.training))
        before_load_state_dict(root, engine.before_load)
        root.register_load_state_dict_post_hook(engine.after_load)


def detach(engine: Engine) -> None:
    """Leave the float model."""
    unwrap(engine.root, engine)
    del children(engine.host()[1])[ATTRIBUTE]
    remove_hooks(engine.root, lambda hook: getattr(hook, "__self__", None) is engine)
