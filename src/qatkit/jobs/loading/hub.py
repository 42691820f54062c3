"""Models of Hugging Face and timm, by name or from a folder."""

import importlib
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qatkit.errors import QuantizationError, explained, first_line
from qatkit.jobs.loading import encoders
from qatkit.jobs.loading.preprocessing import LoadedModel, image_model, speech_model, text_model
from qatkit.jobs.reading.samples import warn
from qatkit.jobs.tasks import TASKS, Task, task_of


def library(name: str) -> Any:
    """Import timm or transformers, with their own notes and bars off unless someone is watching."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    with explained(f"this needs {name}; run pip install 'qatkit[hub]'", (ImportError,)):
        module = importlib.import_module(name)
    if name == "transformers":
        module.logging.set_verbosity_error()
        if not sys.stderr.isatty():
            module.logging.disable_progress_bar()
    return module


def timm_model(model: nn.Module) -> LoadedModel:
    data = library("timm").data
    return image_model(model, data.create_transform(**data.resolve_model_data_config(model)))


def preprocessor(name: str, task: Task, *, trust: bool) -> Any:
    transformers = library("transformers")
    auto = {"images": "AutoImageProcessor", "sounds": "AutoProcessor"}.get(task.reads, "AutoTokenizer")
    found = getattr(transformers, auto).from_pretrained(name, trust_remote_code=trust)
    # Without its files, a tokenizer is built with no vocabulary but the special tokens.
    if auto == "AutoTokenizer" and len(found) <= len(found.all_special_tokens):
        raise QuantizationError("it has no tokenizer files; save the tokenizer beside the model")
    return found


def load(name: str, *, trust: bool, tokens: int | None, dtype: Any = torch.float32) -> LoadedModel:
    try:
        return _load(name.removeprefix("hf-hub:").removeprefix("hf_hub:"), trust, tokens, dtype)
    except QuantizationError as error:
        raise QuantizationError(f"{name}: {error}") from error
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise QuantizationError(
                f"{name} comes with code of its own, which was not run; read it, then pass --trust-remote-code"
            ) from error
        raise QuantizationError(f"{name} could not be loaded ({first_line(error)})") from error


def _fetch(name: str, file: str) -> Path | None:
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    found = library("transformers").utils.cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    return found and Path(found)


def _load(name: str, trust: bool, tokens: int | None, dtype: Any) -> LoadedModel:
    local = Path(name).is_dir()
    if not local and "/" not in name and library("timm").is_model(name):
        return timm_model(library("timm").create_model(name, pretrained=True))
    fetch = partial(_fetch, name)
    with explained("it is no folder and no timm model, and Hugging Face did not give it", (OSError,)):
        stored = encoders.settings(fetch, "config.json")
    if not stored:
        raise QuantizationError("it has no config.json; give a folder that save_pretrained wrote, or file.py:function")
    if "architecture" in stored and stored.get("model_type") != "timm_wrapper" and "pretrained_cfg" in stored:
        return timm_model(library("timm").create_model(f"{'local-dir' if local else 'hf-hub'}:{name}", pretrained=True))
    return _from_transformers(name, fetch, trust, tokens, dtype)


def _from_transformers(name: str, fetch: encoders.Fetch, trust: bool, tokens: int | None, dtype: Any) -> LoadedModel:
    transformers = library("transformers")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust)
    architecture = (config.architectures or ["Model"])[0]
    task, listed = task_of(architecture, config), fetch("modules.json") is not None
    task = TASKS["sentence encoder"] if listed and task is TASKS["language model"] else task
    lacks_text = task is TASKS["sentence encoder"] and getattr(config, "vocab_size", None) is None
    if task is None or lacks_text or (config.is_encoder_decoder != task.writes and not task.pairs):
        raise QuantizationError(
            f"it is a {architecture}, and the command takes only these kinds: {', '.join(TASKS)}; quantize it from "
            "Python, with prepare"
        )
    preprocess = preprocessor(name, task, trust=trust)
    model, notes = getattr(transformers, f"AutoModel{task.auto}").from_pretrained(
        name, config=config, dtype=dtype, trust_remote_code=trust, output_loading_info=True
    )
    if missing := sorted(key for key in notes["missing_keys"] if "pooler" not in key):
        warn(f"{name} has no values for {len(missing)} tensors, such as {missing[0]}, so those are random")
    if task.reads == "images":
        return image_model(model, preprocess)
    if task.reads == "sounds":
        return speech_model(model, task, preprocess)
    if task.name == "sentence encoder":
        if not listed:
            warn(f"{name} names no pooling, so it is taken as a sentence encoder with the mean of its tokens")
        model = encoders.assemble(model, fetch)
        tokens = tokens or encoders.settings(fetch, "sentence_bert_config.json").get("max_seq_length")
    loaded = text_model(model, task, preprocess, tokens)
    loaded.extras = encoders.module_files(fetch) if listed else {}
    return loaded
