"""Ranking a model's layers by the damage that each does to its outputs."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from torch import Tensor

from qatkit.plan import Site
from qatkit.quantizers.quantizer import Clip, Quantizer
from qatkit.quantizers.scale_search import round_blocks
from qatkit.recording.inputs import Inputs
from qatkit.report.findings import LayerReport
from qatkit.report.tensors import tally_tensors
from qatkit.run.engine import Engine
from qatkit.run.observing import Observe
from qatkit.run.runner import OnGrid
from qatkit.snapshots import evaluating, swapped
from qatkit.support.progress import track
from qatkit.support.store import Store
from qatkit.tuning.allocation.damage import drawn_rows
from qatkit.tuning.batches import run_batches
from qatkit.tuning.hessian.language import LanguageHessians
from qatkit.tuning.sensitivity import WORST, Probe
from qatkit.tuning.walker import Walker

Damage = Callable[[Site, Collection[str]], float]
"""Returns the outputs' relative RMS error with only the named quantizers at work, and only at one layer."""


class RankedLayer(NamedTuple):
    """A layer's report, its site, and by name the role of each quantizer that counts as its own."""

    layer: LayerReport
    site: Site
    roles: dict[str, str]


def measured_damage(engine: Engine, probe: Probe) -> Damage:
    """Run the model for each question."""

    def damage(site: Site, names: Collection[str]) -> float:
        others = (quantizer for name, quantizer in engine.quantizers.items() if name not in names)
        with swapped([(vars(quantizer), "enabled", False) for quantizer in others]):
            return probe.error(engine, [site.name])

    return damage


def estimated_damage(engine: Engine, probe: Probe, batches: list[Inputs], error: float) -> Damage:
    """Share out the whole model's ``error`` among the quantizers, by what plain rounding adds to the KL divergence.

    A weight without a Hessian, such as Gemma 4's table for each block, is measured by a run.
    """
    walker, noise, costs = Walker(engine), _input_noise(engine, batches), dict[tuple[str, str], float]()
    weights = walker.weights
    # The Hessian of a tied weight covers both of its uses, so the last one stands for it.
    sites = {site.weight: site for site in engine.plan.sites() if any(site.weights)}
    unknown = {quantizer.name for quantizer in weights.quantizers.values()}
    for name, (by_input, by_output) in _hessian_diagonals(walker, batches).items():
        quantizer = weights.quantizers.get(name)
        if quantizer is None or quantizer.name not in sites:
            continue
        site, rows = sites[quantizer.name], drawn_rows(weights, name, by_output)
        unknown.discard(quantizer.name)
        squares = {site.weight: (round_blocks(rows, quantizer.number).values() - rows).square()}
        # A relative error in a channel of the input has the effect of the same error in the weights that read it.
        squares |= {q: rows.square() * noise[q].to(rows.device) for q in site.inputs.values() if q in noise}
        for blamed, errors in squares.items():
            costs[site.name, blamed] = float((errors.mean(0) @ by_input.to(errors.device)).nan_to_num())
    total, measured = math.fsum(costs.values()) or 1, measured_damage(engine, probe)

    def damage(site: Site, names: Collection[str]) -> float:
        if unknown.intersection(site.weights):
            return measured(site, names)
        return min(error, WORST) * math.sqrt(sum(costs.get((site.name, name), 0) for name in names) / total)

    return damage


def ranked_layers(engine: Engine, batches: list[Inputs], damage: Damage) -> list[RankedLayer]:
    """Return the layers that have a quantizer at work, worst first."""
    tallies, layers = tally_tensors(engine, batches), _quantizers_by_layer(engine)
    errors = [damage(site, roles) for site, roles in track(layers, "Measuring layers")]
    squares = [min(error, WORST) ** 2 for error in errors]
    total, ranked = math.fsum(squares) or 1, []
    for (site, roles), error, square in zip(layers, errors, squares, strict=True):
        tensors = tuple(tallies[n].report(engine.quantizers[n], role) for n, role in roles.items() if n in tallies)
        layer = LayerReport(name=site.name, damage=error, share=square / total, tensors=tensors)
        ranked.append(RankedLayer(layer, site, roles))
    return sorted(ranked, key=lambda each: -each.layer.damage)


def _quantizers_by_layer(engine: Engine) -> list[tuple[Site, dict[str, str]]]:
    """Return the layers, each with the quantizers that count as its own, by name, and what they are to it.

    A tensor between two layers belongs to the one that multiplies it, whose rule sets its format. Ops without weights
    get what is left. Disabled quantizers count for nothing.
    """
    sites = list(engine.plan.sites())
    found = []
    for site in (site for site in sites if any(site.weights)):
        own = dict.fromkeys(site.inputs.values(), "input") | dict.fromkeys(filter(None, site.weights), "weight")
        results = (name for name in (site.result, site.output) if name and name not in engine.multiplied)
        found.append((site, own | dict.fromkeys(results, "output")))
    taken = {name for _, own in found for name in own}
    for site in sites:
        own = {n: "input" if n in site.inputs.values() else "output" for n in site.quantizers() if n not in taken}
        found.append((site, own))
        taken |= own.keys()
    enabled = [(site, {n: role for n, role in own.items() if engine.quantizers[n].enabled}) for site, own in found]
    return [(site, own) for site, own in enabled if own]


def _hessian_diagonals(walker: Walker, batches: list[Inputs]) -> dict[str, tuple[Tensor, Tensor | None]]:
    """Return those of the blocks' weights, the embedding and the head, from one backward pass for each batch."""
    names = {walker.weights.embedding, walker.weights.head}.union(*walker.layers) - {""}
    with evaluating(walker.model):
        estimate = LanguageHessians(walker, batches, walker.weights.original, Store(), side=1)
        blocks = estimate.by_block(names, "Estimating Hessians")
        hessians = {name: hessian for found in blocks for name, hessian in found.hessians.items()}
        return {name: hessian.diagonals() for name, hessian in (hessians | estimate.of_ends(names)).items()}


def _input_noise(engine: Engine, batches: list[Inputs]) -> dict[str, Tensor]:
    """Return, for each quantizer of a layer's input, the ratio of squared error to squared signal in each channel."""
    noise, signal = dict[str, Tensor](), dict[str, Tensor]()

    def add(quantizer: Quantizer, result: OnGrid, clip: Clip) -> None:
        x = result.values.float().flatten(0, -2)
        noise[quantizer.name] = noise.get(quantizer.name, 0) + (quantizer(x) - x).square().sum(0)
        signal[quantizer.name] = signal.get(quantizer.name, 0) + x.square().sum(0)

    if any(quantizer.role == "activation" for quantizer in engine.quantizers.values()):
        run_batches(engine, Observe(on_activation=add), batches)
    return {name: (noise[name] / signal[name]).nan_to_num(0, 0, 0) for name in noise}
