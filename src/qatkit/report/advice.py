"""The next step: rules for the layers that do the most damage, and what they can win."""

import glob
from typing import Any, NamedTuple

from qatkit.errors import QuantizationError
from qatkit.formats.format import Format, type_of
from qatkit.passes.recipe import Rule
from qatkit.plan import Site, module_of
from qatkit.report.findings import LayerReport, decibels, format_decibels
from qatkit.run.engine import Engine
from qatkit.targets import target_named
from qatkit.tuning.sensitivity import Probe, damage, rule_address, switched_off

_MOST_RULES = 3
_ENOUGH_SHARE = 0.6
_COMPARABLE = 0.5  # Weights and activations are both blamed if the lesser damage is at least this share of the greater.
_MUCH_CLIPPED = 0.02
_GOOD_SNR = 30.0


class Suspect(NamedTuple):
    """A layer, with its quantizers' roles by name."""

    layer: LayerReport
    site: Site
    own: dict[str, str]


def advise(engine: Engine, probe: Probe, error: float, ranked: list[Suspect]) -> tuple[list[str], list[Rule]]:
    sentences, rules, relieved, covered = [], list[Rule](), set[str](), 0.0
    if decibels(error) >= _GOOD_SNR:
        sentences.append("The outputs are close to float. Check accuracy on your own data before you change anything.")
    for suspect in ranked[:_MOST_RULES]:
        if covered >= _ENOUGH_SHARE or not suspect.layer.share:
            break
        covered += suspect.layer.share
        blamed = _blamed(engine, probe, suspect)
        rule = _rule(engine, suspect.site, blamed)
        relieved |= {name for names in blamed.values() for name in names}
        sentences.append(_sentence(suspect.layer, rule))
        if rule not in rules:
            rules.append(rule)
    if all(rule.weight is None for rule in rules) and all(s.own.keys() & relieved for s in ranked):
        # prepare refuses rules that leave nothing to quantize.
        return ["Only float is finer than these layers' formats. To win accuracy, run refine or finetune."], []
    if rules:
        with switched_off(engine, relieved):
            best = probe.total_error(engine)
        sentences.append(
            f"With those tensors in float, the outputs measure {format_decibels(decibels(best))} in place of "
            f"{format_decibels(decibels(error))}. To win accuracy without more bits, run refine or finetune."
        )
    return sentences, rules


def _blamed(engine: Engine, probe: Probe, suspect: Suspect) -> dict[str, list[str]]:
    """Return the quantizers to relieve, under ``"weight"``, ``"activation"`` or both."""
    sides: dict[str, list[str]] = {}
    for name, role in suspect.own.items():
        sides.setdefault("weight" if role == "weight" else "activation", []).append(name)
    errors = {side: damage(engine, probe, suspect.site, names) for side, names in sides.items()}
    return {side: names for side, names in sides.items() if errors[side] >= _COMPARABLE * max(errors.values())}


def _finer(format: Format, side: str) -> Format | None:
    if format.bits < 7:  # Some targets narrow 8-bit weights to 7 themselves.
        return Format(bits=8, block_size=format.block_size)
    return (
        Format(bits=8) if side == "weight" and format.granularity == "tensor" and type_of(format).is_integer else None
    )


def _rule(engine: Engine, site: Site, blamed: dict[str, list[str]]) -> Rule:
    module = module_of(site.name.rpartition(":")[0], dict(engine.root.named_modules()))
    weight = next((name for name in site.weights if name in dict(engine.root.named_parameters())), None)
    pattern = glob.escape(rule_address(module, weight))
    formats: dict[str, Any] = {side: _finer(engine.quantizers[names[0]].format, side) for side, names in blamed.items()}
    try:
        target_named(engine.plan.target).formats(formats.get("weight"), formats.get("activation"), site.name)
    except QuantizationError:
        formats = dict.fromkeys(formats)
    if formats.get("weight", ...) is None:  # A float weight has no use for a quantized input.
        formats["activation"] = None
    return Rule(pattern, **formats)


def _sentence(layer: LayerReport, rule: Rule) -> str:
    changes = []
    if rule.weight is None:
        changes.append("leave it in float")
    elif isinstance(rule.weight, Format):
        changes.append(f"give its weights 8 bits per {'block' if rule.weight.block_size else 'channel'}")
    if rule.weight is not None and rule.activation is not ...:
        changes.append(
            "give its activations 8 bits" if rule.activation else "leave its activations in float, which is slower"
        )
    text = f"{layer.name} causes {layer.share:.0%} of the error: {' and '.join(changes)}."
    for tensor in layer.tensors:
        if tensor.role != "weight" and tensor.clipped > _MUCH_CLIPPED and tensor.bits >= 8:
            text += f" {tensor.clipped:.0%} of its {tensor.role} is clipped, so first calibrate on data like this."
    return text
