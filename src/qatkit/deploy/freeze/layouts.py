"""The graphs of a model of transformers, under the names by which optimum finds them in a folder.

An encoder-decoder has three, so that its encoder runs once and its decoder keeps keys and values.
"""

import contextlib
import hashlib
import inspect
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qatkit.deploy.freeze import signature
from qatkit.deploy.metrics import snr
from qatkit.models.pretrained import base_model, cache_keyword, pretrained_in
from qatkit.recording.inputs import as_inputs
from qatkit.run.engine import find_engine
from qatkit.snapshots import device_of, evaluating
from qatkit.support.errors import QuantizationError, explained
from qatkit.support.torch_internals import assume

WHOLE = "model.onnx"
ENCODER, DECODER, WITH_PAST = "encoder_model.onnx", "decoder_model.onnx", "decoder_with_past_model.onnx"
SHARED_DATA = f"{ENCODER}_data"  # optimum downloads a file of this name with the encoder.
_SIDES, _PARTS = ("decoder", "encoder"), ("key", "value")
_LABELS = ("labels", "start_positions", "end_positions")
_PAST, _NEW = 3, 2  # Tokens in the example.
_ALIGNMENT = 64


class GraphSource(NamedTuple):
    """What one graph is traced from, and the name of its file in a folder."""

    file: str
    module: nn.Module
    example: Any
    dynamic_shapes: Any = None


class SharedData:
    """One file of weights for several graphs. It holds equal tensors once."""

    def __init__(self, path: Path) -> None:
        self.path, self._offsets = path, dict[bytes, int]()
        path.write_bytes(b"")

    def offset_of(self, data: bytes) -> int:
        if (key := hashlib.sha256(data).digest()) not in self._offsets:
            with self.path.open("ab") as file:
                self._offsets[key] = file.tell()
                file.writelines((data, bytes(-len(data) % _ALIGNMENT)))
        return self._offsets[key]


def is_encoder_decoder(model: nn.Module) -> bool:
    inner = pretrained_in(model)
    is_itself = inner is not None and base_model(model) is inner
    return is_itself and inner.config.is_encoder_decoder and inner.can_generate()


def wants_folder(model: nn.Module, path: Any) -> bool:
    if not isinstance(path, str | os.PathLike) or pretrained_in(model) is None:
        return False
    if Path(path).suffix.lower() == ".onnx" or Path(path).is_file():
        return False
    return is_encoder_decoder(model) or Path(path).is_dir() or os.fspath(path).endswith(("/", os.sep))


class Encoder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return {"last_hidden_state": self.model.get_encoder()(**inputs)[0]}


class Decoder(Encoder):
    """Takes the encoder's result, or else ``past_key_values.i.{decoder,encoder}.{key,value}``."""

    def forward(self, input_ids: Tensor, **inputs: Tensor) -> dict[str, Tensor]:  # type: ignore[override]
        from transformers import cache_utils, modeling_outputs

        caches = [cache_utils.DynamicCache() for _ in _SIDES]
        layers = range(sum(name.endswith("decoder.key") for name in inputs))
        for side, cache in zip(_SIDES, caches, strict=True):
            for index in layers:
                pair = [inputs[f"past_key_values.{index}.{side}.{part}"] for part in _PARTS]
                cache.update(*pair, index)
                cache.layers[index].keys, cache.layers[index].values = pair  # Not copies.
                for x in pair:
                    assume(x.shape[0] == input_ids.shape[0])
                    assume(x.shape[2] == cache.layers[0].keys.shape[2])
        # With a cache, only its shape is read.
        hidden = caches[1].layers[0].keys[:, 0, :, :1] if layers else inputs["encoder_hidden_states"]
        result = self.model(
            encoder_outputs=modeling_outputs.BaseModelOutput(hidden),
            attention_mask=inputs.get("encoder_attention_mask"),
            decoder_input_ids=input_ids,
            use_cache=True,
            **{cache_keyword(self.model): cache_utils.EncoderDecoderCache(*caches)},
        )
        return {"logits": result.logits} | {
            f"present.{index}.{side}.{part}": x
            for index in range(len(caches[0].layers))
            for side, cache in zip(_SIDES[: 1 if layers else 2], caches, strict=False)
            for part, x in zip(_PARTS, (cache.layers[index].keys, cache.layers[index].values), strict=True)
        }


def as_past(outputs: dict[str, Any]) -> dict[str, Any]:
    return {name.replace("present", "past_key_values"): x for name, x in outputs.items() if name != "logits"}


def _whole(model: nn.Module, example_inputs: Any, dynamic_shapes: Any) -> GraphSource:
    """The graph has to take all that a tokenizer gives, since optimum drops the rest without a word, and no labels."""
    inner, example = pretrained_in(model), as_inputs(example_inputs)
    if base_model(model) is not inner:
        return GraphSource(WHOLE, model, example_inputs, dynamic_shapes)
    names = list(inspect.signature(type(inner).forward).parameters)[1:]
    given = dict(zip(names, example.args, strict=False)) | example.kwargs
    wanted = {name: x for name, x in given.items() if x is not None and name not in _LABELS}
    if (ids := given.get("input_ids")) is not None:
        kinds = {"token_type_ids": torch.zeros_like(ids)} if getattr(inner.config, "type_vocab_size", 0) > 1 else {}
        usual = {"attention_mask": torch.ones_like(ids), **kinds}
        wanted |= {name: x for name, x in usual.items() if name in names and name not in wanted}
    if dynamic_shapes is not None and (differing := wanted.keys() ^ given.keys()):
        raise QuantizationError(f"a folder takes a tokenizer's inputs and no others, so add or remove {min(differing)}")
    return GraphSource(WHOLE, model, wanted, dynamic_shapes)


def graphs(model: nn.Module, example_inputs: Any, dynamic_shapes: Any = None) -> list[GraphSource]:
    if not is_encoder_decoder(model):
        return [_whole(model, example_inputs, dynamic_shapes)]
    if dynamic_shapes is not None:
        raise QuantizationError(
            "optimum's layout sets the dynamic axes of an encoder-decoder; leave dynamic_shapes out"
        )
    inner, device = pretrained_in(model), device_of(model)
    given = {name: x.to(device) for name, x in signature.named_inputs(model, as_inputs(example_inputs))}
    if (main := inner.main_input_name) not in given:
        raise QuantizationError(f"example_inputs has no {main}, which the encoder takes")
    rows = [0, min(1, len(given[main]) - 1)]
    source, mask = {main: given[main][rows]}, {}
    if main == "input_ids":
        source["attention_mask"] = given.get("attention_mask", torch.ones_like(given[main]))[rows]
        mask["encoder_attention_mask"] = source["attention_mask"]
    else:
        source[main] = source[main].to(inner.dtype)
    ids = given.get("decoder_input_ids", given.get("labels", torch.tensor([[0, 1]] * 2, device=device)))
    ids = ids[rows].clamp_min(0).repeat(1, _PAST + _NEW)[:, : _PAST + _NEW]
    encoder, decoder = Encoder(model), Decoder(model)
    with (
        evaluating(model),
        explained(f"{type(inner).__name__} can't be split into an encoder and a decoder with a cache"),
    ):
        hidden = encoder(**source)["last_hidden_state"]
        first = {"input_ids": ids[:, :_PAST], "encoder_hidden_states": hidden, **mask}
        later = {"input_ids": ids[:, _PAST:], **mask, **as_past(decoder(**first))}
        _check_cache(decoder, first, later, source)
    auto = torch.export.Dim.AUTO
    axes = [{name: {0: auto, x.dim() // 2: auto} for name, x in inputs.items()} for inputs in (first, later)]
    return [
        GraphSource(ENCODER, encoder, source),
        GraphSource(DECODER, decoder, first, axes[0]),
        GraphSource(WITH_PAST, decoder, later, axes[1]),
    ]


def _check_cache(
    decoder: Decoder, first: dict[str, Tensor], later: dict[str, Tensor], source: dict[str, Tensor]
) -> None:
    """Require that, in float, the three graphs in turn give what one forward does."""
    model, engine = decoder.model, find_engine(decoder)
    with contextlib.nullcontext() if engine is None else engine.running(None):
        start = decoder(**first | {"encoder_hidden_states": Encoder(model)(**source)["last_hidden_state"]})
        found = decoder(**later | as_past(start))["logits"]
        ids = torch.cat([first["input_ids"], later["input_ids"]], 1)
        expected = model(**source, decoder_input_ids=ids, use_cache=False).logits[:, _PAST:]
    if snr([expected], [found]) < (60 if found.element_size() > 2 else 20):
        raise QuantizationError("the model gives other logits with a cache than without; export it as one .onnx file")
