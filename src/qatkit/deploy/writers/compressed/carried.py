"""What the folder takes over from the model's source, since transformers does not load it with the model."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from qatkit.models.pretrained import source_file
from qatkit.targets.decoders import LanguageModel

_PROCESSORS = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
_EMBEDDERS = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
_EMBEDDER_PARTS = ("config.json", "model.safetensors", "pytorch_model.bin")


def draft_parts(config: Any) -> list[str]:
    """Return the names of the modules that may hold draft (MTP) layers: those after the last block, and ``mtp``."""
    first, count = config.num_hidden_layers, getattr(config, "num_nextn_predict_layers", None) or 0
    return ["mtp", *(f"layers.{index}" for index in range(first, first + count))]


def draft_tensors(model: LanguageModel) -> dict[str, Tensor]:
    """Return the source's draft layers. They are mapped from its files, and take memory only while they are written."""
    is_draft = re.compile(rf"(model\.(language_model\.)?)?({'|'.join(map(re.escape, draft_parts(model.config)))})\.")
    files = {"model.safetensors"}
    if index := source_file(model.module, "model.safetensors.index.json"):
        files = {file for key, file in json.loads(index.read_bytes())["weight_map"].items() if is_draft.match(key)}
    found: dict[str, Tensor] = {}
    for path in filter(None, (source_file(model.module, file) for file in sorted(files))):
        with safe_open(path, "pt") as source:
            found |= {key: source.get_tensor(key) for key in filter(is_draft.match, source.keys())}
    return found


def copy_processing(model: LanguageModel, folder: Path) -> list[str]:
    """Copy the files that say how to prepare images and sounds, or to pool embeddings. Return warnings."""
    has_towers = any(getattr(model.whole_config, key, None) for key in ("vision_config", "audio_config"))
    files = [*_PROCESSORS, "chat_template.json"] if has_towers else []
    if not model.module.can_generate() and (modules := source_file(model.module, _EMBEDDERS[0])):
        steps = [step["path"] for step in json.loads(modules.read_bytes()) if re.fullmatch(r"[\w-]+", step["path"])]
        files += [*_EMBEDDERS, *(f"{step}/{file}" for step in steps for file in _EMBEDDER_PARTS)]
    for file in files:
        if found := source_file(model.module, file):
            (folder / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(found, folder / file)
    if not has_towers or any((folder / file).exists() for file in _PROCESSORS):
        return []
    return ["the model's name gave no processor, which vLLM needs for images and sounds; save one into the folder"]
