"""Finding the parameters that hold a matrix for each expert.

Which of the matrices a run uses depends on the data, so each such stack is quantized whole, where it is read.
"""

from collections.abc import Iterator

from qatkit.plan import Site
from qatkit.recording.calls import READS_VALUES, STACK, output_axis
from qatkit.recording.dataflow import Node, Value

PICKS = frozenset({"getitem", "select", "unbind", "index_select"})
CASTS = frozenset({"to", "contiguous", "float", "type_as"})
ADDING = frozenset({"addmm", "baddbmm"})
PRODUCTS = frozenset({"matmul", "grouped_mm", "grouped_mm_fallback", "grouped_mm_fallback.default", *ADDING})


def _products(value: Value, turned: bool, picked: bool) -> Iterator[tuple[Node, int, bool]]:
    """Yield each product that uses ``value``'s matrices, the axis that it sums over, and whether data picks them."""
    for node in value.consumers:
        rank, axes = len(value.shape), node.options.get("axes", ())
        turns = [axis % rank for axis in axes if isinstance(axis, int)]
        is_weight = node.weights[:1] == [value] or (node.kind == "linear" and node.inputs[1:2] == [value])
        if is_weight and node.kind in ("linear", "matmul", "addmm"):
            yield node, 1 + (bool(output_axis(node.kind)) == turned), picked
        elif node.kind == "einsum" and len(node.inputs) == 2 and node.outputs[0].origin == "activation":
            given, _, kept = node.options["equation"].replace(" ", "").partition("->")
            letters = given.split(",")[node.inputs.index(value)][-2:] if kept else ""
            if [letter in kept for letter in letters] in ([True, False], [False, True]):
                yield node, 1 + ((letters[0] in kept) != turned), True
        elif node.kind in PRODUCTS and not node.weights and node.outputs[0].origin == "activation":
            on_left = value is node.inputs[node.kind in ADDING]
            if on_left or value is node.inputs[1 + (node.kind in ADDING)]:
                yield node, 1 + (on_left != turned), True
        elif node.inputs[0] is value:
            swaps = node.kind in ("t", "T", "mT") or sorted(turns) == [rank - 2, rank - 1] or turns == [0, 2, 1]
            by_data = node.kind in PICKS and any(other.origin == "activation" for other in node.inputs)
            for output in node.outputs if swaps or node.kind in PICKS | CASTS else ():
                if output.shape[-2:] == (value.shape[-2:][::-1] if swaps else value.shape[-2:]):
                    yield from _products(output, turned != swaps, picked or by_data)


def with_stacks(nodes: list[Node], parameters: dict[str, object]) -> list[Node]:
    """Return ``nodes`` with a node added wherever a stack is read. Its products then no longer count as layers."""
    routes = {n.scope for n in nodes if n.kind in READS_VALUES and n.inputs and n.inputs[0].origin == "activation"}
    summed: dict[Value, int] = {}
    for value in {node.inputs[index] for node in nodes for index in node.options.get("labels", ())}:
        products = list(_products(value, False, False)) if value.path in parameters else []
        axes = {axis for _, axis, _ in products}
        if len(axes) == 1 and any(picked or node.scope in routes for node, _, picked in products):
            summed[value] = axes.pop()
            for node, _, _ in products:
                node.weights = []
    found, seen = [], set[tuple[str, str]]()
    for node in nodes:
        for index, label in node.options.get("labels", {}).items():
            if (value := node.inputs[index]) in summed and (node.scope, label) not in seen:
                seen.add((node.scope, label))
                site = Site(f"{node.scope}:{STACK}#{sum(scope == node.scope for scope, _ in seen) - 1}", STACK)
                stack = Node(site, node.module, node.scope, label, [value], weights=[value], position=node.position)
                stack.options["summed"] = summed[value]
                found.append(stack)
        found.append(node)
    return found
