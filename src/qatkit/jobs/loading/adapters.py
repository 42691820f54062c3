"""A PEFT adapter as MODEL: finding its base, and merging it into that."""

import contextlib
import copy
import hashlib
import re
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from qatkit.jobs.loading.source import Source, could_be_on_hub, import_quietly
from qatkit.kernels.cpu import memory
from qatkit.models.mapped import on_disk
from qatkit.snapshots import is_mapped
from qatkit.support.errors import QuantizationError, explained, warn

CONFIG, WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
OTHER_BASE = f"set base_model_name_or_path in the adapter's {CONFIG} to the float model's name or folder"

_PREFIX = "base_model.model."
# What these add depends on the input or adds to the model's structure, so no change of a weight equals it.
_UNMERGEABLE_TYPES = ("ADAPTION_PROMPT", "POLY", "XLORA")
_UNMERGEABLE_SETTINGS = ("alora_invocation_tokens", "arrow_config", "layer_replication")
# By PEFT's task, how the name of the model's class ends.
_CLASS_ENDINGS = {
    "CAUSAL_LM": "ForCausalLM",
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "FEATURE_EXTRACTION": "Model",
}


@dataclass
class Adapter:
    """Only ``merged_into`` and what needs the shapes of its tensors download its weights."""

    source: Source

    @cached_property
    def config(self) -> Any:
        """PEFT's config, for an adapter that can be merged."""
        path = self.source.fetch(CONFIG)
        with warnings.catch_warnings(action="ignore"), explained(f"PEFT can't read its {CONFIG}"):
            config = import_quietly("peft").PeftConfig.from_pretrained(str(path and path.parent))
        kind = config.peft_type.value
        setting = next((f" with {key}" for key in _UNMERGEABLE_SETTINGS if getattr(config, key, None)), "")
        if config.is_prompt_learning or kind in _UNMERGEABLE_TYPES or setting:
            raise QuantizationError(
                f"it is a {kind} adapter{setting}, which can't be merged into weights; quantize its base, "
                f"{config.base_model_name_or_path}, or train a plain LoRA adapter"
            )
        return config

    @cached_property
    def base(self) -> Source:
        """The model that it was trained on. A relative path may start here, or at any folder that holds the adapter."""
        name, revision, own = self.config.base_model_name_or_path, self.config.revision, Path(self.source.name)
        if not name:
            raise QuantizationError(f"it is an adapter that names no base; {OTHER_BASE}")
        starts = [Path(), *([own.resolve(), *own.resolve().parents] if own.is_dir() else [])]
        if folder := next((start / name for start in starts if (start / name / "config.json").is_file()), None):
            return Source(str(folder), is_base=True)
        if not could_be_on_hub(name) or Path(name).is_dir():
            raise QuantizationError(f"its base is the folder {name}, and no model is there; {OTHER_BASE}")
        if found := re.fullmatch(r"(unsloth/.+?)(-unsloth)?-bnb-4bit", name):
            warn(f"{self.source.name} was trained on {name}, and is merged into its float model, {found[1]}")
            return Source(found[1], is_base=True)
        return Source(name, None if revision == "unsloth" else revision, is_base=True)  # That is a mark, not a branch.

    @property
    def class_name(self) -> str | None:
        """The end of the name of the class that it was trained in, if it tells."""
        task = getattr(self.config.task_type, "value", self.config.task_type)
        return _CLASS_ENDINGS.get(task) or (self.config.auto_mapping or {}).get("base_model_class")

    @cached_property
    def _weights(self) -> Path:
        if (path := self.source.fetch(*WEIGHTS)) is None:
            raise QuantizationError(f"it has an {CONFIG}, and no {WEIGHTS[0]}")
        return path

    @cached_property
    def _shapes(self) -> dict[str, torch.Size]:
        """Those of its tensors. One that replaces a tensor of the base has the name that it has there."""
        path = self._weights
        tensors = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "meta", weights_only=True)
        inner = re.compile(r"(\.token_adapter)?\.base_layer(?=\.)")
        return {inner.sub("", name.removeprefix(_PREFIX)): tensor.shape for name, tensor in tensors.items()}

    def digest(self) -> str:
        with self._weights.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def lacking(self, names: Iterable[str]) -> list[str]:
        """Return those of the model's tensors that it does not replace."""
        return [name for name in names if name not in self._shapes]

    def set_labels(self, config: Any) -> None:
        """Give a classifier's config as many labels as the adapter's head has, with their names if it kept those."""
        if names := self.source.settings("config.json").get("id2label"):
            config.id2label = {int(index): name for index, name in names.items()}
            config.label2id = {name: index for index, name in config.id2label.items()}
        if (count := self._rows(r"(classifier|score)(\.out_proj)?")) and count != config.num_labels:
            config.num_labels = count

    def _rows(self, layer: str) -> int | None:
        return next((shape[0] for name, shape in self._shapes.items() if re.fullmatch(rf"{layer}\.weight", name)), None)

    @torch.no_grad()
    def merged_into(self, model: Any) -> None:
        """Change ``model`` in place, one layer at a time."""
        peft, was_tied = import_quietly("peft"), _is_tied(model)
        self._resize(model)
        trained = self._as_trained(model)
        uses = Counter(parameter for _, parameter in trained.named_parameters(remove_duplicate=False))
        with warnings.catch_warnings(action="ignore"), explained("it does not fit its base", advice=OTHER_BASE):
            wrapped = peft.get_peft_model(trained, copy.deepcopy(self.config))
            notes = wrapped.load_adapter(str(self._weights.parent), "default", torch_device="cpu")
        # After a resize, PEFT saves a trained embedding twice, and reads only one of the two.
        surplus = [name for name in notes.unexpected_keys if ".modules_to_save." not in name]
        for names, fault in ((surplus, "its base has no place for"), (notes.missing_keys, "it lacks")):
            if names:
                raise QuantizationError(f"{fault} {names[0].removeprefix(_PREFIX)}; check its base, and its {CONFIG}")
        with warnings.catch_warnings(action="ignore"), explained("PEFT could not merge it"):
            for path, layer in wrapped.named_modules():
                if isinstance(layer, peft.tuners.tuners_utils.BaseTunerLayer):
                    _merge(path.removeprefix(_PREFIX), layer, uses)
            wrapped.merge_and_unload()
        if trained is not model:
            model.set_output_embeddings(trained.get_output_embeddings())
        if was_tied:
            _settle_tie(model)
        model.requires_grad_(True)

    def _resize(self, model: Any) -> None:
        """Make room for the adapter's own embedding, which has rows for the tokens that were added."""
        if (
            not hasattr(model.config.get_text_config(decoder=True), "vocab_size")
            or model.main_input_name != "input_ids"
        ):
            return
        table, head = model.get_input_embeddings(), model.get_output_embeddings()
        names = {module: path.rpartition(".")[2] for path, module in model.named_modules()}
        rows = self._rows(rf"(.*\.)?{names[table]}")
        if rows is None or rows == len(table.weight):
            return
        if head is not None and not _is_tied(model) and self._rows(rf"(.*\.)?{names[head]}") != rows:
            raise QuantizationError(
                f"its embedding has {rows:,} rows, and it has no {names[head]} for them; save it again, with "
                "save_embedding_layers=True"
            )
        model.resize_token_embeddings(rows, mean_resizing=False)

    def _as_trained(self, model: Any) -> Any:
        """Return the model or, if the adapter was trained on its text tower alone, a language model around that."""
        config = model.config
        is_for_text = any(name.startswith(("model.layers.", "model.embed_tokens.")) for name in self._shapes)
        if not is_for_text or not hasattr(getattr(model, "model", None), "language_model"):
            return model
        with torch.device("meta"):
            text = import_quietly("transformers").AutoModelForCausalLM.from_config(config.get_text_config())
        text.model = model.model.language_model
        text.set_output_embeddings(model.get_output_embeddings())
        return text


def _merge(path: str, layer: Any, uses: Counter[Tensor]) -> None:
    """Add in float32, and round once. A tied weight is first copied, since the adapter is only on this use of it."""
    base = layer.get_base_layer()
    stored = {key: parameter.data for key, parameter in base.named_parameters()}
    if uses[getattr(base, "weight", None)] > 1:  # type: ignore[index]
        base.weight = nn.Parameter(base.weight.clone())
    for parameter in filter(is_mapped, base.parameters()):  # A write would keep the file's pages in memory.
        parameter.data = parameter.data.to(torch.float32, copy=True)
    layer.float().merge()
    for key, before in stored.items():
        parameter = base.get_parameter(key)
        parameter.data = on_disk(parameter, before.dtype) if is_mapped(before) else parameter.data.to(before.dtype)
        if not parameter.isfinite().all():
            raise QuantizationError(f"merging it makes {path} infinite or NaN; its training may have diverged")
    memory.trim()


def _is_tied(model: Any) -> bool:
    with contextlib.suppress(NotImplementedError):  # A model of sounds may have a head, and no embedding.
        head = model.get_output_embeddings()
        return head is not None and head.weight is model.get_input_embeddings().weight
    return False


def _settle_tie(model: Any) -> None:
    """Keep the head and the embedding tied if they are still equal, and have the config say which it is."""
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    if is_tied := head.weight.equal(table.weight):
        head.weight = table.weight
    for config in (model.config, model.config.get_text_config(decoder=True)):
        config.tie_word_embeddings = is_tied
