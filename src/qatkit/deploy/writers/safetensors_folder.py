"""What the writers of a folder of safetensors files have in common."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from qatkit.deploy.writers.writer import naming_a_full_disk
from qatkit.targets.decoders import LanguageModel

ENTRY_BYTES = 192  # An upper bound for one tensor in the header of a safetensors file.


def empty_model(model: LanguageModel) -> Any:
    """Return the model without its values, and without the wrappers and quantizers that have been put into it."""
    import transformers

    with torch.device("meta"):
        return getattr(transformers, model.class_name)(copy.deepcopy(model.module.config))


def save(tensors: dict[str, Tensor], folder: Path) -> list[Path]:
    """Write tensors that share no memory as shards of up to 5 GB, with an index if there are several. Return those."""
    import huggingface_hub

    split = huggingface_hub.split_state_dict_into_shards_factory(
        tensors, get_storage_size=lambda tensor: tensor.nbytes, filename_pattern="model{suffix}.safetensors"
    )
    with naming_a_full_disk(folder, split.metadata["total_size"]):
        for file, names in split.filename_to_tensors.items():
            shard = {name: tensors[name].detach().cpu().contiguous() for name in names}
            save_file(shard, folder / file, {"format": "pt"})
        if split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")
    return [folder / file for file in split.filename_to_tensors]
