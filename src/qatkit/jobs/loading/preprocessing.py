"""A model together with what turns samples into its batches."""

import copy
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from qatkit.jobs.loading.source import Source
from qatkit.jobs.tasks import TASKS, Task
from qatkit.models.encoders import SentenceEncoder
from qatkit.support.errors import QuantizationError, explained
from qatkit.targets.generating import as_parts, needs_parts, rows_of

_LONGEST_TEXT, _PASSAGE = 512, 128
_DATE = "26 Jul 2024"  # Without one, Llama's templates tell today's, and a run that resumes would get other text.


@dataclass
class LoadedModel:
    """What gets quantized.

    Attributes:
        encode: from a list of images, of sounds, or of tuples of one or two texts, to a batch.
        classes: each output's names. It is empty if the model has none.
        tokens: the most that a text keeps.
        preprocessor: its tokenizer or processor, if that is one of transformers.
        tokenize: from the tuples of texts to all that the tokenizer returns.
        pad: for a language model, from rows of token ids to a batch.
        outputs: the output of each label in the data.
        extras: by their names in its folder, the files that sentence-transformers reads.
        adapter_digest: tells the adapter that was merged into it, if any, from others.
        sources: the repository that the user named and then, if that is an adapter, its base.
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
    def sampling_rate(self) -> int:
        return self.preprocessor.feature_extractor.sampling_rate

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
    """Join a model with its image processor, its speech processor or its tokenizer, which keeps ``tokens`` at most."""
    if task.reads == "images":
        return image_model(model, preprocess)
    if task.reads == "sounds":
        return _speech_model(model, task, preprocess)
    return text_model(model, task, preprocess, tokens)


def image_model(model: nn.Module, preprocess: Any) -> LoadedModel:
    """``preprocess`` is a Hugging Face image processor, or a function from one image to a tensor."""

    def encode(images: list[Any]) -> Any:
        if hasattr(preprocess, "model_input_names"):
            return _accepted(model, preprocess(images=images, return_tensors="pt"))
        return torch.stack([torch.as_tensor(preprocess(image)) for image in images])

    saved = preprocess if hasattr(preprocess, "save_pretrained") else None
    return LoadedModel(model, TASKS["image classifier"], encode, class_names(model), preprocessor=saved)


def _speech_model(model: Any, task: Task, processor: Any) -> LoadedModel:
    if not hasattr(processor, "feature_extractor"):
        raise QuantizationError("a speech model needs its processor, from transformers.AutoProcessor")
    extractor = processor.feature_extractor
    options = {"padding": "max_length" if hasattr(extractor, "n_samples") else True, "return_tensors": "pt"}

    def encode(waves: list[Any]) -> Any:
        batch = _accepted(model, extractor(waves, sampling_rate=extractor.sampling_rate, **options))
        return {model.main_input_name: batch[model.main_input_name], "use_cache": False} if task.generates else batch

    return LoadedModel(model, task, encode, preprocessor=processor)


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
        return tokenizer(*map(list, texts), padding=True, truncation=True, max_length=length, return_tensors="pt")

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
    return LoadedModel(
        model, task, encode, classes, length, as_stored, tokenize, pad if kind == "language model" else None
    )


def padded(rows: Sequence[Sequence[int]], padding: int) -> tuple[Tensor, Tensor]:
    """Return rows of token ids, filled up with ``padding`` to one length, and their attention mask."""
    ids = pad_sequence([torch.tensor(list(row)) for row in rows], batch_first=True, padding_value=-1)
    return ids.where(ids >= 0, padding), (ids >= 0).long()


def _accepted(model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
    """Keep what ``forward`` names. Tokenizers return more than some models take."""
    inner = model.model if isinstance(model, SentenceEncoder) else model
    named = inspect.signature(inner.forward).parameters
    return {key: value for key, value in batch.items() if key in named} or dict(batch)
