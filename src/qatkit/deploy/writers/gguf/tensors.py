"""The tensors of a GGUF file, from a frozen model's."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qatkit.deploy.writers.gguf.packing import packed
from qatkit.deploy.writers.named_layers import NamedLayers
from qatkit.formats.tensor import QuantizedTensor
from qatkit.formats.types import NUMBER_TYPES
from qatkit.targets.decoders import LanguageModel

_FLOATS = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


class Stored(NamedTuple):
    """One tensor of the file.

    Attributes:
        source: with a row for each output, if it is in float.
        heads: how many heads its rows are permuted within, or 0.
        sites: the weighted ops that use it.
    """

    name: str
    source: QuantizedTensor | Tensor
    heads: int = 0
    sites: tuple[str, ...] = ()
    experts: int = 0

    @property
    def type(self) -> str:
        return _FLOATS[self.source.dtype] if isinstance(self.source, Tensor) else self.source.type.upper()

    @property
    def byte_shape(self) -> tuple[int, ...]:
        if isinstance(self.source, Tensor):
            return (*self.source.shape[:-1], self.source.shape[-1] * self.source.element_size())
        blocks, shape, axis = NUMBER_TYPES[self.source.type].blocks, self.source.codes.shape, self.source.groups.axis
        assert blocks is not None and axis is not None
        rows = (self.experts, shape[0] // self.experts) if self.experts else (shape[1 - axis],)
        return *rows, shape[axis] // blocks.span * blocks.stored_bytes

    def data(self) -> Any:
        if isinstance(self.source, Tensor):
            return self._permuted(self.source.detach().cpu().contiguous()).view(torch.uint8).numpy()
        return self._permuted(packed(self.source))

    def values(self) -> Tensor:
        """Return what the model computes with, laid out as in the file."""
        if isinstance(self.source, Tensor):
            return self._permuted(self.source.detach().float().cpu())
        values = self.source.dequantize().detach().cpu()
        return self._permuted(values if self.source.groups.in_rows else values.T)

    def _permuted(self, rows: Any) -> Any:
        if not self.heads:
            return rows
        return rows[np.arange(len(rows)).reshape(self.heads, 2, -1).swapaxes(1, 2).flatten()]


def stored_tensors(layers: NamedLayers, model: LanguageModel) -> list[Stored]:
    stored = {tensor.name: tensor for tensor in _all(layers, model)}
    layers.finish()
    first, last = stored["token_embd.weight"], stored["output.weight"]
    if _is_same(first.source, last.source):
        stored[first.name] = first._replace(sites=first.sites + stored.pop(last.name).sites)
    return list(stored.values())


def _is_same(a: QuantizedTensor | Tensor, b: QuantizedTensor | Tensor) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and a.equal(b)
    # Under an adapter that trains tokens, a tied weight has two quantizers.
    return a.type == b.type and a.codes.equal(b.codes) and (a.name == b.name or a.dequantize().equal(b.dequantize()))


def _all(layers: NamedLayers, model: LanguageModel) -> Iterator[Stored]:
    architecture = model.architecture
    permuted = {"attn_q": model.config.num_attention_heads, "attn_k": model.shared_heads}
    for name, path in model.tensors():
        if name.endswith("_exps"):
            site, stack, _ = layers.take(path)
            assert not isinstance(stack, Tensor)
            experts, parts = len(stack.codes), ("gate", "up") if "gate_up" in name else ("down",)
            rows = torch.arange(stack.codes.shape[:2].numel()).view(experts, len(parts), -1)
            for part, some in zip(parts, rows.unbind(1), strict=True):
                yield Stored(f"{name.replace('gate_up', part)}.weight", stack.rows(some.flatten()), 0, (site,), experts)
            continue
        module: Any = layers.frozen.model.get_submodule(path)
        heads = permuted.get(name.rpartition(".")[2], 0) * architecture.permutes
        if name.endswith("norm"):
            yield Stored(f"{name}.weight", module.weight.float() + architecture.norm_offset)
        else:
            site, weight, _ = layers.take(path)
            if isinstance(weight, Tensor):
                narrow = torch.float16 if weight.shape[1] % 32 else weight.dtype  # As llama-quantize falls back.
                weight = weight.to(torch.float32 if name.endswith(("position_embd", "_inp")) or narrow not in _FLOATS else narrow)
            yield Stored(f"{name}.weight", weight, heads, () if isinstance(weight, Tensor) else (site,))
        if getattr(module, "bias", None) is not None:
            yield Stored(f"{name}.bias", module.bias.float(), heads)
    rope = model.rope()
    if rope.get("rope_type") == "llama3":
        scaled = type(model.module.model.rotary_emb)(model.config).inv_freq.cpu()
        unscaled = rope["rope_theta"] ** -(torch.arange(len(scaled), device="cpu") / len(scaled))
        yield Stored("rope_freqs.weight", (unscaled / scaled).float())
    if rope.get("rope_type") == "longrope":
        for length in ("long", "short"):
            yield Stored(f"rope_factors_{length}.weight", torch.tensor(rope[f"{length}_factor"], dtype=torch.float32))
