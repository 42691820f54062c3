"""What a model carries from one call to the next: buffers become inputs and outputs, and the rest is a fault."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.deploy.freeze import signature
from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.freeze.variants import Tensors, variants
from qatkit.run.observing import Observe
from qatkit.run.simulation import SIMULATE
from qatkit.snapshots import Snapshot
from qatkit.support.errors import QuantizationError

_USE_BUFFERS = "keep state in a buffer, or pass it in and return it"


def _users(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that are not ours, by the prefix of their names. Ours only note what they have seen."""
    modules = model.named_modules()
    return {f"{path}." * bool(path): m for path, m in modules if not type(m).__module__.startswith("qatkit.")}


def buffers(model: nn.Module) -> Tensors:
    owners = _users(model)
    return {name: t for name, t in model.named_buffers() if name[: name.rfind(".") + 1] in owners}


def attributes(model: nn.Module) -> dict[str, Any]:
    return {prefix + name: value for prefix, m in _users(model).items() for name, value in vars(m).items()}


@contextlib.contextmanager
def kept(model: nn.Module) -> Iterator[None]:
    """Afterwards, undo what forward has done to buffers and to plain attributes."""
    snapshot, tables = Snapshot(model, parameters=False), [(vars(m), dict(vars(m))) for m in _users(model).values()]
    tensors = [(t, t.detach().clone()) for t in attributes(model).values() if isinstance(t, Tensor)]
    lists = [(held, list(held)) for held in attributes(model).values() if type(held) is list]
    try:
        yield
    finally:
        snapshot.restore()
        for table, before in tables:
            table.update(before)
            for name in table.keys() - before.keys():
                del table[name]
        for tensor, values in tensors:
            if not _same(tensor, values):
                tensor.data = values
        for held, items in lists:
            held[:] = items


def _same(ours: Any, theirs: Any) -> bool:
    if not isinstance(ours, Tensor) or not isinstance(theirs, Tensor):
        return ours is theirs or (isinstance(ours, int | float) and isinstance(theirs, int | float) and ours == theirs)
    if ours.is_meta or ours.layout != torch.strided:
        return True
    return ours.shape == theirs.shape and bool(((ours == theirs) | ((ours != ours) & (theirs != theirs))).all())


def _changed(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [name for name, value in now.items() if not _same(before.get(name), value)]


def _copies(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value.detach().clone() if isinstance(value, Tensor) else value for name, value in values.items()}


def carry_state(frozen: FrozenModel) -> str | None:
    """Add to a model's inputs and outputs the buffers that forward keeps changing. It has just run its example.

    Return why the file could still not follow it from call to call, if it could not.
    """
    model, start = frozen.model, frozen.buffers
    first, others = _copies(buffers(model)), _copies(attributes(model))
    as_trained = frozen.as_trained()
    handler = Observe(SIMULATE, on_site=lambda site, call, _: as_trained(site, call), on_unplanned=lambda _: None)
    with frozen.engine.running(handler), kept(model):
        for other in variants(frozen.inputs):
            with contextlib.suppress(QuantizationError):
                frozen.run(other)
                break
        moving, carried = _changed(first, buffers(model)), _changed(others, attributes(model))
        repeats = not _changed(frozen.outputs, frozen.run(frozen.inputs))
        # A buffer that the first call fills once and for all, with no effect on the outputs, is a cache.
        changed = {*moving, *_changed(first, buffers(model)), *(() if repeats else _changed(start, first))}
        if names := [name for name in first if name in changed and name in start]:
            _add(frozen, names, first)
            repeats = not _changed(frozen.outputs, frozen.run(frozen.inputs))
    if repeats:
        return None
    if late := sorted(changed - start.keys()):
        return f"forward creates the buffer {late[0]} and then changes it; register it with a first value"
    if carried:
        return f"the model's output depends on earlier calls, through {', '.join(carried[:3])}; {_USE_BUFFERS}"
    return (
        "the model gives different outputs for the same input in eval mode, so it is random or depends on earlier "
        f"calls; pass noise in as an input; {_USE_BUFFERS}"
    )


def _add(frozen: FrozenModel, names: list[str], after: Tensors) -> None:
    taken = [*frozen.inputs, *frozen.outputs]
    inputs = signature.distinct(names, taken)
    outputs = signature.distinct([f"{name}_next" for name in inputs], taken + inputs)
    frozen.state, frozen.state_buffers = dict(zip(inputs, outputs, strict=True)), names
    frozen.inputs = frozen.inputs | {x: frozen.buffers[buffer] for x, buffer in zip(inputs, names, strict=True)}
    frozen.outputs = frozen.outputs | {y: after[buffer] for y, buffer in zip(outputs, names, strict=True)}


def check_state_fits(frozen: FrozenModel, shapes: dict[str, tuple[int | str, ...]]) -> None:
    """Raise if a file with these inputs would not take the state that it returns."""
    for name, output in frozen.state.items():
        taken, returned = shapes[name], frozen.outputs[output].shape
        pairs = zip(taken, returned, strict=False)
        if len(taken) != len(returned) or any(isinstance(fixed, int) and fixed != size for fixed, size in pairs):
            raise QuantizationError(
                f"forward changes the shape of the buffer {name} from {list(taken)} to {list(returned)}, which the "
                "file could not take back; give it a fixed shape, or call the model once before export"
            )
