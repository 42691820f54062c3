"""The writer of the folder. It holds a text model in its own float type, and mlx_lm builds the graph itself."""

import functools
import json
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.deploy.mlx.config import config_of, length_limits
from qatkit.deploy.mlx.runtime import AS_HEAD, RUNTIME
from qatkit.deploy.mlx.tensors import Entry, entries
from qatkit.deploy.writers import safetensors_folder
from qatkit.deploy.writers.named_layers import NamedLayers, is_same_weight
from qatkit.deploy.writers.writer import WeightWriter, naming_a_full_disk
from qatkit.deploy.writers.written import StoredWeight, Tap, TappedFile, WrittenWeights
from qatkit.support.errors import QuantizationError
from qatkit.support.folders import CARD_BYTES
from qatkit.targets import generating
from qatkit.targets.decoders import LanguageModel
from qatkit.targets.matching import find_language_model
from qatkit.targets.mlx import FAMILIES, MLX

_EMBEDDINGS, _HEADS = ("embed_tokens", "embed_in", "embeddings"), ("lm_head", "embed_out")
_FORMAT_KEYS = ("group_size", "bits", "mode")
_ONLY_TEXT = "mlx_lm runs only text, so the folder lacks the model's other towers, and takes no images or sounds"


class MlxWriter(WeightWriter):
    description = "a folder for MLX"

    def write_weights(self, layers: NamedLayers, model: LanguageModel, tokenizer: Any, path: Path) -> WrittenWeights:
        found, dtype = list(entries(layers, model)), _dtype(model)
        taps = {entry.site: Tap(entry.layer) for entry in found if _shows_result(entry)}
        embedding, head = (_entry_of(found, ends) for ends in (_EMBEDDINGS, _HEADS))
        if is_tied := _is_tied(model, embedding, head):
            found = [entry for entry in found if entry is not head]
            taps |= {head.site: Tap(embedding.layer + AS_HEAD)} if head.site else {}
        settings = {"dtype": str(dtype).removeprefix("torch."), "tie_word_embeddings": is_tied}
        config = config_of(model, quantization=_quantization(found), **settings)
        waiting = (layers.frozen.set_aside(entry.stored(dtype)) for entry in found)
        files = safetensors_folder.save({name: t for tensors in waiting for name, t in tensors.items()}, path)
        with naming_a_full_disk(path):
            generating.save(model.module, tokenizer, path)
            (path / "config.json").write_text(json.dumps(config, indent=2, ensure_ascii=False), encoding="utf-8")
        limits = length_limits(model)
        return WrittenWeights(
            files,
            {"input_ids": ("batch", "sequence")},
            outputs=("logits",),
            types={"input_ids": "int64"},
            warnings=[*limits.values(), *[_ONLY_TEXT] * bool(model.other_parameters())],
            tapped=functools.partial(TappedFile, path, layers.by_index(taps)),
            tokenizer=tokenizer,
            longest_run=min([RUNTIME.sample_length, *limits]),
            stored={entry.name: _stored(entry, dtype) for entry in found},
            runtime_options={"unrounded": {entry.name: entry.floats(torch.float32) for entry in found if entry.offset}},
            embedding_gain_type=torch.bfloat16 if model.model_type == "gemma3_text" else torch.float32,
        )

    def most_other_bytes(self, model: nn.Module, quantized: list[Tensor], floats: list[Tensor]) -> int:
        """A weight becomes at most six tensors, and a float one two. A few vectors are widened to float32."""
        left_out = find_language_model(model, MLX).other_parameters()
        floats = [tensor for tensor in floats if tensor not in left_out]
        count = sum(3 * (weight.dim() - 1) for weight in quantized) + 2 * len(floats)
        values = sum(4 * tensor.numel() if tensor.dim() == 1 else tensor.nbytes for tensor in floats)
        return count * safetensors_folder.ENTRY_BYTES + values + CARD_BYTES


def _stored(entry: Entry, dtype: torch.dtype) -> StoredWeight:
    rank = (entry.source if isinstance(entry.source, Tensor) else entry.source.codes).dim()
    return StoredWeight(functools.partial(entry.values, dtype), (entry.site,) * bool(entry.site), rank == 2)


def _entry_of(found: list[Entry], layers: tuple[str, ...]) -> Entry:
    return next(entry for entry in found if entry.name.endswith(tuple(f"{layer}.weight" for layer in layers)))


def _dtype(model: LanguageModel) -> torch.dtype:
    """Return the type of most of the weights. MLX would widen the whole model for a single tensor of another."""
    counts = Counter[torch.dtype]()
    for name, parameter in model.module.named_parameters():
        counts[parameter.dtype] += parameter.numel() * (parameter.dim() > 1 and "qatkit." not in name)
    dtype = counts.most_common(1)[0][0]
    return dtype if dtype in (torch.bfloat16, torch.float16) else torch.float32


def _shows_result(entry: Entry) -> bool:
    """Whether one layer of mlx_lm's computes all that a quantized site does."""
    return not isinstance(entry.source, Tensor) and entry.source.codes.dim() == 2 and entry.rows == slice(None)


def _is_tied(model: LanguageModel, embedding: Entry, head: Entry) -> bool:
    """Whether the folder leaves out the head, which it can if that has the embedding's very values."""
    wanted, first, last = FAMILIES[model.model_type].head, embedding.source, head.source
    quantizers = {weight.name for weight in (first, last) if not isinstance(weight, Tensor)}
    is_same = len(quantizers) < 2 and is_same_weight(first, last)
    if wanted == "tied" and not is_same:
        raise QuantizationError(
            f"mlx_lm uses the embedding of {model.model_type} as its head too, and this model's two differ; give both "
            "the same rule or skip both, and put no adapter on either"
        )
    return is_same and wanted != "apart"


def _quantization(found: list[Entry]) -> dict[str, Any]:
    """Return the most common format, and each layer's that has another."""
    weights = {entry.layer: entry.source for entry in found if not isinstance(entry.source, Tensor)}
    if not weights:
        raise QuantizationError("every quantizer is disabled, so there is nothing to pack; use save_pretrained")
    formats = {layer: (w.groups.block, w.bits, "affine" if w.is_integer else w.type) for layer, w in weights.items()}
    usual = Counter(formats.values()).most_common(1)[0][0]
    others = {layer: dict(zip(_FORMAT_KEYS, own, strict=True)) for layer, own in formats.items() if own != usual}
    return dict(zip(_FORMAT_KEYS, usual, strict=True)) | others


WRITER = MlxWriter()
