"""Recording where a forward calls the model's other methods, so that a direct call of one finds the same sites."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from qatkit.recording.calls import tensors_in
from qatkit.recording.frames import Interceptor, named_arguments, positional_names


def is_user_defined(kind: type) -> bool:
    return not kind.__module__.startswith(("torch.nn.", "torch.fx.", "qatkit.", "builtins"))


def _own_methods(kind: type) -> list[str]:
    names = {
        name for base in kind.__mro__ if is_user_defined(base) for name in vars(base) if not hasattr(nn.Module, name)
    }
    return sorted(name for name in names if inspect.isfunction(inspect.getattr_static(kind, name)) and name[:2] != "__")


@contextlib.contextmanager
def noting_methods(recorder: Interceptor, found: dict[str, dict[str, Any]]) -> Iterator[None]:
    """Fill ``found``, as ``Plan.methods``, with the first call of each method that ran a module or an op."""

    def call(name: str, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        frame = recorder.frame
        if frame is None or name in found:
            return method(*args, **kwargs)
        named = named_arguments(positional_names(method), args, kwargs)
        labels = {str(key): [frame.label(tensor) for tensor in tensors_in(value)] for key, value in named}
        before, result = dict(frame.counts), method(*args, **kwargs)
        if moved := [stem for stem, count in frame.counts.items() if count != before.get(stem)]:
            counts = {stem: before.get(stem, 0) for stem in moved}
            found[name] = {"path": frame.path, "scope": frame.name, "counts": counts, "arguments": labels}
        return result

    names = {kind: _own_methods(kind) for kind in set(map(type, recorder.root.modules()))}
    held = [(path, m, name) for path, m in recorder.root.named_modules() for name in names[type(m)]]
    held = [(path, module, name) for path, module, name in held if name not in vars(module)]
    try:
        for path, module, name in held:
            method = getattr(module, name)
            vars(module)[name] = functools.wraps(method)(functools.partial(call, f"{path}:{name}", method))
        yield
    finally:
        for _, module, name in held:
            vars(module).pop(name, None)
