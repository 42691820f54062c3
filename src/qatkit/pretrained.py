"""What comes with a model of transformers beside its weights: the config, and the tokenizer or processor."""

import contextlib
import copy
import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qatkit.errors import QuantizationError

_REBUILD_ENDS = ("Llama", "Gemma", "Cohere", "GPTNeoX")  # In version 4 these tokenizers go by two keys of their config.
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
    """``settings`` go into the config. The files mean the same to transformers 4, as under optimum and older vLLMs."""
    if preprocessor is not None and not hasattr(preprocessor, "save_pretrained"):
        raise QuantizationError(
            f"tokenizer must be a tokenizer or processor of transformers, not {type(preprocessor).__name__}"
        )
    copy.deepcopy(model.config).save_pretrained(folder)
    with edited(folder / "config.json") as config:
        config |= (
            _rope_of_old(config.pop("rope_parameters", None)) | {"architectures": [type(model).__name__]} | settings
        )
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")  # Saving it would refuse odd settings.
    if preprocessor is not None:
        _save_preprocessor(copy.deepcopy(preprocessor), folder)


def _rope_of_old(rope: dict[str, Any] | None) -> dict[str, Any]:
    """Return the keys that both versions read. Without them, version 4 takes a base of 10,000."""
    if not rope:
        return {}
    if "full_attention" in rope and rope.get("sliding_attention", {}).get("rope_type") == "default":
        return _rope_of_old(rope["full_attention"]) | {"rope_local_base_freq": rope["sliding_attention"]["rope_theta"]}
    if "rope_type" not in rope:
        return {"rope_parameters": rope}
    outer = ["rope_theta", "partial_rotary_factor"]
    if rope["rope_type"] == "longrope":
        outer, rope = [*outer, "original_max_position_embeddings"], {"type": rope.pop("rope_type"), **rope}
    found = {key: rope.pop(key) for key in outer if key in rope}
    return found | {"rope_scaling": None if rope.get("rope_type") == "default" else rope}


def _save_preprocessor(preprocessor: Any, folder: Path) -> None:
    tokenizer = getattr(preprocessor, "tokenizer", preprocessor)
    if hasattr(tokenizer, "backend_tokenizer"):  # It would save how its last call cut and padded.
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    preprocessor.save_pretrained(folder)
    if hasattr(preprocessor, "feature_extractor"):
        preprocessor.feature_extractor.save_pretrained(folder)
    if not (folder / "tokenizer_config.json").exists():
        return
    with edited(folder / "tokenizer_config.json") as config:
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        if config.get("tokenizer_class") == "TokenizersBackend":
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
        if config.get("tokenizer_class", "").startswith(_REBUILD_ENDS):
            ids = tokenizer("a").input_ids
            config |= {
                "add_bos_token": ids[0] == tokenizer.bos_token_id,
                "add_eos_token": ids[-1] == tokenizer.eos_token_id,
            }
