"""A text model's tensors under the names and in the layouts that mlx_lm holds them in."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from qatkit.deploy.writers.named_layers import NamedLayers
from qatkit.deploy.writers.safetensors_folder import empty_model
from qatkit.formats.pieces import in_pieces
from qatkit.formats.tensor import QuantizedTensor
from qatkit.formats.types import e2m1_codes, e8m0_codes
from qatkit.models.adapters import tensor_of
from qatkit.targets.decoders import LanguageModel
from qatkit.targets.mlx import FAMILIES

_WIDE = ("A_log", "e_score_correction_bias")  # mlx_lm computes with these in float32, and narrows the result itself.
_OFFSET_NORMS = re.compile(r"(layernorm|model\.norm|[qk]_norm)\.weight$")
_EXPERTS = re.compile(r"experts\.(gate_up|down)_proj(_bias)?$")


class Entry(NamedTuple):
    """One parameter of mlx_lm's model.

    Attributes:
        source: a float tensor in mlx_lm's layout, or a quantized weight in the model's.
        site: that of the quantized op.
        rows: the outputs that it holds, if mlx_lm has two layers for one of the model's.
        offset: what mlx_lm wants added to a norm's weight.
        is_wide: whether it is stored in float32, whatever type the model has.
    """

    name: str
    source: QuantizedTensor | Tensor
    site: str = ""
    rows: slice = slice(None)
    offset: int = 0
    is_wide: bool = False

    @property
    def layer(self) -> str:
        return self.name.rpartition(".")[0]

    def floats(self, dtype: torch.dtype) -> Tensor:
        """Return a tensor in float as a model of this type has it."""
        assert isinstance(self.source, Tensor)
        values = self.source.detach().float() + self.offset if self.offset else self.source.detach()
        return values.to(torch.float32 if self.is_wide else dtype)

    def values(self, dtype: torch.dtype) -> Iterator[Tensor]:
        """Yield what it stands for in a model of this type, in pieces."""
        if isinstance(self.source, QuantizedTensor):
            return (piece.dequantize() for piece in self.source.pieces(self._order().flatten()))
        return in_pieces(self.floats(dtype))

    def stored(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return its tensors in the file."""
        if not isinstance(self.source, QuantizedTensor):
            return {self.name: self.floats(dtype).contiguous()}
        order = self._order()
        pieces = [_parts(piece, dtype) for piece in self.source.pieces(order.flatten())]
        parts = {part: torch.cat([piece[part] for piece in pieces]).unflatten(0, order.shape) for part in pieces[0]}
        parts["weight"] = parts["weight"].view(torch.uint32)
        return {f"{self.layer}.{part}": tensor for part, tensor in parts.items()}

    def _order(self) -> Tensor:
        """Return the indices of its rows among the source's, with an axis for any experts."""
        assert isinstance(self.source, QuantizedTensor)
        rows = torch.arange(self.source.matrix_shape[0], device="cpu")
        return rows.view(*self.source.codes.shape[:-2], -1)[..., self.rows]


def _parts(rows: QuantizedTensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """Scales and biases have so few bits that every float type holds them."""
    assert rows.blocks is not None
    codes, (scales, biases) = rows.codes.cpu(), rows.blocks.to("cpu").per_block()
    if biases is None:
        return {"weight": _packed(e2m1_codes(codes), 4), "scales": e8m0_codes(scales)}
    return {"weight": _packed(codes, rows.bits), "scales": scales.to(dtype), "biases": biases.to(dtype)}


def _packed(codes: Tensor, bits: int) -> Tensor:
    """Return each row as one little-endian stream of bits. Eight codes at a time fill a whole number of bytes."""
    eights = codes.unflatten(-1, (-1, 8))
    words = functools.reduce(torch.bitwise_or, (eights[..., place].long() << bits * place for place in range(8)))
    stream = words.contiguous().unsqueeze(-1).view(torch.uint8)[..., :bits]
    return stream.contiguous().flatten(-2)


def entries(layers: NamedLayers, model: LanguageModel) -> Iterator[Entry]:
    """Yield those of the text model and of its head. Anything else, such as a vision tower, is left out."""
    family, empty, prefix = FAMILIES[model.model_type], empty_model(model), model.prefix
    for start, name in zip(model.text_paths, ("model", "lm_head"), strict=True):
        part = start.removeprefix(prefix).removesuffix(".")
        for key in empty.get_submodule(part).state_dict():
            path, _, attribute = f"{part}.{key}".rpartition(".")
            layer = layers.left.pop(prefix + (path if attribute == "weight" else f"{path}.{attribute}"), None)
            if layer is None:
                entry = Entry(f"{name}.{key}", tensor_of(model.module.get_submodule(path), attribute))
            else:
                entry = Entry(f"{name}.{key}", layer.weight, "" if isinstance(layer.weight, Tensor) else layer.site)
            for laid_out in _laid_out(entry, model):
                renamed = laid_out.name
                for pattern, replacement in family.names.items():
                    renamed = re.sub(pattern, replacement, renamed)
                yield laid_out._replace(name=renamed)
    layers.finish(model.text_paths)


def _laid_out(entry: Entry, model: LanguageModel) -> list[Entry]:
    family, name, source = FAMILIES[model.model_type], entry.name, entry.source
    if found := _EXPERTS.search(name):
        name = f"{name[: found.start()]}switch_mlp.{found[1]}_proj.{'bias' if found[2] else 'weight'}"
        interleaved = model.architecture.interleaves_experts  # Such experts also have a column for each output.
        is_turned = interleaved and not found[2]
        entry = entry._replace(name=name, source=source.mT if isinstance(source, Tensor) and is_turned else source)
        return _gate_and_up(entry, interleaved) if found[1] == "gate_up" else [entry]
    if ".shared_mlp." in name and not model.config.num_local_experts:  # Granite's, where it is the only network.
        name = name.replace("shared_mlp.input_linear", "mlp.gate_up_proj")
        entry = entry._replace(name=name.replace("shared_mlp.output_linear", "mlp.down_proj"))
        return _gate_and_up(entry, False) if "gate_up" in name else [entry]
    if isinstance(source, Tensor) and source.dim() == 3:  # A convolution has its channels last.
        return [entry._replace(source=source.mT)]
    # MLX widens everything after a norm whose weight is wider than its input.
    widens = family.overflows and "norm" in name and isinstance(source, Tensor) and source.dtype == torch.float16
    offset = int(family.offset_norms and bool(_OFFSET_NORMS.search(name)))
    return [entry._replace(offset=offset, is_wide=widens or name.endswith(_WIDE))]


def _gate_and_up(entry: Entry, interleaved: bool) -> list[Entry]:
    source = entry.source
    if isinstance(source, Tensor):
        axis = source.dim() - (1 if entry.name.endswith("bias") else 2)
        halves = source.unflatten(axis, (-1, 2) if interleaved else (2, -1)).unbind(axis + interleaved)
        both = [entry._replace(source=half) for half in halves]
    else:
        half = source.codes.shape[-2] // 2
        cuts = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
        both = [entry._replace(rows=rows) for rows in cuts]
    return [part._replace(name=entry.name.replace("gate_up", n)) for part, n in zip(both, ("gate", "up"), strict=True)]
