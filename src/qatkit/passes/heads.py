"""Where a detector's network ends and its post-processing begins, as far as one recorded run shows."""

import re

from qatkit.passes import flow
from qatkit.recording.dataflow import Node, Value

_BOX_OPS = ("nms", "roi_align", "roi_pool")
_SELECTIONS = frozenset({"nonzero", "argwhere", "masked_select", "unique"})


def selects(node: Node) -> bool:
    """Whether the values of a layer's results decide how many results this op has, or where it reads."""
    by_values = [value for value in node.inputs if value.origin == "activation" and value.depth]
    by_mask = node.kind == "getitem" and any(str(value.dtype) == "torch.bool" for value in by_values)
    finds = node.kind in _SELECTIONS or (
        node.kind == "where"
        and len(node.inputs) == 1
        and len(node.outputs) > 0
        and not node.outputs[0].dtype.is_floating_point
        and node.outputs[0].shape != node.inputs[0].shape
    )
    return bool(by_values) and (by_mask or finds or is_box_op(node))


def is_box_op(node: Node) -> bool:
    return any(name in node.kind for name in _BOX_OPS)


def selections(nodes: list[Node]) -> list[Node]:
    """Return the ops that pick boxes. Those that route tokens to experts have layers after them, and no box op."""
    found = [node for node in nodes if selects(node)]
    is_last = not any(node.weights for node in flow.downstream(found))
    return found if is_last or any(map(is_box_op, found)) else []


def _is_learned(node: Node) -> bool:
    """Whether it is a real layer. The fixed convolution after a softmax that decodes a box's side is not one."""
    if not node.weights:
        return False
    source = flow.computed_by(node.inputs[node.data])
    return source is None or source.kind != "softmax" or node.weights[0].shape[0] != 1


def _heads(value: Value) -> frozenset[Node]:
    """Return the last layers behind a tensor."""
    if (node := value.producer) is None or _is_learned(node):
        return frozenset([node] if node else [])
    between = {node, *flow.upstream([node], lambda other: not _is_learned(other))}
    return frozenset(v.producer for other in between for v in other.inputs if v.producer and _is_learned(v.producer))


def _is_bare(value: Value) -> bool:
    """Whether a tensor holds the raw results of layers, at most moved or concatenated."""
    node = flow.computed_by(value)
    return node is not None and (_is_learned(node) or (node.kind == "cat" and all(map(_is_bare, node.inputs))))


def _is_feature(value: Value) -> bool:
    node = flow.computed_by(value)
    return node is not None and (flow.is_rectifier(node) or node.kind in ("batch_norm", "silu", "hardswish", "gelu"))


def mixes(node: Node) -> bool:
    """Whether it joins results of different kinds, such as boxes and scores, rather than the levels of a pyramid."""
    if node.kind not in ("cat", "stack") or all(map(_is_feature, node.inputs)):
        return False
    if not all(map(_is_bare, node.inputs)):
        return True
    heads = {head for value in node.inputs for head in _heads(value)}
    names = {re.sub(r"(^|\.)\d+(?=\.|$)", "", head.module) for head in heads}
    sizes = {head.outputs[0].shape[2:] for head in heads}
    return len(heads) > 1 and (len(names) > 1 or len(sizes) == 1)


def post_processing(nodes: list[Node]) -> set[Node]:
    """Return the ops that decode and pick the results of the last layers."""
    layers = [node for node in nodes if _is_learned(node)]
    picks = selections(nodes)
    after = {*picks, *flow.downstream(picks)}
    inside = flow.upstream([node for node in layers if node not in after])
    tail = [
        node for node in nodes if node not in inside and not _is_learned(node) and any(v.depth for v in node.inputs)
    ]
    seeds = {*picks, *(node for node in tail if mixes(node))}
    if not seeds:
        return set()

    def ends_a_head(node: Node) -> bool:
        return flow.keeps_grid(node) or node.kind == "batch_norm" or flow.is_rectifier(node) or node.kind == "cat"

    heads = flow.downstream(layers, lambda node: ends_a_head(node) and node not in seeds)
    decoding = {*seeds, *(node for node in tail if node not in heads)}
    second_stage = flow.downstream([node for node in layers if node in after], ends_a_head)
    return {node for node in (*decoding, *flow.downstream(decoding)) if not _is_learned(node)} - second_stage - inside
