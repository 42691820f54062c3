"""Whether a folder is the model: layer by layer in ONNX Runtime, and end to end in onnxruntime-genai."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from torch import Tensor

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.result import ExportResult
from qatkit.deploy.runtimes import genai, ort
from qatkit.deploy.verify.predictions import (
    AWKWARD,
    PROSE,
    AsFile,
    marked_texts,
    other_token,
    require_layers,
    sample_tokens,
    scored,
    warn,
)
from qatkit.deploy.writers.genai.layers import Tap
from qatkit.support.errors import explained, first_line
from qatkit.targets.genai import NAME, language_model

_PROMPT, _STEPS = 80, 8


def _layer_results(path: Path, taps: dict[str, Tap], tokens: Tensor, prompt: int) -> dict[str, Tensor]:
    """Run a copy of the graph that returns each layer's result, and does not round the inputs of weights in blocks."""
    graph = (model := onnx.load(path, format="protobuf", load_external_data=False)).graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 1
    for name in {tap.value for tap in taps.values()} - {"logits"}:
        graph.output.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    shapes = {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in graph.input[2:]}
    cache = {name: np.zeros((1, *shape[1:]), np.float32) for name, shape in shapes.items()}
    (copy := path.with_name("tapped.onnx")).write_bytes(model.SerializeToString())
    found = genai.graph_outputs(ort.load(copy, exact=True), cache, tokens, prompt)
    copy.unlink()
    return {site: found[tap.value][..., tap.columns] for site, tap in taps.items()}


def _tokenizer_fault(model: Any, tokenizer: Any, marked: dict[str, str]) -> str | None:
    try:
        theirs = genai.library().Tokenizer(model)
        for where, text in {"on plain text": PROSE + AWKWARD, **marked}.items():
            adds = where not in marked  # A chat has its first token from the template.
            theirs.update_options(add_special_tokens=str(adds).lower())
            wanted = tokenizer(text, add_special_tokens=adds, verbose=False).input_ids
            if at := other_token(tokenizer, wanted, theirs.encode(text).tolist()):
                return f"gives other token ids than the tokenizer {where}, at {at}"
    except RuntimeError as error:
        return f"can't load this tokenizer ({first_line(error)})"
    return None


def judged(result: ExportResult, frozen: FrozenModel, path: Path, taps: dict[str, Tap], tokenizer: Any) -> ExportResult:
    decoder = language_model(frozen.model)
    length = min(_PROMPT + _STEPS, decoder.config.max_position_embeddings - 1)
    # At this length LongRoPE changes its angles, which leaves a cache stale. The steps must not cross it.
    turn = decoder.longrope_switch or 0
    length = turn if length - _STEPS <= turn < length else length
    tokens, prompt = sample_tokens(tokenizer, length), max(length - _STEPS, 1)
    sites = tuple(layer.name for layer in frozen.layers.values())
    result = replace(
        result,
        runtime=f"{NAME} {genai.library().__version__}",
        compared_layers=sites,
        uncompared_layers=tuple(frozen.float_layers),
        compared_shapes=tuple({"input_ids": piece.shape} for piece in genai.pieces(tokens, prompt)),
    )
    require_layers(result, AsFile(frozen, theirs=_layer_results(path, taps, tokens, prompt)), tokens)
    with explained(f"{NAME} could not run the exported model"):
        model = genai.load(path.parent)
        found = genai.logits(model, tokens, prompt)
    if fault := _tokenizer_fault(model, tokenizer, marked_texts(decoder.module, tokenizer)):
        warn(f"{NAME} {fault}; give it ids from transformers' tokenizer")
    del model
    result = replace(result, same_token_ids=not fault)
    otherwise = AsFile(frozen, planned=False, blockwise=True).logits(tokens)
    return scored(result, AsFile(frozen).logits(tokens), found, otherwise)
