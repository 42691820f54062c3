"""The model card of a run's output. It holds names and no paths, and nothing that differs between two like runs."""

import dataclasses
import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qatkit.deploy import labels
from qatkit.deploy.result import ExportResult, format_bytes
from qatkit.jobs.dataset import Dataset
from qatkit.jobs.loading.preprocessing import LoadedModel
from qatkit.jobs.options import Options
from qatkit.jobs.scoring import metrics
from qatkit.jobs.scoring.scorer import Scorer
from qatkit.jobs.settings import Settings
from qatkit.models.pretrained import pretrained_in
from qatkit.models.provenance import Provenance, last_name, provenance, provenance_of
from qatkit.support.files import sealed
from qatkit.support.folders import CARD_BYTES
from qatkit.support.printing import printable
from qatkit.targets import TARGETS

# These say where and how a run goes, and not what it writes.
_LEFT_OUT = ("model", "output", "report", "resume", "dry_run", "device", "max_memory")
_TAGS = {"llama.cpp": "gguf", "vllm": "compressed-tensors", "mlx": "mlx"}
_GGUF_OPTIONS = {"sentence encoder": "--embeddings", "reranker": "--reranking", "text classifier": "--reranking"}
_IN_GENAI = """import onnxruntime_genai as genai

model = genai.Model(".")
tokenizer, settings = genai.Tokenizer(model), genai.GeneratorParams(model)
settings.set_search_options(max_length=40)
generator = genai.Generator(model, settings)
generator.append_tokens(tokenizer.encode("Hello,"))
while not generator.is_done():
    generator.generate_next_token()
print(tokenizer.decode(generator.get_sequence(0)))"""
_IN_FOLDER = {
    "vllm": ("sh", "vllm serve ."),
    "mlx": ("sh", 'mlx_lm.generate --model . --prompt "Hello,"'),
    "onnxruntime-genai": ("python", _IN_GENAI),
}
_IN_SENTENCE_TRANSFORMERS = """from sentence_transformers import SentenceTransformer

model = SentenceTransformer(".", backend="onnx")"""


class Card:
    """What is known of a tuned model before it is written.

    Attributes:
        sources: the model, or an adapter and then its base. There are none if a function built it without a name.
        label: that of a language model's types, or else the recipe.
    """

    def __init__(self, loaded: LoadedModel, settings: Settings, recipe: str, scorer: Scorer, dataset: Dataset) -> None:
        self.loaded, self.settings, self.recipe, self.scorer = loaded, settings, last_name(recipe), scorer
        origin = dataset.origin.replace(f"from {settings.eval}", f"from {last_name(settings.eval or '')}")
        self.conditions = scorer.conditions(dataclasses.replace(dataset, origin=origin), timed=False)
        self.scored, self.target = dataset.scoring, TARGETS[settings.target]
        self.sources = [provenance(source.name, source.revision, downloads=True) for source in loaded.sources]
        self.name = self.sources[0].name if self.sources else last_name(settings.model)
        self.sources = self.sources or provenance_of(pretrained_in(loaded.model))
        self.label = labels.label_of(loaded.model) if self.target.is_for_language_models else self.recipe

    def command(self, output: str) -> str:
        """Return the command that writes ``output``, with the names of the files that it read."""
        settings = self.settings
        options = {field.name: None for field in dataclasses.fields(Options) if field.name not in _LEFT_OUT}
        values: dict[str, Any] = options | {name: getattr(settings, name) for name in options if name in settings.given}
        values["recipe"] = (
            last_name(settings.recipe) if settings.recipe else None if settings.chooses_bits else self.recipe
        )
        values["target"] = None if self.target.ggml else self.target.name
        values["effort"] = None if settings.is_float or settings.minutes else settings.effort
        words = ["qatkit", "quantize", _no_option(self.name), "-o", output]
        for name, value in values.items():
            for each in value if isinstance(value, list) else [] if value is None or value is False else [value]:
                words += [f"--{name.replace('_', '-')}"]
                words += [] if each is True else [_typed(each)]
        return shlex.join(map(printable, words))

    def figures(self) -> dict[str, dict[str, str]]:
        """Return each stage's scores in print, by their titles. Sizes and times are left out."""
        stages = {stage: metrics.as_data(row) for stage, row in self.scorer.quality(self.scored).items()}
        titles = metrics.columns(stages.values(), of_tokens=self.loaded.task.reads == "passages")
        return {
            stage: {title: cell for name, title in titles.items() if (cell := metrics.shown(row, name))}
            for stage, row in stages.items()
        }

    def types(self) -> dict[str, str]:
        """Return the share of a language model's weights that each type has, the greatest first."""
        counts = labels.by_type(labels.matrices(self.loaded.model))
        return {type: f"{count / counts.total():.1%}" for type, count in counts.most_common()}

    def keys(self) -> dict[str, str]:
        """Return it as a GGUF file's metadata. The file may be renamed, so these do not know its name."""
        return {
            "general.quantized_by": "qatkit",
            "general.description": f"{self.name}, written by qatkit. Run it with: {self._in_llama_cpp('model.gguf')}",
            "qatkit.label": self.label,
            "qatkit.command": self.command("model.gguf"),
            "qatkit.types": json.dumps(self.types()),
            "qatkit.conditions": self.conditions,
            "qatkit.scores": json.dumps(self.figures()),
        }

    def markdown(self, export: ExportResult) -> bytes:
        """Return it as Hugging Face takes it, sealed. ``export`` is that of the staged model.

        A folder's card counts in its size, and so does without a paragraph that would take it over ``CARD_BYTES``.
        """
        from huggingface_hub import ModelCardData

        on_hub = [source.name for source in self.sources if source.commit]
        front: dict[str, Any] = dict(self.sources[-1].license) if self.sources else {}
        front |= {"base_model": on_hub, "base_model_relation": "quantized"} if on_hub else {}
        tags = [_TAGS.get(self.target.name, "onnx"), "quantized", "qatkit"]
        text = f"---\n{ModelCardData(**front, tags=tags).to_yaml()}\n---\n"
        for part in self._parts(export):
            if len(sealed(longer := f"{text}\n{part}\n")) <= CARD_BYTES or not self.settings.is_folder:
                text = longer
        return sealed(text)

    def _parts(self, export: ExportResult) -> Iterator[str]:
        yield f"# {_text(self.name)}, {_text(self.label)}"
        yield f"This {self.loaded.task.name} is for {self.target.name}. Its weights take {format_bytes(export.size)}."
        roles = ["Adapter, merged into the weights", "Base model"][-len(self.sources) :]
        lines = [f"- {role}: {_described(source)}" for role, source in zip(roles, self.sources, strict=False)]
        yield "\n".join(lines) or "The base model and its licence are not known."
        yield "## How to run it"
        yield from self._usage(export)
        yield "## Quality"
        if figures := self.figures():
            titles = [*dict.fromkeys(title for row in figures.values() for title in row)]
            rows = ([stage, *(row.get(title, "") for title in titles)] for stage, row in figures.items())
            yield _table(["Model", *titles], *rows)
            yield f'The row "{self.scorer.last_stage}" is this model. {_text(self.conditions)}'
        else:
            yield _text(self.conditions)
        if self.target.is_for_language_models:
            yield "## Types"
            yield _table(["Type", "Share of the weights"], *map(list, self.types().items()))
            yield f"A weight takes {labels.bits_per_weight(labels.matrices(self.loaded.model)):.2f} bits on average."
        yield "## How it was made"
        output = "quantized/" if self.settings.is_folder else _no_option(export.path.name)
        yield f"```sh\n{self.command(output)}\n```"

    def _usage(self, export: ExportResult) -> Iterator[str]:
        task, name = self.loaded.task, export.path.name
        if self.target.ggml:
            lines = [self._in_llama_cpp(name, export.projector.name if export.projector else None)]
            if export.path.with_name(modelfile := f"{name}.Modelfile").exists():
                lines.append(f"ollama create NAME -f {_word(modelfile)}")
            yield "\n".join(["```sh", *lines, "```"])
            return
        kind = f"ORTModel{task.auto or 'ForFeatureExtraction'}"
        code = f'from optimum.onnxruntime import {kind}\n\nmodel = {kind}.from_pretrained(".")'
        code = _IN_SENTENCE_TRANSFORMERS if task.name == "sentence encoder" else code
        yield "In this folder:"
        yield "```{}\n{}\n```".format(*_IN_FOLDER.get(self.target.name, ("python", code)))

    def _in_llama_cpp(self, name: str, projector: str | None = None) -> str:
        if option := _GGUF_OPTIONS.get(self.loaded.task.name):
            return f"llama-server -m {_word(name)} {option}"
        return f"llama-cli -m {_word(name)}" + (f" --mmproj {_word(projector)}" if projector else "")


def _typed(value: Any) -> str:
    """Write an option's value as a user would, but a file by its name alone."""
    if isinstance(value, Path):
        return last_name(value)
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _described(source: Provenance) -> str:
    name = _text(source.name)
    where = f"[{name}]({source.url}), revision `{source.commit}`" if source.url else f"{name}, a local folder"
    terms = ", ".join(map(_text, source.license.values()))
    return f"{where}. " + (f"Licence: {terms}." if terms else "Its licence is not known; find it before you publish.")


def _table(titles: list[str], *rows: list[str]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (titles, ["---", *["--:"] * (len(titles) - 1)], *rows))


def _text(text: str) -> str:
    """Keep Markdown from reading anything into a line. An underscore inside a word means nothing to it."""
    return re.sub(r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def _word(name: str) -> str:
    return shlex.quote(printable(_no_option(name)))


def _no_option(name: str) -> str:
    return f"./{name}" if name.startswith("-") else name
