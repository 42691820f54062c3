"""``refine``: the corrections that change weights without training."""

import contextlib
from collections.abc import Iterable
from typing import Any

from torch import nn

from qatkit.models.reference import float_copy, float_weights, own_tensors, put_back, remember, unknown
from qatkit.models.weights import has_block_scales
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine, engine_of
from qatkit.snapshots import Snapshot, evaluating
from qatkit.support.checks import check_choice
from qatkit.support.errors import QuantizationError
from qatkit.support.sharding import is_sharded
from qatkit.support.torch_internals import full_precision
from qatkit.tuning.batches import first_batches, tuning_modes
from qatkit.tuning.calibration import is_calibrated, set_ranges
from qatkit.tuning.clipping import choose_clipping
from qatkit.tuning.layers import find_layers
from qatkit.tuning.logits import why_not_blockwise
from qatkit.tuning.pruning import find_pruned
from qatkit.tuning.rounding.corrections import ROUNDING_METHODS, correct_layers
from qatkit.tuning.sensitivity import undone_if_worse
from qatkit.tuning.smoothing.equalization import equalize
from qatkit.tuning.training.norms import reestimate
from qatkit.tuning.training.on_disk import DiskOptions
from qatkit.tuning.training.trainer import Trainer

METHODS = ("equalization", "clipping", *ROUNDING_METHODS, "bias", "batch_norm")
MOST_BATCHES = 64
_CHECKED_BATCHES, _SLACK = 4, 1.1  # Errors on so few batches differ by chance, so only a clear rise counts.


def refine(
    model: nn.Module, batches: Iterable[Any], *, methods: Iterable[str] | str = ("clipping", "gptq", "bias")
) -> None:
    """Change a prepared model's weights, in place and without training, so that quantization costs less.

    A model without ranges is calibrated first. Pruned zeros stay. If anything fails, the model is left as it was.
    After an earlier ``refine`` or ``finetune``, it starts from the float weights again, and keeps the better result.
    A model for a runtime of language models, such as vLLM, is rounded block by block, and needs "gptq".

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
    if not engine.quantizers:  # The recipes "f16" and "bf16" leave nothing to correct.
        return
    if is_sharded(engine.root):
        raise QuantizationError("refine needs whole weights; call it before you shard the model")
    floats, changes_weights = float_weights(engine), not {"clipping", "batch_norm"}.issuperset(chosen)
    if floats is None and changes_weights:
        raise unknown("refine", "load the float weights into the model first, or pass finetune that model as teacher=")
    if has_block_scales(engine):
        if reason := why_not_blockwise(engine):
            raise QuantizationError(f"refine can't round this model's weights, since {reason}")
        if "gptq" not in chosen:
            raise QuantizationError("of refine's methods, only 'gptq' applies to this target; leave methods out")
        Trainer(model, batches, steps=0, on_disk=DiskOptions(frozen_stay=False)).run()
        return
    data = first_batches(engine, batches, MOST_BATCHES, "refine")
    modes = tuning_modes(engine, in_float32=False)
    with modes, Snapshot(engine.root), evaluating(engine.root, keep_buffers=False), full_precision():
        original = float_copy(engine, floats)
        again = bool(floats) and changes_weights
        with undone_if_worse(engine, data[:_CHECKED_BATCHES], engine.root) if again else contextlib.nullcontext():
            rescaled = _apply(engine, original, chosen, data, again=again)
        is_undone = again and bool(float_weights(engine))
        if "batch_norm" in chosen:
            reestimate(engine, data)
        if floats is not None:
            remember(engine, own_tensors(original if is_undone else rescaled))


def _apply(engine: Engine, original: Engine, chosen: list[str], data: list[Inputs], *, again: bool) -> Engine:
    """Return the float model, whose channels may have been rescaled. ``again`` starts over from its weights."""
    rounds, rounded = any(method in chosen for method in ROUNDING_METHODS), {}
    if again:
        if not rounds and "equalization" not in chosen:
            rounded = {layer.name: layer.weight.clone() for layer in find_layers(engine, data)}
        put_back(engine, own_tensors(original))
    if "equalization" in chosen:
        equalize(engine, data)
        original = float_copy(engine, None)
    if "equalization" in chosen or not is_calibrated(engine):
        set_ranges(engine, data)
    if "clipping" in chosen:
        choose_clipping(engine, data)
    if rounds or "bias" in chosen:
        with undone_if_worse(engine, data[:_CHECKED_BATCHES], engine.root, slack=_SLACK):
            layers, pruned = find_layers(engine, data), find_pruned(engine)
            correct_layers(engine, original, layers, data, chosen, pruned, rounded)
    return original
