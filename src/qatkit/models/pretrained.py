"""What comes with a model of transformers beside its weights: the config, and the tokenizer or processor."""

import contextlib
import copy
import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qatkit.models import tekken

_RULES = ("normalizer", "pre_tokenizer")
_HALVES = (torch.bfloat16, torch.float16)


def source_revision(*owners: Any) -> dict[str, Any]:
    """Return the ``revision`` option that fetches more files from the commit that a config or tokenizer came from."""
    known = (getattr(owner, key, None) for owner in owners for key in ("_commit_hash", "loaded_revision"))
    return {"revision": next(filter(None, known), None)}


def repository_file(name: str, file: str, **options: Any) -> str | None:
    """Return the path of one file of a folder or a repository, if it has that."""
    import transformers

    wanted = ("revision", "token", "cache_dir", "subfolder", "local_files_only")
    with contextlib.suppress(OSError, ValueError):
        return transformers.utils.cached_file(name, file, **{key: options[key] for key in wanted if key in options})
    return None


def source_file(model: Any, file: str) -> Path | None:
    """Return one file of the folder or the commit that a model was loaded from, if that has it."""
    name = model.config.name_or_path
    return Path(found) if name and (found := repository_file(name, file, **source_revision(model.config))) else None


def _rules(backend: Any) -> list[Any]:
    """Return how a ``tokenizers.Tokenizer`` splits a text, in a form to compare."""
    steps = [(step := getattr(backend, rule)) and json.loads(step.__getstate__()) for rule in _RULES]
    if steps[1] and steps[1]["type"] == "ByteLevel":  # Here the tokenizer's config has always had the last word.
        steps[1] = "ByteLevel"
    return [*steps, getattr(backend.model, "ignore_merges", None)]


def is_rebuilt(tokenizer: Any) -> bool:
    """Whether its class takes only the BPE vocabulary from tokenizer.json, and imposes its own rules of splitting."""
    is_bpe = hasattr(tokenizer, "backend_tokenizer") and type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
    return is_bpe and type(tokenizer).__module__.startswith("transformers.models.")


def _stored_rules(tokenizer: Any, **options: Any) -> Any:
    """Return the tokenizer.json under a tokenizer's name, if that splits a text otherwise than the tokenizer does."""
    if not is_rebuilt(tokenizer) or not (path := repository_file(tokenizer.name_or_path, "tokenizer.json", **options)):
        return None
    stored = type(tokenizer.backend_tokenizer).from_file(path)
    is_bpe = type(stored.model) is type(tokenizer.backend_tokenizer.model)
    return stored if is_bpe and _rules(stored) != _rules(tokenizer.backend_tokenizer) else None


def _with_rules(tokenizer: Any, stored: Any) -> Any:
    backend = tokenizer.backend_tokenizer
    for rule in (*_RULES, "decoder"):
        setattr(backend, rule, getattr(stored, rule))
    for setting in ("ignore_merges", "byte_fallback"):
        setattr(backend.model, setting, getattr(stored.model, setting))
    return tokenizer


def load_tokenizer(name: str, **options: Any) -> Any:
    """Return ``AutoTokenizer``'s, with the rules of the tokenizer.json that the model was trained with.

    A class such as GPT2Tokenizer puts its own in their place, and so drops SmolLM2's rule for digits.
    """
    import transformers

    tokenizer = tekken.with_backend(transformers.AutoTokenizer.from_pretrained(name, **options))
    # A model with a vision tower may have its chat template only in the processor's file.
    if not tokenizer.chat_template and (path := repository_file(name, "chat_template.json", **options)):
        tokenizer.chat_template = json.loads(Path(path).read_bytes()).get("chat_template")
    tokenizer.loaded_revision = options.get("revision")
    return _with_rules(tokenizer, stored) if (stored := _stored_rules(tokenizer, **options)) else tokenizer


def as_trained(tokenizer: Any) -> Any:
    """Return a copy that splits text by its tokenizer.json, if its class overrode that. The user's own rules stay."""
    tokenizer = tekken.with_backend(tokenizer)
    if not is_rebuilt(tokenizer) or hasattr(tokenizer, "loaded_revision"):
        return tokenizer
    stored = _stored_rules(tokenizer, local_files_only=True, **source_revision(tokenizer))
    if stored is None or not has_rules_of_class(tokenizer, tokenizer.name_or_path, **source_revision(tokenizer)):
        return tokenizer
    return _with_rules(copy.deepcopy(tokenizer), stored)


def has_rules_of_class(tokenizer: Any, name: Any, **options: Any) -> bool:
    """Whether a tokenizer splits a text as its class does when it loads the files under ``name``."""
    fresh = type(tokenizer).from_pretrained(name, local_files_only=True, **options)
    return _rules(fresh.backend_tokenizer) == _rules(tokenizer.backend_tokenizer)


def own_preprocessor(model: Any, *, downloads: bool = True) -> Any:
    """Return the tokenizer or processor that the model's name or folder holds, or None."""
    import transformers

    with contextlib.suppress(Exception):
        if name := model.config.name_or_path:
            auto = "AutoImageProcessor" if model.main_input_name == "pixel_values" else "AutoProcessor"
            load = (
                load_tokenizer if model.main_input_name == "input_ids" else getattr(transformers, auto).from_pretrained
            )
            found = load(name, local_files_only=not downloads, trust_remote_code=False, **source_revision(model.config))
            # Without its files, a tokenizer is built with no vocabulary but the special tokens.
            return None if hasattr(found, "vocab_size") and len(found) <= len(found.all_special_tokens) else found
    return None


@contextlib.contextmanager
def exact_rotary(model: nn.Module) -> Iterator[None]:
    """Give the model its config's rotary frequencies where a cast to 16 bits has rounded them."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            held = {name: buffer for name, buffer in module.named_buffers(recurse=False) if name.endswith("inv_freq")}
            if not held or list(inspect.signature(type(module)).parameters)[:1] != ["config"]:
                continue
            with contextlib.suppress(AttributeError, TypeError):  # It is not built as those of transformers are.
                for name, exact in type(module)(module.config).named_buffers():
                    if name in held and any(exact.to(half).to(held[name]).equal(held[name]) for half in _HALVES):
                        stack.callback(setattr, module, name, held[name])
                        setattr(module, name, exact.to(held[name].device))
        yield


def base_model(model: Any) -> Any:
    """Return the model inside PEFT's wrapper, or the model itself if it has no such wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def base_model_path(model: Any) -> str:
    """Return the path of the model that PEFT has put adapters into, or "" if ``model`` is no such wrapper."""
    return "base_model.model" if hasattr(model, "get_base_model") and hasattr(model.base_model, "model") else ""


def pretrained_in(model: nn.Module) -> Any:
    """Return the outermost model of transformers in ``model``, or None."""
    return next((module for module in model.modules() if hasattr(type(module), "can_generate")), None)


def generates_text(model: nn.Module) -> bool:
    """Whether ``model`` is or holds a model of transformers that can generate."""
    return any(getattr(type(module), "can_generate", bool)() for module in model.modules())


def cache_keyword(model: Any) -> str:
    """Return the name under which a model takes its keys and values, or its recurrent state."""
    parameters = inspect.signature(type(base_model(model)).forward).parameters
    return next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")


@contextlib.contextmanager
def edited(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the content of a JSON file, and write it back after the block."""
    content = json.loads(path.read_bytes())
    yield content
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False), encoding="utf-8")
