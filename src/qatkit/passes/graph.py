"""A recorded model together with the plan that passes are writing for it."""

import copy
import difflib
import json
import os
from typing import Any

import torch
from torch import nn

from qatkit.passes.stacks import with_stacks
from qatkit.plan import Plan
from qatkit.quantizers.quantizer import Quantizer
from qatkit.recording.calls import ROLES, STACK, output_axis
from qatkit.recording.dataflow import Node, Value
from qatkit.recording.frames import ScopedForward
from qatkit.recording.inputs import Inputs, as_inputs
from qatkit.recording.record import Decomposed, record
from qatkit.run.attachment import attach
from qatkit.run.engine import Engine, find_engine
from qatkit.snapshots import copy_model
from qatkit.support import files
from qatkit.support.errors import QuantizationError
from qatkit.support.sharding import is_sharded
from qatkit.support.torch_internals import is_compiled
from qatkit.targets import target_named

_PRODUCTS = frozenset({
    "matmul", "rmatmul", "addmm", "baddbmm", "einsum", "tensordot", "bilinear", "convolution", "conv", "conv_transpose",
    "linear", "embedding", "embedding_bag", "grouped_mm", "deform_conv2d", "linalg_matmul", "linalg_multi_dot", "inner",
    "mv", "addmv", "addbmm", "conv_tbc",
})  # fmt: skip


class Graph:
    """What ``capture`` returns and passes edit. Print it to see the ops and their quantizers.

    Attributes:
        nodes: the recorded ops, in the order in which they ran.
    """

    def __init__(self, model: nn.Module, example: Inputs, nodes: list[Node], plan: Plan) -> None:
        self.nodes = nodes
        self.example, self._is_copy = example, False
        self._parameters = {path: parameter.shape for path, parameter in model.named_parameters()}
        self.engine = Engine(model, plan)

    def module(self) -> nn.Module:
        """Return the user's module, running the plan so far; a copy, once a pass has changed weights or layers."""
        self.settle()
        attach(self.engine)
        return self.engine.root

    def value(self, name: str) -> Value:
        """Return the tensor of that name: ``input0``, a parameter's path, or the name of the op that makes it."""
        values = {value.name: value for node in self.nodes for value in (*node.inputs, *node.outputs)}
        if name not in values:
            closest = difflib.get_close_matches(str(name), values, n=1, cutoff=0)
            raise QuantizationError(f"the graph has no tensor {name!r}; the closest is {closest[0]!r}")
        return values[name]

    def rewire(self, node: Node, value: Value) -> None:
        """Make ``node`` read ``value``, a result of ``InsertQuantizeLinear``, in place of the tensor behind it."""
        if value.producer is None or value.producer.kind != "dequantize_linear":
            raise QuantizationError("rewire takes the result of InsertQuantizeLinear.insert_dequant_op")
        source, name = value.producer.inputs[0], value.producer.site.inputs[0]
        if source not in node.inputs:
            raise QuantizationError(f"{node.name} does not read {source.name}")
        if source in node.weights and node.kind in ROLES:
            node.site.weights, node.site.axis = [name], output_axis(node.kind)
        else:
            node.site.inputs |= {index: name for index, operand in enumerate(node.inputs) if operand is source}
        self.engine.add(value.producer.options["quantizer"])
        self.settle()

    def output_ranges(self, path: str | os.PathLike[str] | None = None) -> dict[str, float]:
        """Return the thresholds that ``OutScaleForInferencePass`` noted, by tensor; with ``path``, also as JSON."""
        ranges = {
            value.name: node.attributes[key]
            for node in self.nodes
            for index, value in enumerate(node.outputs)
            if (key := f"Out{index}_threshold") in node.attributes
        }
        if not ranges:
            raise QuantizationError("the graph has no output ranges; apply OutScaleForInferencePass first")
        if path is not None:
            files.write(files.destination(path), json.dumps(ranges, indent=2).encode())
        return ranges

    def __str__(self) -> str:
        return "\n".join(_describe(node, self.engine.quantizers) for node in self.nodes)

    # For the passes.

    def settle(self) -> "Graph":
        """Finish a pass: write the nodes' sites into the plan, and drop the quantizers that no site uses."""
        plan = self.engine.plan
        for scope in plan.scopes.values():
            scope.sites.clear()
        for node in self.nodes:
            # A weighted op that stays in float keeps an empty site, which tells it from one that was never recorded.
            if node.key and (node.weights or node.site.quantizers() or "tensors" in node.options):
                plan.scopes[node.scope].sites.setdefault(node.kind, {})[node.key] = node.site
        left = [node for node in self.nodes if node.weights and not any(node.site.weights)]
        left = [node for node in left if not any(weight.is_quantized for weight in node.weights)]
        plan.floats = {node.name: "left out by the recipe" for node in left} | self.unquantizable()
        self.engine.hold([self.engine.quantizers[name] for node in self.nodes for name in node.site.quantizers()])
        return self

    def leave_original(self) -> None:
        """Switch to a copy of the model, before a change that must not reach the user's own."""
        if not self._is_copy:
            memo: dict[int, Any] = {}
            copy_model(self.engine.root, memo=memo)
            self.engine, self._is_copy = copy.deepcopy(self.engine, memo), True
            for node in self.nodes:
                node.site = copy.deepcopy(node.site)
            self.settle()

    def unquantizable(self) -> dict[str, str]:
        """Return the layers that no pass can quantize, with the reason."""
        found, reached, target = {}, set(), target_named(self.engine.plan.target)
        stacks = {node.weights[0].path for node in self.nodes if node.kind == STACK}
        matrices = self._parameters.keys() - stacks
        for node in self.nodes:
            reached |= {value.name for value in node.inputs}
            matrix = any(
                value.origin == "weight" and len(value.shape) > 1 and value.path in matrices for value in node.inputs
            )
            if node.kind in _PRODUCTS and matrix and not node.weights and node.outputs[0].origin == "activation":
                found[node.name] = f"there is no integer form of this {node.kind} with a weight"
            elif node.weights and not target.has_layer(node) and not target.is_for_language_models:
                found[node.name] = f"{target.name} has no integer form of {node.kind}"
        # A runtime of language models takes the parts that text does not reach, such as a vision tower, in float.
        for path, shape in () if target.is_for_language_models else self._parameters.items():
            is_pefts = any(part in f".{path}" for part in (".lora_", ".original_module."))  # Merged, or set aside.
            if sum(length > 1 for length in shape) > 1 and path not in reached and not is_pefts:
                found[path] = "the example never reached it"
        return found


def _describe(node: Node, quantizers: dict[str, Quantizer]) -> str:
    """Return ``name = kind(operands) -> dtype[shape]``, with each quantizer around the tensor that it takes."""
    site = node.site

    def around(name: str | None, text: str) -> str:
        return text if name is None else quantizers[name].around(text)

    weights = dict(zip(node.weights, site.weights, strict=False))
    operands = [around(site.inputs.get(i) or weights.get(value), value.name) for i, value in enumerate(node.inputs)]
    call = around(site.output, f"{node.kind}({', '.join(operands)})")
    for name in site.observers.values():
        call = around(name, call)
    results = ", ".join(f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}" for value in node.outputs)
    notes = [f"{key}={value:.4g}" if isinstance(value, float) else f"{value}" for key, value in node.attributes.items()]
    notes += ["folded"] * site.folded
    return f"{node.name} = {call} -> {results or 'Python'}" + (f"  # {', '.join(notes)}" if notes else "")


def check_plain(model: nn.Module) -> None:
    """Raise unless ``model`` is a float model that a plan can be attached to."""
    if find_engine(model) is not None or any(isinstance(part.forward, ScopedForward) for part in model.modules()):
        raise QuantizationError("this model is prepared already; to try other settings, prepare a fresh float model")
    for path, module in model.named_modules():
        wrappers = torch.jit.ScriptModule, nn.parallel.DistributedDataParallel, nn.DataParallel
        if isinstance(module, wrappers) or is_compiled(module):
            raise QuantizationError(
                f"{path or 'the model'} is a {type(module).__name__}; prepare the plain model, then wrap it"
            )
    if any(nn.parameter.is_lazy(parameter) or parameter.is_meta for parameter in model.parameters()):
        raise QuantizationError("the model has parameters without values (lazy or on the meta device); fill them first")
    if is_sharded(model):
        raise QuantizationError("the model is sharded; prepare the plain model, then shard it")


def capture(model: nn.Module, example_inputs: Any) -> Graph:
    """Record one run of ``model`` in eval mode. The model is unchanged until ``graph.module()`` is called."""
    return capture_with(model, example_inputs, {})


def capture_with(model: nn.Module, example_inputs: Any, decomposed: Decomposed) -> Graph:
    """Do what ``capture`` does, with the kinds of op in ``decomposed`` recorded as several simpler ones."""
    check_plain(model)
    example = as_inputs(example_inputs)
    recording = record(model, example, decomposed=decomposed)
    nodes = with_stacks(recording.nodes, dict(model.named_parameters()))
    # A method that ran no module and no op with a weight has nothing to quantize.
    layers = {path for scope in recording.scopes.values() for path in scope.calls} | {n.key for n in nodes if n.weights}
    stems = {key.rpartition("#")[0] for key in layers}
    methods = {name: entry for name, entry in recording.methods.items() if stems & entry["counts"].keys()}
    plan = Plan(scopes=recording.scopes, example=example.describe(), methods=methods)
    return Graph(model, example.copied(), nodes, plan)
