"""What the user asked ``qatkit quantize`` for."""

from dataclasses import dataclass
from pathlib import Path

from qatkit import files
from qatkit.errors import QuantizationError
from qatkit.passes.recipe import RECIPES, Recipe
from qatkit.targets import TARGETS


@dataclass(frozen=True, kw_only=True)
class Options:
    """The command's arguments, checked as far as that is quick."""

    model: str
    data: Path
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
        for option, path, ends in (("--output", self.output, (".onnx",)), ("--report", self.report, (".html", ".htm"))):
            if path is not None and files.destination(path).suffix.lower() not in ends:
                raise QuantizationError(f"{option}: the name must end in {ends[0]}, and {path} does not")
            if path is not None and path.resolve() in {given.resolve() for given in (self.data, self.eval) if given}:
                raise QuantizationError(f"{option}: {path} is the data; choose another name")

    def chosen_recipe(self) -> str | Recipe:
        if self.recipe in RECIPES:
            return self.recipe
        if not Path(self.recipe).is_file():
            raise QuantizationError(f"--recipe: {self.recipe!r} is no file, and none of {', '.join(RECIPES)}")
        return Recipe.load(self.recipe)
