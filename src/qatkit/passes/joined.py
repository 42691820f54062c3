"""The layers that a runtime joins into one matrix, such as q, k and v."""

from qatkit.errors import QuantizationError
from qatkit.passes.policy import Policy
from qatkit.recording.dataflow import Node
from qatkit.targets.decoders import plain_path


def joined_layers(nodes: list[Node], policy: Policy) -> list[list[Node]]:
    """Return the quantized layers, with those in one list that the target joins. Raise if they differ in format."""
    found: dict[tuple[str, ...], list[Node]] = {}
    for node in (node for node in nodes if node.weights):
        parent, _, name = plain_path(node.module).rpartition(".")
        siblings = next((names for names in policy.target.fuses if name in names), (node.name,))
        found.setdefault((parent, *siblings), []).append(node)
    for layers in found.values():
        if len({(policy.format(node, "weight"), policy.format(node, "activation")) for node in layers}) > 1:
            raise QuantizationError(
                f"{policy.target.name} runs {', '.join(node.module for node in layers)} as one matrix, and your rules "
                "or skip give them different formats; treat them all alike"
            )
    return [layers for layers in found.values() if policy.format(layers[0], "weight")]


def slow_shapes(joined: list[list[Node]], policy: Policy) -> str | None:
    """Return a warning if the target's fast kernels can't take some of the matrices."""
    slow = []
    for layers in joined:
        weight, activation = (policy.format(layers[0], role) for role in ("weight", "activation"))
        shape = sum(node.weights[0].shape[0] for node in layers), layers[0].weights[0].shape[-1]
        if weight and (needs := policy.target.slow_shape(*shape, weight, activation)):
            slow.append(
                f"{' + '.join(node.module for node in layers)} is {shape[0]} × {shape[1]}, and they need {needs}"
            )
    if not slow:
        return None
    return (
        f"the fast kernels of {policy.target.name} can't take the shape of {len(slow)} of {len(joined)} matrices, so "
        f"it may run those slowly or refuse them: {slow[0]}. Try another recipe, or skip those layers"
    )
