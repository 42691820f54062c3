"""Exporting a model only as far as some of its modules: a detector's network, without its post-processing."""

import glob
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn

from qatkit.deploy.freeze import signature, source, state
from qatkit.passes import flow, heads
from qatkit.passes.recipe import Rule, check_patterns
from qatkit.plan import module_of
from qatkit.recording.calls import READS_VALUES
from qatkit.recording.dataflow import Node
from qatkit.recording.inputs import Inputs
from qatkit.recording.record import Recorder, record
from qatkit.run.engine import Engine
from qatkit.support.errors import QuantizationError
from qatkit.support.torch_internals import untracked_module_calls


class _FarEnough(BaseException):
    """Ends a forward. No ``except Exception`` in the model can swallow it."""


class UpTo(nn.Module):
    """Takes a model's arguments by name, and returns what some of its modules do.

    Attributes:
        ends: by path, how often each of those is called.
    """

    def __init__(self, model: nn.Module, ends: dict[str, int], positional: int) -> None:
        super().__init__()
        self.model, self.ends, self.positional, self.training = model, ends, positional, model.training

    def forward(self, **arguments: Any) -> dict[str, Tensor]:
        # Where a model shares a module, torch.export calls proxies, which have only the attributes in common with it.
        paths, missing = {id(vars(self.model.get_submodule(path))): path for path in self.ends}, Counter(self.ends)
        found: list[tuple[str, str, Tensor]] = []

        def keep(module: nn.Module, _: Any, result: Any) -> None:
            if missing[path := paths.get(id(vars(module)), "")] > 0:
                found.extend((path, name, y.clone()) for name, y in signature.named_tensors_in(result, None, ""))
                missing[path] -= 1
                if not +missing:
                    raise _FarEnough

        items = list(arguments.items())
        # A hook on the modules themselves would count as an edit of the model.
        with nn.modules.module.register_module_forward_hook(keep), untracked_module_calls():
            try:
                self.model(*(value for _, value in items[: self.positional]), **dict(items[self.positional :]))
            except _FarEnough:
                return dict(zip(_names(found), (y for *_, y in found), strict=True))
        raise QuantizationError(f"outputs: the model does not call {next(iter(+missing))} as a module; name another")


def _names(found: list[tuple[str, str, Tensor]]) -> list[str]:
    counts = Counter(name for _, name, _ in found)
    names = (name if name[:1].isalpha() and counts[name] == 1 else f"{path}_{name}" for path, name, _ in found)
    return signature.distinct([re.sub(r"[\W_]+", "_", name).strip("_") for name in names], [])


def _recorded(model: nn.Module, engine: Engine, example: Inputs) -> Recorder:
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), None)
    with engine.running(None), state.kept(model):
        return record(model, source.moved_to(model, example, dtype), whole=False)


def up_to(model: nn.Module, engine: Engine, example: Inputs, outputs: Any) -> tuple[UpTo, dict[str, Any]]:
    """Return the model up to the modules that the patterns in ``outputs`` name, with its example."""
    paths, outputs = dict(model.named_modules()), list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    check_patterns([Rule(pattern) for pattern in outputs], list(paths))
    calls = Counter(module_of(scope, paths) for scope in _recorded(model, engine, example).results if scope)
    named = [path for path in calls if any(fnmatchcase(path, pattern) for pattern in outputs)]
    idle = [pattern for pattern in outputs if not any(fnmatchcase(path, pattern) for path in named)]
    if idle or not outputs:
        raise QuantizationError(f"outputs must name modules that the example runs, and {idle} does not")
    chosen = [path for path in named if not any(path.startswith(f"{outer}.") for outer in named)]
    return UpTo(model, {path: calls[path] for path in chosen}, len(example.args)), signature.arguments(model, example)


class PartOnlyError(QuantizationError):
    """The whole model does not export. With ``outputs``, a part of it does, unless those are empty."""

    def __init__(self, cause: object, outputs: Sequence[str] = ()) -> None:
        advice = f". To end the file before that and do the rest in your own code, pass outputs={list(outputs)!r}"
        super().__init__(f"{cause}{advice * bool(outputs)}")
        self.outputs = outputs


class Ending(NamedTuple):
    """Where a file could end.

    Attributes:
        outputs: the value for ``export``, which is empty if no module ends there.
        selection: the name of the first op that keeps some results by their values, as a detector picks boxes.
    """

    outputs: list[str]
    selection: str | None


def ending(model: nn.Module, engine: Engine, example: Inputs) -> Ending:
    """End before the selection. Without one, end before forward first reads a value, or else after the last layer."""
    try:
        recording = _recorded(model, engine, example)
    except QuantizationError:
        return Ending([], None)
    nodes, paths = recording.nodes, dict(model.named_modules())
    if picks := heads.selections(nodes):
        later = {*picks, *flow.downstream(picks), *heads.post_processing(nodes)}
    else:
        reads = (n for n in nodes if any(v.depth for v in n.inputs) and (n.kind in READS_VALUES or heads.selects(n)))
        last = max((node.position for node in nodes if node.weights), default=len(nodes))
        later = set(nodes[next((node.position for node in reads), last + 1) :])
    modules = dict.fromkeys(module_of(scope, paths) for scope in _before(recording, later) if scope)
    return Ending([glob.escape(path) for path in modules], picks[0].name if picks else None)


def _before(recording: Recorder, later: set[Node]) -> list[str]:
    """Return the outermost calls that hold none of the ``later`` ops, and whose results those need."""
    by_scope: dict[str, list[Node]] = {name: [] for name in recording.scopes}
    for node in recording.nodes:
        by_scope[node.scope].append(node)

    def nodes_of(scope: str) -> list[Node]:
        return [*by_scope[scope], *(n for child in recording.scopes[scope].calls.values() for n in nodes_of(child))]

    def clean(scopes: Sequence[str]) -> Iterator[str]:
        for scope in scopes:
            if later.intersection(nodes_of(scope)):
                yield from clean(list(recording.scopes[scope].calls.values()))
            elif nodes_of(scope) and any(value.depth for value in recording.results.get(scope, ())):
                yield scope

    candidates = list(clean([""]))
    covered = {node for scope in candidates for node in nodes_of(scope)}

    def is_needed(scope: str) -> bool:
        values = recording.results[scope]
        first = {user for value in values for user in value.consumers} - covered
        reached = first | flow.downstream(first, lambda node: node not in covered)
        return any(value.escapes for value in values) or bool(reached & later)

    return list(filter(is_needed, candidates))
