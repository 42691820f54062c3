"""Sharing out a model's quantizers among its layers, and measuring what each share does to the outputs."""

import contextlib
from collections.abc import Collection, Iterator

from qatkit.plan import Site
from qatkit.run.engine import Engine
from qatkit.tuning.sensitivity import Probe


def shares(engine: Engine) -> list[tuple[Site, dict[str, str]]]:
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


@contextlib.contextmanager
def switched_off(engine: Engine, names: Collection[str]) -> Iterator[None]:
    quantizers = [engine.quantizers[name] for name in names if engine.quantizers[name].enabled]
    try:
        for quantizer in quantizers:
            quantizer.enabled = False
        yield
    finally:
        for quantizer in quantizers:
            quantizer.enabled = True


def damage(engine: Engine, probe: Probe, site: Site, names: Collection[str]) -> float:
    """Return the outputs' relative RMS error with only these quantizers at work, and only at this layer."""
    with switched_off(engine, engine.quantizers.keys() - names):
        return probe.error(engine, [site.name])


def rule_address(module: str, weight: str | None) -> str:
    """Return the innermost module by which a rule can name an op: the one that runs it, or its weight's within."""
    owner = f".{(weight or '').rpartition('.')[0]}".partition(".parametrizations.")[0][1:]
    return owner if weight and (not module or owner.startswith(f"{module}.")) else module
