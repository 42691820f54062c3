"""Models of Hugging Face and timm, by name or from a folder. A config is checked before the weights download."""

import contextlib
import os
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qatkit.jobs.loading import checkpoints, encoders
from qatkit.jobs.loading.preprocessing import LoadedModel, image_model, with_preprocessing
from qatkit.jobs.tasks import TASKS, Task, task_of
from qatkit.models import pretrained
from qatkit.support.errors import QuantizationError, causes, explained, first_line, import_extra, warn


def import_quietly(name: str) -> Any:
    """Import timm or transformers, with their own notes and bars off unless someone is watching."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    module = import_extra(name, "hub")
    if name == "transformers":
        module.logging.set_verbosity_error()
        if not sys.stderr.isatty():
            module.logging.disable_progress_bar()
    return module


def timm_model(model: nn.Module) -> LoadedModel:
    data = import_quietly("timm").data
    return image_model(model, data.create_transform(**data.resolve_model_data_config(model)))


def preprocessor(name: str, task: Task, *, trust: bool, revision: str | None = None) -> Any:
    transformers = import_quietly("transformers")
    auto = {"images": "AutoImageProcessor", "sounds": "AutoProcessor"}.get(task.reads, "AutoTokenizer")
    load = pretrained.load_tokenizer if auto == "AutoTokenizer" else getattr(transformers, auto).from_pretrained
    found = load(name, trust_remote_code=trust, revision=revision)
    # Without its files, a tokenizer is built with no vocabulary but the special tokens.
    if auto == "AutoTokenizer" and len(found) <= len(found.all_special_tokens):
        raise QuantizationError("it has no tokenizer files; save the tokenizer beside the model")
    return found


@dataclass
class Repository:
    """A model's folder, or its name on the hub or in timm.

    Attributes:
        trust: whether code that comes with the model may run.
        revision: a branch, tag or commit on the hub.
    """

    name: str
    trust: bool = False
    revision: str | None = None

    def task(self) -> Task:
        """Return the kind of model, without its weights."""
        with self._named():
            return TASKS["image classifier"] if self._timm_name else self._task

    def load(
        self, tokens: int | None = None, dtype: Any = torch.float32, check: Callable[[Any], None] | None = None
    ) -> LoadedModel:
        """``check`` may refuse a config of transformers."""
        with self._named():
            if self._timm_name:
                return self._from_timm()
            if check is not None:
                check(self._config)
            return self._from_transformers(tokens, dtype)

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        """Raise every failure with the model's name, and the hub's refusals as what they are."""
        try:
            yield
        except Exception as error:
            raise QuantizationError(f"{self.name}: {self._cause(error)}") from error

    def _cause(self, error: Exception) -> str:
        hub = sys.modules.get("huggingface_hub.errors")
        if hub and any(isinstance(cause, hub.GatedRepoError) for cause in causes(error)):
            return f"it is gated; accept its terms at https://huggingface.co/{self.name}, then run hf auth login"
        if hub and any(isinstance(cause, hub.RevisionNotFoundError) for cause in causes(error)):
            return f"--revision {self.revision} is none of its branches, tags or commits"
        if isinstance(error, QuantizationError):
            return str(error)
        if "trust_remote_code" in str(error):  # transformers raises a plain ValueError.
            return "it comes with code of its own, which was not run; read it, then pass --trust-remote-code"
        words = first_line(error)
        if words.endswith(":"):  # PyTorch lists the tensors that are missing on the next lines.
            words = textwrap.shorten(str(error), 400, placeholder=" ...")
        return f"it could not be loaded ({words})"

    @property
    def _options(self) -> dict[str, Any]:
        return {"trust_remote_code": self.trust, "revision": self.revision}

    def _fetch(self, file: str) -> Path | None:
        if Path(self.name).is_dir():
            return Path(self.name, file) if Path(self.name, file).is_file() else None
        found = import_quietly("transformers").utils.cached_file(
            self.name, file, revision=self.revision, _raise_exceptions_for_missing_entries=False
        )
        return found and Path(found)

    @cached_property
    def _settings(self) -> dict[str, Any]:
        with explained("it is no folder and no timm model, and Hugging Face did not give it", (OSError,)):
            stored = encoders.settings(self._fetch, "config.json")
        if not stored and self._fetch("adapter_config.json"):
            raise QuantizationError(
                "it is a PEFT adapter; return PeftModel.from_pretrained(base, adapter).merge_and_unload() and the "
                "tokenizer from a function, and give that as file.py:function"
            )
        if not stored and (self.name.lower().endswith("gguf") or any(Path(self.name).glob("*.gguf"))):
            raise QuantizationError("it holds GGUF files and no config.json; give the model that they were made from")
        if not stored:
            raise QuantizationError(
                "it has no config.json; give a folder that save_pretrained wrote, or file.py:function"
            )
        checkpoints.require_float(stored)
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
            revision = f"@{self.revision}" if self.revision else ""
            return f"local-dir:{self.name}" if local else f"hf-hub:{self.name}{revision}"
        return None

    @cached_property
    def _config(self) -> Any:
        return import_quietly("transformers").AutoConfig.from_pretrained(self.name, **self._options)

    @cached_property
    def _lists_modules(self) -> bool:
        """Whether sentence-transformers saved the model."""
        return self._fetch("modules.json") is not None

    @cached_property
    def _task(self) -> Task:
        config = self._config
        task = task_of(architecture := (config.architectures or ["Model"])[0], config)
        task = TASKS["sentence encoder"] if task is TASKS["language model"] and self._lists_modules else task
        lacks_text = task is TASKS["sentence encoder"] and getattr(config, "vocab_size", None) is None
        if task is None or lacks_text or (config.is_encoder_decoder != task.generates and not task.pairs):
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
        task = self._task
        preprocess = preprocessor(self.name, task, trust=self.trust, revision=self.revision)
        model, notes = getattr(import_quietly("transformers"), f"AutoModel{task.auto}").from_pretrained(
            self.name,
            config=self._config,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **self._options,
        )
        advice = (
            f"download or save it again, and check that its config.json is right to name {type(model).__name__} and "
            "these sizes"
        )
        missing = [*notes["missing_keys"], *(f"{key} of shape {list(to)}" for key, _, to in notes["mismatched_keys"])]
        checkpoints.require_weights(missing, advice, pools=task.name != "sentence encoder")
        layers = {re.sub(r"\d+", "", key) for key in model.state_dict()}
        if dropped := sorted(key for key in notes["unexpected_keys"] if re.sub(r"\d+", "", key) in layers):
            warn(f"{self.name}: its config.json has fewer layers than its checkpoint, so {dropped[0]} is unused")
        if task.name == "sentence encoder":
            if not self._lists_modules:
                warn(f"{self.name} names no pooling, so it is taken as a sentence encoder with the mean of its tokens")
            model = encoders.assemble(model, self._fetch)
            tokens = tokens or encoders.settings(self._fetch, "sentence_bert_config.json").get("max_seq_length")
        loaded = with_preprocessing(model, task, preprocess, tokens)
        loaded.extras = encoders.module_files(self._fetch) if self._lists_modules else {}
        return loaded
