"""From the user's options to a run's settings: checking them, choosing the target, and filling in its defaults."""

import dataclasses
import math
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qatkit.jobs import loading
from qatkit.jobs.options import Options
from qatkit.jobs.tasks import Task
from qatkit.passes.defaults import takes
from qatkit.passes.recipe import RECIPES, Recipe, as_recipe
from qatkit.support import files, folders
from qatkit.support.errors import QuantizationError, warn
from qatkit.support.sizes import as_bytes
from qatkit.targets import TARGETS, USUAL, target_for
from qatkit.targets.gguf.header import read_header
from qatkit.targets.target import Target
from qatkit.tuning.training.effort import DEFAULT_EFFORT, EFFORTS, MOST_MINUTES, Effort

FOLDER_TARGETS = [name for name, target in TARGETS.items() if target.is_for_language_models and not target.suffix]
"""The runtimes that take a language model as a folder, the usual one first."""

DEFAULT_STEPS = 100
"""For any model but a language model, whose steps are in the table of efforts."""
_TIMED_EFFORT = "thorough"
_STEPS_PER_MINUTE = 100  # With --minutes, samples are drawn for so many. The clock decides how many are taken.

# The size of a batch and the number of scored samples. For other targets, they are in the model's row of ``TASKS``.
_LANGUAGE_SIZES = 2, 8
_ENCODER_SIZES = 16, 200  # Its samples are short, and each gives only one result.
_LANGUAGE_RUNTIME_LENGTH = 256


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """Options that fit together, with all that is decided before the model is loaded.

    Attributes:
        is_folder: whether the output is one.
        loaded_recipe: the name that ``recipe`` gives, or what its file holds.
        batch_size: 0 until ``for_task``, unless the user has set it, and ``eval_samples`` likewise.
        steps: None for a language model, until its recipe is known.
        memory: the bytes of ``max_memory``.
        most_bytes: those of ``size``.
        fitted: the effort that fits in ``minutes``, once that is known.
        given: the names of the options that the user has set.
    """

    output: Path
    target: str
    effort: str = DEFAULT_EFFORT
    batch_size: int = 0
    eval_samples: int = 0
    memory: int | None = None
    most_bytes: int | None = None
    fitted: Effort | None = None
    is_folder: bool = False
    loaded_recipe: str | Recipe | None = None
    given: frozenset[str] = frozenset()

    def for_task(self, task: Task) -> "Settings":
        """Return them with the defaults that depend on the kind of model."""
        batch, scored = task.batch, task.scored
        if TARGETS[self.target].is_for_language_models:
            batch, scored = _LANGUAGE_SIZES if task.reads == "passages" else _ENCODER_SIZES
        return dataclasses.replace(self, batch_size=self.batch_size or batch, eval_samples=self.eval_samples or scored)

    @property
    def is_float(self) -> bool:
        """Whether the recipe only changes the type of floats, so that the run needs no text and tunes nothing."""
        recipe = None if self.loaded_recipe is None else as_recipe(self.loaded_recipe)
        return recipe is not None and recipe.is_float and recipe.float_type is not None

    @property
    def chooses_bits(self) -> bool:
        """Whether the run chooses each layer's width, for a size or for a loss."""
        return self.size is not None or self.max_loss is not None

    @property
    def effort_row(self) -> Effort:
        return self.fitted or EFFORTS[self.effort]

    @property
    def row_length(self) -> int | None:
        """That of generated rows, if the user has set it."""
        return self.max_length if "max_length" in self.given else None

    @property
    def base(self) -> Path:
        """The checkpoint and the unfinished files are named after this path's stem, and lie beside it."""
        if not self.is_folder:
            return self.output
        whole = self.output.resolve() if self.output.is_symlink() else self.output
        return whole.with_name(f"{whole.name}.folder")


def settings_for(options: Options) -> Settings:
    """Return the settings, or raise if an option is wrong or two do not go together."""
    output, is_folder = Path(options.output), _names_a_folder(options.output)
    _check_options(options, output, is_folder)
    recipe = _load_recipe(options.recipe)
    target = TARGETS[options.target or _default_target(options, is_folder, recipe)]
    _check_output(target, output, is_folder)
    if options.template is not None:
        _check_template(options.template, target, output)
    if recipe is not None:
        _check_recipe(as_recipe(recipe), target, options)
    for option, value in (("--max-memory", options.max_memory), ("--dry-run", options.dry_run)):
        if value and not target.is_for_language_models:
            raise QuantizationError(
                f"{option} is for a language model's .gguf file or folder, and not for {target.name}"
            )
    effort = (options.effort or (DEFAULT_EFFORT if options.minutes is None else _TIMED_EFFORT)).lower()
    if effort not in EFFORTS:
        raise QuantizationError(f"--effort: {options.effort!r} is none of {', '.join(EFFORTS)}")
    defaults: dict[str, Any] = {"steps": round(DEFAULT_STEPS * EFFORTS[effort].step_factor)}
    if target.is_for_language_models:
        defaults = {"max_length": _LANGUAGE_RUNTIME_LENGTH}
    if options.max_memory is not None:
        defaults["memory"] = as_bytes("--max-memory", options.max_memory)
    if options.size is not None:
        defaults["most_bytes"] = as_bytes("--size", options.size)
        _check_choice("--size", target, recipe, options)
    if options.max_loss is not None:
        _check_max_loss(options, options.max_loss)
        _check_choice("--max-loss", target, recipe, options)
    if options.minutes is not None:
        defaults |= _for_minutes(options, options.minutes, effort, target)
    given: dict[str, Any] = {name: value for name, value in vars(options).items() if value is not None}
    given |= {"output": output, "is_folder": is_folder, "target": target.name, "loaded_recipe": recipe}
    values: dict[str, Any] = defaults | given | {"effort": effort}
    settings = Settings(**values, given=frozenset(given))
    unused = [f"--{name}" for name in ("data", "eval", "steps", "minutes", "report") if getattr(options, name)]
    if settings.is_float and unused:
        warn(f"--recipe {options.recipe} quantizes nothing, so the run does without {' and '.join(unused)}")
        return dataclasses.replace(settings, report=None)
    return settings


def _check_choice(option: str, target: Target, recipe: str | Recipe | None, options: Options) -> None:
    """Refuse a recipe that leaves ``option`` no widths to choose."""
    if recipe is None:
        return
    if target.ggml:
        raise QuantizationError(f"{option} chooses all the types of a GGUF file, so leave out --recipe or {option}")
    if not as_recipe(recipe).weight or (target.is_for_language_models and as_recipe(recipe).activation):
        raise QuantizationError(
            f"{option} mixes the widths of weights, and --recipe {options.recipe} has only one; leave it out, or give "
            f"one such as {target.recipes[0]}"
        )


def _check_max_loss(options: Options, points: float) -> None:
    if not 0 <= points < math.inf:
        raise QuantizationError(f"--max-loss must be 0 or more points, not {points:g}")
    if options.size is not None:
        raise QuantizationError("--max-loss and --size both say how small the file gets; leave one out")
    if options.minutes is not None:
        raise QuantizationError("--max-loss can't tell how often it will tune; give --effort or --steps, not --minutes")


def _for_minutes(options: Options, minutes: float, effort: str, target: Target) -> dict[str, Any]:
    """Return what follows from the time alone. For a runtime of language models, the estimate decides later."""
    if not 0 < minutes <= MOST_MINUTES:
        raise QuantizationError(f"--minutes must be above 0 and at most {MOST_MINUTES:,}, not {minutes:g}")
    if options.steps is not None or effort != _TIMED_EFFORT:
        other = f"--effort {effort}" if options.steps is None else "--steps"
        raise QuantizationError(f"--minutes and {other} both say how long to tune; leave one out")
    if target.is_for_language_models:
        return {}
    tokens = min(EFFORTS[effort].tokens, math.ceil(minutes) * EFFORTS["quick"].tokens)
    return {"steps": math.ceil(minutes * _STEPS_PER_MINUTE), "fitted": EFFORTS[effort]._replace(tokens=tokens)}


def _names_a_folder(output: str | Path) -> bool:
    """What follows the dot in a name such as Qwen2.5-0.5B is not a suffix."""
    suffix = Path(output).suffix.lower()
    if suffix and any(target.suffix == suffix for target in TARGETS.values()):
        return False
    return str(output).endswith(("/", os.sep)) or Path(output).is_dir() or not suffix[1:].isalpha()


def _check_options(options: Options, output: Path, is_folder: bool) -> None:
    report = options.report
    for option, path in (("--data", options.data), ("--eval", options.eval)):
        if path is not None and not path.exists():
            raise QuantizationError(f"{option}: there is no file or folder {path}")
    if options.target is not None and options.target not in TARGETS:
        raise QuantizationError(f"--target: {options.target!r} is none of {', '.join(TARGETS)}")
    if len(options.text_column or ()) > 2:
        raise QuantizationError("--text-column: a model takes one text or a pair, so give it at most twice")
    for option, path in (("--output", output), ("--report", report)):
        if path is not None and path.resolve() in {data.resolve() for data in (options.data, options.eval) if data}:
            raise QuantizationError(f"{option}: {path} is the data; choose another name")
    if report is not None and files.destination(report).suffix.lower() not in (".html", ".htm"):
        raise QuantizationError(f"--report: the name must end in .html, and {report} does not")
    if report is not None and is_folder and report.resolve().is_relative_to(output.resolve()):
        raise QuantizationError(f"--report: {output} is replaced whole; put the report beside it")
    (folders if is_folder else files).destination(output)


def _load_recipe(name: str | None) -> str | Recipe | None:
    if name is None:
        return None
    if name.lower() in RECIPES:
        return name.lower()
    if not Path(name).is_file():
        raise QuantizationError(f"--recipe: {name!r} is no file, and none of {', '.join(RECIPES)}")
    return Recipe.load(name)


def _default_target(options: Options, is_folder: bool, recipe: str | Recipe | None) -> str:
    """A suffix chooses the first target that has it, and a language model's folder goes by the recipe."""
    suffix = Path(options.output).suffix.lower()
    fitting = [target for target in TARGETS.values() if suffix and target.suffix == suffix]
    if fitting and fitting[0].name != USUAL:
        return fitting[0].name
    with warnings.catch_warnings(action="ignore"):  # They come again when the job loads the model.
        if is_folder and loading.task(options).reads == "passages":
            taking = (t for t in FOLDER_TARGETS if recipe is None or takes(TARGETS[t], as_recipe(recipe, TARGETS[t])))
            return next(taking, FOLDER_TARGETS[0])
    return USUAL


def _check_output(target: Target, output: Path, is_folder: bool) -> None:
    if not target.suffix and not is_folder:
        raise QuantizationError(f"--output: {target.name} takes a folder, and {output} is the name of a file")
    if target.suffix and output.suffix.lower() != target.suffix and not (is_folder and target.has_folders):
        raise QuantizationError(f"--output: the name must end in {target.suffix}, and {output} does not")


def _check_template(template: Path, target: Target, output: Path) -> None:
    if not target.ggml:
        raise QuantizationError(f"--template is for an --output that ends in .gguf, and {output} does not")
    if not template.is_file():
        raise QuantizationError(f"--template: there is no file {template}")
    if output.exists() and output.samefile(template):
        raise QuantizationError(f"--output: {output} is the template; choose another name")
    read_header(template)  # This needs no model, so a wrong file is refused before a download.


def _check_recipe(recipe: Recipe, target: Target, options: Options) -> None:
    """Refuse weights that the target can't run, and say what to change."""
    refusal = f"--recipe {options.recipe} is not for {target.name}"
    if recipe.weight is not None and not target.runs(recipe.weight):
        if target.is_for_language_models:
            raise QuantizationError(f"{refusal}; use one such as {target.recipes[0]}")
        home = TARGETS[target_for(USUAL, recipe.weight)]
        advice = f"end --output in {home.suffix}" if home.suffix else f"give a folder as --output, for {home.name}"
        raise QuantizationError(f"{refusal}; {advice}")
    if recipe.float_type and not target.ggml:
        raise QuantizationError(f"{refusal}; end --output in .gguf")
