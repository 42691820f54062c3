"""What comes with a model of transformers beside its weights: the config, and the tokenizer or processor."""

import contextlib
import copy
import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qatkit.errors import QuantizationError

_AUTO_CLASSES = {"input_ids": "AutoTokenizer", "pixel_values": "AutoImageProcessor"}


def own_preprocessor(model: Any, *, downloads: bool = True) -> Any:
    """Return the tokenizer or processor that the model's name or folder holds, or None."""
    import transformers

    with contextlib.suppress(Exception):
        if name := model.config.name_or_path:
            auto = getattr(transformers, _AUTO_CLASSES.get(model.main_input_name, "AutoProcessor"))
            found = auto.from_pretrained(name, local_files_only=not downloads, trust_remote_code=False)
            # Without its files, a tokenizer is built with no vocabulary but the special tokens.
            return None if hasattr(found, "vocab_size") and len(found) <= len(found.all_special_tokens) else found
    return None


def required_tokenizer(model: Any, given: Any, holder: str) -> Any:
    if (tokenizer := own_preprocessor(model) if given is None else given) is None:
        raise QuantizationError(f"{holder} holds the tokenizer, and the model's name gave none; pass tokenizer=")
    return tokenizer


def cache_keyword(model: Any) -> str:
    """Return the name under which a model takes its keys and values."""
    inner = getattr(model, "get_base_model", lambda: model)()
    return "cache" if "cache" in inspect.signature(type(inner).forward).parameters else "past_key_values"


@contextlib.contextmanager
def edited(path: Path) -> Iterator[dict[str, Any]]:
    content = json.loads(path.read_bytes())
    yield content
    path.write_text(json.dumps(content, indent=2), encoding="utf-8")


def save(model: Any, preprocessor: Any, folder: Path, **settings: Any) -> None:
    """``settings`` go into the config. The files also open in transformers 4, which optimum needs."""
    if preprocessor is not None and not hasattr(preprocessor, "save_pretrained"):
        raise QuantizationError(
            f"tokenizer must be a tokenizer or processor of transformers, not {type(preprocessor).__name__}"
        )
    copy.deepcopy(model.config).save_pretrained(folder)
    with edited(folder / "config.json") as config:
        config |= {"architectures": config.get("architectures") or [type(model).__name__]} | settings
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")  # Saving it would refuse odd settings.
    if preprocessor is None:
        return
    preprocessor.save_pretrained(folder)
    if hasattr(preprocessor, "feature_extractor"):
        preprocessor.feature_extractor.save_pretrained(folder)
    if (folder / "tokenizer_config.json").exists():
        with edited(folder / "tokenizer_config.json") as config:
            if isinstance(config.get("extra_special_tokens"), list):
                config["additional_special_tokens"] = config.pop("extra_special_tokens")
            if config.get("tokenizer_class") == "TokenizersBackend":
                config["tokenizer_class"] = "PreTrainedTokenizerFast"
