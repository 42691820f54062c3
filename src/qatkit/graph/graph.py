"""A recorded model together with the plan that passes are writing for it."""

from typing import Any

import torch
from torch import nn

from qatkit.errors import QuantizationError
from qatkit.graph.dataflow import Node
from qatkit.graph.engine import Engine, find_engine
from qatkit.graph.frames import ScopedForward
from qatkit.graph.inputs import as_inputs
from qatkit.graph.plan import Plan, Site
from qatkit.graph.record import record

_PRODUCTS = frozenset({
    "matmul", "rmatmul", "addmm", "baddbmm", "einsum", "tensordot", "bilinear", "convolution", "conv", "conv_transpose",
    "linear", "embedding", "embedding_bag", "grouped_mm", "deform_conv2d",
})  # fmt: skip


class Graph:
    """What ``capture`` returns and passes edit.

    Attributes:
        nodes: the recorded ops, in the order in which they ran.
    """

    def __init__(self, model: nn.Module, nodes: list[Node], plan: Plan) -> None:
        self.nodes = nodes
        self._parameters = {path: parameter.shape for path, parameter in model.named_parameters()}
        self._engine = Engine(model, plan)

    def module(self) -> nn.Module:
        """Return the user's module, running the plan so far."""
        scopes = self._engine.plan.scopes
        for scope in scopes.values():
            scope.sites.clear()
        for node in self.nodes:
            # A weighted op that stays in float keeps an empty site, which tells it from one that was never recorded.
            if node.weights or node.site != Site(node.name, node.kind) or "tensors" in node.options:
                scopes[node.scope].sites.setdefault(node.kind, {})[node.key] = node.site
        left = {
            node.name: "left out by the recipe" for node in self.nodes if node.weights and not any(node.site.weights)
        }
        self._engine.plan.floats = left | self._unquantizable()
        self._engine.attach()
        return self._engine.root

    def _unquantizable(self) -> dict[str, str]:
        """Return the layers that no pass can quantize, with the reason."""
        found, reached = {}, set()
        for node in self.nodes:
            reached |= {value.name for value in node.inputs}
            matrix = any(
                value.origin == "weight" and len(value.shape) > 1 and value.path in self._parameters
                for value in node.inputs
            )
            if node.kind in _PRODUCTS and matrix and not node.weights and node.outputs[0].origin == "activation":
                found[node.name] = f"there is no integer form of this {node.kind} with a weight"
        for path, shape in self._parameters.items():
            if len(shape) > 1 and path not in reached:
                found[path] = "the example never reached it"
        return found

    def _drop_unused_quantizers(self) -> None:
        """Keep the quantizers that a site uses, in the order in which they run."""
        sites = [node.site for node in self.nodes]
        self._engine.keep(
            [name for site in sites for name in (*site.inputs.values(), *site.weights, site.output) if name]
        )


def capture(model: nn.Module, example_inputs: Any) -> Graph:
    """Record one run of ``model`` in eval mode. The model is unchanged until ``graph.module()`` is called."""
    if find_engine(model) is not None or any(isinstance(part.forward, ScopedForward) for part in model.modules()):
        raise QuantizationError("this model is prepared already; to try other settings, prepare a fresh float model")
    for path, module in model.named_modules():
        if isinstance(
            module, torch.jit.ScriptModule | nn.parallel.DistributedDataParallel | nn.DataParallel
        ) or hasattr(module, "_orig_mod"):
            raise QuantizationError(
                f"{path or 'the model'} is a {type(module).__name__}; prepare the plain model, then wrap it"
            )
    if any(nn.parameter.is_lazy(parameter) or parameter.is_meta for parameter in model.parameters()):
        raise QuantizationError("the model has parameters without values (lazy or on the meta device); fill them first")
    example = as_inputs(example_inputs)
    recording = record(model, example)
    return Graph(model, recording.nodes, Plan(scopes=recording.scopes, example=example.describe()))
