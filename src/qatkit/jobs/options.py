"""What the user asked ``qatkit quantize`` for."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from qatkit.passes.recipe import RECIPES, Recipe, as_recipe
from qatkit.support import files, folders
from qatkit.support.errors import QuantizationError
from qatkit.targets import TARGETS, USUAL, genai, target_for, vllm

_BLOCKWISE_STEPS = 16


@dataclass(frozen=True, kw_only=True)
class Options:
    """The command's arguments, checked as far as that is quick.

    Attributes:
        has_slash: whether the output's name ended in one.
        unset: those that were left at their defaults, which the output and the kind of model may change.
    """

    model: str
    data: Path | None
    output: Path
    eval: Path | None
    recipe: str | None
    target: str
    steps: int
    report: Path | None
    resume: bool
    batch_size: int | None
    max_length: int | None
    eval_samples: int | None
    text_column: list[str] | None
    label_column: str | None
    encoding: str | None
    trust_remote_code: bool
    device: str | None = None
    revision: str | None = None
    has_slash: bool = False
    unset: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        for option, path in (("--data", self.data), ("--eval", self.eval)):
            if path is not None and not path.exists():
                raise QuantizationError(f"{option}: there is no file or folder {path}")
        if self.target not in TARGETS:
            raise QuantizationError(f"--target: {self.target!r} is none of {', '.join(TARGETS)}")
        if len(self.text_column or ()) > 2:
            raise QuantizationError("--text-column: a model takes one text or a pair, so give it at most twice")
        for option, path in (("--output", self.output), ("--report", self.report)):
            if path is not None and path.resolve() in {given.resolve() for given in (self.data, self.eval) if given}:
                raise QuantizationError(f"{option}: {path} is the data; choose another name")
        if self.report is not None and files.destination(self.report).suffix.lower() not in (".html", ".htm"):
            raise QuantizationError(f"--report: the name must end in .html, and {self.report} does not")
        if self.report is not None and self.is_folder and self.report.resolve().is_relative_to(self.output.resolve()):
            raise QuantizationError(f"--report: {self.output} is replaced whole; put the report beside it")
        (folders if self.is_folder else files).destination(self.output)

    @property
    def is_folder(self) -> bool:
        """A name such as Qwen2.5-0.5B has no suffix."""
        suffix = self.output.suffix.lower()
        return suffix not in {target.suffix for target in TARGETS.values()} - {""} and (
            self.has_slash or self.output.is_dir() or not suffix[1:].isalpha()
        )

    @property
    def base(self) -> Path:
        """What the names of the checkpoint and the unfinished files come from: its folder and its stem."""
        if not self.is_folder:
            return self.output
        whole = self.output.resolve() if self.output.is_symlink() else self.output
        return whole.with_name(f"{whole.name}.folder")

    def chosen_recipe(self) -> str | Recipe | None:
        if self.recipe is None:
            return None
        if self.recipe.lower() not in RECIPES and not Path(self.recipe).is_file():
            raise QuantizationError(f"--recipe: {self.recipe!r} is no file, and none of {', '.join(RECIPES)}")
        return self.recipe.lower() if self.recipe.lower() in RECIPES else Recipe.load(self.recipe)

    def settled(self, is_language_model: Callable[[], bool]) -> "Options":
        """Return the options with the target that the output needs and its defaults, or raise if they don't fit."""
        name, recipe = self.target, self.chosen_recipe()
        weight = None if recipe is None else as_recipe(recipe).weight
        fitting = [target.name for target in TARGETS.values() if target.suffix == self.output.suffix.lower() != ""]
        if "target" in self.unset and len(fitting) == 1:
            name = fitting[0]
        elif "target" in self.unset and self.is_folder and is_language_model():
            name = genai.NAME if weight is None or weight.type == "int" else vllm.TARGET.name
        target = TARGETS[name]
        steps = _BLOCKWISE_STEPS if target.is_for_language_models and "steps" in self.unset else self.steps
        if not target.suffix and not self.is_folder:
            raise QuantizationError(f"--output: {name} takes a folder, and {self.output} is the name of a file")
        if (
            target.suffix
            and self.output.suffix.lower() != target.suffix
            and not (self.is_folder and target.has_folders)
        ):
            raise QuantizationError(f"--output: the name must end in {target.suffix}, and {self.output} does not")
        if self.report is not None and target.is_for_language_models:
            raise QuantizationError(f"--report is for the targets of ONNX files and of phones, and not for {name}")
        if weight is not None and not target.runs(weight):
            home = TARGETS[target_for(USUAL, weight)]
            advice = f"end --output in {home.suffix}" if home.suffix else f"give a folder as --output, for {home.name}"
            advice = f"use one such as {target.recipes[0]}" if target.is_for_language_models else advice
            raise QuantizationError(f"--recipe {self.recipe} is not for {name}; {advice}")
        return replace(self, target=name, steps=steps)
