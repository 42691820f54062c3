"""A ``Report`` as one HTML page, with no script and nothing to fetch."""

import dataclasses
import math
from importlib import resources
from typing import Any

import tomli_w

from qatkit.formats.format import Format
from qatkit.passes import recipe_file
from qatkit.passes.recipe import ROLES, Rule, as_data, as_recipe
from qatkit.plan import Plan
from qatkit.report.findings import Report, TensorReport, error_in_decibels, format_decibels
from qatkit.support.printing import printable

WIDTH, HEIGHT = 320, 84
_MARGIN = 6


def _plot(tensor: TensorReport) -> tuple[str, float, float]:
    """Return a histogram in SVG's coordinates: the outline of its bars, and the left and right ends of the range."""

    def x(value: float) -> float:
        share = (value - tensor.edges[0]) / (tensor.edges[-1] - tensor.edges[0])
        return round(_MARGIN + share * (WIDTH - 2 * _MARGIN), 1)

    # A logarithmic height, with a floor, keeps a single outlier visible beside a million zeros.
    top = math.log(max(*tensor.counts, 2))
    heights = (3 + (HEIGHT - 9) * math.log(count) / top if count else 0 for count in tensor.counts)
    steps = "".join(f"V{HEIGHT - h:.0f}H{x(edge):g}" for h, edge in zip(heights, tensor.edges[1:], strict=True))
    return f"M{_MARGIN} {HEIGHT}{steps}V{HEIGHT}Z", x(tensor.range[0]), x(tensor.range[1])


def _percent(share: float) -> str:
    return "0%" if not share else "<0.01%" if share < 1e-4 else f"{share:.2%}" if share < 0.1 else f"{share:.0%}"


def _python(value: Any) -> str:
    """Return the source of a rule or a format."""
    if isinstance(value, Rule):
        given = [f"{role}={_python(getattr(value, role))}" for role in ROLES if getattr(value, role) is not ...]
        return f"qatkit.Rule({', '.join([repr(value.pattern), *given])})"
    if isinstance(value, Format):
        fields = (f for f in dataclasses.fields(value) if getattr(value, f.name) != f.default or f.name == "bits")
        return f"qatkit.Format({', '.join(f'{f.name}={getattr(value, f.name)!r}' for f in fields)})"
    return repr(value)


def _toml(rules: tuple[Rule, ...], plan: Plan) -> str:
    """Return a whole recipe file if the recipe has a name, or else the tables to append to the user's."""
    head = []
    if isinstance(name := plan.request.get("recipe"), str):
        table, weight = {"version": recipe_file.VERSION, "base": name.lower()}, plan.recipe_field("weight")
        is_adapted = weight and weight != as_data(as_recipe(name).weight)  # A name adapts to its target, and no file.
        head = [tomli_w.dumps(table | ({"weight": weight} if is_adapted else {}))]
    tables = (tomli_w.dumps(recipe_file.encode(rule)).replace("\n\n[", "\n[rules.") for rule in rules)
    return "\n".join([*head, *(f"[[rules]]\n{table}" for table in tables)])


def render(findings: Report, plan: Plan, label: str | None = None) -> str:
    """``label`` is that of a language model whose rules have set the types. No recipe file would repeat those."""
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "text": printable,
        "decibels": format_decibels,
        "snr": error_in_decibels,
        "percent": _percent,
        "number": lambda value: f"{value + 0:.3g}".replace("-", "−"),
        "plot": _plot,
        "python": _python,
    }
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    recipe = plan.request.get("recipe")
    return template.render(
        report=findings,
        recipe=recipe if isinstance(recipe, str) else None,
        label=label,
        target=plan.target,
        toml=_toml(findings.rules, plan),
        width=WIDTH,
        height=HEIGHT,
    )
