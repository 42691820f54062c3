"""Questions about dataflow that several passes ask."""

import math
from collections.abc import Callable, Collection, Iterable

from qatkit.recording.calls import REARRANGES, SELECTS, WEIGHTED
from qatkit.recording.dataflow import Node, Value

_CASTS = frozenset({"to", "float", "type_as", "detach"})
_MAGNIFY = frozenset({"sqrt", "rsqrt", "log", "log2", "reciprocal", "rtruediv", "rdiv"})
_STATISTICS = frozenset({"mean", "sum", "clamp", "clamp_min", "pow", "square", "abs"})
_IN_STREAM = frozenset({"add", "sub", "mul", "cat", "expand"})
NORMS = frozenset({"layer_norm", "rms_norm", "group_norm"})


def table_kind(node: Node) -> str:
    """Return an op's key in a target's table. Runtimes distinguish some cases that are one op in PyTorch."""
    kind, alone = node.kind, len(node.inputs) == 1
    if kind in WEIGHTED and not node.weights:
        return "activation_product" if kind == "matmul" else f"{kind} of activations"
    if node.options.get("clip"):
        return "relu" if is_rectifier(node) else "clamp"
    if kind == "avg_pool" and node.options["whole"] and math.prod(node.outputs[0].shape[2:]) == 1:
        return "mean"
    if kind == "interpolate" and not rearranges(node):
        return "resize" if node.options["mode"] == "bilinear" else f"{node.options['mode']} resize"
    if kind in ("pad", "clamp") and not keeps_grid(node):
        return f"{kind} with a value"
    if kind in ("max", "min") and len(node.inputs) == 2:
        return f"{kind}imum"
    return "mul" if kind == "div" and alone else "clone" if kind in _CASTS and rearranges(node) else kind


def upstream(nodes: Iterable[Node], through: Callable[[Node], bool] = lambda node: True) -> set[Node]:
    """Return the ops whose results reach ``nodes``, as far as an unbroken chain of ops that pass ``through``."""
    return _reached(nodes, lambda node: (value.producer for value in node.inputs if node in value.consumers), through)


def downstream(nodes: Iterable[Node], through: Callable[[Node], bool] = lambda node: True) -> set[Node]:
    return _reached(nodes, lambda node: (user for value in node.outputs for user in value.consumers), through)


def _reached(
    nodes: Iterable[Node], neighbours: Callable[[Node], Iterable[Node | None]], through: Callable[[Node], bool]
) -> set[Node]:
    found, pending = set[Node](), list(nodes)
    while pending:
        for node in neighbours(pending.pop()):
            if node is not None and node not in found and through(node):
                found.add(node)
                pending.append(node)
    return found


def divisors(nodes: list[Node]) -> set[Node]:
    """Return the ops that compute a variance, a norm or another divisor, which must not be rounded to zero."""

    def is_statistic(node: Node) -> bool:
        one_tensor = len({value for value in node.inputs if value.origin == "activation"}) == 1
        return node.kind in _STATISTICS or (node.kind in ("add", "mul", "div") and one_tensor) or keeps_grid(node)

    taken = [n.inputs[-1] for n in nodes if n.kind in _MAGNIFY or n.kind == "pow" or (n.kind == "div" and n.inputs[1:])]
    last = {value.producer for value in taken if value.producer is not None and is_statistic(value.producer)}
    return last | upstream(last, is_statistic)


def residual_stream(norms: Collection[Node]) -> set[Node]:
    """Return the sums that reach ``norms`` past no layer, with the ops that scale and join their terms."""
    found = upstream(norms, lambda node: table_kind(node) in _IN_STREAM or keeps_grid(node))
    sums = [node for node in found if node.kind == "add"]
    terms = upstream(sums, found.__contains__)
    return {node for node in (*sums, *terms) if not keeps_grid(node)}


def rearranges(node: Node) -> bool:
    """Whether the op's result holds the values of its first operand, and no others but zero."""
    if node.kind == "pad":
        return not node.options["value"]
    if node.kind == "interpolate":
        return node.options["mode"].startswith("nearest")
    return node.kind in REARRANGES | _CASTS and all(value.dtype == node.inputs[0].dtype for value in node.outputs)


def keeps_grid(node: Node) -> bool:
    """Whether the op's result lies on the grid of its input, since it only moves or selects values."""
    return rearranges(node) or node.kind in SELECTS


def computed_by(value: Value) -> Node | None:
    """Return the op that computed the numbers in ``value``, looking past those that only move or select them."""
    while (node := value.producer) is not None and keeps_grid(node):
        value = node.inputs[0]
    return node


def is_rectifier(node: Node) -> bool:
    return node.options.get("clip") in ((0.0, math.inf), (0.0, 6.0))


def input_quantizers(value: Value) -> list[str]:
    """Return the quantizers that ops put on ``value`` as their operand."""
    return [name for node in value.consumers for index, name in node.site.inputs.items() if node.inputs[index] is value]


def input_name(node: Node, index: int) -> str:
    return f"{node.name}.input" + (str(index) if not node.weights and len(node.inputs) > 1 else "")


def weight_name(node: Node, weight: Value) -> str:
    """Return the parameter's path, or a name after the op for a weight that is computed."""
    if weight.producer is None and weight.path:
        return weight.path
    return own_weight_name(node, weight)


def own_weight_name(node: Node, weight: Value) -> str:
    """Return a name for this op's use of ``weight`` alone."""
    return f"{node.name}.weight" + (str(node.weights.index(weight)) if len(node.weights) > 1 else "")


def convolution_behind(value: Value) -> Node | None:
    """Return the convolution that makes ``value``, with nothing but batch norm and dropout between."""
    node = value.producer
    while node is not None and node.kind in ("batch_norm", "dropout"):
        node = node.inputs[0].producer
    return node if node is not None and node.kind == "conv" else None


def shortcut(add: Node) -> int:
    """Return which operand of a residual sum is its shortcut: the one used first, or else with fewer layers behind."""
    return min((1, 0), key=lambda index: (add.inputs[index].consumers[0].position, add.inputs[index].depth))


def is_edge(layer: Node) -> bool:
    """Whether no other layer comes before this one, or none after it."""
    if not any(value.depth for value in layer.inputs):
        return True
    between = downstream([layer], lambda node: not node.weights)
    return not any(user.weights for node in (layer, *between) for value in node.outputs for user in value.consumers)


def is_router(layer: Node) -> bool:
    """Whether the layer's scores choose among experts. A small error in those changes a token's whole result."""
    return _leads_to(layer, lambda node: node.kind == "topk", lambda node: not node.weights, within=8)


def applies_mask(node: Node) -> bool:
    """Whether the op puts an attention mask on scores that go on to a softmax."""
    has_mask = bool(node.options.get("masks"))
    return has_mask and _leads_to(node, lambda user: "softmax" in user.kind, _carries_mask, within=6)


def _leads_to(node: Node, is_goal: Callable[[Node], bool], through: Callable[[Node], bool], within: int) -> bool:
    """Whether a goal is at most ``within`` ops after ``node``, along a chain of ops that pass ``through``."""
    users = [user for value in node.outputs for user in value.consumers] if within else []
    return any(is_goal(user) or (through(user) and _leads_to(user, is_goal, through, within - 1)) for user in users)


def _carries_mask(node: Node) -> bool:
    return node.kind in ("add", "sub", "to", "float", "type_as", "max", "maximum", "masked_fill") or keeps_grid(node)


def masked_values(nodes: list[Node]) -> set[Value]:
    """Return the tensors that hold a mask's huge values: masks, what they are made of, and masked scores."""
    found: set[Value] = set()
    for node in nodes:
        if applies_mask(node) or (_carries_mask(node) and found.intersection(node.inputs)):
            found.update(node.outputs)
    masks = [value for node in nodes for value in (node.inputs if applies_mask(node) else [node.mask])]
    pending = [value for value in masks if value is not None and not value.depth]
    while pending:
        value = pending.pop()
        if value not in found:
            found.add(value)
            pending += value.producer.inputs if value.producer else []
    return found
