"""The writer of the folder. It names its tensors as transformers does, and vLLM builds the graph itself."""

import copy
import functools
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.writers.compressed import schemes
from qatkit.deploy.writers.named_layers import NamedLayer, NamedLayers
from qatkit.deploy.writers.writer import WeightWriter, naming_a_full_disk
from qatkit.deploy.writers.written import StoredWeight, Tap, TappedFile, WrittenWeights
from qatkit.quantizers.block_quantizer import BlockQuantizer
from qatkit.support.errors import QuantizationError
from qatkit.targets import generating
from qatkit.targets.decoders import LanguageModel, plain_path

_ENTRY_BYTES = 192  # An upper bound for one tensor in the header of a safetensors file.
_MXFP4 = "inputs in FP4, to which vLLM rounds those of MXFP4 layers on Blackwell GPUs, unlike NVFP4's"
_INT8 = "Blackwell GPUs, on which vLLM fails on int8 activations; there, use the recipe 'fp8'"


class CompressedWriter(WeightWriter):
    description = "a folder for vLLM"

    def write_weights(self, layers: NamedLayers, model: LanguageModel, tokenizer: Any, path: Path) -> WrittenWeights:
        import huggingface_hub
        import transformers

        module, prefix = model.module, f"{model.path}." * bool(model.path)
        with torch.device("meta"):
            empty = getattr(transformers, model.class_name)(copy.deepcopy(module.config))
        parts = {name: part for name, part in empty.named_modules() if isinstance(part, nn.Linear | nn.Embedding)}
        held = {name: layers.take(prefix + name) for name in parts}
        layers.finish()
        _check_joined(layers.frozen, held)
        tensors, is_tied = _tensors(layers.frozen, module, empty, held)
        ignored = [n for n, part in parts.items() if isinstance(part, nn.Linear) and isinstance(held[n].weight, Tensor)]
        settings = _settings(held, ignored)
        # transformers unpacks FP4 to bfloat16, whatever type the rest has.
        dtype = torch.bfloat16 if "fp4" in json.dumps(settings) else module.get_input_embeddings().weight.dtype
        config = {"dtype": str(dtype).removeprefix("torch."), "tie_word_embeddings": is_tied}
        with naming_a_full_disk(path, sum(tensor.nbytes for tensor in tensors.values())):
            huggingface_hub.save_torch_state_dict(tensors, path)
            generating.save(
                module, tokenizer, path, quantization_config=settings, **config, architectures=[model.class_name]
            )
        taps = layers.by_index({layer.site: Tap(name) for name, layer in held.items()})
        return WrittenWeights(
            sorted(path.glob("*.safetensors")),
            {"input_ids": ("batch", "sequence")},
            outputs=("logits",),
            types={"input_ids": "int64"},
            tapped=functools.partial(TappedFile, path, taps),
            tokenizer=tokenizer,
            longest_run=model.config.max_position_embeddings,
            stored={name: _stored(layer) for name, layer in held.items()},
            runtime_options=_loading_options(module, held),
            untried=_untried(held),
        )

    def most_other_bytes(self, model: nn.Module, quantized: list[Tensor], floats: list[Tensor]) -> int:
        """A weight becomes at most four tensors. A scale per channel takes two bytes more than a block's."""
        entries = 4 * len(quantized) + len(floats)
        return entries * _ENTRY_BYTES + sum(2 * len(weight) for weight in quantized) + sum(t.nbytes for t in floats)


def _stored(layer: NamedLayer) -> StoredWeight:
    weight = layer.weight
    return StoredWeight(weight.detach) if isinstance(weight, Tensor) else StoredWeight(weight.dequantize, (layer.site,))


def _loading_options(module: nn.Module, layers: dict[str, NamedLayer]) -> dict[str, Any]:
    """Gemma rounds the factor on its embedding to the model's type, so transformers has to be told that factor."""
    rounded = {
        f"{plain_path(name.rpartition('.')[0])}.embed_scale": buffer
        for name, buffer in module.named_buffers()
        if name.endswith("embed_scale")
    }
    return {"dtype": next(iter(layers.values())).weight.dtype, "rounded_buffers": rounded}  # type: ignore[union-attr]


def _untried(layers: dict[str, NamedLayer]) -> tuple[str, ...]:
    quantized = [(weight, input) for _, weight, input in layers.values() if not isinstance(weight, Tensor)]
    has_mxfp4 = any(weight.type == "mxfp4" for weight, _ in quantized)
    has_int8_inputs = any(input is not None and weight.is_integer for weight, input in quantized)
    return (_MXFP4,) * has_mxfp4 + (_INT8,) * has_int8_inputs


def _check_joined(frozen: FrozenModel, layers: dict[str, NamedLayer]) -> None:
    """A quantizer may have been disabled since ``prepare``."""
    for path, layer in layers.items():
        parent, _, name = path.rpartition(".")
        for other in next((names for names in frozen.target.fuses if name in names), ()):
            sibling = layers.get(f"{parent}.{other}", layer)
            if (type(sibling.weight), sibling.input is None) != (type(layer.weight), layer.input is None):
                raise QuantizationError(
                    f"vllm runs {path} and {other} as one matrix; enable the quantizers of both or neither"
                )


def _tensors(
    frozen: FrozenModel, module: Any, empty: Any, layers: dict[str, NamedLayer]
) -> tuple[dict[str, Tensor], bool]:
    """Return the tensors by name, and whether the head is the embedding and so is left out."""
    found: dict[str, Tensor] = {}
    for key in empty.state_dict():
        path, _, attribute = key.rpartition(".")
        if attribute != "weight" or path not in layers:
            found[key] = getattr(module.get_submodule(path), attribute)
        elif isinstance(weight := layers[path].weight, Tensor):
            found[key] = weight
        else:
            quantizer = frozen.engine.quantizers[weight.name]
            assert isinstance(quantizer, BlockQuantizer)
            stored = schemes.tensors(weight, layers[path].input, quantizer.tensor_scale())
            found |= {f"{path}.{name}": tensor for name, tensor in stored.items()}
    if is_tied := found["lm_head.weight"].data_ptr() == found["model.embed_tokens.weight"].data_ptr():
        del found["lm_head.weight"]
    return {key: tensor.detach().cpu().contiguous() for key, tensor in found.items()}, is_tied


def _settings(layers: dict[str, NamedLayer], ignored: list[str]) -> dict[str, Any]:
    targets = defaultdict(list)
    for path, (_, weight, input) in layers.items():
        if not isinstance(weight, Tensor):
            targets[json.dumps(schemes.scheme(weight, input))].append(path)
    if not targets:
        raise QuantizationError("every quantizer is disabled, so there is nothing to compress; use save_pretrained")
    groups = [
        {"targets": paths if len(targets) > 1 else ["Linear"]} | json.loads(text) for text, paths in targets.items()
    ]
    layouts = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "ignore": ignored,
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
    }


WRITER = CompressedWriter()
