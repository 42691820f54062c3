"""The risks that only a phone's file has."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable

from qatkit.deploy.result import format_bytes
from qatkit.inspection import risks
from qatkit.inspection.phones.graph import Op, Value
from qatkit.inspection.phones.layers import PhoneLayer
from qatkit.inspection.risks import Risk, Risks
from qatkit.support.printing import counted

_NOTABLE_SHARE = 0.1  # Of all the weights' bytes.
_SMALLER = "Nothing, if a smaller file is the aim."

_FLOAT_ISLANDS = Risk(
    "float_islands",
    "speed",
    "Ops run in float between integer ones. Each island costs two conversions, and an integer NPU hands it to the CPU.",
    "Replace these ops by ones with integer kernels, unless they are in float to keep the accuracy.",
)
_NOT_DELEGATED = Risk(
    "not_delegated",
    "speed",
    "Ops run outside any delegate, in kernels that are often slower and that the app has to link.",
    "If the layers with weights run outside too, lower the program with a partitioner, such as XNNPACK's. Otherwise "
    "these are the ops that it leaves, so replace those that take much time.",
)
_FLOAT_WEIGHTS = Risk(
    "float_weights",
    "size",
    "Some layers are not quantized, and take a tenth or more of the weights' bytes.",
    "Quantize these layers too, unless they are in float to keep the accuracy.",
)
_STORED_TWICE = Risk(
    "stored_twice",
    "size",
    "The file holds the same weight more than once.",
    "Let the layers share one tensor, in one backend.",
)


def assess(ops: list[Op], layers: list[PhoneLayer], in_float: list[Op]) -> Risks:
    own: Risks = defaultdict(dict)
    for layer in (layer for layer in layers if layer.runs_in_float):
        own[risks.runs_in_float(*_float_cause(layer))][layer.name] = ""
    if any(op.computes and op.gives_codes for op in ops):
        own[_FLOAT_ISLANDS] = _tally(_islands(ops, in_float))
    own[_NOT_DELEGATED] = _tally(op for op in ops if op.backend == "portable")
    weights = {layer.stored.place: layer for layer in reversed(layers)}  # Each with the first layer that uses it.
    own[_FLOAT_WEIGHTS], own[_STORED_TWICE] = _float_weights(weights.values()), _copies(reversed(weights.values()))
    results = ((f"{op.name}, op {place}", value) for place, op in enumerate(ops, 1) for value in op.outputs)
    scales = {f"the scale of {name}": value.scale.numbers() for name, value in results if value.scale}
    return risks.assess(layers, scales, own)


def _tally(ops: Iterable[Op]) -> dict[str, str]:
    return {name: counted(count, "op") for name, count in Counter(op.name for op in ops).most_common()}


def _float_cause(layer: PhoneLayer) -> tuple[str, str]:
    if layer.call.backend == "portable":
        return "the layer is not delegated", "Lower it to a backend that has a kernel for its format."
    if layer.takes_codes:
        return "the input is not quantized", f"{_SMALLER} For speed, quantize the activations too."
    return "the weights are dequantized before the layer", f"{_SMALLER} For speed, use a dynamic or a static recipe."


def _islands(ops: list[Op], in_float: list[Op]) -> list[Op]:
    """Return the float ops that have static codes both somewhere before them and somewhere after them."""

    def reached(steps: Iterable[tuple[Op, list[Value | None], list[Value]]]) -> set[Op]:
        marked, found = set[Value](), set()
        for op, before, after in steps:
            if any(value and (value in marked or _is_static(value)) for value in before):
                found.add(op)
                marked.update(after)
        return found

    later = reached((op, op.inputs, op.outputs) for op in ops)
    earlier = reached((op, [*op.outputs], list(filter(None, op.inputs))) for op in reversed(ops))
    return [op for op in in_float if op in later and op in earlier]


def _is_static(value: Value) -> bool:
    return value.scale is not None and value.scale.constant and not value.constant


def _float_weights(layers: Iterable[PhoneLayer]) -> dict[str, str]:
    by_size = sorted(layers, key=lambda layer: -layer.stored.size)
    floats = [layer for layer in by_size if not layer.quantized]
    in_float, in_all = (sum(layer.stored.size for layer in some) for some in (floats, by_size))
    notable = _NOTABLE_SHARE * in_all <= in_float < in_all
    return {layer.name: format_bytes(layer.stored.size) for layer in floats if notable}


def _copies(layers: Iterable[PhoneLayer]) -> dict[str, str]:
    firsts: dict[bytes, PhoneLayer] = {}
    copies = {}
    for layer in layers:
        if (data := layer.stored.data) is not None:
            first = firsts.setdefault(hashlib.sha256(data[: layer.stored.size].data).digest(), layer)
            if first is not layer:
                copies[layer.name] = f"{format_bytes(layer.stored.size)}, as in {first.name}"
    return copies
