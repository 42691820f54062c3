"""Where each weight is while the model writes, and how many passages it writes at once. No weight moves twice."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.run.engine import find_engine
from qatkit.snapshots import device_of, swapped
from qatkit.support.sharding import is_sharded
from qatkit.support.torch_internals import tensor_tables
from qatkit.targets.generating import rows_of
from qatkit.tuning.generation.cache import cache_size
from qatkit.tuning.generation.shapes import text_config
from qatkit.tuning.generation.weights import DEVICE_TILE, GROUP, LazyWeight, PackedWeight, cpu_dtype

_PASSAGES = (512, 256, 128)  # Tokens. Longer ones are more like real text, and take more steps.
_SHORT_PASSAGE = 96  # Only where the rows would be so few that reading the weights takes much of a step.
_FEW_ROWS, _MANY_ROWS, _MOST_GPU_ROWS = 64, 256, 1024  # Beyond many, the products on a CPU get no cheaper.
_CPU_CACHE_BYTES = 1 << 32  # The cache may also be as large as the weights, or a third of the machine's memory.
_SHARDED_CACHE_BYTES = 1 << 31  # All ranks must take the same steps, whatever each has free.
_GPU_SHARE = 0.9  # Of its free memory.
_WORK_WIDTHS = 32  # A step's activations in one block, in hidden states.
_NARROWEST = 16  # Anything narrower is no matrix, but a kernel or a few vectors.
_ROUNDED_SHARE = 8  # A matrix that is so many times narrower than the model, such as a router's, is not rounded.


@dataclass(frozen=True)
class Placement:
    """How a model writes some rows.

    Attributes:
        dtype: that of the activations.
        moves: whether the weights are converted or moved. Otherwise the model runs as it is.
        bits: for the matrices that are rounded on the device.
        on_cpu: the matrices that the device has no room for.
        passage: the tokens in each of the ``count`` passages, of which ``rows`` are written at once.
    """

    device: torch.device
    dtype: torch.dtype
    moves: bool
    bits: dict[Tensor, int] = field(default_factory=dict)
    on_cpu: frozenset[Tensor] = frozenset()
    passage: int = 0
    count: int = 0
    rows: int = 0


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return sys.maxsize


def decoder_modules(model: Any) -> list[nn.Module]:
    """Return the modules that text may pass through, which leaves out the quantizers and any vision tower."""
    config, text = model.config, text_config(model)
    others = () if text is config else {type(getattr(config, key)) for key in config.sub_configs} - {type(text)}
    towers = (module for module in model.modules() if hasattr(module, "config") and type(module.config) in others)
    idle = {inner for module in (*towers, find_engine(model)) if module is not None for inner in module.modules()}
    return [module for module in model.modules() if module not in idle]


def is_matrix(parameter: Tensor) -> bool:
    """Whether a parameter is a matrix, or a stack with one for each expert."""
    return parameter.is_floating_point() and parameter.dim() in (2, 3) and min(parameter.shape[-2:]) >= _NARROWEST


def layer_weights(model: Any) -> list[Tensor]:
    """Return the parameters that each step reads whole. An embedding stays where it is, and only its rows move."""
    layers = (module for module in decoder_modules(model) if not isinstance(module, nn.Embedding))
    return list(dict.fromkeys(parameter for layer in layers for parameter in layer.parameters(recurse=False)))


def work_bytes(model: Any) -> int:
    """Return about what a step needs for each passage, apart from the cache. Most of it is logits."""
    return 4 * (2 * rows_of(model) + _WORK_WIDTHS * text_config(model).hidden_size)


def _must_stay(model: Any) -> bool:
    """Whether the model runs as it is. PEFT's variants of LoRA, such as DoRA, accept no stand-in for a weight."""
    modules = decoder_modules(model)
    is_on_cpu = all(parameter.is_cpu for module in modules for parameter in module.parameters(recurse=False))
    return not is_on_cpu or is_sharded(model) or any(getattr(module, "lora_variant", None) for module in modules)


def plan_for(model: Any, lengths: Sequence[int], device: torch.device) -> Placement:
    """Plan how to write rows of these lengths."""
    stays = _must_stay(model)
    device = device_of(model) if stays else device
    dtype = model.dtype if stays or device.type != "cpu" else cpu_dtype(model.dtype)
    plan = Placement(device, dtype, moves=not stays and (device.type != "cpu" or dtype != model.dtype))
    cache, work = cache_size(text_config(model)), work_bytes(model)

    def cut(longest: int) -> tuple[int, int, int]:
        """Return the length of passages that divide the shortest row, their number, and the bytes for each."""
        passage = -(-min(lengths) // -(-min(lengths) // longest))
        return passage, sum(-(-length // passage) for length in lengths), cache.bytes_for(passage, dtype) + work

    if is_sharded(model):
        room = _SHARDED_CACHE_BYTES
    elif device.type == "cpu":
        import psutil

        memory = psutil.virtual_memory().total
        room = max(_CPU_CACHE_BYTES, memory // 3, sum(weight.nbytes for weight in layer_weights(model)))
    else:
        room, (_, count, each) = int(_GPU_SHARE * free_bytes(device)), cut(_PASSAGES[-1])
        if plan.moves:
            plan, room = _fitted(model, plan, room, each * min(count, _FEW_ROWS), each * min(count, _MANY_ROWS))
            if room < each:
                return plan_for(model, lengths, torch.device("cpu"))
    steps_are_cheap = device.type != "cpu" and not plan.bits and not plan.on_cpu
    for longest in (*_PASSAGES, _SHORT_PASSAGE) if min(lengths) >= _PASSAGES[0] else _PASSAGES:
        passage, count, each = cut(longest)
        rows = max(1, min(count, room // each, _MANY_ROWS if device.type == "cpu" else _MOST_GPU_ROWS))
        plan = replace(plan, passage=passage, count=count, rows=-(-count // -(-count // rows)))
        if rows >= (_FEW_ROWS if longest == _PASSAGES[-1] else _MANY_ROWS) or (steps_are_cheap and rows == count):
            break
    return plan


def _fitted(model: Any, plan: Placement, free: int, least_cache: int, ample_cache: int) -> tuple[Placement, int]:
    """Round the weights no more than they need to fit on the device, and return the bytes left for the cache."""
    weights, width = layer_weights(model), text_config(model).hidden_size
    if (room := free - sum(weight.nbytes for weight in weights)) >= least_cache:
        return plan, room
    wide = [w for w in weights if is_matrix(w) and (w.dim() == 3 or _ROUNDED_SHARE * min(w.shape) >= width)]
    tile = max((min(w.numel(), max(DEVICE_TILE, w[0].numel())) for w in wide), default=0)
    free = room + sum(weight.nbytes for weight in wide) - 12 * tile  # Rounding a tile takes three float32 copies.
    rounded = {weight for weight in wide if weight.shape[-1] % GROUP == 0}

    def size(weight: Tensor, bits: int) -> int:
        return weight.numel() * bits // 8 + weight.nbytes // GROUP if weight in rounded else weight.nbytes

    for bits in (8, 4):
        if (room := free - sum(size(weight, bits) for weight in wide)) >= least_cache:
            return replace(plan, bits=dict.fromkeys(rounded, bits)), room
    # Each step now reads weights on the CPU, so it has to serve many rows. The largest stay there, for few crossings.
    wide.sort(key=torch.numel)
    on_cpu = set()
    while wide and room < min(ample_cache, free // 2):
        room += size(wide[-1], 4)
        on_cpu.add(wide.pop())
    return replace(plan, bits=dict.fromkeys(rounded - on_cpu, 4), on_cpu=frozenset(on_cpu)), room


def stand_in(weight: Tensor, plan: Placement, *, like: Tensor | None = None) -> Any:
    """Return what the model computes with for a weight of ``layer_weights``, or for a part of the weight ``like``."""
    whole = weight if like is None else like
    if not plan.moves:
        return weight.detach()
    if whole in plan.bits:
        return PackedWeight.of(weight.detach(), plan.bits[whole], plan.device)
    if is_matrix(whole) and (plan.device.type == "cpu" or whole in plan.on_cpu):
        return LazyWeight(weight.detach(), _dtype_of(weight, plan), plan.device)
    return weight.detach().to(plan.device, _dtype_of(weight, plan))


def _dtype_of(tensor: Tensor, plan: Placement) -> torch.dtype:
    return plan.dtype if plan.device.type == "cpu" and tensor.is_floating_point() else tensor.dtype


@contextlib.contextmanager
def placed(model: Any, plan: Placement) -> Iterator[None]:
    """Have the model compute as planned for a while, with copies of its buffers. Its own tensors do not change."""
    try:
        with swapped(list(_changes(model, plan))):
            yield
    finally:
        if plan.device.type == "cuda":
            torch.cuda.empty_cache()


def _changes(model: Any, plan: Placement) -> Iterator[tuple[dict[str, Any], str, Any]]:
    made = {weight: stand_in(weight, plan) for weight in layer_weights(model)} if plan.moves else {}
    for module in decoder_modules(model):
        parameters, buffers = tensor_tables(module)
        for key, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            yield buffers, key, buffer.to(plan.device, _dtype_of(buffer, plan), copy=True) if made else buffer.clone()
        for key, weight in module.named_parameters(recurse=False, remove_duplicate=False) if made else ():
            is_table = isinstance(module, nn.Embedding)
            other = LazyWeight(weight.detach(), _dtype_of(weight, plan), plan.device) if is_table else made[weight]
            yield parameters, key, other
            if isinstance(other, LazyWeight) and weight.dim() == 3:
                # Undecorated, transformers' experts take one matrix at a time. Otherwise they need the whole stack.
                yield vars(module), "forward", functools.partial(inspect.unwrap(type(module).forward), module)
