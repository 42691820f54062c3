"""A file's speed and size against float, in words, and the reason where it is slower."""

from typing import Any

from qatkit.deploy.result import ExportResult
from qatkit.jobs.options import Options
from qatkit.jobs.tasks.measures import Scores

_SAME = 1.05  # Below this, a ratio would be printed as 1.0x.
_TINY_MS = 0.3
_USE_FLOAT = "Use float here, unless size counts"
_STAND_INS = {"qnn": "Qualcomm's NPU", "tensorrt": "TensorRT"}


def ratio_in_words(ours: float, theirs: float, less: str, more: str, same: str) -> str:
    ratio = max(ours, theirs) / min(ours, theirs)
    return same if ratio < _SAME else f"{ratio:.1f}x {less if ours < theirs else more}"


def may_take_int8(options: Options, mix: dict[str, Any]) -> bool:
    """Whether int8 is worth a try. A default recipe or a search has other activations only where int8 loses more."""
    if options.max_loss is not None:
        return mix["activations"] == ["int8"]
    return options.size is not None or (options.recipe or "int8").lower() != "int8"


def why_slower(result: ExportResult, scores: dict[str, Scores], *, advises_int8: bool = True) -> str | None:
    """Return the likeliest cause and what to do, if the last of ``scores`` is slower than the float one."""
    ours, floats = [*scores.values()][-1].get("latency_ms"), scores["float"].get("latency_ms")
    if ours is None or floats is None or ours < _SAME * floats:
        return None
    return f"On this CPU the file is {ours / floats:.1f}x slower than float: {_cause(result, floats, advises_int8)}."


def _cause(result: ExportResult, float_ms: float, advises_int8: bool) -> str:
    target, layers, ops = result.target, result.float_layers, result.float_ops or {}
    if target == "litert-micro":
        return "it is laid out for a microcontroller, so time it on one"
    if target in _STAND_INS:
        return f"it is laid out for {_STAND_INS[target]}, so time it there. For a CPU, use --target onnxruntime"
    if len(layers) > len(result.integer_layers or ()):
        advice = "Use --recipe int8" if advises_int8 else _USE_FLOAT
        return f"{len(layers)} layers compute in float ({next(iter(layers.values()))}). {advice}"
    if float_ms < _TINY_MS:
        return (
            "the model is so small that converting to integers costs more than they save. Use float, unless size counts"
        )
    if ops:
        most = ", ".join(f"{ops[op]} {op}" for op in sorted(ops, key=ops.__getitem__, reverse=True)[:3])
        other = ", or use --target litert, which keeps more ops integer" * (target == "executorch")
        return f"values go to float and back around {most}. Replace those by ops that fuse, such as ReLU{other}"
    if target in ("executorch", "litert"):
        return "the runtime's integer kernels are tuned for the Arm CPUs of phones. Time it on one"
    return f"this CPU's integer kernels gain too little on layers of these shapes. {_USE_FLOAT}"
