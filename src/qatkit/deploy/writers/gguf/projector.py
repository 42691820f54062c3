"""The projector file, which holds a model's vision tower in float. llama.cpp takes it with ``--mmproj``."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qatkit.deploy.result import VerificationError
from qatkit.deploy.runtimes.llama_cpp import library
from qatkit.deploy.writers.gguf import towers
from qatkit.deploy.writers.gguf.container import FileTensor, fields_of, write_file
from qatkit.deploy.writers.written import Written
from qatkit.support.errors import QuantizationError
from qatkit.targets.decoders import LanguageModel, plain_path

_OTHER_TOWERS = {"vision_config": "images", "audio_config": "sound"}


def add_projector(written: Written, model: LanguageModel, path: Path) -> None:
    """Write the projector beside the model's file at ``path``, or note a warning on why a tower is left out."""
    config = model.whole_config
    if not (lost := [what for key, what in _OTHER_TOWERS.items() if getattr(config, key, None) is not None]):
        return
    if (tower := towers.TOWERS.get(config.model_type)) is None:
        reason = f"qatkit writes a projector file only for {', '.join(towers.TOWERS)}, and not for {config.model_type}"
    elif not any(_parameters(model.module, tower)):
        reason = "the model was loaded without its vision tower; load it with AutoModelForImageTextToText"
    elif not (reason := towers.unmet_condition(tower, config, images := towers.image_settings(config)) or ""):
        written.projector = path.with_name(f"mmproj-{path.name}")
        written.notes.append(written.projector)
        _write(written.projector, model, tower, towers.vision_keys(tower, config, images))
        _read_back(written.projector, model, tower)
        return
    written.warnings.append(f"{path.name} has only the text tower, and takes no {' or '.join(lost)}: {reason}")


def _parameters(module: nn.Module, tower: towers.Tower) -> Iterator[tuple[str, str]]:
    """Yield the path of each of a tower's parameters, as without PEFT's wrappers, and what its row calls it."""
    paths = (name.rpartition(".") for name, _ in module.named_parameters() if ".lora_" not in name)
    for path in dict.fromkeys(f"{_unwrapped_path(holder)}.{name}" for holder, _, name in paths):
        matches = ((re.fullmatch(pattern, path), name) for pattern, name in tower.paths.items())
        if found := next((match.expand(name) for match, name in matches if match), None):
            yield path, found


def _unwrapped_path(path: str) -> str:
    return plain_path(re.sub(r"\.(original_module|modules_to_save\.[^.]+)(?=\.)", "", path))


def _value(module: Any, path: str) -> Tensor:
    """Return a parameter as the model computes with it, which is with the active adapters."""
    *holders, name = path.split(".")
    for holder in holders:
        module = getattr(module, holder)
        if hasattr(module, "original_module"):
            trained = [module.modules_to_save[key] for key in module.active_adapters if key in module.modules_to_save]
            module = trained[0] if trained and not module.disable_adapters else module.original_module
    if not hasattr(module, "base_layer"):
        return getattr(module, name).detach()
    value = getattr(module.get_base_layer(), name).detach()
    if module.merged or module.disable_adapters:
        return value
    if not hasattr(module, "lora_A") or module.lora_variant or any(module.lora_bias.values()):
        raise QuantizationError(f"{path} has an adapter other than plain LoRA; call merge_and_unload() before prepare")
    active = [key for key in module.active_adapters if key in module.lora_A and name == "weight"]
    return sum((module.get_delta_weight(key).detach().float() for key in active), value.float())


def _tensors(model: LanguageModel, tower: towers.Tower) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the file's tensors one at a time, so that memory holds no copy of the tower."""
    gguf, config = library(), model.whole_config
    # The map numbers the three layers of a merger as it does the blocks.
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, max(tower.keys(config, {})["block_count"], 3))
    for path, known in _parameters(model.module, tower):
        if (name := names.get_name(known, try_suffixes=(".weight", ".bias"))) is None:
            raise QuantizationError(f"{path} is no part of this vision tower as llama.cpp runs it")
        for part, tensor in tower.arrange(config, name, _value(model.module, path).cpu()):
            if not tensor.isfinite().all():
                raise VerificationError(f"the projector file was not written: {path} is not finite")
            # llama.cpp adds and multiplies elementwise only in float32, and bfloat16 has values beyond float16's.
            is_half = tensor.dim() == 2 and "_embd" not in part and bool(tensor.half().isfinite().all())
            yield part, tensor.to(torch.float16 if is_half else torch.float32).contiguous().numpy()


def _write(path: Path, model: LanguageModel, tower: towers.Tower, keys: dict[str, Any]) -> None:
    gguf = library()
    file = gguf.GGUFWriter(None, "clip")
    file.add_type(gguf.GGUFType.MMPROJ)
    file.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    file.add_quantized_by("qatkit")
    file.add_clip_has_vision_encoder(True)
    file.add_clip_projector_type(tower.projector_type)
    file.add_vision_use_gelu(True)
    for key, value in keys.items():
        {int: file.add_uint32, float: file.add_float32, list: file.add_array}[type(value)](f"clip.vision.{key}", value)
    again = (values for _, values in _tensors(model, tower))  # The header needs all shapes before any values.
    tensors = [
        FileTensor(name, values.shape, f"F{8 * values.itemsize}", itertools.islice(again, 1))
        for name, values in _tensors(model, tower)
    ]
    write_file(path, fields_of(file), tensors)


def _read_back(path: Path, model: LanguageModel, tower: towers.Tower) -> None:
    found = {tensor.name: tensor.data for tensor in library().GGUFReader(path).tensors}
    for name, values in _tensors(model, tower):
        if name not in found or not np.array_equal(found[name], values):
            raise VerificationError(f"{path.name} was not written: {name} reads back with other values")
