"""The layers that a runtime joins into one matrix, such as q, k and v."""

from qatkit.passes.policy import Policy
from qatkit.recording.dataflow import Node
from qatkit.support.errors import QuantizationError
from qatkit.targets.decoders import plain_path


def joined_layers(nodes: list[Node], policy: Policy) -> list[list[Node]]:
    """Group the quantized layers that the target joins into one matrix. Raise if a group's formats differ."""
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
