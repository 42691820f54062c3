"""What the user asked ``qatkit quantize`` for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qatkit import files
from qatkit.errors import QuantizationError
from qatkit.formats.format import type_of
from qatkit.passes.recipe import RECIPES, Recipe, as_recipe
from qatkit.targets import TARGETS


@dataclass(frozen=True, kw_only=True)
class Options:
    """The command's arguments, checked as far as that is quick."""

    model: str
    data: Path | None
    output: Path
    eval: Path | None
    recipe: str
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

    def __post_init__(self) -> None:
        for option, path in (("--data", self.data), ("--eval", self.eval)):
            if path is not None and not path.exists():
                raise QuantizationError(f"{option}: there is no file or folder {path}")
        if self.target not in TARGETS:
            raise QuantizationError(f"--target: {self.target!r} is none of {', '.join(TARGETS)}")
        if len(self.text_column or ()) > 2:
            raise QuantizationError("--text-column: a model takes one text or a pair, so give it at most twice")
        target = TARGETS[self.target]
        if self.data is None and not target.ggml:
            raise QuantizationError("--data is needed for an ONNX file; a language model's .gguf file needs none")
        if self.report is not None and target.ggml:
            raise QuantizationError("--report is for ONNX files; for a .gguf file, qatkit inspect shows the types")
        for option, path, ends in (
            ("--output", self.output, (target.suffix,)),
            ("--report", self.report, (".html", ".htm")),
        ):
            if path is not None and files.destination(path).suffix.lower() not in ends:
                raise QuantizationError(f"{option}: the name must end in {ends[0]}, and {path} does not")
            if path is not None and path.resolve() in {given.resolve() for given in (self.data, self.eval) if given}:
                raise QuantizationError(f"{option}: {path} is the data; choose another name")

    def chosen_recipe(self) -> str | Recipe:
        if self.recipe.lower() not in RECIPES and not Path(self.recipe).is_file():
            raise QuantizationError(f"--recipe: {self.recipe!r} is no file, and none of {', '.join(RECIPES)}")
        chosen = self.recipe.lower() if self.recipe.lower() in RECIPES else Recipe.load(self.recipe)
        weight, target = as_recipe(chosen).weight, TARGETS[self.target]
        if weight is not None and target.ggml != (type_of(weight).blocks is not None):
            advice = "use one such as q4_k_m" if target.ggml else "end --output in .gguf"
            raise QuantizationError(f"--recipe {self.recipe} gives no {target.suffix} file; {advice}")
        return chosen


def defaults_for(output: Path) -> dict[str, Any]:
    """Return the options whose defaults the output's suffix changes."""
    return {"target": "llama.cpp", "recipe": "q4_k_m", "steps": 16} if output.suffix.lower() == ".gguf" else {}
