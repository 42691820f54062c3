"""``report``: measure a prepared model layer by layer."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from qatkit.deploy.labels import label_of
from qatkit.models.reference import float_model, float_weights
from qatkit.models.weights import has_block_scales
from qatkit.passes.recipe import Rule
from qatkit.plan import DISABLED, UNREACHED
from qatkit.quantizers.block_quantizer import BlockQuantizer
from qatkit.recording.inputs import Inputs
from qatkit.report import page
from qatkit.report.advice import Adviser
from qatkit.report.findings import Report, error_in_decibels
from qatkit.report.layers import RankedLayer, estimated_damage, measured_damage, ranked_layers
from qatkit.run.engine import Engine, engine_of
from qatkit.snapshots import Snapshot, copy_model, evaluating
from qatkit.support import files
from qatkit.support.errors import QuantizationError
from qatkit.support.progress import is_first_process
from qatkit.support.sharding import is_sharded
from qatkit.support.torch_internals import full_precision
from qatkit.tuning.batches import first_batches, tuning_modes
from qatkit.tuning.logits import why_not_blockwise
from qatkit.tuning.sensitivity import MOST_BATCHES, Probe
from qatkit.tuning.training.scoring import TextScorer
from qatkit.tuning.walker import Walker


def report(model: nn.Module, batches: Iterable[Any], path: str | os.PathLike[str] | None = None) -> Report:
    """Find where a calibrated model's error comes from, and write that as one self-contained HTML page.

    The model is left as it was. It takes one forward per layer on each of the first 8 batches. For the runtimes
    of language models, one backward pass estimates the damage of all layers instead. Each rule that it gives
    has been tried on a copy. After ``refine`` or ``finetune``, the total is the tuned model's, and the layers and rules
    are those of the model before.

    Args:
        batches: as for ``calibrate``.
        path: the page. Leave it out to get only the returned ``Report``.
    """
    engine, target = engine_of(model), None if path is None else files.destination(path)
    if is_sharded(engine.root):
        engine = engine_of(copy_model(engine.root))
    data = first_batches(engine, batches, MOST_BATCHES, "report")
    with tuning_modes(engine, in_float32=has_block_scales(engine)), evaluating(engine.root), full_precision():
        probe = Probe(engine, data)
        probe.require_signal()
        error = probe.total_error(engine)
        is_estimated = has_block_scales(engine) and not why_not_blockwise(engine)
        divergence = _divergence(engine, data) if is_estimated else None
        ranked, advice, rules = _diagnosis(engine, probe, data, error, is_estimated)
    findings = Report(
        path=target,
        model=type(engine.root).__name__,
        batches=len(data),
        error=error,
        snr=error_in_decibels(error),
        layers=tuple(each.layer for each in ranked),
        float_layers=_float_layers(engine),
        float_ops=dict(engine.plan.float_ops),
        advice=tuple(advice),
        rules=tuple(rules),
        is_estimated=is_estimated,
        divergence=divergence,
    )
    if target is not None and is_first_process():
        label = label_of(engine.root) if is_estimated and engine.plan.request.get("rules") else None
        files.write(target, page.render(findings, engine.plan, label).encode(errors="backslashreplace"))
    return findings


def _divergence(engine: Engine, data: list[Inputs]) -> float | None:
    """Return that of the model as it is, measured block by block. An embedder predicts no tokens, and has none."""
    floats = float_weights(engine)
    walker = Walker(engine, floats=floats)
    return None if floats is None or walker.spec.head is None else TextScorer(walker, data).score()["divergence"]


def _diagnosis(
    engine: Engine, probe: Probe, data: list[Inputs], error: float, is_estimated: bool
) -> tuple[list[RankedLayer], list[str], list[Rule]]:
    """Return the layers worst first, the advice and its rules. ``error`` is that of the model as it is."""
    floats, adviser, advice, rules = float_weights(engine), None, list[str](), list[Rule]()
    with _before_tuning(engine) if floats else contextlib.nullcontext():
        try:
            adviser = Adviser(engine, probe, data)
        except QuantizationError as refusal:
            advice = [f"No rules could be tried: {refusal}."]
        if floats:  # Tuned layers make up for each other, so they can't be measured one at a time.
            engine, error = (adviser.fresh, adviser.fresh_error) if adviser else (engine, probe.total_error(engine))
        damage = estimated_damage(engine, probe, data, error) if is_estimated else measured_damage(engine, probe)
        ranked = ranked_layers(engine, data, damage)
        if is_estimated:  # A tied weight is estimated once, for its last use.
            ranked = [each for each in ranked if each.layer.damage] or ranked
        if adviser:
            advice, rules = adviser.advise(engine, error, ranked, damage)
    if is_estimated:
        advice.append(
            "If the file may be larger, take a recipe with more bits, or let --size (in Python, choose_bits) spend a "
            "given size on the layers that need it most."
        )
    if floats:
        advice.insert(
            0,
            "The figures at the top are the tuned model's. The layers and the rest describe the model before tuning.",
        )
    elif floats is None:
        advice.insert(0, "The float weights from before tuning are not known, so the weights' own error is left out.")
    return ranked, advice, rules


@contextlib.contextmanager
def _before_tuning(engine: Engine) -> Iterator[None]:
    """Have a tuned model round its float weights to the nearest levels."""
    quantizers = Snapshot(engine)
    try:
        for quantizer in engine.quantizers.values():
            if isinstance(quantizer, BlockQuantizer):  # Its scales were chosen together with the tuned weights.
                quantizer.reset()
        with float_model(engine):
            yield
    finally:
        quantizers.restore()


def _float_layers(engine: Engine) -> dict[str, str]:
    found = dict.fromkeys(sorted(engine.unplanned), UNREACHED)
    for site in engine.plan.sites():
        if any(name and not engine.quantizers[name].enabled for name in site.weights):
            found[site.name] = DISABLED
    return engine.plan.floats | found
