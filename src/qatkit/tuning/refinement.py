"""``refine``: the corrections that change weights without training."""

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from qatkit.models.reference import float_copy, float_weights, own_tensors, put_back, remember, unknown
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine, engine_of
from qatkit.snapshots import Snapshot, evaluating
from qatkit.support.checks import check_choice
from qatkit.support.collectives import copy_from_first_rank
from qatkit.support.errors import QuantizationError
from qatkit.support.progress import track
from qatkit.support.sharding import is_sharded
from qatkit.support.torch_internals import full_precision
from qatkit.tuning import curvature
from qatkit.tuning.batches import first_batches
from qatkit.tuning.blockwise.tuning import BlockwiseTuning, has_blocks, obstacle
from qatkit.tuning.calibration import is_calibrated, set_ranges
from qatkit.tuning.clipping import choose_clipping
from qatkit.tuning.pruning import Pruned, find_pruned
from qatkit.tuning.rounding.adaround import learned_rounding
from qatkit.tuning.rounding.corrections import correct
from qatkit.tuning.rounding.gptq import compensated_rounding
from qatkit.tuning.rounding.layers import Layer
from qatkit.tuning.rounding.problem import Rounder
from qatkit.tuning.sensitivity import undone_if_worse
from qatkit.tuning.smoothing.equalization import equalize
from qatkit.tuning.stages import find_layers, with_float_rows, with_rows
from qatkit.tuning.training.norms import reestimate

ROUNDERS: dict[str, Rounder] = {"gptq": compensated_rounding, "adaround": learned_rounding}
METHODS = ("equalization", "clipping", *ROUNDERS, "bias", "batch_norm")
MOST_BATCHES = 64
_JUDGED_BATCHES, _SLACK = 4, 1.1  # Errors on so few batches differ by chance, so only a clear rise counts.


def refine(
    model: nn.Module, batches: Iterable[Any], *, methods: Iterable[str] | str = ("clipping", "gptq", "bias")
) -> None:
    """Change a prepared model's weights, in place and without training, so that quantization costs less.

    A model without ranges is calibrated first. Pruned zeros stay. If anything fails, the model is left as it was.
    After an earlier ``refine`` or ``finetune``, it starts from the float weights again, and keeps the better result.
    A language model for llama.cpp, onnxruntime-genai or vLLM is rounded block by block, and needs "gptq".

    Args:
        batches: as for ``calibrate``. The first 64 are used.
        methods: any of these, which run in this order. ``"equalization"`` rescales channels between layers, and
            calibrates again. ``"clipping"`` moves each activation's range to where it costs the outputs least.
            ``"gptq"`` and ``"adaround"`` choose how each weight rounds. ``"bias"`` removes the mean error of each
            channel. ``"batch_norm"`` estimates the running statistics afresh, with quantization on.
    """
    engine = engine_of(model)
    chosen = list(methods) if isinstance(methods, Iterable) and not isinstance(methods, str) else [methods]
    for method in chosen:
        check_choice("refine", "method", method, METHODS)
    if is_sharded(engine.root):
        raise QuantizationError("refine needs whole weights; call it before you shard the model")
    floats, changes_weights = float_weights(engine), not {"clipping", "batch_norm"}.issuperset(chosen)
    if floats is None and changes_weights:
        raise unknown("refine", "load the float weights into the model first, or pass finetune that model as teacher=")
    if has_blocks(engine):
        if reason := obstacle(engine):
            raise QuantizationError(f"refine can't round this model's weights, since {reason}")
        if "gptq" not in chosen:
            raise QuantizationError("of refine's methods, only 'gptq' applies to this target; leave methods out")
        BlockwiseTuning(engine, batches, steps=0, remembers=True).run()
        return
    data = first_batches(engine, batches, MOST_BATCHES, "refine")
    with Snapshot(engine.root), evaluating(engine.root, keep_buffers=False), full_precision():
        original = float_copy(engine, floats)
        again = bool(floats) and changes_weights
        with undone_if_worse(engine, data[:_JUDGED_BATCHES], engine.root) if again else contextlib.nullcontext():
            rescaled = _apply(engine, original, chosen, data, again=again)
        is_undone = again and bool(float_weights(engine))
        if "batch_norm" in chosen:
            reestimate(engine, data)
        if floats is not None:
            remember(engine, own_tensors(original if is_undone else rescaled))


def _apply(engine: Engine, original: Engine, chosen: list[str], data: list[Inputs], *, again: bool) -> Engine:
    """Return the float model, whose channels may have been rescaled. ``again`` starts over from its weights."""
    rounders, rounded = [rounder for name, rounder in ROUNDERS.items() if name in chosen], {}
    if again:
        if not rounders and "equalization" not in chosen:
            rounded = {layer.name: layer.weight.clone() for layer in find_layers(engine, data)}
        put_back(engine, own_tensors(original))
    if "equalization" in chosen:
        equalize(engine, data)
        original = float_copy(engine, None)
    if "equalization" in chosen or not is_calibrated(engine):
        set_ranges(engine, data)
    if "clipping" in chosen:
        choose_clipping(engine, data)
    if rounders or "bias" in chosen:
        with undone_if_worse(engine, data[:_JUDGED_BATCHES], engine.root, slack=_SLACK):
            layers, pruned = find_layers(engine, data), find_pruned(engine)
            correct_layers(engine, original, layers, data, rounders, pruned, bias="bias" in chosen, rounded=rounded)
    return original


def correct_layers(
    engine: Engine,
    original: Engine,
    layers: list[Layer],
    data: list[Inputs],
    rounders: list[Rounder],
    pruned: Pruned,
    *,
    bias: bool,
    rounded: dict[str, Tensor] | None = None,
) -> None:
    """Correct ``layers`` in turn, toward the float model of ``original``. All ranks end with the first one's result."""
    moments = curvature.measure(engine, original, layers, data) if rounders == [compensated_rounding] else {}
    # Coarse layers that all made up for the same earlier errors would overshoot, and double the divergence.
    coarse, rest = ([layer for layer in layers if (layer.name in moments) == side] for side in (True, False))
    walk = itertools.chain(with_float_rows(original, coarse, data), with_rows(engine, original, rest, data))
    for layer, rows in track(walk, "Refining", total=len(layers)):
        own, earlier = moments.pop(layer.name, None), (rounded or {}).get(layer.name)
        correct(engine, layer, rows, rounders, pruned, bias=bias, moments=own, rounded=earlier)
    copy_from_first_rank([*engine.root.parameters(), *engine.root.buffers()])
