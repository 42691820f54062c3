"""The plan: which calls get which quantizers. It is plain data, stored as JSON in every ``state_dict``."""

import dataclasses
import json
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any

from qatkit.support.errors import QuantizationError

FORMAT_VERSION = 1
RECIPE_KEYS = ("recipe", "recipe_content")
TEMPLATE_MATCH = "template_match"
"""The key of a request that says where a template is. Another key knows it by its content, so this one may differ."""
_FORMER_DEFAULTS = ("int8", {"converted": "int8"})

# Reasons for a layer to run in float that arise after the plan is made.
UNREACHED = "the example given to prepare never reached it"
DISABLED = "its weight quantizer is disabled"

RESIDUAL = "it is in the residual stream, whose outliers need float, and the norm after it runs in float anyway"
PRE_PROCESSING = "it comes before the first layer, among ops without an integer kernel"
POST_PROCESSING = "it is post-processing, in which boxes and scores need ranges of their own"


@dataclass
class Fold:
    """The batch norm that is folded into a weighted op: its module, and the paths of its tensors.

    Attributes:
        eps_name: the module's attribute that holds ``eps``, and may change; "" if it has none, None until looked for.
    """

    module: str
    mean: str
    variance: str
    gamma: str | None
    beta: str | None
    eps: float
    eps_name: str | None = field(default=None, compare=False)


@dataclass
class Site:
    """One call of an op, and the names of the quantizers on it.

    Attributes:
        inputs: by the index of the operand among the call's tensors.
        weights: one for each weight that the op takes; None leaves that one in float.
        observers: on each of the op's results, by its index among them, after ``output``.
        axis: the axis of the weight that counts output channels.
        integer_bias: whether the bias is rounded to int32 at input scale × weight scale.
        result: for an op with an integer output, the quantizer that the output reaches after batch norm and ReLU.
        folded: whether this is a batch norm that the deployed model does not run.
    """

    name: str
    kind: str
    inputs: dict[int, str] = field(default_factory=dict)
    weights: list[str | None] = field(default_factory=list)
    output: str | None = None
    observers: dict[int, str] = field(default_factory=dict)
    axis: int = 0
    integer_bias: bool = False
    fold: Fold | None = None
    result: str | None = None
    folded: bool = False

    @property
    def weight(self) -> str:
        """The quantizer of the first weight, for a site that has one."""
        return self.weights[0] or ""

    def quantizers(self) -> list[str]:
        names = (*self.inputs.values(), *self.weights, self.output, *self.observers.values())
        return [name for name in names if name]


@dataclass
class Scope:
    """One call of one module.

    Attributes:
        reads: the weights that its own ops use: an attribute's name, or "/" and a path from the root.
        sites: by op kind, then by key (see ``frames``).
        calls: the names of the scopes of the modules that it calls, by key.
        in_training: where training makes more calls than eval, this maps a call's key in training to its key in eval,
            or to "" if the call runs only in training.
        decomposed: the kinds of op that run here as the simpler ones that the runtime has.
    """

    reads: list[str] = field(default_factory=list)
    sites: dict[str, dict[str, Site]] = field(default_factory=dict)
    calls: dict[str, str] = field(default_factory=dict)
    in_training: dict[str, str] = field(default_factory=dict)
    decomposed: list[str] = field(default_factory=list)

    def all_sites(self) -> list[Site]:
        return [site for by_key in self.sites.values() for site in by_key.values()]

    def relabel(self, old: str, new: str) -> None:
        """Replace the operand label ``old`` by ``new`` in the keys of all sites and calls."""
        label = re.compile(rf"(?<=[(,]){re.escape(old)}(?=[,)])")

        def renamed(by_key: dict[str, Any]) -> dict[str, Any]:
            return {label.sub(lambda _: new, key): value for key, value in by_key.items()}

        self.calls, self.sites = renamed(self.calls), {kind: renamed(sites) for kind, sites in self.sites.items()}


@dataclass
class Plan:
    """Everything that ``prepare`` decided.

    Attributes:
        request: what the user asked for, to tell a checkpoint of another set-up from one with older placement.
        scopes: by name: the module's path, with "@n" after it from its second call on.
        quantizers: the arguments that rebuild each quantizer, by name.
        floats: each weighted op that stays in float, with the reason.
        example: how batches are passed: the number of positional arguments, or the keywords.
        methods: by "path:name", each other method that ran within a forward, to be taken up there when it is called
            by itself: the ``path`` and ``scope`` of that forward, its ``counts``, and the labels of the ``arguments``.
        fused: the quantizers of each set of weights that the runtime joins into one matrix.
        float_ops: why ops without weights stay in float among integer ones, by their kind.
        tuned: by parameter, checksums of what ``refine`` or ``finetune`` left there; empty if they changed nothing.
        switches: in a ``state_dict`` only, each quantizer's ``enabled`` and ``frozen``.
    """

    request: dict[str, Any] = field(default_factory=dict)
    target: str = "onnxruntime"
    quant_delay: int = 0
    freeze_bn: int | None = None
    dampening: float = 0.0
    scopes: dict[str, Scope] = field(default_factory=dict)
    quantizers: dict[str, dict[str, Any]] = field(default_factory=dict)
    floats: dict[str, str] = field(default_factory=dict)
    example: dict[str, Any] = field(default_factory=dict)
    methods: dict[str, dict[str, Any]] = field(default_factory=dict)
    fused: list[list[str]] = field(default_factory=list)
    float_ops: dict[str, str] = field(default_factory=dict)
    tuned: dict[str, list[int]] = field(default_factory=dict)
    switches: dict[str, list[bool]] = field(default_factory=dict)

    def sites(self) -> Iterator[Site]:
        for scope in self.scopes.values():
            yield from scope.all_sites()

    @property
    def is_converted(self) -> bool:
        """Whether this is the plan of a model that ``convert`` returned."""
        return isinstance(recipe := self.request.get("recipe"), dict) and "converted" in recipe

    def recipe_field(self, name: str) -> Any:
        """Return a field of the recipe as JSON data, or None if it is at its default."""
        content = self.request.get("recipe_content")
        return content.get(name) if isinstance(content, dict) else None

    def differing_request(self, stored: "Plan") -> str | None:
        """Return the first argument of ``prepare`` in which a checkpoint's plan differs from this one, if any."""
        # A recipe is the same by its name, whose meaning a release may improve, or by its content under any name.
        ours, theirs = self.request, stored.request
        same_recipe = any(ours[a] == theirs[b] for a in ours.keys() & RECIPE_KEYS for b in theirs.keys() & RECIPE_KEYS)
        # So is the default, whichever recipe a release picks. Before there was a choice, that was "int8".
        if ours.get("by_default") and self.is_converted == stored.is_converted:
            same_recipe |= theirs.get("by_default", theirs.get("recipe") in _FORMER_DEFAULTS)
        differing = (key for key, value in ours.items() if theirs.get(key, value) != value and key != TEMPLATE_MATCH)
        return next((key for key in differing if not (same_recipe and key in RECIPE_KEYS)), None)

    def check_same_request(self, stored: "Plan") -> None:
        if key := self.differing_request(stored):
            raise QuantizationError(
                f"the checkpoint was prepared with {key}={stored.request[key]!r}, and this model with "
                f"{self.request[key]!r}; prepare the model the same way, or load only the float weights"
            )

    def to_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **dataclasses.asdict(self)}, separators=(",", ":"))

    @staticmethod
    def from_json(text: str) -> "Plan":
        try:
            data = json.loads(text)
            version = data.pop("version")
            if version <= FORMAT_VERSION:
                return Plan(**{**data, "scopes": {name: _scope(scope) for name, scope in data["scopes"].items()}})
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise QuantizationError(f"the stored quantization plan is damaged ({error!r})") from error
        raise QuantizationError(
            f"the checkpoint has format version {version}, and this qatkit reads up to {FORMAT_VERSION}; upgrade qatkit"
        )


def module_of(scope: str, paths: Container[str]) -> str:
    """Return the path of the module that a scope is a call of, given the model's ``paths``."""
    return scope if scope in paths else re.sub(r"@\d+$", "", scope)


def _scope(data: dict[str, Any]) -> Scope:
    sites = {kind: {key: _site(site) for key, site in by_key.items()} for kind, by_key in data["sites"].items()}
    fields = {"decomposed" if key == "opens" else key: value for key, value in data.items()}  # Its earlier name.
    return Scope(**{**fields, "sites": sites})


def _site(data: dict[str, Any]) -> Site:
    indexed = {key: {int(index): name for index, name in data[key].items()} for key in ("inputs", "observers")}
    return Site(**{**data, **indexed, "fold": data["fold"] and Fold(**data["fold"])})
