"""The tensors of a GGUF file, from a frozen model's."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qatkit.deploy.writers.gguf.packing import packed
from qatkit.deploy.writers.named_layers import NamedLayer, NamedLayers, is_same_weight
from qatkit.formats.pieces import row_pieces
from qatkit.formats.tensor import QuantizedTensor
from qatkit.formats.types import NUMBER_TYPES
from qatkit.support.errors import QuantizationError, warn
from qatkit.targets.decoders import LanguageModel
from qatkit.targets.gguf import mix
from qatkit.targets.gguf.header import FLOATS
from qatkit.targets.gguf.origins import Layout, Origin, Part

_FLOAT_NAMES = {dtype: name for name, dtype in FLOATS.items()}
_STILL = 1e30  # A frequency that is divided by this does not turn.


class Stored(NamedTuple):
    """One tensor of the file. Its values are made only when they are asked for.

    Attributes:
        sources: the model's tensor for each part of the origin.
        type: ggml's, in capitals.
        sites: the weighted ops that use it.
    """

    origin: Origin
    sources: tuple[QuantizedTensor | Tensor, ...]
    type: str
    sites: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.origin.name

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.origin.shape
        return (*shape[:-2], shape[-1], shape[-2]) if self.origin.transposes else shape

    def data(self) -> Iterator[Any]:
        """Yield its bytes, a few rows at a time."""
        if self.type in FLOATS:
            for piece in self._arranged():
                yield piece.to(FLOATS[self.type]).contiguous().view(torch.uint8).numpy()
            return
        blocks, columns = NUMBER_TYPES[self.type.lower()].blocks, self.origin.columns
        assert blocks is not None
        for rows in map(packed, self._pieces()):
            order = slice(None) if columns is None else (columns[:: blocks.span] // blocks.span).numpy()
            yield np.ascontiguousarray(rows.reshape(len(rows), -1, blocks.stored_bytes)[:, order])

    def values(self) -> Iterator[Tensor]:
        """Yield what the model computes with, in the file's order and rounded as there."""
        return (piece.to(FLOATS.get(self.type, torch.float32)).float() for piece in self._arranged())

    def _arranged(self) -> Iterator[Tensor]:
        pieces = ((piece if isinstance(piece, Tensor) else piece.dequantize()).cpu() for piece in self._pieces())
        if self.origin.transposes:
            yield self.origin.arranged(list(pieces)).flatten()
        else:
            yield from (self.origin.changed(piece).flatten() for piece in pieces)

    def _pieces(self) -> Iterator[Any]:
        for part, source in zip(self.origin.parts, self.sources, strict=True):
            if isinstance(source, Tensor):
                matrix = part._replace(rows=None).of(source, self.origin.width)
                yield from (matrix[some] for some in row_pieces(matrix.shape, part.rows))
            else:
                yield from source.pieces(part.rows)


def stored_tensors(
    layers: NamedLayers, model: LanguageModel, layout: Layout, dtype: torch.dtype | None
) -> list[Stored]:
    """Return the tensors that come from the model. Those in float get ``dtype``, or else keep their type."""
    parts = {part.path: part for origin in layout.origins for part in origin.parts}
    found = {path: _take(layers, model, part) for path, part in parts.items()}
    stored = {
        origin.name: _stored(origin, [found[part.path] for part in origin.parts], dtype) for origin in layout.origins
    }
    if model.template is not None:
        return list(stored.values())
    # A float layer outside the text model, such as a vision tower's, is not for this file.
    blocks = f"{model.prefix}{model.blocks}."
    layers.left = {p: layer for p, layer in layers.left.items() if p.startswith(blocks) or _is_quantized(layer)}
    layers.finish()
    first, last = stored["token_embd.weight"], stored.get("output.weight")
    if last and model.architecture.head != "own" and is_same_weight(first.sources[0], last.sources[0]):
        stored[first.name] = first._replace(sites=first.sites + stored.pop(last.name).sites)
    elif last and model.architecture.head == "tied":
        raise QuantizationError(
            f"llama.cpp takes the head of {model.architecture.name} from the embedding; tie the two, and give them "
            "one format"
        )
    return [*stored.values(), *(_constant(name, values) for name, values in _rope_factors(model))]


def _take(layers: NamedLayers, model: LanguageModel, part: Part) -> NamedLayer:
    """Return a part's tensor with its codes or, in float, as the model holds it but with any adapter merged."""
    module, tensor = part.path.rpartition(".")[0], model.tensor(part.path)
    if not part.path.endswith(".weight") and tensor.dim() < 3:
        return NamedLayer("", tensor)
    # A stack goes by its own path. In float, a product with one of its matrices may go by that of its module.
    own, of_module = layers.left.pop(part.path, None), layers.left.pop(module, None)
    if (layer := own or of_module) and _is_quantized(layer):
        return layer
    if layer and any(hasattr(model.holder(part.path), inner) for inner in ("base_layer", "token_adapter")):
        assert isinstance(layer.weight, Tensor)
        tensor = layer.weight.mT if part.turned else layer.weight
    return NamedLayer("", tensor)


def _is_quantized(layer: NamedLayer) -> bool:
    return not isinstance(layer.weight, Tensor)


def _stored(origin: Origin, layers: list[NamedLayer], dtype: torch.dtype | None) -> Stored:
    sources = tuple(layer.weight for layer in layers)
    sites = tuple(dict.fromkeys(layer.site for layer in layers if layer.site))
    types = {_FLOAT_NAMES.get(x.dtype, "F32") if isinstance(x, Tensor) else x.type.upper() for x in sources}
    if sites and len(types) > 1:
        warn(f"{origin.name} joins layers of different types, so it is stored in float32; treat them all alike")
    if len(types) > 1 or (not sites and mix.is_float32(origin)):
        return Stored(origin, sources, "F32", sites)
    if not sites and (dtype or origin.width % 32):  # llama-quantize falls back to float16.
        return Stored(origin, sources, _FLOAT_NAMES[dtype or torch.float16])
    return Stored(origin, sources, types.pop(), sites)


def _constant(name: str, values: Tensor) -> Stored:
    return Stored(Origin(name, tuple(values.shape), 1, (Part(""),)), (values,), "F32")


def _rope_factors(model: LanguageModel) -> Iterator[tuple[str, Tensor]]:
    """Yield what llama.cpp divides the plain frequencies by, for the kinds of rope that it has no formula for."""
    rope = model.rope()
    if model.rope_type() in ("llama3", "proportional"):
        exact = type(model.rotary)(model.config)
        scaled = getattr(exact, "inv_freq" if hasattr(exact, "inv_freq") else "full_attention_inv_freq").cpu()
        unscaled = rope["rope_theta"] ** -(torch.arange(len(scaled), device="cpu") / len(scaled))
        yield "rope_freqs.weight", (unscaled / scaled).float().clamp_max(_STILL)
    if model.rope_type() == "longrope":
        for length in ("long", "short"):
            yield f"rope_factors_{length}.weight", torch.tensor(rope[f"{length}_factor"], dtype=torch.float32)
