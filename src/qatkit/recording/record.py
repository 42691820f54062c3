"""Record one eager run of a model into a dataflow graph."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from qatkit.plan import Scope, Site
from qatkit.quantizers.quantizer import HandPlacedQuantizer
from qatkit.recording.adapters import merge_adapters
from qatkit.recording.calls import (
    ATTENTION,
    ATTENTION_MASK,
    READS_FIRST,
    READS_VALUES,
    ROLES,
    Argument,
    Call,
    operands_of,
    tensors_in,
)
from qatkit.recording.dataflow import Node, Origin, Value
from qatkit.recording.equivalents import NORM_TENSORS, can_decompose, computes_frozen_norm, frozen_norm
from qatkit.recording.frames import Frame, Interceptor, ScopedForward, lookup, unwrap, wrap
from qatkit.recording.inputs import Inputs
from qatkit.recording.methods import is_user_defined, noting_methods
from qatkit.recording.training import Event, match_training, place_in_code
from qatkit.snapshots import evaluating, is_mapped
from qatkit.support.errors import QuantizationError, explained
from qatkit.support.torch_internals import BatchNorm, base, compile_error, tensor_tables

Decomposed = Mapping[str, list[str]]

_FORMS = "pass what its forward takes: a tensor, a tuple of positional arguments or a mapping of keyword arguments"
_MASKED = -9984.0  # -1e4, as bfloat16 rounds it.
_MOST_EXPERTS = 1024  # A layer with more outputs is no router, whose values would decide what runs.
_SKETCHED = 32
# These take only a type or a shape from their tensors.
_READS_NOTHING = frozenset({"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full"})


class Recorder(Interceptor):
    """Builds the nodes and scopes of one run.

    Attributes:
        events: by scope, the calls that it made.
        training_probe: whether this run only finds out which calls training makes. It must not write to the model.
        experts: by the list that holds them, the arguments of one expert's call.
        decomposed: by module, the kinds of op to decompose.
        results: by scope, what that call returned.
    """

    def __init__(self, root: nn.Module, decomposed: Decomposed, *, training_probe: bool = False) -> None:
        super().__init__(self, root)
        self.decomposed, self.results = decomposed, dict[str, list[Value]]()
        self.tuple_lengths: dict[str, int] = {}  # By scope, that of its result, or 0 if that is no tuple.
        self.training_probe, self.frozen_norms = training_probe, set[nn.Module]()
        self.events: dict[str, list[Event]] = {}
        self.methods: dict[str, dict[str, Any]] = {}
        self.experts: dict[str, tuple[type, Inputs]] = {}
        self.nodes: list[Node] = []
        self.scopes: dict[str, Scope] = {}
        self.values = WeakIdKeyDictionary()
        self.stored = {id(tensor): path for path, tensor in reversed([*root.named_parameters(), *root.named_buffers()])}
        self.uses: Counter[Any] = Counter()

    def open_frame(self, forward: ScopedForward, label: str) -> Frame:
        use = self.uses[forward.path]
        self.uses[forward.path] += 1
        name = f"{forward.path}@{use}" if use else forward.path
        self.scopes[name], self.events[name] = Scope(decomposed=list(self.decomposed.get(forward.path, ()))), []
        if self.frame is not None:
            key = self.frame.next_key(forward.path, label)
            self.frame.scope.calls[key] = name
            event = Event(f"/{forward.path}", key, place_in_code(entering=True), name)
            self.events[self.frame.name or ""].append(event)
        return Frame(forward.path, forward.module, name, self.scopes[name])

    def run_module(self, forward: ScopedForward, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.frame is not None:
            self._label_weights(self.frame, operands_of(args, kwargs))
        if not isinstance(forward.module, HandPlacedQuantizer):
            return super().run_module(forward, args, kwargs)
        # The layer's own arithmetic is no place for a pass, so it becomes one node.
        parent, self.frame = self.frame, None
        try:
            x = operands_of(args, kwargs)[0]
            source, y = self.value(x), forward.original(*args, **kwargs).view_as(x)
            kind = "observer" if forward.module.observe_only else "fake_quantize"
            node = Node(Site(f"{forward.path}:{kind}#{self.uses[forward.path]}", kind), forward.path, "", "", [source])
            self.uses[forward.path] += 1
            self._add(node, [source], [y])
        finally:
            self.frame = parent
        if parent is not None:
            parent.mark(y, parent.label(x))
        return y

    def run_forward(self, forward: ScopedForward, args: Any, kwargs: dict[str, Any]) -> Any:
        if "expert" in (holder := forward.path.rpartition(".")[0]).rpartition(".")[2].lower():
            self.experts.setdefault(holder, (type(forward.module), Inputs(args, kwargs)))
        if forward.module in self.frozen_norms:
            result = frozen_norm(forward.module, *args, *kwargs.values())
        else:
            result = forward.original(*args, **kwargs)
        if self.frame is not None:
            self.results[self.frame.name or ""] = [self.value(tensor) for tensor in tensors_in(result)]
            self.tuple_lengths[self.frame.name or ""] = len(result) if isinstance(result, tuple) else 0
        return result

    def decomposes_embedding_bag(self, frame: Frame) -> bool:
        return True

    def run_idle_experts(self) -> None:
        """Run each expert that the example sent nothing to, on what another one got."""
        for holder, (kind, inputs) in list(self.experts.items()):
            for name, expert in lookup(self.root, holder).named_children():
                if type(expert) is kind and not self.uses[f"{holder}.{name}"]:
                    given = inputs.copied()
                    for tensor in given.tensors():
                        self.start(tensor, f"{holder}.{name}:input", "activation").depth = 1
                    with contextlib.suppress(Exception):  # It has other sizes, and stays in float.
                        given.call(expert)

    def value(self, tensor: Tensor) -> Value:
        if tensor not in self.values:
            path = self.stored.get(id(tensor))
            self.start(tensor, path or "constant", "weight" if path else "constant", path)
        return self.values[tensor]

    def start(self, tensor: Tensor, name: str, origin: Origin, path: str | None = None) -> Value:
        self.values[tensor] = Value(name, tuple(tensor.shape), tensor.dtype, origin, path)
        return self.values[tensor]

    def _label_weights(self, frame: Frame, operands: list[Tensor]) -> None:
        """Label the parameters and buffers among ``operands``, and note in the scope that later runs must do so too."""
        for tensor in operands:
            if (id(tensor) in self.stored and tensor.dim() > 1) or self._may_be_stack(frame, tensor):
                own = (item for table in tensor_tables(frame.module) for item in table.items())
                read = next((name for name, held in own if held is tensor), None) or f"/{self.stored[id(tensor)]}"
                if read not in frame.scope.reads and not frame.label(tensor).startswith("<"):
                    frame.scope.reads.append(read)
                    frame.mark(tensor, read)

    def _may_be_stack(self, frame: Frame, tensor: Tensor) -> bool:
        """Whether it is a stored tensor with three axes, or the sum of one and its adapters, which takes its place."""
        own = tensor_tables(frame.module)[0].values()
        return tensor.dim() == 3 and (id(tensor) in self.stored or any(held is tensor for held in own))

    def run_op(self, func: Any, kind: str, args: Any, kwargs: dict[str, Any]) -> Any:
        call, frame = Call(func, kind, args, kwargs), self.frame
        if frame is None:
            return call.run()
        operands = call.operands()
        self._label_weights(frame, operands)
        key = frame.op_key(call)
        inputs = [self.value(tensor) for tensor in operands]
        weights = [self.value(tensor) for tensor in call.weights()]
        self.events[frame.name or ""].append(Event(kind, key, place_in_code(entering=False)))
        if self.training_probe and (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
            raise QuantizationError("other ranks may never join a collective")
        if self.training_probe and (call.is_in_place() or kind == "set") and inputs and inputs[0].origin == "weight":
            return operands[0]
        labels = {index: frame.label(x) for index, x in enumerate(operands) if self._may_be_stack(frame, x)}
        result = _sketch(call) if kind == "linear" and _is_large_on_disk(call.weights()) else call.run()
        results = operands[:1] if kind == "setitem" else list(tensors_in(result))
        if not results and kind not in READS_VALUES:
            return result
        index = self.uses[frame.name, kind]
        self.uses[frame.name, kind] += 1
        node = Node(Site(f"{frame.name}:{kind}#{index}", kind), frame.path, frame.name or "", key, inputs)
        self._describe(node, call, operands, weights)
        node.options["labels"] = labels
        read = [] if kind in _READS_NOTHING else inputs[:1] if kind in READS_FIRST else inputs
        self._add(node, read, results)
        written = call.is_in_place() and node.outputs and node.outputs[0].origin == "activation"
        if written and (whole := base(results[0])) is not None:
            self.value(whole).origin = "activation"
        return result

    def _add(self, node: Node, read: list[Value], results: list[Tensor]) -> None:
        node.position = len(self.nodes)
        self.nodes.append(node)
        for value in read:
            value.consumers.append(node)
        origin: Origin = "constant"
        path = next((value.path for value in read if value.path and len(value.shape) > 1), None)
        if node.weights or any(value.origin == "activation" for value in read):
            origin, path = "activation", None
        elif any(value.origin == "weight" for value in read):
            origin = "weight"
        for index, tensor in enumerate(results):
            if id(tensor) in self.stored:  # A cast that changed nothing.
                continue
            value = self.start(tensor, node.name if len(results) == 1 else f"{node.name}.{index}", origin, path)
            value.producer, value.depth = node, max((v.depth for v in read), default=0) + bool(node.weights)
            node.outputs.append(value)

    def _describe(self, node: Node, call: Call, operands: list[Tensor], weights: list[Value]) -> None:
        """Note on ``node`` which operands are its data, weights and bias, and the options that passes ask about."""
        kind = call.kind
        if kind in ROLES and weights:
            data, bias = call.get(ROLES[kind].input), call.get(ROLES[kind].bias)
            node.data = next(index for index, tensor in enumerate(operands) if tensor is data)
            node.bias = None if bias is None else self.value(bias)
            if kind in ("matmul", "addmm"):
                # A product of two weights is a weight, and a product with a constant table is no layer.
                is_layer = node.inputs[node.data].origin == "activation" and weights[0].origin == "weight"
                weights = weights if is_layer and len(weights[0].shape) == 2 else []
        if all(w.origin != "activation" and w.dtype.is_floating_point and len(w.shape) > 1 for w in weights):
            node.weights = weights
        node.options["clip"], node.options["decomposable"] = call.clip(), can_decompose(call)
        if kind in ("add", "masked_fill", "where"):
            node.options["masks"] = any(_is_mask(value) for value in (*call.args, *call.kwargs.values()))
        if kind == "conv_transpose":
            node.options["groups"] = call.option(6, "groups", 1)
            node.options["dilated"] = call.option(7, "dilation", 1) not in (1, (1, 1), [1, 1])
        elif kind == "div":
            node.options["scaled"] = call.kwargs.get("rounding_mode") is not None
        elif kind == "avg_pool":
            node.options["whole"] = call.func.__name__.startswith("adaptive")
            node.options["scaled"] = bool(call.option(4, "ceil_mode") or call.option(6, "divisor_override"))
        elif kind == "mean":
            axes = call.get(Argument(1, ("dim", "axis")))
            node.options["axes"] = [] if axes is None else list(axes) if isinstance(axes, tuple | list) else [axes]
        elif kind in ("add", "sub", "addmm"):
            node.options["scaled"] = call.kwargs.get("alpha", 1) != 1 or call.kwargs.get("beta", 1) != 1
        elif kind == ATTENTION and (mask := call.get(ATTENTION_MASK)) is not None:
            node.mask = self.value(mask)
        elif kind in ("transpose", "permute"):
            sizes = [
                axis for value in call.args[1:] for axis in (value if isinstance(value, tuple | list) else [value])
            ]
            node.options["axes"] = sizes
        elif kind == "einsum":
            node.options["equation"] = str(call.args[0])
        elif kind == "pad":
            node.options["value"] = call.option(3, "value")
        elif kind == "interpolate":
            node.options["mode"] = call.option(3, "mode", "nearest")
        elif call.func is nn.functional.batch_norm and not call.option(5, "training"):
            tensors = [call.option(position, name) for position, name in enumerate(NORM_TENSORS, 1)]
            if all(tensor is None or id(tensor) in self.stored for tensor in tensors):
                node.options["tensors"] = [None if tensor is None else self.stored[id(tensor)] for tensor in tensors]
                node.options["eps"] = call.option(7, "eps", 1e-5)


def _is_large_on_disk(weights: list[Tensor]) -> bool:
    return any(w.dim() == 2 and len(w) > _MOST_EXPERTS and is_mapped(w) for w in weights)


def _sketch(call: Call) -> Tensor:
    """Compute a linear layer's first outputs, and repeat those. A recording then reads little of a model on disk."""
    x, weight, bias = call.get(ROLES["linear"].input), call.weights()[0], call.get(ROLES["linear"].bias)
    first = call.run_on(x, weight[:_SKETCHED], None if bias is None else bias[:_SKETCHED])
    return first.index_select(-1, torch.arange(len(weight), device=first.device) % _SKETCHED)


def _is_mask(value: Any) -> bool:
    """Whether an argument could be an additive attention mask: all zero or hugely negative."""
    if isinstance(value, Tensor):
        return value.is_floating_point() and bool(((value == 0) | (value <= _MASKED)).all())
    return isinstance(value, int | float) and value <= _MASKED


def record(model: nn.Module, example: Inputs, *, whole: bool = True, decomposed: Decomposed | None = None) -> Recorder:
    """Run ``model`` once in eval mode, which is the form that gets deployed, and leave it as it was.

    With ``whole``, the idle experts run too, and the user's own modules once more in training mode.
    """
    recorder = Recorder(model, decomposed or {})
    own = [module for module in model.modules() if is_user_defined(type(module))]
    with _recording(recorder, example) as inputs:
        with explained("the model rejected example_inputs", advice=_FORMS), noting_methods(recorder, recorder.methods):
            result = _call(model, inputs)
        if whole:
            recorder.run_idle_experts()
    for tensor in tensors_in(result):
        recorder.value(tensor).escapes = True
    if whole and own:
        training_probe = Recorder(model, recorder.decomposed, training_probe=True)
        before = [dict(vars(module)) for module in own]
        # Training may need more than the example has, such as targets. What ran until then still counts.
        with (
            contextlib.suppress(Exception),
            warnings.catch_warnings(action="ignore"),
            _recording(training_probe, example) as inputs,
        ):
            for module in own:
                module.training = not isinstance(module, BatchNorm)
            inputs.call(model)
        for module, attributes in zip(own, before, strict=True):
            vars(module).clear()
            vars(module).update(attributes)
        if "" in recorder.events and "" in training_probe.events:
            match_training(recorder.scopes, "", "", recorder.events, training_probe.events)
    return recorder


def _call(model: nn.Module, inputs: Inputs) -> Any:
    try:
        return inputs.call(model)
    except compile_error() as error:
        raise QuantizationError(
            "a part of the model compiles itself whole, and qatkit can't follow it there; use Python's if or "
            "torch.where for torch.cond, scaled_dot_product_attention for flex_attention (in transformers, "
            "attn_implementation='sdpa'), and torch.compile only on the whole prepared model"
        ) from error


@contextlib.contextmanager
def _recording(recorder: Recorder, example: Inputs) -> Iterator[Inputs]:
    model, example = recorder.root, example.copied()
    for index, tensor in enumerate(example.tensors()):
        recorder.start(tensor, f"input{index}", "activation")
    with evaluating(model):
        recorder.frozen_norms = set(filter(computes_frozen_norm, model.modules()))
        adapters = merge_adapters(model)
        try:
            wrap(model, recorder)
            yield example
        finally:
            unwrap(model, recorder)
            for layer in adapters:
                del layer.__dict__["forward"]
