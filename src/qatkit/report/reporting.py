"""``report``: measure a prepared model layer by layer."""

import math
import os
from collections.abc import Iterable
from typing import Any

from torch import nn

from qatkit.models.reference import float_weights
from qatkit.passes.recipe import Rule
from qatkit.plan import DISABLED, UNREACHED
from qatkit.recording.inputs import Inputs
from qatkit.report import page
from qatkit.report.advice import Adviser, Suspect
from qatkit.report.findings import LayerReport, Report, decibels
from qatkit.report.tensors import tally_tensors
from qatkit.run.engine import Engine, engine_of
from qatkit.snapshots import copy_model, evaluating
from qatkit.support import files
from qatkit.support.errors import QuantizationError
from qatkit.support.progress import is_first_process, track
from qatkit.support.sharding import is_sharded
from qatkit.support.torch_internals import full_precision
from qatkit.tuning.batches import first_batches
from qatkit.tuning.sensitivity import WORST, Probe, before_tuning, damage, shares

_MOST_BATCHES = 8


def report(model: nn.Module, batches: Iterable[Any], path: str | os.PathLike[str] | None = None) -> Report:
    """Find where a calibrated model's error comes from, and write that as one self-contained HTML page.

    The model is left as it was. It takes one forward per layer on each of the first 8 batches. Each rule that it
    gives has been tried on a copy. After ``refine`` or ``finetune``, the total is the tuned model's, and the layers and
    rules are those of the model before.

    Args:
        batches: as for ``calibrate``.
        path: the page. Leave it out to get only the returned ``Report``.
    """
    engine, target = engine_of(model), None if path is None else files.destination(path)
    if is_sharded(engine.root):
        engine = engine_of(copy_model(engine.root))
    data = first_batches(engine, batches, _MOST_BATCHES, "report")
    with evaluating(engine.root), full_precision():
        probe = Probe(engine, data)
        probe.require_signal()
        error = probe.total_error(engine)
        ranked, advice, rules = _judged(engine, probe, data)
    findings = Report(
        path=target,
        model=type(engine.root).__name__,
        batches=len(data),
        error=error,
        snr=decibels(error),
        layers=tuple(suspect.layer for suspect in ranked),
        float_layers=_float_layers(engine),
        float_ops=dict(engine.plan.float_ops),
        advice=tuple(advice),
        rules=tuple(rules),
    )
    if target is not None and is_first_process():
        files.write(target, page.render(findings, engine.plan).encode(errors="backslashreplace"))
    return findings


def _judged(engine: Engine, probe: Probe, data: list[Inputs]) -> tuple[list[Suspect], list[str], list[Rule]]:
    floats = float_weights(engine)
    with before_tuning(engine):
        try:
            adviser = Adviser(engine, probe, data)
        except QuantizationError as error:
            ranked, advice, rules = _ranked(engine, probe, data), [f"No rules could be tried: {error}."], list[Rule]()
        else:
            ranked = _ranked(adviser.engine, probe, data)
            advice, rules = adviser.advise(ranked)
    if floats:
        advice.insert(
            0, "The total is the tuned model's. The layers and the rest are those of the model before tuning."
        )
    elif floats is None:
        advice.insert(0, "The float weights from before tuning are not known, so the weights' own error is left out.")
    return ranked, advice, rules


def _ranked(engine: Engine, probe: Probe, data: list[Inputs]) -> list[Suspect]:
    tallies, layers = tally_tensors(engine, data), shares(engine)
    damages = [damage(engine, probe, site, own) for site, own in track(layers, "Measuring layers")]
    squares = [min(error, WORST) ** 2 for error in damages]
    total, suspects = math.fsum(squares) or 1, []
    for (site, own), error, square in zip(layers, damages, squares, strict=True):
        tensors = tuple(tallies[n].report(engine.quantizers[n], role) for n, role in own.items() if n in tallies)
        layer = LayerReport(name=site.name, damage=error, share=square / total, tensors=tensors)
        suspects.append(Suspect(layer, site, own))
    return sorted(suspects, key=lambda suspect: -suspect.layer.damage)


def _float_layers(engine: Engine) -> dict[str, str]:
    found = dict.fromkeys(sorted(engine.unplanned), UNREACHED)
    for site in engine.plan.sites():
        if any(name and not engine.quantizers[name].enabled for name in site.weights):
            found[site.name] = DISABLED
    return engine.plan.floats | found
