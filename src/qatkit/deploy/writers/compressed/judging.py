"""Whether a folder is the model, as transformers loads it. vLLM itself is not run."""

import importlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.result import ExportResult
from qatkit.deploy.verify.predictions import AsFile, in_float32, refusal, require_layers, sample_tokens, scored
from qatkit.deploy.writers.named_layers import NamedLayer
from qatkit.deploy.writers.tracing import quietly
from qatkit.recording.calls import Call, kind_of
from qatkit.support.errors import explained
from qatkit.targets.decoders import plain_path
from qatkit.targets.vllm import language_model

_LENGTH = 88
_MXFP4 = "inputs in FP4, to which vLLM rounds those of MXFP4 layers on Blackwell GPUs, unlike NVFP4's"
_INT8 = "Blackwell GPUs, on which vLLM fails on int8 activations; there, use the recipe 'fp8'"


def library() -> Any:
    with explained("this needs compressed-tensors; run pip install 'qatkit[vllm]'", (ImportError,)):
        return importlib.import_module("compressed_tensors")


class _Float32(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return in_float32(Call(func, kind_of(func), args, kwargs or {}), Call.run)


def _loaded(result: ExportResult, folder: Path, kind: str, dtype: torch.dtype) -> Any:
    import transformers

    with explained("transformers could not load the exported model"), quietly():
        model, notes = getattr(transformers, kind).from_pretrained(folder, dtype=dtype, output_loading_info=True)
        model.hf_quantizer.compressor.decompress_model(model)
    if odd := sorted({*notes["missing_keys"], *notes["unexpected_keys"]}):
        raise refusal(result, odd[0], f"transformers lacks {odd[0]}, or has no use for it")
    return model


def _run(
    model: Any, tokens: Tensor, layers: dict[str, NamedLayer], *, rounds: bool
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the logits, and each layer's result by site."""
    found, hooks = dict[str, Tensor](), []
    for path, layer in layers.items():
        (module := model.get_submodule(path)).quantization_enabled = rounds
        hooks.append(module.register_forward_hook(lambda _, x, y, site=layer.site: found.update({site: y})))
    with _Float32():
        logits = model(input_ids=tokens, use_cache=False).logits
    for hook in hooks:
        hook.remove()
    return logits.float(), found


def judged(
    result: ExportResult, frozen: FrozenModel, folder: Path, layers: dict[str, NamedLayer], tokenizer: Any
) -> ExportResult:
    import transformers

    module, _, kind = language_model(frozen.model)
    model = _loaded(result, folder, kind, next(iter(layers.values())).weight.dtype)  # type: ignore[union-attr]
    for path, layer in layers.items():
        theirs = model.get_submodule(path).weight
        ours = layer.weight if isinstance(layer.weight, Tensor) else layer.weight.dequantize()
        if not torch.equal(theirs, ours.to(theirs)):
            raise refusal(result, layer.site, f"the weight of {path} reads back with other values")
    rounded = {
        f"{plain_path(name.rpartition('.')[0])}.embed_scale": buffer
        for name, buffer in module.named_buffers()
        if name.endswith("embed_scale")
    }
    for name, buffer in model.named_buffers():  # Gemma rounds this factor to the model's type, which FP4 changes.
        if name in rounded and torch.equal(buffer.to(rounded[name]), rounded[name]):
            buffer.copy_(rounded[name])
    tokens = sample_tokens(tokenizer, min(_LENGTH, model.config.max_position_embeddings))
    result = replace(
        result,
        runtime=f"transformers {transformers.__version__} with compressed-tensors {library().__version__}",
        stand_in="transformers",
        read_back=f"all {len(layers)} matrices, bit for bit",
        compared_layers=tuple(layer.name for layer in frozen.layers.values()),
        uncompared_layers=tuple(frozen.float_layers),
        untried=(_MXFP4,) * any(layer.weight.type == "mxfp4" for layer in frozen.layers.values())
        + (_INT8,) * any(layer.input is not None and layer.weight.is_integer for layer in layers.values()),  # type: ignore[union-attr]
        compared_shapes=({"input_ids": tuple(tokens.shape)},),
    )
    # It divides a token's peak by 127.5, and vLLM and training by 127, so layers are compared with inputs in float.
    found, results = _run(model, tokens, layers, rounds=False)
    require_layers(result, AsFile(frozen, planned=False, theirs=results), tokens)
    expected = unrounded = AsFile(frozen, planned=False).logits(tokens)
    if frozen.activations:
        found, expected = _run(model, tokens, layers, rounds=True)[0], AsFile(frozen).logits(tokens)
    return scored(result, expected, found, unrounded)
