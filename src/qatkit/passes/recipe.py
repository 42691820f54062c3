"""Recipes and rules: which format each layer gets."""

import dataclasses
import difflib
import os
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from fnmatch import fnmatchcase
from types import EllipsisType
from typing import Any

from qatkit.formats.format import Format, Role, resolve
from qatkit.formats.types import FLOAT_TYPES
from qatkit.passes import recipe_file
from qatkit.support.checks import as_tuple, check_choice, check_integer, check_number
from qatkit.support.errors import QuantizationError
from qatkit.targets import USUAL, llama_cpp, target_for
from qatkit.targets.gguf.mix import MIXES, mix_named
from qatkit.targets.target import Target

ROLES: tuple[Role, Role] = ("weight", "activation")


def _check_formats(owner: "Rule | Recipe", *also: Any) -> None:
    for role in ROLES:
        value = getattr(owner, role)
        if isinstance(value, Format):
            resolve(value, role)
        elif value is not None and not any(value is allowed for allowed in also):
            raise QuantizationError(
                f"{type(owner).__name__}: {role} must be a Format, or None for float, not {value!r}"
            )


def as_rules(rules: Any) -> tuple["Rule", ...]:
    found = as_tuple(rules)
    for rule in found:
        if not isinstance(rule, Rule):
            raise QuantizationError(f"rules must hold qatkit.Rule objects, not {rule!r}")
    return found


@dataclass(frozen=True)
class Rule:
    """Other formats for the modules whose path matches a glob pattern, and for everything inside them.

    Attributes:
        weight: the format of their weights. None means float; left out, it stays as it was.
        activation: likewise for their inputs.
    """

    pattern: str
    _: KW_ONLY
    weight: Format | EllipsisType | None = ...
    activation: Format | EllipsisType | None = ...

    def __post_init__(self) -> None:
        if not isinstance(self.pattern, str):
            raise QuantizationError(f"a pattern must be a string such as 'layer1.*', not {self.pattern!r}")
        _check_formats(self, ...)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The formats of a whole model. The defaults are the ``"int8"`` recipe.

    Attributes:
        weight: the format of weights, or None for float.
        activation: the format of activations, or None for float.
        edge_bits: the least width of the first and the last layer's weights and inputs. Rules win over it.
        rules: exceptions. The last one that matches wins.
        quant_delay: how many training steps run in float, gathering ranges, before quantization starts.
        freeze_bn: after how many training steps batch norms switch to their running statistics. None means never.
        dampening: how hard training pulls each weight of 4 bits or fewer to its level, which keeps it from oscillating
            between two codes. It is relative to the weight's own gradient; try 0.1 to 0.3.
        float_type: ``"f16"`` or ``"bf16"``, in which a GGUF file stores the layers that stay in float. By default they
            keep the model's type.
        mix: ``"small"`` or ``"large"``, for llama.cpp's mixes that end in S or L, such as ``q4_k_s``. By default a type
            has its usual mix.
    """

    weight: Format | None = Format()
    activation: Format | None = Format()
    edge_bits: int | None = None
    rules: Sequence[Rule] = ()
    quant_delay: int = 0
    freeze_bn: int | None = None
    dampening: float = 0.0
    float_type: str | None = None
    mix: str | None = None

    def __post_init__(self) -> None:
        _check_formats(self)
        object.__setattr__(self, "rules", as_rules(self.rules))
        check_integer("Recipe", "quant_delay", self.quant_delay, 0)
        check_number("Recipe", "dampening", self.dampening, 0, 10)
        if self.edge_bits is not None:
            check_integer("Recipe", "edge_bits", self.edge_bits, 2, 16)
        if self.freeze_bn is not None:
            check_integer("Recipe", "freeze_bn", self.freeze_bn, 0)
        if self.float_type is not None:
            check_choice("Recipe", "float_type", self.float_type, FLOAT_TYPES)
        if self.mix is not None and not (self.weight and mix_named(self.weight.type, self.mix)):
            known = ", ".join(f"{row.variant!r} with {row.type}" for row in MIXES.values() if row.variant)
            given = f"{self.weight.type} weights" if self.weight else "weights in float"
            raise QuantizationError(f"Recipe: there is no mix={self.mix!r} of {given}; leave mix out, or use {known}")

    @property
    def is_float(self) -> bool:
        """Whether it quantizes nothing, as ``"f16"`` and ``"bf16"`` do, so that there is nothing to tune."""
        return self.weight is None and self.activation is None and not self.rules

    @staticmethod
    def named(name: str) -> "Recipe":
        """Return the recipe that ``prepare`` knows by ``name``, to read or to vary with ``dataclasses.replace``."""
        check_choice("Recipe", "recipe", name, RECIPES)
        return RECIPES[name]

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Recipe":
        """Read a recipe from a TOML file."""
        if not isinstance(path, str | os.PathLike):
            raise QuantizationError(f"path must be a file name, not {type(path).__name__}")
        try:
            table = recipe_file.read(path)
            base = cls.named(table.pop("base")) if "base" in table else None
            return recipe_file.decode(cls, table, base=base, also=("base", "version"))
        except QuantizationError as error:
            raise QuantizationError(f"{os.fspath(path)}: {error}") from error

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the recipe as a TOML file, atomically. The file gives each format in full and names no recipe."""
        recipe_file.write(recipe_file.encode(self), path)


_LEARNED_4 = Format(bits=4, range="learned")
RECIPES = {
    "int8": Recipe(),
    "w8a8": Recipe(activation=Format(granularity="token")),
    "w8a16": Recipe(activation=Format(bits=16)),
    "w4a8": Recipe(weight=_LEARNED_4, edge_bits=8),
    "w4a4": Recipe(weight=_LEARNED_4, activation=_LEARNED_4, edge_bits=8),
    **{f"w{bits}": Recipe(weight=Format(bits=bits, block_size=32), activation=None) for bits in (2, 3, 4, 5, 6, 8)},
    "fp8": Recipe(weight=Format(type="e4m3"), activation=Format(type="e4m3")),
    **{name: Recipe(weight=Format(type=name), activation=None) for name in ("mxfp4", "nvfp4")},
    **{name: Recipe(weight=Format(type=row.type), activation=None, mix=row.variant) for name, row in MIXES.items()},
    **{name: Recipe(weight=None, activation=None, float_type=name) for name in FLOAT_TYPES},
}


def is_file(recipe: Any) -> bool:
    return isinstance(recipe, os.PathLike) or (isinstance(recipe, str) and recipe.lower().endswith(".toml"))


def as_recipe(recipe: Any, target: Target | None = None) -> Recipe:
    """Return a ``Recipe``, a file's, or a named one. Only a name leaves the details to ``target``."""
    if isinstance(recipe, Recipe):
        return recipe
    if is_file(recipe):
        return Recipe.load(recipe)
    recipe = recipe.lower() if isinstance(recipe, str) else recipe  # llama.cpp's are known in capitals.
    check_choice("prepare", "recipe", recipe, RECIPES)
    named = RECIPES[recipe]
    if target is None or named.weight is None:
        return named
    activation = named.activation or (RECIPES["w8a8"].activation if target.whole_blocks else None)
    return dataclasses.replace(named, weight=target.nearest_weight(named.weight), activation=activation)


def target_of(name: str, recipe: Recipe | None, *, has_template: bool = False) -> str:
    """Return the target that was asked for or, if none was, the usual one for a recipe and a template."""
    if name is USUAL and (has_template or (recipe is not None and recipe.float_type)):
        return llama_cpp.LLAMA_CPP
    return target_for(name, None if recipe is None else recipe.weight)


def as_data(value: Any) -> Any:
    """Return formats, rules and recipes as JSON data, without the fields that are at their defaults."""
    if dataclasses.is_dataclass(value):
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {field.name: as_data(given) for field, given in fields if given != field.default}
    return [as_data(item) for item in value] if isinstance(value, tuple | list) else value


def matches(pattern: str, path: str) -> bool:
    """Whether ``pattern`` names ``path`` or a module that contains it."""
    parts = path.split(".")
    return any(fnmatchcase(".".join(parts[:length]), pattern) for length in range(1, len(parts) + 1))


def check_patterns(rules: Iterable[Rule], paths: list[str]) -> None:
    for rule in rules:
        if not any(fnmatchcase(path, rule.pattern) for path in paths):
            closest = difflib.get_close_matches(rule.pattern, paths, n=1, cutoff=0)
            raise QuantizationError(
                f"the pattern {rule.pattern!r} matches no module; the closest path is {closest[0]!r} "
                "(model.named_modules() lists them all)"
            )
