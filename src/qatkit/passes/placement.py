"""The passes that place quantizers where a runtime can fuse them into integer kernels."""

import dataclasses

from qatkit.graph.calls import ROLES
from qatkit.graph.dataflow import Node, Value
from qatkit.graph.graph import Graph
from qatkit.graph.plan import Fold
from qatkit.passes import flow
from qatkit.passes.policy import Policy
from qatkit.quantizers.format import Format

_OUTPUT_AXIS = {"conv_transpose": 1, "matmul": 1, "addmm": 1}
_MATRIX_PRODUCTS = frozenset({"linear", "matmul", "addmm"})


class PlacementPass:
    def __init__(self, *, policy: Policy) -> None:
        self.policy = policy

    def apply(self, graph: Graph) -> Graph:
        for node in graph.nodes:
            self.visit(graph, node)
        graph._drop_unused_quantizers()
        return graph

    def visit(self, graph: Graph, node: Node) -> None:
        raise NotImplementedError


def format_of(graph: Graph, name: str) -> Format:
    return graph._engine.quantizers[name].format


def is_dynamic(graph: Graph, name: str) -> bool:
    return graph._engine.quantizers[name]._follows


def quantize_input(graph: Graph, node: Node, index: int, format: Format) -> None:
    """Quantize one operand of ``node``. Ops that take the same tensor in the same format share a quantizer."""
    shared = [name for name in flow.input_quantizers(node.inputs[index]) if format_of(graph, name) == format]
    name = f"{node.name}.input" + (str(index) if not node.weights and len(node.inputs) > 1 else "")
    node.site.inputs[index] = shared[0] if shared else graph._engine.add_quantizer(name, format, "activation")


def quantize_output(graph: Graph, node: Node, fallback: Format) -> str:
    """Quantize the result of ``node`` at its source, in place of the quantizers that its users have for it."""
    users = list(flow.uses(node.outputs[0]))
    taken = [(user, index) for user, index in filter(None, users) if index in user.site.inputs]
    taken = [(user, index) for user, index in taken if not is_dynamic(graph, user.site.inputs[index])]
    formats = [format_of(graph, user.site.inputs[index]) for user, index in taken]
    format = max(formats, key=lambda f: f.bits, default=fallback)
    if len(taken) < len(users) or not users:
        # Few bits are for multiplications. Sums, float ops and the caller get at least eight.
        format = dataclasses.replace(format, bits=max(format.bits, 8))
    node.site.output = graph._engine.add_quantizer(node.name, format, "activation")
    for (user, index), wanted in zip(taken, formats, strict=True):
        if wanted == format:
            user.site.inputs[index] = node.site.output
    return node.site.output


def is_integer_layer(graph: Graph, node: Node) -> bool:
    """Whether ``node`` multiplies integer codes by integer codes, with one fixed scale for each sum."""
    if node.kind not in ROLES or node.data not in node.site.inputs or not any(node.site.weights):
        return False
    blocked = format_of(graph, node.site.weights[0] or "").granularity == "block"
    return not blocked and not is_dynamic(graph, node.site.inputs[node.data])


class QuantizeWeightedOps(PlacementPass):
    """``op(x, W) → op(quantize(x), quantize(W))``. Embeddings and recurrent layers quantize their weights alone."""

    def visit(self, graph: Graph, node: Node) -> None:
        if not node.weights:
            return
        node.site.axis = _OUTPUT_AXIS.get(node.kind, 0)
        weight, activation = self.policy.format(node, "weight"), self.policy.format(node, "activation")
        if weight is not None:
            node.site.weights = [self._weight(graph, node, value, weight) for value in node.weights]
        if activation is not None and node.kind in ROLES and node.inputs[node.data].dtype.is_floating_point:
            quantize_input(graph, node, node.data, activation)
        bias = node.bias
        plain_bias = bias is None or (
            bias.origin != "activation" and bias.shape == (node.weights[0].shape[node.site.axis],)
        )
        whole = node.options.get("groups", 1) == 1 and not node.options.get("scaled")
        node.site.integer_bias = is_integer_layer(graph, node) and plain_bias and whole

    def _weight(self, graph: Graph, node: Node, value: Value, format: Format) -> str:
        if format.granularity == "block" and node.kind.startswith("conv"):
            # No runtime has a kernel for blocks in a convolution, and a depthwise one would get a scale per weight.
            format = dataclasses.replace(format, granularity="channel", block_size=None)
        axis = {"tensor": None, "channel": node.site.axis, "block": 1 - node.site.axis}[format.granularity or ""]
        name = value.path if value.producer is None and value.path else f"{node.name}.weight"
        if len(node.weights) > 1 and name != value.path:
            name += str(node.weights.index(value))
        earlier = graph._engine.quantizers.get(name)
        if earlier is not None and (earlier.format, earlier._groups.axis) == (format, axis):
            return name
        name = name if earlier is None else f"{node.name}.weight"
        return graph._engine.add_quantizer(name, format, "weight", axis, value.shape)


class FoldBatchNorm(PlacementPass):
    """``batch_norm(op(x, W)) → op(x, W′) + b′`` in the deployed model. Training still runs the batch norm."""

    def visit(self, graph: Graph, node: Node) -> None:
        if node.kind not in ("conv", "conv_transpose", "linear") or not any(node.site.weights):
            return
        output, norm = node.outputs[0], node.outputs[0].only_consumer
        channels_second = len(output.shape) == len(node.weights[0].shape) and node.options.get("groups", 1) == 1
        if norm is None or "tensors" not in norm.options or norm.inputs[0] is not output or not channels_second:
            return
        if format_of(graph, node.site.weights[0] or "").granularity == "block":
            return
        if node.bias is None or (node.bias.origin != "activation" and len(node.bias.shape) == 1):
            mean, variance, gamma, beta = norm.options["tensors"]
            node.site.fold = Fold(norm.module, mean, variance, gamma, beta, norm.options["eps"])
            norm.site.folded = True


def _fused_end(node: Node) -> Node:
    """Return the last of the ops that a runtime runs as one with ``node``."""
    if node.site.fold is not None:
        node = node.outputs[0].consumers[0]
    follower = node.outputs[0].only_consumer
    return follower if follower is not None and flow.is_rectifier(follower) else node


class QuantizeConvolutionOutputs(PlacementPass):
    """``conv → [batch norm] → [ReLU] → quantize``: a convolution is integer only if its output is.

    Matrix products have integer kernels with float outputs, which are more accurate, so theirs stay in float.
    """

    def visit(self, graph: Graph, node: Node) -> None:
        if node.kind == "conv" and is_integer_layer(graph, node):
            node.site.result = quantize_output(graph, _fused_end(node), format_of(graph, node.site.inputs[node.data]))


class QuantizeResiduals(PlacementPass):
    """``add(a, b) → [ReLU] → quantize``, where both operands are quantized already.

    Sums with a float operand, such as a transformer's stream, a mask or an epsilon, are left alone.
    """

    def visit(self, graph: Graph, node: Node) -> None:
        if node.kind != "add" or len(node.inputs) != 2 or node.options["scaled"]:
            return
        format = self.policy.format(node, "activation")
        sources = [flow.source_quantizer(value) for value in node.inputs]
        names = [
            source or next(iter(flow.input_quantizers(value)), None)
            for source, value in zip(sources, node.inputs, strict=True)
        ]
        if format is None or not any(sources) or not all(value.is_float_activation for value in node.inputs):
            return
        if all(name and format_of(graph, name).bits >= 8 and not is_dynamic(graph, name) for name in names):
            node.site.inputs = {index: name or "" for index, name in enumerate(names)}
            node.site.result = quantize_output(graph, _fused_end(node), format_of(graph, names[0] or ""))


class HoistQuantizers(PlacementPass):
    """Move a quantizer from the ops that use a tensor up to the op that makes it, where the two then fuse.

    That is a ReLU, or a concatenation or an average of quantized tensors. It takes every user to want the same format,
    so a concatenation that the model returns keeps each part on its own grid.
    """

    def visit(self, graph: Graph, node: Node) -> None:
        if node.site.output is not None or len(node.outputs) != 1 or not node.outputs[0].is_float_activation:
            return
        sources = [flow.source_quantizer(value) for value in node.inputs]
        merges = node.kind in ("cat", "avg_pool") and all(sources)
        if not merges and not flow.is_rectifier(node):
            return
        users = list(flow.uses(node.outputs[0], through_selections=False))
        names = [user and user[0].site.inputs.get(user[1]) for user in users]
        formats = {format_of(graph, name) for name in names if name}
        if all(name and not is_dynamic(graph, name) for name in names) and len(formats) == 1:
            quantize_output(graph, node, formats.pop())
