"""Questions about dataflow that several passes ask."""

import math
from collections.abc import Iterator

from qatkit.graph.dataflow import Node, Value

_REARRANGES = frozenset({
    "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose", "t", "T", "movedim",
    "contiguous", "clone", "dropout", "channel_shuffle", "pixel_shuffle", "pixel_unshuffle", "view_as", "reshape_as",
})  # fmt: skip
_SELECTS = frozenset({"max_pool", "getitem", "chunk", "split", "narrow", "select", "unbind"})


def rearranges(node: Node) -> bool:
    """Whether the op's result holds the values of its first operand, and no others but zero."""
    if node.kind == "pad":
        return not node.options["value"]
    if node.kind == "interpolate":
        return node.options["mode"].startswith("nearest")
    return node.kind in _REARRANGES and all(value.dtype == node.inputs[0].dtype for value in node.outputs)


def keeps_grid(node: Node) -> bool:
    return rearranges(node) or node.kind in _SELECTS


def is_rectifier(node: Node) -> bool:
    return node.options.get("clip") in ((0.0, math.inf), (0.0, 6.0))


def source_quantizer(value: Value) -> str | None:
    """Return the output quantizer on whose grid ``value`` lies, if there is one."""
    while value.producer is not None:
        if value.producer.site.output is not None:
            return value.producer.site.output
        if not keeps_grid(value.producer):
            break
        value = value.producer.inputs[0]
    return None


def uses(value: Value, *, through_selections: bool = True) -> Iterator[tuple[Node, int] | None]:
    """Yield each op and operand that gets ``value``'s numbers, past ops that only move them. None is the caller."""
    if value.escapes:
        yield None
    for node in dict.fromkeys(value.consumers):
        for index, operand in enumerate(node.inputs):
            if operand is not value:
                continue
            if index == 0 and not node.site.inputs and (keeps_grid(node) if through_selections else rearranges(node)):
                for output in node.outputs:
                    if output.dtype.is_floating_point:
                        yield from uses(output, through_selections=through_selections)
            else:
                yield node, index


def input_quantizers(value: Value) -> list[str]:
    """Return the quantizers that ops put on ``value`` as their operand."""
    return [name for node in value.consumers for index, name in node.site.inputs.items() if node.inputs[index] is value]
