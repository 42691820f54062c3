"""What exporting and verifying a language model will take. It follows from sizes alone, and reads no weight."""

import math
from typing import Any, NamedTuple

from torch import nn

from qatkit.deploy.freeze.streaming import RESIDENT_STACK
from qatkit.deploy.runtimes.runtime import LanguageRuntime, runtime_of
from qatkit.formats.types import FLOAT_TYPES
from qatkit.models.pretrained import pretrained_in
from qatkit.quantizers.block_quantizer import BlockQuantizer
from qatkit.run.engine import engine_of
from qatkit.targets import target_named

_PIECES = 80_000_000  # The pieces at work, what the allocator keeps of them, and the tokenizer's tables.
_ACTIVATIONS = 4  # So many results of the widest layer are alive at once.
_STACKS = 6  # Bytes for each weight of the largest stack of experts: it and its module's other, in float32.
_PASSES = 2  # The writer's, and the one that the file is compared with when it is read back.


class _Demands(NamedTuple):
    """What a target's writer and its runtime need.

    Attributes:
        rows: how many rows of ``sample_length`` tokens the runtime predicts.
        shown: the share of those tokens whose logits are compared.
        base: the memory of the runtime's libraries or its process.
        resident: how many times the file's size the runtime holds in memory while it is verified.
        timed: the same while it is timed.
        largest: the bytes for each weight of the largest quantized tensor, to pack it or to unpack it in the runtime.
        shows_layers: whether there is a run that compares each layer, whose results wait on the disk.
        copies: how many times the file's size is on the disk while it is written.
    """

    rows: int = 1
    shown: float = 1
    base: int = 30_000_000
    resident: float = 0
    timed: float = 0
    largest: float = 2
    shows_layers: bool = True
    copies: int = 2


_DEMANDS = {
    "llama.cpp": _Demands(rows=2, shown=0.5, timed=1, largest=0, shows_layers=False, copies=1),
    "vllm": _Demands(largest=4),
    "mlx": _Demands(timed=1),
    "onnxruntime-genai": _Demands(resident=1.7, timed=1.7),
}


class ExportCosts(NamedTuple):
    """Sizes are in bytes. Memory is what comes on top of the mapped model's, and includes the runtime's process.

    The time is that of ``passes`` over the weights, each of which reads and rounds them, plus that of the FLOPs.

    Attributes:
        size: of the output, without its tokenizer.
        timing_memory: what ``tokens_per_second`` may take. llama-bench repacks some types in memory.
        disk: the most that is taken at a time, with the output.
        flops: of PyTorch's products in float32, which run on the job's device.
        runtime_flops: of the runtime's, which reads the file for them.
    """

    size: int
    memory: int
    timing_memory: int
    disk: int
    passes: int
    flops: int
    runtime_flops: int


def export_costs(model: nn.Module) -> ExportCosts:
    """Estimate them for the export of a job. The model is prepared for a runtime of language models."""
    engine = engine_of(model)
    target = target_named(engine.plan.target)
    runtime, demands = runtime_of(target), _DEMANDS.get(target.name, _Demands())
    assert isinstance(runtime, LanguageRuntime)
    coded = {q.name: q for q in engine.quantizers.values() if isinstance(q, BlockQuantizer) and q.enabled}
    ours, narrow = set(engine.parameters()), engine.plan.recipe_field("float_type") in FLOAT_TYPES
    floats = [tensor for name, tensor in model.named_parameters() if tensor not in ours and name not in coded]
    size = sum(2 * tensor.numel() if narrow else tensor.nbytes for tensor in floats)
    size += sum(math.prod(q.size) // q.blocks.span * q.blocks.stored_bytes for q in coded.values())

    vocabulary, widths, used = _products(pretrained_in(model))
    largest = max((math.prod(q.size) for q in coded.values()), default=0)
    stack = max((math.prod(q.size) for q in coded.values() if len(q.size) == 3), default=0)
    tokens = demands.rows * runtime.sample_length
    roundings = 1 + (runtime.rounds_blocks or any(q.role == "activation" for q in engine.quantizers.values()))
    logits = 4 * tokens * vocabulary * demands.shown * (roundings + 3)
    activations = 4 * _ACTIVATIONS * roundings * tokens * max(widths, default=0)
    in_runtime = demands.base + demands.resident * size + demands.largest * largest
    scales = sum(buffer.nbytes for buffer in engine.buffers())  # A copy restores them afterwards.
    results = tokens * (4 * sum(widths) if demands.shows_layers else vocabulary)
    return ExportCosts(
        size=size,
        memory=int(_PIECES + logits + activations + _STACKS * min(stack, RESIDENT_STACK) + in_runtime),
        timing_memory=int(demands.base + demands.timed * size),
        disk=demands.copies * size + scales + results + _STACKS * stack,
        passes=_PASSES + demands.shows_layers + (roundings if stack or narrow else 1),
        flops=2 * used * tokens * (roundings + demands.shows_layers),
        runtime_flops=2 * used * tokens * (1 + demands.shows_layers),
    )


def _products(model: Any) -> tuple[int, list[int], int]:
    """Return the number of logits, the width of each other layer's result, and the weights that multiply a token."""
    head = model.get_output_embeddings()
    chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 1
    layers = (layer for layer in model.modules() if not isinstance(layer, nn.Embedding) and layer is not head)
    matrices = [
        weight for layer in layers if (weight := getattr(layer, "weight", None)) is not None and weight.dim() == 2
    ]
    stacks = (stack for name, stack in model.named_parameters() if ".experts." in name and stack.dim() == 3)
    used = sum(weight.numel() for weight in matrices) + sum(chosen * stack.shape[1:].numel() for stack in stacks)
    logits, width = (0, 0) if head is None else head.weight.shape
    return logits, [len(weight) for weight in matrices], used + logits * width
