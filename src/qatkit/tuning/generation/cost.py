"""What generating some text will cost, from timing a small piece of each kind of work in a step."""

import functools
from collections import defaultdict
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from qatkit.support.sharding import own_part
from qatkit.targets.generating import rows_of
from qatkit.tuning.generation.cache import cache_size, room_for
from qatkit.tuning.generation.placement import Placement, is_matrix, layer_weights, plan_for, stand_in, work_bytes
from qatkit.tuning.generation.sampling import sampled
from qatkit.tuning.generation.shapes import batch_shapes, text_config
from qatkit.tuning.generation.weights import DEVICE_TILE
from qatkit.tuning.training.costs import timed

_CPU_PIECE = 1 << 21  # Values.
_HEAD_SIZE, _TIMED_ROWS, _RUNS = 64, 16, 3
_BLOCK_SECONDS = 1e-3  # Python and the small ops of one block in one step.
_DISK_RATE = 2e9  # Bytes in a second. A timed piece can't show it, since that stays cached.
_TILE_BYTES = 32 << 20  # The converted tiles that the pool keeps.


class Cost(NamedTuple):
    """Seconds, the peak bytes of the CPU's memory beyond the model's, and the bytes of scratch files."""

    seconds: float
    memory: int
    disk: int


@torch.no_grad()
def estimate(model: Any, tokens: int, device: torch.device, length: int | None = None) -> Cost:
    """Return the cost of ``generated`` with these arguments."""
    import psutil

    plan = plan_for(model, [size for count, size in batch_shapes(model, tokens, length) for _ in range(count)], device)
    config = text_config(model)
    step = _products(model, plan) + _attention(model, plan) + _sampling(model, plan)
    step += config.num_hidden_layers * _BLOCK_SECONDS
    is_cpu = plan.device.type == "cpu"
    read = sum(weight.nbytes for weight in (layer_weights(model) if is_cpu else plan.on_cpu))
    if read > psutil.virtual_memory().total:
        step += read / _DISK_RATE
    return Cost(
        seconds=step * plan.passage * -(-plan.count // plan.rows),
        memory=_TILE_BYTES + plan.rows * work_bytes(model) * (is_cpu or bool(plan.on_cpu)),
        disk=plan.rows * cache_size(config).bytes_for(plan.passage, plan.dtype) * is_cpu,
    )


def _products(model: Any, plan: Placement) -> float:
    """Time some rows of one matrix of each shape and placement."""
    alike, seconds = defaultdict(list), 0.0
    for weight in filter(is_matrix, layer_weights(model)):
        alike[weight.shape, weight in plan.on_cpu].append(weight)
    chosen = getattr(text_config(model), "num_experts_per_tok", None) or 1
    for (shape, on_cpu), (weight, *others) in alike.items():
        rows, matrix, count = plan.rows, own_part(weight.detach()), 1.0 + len(others)
        if len(shape) == 3:  # The rows spread over the experts, and some of those get none.
            busy = shape[0] * (1 - (1 - min(1, chosen / shape[0])) ** rows)
            rows, matrix, count = round(rows * chosen / busy), matrix[0], count * busy
        piece = matrix[: max(1, (_CPU_PIECE if on_cpu or plan.device.type == "cpu" else DEVICE_TILE) // shape[-1])]
        held = stand_in(piece, plan, like=weight)
        x = torch.ones(rows, shape[-1], dtype=held.dtype, device=held.device)
        seconds += timed(x.device, functools.partial(F.linear, x, held), _RUNS)[0] * count * shape[-2] / len(piece)
    return seconds


def _attention(model: Any, plan: Placement) -> float:
    """Time a few heads halfway through a passage."""
    config = text_config(model)
    if not (values := cache_size(config).token_values):
        return 0.0
    group = max(1, 2 * config.hidden_size * config.num_hidden_layers // values)
    token = torch.zeros(plan.rows, 2, _HEAD_SIZE, dtype=plan.dtype, device=plan.device)
    keys, queries = room_for(plan.passage // 2, token), token[:, :, None].repeat(1, 1, group, 1)
    seconds, _ = timed(plan.device, lambda: F.scaled_dot_product_attention(queries, keys, keys), _RUNS)
    return seconds * values / (4 * _HEAD_SIZE)


def _sampling(model: Any, plan: Placement) -> float:
    rows = min(plan.rows, _TIMED_ROWS) if plan.device.type == "cpu" else plan.rows
    logits = torch.zeros(rows, rows_of(model), dtype=plan.dtype, device=plan.device)
    return timed(plan.device, lambda: sampled(logits, torch.Generator()), _RUNS)[0] * plan.rows / rows
