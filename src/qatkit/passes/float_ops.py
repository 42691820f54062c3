"""Naming the ops without weights that a plan leaves in float, with the reason and what to do about it."""

from collections import defaultdict

from qatkit.passes import flow
from qatkit.passes.placement import Placement
from qatkit.passes.policy import Policy
from qatkit.plan import POST_PROCESSING, RESIDUAL
from qatkit.recording.calls import ATTENTION
from qatkit.recording.dataflow import Node
from qatkit.targets.target import Op

_FOLLOWS = "its input is in float"
_ADVICE = {
    **dict.fromkeys(
        ("layer_norm", "group_norm", "instance_norm", "rms_norm"), "a batch norm right after a layer would fold away"
    ),
    **dict.fromkeys(
        ("silu", "hardswish", "gelu", "mish", "elu", "selu", "prelu", "leaky_relu", "softplus"), "a ReLU would fuse"
    ),
    "avg_pool": "a strided convolution or a max pool would be integer",
    "batch_norm": "right after a convolution it would fold away",
    ATTENTION: "without a mask, litert and qnn run it in integers",
}
_MOST_NAMED = 8

Found = dict[tuple[str, str], list[Node]]


def find_float_ops(placement: Placement, policy: Policy) -> Found:
    """Return the float ops by kind and reason, except those that the user skipped and those at the model's edges."""
    nodes, found = placement.graph.nodes, defaultdict(list)
    quantized = [node for node in nodes if node.site.inputs]
    counted = flow.downstream(quantized) if not placement.target.is_for_language_models else set()
    counted = counted | placement.outside if placement.target.all_integer else counted & flow.upstream(quantized)
    for node in nodes:
        computes = not node.weights and any(value.is_float_activation for value in node.outputs) and node.activations
        if not computes or node not in counted or not policy.format(node, "activation"):
            continue
        if placement.target.ops.get(kind := flow.table_kind(node), Op()).in_float:
            found[kind, f"{placement.target.name} has no integer kernel for it"].append(node)
        elif not placement.is_integer(node):
            found[kind, placement.float_reason(node) or _FOLLOWS].append(node)
    return found


def reasons(found: Found) -> dict[str, str]:
    """Return one reason for each kind of op, preferring a cause to the mere consequence of another float op."""
    by_kind: dict[str, str] = {}
    for kind, reason in sorted(found, key=lambda key: (key[1] == POST_PROCESSING, key[1] == _FOLLOWS)):
        by_kind.setdefault(kind, reason)
    return by_kind


def warning(found: Found, placement: Placement, policy: Policy) -> str | None:
    """Return the warning for an all-integer target. It names the causes, and not the ops that only follow them.

    Layers with a scale per token take and give floats, so float ops cost nothing among those.
    """
    causes = [
        ((kind, reason), nodes)
        for (kind, reason), nodes in found.items()
        if reason not in (_FOLLOWS, RESIDUAL)
        and nodes[0] not in placement.outside
        and not policy.is_per_token(nodes[0])
    ]
    if not placement.target.all_integer or not causes:
        return None
    named = [
        f"{kind} ({f'{len(nodes)} times, first ' * (len(nodes) > 1)}at {nodes[0].name}): {reason}"
        + (f", and {_ADVICE[kind]}" if kind in _ADVICE else "")
        for (kind, reason), nodes in causes[:_MOST_NAMED]
    ]
    more = f"; and {', '.join(kind for (kind, _), _ in causes[_MOST_NAMED:])}" * (len(causes) > _MOST_NAMED)
    # Skipping a module that holds layers would leave those in float too.
    holders = [f"{node.module}." for node in placement.graph.nodes if node.weights]
    modules = dict.fromkeys(node.module for _, nodes in causes for node in nodes)
    is_bare = all(path and not any(holder.startswith(f"{path}.") for holder in holders) for path in modules)
    return (
        f"these ops run in float on {placement.target.name}: {'; '.join(named)}{more}. To have the file "
        "integer throughout, replace them before you train" + ". To accept them, list their modules in skip" * is_bare
    )
