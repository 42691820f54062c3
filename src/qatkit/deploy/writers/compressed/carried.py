"""What the folder takes over from the model's source, since transformers does not load it with the model."""

import functools
import json
import re
import shutil
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from qatkit.models import encoders
from qatkit.models.mapped import INDEX, ONE_FILE
from qatkit.models.pretrained import source_file
from qatkit.targets.decoders import LanguageModel

_PROCESSORS = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")


def draft_parts(config: Any) -> list[str]:
    """Return the names of the modules that may hold draft (MTP) layers: those after the last block, and ``mtp``."""
    first, count = config.num_hidden_layers, getattr(config, "num_nextn_predict_layers", None) or 0
    return ["mtp", *(f"layers.{index}" for index in range(first, first + count))]


def draft_tensors(model: LanguageModel) -> dict[str, Tensor]:
    """Return the source's draft layers. They are mapped from its files, and take memory only while they are written."""
    is_draft = re.compile(rf"(model\.(language_model\.)?)?({'|'.join(map(re.escape, draft_parts(model.config)))})\.")
    files = {ONE_FILE}
    if index := source_file(model.module, INDEX):
        files = {file for key, file in json.loads(index.read_bytes())["weight_map"].items() if is_draft.match(key)}
    found: dict[str, Tensor] = {}
    for path in filter(None, (source_file(model.module, file) for file in sorted(files))):
        with safe_open(path, "pt") as source:
            found |= {key: source.get_tensor(key) for key in filter(is_draft.match, source.keys())}
    return found


def copy_processing(model: LanguageModel, folder: Path) -> list[str]:
    """Copy the files that say how to prepare images and sounds, or to pool embeddings. Return warnings."""
    has_towers = any(getattr(model.whole_config, key, None) for key in ("vision_config", "audio_config"))
    fetch = functools.partial(source_file, model.module)
    files = {name: path for name in (*_PROCESSORS, "chat_template.json") if has_towers and (path := fetch(name))}
    if not model.module.can_generate() and fetch("modules.json"):
        files |= encoders.module_files(fetch)
    for name, path in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)
    if not has_towers or any((folder / file).exists() for file in _PROCESSORS):
        return []
    return ["the model's name gave no processor, which vLLM needs for images and sounds; save one into the folder"]
