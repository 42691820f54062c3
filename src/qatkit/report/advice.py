"""The next step: rules for the layers that do the most damage, each tried on a copy that is prepared with it."""

import contextlib
import glob
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from qatkit.formats.format import Format, type_of
from qatkit.passes.recipe import Rule
from qatkit.plan import Site, module_of
from qatkit.recording.inputs import Inputs
from qatkit.report.findings import error_in_decibels, format_decibels
from qatkit.report.layers import Damage, RankedLayer
from qatkit.run.engine import Engine
from qatkit.support.errors import QuantizationError
from qatkit.tuning.allocation.stand_ins import StandIns, address_of, rule_address
from qatkit.tuning.sensitivity import WORST, Probe

_MOST_RULES = 3
_ENOUGH_SHARE = 0.6  # Of the error, for the layers that get rules; and of a layer's damage, for a rule to be enough.
_COMPARABLE = 0.5  # Weights and activations are both blamed if the lesser damage is at least this share of the greater.
_GOOD_SNR = 30.0
_LEAST_GAIN, _GREAT_GAIN = 0.2, 3.0  # In dB.
_TUNE = "To win accuracy without more bits, run refine or finetune."
_TUNE_LONGER = (
    'To win accuracy without more bits, tune with --effort thorough (in Python, finetune with effort="thorough").'
)


class _Remedy(NamedTuple):
    """Rules for one layer, what they do in words, and the engine of a copy that has them."""

    rules: list[Rule]
    words: str
    engine: Engine


class Adviser:
    """Gives only rules that ``prepare`` has taken for the model's target, and that have lowered the error.

    Attributes:
        fresh: the engine of a copy that was prepared as the model was, and calibrated on the report's batches.
        fresh_error: the relative RMS error of its outputs.
    """

    def __init__(self, engine: Engine, probe: Probe, batches: list[Inputs]) -> None:
        self.probe, self.stand_ins = probe, StandIns(engine, batches)
        self.modules, self.parameters = dict(engine.root.named_modules()), dict(engine.root.named_parameters())
        self.fresh = self.stand_ins.calibrated([], None if engine.plan.tuned else engine)
        self.fresh_error = probe.total_error(self.fresh)

    def advise(
        self, engine: Engine, error: float, ranked: list[RankedLayer], damage: Damage
    ) -> tuple[list[str], list[Rule]]:
        """Return sentences and rules for the model of ``engine``, whose outputs have this ``error``."""
        now, start = error_in_decibels(error), error_in_decibels(self.fresh_error)
        sentences, rules, mended, covered = list[str](), list[Rule](), self.fresh, 0.0
        tune, stage = (
            (_TUNE_LONGER, "untuned") if self.stand_ins.target.is_for_language_models else (_TUNE, "calibrated")
        )
        for worst in ranked[:_MOST_RULES]:
            if covered >= _ENOUGH_SHARE or not worst.layer.share:
                break
            covered += worst.layer.share
            paths = set(map(glob.escape, self._paths([worst.site])))
            if len(paths) > 1 and paths <= {rule.pattern for rule in rules}:
                continue  # It is joined with a worse layer, whose rules have covered it.
            if remedy := self._remedy(engine, worst, _blamed(worst, damage), rules, mended):
                rules, mended = [*rules, *remedy.rules], remedy.engine
                sentences.append(f"{worst.layer.name} causes {worst.layer.share:.0%} of the error: {remedy.words}.")
        if rules and (end := error_in_decibels(self.probe.total_error(mended))) >= start + _LEAST_GAIN:
            gain = f"{format_decibels(end)} in place of {format_decibels(start)}"
            sentences.append(f"With these rules, the {stage} model's outputs measure {gain}. {tune}")
        else:
            sentences, rules = [f"No rule for the worst layers helps on {self.stand_ins.target.name}. {tune}"], []
        if start >= now + _GREAT_GAIN:
            gain = f"{format_decibels(start)} in place of {format_decibels(now)}"
            sentences.insert(
                0, f"The ranges do not fit these batches: calibrate on data like this, which gives {gain}."
            )
        elif now >= _GOOD_SNR:
            sentences.insert(
                0, "The outputs are close to float. Check accuracy on your own data before you change anything."
            )
        return sentences, rules

    def _remedy(
        self, engine: Engine, worst: RankedLayer, blamed: dict[str, list[str]], earlier: list[Rule], current: Engine
    ) -> _Remedy | None:
        """Return the mildest that takes most of the layer's damage away, or else the one that takes the most."""
        # A runtime may need a tensor quantized for each op that makes it or takes it.
        site, tensors = worst.site, set(blamed.get("activation", ()))
        neighbours = [s for s in engine.plan.sites() if tensors & {s.result, *s.inputs.values()}]
        finer = {side: self._finer(engine.quantizers[names[0]].format, side) for side, names in blamed.items()}

        def noise(engine: Engine) -> float:
            """Leave the other layers out, of which one might ruin the outputs by itself."""
            return min(self.probe.error(engine, [s.name for s in (site, *neighbours)]), WORST) ** 2

        best, least = None, noise(current)
        enough = least - _ENOUGH_SHARE * min(least, worst.layer.damage**2)
        for sites, formats in _changes(site, neighbours, finer):
            paths = self._paths(sites)
            rules = [rule for path in paths if (rule := Rule(glob.escape(path), **formats)) not in earlier]
            with contextlib.suppress(QuantizationError):  # The target can't run that, or nothing is left to quantize.
                tried = self.stand_ins.calibrated([*earlier, *rules], current) if rules else None
                if tried is not None and (found := noise(tried)) < least:
                    best, least = _Remedy(rules, _in_words(formats, paths), tried), found
            if least <= enough:
                break
        return best

    def _finer(self, format: Format, side: str) -> Format | None:
        if format.bits >= 7:  # Some targets narrow 8-bit weights to 7 themselves.
            is_coarse = side == "weight" and format.granularity == "tensor" and type_of(format).is_integer
            return Format(bits=8) if is_coarse else None
        if self.stand_ins.target.ggml:
            return Format(type="q8_0")
        return Format(
            bits=8, block_size=format.block_size, granularity="token" if format.granularity == "token" else None
        )

    def _paths(self, sites: Iterable[Site]) -> list[str]:
        """Return their modules, each with those that have to keep one format with it."""
        groups, paths = [list(map(address_of, nodes)) for nodes in self.stand_ins.groups], dict[str, None]()
        for site in sites:
            weight = next((name for name in site.weights if name in self.parameters), None)
            path = rule_address(module_of(site.name.rpartition(":")[0], self.modules), weight)
            paths |= dict.fromkeys(next((group for group in groups if path in group), [path]))
        return [path for path in paths if not any(path.startswith(f"{outer}.") for outer in paths)]


def _blamed(worst: RankedLayer, damage: Damage) -> dict[str, list[str]]:
    """Return the quantizers to relieve, under ``"weight"``, ``"activation"`` or both."""
    sides: dict[str, list[str]] = {}
    for name, role in worst.roles.items():
        sides.setdefault("weight" if role == "weight" else "activation", []).append(name)
    errors = {side: damage(worst.site, names) for side, names in sides.items()}
    return {side: names for side, names in sides.items() if errors[side] >= _COMPARABLE * max(errors.values())}


def _changes(
    site: Site, neighbours: list[Site], finer: dict[str, Format | None]
) -> Iterator[tuple[list[Site], dict[str, Any]]]:
    """Yield sites and the formats for them, from the mildest change to the one that costs the most.

    ``finer`` has a format of more bits for each side that is to blame, or None if there is none.
    """
    floats = {"weight": None, "activation": None}
    steps: list[dict[str, Any]] = [{side: format for side, format in finer.items() if format}]
    steps += [steps[0] | {"activation": None}] * ("activation" in finer) + [floats]
    others = [other for other in neighbours if other is not site]
    layers = [other for other in others if any(other.weights)]  # A rule for another op covers its whole module.
    groups = [group for group in (layers, others * (others != layers)) if group]
    for formats in filter(None, steps):
        yield [site], formats
        if formats.get("activation", ...) is None:
            yield from (([site, *group], formats) for group in groups)


def _in_words(formats: dict[str, Any], paths: list[str]) -> str:
    names = ", ".join(path or "the model's own ops" for path in paths)
    if formats.get("weight", ...) is None:
        return f"leave {names} in float"
    changes = [f"{side}s {'in 8 bits' if format else 'in float, which is slower'}" for side, format in formats.items()]
    return f"give {names} {' and '.join(changes)}"
