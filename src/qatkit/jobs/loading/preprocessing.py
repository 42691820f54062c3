"""A model together with what turns samples into its batches."""

import copy
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from qatkit.jobs.loading import vision
from qatkit.jobs.loading.source import Source
from qatkit.jobs.reading.media import arrays, sounds
from qatkit.jobs.tasks import Task
from qatkit.models.encoders import SentenceEncoder
from qatkit.support.errors import QuantizationError, explained, warn
from qatkit.targets.generating import as_parts, needs_parts, rows_of

_LONGEST_TEXT, _PASSAGE = 512, 128
_SAMPLING_RATE = 16_000
_FRAME_STEP, _FRAME_OVERLAP = 160, 240  # Kaldi's frames, which AST's extractor counts.
_DATE = "26 Jul 2024"  # Without one, Llama's templates tell today's, and a run that resumes would get other text.


@dataclass
class LoadedModel:
    """What gets quantized.

    Attributes:
        encode: from a list of images, of sounds, of rows of arrays, or of tuples of one or two texts, to a batch.
        classes: each output's names. It is empty if the model has none.
        tokens: the most that a text keeps, and ``wave_length`` the most samples that a recording does.
        is_padded: whether each text or recording is filled up to that length, for a file with one shape.
        is_length_open: whether the recordings in the data may still shorten it.
        preprocessor: its tokenizer or processor, if that is one of transformers.
        tokenize: from the tuples of texts to all that the tokenizer returns.
        pad: for a language model, from rows of token ids to a batch.
        outputs: the output of each label in the data.
        extras: by their names in its folder, the files that sentence-transformers reads.
        adapter_digest: tells the adapter that was merged into it, if any, from others.
        sources: the repository that the user named and then, if that is an adapter, its base.
        is_task_guessed: whether its task is only a guess until it has run on the data, as for the user's own class.
        output_names: those of all its outputs, once it has run on the data.
        boundary: for a classifier with one output, the score above which it means the second class.
        fits_optimum: whether optimum could load it from a folder.
        keys: what it takes from an ``.npz`` file.
    """

    model: nn.Module
    task: Task
    encode: Callable[[list[Any]], Any]
    classes: Sequence[Sequence[str]] = ()
    tokens: int = _LONGEST_TEXT
    preprocessor: Any = None
    tokenize: Callable[[list[Any]], Any] | None = None
    pad: Callable[[Sequence[Sequence[int]]], Any] | None = None
    outputs: dict[str, int] = field(default_factory=dict)
    extras: dict[str, Path] = field(default_factory=dict)
    adapter_digest: str = ""
    sources: Sequence[Source] = ()
    sampling_rate: int = _SAMPLING_RATE
    wave_length: int = 0
    is_padded: bool = False
    is_length_open: bool = False
    is_task_guessed: bool = False
    output_names: list[str] = field(default_factory=list)
    boundary: float | None = None
    fits_optimum: bool = True
    keys: arrays.Wanted = field(default_factory=arrays.Wanted)

    def as_text(self, turns: list[dict[str, Any]], tools: Any = None) -> str | None:
        """Return a chat in the model's template, if it has one, without what the tokenizer adds."""
        tokenizer = self.preprocessor
        if not self.template:
            return None
        if self._needs_parts:
            turns = [turn | {"content": as_parts(turn["content"])} for turn in turns]
        with explained("the model's chat template rejected a conversation"):
            text = tokenizer.apply_chat_template(turns, tools=tools, tokenize=False, date_string=_DATE)
        adds_first = tokenizer("a").input_ids[0] == tokenizer.bos_token_id
        return text.removeprefix(tokenizer.bos_token) if adds_first else text

    @cached_property
    def _needs_parts(self) -> bool:
        return needs_parts(self.preprocessor)

    @property
    def template(self) -> str:
        """The source of its chat template, or of all if it has several."""
        return str(getattr(self.preprocessor, "chat_template", None) or "")

    @property
    def seconds(self) -> float:
        return self.wave_length / self.sampling_rate

    @property
    def image_mode(self) -> str:
        first = next((module for module in self.model.modules() if isinstance(module, nn.Conv2d)), None)
        return "L" if first is not None and first.in_channels == 1 else "RGB"


def class_names(model: Any) -> list[list[str]]:
    """Return the names in ``model.classes``, or in a Hugging Face or timm configuration."""
    sources = (
        getattr(model, "classes", None),
        getattr(model, "pretrained_cfg", {}).get("label_names"),
        getattr(getattr(model, "config", None), "id2label", None),
    )
    own = next((source for source in sources if isinstance(source, Collection) and len(source)), ())
    if isinstance(own, Mapping) and all(isinstance(index, int) for index in own.values()):
        own = {index: name for name, index in own.items()}
    names = [str(name) for name in ([own[key] for key in sorted(own)] if isinstance(own, Mapping) else own)]
    if all(re.fullmatch(r"LABEL_\d+", name) for name in names):
        names = []
    return _with_imagenet(model, [[name, *name.split(", ")] for name in names])


def _with_imagenet(model: Any, names: list[list[str]]) -> list[list[str]]:
    """Add ImageNet's synsets, by which its folders go, and for timm's models the words too."""
    is_timms = not names and hasattr(model, "pretrained_cfg") and getattr(model, "num_classes", 0) == 1000
    if not is_timms and not (len(names) == 1000 and "tench" in names[0]):
        return names
    try:
        from timm.data import ImageNetInfo
    except ImportError:
        return names
    info = ImageNetInfo()
    words = [info.index_to_description(index, detailed=False) for index in range(1000)]
    names = names or [[text, *text.split(", ")] for text in words]
    return [[*known, synset] for known, synset in zip(names, info.label_names(), strict=True)]


def with_preprocessing(model: nn.Module, task: Task, preprocess: Any, tokens: int | None) -> LoadedModel:
    """Join a model with its image processor, its speech processor or its tokenizer, which keeps ``tokens`` at most.

    For a recording that number counts samples, and for a detector the pixels of a side.
    """
    if task.reads == "images":
        return _image_model(model, task, preprocess, tokens)
    if task.reads == "sounds":
        return _audio_model(model, task, preprocess, tokens)
    return text_model(model, task, preprocess, tokens)


def _image_model(model: nn.Module, task: Task, preprocess: Any, side: int | None) -> LoadedModel:
    """``preprocess`` is a Hugging Face image processor, or a function from one image to a tensor."""
    preprocess = getattr(preprocess, "image_processor", preprocess)
    is_processor = hasattr(preprocess, "model_input_names")
    process = vision.at_one_size(preprocess, side) if is_processor and task.name == "detector" else preprocess

    def encode(images: list[Any]) -> Any:
        if is_processor:
            return _accepted(model, process(images=images, return_tensors="pt"))
        return torch.stack([torch.as_tensor(preprocess(image)) for image in images])

    saved = preprocess if hasattr(preprocess, "save_pretrained") else None
    fits = task.name == "image classifier"
    return LoadedModel(model, task, encode, class_names(model), preprocessor=saved, fits_optimum=fits)


def _audio_model(model: Any, task: Task, processor: Any, length: int | None) -> LoadedModel:
    """``processor`` is one of transformers or, for a classifier, also a function from one wave to a tensor, or None."""
    extractor = getattr(processor, "feature_extractor", processor)
    if extractor is processor and task.name != "audio classifier":
        raise QuantizationError("a speech model needs its processor, from transformers.AutoProcessor")
    is_extractor = hasattr(extractor, "model_input_names")
    if not (rate := getattr(extractor, "sampling_rate", None) or getattr(model, "sampling_rate", None)):
        warn(f"the model has no sampling_rate, so recordings are resampled to {(rate := _SAMPLING_RATE):,} Hz")
    frames = getattr(extractor, "max_length", None)
    heard = getattr(extractor, "n_samples", frames and _FRAME_STEP * frames + _FRAME_OVERLAP) or sounds.LONGEST * rate
    if length is not None and not rate * sounds.SHORTEST <= length <= heard:
        raise QuantizationError(
            f"--max-length counts a recording's samples, {rate:,} a second, and for this model it must be from "
            f"{round(rate * sounds.SHORTEST):,} to {heard:,}, not {length:,}"
        )
    options = {"padding": "max_length" if hasattr(extractor, "n_samples") else True, "return_tensors": "pt"}

    def encode(waves: list[Any]) -> Any:
        waves = [wave[: loaded.wave_length] for wave in waves]
        if not is_extractor:
            filled = (torch.from_numpy(np.pad(wave, (0, loaded.wave_length - len(wave)))) for wave in waves)
            return torch.stack([torch.as_tensor(processor(wave) if processor else wave).float() for wave in filled])
        # Extractors count a max_length in samples or in frames, but all pad a batch to its longest wave.
        longest = [np.zeros(loaded.wave_length, np.float32)] * loaded.is_padded
        features = extractor(waves + longest, sampling_rate=rate, **options)
        batch = _accepted(model, {name: x[: len(waves)].clone() for name, x in features.items()})
        return {model.main_input_name: batch[model.main_input_name], "use_cache": False} if task.generates else batch

    loaded = LoadedModel(model, task, encode, class_names(model), length or _LONGEST_TEXT)
    loaded.sampling_rate, loaded.wave_length, loaded.is_length_open = rate, length or heard, length is None
    loaded.preprocessor, loaded.is_padded = processor if is_extractor else None, not is_extractor
    return loaded


def text_model(model: Any, task: Task, tokenizer: Any, tokens: int | None) -> LoadedModel:
    """``tokenizer`` is a Hugging Face one, or a function from a list of texts to a batch."""
    if not hasattr(tokenizer, "model_max_length"):
        if task.name not in ("text classifier", "reranker", "sentence encoder", "language model"):
            raise QuantizationError(f"a {task.name} needs its tokenizer, from transformers.AutoTokenizer")
        return LoadedModel(model, task, lambda rows: tokenizer([" ".join(row) for row in rows]), class_names(model))
    config, kind = getattr(model, "config", None), task.name
    if kind == "language model" and config is not None and hasattr(config, "get_text_config"):
        config = config.get_text_config()
    limit = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or 10**9)
    for path, table in model.named_modules():  # RoBERTa's positions start after its padding index.
        if path.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            limit = min(limit, table.num_embeddings - table.padding_idx - 1)
    usual = _PASSAGE if kind == "language model" else _LONGEST_TEXT
    length = min(tokens or usual, limit if limit > 0 else usual)
    as_stored, tokenizer = tokenizer, copy.deepcopy(tokenizer)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    if task.pairs and config is not None and getattr(config, "pad_token_id", None) is None:
        as_stored.pad_token = tokenizer.pad_token
        config.pad_token_id = tokenizer.pad_token_id  # By this a decoder finds each text's last token.
    constants = {"use_cache": False} if getattr(config, "use_cache", False) and kind != "sentence encoder" else {}

    def tokenize(rows: list[tuple[str, ...]]) -> Any:
        texts = zip(*rows, strict=True) if task.pairs else [["\n".join(row) for row in rows]]
        options = {"padding": "max_length" if loaded.is_padded else True, "max_length": loaded.tokens}
        return tokenizer(*map(list, texts), truncation=True, return_tensors="pt", **options)

    def pad(rows: Sequence[Sequence[int]]) -> Any:
        padding = tokenizer.pad_token_id or 0
        padding = padding if padding < rows_of(model) else 0  # It may have been added to the tokenizer alone.
        ids, mask = padded(rows, padding)
        return _accepted(model, {"input_ids": ids, "attention_mask": mask}) | constants

    def encode(rows: list[tuple[str, ...]]) -> Any:
        if kind == "language model":
            return pad(tokenizer(["\n".join(row) for row in rows], truncation=True, max_length=length).input_ids)
        return _accepted(model, tokenize(rows)) | constants

    classes = class_names(model) if kind == "text classifier" else ()
    loaded = LoadedModel(
        model, task, encode, classes, length, as_stored, tokenize, pad if kind == "language model" else None
    )
    return loaded


def padded(rows: Sequence[Sequence[int]], padding: int) -> tuple[Tensor, Tensor]:
    """Return rows of token ids, filled up with ``padding`` to one length, and their attention mask."""
    ids = pad_sequence([torch.tensor(list(row)) for row in rows], batch_first=True, padding_value=-1)
    return ids.where(ids >= 0, padding), (ids >= 0).long()


def _accepted(model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
    """Keep what ``forward`` names. Tokenizers return more than some models take."""
    inner = model.model if isinstance(model, SentenceEncoder | vision.ImageEncoder) else model
    named = inspect.signature(inner.forward).parameters
    return {key: value for key, value in batch.items() if key in named} or dict(batch)
