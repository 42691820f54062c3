"""Tracing a repeated block once.

Every block's Python code runs in the trace, so its branches leave their guards and its side effects happen. But as
long as it makes the very calls that an earlier block made, on tensors of the same symbolic shapes, those calls are put
off and return placeholders. If that lasts to its end, the trace gets one ``Repeat`` marker in their place, which
``translating.py`` replaces by a copy of the earlier block's nodes. At the first difference, they are made after all.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.writers.onnx.markers import UseIndex, marker
from qatkit.recording.calls import kind_of, tensors_in
from qatkit.support.torch_internals import (
    Placeholder,
    function_modes,
    pop_mode,
    push_mode,
    size_formula,
    storage_id,
    tree_flatten,
    tree_map_only,
    tree_unflatten,
    version,
)

_FEWEST = 3  # Fewer blocks of a kind are traced sooner than they are compared and copied.
_PLAIN = (type(None), type(...), bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# These ask about a tensor, and neither read its values nor add to the trace.
_QUERIES = frozenset({
    "shape", "size", "dim", "ndim", "numel", "len", "stride", "dtype", "device", "layout", "requires_grad", "is_cpu",
    "is_cuda", "is_meta", "is_nested", "is_sparse", "is_contiguous", "is_floating_point", "is_complex",
})  # fmt: skip
# These give a tensor that may be from outside the block, or that can be written to without a sign.
_UNTRACKED = frozenset({"data", "base", "grad"})


class _Size:
    """Is equal to a size with the same formula now. The trace may have learned since that two symbols are one."""

    def __init__(self, size: Any) -> None:
        self.size = size

    def formula(self) -> Any:
        return size_formula(self.size) if isinstance(self.size, _SYMBOLIC) else self.size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Size) and (self.size is other.size or self.formula() == other.formula())


def _layout(x: Tensor) -> Any:
    """Describe all that decides which ops a call on ``x`` traces to, and whether its result is a view."""
    axes = [(_Size(n), _Size(n) == _Size(1) or _Size(step)) for n, step in zip(x.shape, x.stride(), strict=True)]
    return x.dtype, x.device, axes


def _traced(x: Tensor) -> Tensor:
    """Return the tensor that the trace has for ``x``."""
    if not isinstance(x, Placeholder):
        return x
    if x.tensor is None:
        raise NotImplementedError("a tensor from inside a repeated block is used outside it")
    return x.tensor


class _Call(NamedTuple):
    """A call with flat arguments, which stay as they are if the model changes a list that it has passed."""

    func: Any
    leaves: list[Any]
    structure: Any

    def run(self) -> Any:
        leaves = [_traced(leaf) for leaf in self.leaves]
        args, kwargs = tree_unflatten(leaves, self.structure)
        result = self.func(*args, **kwargs)
        # An op that works in place, or that has nothing to do, returns the very object that it was given.
        given = (ours for ours, traced in zip(self.leaves, leaves, strict=True) if traced is result)
        return next(given, result) if isinstance(result, Tensor) else result


class _Block:
    """One call of a block.

    Attributes:
        templates: the traced blocks that have made the same calls so far. While there is one, calls are ``put_off``.
        steps: for each call, its description and its result.
        tensors: all that it has met, in order, so that a description can name each by its place. ``places`` has those.
        inputs: the places of the tensors that it did not make: arguments, weights and any others.
        taken: for each input so far, its ``Input`` marker and its version then.
        first_use: the first index of a frozen model's use that a marker in it has.
        is_reusable: whether its steps tell all that it does.
    """

    def __init__(self, module: nn.Module, number: int, templates: list["_Block"]) -> None:
        self.module, self.number, self.templates = module, number, templates
        self.steps: list[tuple[Any, Any]] = []
        self.put_off: list[tuple[_Call, Any]] = []
        self.tensors: list[Tensor] = []
        self.places: dict[int, int] = {}
        self.inputs: dict[int, None] = {}
        self.taken: list[tuple[Tensor, int]] = []
        self.markers: list[Tensor] = []
        self.output_layouts: list[tuple[Any, Any]] = []
        self.first_use: int | None = None
        self.is_reusable = True

    def place(self, x: Tensor) -> int:
        if id(x) not in self.places:
            self.places[id(x)] = len(self.tensors)
            self.tensors.append(x)
        return self.places[id(x)]

    def has_made(self, x: Any) -> bool:
        return id(x) in self.places and self.places[id(x)] not in self.inputs

    def describe(self, value: Any) -> Any:
        """Return what is equal for two blocks only if ``value`` has the same part in both."""
        if isinstance(value, Tensor):
            return ("tensor", self.place(value)) if id(value) in self.places else self.describe_input(value)
        if isinstance(value, UseIndex):
            self.first_use = int(value) if self.first_use is None else self.first_use
            return "use", value - self.first_use
        if type(value) is int or isinstance(value, _SYMBOLIC):
            return isinstance(value, int | torch.SymInt), _Size(value)
        if isinstance(value, slice | torch.Size):
            parts = (value.start, value.stop, value.step) if isinstance(value, slice) else value
            return type(value), [self.describe(part) for part in parts]
        return (type(value), repr(value)) if type(value) in _PLAIN else object()

    def describe_input(self, value: Tensor) -> Any:
        """The trace may know the values of a real tensor or of a scalar, and write them into the graph."""
        self.inputs[self.place(value)], x = None, _traced(value)
        is_scalar = not isinstance(x, nn.Parameter) and all(_Size(n) == _Size(1) for n in x.shape)
        return _layout(x), (id(x), version(x)) if is_scalar or type(x) in (Tensor, nn.Parameter) else None

    def follow(self, description: Any) -> Any:
        """Return a template whose next step is this one. Without one, make the calls that have been put off."""
        at = len(self.steps)
        self.templates = [template for template in self.templates if template.steps[at][0] == description]
        if not self.templates:
            self.catch_up()
        return next(iter(self.templates), None)

    def catch_up(self) -> None:
        self.markers = self.markers or [marker("Begin", (), (), block=self.number)]
        for place in list(self.inputs)[len(self.taken) :]:
            x = _traced(self.tensors[place])
            self.taken.append((marker("Input", (x, self.markers[0]), ()), version(x)))
        for call, promised in self.put_off:
            for placeholder, x in zip(tensors_in(promised), tensors_in(call.run()), strict=True):
                if isinstance(placeholder, Placeholder) and placeholder is not x:
                    placeholder.tensor = _traced(x)
        self.put_off.clear()

    def call(self, call: _Call, kind: str) -> Any:
        description = call.func, call.structure, [self.describe(leaf) for leaf in call.leaves]
        if (template := self.follow(description)) is not None:
            result = template.steps[len(self.steps)][1]
            if kind not in _QUERIES:
                result = tree_map_only(Tensor, lambda x: self.counterpart(template.places[id(x)]), result)
                self.put_off.append((call, result))
        else:
            result = call.run()
            self.is_reusable &= kind in _QUERIES or _is_plain_op(call.func, kind, result)
        # The model may change a list that it gets.
        self.steps.append((description, result if kind in _QUERIES else tree_map_only(Tensor, self.noted, result)))
        return result

    def noted(self, x: Tensor) -> Tensor:
        return self.tensors[self.place(x)]

    def counterpart(self, place: int) -> Tensor:
        """Return our tensor for the one that the template has at ``place``."""
        return self.tensors[place] if place < len(self.tensors) else self.noted(Placeholder())

    def finish(self, result: Any) -> bool:
        """Mark the block's end in the trace, and return whether it has become a template."""
        outputs: list[Any] = list({id(x): x for x in tensors_in(result) if self.has_made(x)}.values())
        description, inputs = [self.place(x) for x in outputs], [_traced(self.tensors[place]) for place in self.inputs]
        if (template := self.follow(description)) is not None:
            shift = (self.first_use or 0) - (template.first_use or 0)
            repeat = marker("Repeat", (template.markers[-1], *inputs), (), shift=shift)
            for place, (placeholder, (shape, layout)) in enumerate(zip(outputs, template.output_layouts, strict=True)):
                placeholder.tensor = marker("Output", (repeat,), shape, dtype=layout[0], place=place)
            if all(_layout(x.tensor) == its[1] for x, its in zip(outputs, template.output_layouts, strict=True)):
                return False
            self.catch_up()  # A marker's result is contiguous, and what follows may depend on other strides.
            return False
        outputs = [_traced(x) for x in outputs]
        storages = set(map(storage_id, outputs))
        has_views = len(storages) < len(outputs) or not storages.isdisjoint(map(storage_id, inputs))
        has_written = any(version(x) != before for x, (_, before) in zip(inputs, self.taken, strict=True))
        if has_views or has_written or not self.is_reusable:
            return False
        self.steps.append((description, None))
        self.output_layouts = [(x.shape, _layout(x)) for x in outputs]
        ends = self.markers[0], *(taken for taken, _ in self.taken), *outputs
        self.markers.append(marker("End", ends, (), input_count=len(inputs)))
        return True


def _is_plain_op(func: Any, kind: str, result: Any) -> bool:
    """Whether it is an op of PyTorch's that does no more than give tensors, whose shapes do not depend on data."""
    if kind in _UNTRACKED or not (getattr(func, "__module__", None) or "torch").startswith("torch"):
        return False
    leaves = [] if kind == "setitem" else tree_flatten(result)[0]
    return all(isinstance(x, Tensor) and not has_free_unbacked_symbols(_traced(x)) for x in leaves)


class _Repeats(TorchFunctionMode):
    """Lies between the ``Runner`` and the trace, and so sees the markers and every other call that would be traced.

    Attributes:
        error: what has gone wrong with a placeholder, in case the model catches it.
    """

    def __init__(self, blocks: set[int]) -> None:
        super().__init__()
        self.blocks, self.count, self.settings = blocks, 0, _settings()
        self.templates: list[_Block] = []
        self.block: _Block | None = None
        self.error: Exception | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, block = kind_of(func), self.block
        try:
            if kind in _QUERIES and args and not (block and block.has_made(args[0])):
                return func(_traced(args[0]), *args[1:], **kwargs or {})
            call = _Call(func, *tree_flatten((args, kwargs or {})))
            if block is not None and _settings() != self.settings:
                raise NotImplementedError("a block runs under autocast, or with another default type")
            return call.run() if block is None else block.call(call, kind)
        except NotImplementedError as error:
            self.error = error
            raise

    def enter(self, module: nn.Module, args: Any) -> None:
        if self.block is None and id(vars(module)) in self.blocks and self in function_modes():
            self.block, self.count = _Block(module, self.count, self.templates), self.count + 1

    def leave(self, module: nn.Module, args: Any, result: Any) -> None:
        if self.block is not None and self.block.module is module:
            block, self.block = self.block, None
            with self.bypassed():
                self.templates = self.templates + [block] * block.finish(result)

    @contextlib.contextmanager
    def bypassed(self) -> Iterator[None]:
        """Send calls straight to the trace. The ``Runner`` must not take them for the model's."""
        with contextlib.ExitStack() as stack:
            while self in function_modes():
                stack.callback(push_mode, pop_mode())
            yield


def _settings() -> Any:
    """Return what changes the result of a call without being among its arguments."""
    return torch.is_autocast_enabled("cpu"), torch.get_default_dtype()


def tracing_repeats_once(frozen: FrozenModel) -> Callable[[Any], list[Tensor]] | None:
    """Return what stands for ``frozen.call`` in a trace, or None if the model has no blocks that are worth trying.

    Those are the modules with several layers whose class and shapes recur. Only their calls prove them the same.
    """
    kinds = {
        # A trace may call a proxy of the module, which has the same attributes.
        id(vars(module)): (type(module), shapes)
        for module in frozen.model.modules()
        if len(shapes := tuple(p.shape for p in module.parameters())) > 1 and any(True for _ in module.children())
    }
    counts = Counter(kinds.values())
    blocks = {key for key, kind in kinds.items() if counts[kind] >= _FEWEST}
    returns_cache = frozen.shared_data is not None and len(frozen.outputs) > 1  # It would fail, but only at the end.
    # A batch norm can write to its buffers and leave their versions alone, so a model with state is left out too.
    if not blocks or returns_cache or frozen.state:
        return None

    def call(tensors: Any) -> list[Tensor]:
        mode = _Repeats(blocks)
        with register_module_forward_pre_hook(mode.enter), register_module_forward_hook(mode.leave), mode:
            outputs = frozen.call(tensors)
        if mode.error is not None:
            raise mode.error
        return [_traced(y) for y in outputs]

    return call
