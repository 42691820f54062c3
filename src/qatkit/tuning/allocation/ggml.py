"""``choose_bits`` for ggml's types. Each layer's damage follows from the curvature, with no run for each option."""

import glob
import math

import torch
from torch import Tensor

from qatkit.deploy.exporting import float_size
from qatkit.deploy.writers.gguf import writer
from qatkit.formats.format import Format
from qatkit.formats.types import GGML_TYPES
from qatkit.models.reference import plain_name
from qatkit.passes.recipe import Rule
from qatkit.quantizers.block_rounding import round_blocks
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.snapshots import device_of, evaluating
from qatkit.support.errors import QuantizationError
from qatkit.support.progress import track
from qatkit.tuning.allocation.knapsack import frontier
from qatkit.tuning.blockwise import logits
from qatkit.tuning.blockwise.curvature import Curvature
from qatkit.tuning.blockwise.stack import Stack

_SAMPLED_ROWS = 32


def choose_types(engine: Engine, batches: list[Inputs], size: float) -> list[Rule]:
    """Return a rule for each quantized layer. ``size`` is in bytes or, up to 1, a share of the float size."""
    stack, whole = Stack(engine, device_of(engine.root)), float_size(engine.root)
    if stack.fixed:
        raise QuantizationError(
            "choose_bits can't choose this model's types, since its embedding or head has an adapter, or the two are "
            "tied and have different formats; call it on a model that was prepared without these"
        )
    budget = int(size * whole if size <= 1 else size)
    sizes = {name: _sizes(quantizer.as_rows(stack.parameters[name])) for name, quantizer in stack.quantizers.items()}
    ours = set(engine.parameters())
    floats = [p for name, p in stack.parameters.items() if name not in sizes and p not in ours and ".lora_" not in name]
    rest = writer.most_header_bytes(engine.root) + sum(4 * parameter.numel() for parameter in floats)
    if (least := rest + sum(min(options.values()) for options in sizes.values())) > budget:
        raise QuantizationError(
            f"choose_bits: size={size:.10g} allows {budget:,} bytes, but the smallest reachable file takes {least:,} "
            f"({math.ceil(1000 * least / whole) / 1000} of the float size), of which {rest:,} are the tokenizer and "
            "what stays in float; raise size, or skip fewer layers"
        )
    with evaluating(engine.root), engine.running(None):
        curvature = Curvature(stack, batches, stack.original, with_inputs=True)
        items = [
            list(zip(sizes[name].values(), _damage(stack, curvature, name, list(sizes[name])), strict=True))
            for name in track(sizes, "Measuring layers")
        ]
    fits = (
        c
        for c in reversed(frontier(items))
        if rest + sum(item[i][0] for item, i in zip(items, c, strict=True)) <= budget
    )
    types = {stack.parameters[name]: list(sizes[name])[index] for name, index in zip(sizes, next(fits), strict=True)}
    uses = ((name, p) for name, p in engine.root.named_parameters(remove_duplicate=False) if p in types)
    return [Rule(glob.escape(plain_name(name).rpartition(".")[0]), weight=Format(type=types[p])) for name, p in uses]


def _sizes(weight: Tensor) -> dict[str, int]:
    """Return the bytes in each type that suits the length of the rows."""
    layouts = {name: number.blocks for name, number in GGML_TYPES.items() if number.blocks}
    return {
        name: weight.numel() // b.span * b.stored_bytes for name, b in layouts.items() if weight.shape[1] % b.span == 0
    }


def _damage(stack: Stack, curvature: Curvature, name: str, types: list[str]) -> list[float]:
    """Estimate the rise in KL divergence, up to one factor, on some rows that are drawn by how much they matter."""
    weight = stack.quantizers[name].as_rows(stack.original(name))
    if name in curvature.tables:
        columns, rows = curvature.tables[name].diagonal(), weight.new_ones(len(weight), dtype=torch.float32)
    else:
        columns, rows = curvature.inputs[name], curvature.outputs[name].diagonal(dim1=1, dim2=2).flatten()
    some = weight[logits.draw(rows.expand(_SAMPLED_ROWS, -1), torch.Generator().manual_seed(0))].float()
    errors = (round_blocks(some, GGML_TYPES[type]).values() - some for type in types)
    return [float((error.square().mean(0) @ columns.to(error.device)).nan_to_num()) for error in errors]
