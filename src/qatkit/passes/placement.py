"""The steps of placing a recipe's quantizers where a runtime can fuse them into integer kernels."""

import dataclasses

from qatkit.formats.format import Format
from qatkit.passes import flow
from qatkit.passes.graph import Graph
from qatkit.passes.policy import Policy
from qatkit.recording.calls import ROLES
from qatkit.recording.dataflow import Node, Value


def format_of(graph: Graph, name: str) -> Format:
    return graph._engine.quantizers[name].format


def is_dynamic(graph: Graph, name: str) -> bool:
    return graph._engine.quantizers[name]._follows


def quantize_input(graph: Graph, node: Node, index: int, format: Format) -> None:
    """Quantize one operand of ``node``. Ops that take the same tensor in the same format share a quantizer."""
    shared = [name for name in flow.input_quantizers(node.inputs[index]) if format_of(graph, name) == format]
    name = flow.input_name(node, index)
    node.site.inputs[index] = shared[0] if shared else graph._engine.add_quantizer(name, format, "activation")


def quantize_output(graph: Graph, node: Node, fallback: Format) -> str:
    """Quantize the result of ``node`` at its source, in place of the quantizers that its users have for it."""
    users = list(flow.uses(node.outputs[0]))
    taken = [(user, index) for user, index in filter(None, users) if index in user.site.inputs]
    taken = [(user, index) for user, index in taken if not is_dynamic(graph, user.site.inputs[index])]
    taken = [(user, index) for user, index in taken if format_of(graph, user.site.inputs[index]).type == fallback.type]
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
    """Whether ``node`` is a static layer whose codes are all integers."""
    if not is_static_layer(graph, node):
        return False
    names = node.site.weight, node.site.inputs[node.data]
    return all(format_of(graph, name).type == "int" for name in names)


def is_static_layer(graph: Graph, node: Node) -> bool:
    """Whether ``node`` multiplies codes by codes, with one fixed scale for each sum."""
    if node.kind not in ROLES or node.data not in node.site.inputs or not any(node.site.weights):
        return False
    blocked = format_of(graph, node.site.weight).granularity == "block"
    return not blocked and not is_dynamic(graph, node.site.inputs[node.data])


def quantize_layer(graph: Graph, node: Node, policy: Policy) -> None:
    """Quantize a weighted op's weights and input. Embeddings and recurrent layers get their weights done alone."""
    weight, activation = policy.format(node, "weight"), policy.format(node, "activation")
    if weight is not None:
        node.site.weights = [_quantize_weight(graph, node, value, weight) for value in node.weights]
    if activation is not None and node.kind in ROLES and node.inputs[node.data].dtype.is_floating_point:
        quantize_input(graph, node, node.data, activation)
    bias, channels = node.bias, node.weights[0].shape[node.site.axis]
    plain_bias = bias is None or (bias.origin != "activation" and bias.shape == (channels,))
    whole = node.options.get("groups", 1) == 1 and not node.options.get("scaled")
    node.site.integer_bias = policy.target.integer_bias and is_integer_layer(graph, node) and plain_bias and whole


def _quantize_weight(graph: Graph, node: Node, value: Value, format: Format) -> str:
    if format.granularity == "block" and node.kind.startswith("conv"):
        # No runtime has a kernel for blocks in a convolution, and a depthwise one would get a scale per weight.
        format = dataclasses.replace(format, granularity="channel", block_size=None)
    axis = {"tensor": None, "channel": node.site.axis, "block": 1 - node.site.axis}[format.granularity or ""]
    name = flow.weight_name(node, value)
    earlier = graph._engine.quantizers.get(name)
    if earlier is not None and (earlier.format, earlier._groups.axis) == (format, axis):
        return name
    name = name if earlier is None else flow.own_weight_name(node, value)
    return graph._engine.add_quantizer(name, format, "weight", axis, value.shape)


def fused_end(node: Node) -> Node:
    """Return the last of the ops that a runtime runs as one with ``node``."""
    if node.site.fold is not None:
        node = node.outputs[0].consumers[0]
    follower = node.outputs[0].only_consumer
    return follower if follower is not None and flow.is_rectifier(follower) else node


def quantize_sum(graph: Graph, node: Node, policy: Policy) -> None:
    """Make a residual sum of quantized layers integer, in the way that the target needs.

    Sums with a float operand, such as a transformer's stream, a mask or an epsilon, are left alone.
    """
    if policy.format(node, "activation") is None:
        return
    sources = [flow.source_quantizer(value) for value in node.inputs]
    names = [
        source or next(iter(flow.input_quantizers(value)), "")
        for source, value in zip(sources, node.inputs, strict=True)
    ]
    usable = [bool(name) and format_of(graph, name).bits >= 8 and not is_dynamic(graph, name) for name in names]
    if policy.target.integer_outputs:
        if any(sources) and all(usable) and all(format_of(graph, name).type == "int" for name in names):
            node.site.inputs = dict(enumerate(names))
            node.site.result = quantize_output(graph, fused_end(node), format_of(graph, names[0]))
        return
    # The sum fuses into the convolution of the main branch, whose output stays in float.
    skip = flow.shortcut(node)
    main = flow.convolution_behind(node.inputs[1 - skip])
    if main is not None and is_static_layer(graph, main):
        if usable[skip]:
            node.site.inputs[skip] = names[skip]
        else:
            format = format_of(graph, main.site.inputs[main.data])
            quantize_input(graph, node, skip, dataclasses.replace(format, bits=max(format.bits, 8)))
