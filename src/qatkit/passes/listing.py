"""A recorded op as one line of text."""

from qatkit.quantizers.quantizer import Quantizer
from qatkit.recording.dataflow import Node


def describe(node: Node, quantizers: dict[str, Quantizer]) -> str:
    """Return ``name = kind(operands) -> dtype[shape]``, with each quantizer around the tensor that it takes."""
    site = node.site

    def around(name: str | None, text: str) -> str:
        return text if name is None else quantizers[name]._around(text)

    weights = dict(zip(node.weights, site.weights, strict=False))
    operands = [around(site.inputs.get(i) or weights.get(value), value.name) for i, value in enumerate(node.inputs)]
    call = around(site.output, f"{node.kind}({', '.join(operands)})")
    for name in site.observers.values():
        call = around(name, call)
    results = ", ".join(f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}" for value in node.outputs)
    notes = [f"{key}={value:.4g}" if isinstance(value, float) else f"{value}" for key, value in node.attributes.items()]
    notes += ["folded"] * site.folded
    return f"{node.name} = {call} -> {results or 'Python'}" + (f"  # {', '.join(notes)}" if notes else "")
