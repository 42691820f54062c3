"""Models and adapters of Hugging Face and timm, by name or from a folder. A config is checked before any weights."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qatkit.jobs.loading import adapters, checkpoints, dequantizing, vision
from qatkit.jobs.loading.preprocessing import LoadedModel, with_preprocessing
from qatkit.jobs.loading.source import Source, import_quietly
from qatkit.jobs.tasks import TASKS, Task, has_towers, task_of
from qatkit.models import encoders, mapped, pretrained
from qatkit.support.errors import QuantizationError, warn

Check = Callable[[Any, Task], None]
"""May refuse a config of transformers, given its kind of model."""

_ONLY_FLOAT = "only FP8 and MXFP4 can be read, so give the float model that it was made from"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tekken.json", "spiece.model", "vocab.json", "vocab.txt")
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_TEMPLATE_HOLDERS = ("tokenizer_config.json", "chat_template.json", "processor_config.json")
_WHOLE_MODELS = ("AutoModelForImageTextToText", "AutoModelForMultimodalLM", "AutoModelForCausalLM")


def timm_model(model: nn.Module) -> LoadedModel:
    data = import_quietly("timm").data
    transform = data.create_transform(**data.resolve_model_data_config(model))
    return replace(with_preprocessing(model, TASKS["image classifier"], transform, None), is_task_guessed=True)


def preprocessor(source: Source, task: Task, *, trust: bool, **options: Any) -> Any:
    """``options`` are for a tokenizer."""
    given = {"trust_remote_code": trust, "revision": source.revision}
    for_sounds = "AutoFeatureExtractor" if task.name == "audio classifier" else "AutoProcessor"
    if auto := {"images": "AutoImageProcessor", "sounds": for_sounds}.get(task.reads):
        return getattr(import_quietly("transformers"), auto).from_pretrained(source.name, **given)
    import_quietly("transformers")
    tokenizer = pretrained.load_tokenizer(source.name, **given, **options)
    # Without its files, a tokenizer is built with no vocabulary but the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise QuantizationError("it has no tokenizer files; save the tokenizer beside the model")
    if task.reads == "passages":
        tokenizer.chat_template = tokenizer.chat_template or _chat_template(source)
    return tokenizer


def _chat_template(source: Source) -> str | None:
    """A model with a vision tower may keep its template among its processor's files, which no tokenizer reads."""
    if path := source.fetch("chat_template.jinja"):
        return path.read_text(encoding="utf-8")
    found = (source.settings(file).get("chat_template") for file in _TEMPLATE_HOLDERS)
    return next((template for template in found if isinstance(template, str)), None)


@dataclass
class Repository:
    """A model's or an adapter's folder, or its name on the hub or in timm.

    Attributes:
        trust: whether code that comes with the model may run.
        revision: a branch, tag or commit on the hub.
    """

    name: str
    trust: bool = False
    revision: str | None = None

    def task(self) -> Task:
        """Return the kind of model, without its weights."""
        with self._own.named():
            return TASKS["image classifier"] if self._timm_name else self._task

    def load(self, tokens: int | None = None, dtype: Any = torch.float32, check: Check | None = None) -> LoadedModel:
        with self._own.named():
            if self._timm_name:
                return self._from_timm()
            if check is not None:
                check(self._config, self._task)
            return self._from_transformers(tokens, dtype)

    @property
    def _own(self) -> Source:
        return Source(self.name, self.revision)

    @cached_property
    def _adapter(self) -> adapters.Adapter | None:
        """Beside a merged model, an adapter's config may be left without its weights."""
        own = self._own
        is_adapter = own.fetch(adapters.CONFIG) and (not own.fetch("config.json") or own.fetch(*adapters.WEIGHTS))
        return adapters.Adapter(own) if is_adapter else None

    @property
    def _base(self) -> Source:
        """Where the config and the weights are."""
        return self._adapter.base if self._adapter else self._own

    def _holder(self, *files: str) -> Source:
        """Return the adapter if it has one of these files, and else its base."""
        return self._own if self._adapter and self._own.fetch(*files) else self._base

    def _fetch(self, file: str) -> Path | None:
        return self._holder(file).fetch(file)

    @cached_property
    def _settings(self) -> dict[str, Any]:
        with (base := self._base).named():
            stored = base.settings("config.json")
            if not stored and (base.name.lower().endswith("gguf") or any(Path(base.name).glob("*.gguf"))):
                raise QuantizationError(
                    "it holds GGUF files and no config.json; give the model that they were made from"
                )
            if not stored:
                raise QuantizationError(
                    "it has no config.json; give a folder that save_pretrained wrote, or file.py:function"
                )
            if not dequantizing.is_readable(dequantizing.quantization_in(stored)):
                checkpoints.require_float(stored, adapters.OTHER_BASE if base.is_base else _ONLY_FLOAT)
        return stored

    @cached_property
    def _timm_name(self) -> str | None:
        """What timm calls the model, if it is one of timm's."""
        local = Path(self.name).is_dir()
        if not local and "/" not in self.name and import_quietly("timm").is_model(self.name):
            if self.revision:
                raise QuantizationError("--revision needs its full name on the hub, such as timm/resnet18.a1_in1k")
            return self.name
        stored = self._settings
        if "architecture" in stored and stored.get("model_type") != "timm_wrapper" and "pretrained_cfg" in stored:
            if self._adapter:
                raise QuantizationError("its base is a model of timm; merge it in a function, as file.py:function")
            revision = f"@{self.revision}" if self.revision else ""
            return f"local-dir:{self.name}" if local else f"hf-hub:{self.name}{revision}"
        return None

    @cached_property
    def _config(self) -> Any:
        """That of the float model, whatever the checkpoint's weights are stored in."""
        transformers, stored, base = import_quietly("transformers"), self._settings, self._base
        with base.named():
            kind = stored.get("model_type")
            if kind and kind not in transformers.CONFIG_MAPPING and "AutoConfig" not in stored.get("auto_map", {}):
                raise QuantizationError(
                    f"transformers {transformers.__version__} has no model of the type {kind!r}, and qatkit needs one "
                    "to tune; upgrade transformers. For llama.cpp, --template FILE.gguf then serves any architecture"
                )
            config = transformers.AutoConfig.from_pretrained(base.name, **self._options)
        dequantizing.forget_quantization(config)
        return config

    @property
    def _options(self) -> dict[str, Any]:
        return {"trust_remote_code": self.trust, "revision": self._base.revision}

    @cached_property
    def _lists_modules(self) -> bool:
        """Whether sentence-transformers saved the model."""
        return self._fetch("modules.json") is not None

    @cached_property
    def _task(self) -> Task:
        config = self._config
        architecture = (config.architectures or ["Model"])[0]
        if self._adapter and (trained_in := self._adapter.class_name):
            architecture = trained_in
            if architecture.endswith("Classification"):
                self._adapter.set_labels(config)
        task = task_of(architecture, config)
        task = TASKS["sentence encoder"] if task is TASKS["language model"] and self._lists_modules else task
        lacks_text = task is TASKS["sentence encoder"] and getattr(config, "vocab_size", None) is None
        may_have_decoder = task is not None and (task.pairs or task.name in ("detector", "audio classifier"))
        if task is None or lacks_text or (config.is_encoder_decoder != task.generates and not may_have_decoder):
            raise QuantizationError(
                f"it is a {architecture}, and the command takes only these kinds: {', '.join(TASKS)}; quantize it from "
                "Python, with prepare"
            )
        return task

    def _from_timm(self) -> LoadedModel:
        model = import_quietly("timm").create_model(self._timm_name, pretrained=True)
        built, stored = model.num_classes, model.pretrained_cfg["num_classes"]
        if self._timm_name != self.name and built and built != stored:  # timm then drops the checkpoint's head.
            raise QuantizationError(
                f"its config.json has num_classes {stored} and builds a model with {built}, whose head would be "
                "random; set both, also under model_args, to the checkpoint's number"
            )
        return timm_model(model)

    def _from_transformers(self, tokens: int | None, dtype: Any) -> LoadedModel:
        task, adapter, preprocess = self._task, self._adapter, self._preprocessor()
        with self._base.named(), mapped.loading() if dtype == "auto" else contextlib.nullcontext():
            model, notes = self._read_weights(dtype)
        self._require_whole(model, notes)
        if adapter:
            adapter.merged_into(model)
        if dtype == "auto":
            mapped.move_to_disk(model)  # An adapter may have brought an embedding or a head of its own.
        if model.can_generate() and (path := self._fetch("generation_config.json")):
            model.generation_config = type(model.generation_config).from_pretrained(path.parent)
        # By these two, the writers find the checkpoint's other files.
        model.config.update({"name_or_path": self._base.name, "_commit_hash": self._base.revision})
        if task.name == "sentence encoder":
            if not self._lists_modules:
                warn(f"{self.name} names no pooling, so it is taken as a sentence encoder with the mean of its tokens")
            model = encoders.SentenceEncoder(model, encoders.listed_steps(self._fetch))
            tokens = tokens or encoders.settings(self._fetch, "sentence_bert_config.json").get("max_seq_length")
        if hasattr(model, "get_image_features") and task.name == "image embedder":
            warn(f"{self.name} has a tower for text too, and only the one for images is written")
        loaded = with_preprocessing(vision.with_own_outputs(model, task), task, preprocess, tokens)
        loaded.extras = encoders.module_files(self._fetch) if self._lists_modules else {}
        loaded.adapter_digest = adapter.digest() if adapter else ""
        loaded.sources = [self._own, self._base] if adapter else [self._own]
        return loaded

    def _preprocessor(self) -> Any:
        """An adapter's own comes before its base's, and so does its chat template."""
        task = self._task
        source = self._holder(*(_PROCESSORS if task.reads in ("images", "sounds") else _VOCABULARIES))
        with source.named():
            found = preprocessor(source, task, trust=self.trust, config=self._config)
        if self._adapter and task.reads == "passages":
            if source.is_base:
                found.chat_template = _chat_template(self._own) or found.chat_template
            found.chat_template = found.chat_template or _chat_template(self._base)
        return found

    def _model_class(self) -> Any:
        """For some models with a vision tower, ``AutoModelForCausalLM`` builds the text tower alone."""
        transformers, config = import_quietly("transformers"), self._config
        named = (config.architectures or [""])[0]
        if self._task.name == "image embedder" and "VisionModel" in named and hasattr(transformers, named):
            return getattr(transformers, named)  # AutoModel would leave out CLIP's projection.
        if self._task.reads != "passages" or not named.endswith("ForConditionalGeneration") or not has_towers(config):
            return getattr(transformers, f"AutoModel{self._task.auto}")
        own_code = [auto for auto in _WHOLE_MODELS if self.trust and auto in getattr(config, "auto_map", {})]
        return getattr(transformers, own_code[0] if own_code else named, transformers.AutoModelForImageTextToText)

    def _read_weights(self, dtype: Any) -> tuple[Any, dict[str, Any]]:
        kind, config, base = self._model_class(), self._config, self._base
        options = {"config": config, "output_loading_info": True, "ignore_mismatched_sizes": True}
        quantization = dequantizing.quantization_in(self._settings)
        # Given a name, transformers would also load an adapter that lies there, and leave it unmerged.
        if not quantization and not base.fetch(adapters.CONFIG):
            with mapped.unless_too_large():
                model, notes = kind.from_pretrained(base.name, dtype=dtype, **options, **self._options)
                dequantizing.require_no_codes(base, notes["unexpected_keys"])
                return model, notes
        if hasattr(kind, "from_config"):  # An Auto class finds a model's own code only by the name.
            with torch.device("meta"):
                kind = type(kind.from_config(config, trust_remote_code=self.trust))
        dtype = (config.dtype or torch.bfloat16) if dtype == "auto" else dtype
        return dequantizing.load(kind, base, quantization, dtype, **options)

    def _require_whole(self, model: Any, notes: dict[str, Any]) -> None:
        """Refuse a model with tensors that neither the checkpoint nor the adapter has."""
        missing = {key: key for key in notes["missing_keys"]}
        missing |= {key: f"{key} of shape {list(shape)}" for key, _, shape in notes["mismatched_keys"]}
        advice = (
            f"download or save it again, and check that its config.json is right to name {type(model).__name__} and "
            "these sizes"
        )
        lacking = self._adapter.lacking(missing) if self._adapter else missing
        checkpoints.require_weights(map(missing.__getitem__, lacking), advice, pools=bool(self._task.auto))
        layers = {re.sub(r"\d+", "", key) for key in model.state_dict()}
        dropped = sorted(key for key in notes["unexpected_keys"] if re.sub(r"\d+", "", key) in layers)
        # Draft layers follow the others in some checkpoints, and transformers builds none.
        if dropped and not self._settings.get("num_nextn_predict_layers"):
            warn(f"{self.name}: its config.json has fewer layers than its checkpoint, so {dropped[0]} is unused")
