"""Writing the config of a model of transformers, its tokenizer or processor, and any code of its own into a folder."""

import contextlib
import copy
import json
import shutil
import sys
import warnings
from pathlib import Path
from typing import Any

from qatkit.models import pretrained
from qatkit.support.errors import QuantizationError

_REBUILD_ENDS = ("Llama", "Gemma", "Cohere", "GPTNeoX")  # In version 4 these tokenizers go by two keys of their config.


def save_configs(model: Any, preprocessor: Any, folder: Path, **settings: Any) -> None:
    """Write the configs, with ``settings``, and the preprocessor, in a form that transformers 4 and 5 both read."""
    if preprocessor is not None and not hasattr(preprocessor, "save_pretrained"):
        raise QuantizationError(
            f"tokenizer must be a tokenizer or processor of transformers, not {type(preprocessor).__name__}"
        )
    copy.deepcopy(model.config).save_pretrained(folder)
    with pretrained.edited(folder / "config.json") as config:
        config |= _portable_rope(model.config, config.pop("rope_parameters", None))
        config |= {"architectures": [type(model).__name__]} | settings
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")  # Saving it would refuse odd settings.
    if preprocessor is not None:
        _save_preprocessor(copy.deepcopy(pretrained.as_trained(preprocessor)), folder)
    for path in sorted(folder.glob("*config.json")):
        if "auto_map" in json.loads(path.read_bytes()):
            owners = (model.config, model, preprocessor) if path.name == "config.json" else (preprocessor, model.config)
            with pretrained.edited(path) as config:
                _keep_code(config, folder, owners)


def _keep_code(config: dict[str, Any], folder: Path, owners: tuple[Any, ...]) -> None:
    """Copy the modules that ``auto_map`` names, without running them. An entry whose module is nowhere is dropped."""

    def is_complete(entry: Any) -> bool:
        classes = filter(None, [entry] if isinstance(entry, str) else entry)
        # With "--", a class lies in another repository, from which transformers fetches it.
        return all("--" in name or _copy_module(name.rpartition(".")[0], folder, owners) for name in classes)

    named = config.pop("auto_map") or {}
    named = named if isinstance(named, dict) else {"AutoTokenizer": named}
    if kept := {auto: entry for auto, entry in named.items() if is_complete(entry)}:
        config["auto_map"] = kept


def _copy_module(module: str, folder: Path, owners: tuple[Any, ...]) -> bool:
    """Copy it with what it imports, from beside the code that was loaded or else from under the model's name."""
    from transformers.dynamic_module_utils import get_relative_imports

    if Path(file := f"{module}.py").name != file:
        return False
    if not (folder / file).exists():
        loaded = (getattr(sys.modules.get(type(owner).__module__), "__file__", None) for owner in owners)
        library = sys.modules["transformers"].__path__[0]
        places = [str(Path(path).parent) for path in loaded if path and not Path(path).is_relative_to(library)]
        places += [name for owner in owners if (name := getattr(owner, "name_or_path", None))]
        paths = (pretrained.repository_file(name, file, **pretrained.source_revision(*owners)) for name in places)
        if not (found := next(filter(None, paths), None)):
            return False
        shutil.copyfile(found, folder / file)
        for other in get_relative_imports(found):
            _copy_module(other, folder, owners)
    return True


def _portable_rope(config: Any, rope: dict[str, Any] | None) -> dict[str, Any]:
    """Return rope parameters under the old keys, unless the config's class would then read them otherwise."""
    old, rest = _rope_of_old(copy.deepcopy(rope)), config.to_dict()
    rest.pop("rope_parameters", None)
    with contextlib.suppress(Exception), warnings.catch_warnings(action="error"):  # A config can raise anything.
        if not rope or _has_values(type(config).from_dict(rest | copy.deepcopy(old)).rope_parameters, rope):
            return old
    return {"rope_parameters": rope}


def _has_values(found: Any, wanted: Any) -> bool:
    """Whether nested dictionaries are equal, apart from further keys in ``found``."""
    if isinstance(wanted, dict):
        return all(_has_values(found.get(key), value) for key, value in wanted.items())
    return found == wanted


def _rope_of_old(rope: dict[str, Any] | None) -> dict[str, Any]:
    """Return rope parameters under the keys that transformers 4 reads too. It would otherwise assume its defaults."""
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
    with pretrained.edited(folder / "tokenizer_config.json") as config:
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        if (
            pretrained.is_rebuilt(tokenizer)
            and tokenizer is preprocessor
            and not pretrained.has_rules_of_class(tokenizer, folder)
        ):
            config |= {"tokenizer_class": "TokenizersBackend", "model_input_names": tokenizer.model_input_names}
        if config.get("tokenizer_class") == "TokenizersBackend":
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
        if config.get("tokenizer_class", "").startswith(_REBUILD_ENDS):
            ids = tokenizer("a").input_ids
            config["add_bos_token"] = ids[0] == tokenizer.bos_token_id
            config["add_eos_token"] = ids[-1] == tokenizer.eos_token_id
