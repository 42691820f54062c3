"""The writer of the folder. It names its tensors as the model's checkpoints do, and vLLM builds the graph itself."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.writers import safetensors_folder
from qatkit.deploy.writers.compressed import carried, names, schemes
from qatkit.deploy.writers.named_layers import NamedLayer, NamedLayers
from qatkit.deploy.writers.writer import WeightWriter, naming_a_full_disk
from qatkit.deploy.writers.written import StoredWeight, Tap, TappedFile, WrittenWeights
from qatkit.formats.pieces import in_pieces
from qatkit.formats.tensor import QuantizedTensor
from qatkit.models.adapters import tensor_of
from qatkit.quantizers.block_quantizer import BlockQuantizer
from qatkit.support.errors import QuantizationError
from qatkit.support.folders import CARD_BYTES
from qatkit.targets import generating
from qatkit.targets.decoders import LanguageModel, plain_path

Layers = dict[str, NamedLayer]

_MXFP4 = "inputs in FP4, to which vLLM rounds those of MXFP4 layers on Blackwell GPUs, unlike NVFP4's"
_INT8 = "Blackwell GPUs, on which vLLM fails on int8 activations; there, use the recipe 'fp8'"
_MARLIN = "serve this folder with --moe-backend marlin, since vLLM's other kernels misread its experts' order of rows"
_ONLY_VLLM = "load this folder only with vLLM, since transformers by itself misreads its experts"
_DRAFT = "the folder lacks the draft layers for speculative decoding, since the source has them only quantized"
# What transformers takes for granted in these models, and vLLM has to read in the config.
_SETTINGS = {"deepseek_v3": {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}}


class CompressedWriter(WeightWriter):
    description = "a folder for vLLM"

    def write_weights(self, layers: NamedLayers, model: LanguageModel, tokenizer: Any, path: Path) -> WrittenWeights:
        module, empty = model.module, safetensors_folder.empty_model(model)
        if getattr(module, "pooler", False) is None:  # An encoder that was built without one.
            empty.pooler = None
        held, stacks = _take_all(layers, model, empty)
        checkpoint = names.CheckpointNames(empty)
        tensors, is_tied = _tensors(layers.frozen, module, checkpoint, held | stacks)
        drafts, warnings = carried.draft_tensors(model), []
        if any(tensor.element_size() == 1 or not tensor.is_floating_point() for tensor in drafts.values()):
            drafts, warnings = {}, [_DRAFT]
        ignored = [names.part_pattern(part) for part in carried.draft_parts(model.config) if drafts]
        ignored += [names.part_pattern("pooler")] * (getattr(module, "pooler", False) is None)  # transformers adds one.
        settings = _settings(layers.frozen, model, empty, held, stacks, ignored)
        # transformers unpacks FP4 to bfloat16, whatever type the rest has.
        dtype = torch.bfloat16 if "fp4" in json.dumps(settings) else module.get_input_embeddings().weight.dtype
        config: dict[str, Any] = {"dtype": str(dtype).removeprefix("torch."), "architectures": [model.class_name]}
        config |= _SETTINGS.get(model.model_type, {}) | ({} if is_tied is None else {"tie_word_embeddings": is_tied})
        safetensors_folder.save(tensors | drafts, path)
        with naming_a_full_disk(path):
            generating.save(module, tokenizer, path, quantization_config=settings, **config)
            warnings += carried.copy_processing(model, path)
        taps = layers.by_index({layer.site: Tap(name) for name, layer in held.items()})
        return WrittenWeights(
            sorted(path.glob("*.safetensors")),
            {"input_ids": ("batch", "sequence")},
            outputs=("logits",) if "logits" in layers.frozen.outputs else ("last_hidden_state",),
            types={"input_ids": "int64"},
            warnings=warnings + _expert_warnings(checkpoint, tensors, settings),
            tapped=functools.partial(TappedFile, path, taps),
            tokenizer=tokenizer,
            longest_run=getattr(model.config, "max_position_embeddings", 1 << 20),
            stored={name: _stored(layer) for name, layer in (held | stacks).items()},
            runtime_options=_loading_options(module),
            untried=_untried(held),
        )

    def most_other_bytes(self, model: nn.Module, quantized: list[Tensor], floats: list[Tensor]) -> int:
        """A matrix becomes at most four tensors. A scale per channel takes two bytes more than a block's."""
        matrices = sum(2 * len(weight) if weight.dim() == 3 else 1 for weight in quantized)
        headers = (4 * matrices + len(floats)) * safetensors_folder.ENTRY_BYTES + CARD_BYTES
        return headers + sum(2 * weight.shape[:-1].numel() for weight in quantized) + sum(t.nbytes for t in floats)


def _take_all(layers: NamedLayers, model: LanguageModel, empty: nn.Module) -> tuple[Layers, Layers]:
    """Return the layers that text reaches, and the quantized stacks of experts, by their paths."""
    prefix, held = model.prefix, {}
    for name, part in empty.named_modules():
        is_needed = isinstance(part, nn.Linear | nn.Embedding) and model.is_in_block(prefix + name)
        if is_needed or (prefix + name in layers.left and _is_layer(part)):
            held[name] = layers.take(prefix + name)
        elif _is_experts(part):  # Run one by one in float, they look like a layer.
            layers.left.pop(prefix + name, None)
    stacks = {name: layers.take(prefix + name) for name, _ in empty.named_parameters() if prefix + name in layers.left}
    layers.finish()
    return held, stacks


def _is_layer(module: nn.Module) -> bool:
    """A router counts too, which vLLM may take for a linear layer."""
    return isinstance(weight := getattr(module, "weight", None), Tensor) and weight.dim() == 2


def _is_experts(module: nn.Module) -> bool:
    return isinstance(getattr(module, "down_proj", None), Tensor)


def _stored(layer: NamedLayer) -> StoredWeight:
    weight = layer.weight
    if isinstance(weight, Tensor):
        return StoredWeight(functools.partial(in_pieces, weight), is_matrix=weight.dim() == 2)
    return StoredWeight(functools.partial(_values, weight), (layer.site,), weight.codes.dim() == 2)


def _values(weight: QuantizedTensor) -> Iterator[Tensor]:
    """Yield them in the model's own order, in which a stack may have its matrices transposed."""
    if weight.codes.dim() == 2 or weight.groups.axis == 2:
        return (piece.dequantize() for piece in weight.pieces())
    height = weight.codes.shape[2]
    return (weight.rows(slice(i * height, (i + 1) * height)).dequantize().t() for i in range(len(weight.codes)))


def _loading_options(module: Any) -> dict[str, Any]:
    """Gemma rounds the factor on its embedding to the model's type, so transformers has to be told that factor."""
    rounded = {
        f"{plain_path(name.rpartition('.')[0])}.embed_scale": buffer
        for name, buffer in module.named_buffers()
        if name.endswith("embed_scale")
    }
    return {"dtype": module.get_input_embeddings().weight.dtype, "rounded_buffers": rounded}


def _untried(layers: Layers) -> tuple[str, ...]:
    quantized = [(weight, input) for _, weight, input in layers.values() if not isinstance(weight, Tensor)]
    has_mxfp4 = any(weight.type == "mxfp4" for weight, _ in quantized)
    has_int8_inputs = any(input is not None and weight.is_integer for weight, input in quantized)
    return (_MXFP4,) * has_mxfp4 + (_INT8,) * has_int8_inputs


def _expert_warnings(checkpoint: names.CheckpointNames, tensors: dict[str, Tensor], settings: Any) -> list[str]:
    """transformers reads single experts with one scheme for all of them, and overlooks NVFP4's tensor scale."""
    layouts = [group["format"] for group in settings["config_groups"].values() if group["targets"][0].startswith("re:")]
    layouts += ["float"] * any("experts" in name and name.startswith("re:") for name in settings["ignore"])
    is_read = (
        len(layouts) == 1 and (layouts == ["float"]) != checkpoint.has_single_experts and "nvfp4" not in layouts[0]
    )
    return [_ONLY_VLLM] * bool(layouts and not is_read) + [_MARLIN] * any(".w13_" in key for key in tensors)


def _tensors(
    frozen: FrozenModel, module: Any, checkpoint: names.CheckpointNames, layers: Layers
) -> tuple[dict[str, Tensor], bool | None]:
    """Return the tensors by their names in the folder, and whether the head, if any, is the embedding and left out."""
    found, empty = dict[str, Tensor](), checkpoint.empty
    for key in empty.state_dict():
        path, _, attribute = key.rpartition(".")
        layer = layers.get(path if attribute == "weight" else key)
        if layer is None and key.removesuffix("_bias") in layers:
            name = "w2_bias" if attribute == "down_proj_bias" else "w13_bias"
            biases = tensor_of(module.get_submodule(path), attribute)
            found |= {f"{path}.{expert}.{name}": bias.clone() for expert, bias in enumerate(biases)}
        elif layer is None:
            found[key] = tensor_of(module.get_submodule(path), attribute)
        elif isinstance(weight := layer.weight, Tensor):
            found[key] = weight
        else:
            quantizer = frozen.engine.quantizers[weight.name]
            assert isinstance(quantizer, BlockQuantizer)
            tensor_scale, own = quantizer.tensor_scale(), dict[str, Tensor]()
            for start, matrix in checkpoint.matrices(key, weight) if key in layers else [(f"{path}.", weight)]:
                stored = schemes.tensors(matrix, layer.input, tensor_scale)
                if start.endswith("_"):  # vLLM would take gpt-oss's weight_shape for a stack.
                    stored.pop("weight_shape", None)
                own |= {start + name: tensor for name, tensor in stored.items()}
            found |= frozen.set_aside(own)
    keys = {part: f"{path}.weight" for path, part in empty.named_modules()}
    head, is_tied = keys.get(empty.get_output_embeddings()), None
    if head and (is_tied := found[head].data_ptr() == found[keys[empty.get_input_embeddings()]].data_ptr()):
        del found[head]
    return checkpoint.renamed({key: tensor.detach() for key, tensor in found.items()}), is_tied


def _settings(
    frozen: FrozenModel, model: LanguageModel, empty: nn.Module, layers: Layers, stacks: Layers, ignored: list[str]
) -> dict[str, Any]:
    """Return the quantization config. It ignores what is in float, and the ``ignored`` patterns."""
    found: dict[str, Any] = {}
    for path, part in empty.named_modules():
        if _is_experts(part):
            both = [stacks.get(f"{path}.{name}") for name in ("gate_up_proj", "down_proj")]
            found[names.experts_pattern(path)] = _shared_scheme(both, f"all the experts of {path}")
        elif _is_layer(part) and not isinstance(part, nn.Embedding):
            parent, _, name = path.rpartition(".")
            group = next((group for group in frozen.target.fuses if name in group), ())
            joined = [path, *(other for each in group if (other := f"{parent}.{each}") in layers and each != name)]
            scheme = _shared_scheme([layers.get(each) for each in joined], " and ".join(joined))
            found[path if path in layers else _unreached(path, model.blocks)] = scheme
    if not any(found.values()):
        raise QuantizationError("every quantizer is disabled, so there is nothing to compress; use save_pretrained")
    in_float = [name for name, scheme in found.items() if scheme is None]
    return names.quantization_config({name: scheme for name, scheme in found.items() if scheme}, in_float + ignored)


def _shared_scheme(layers: list[NamedLayer | None], what: str) -> dict[str, Any] | None:
    """Return that of layers which vLLM joins, or None for float. A quantizer may be disabled since ``prepare``."""
    first, *others = (
        None if layer is None or isinstance(layer.weight, Tensor) else schemes.scheme(layer.weight, layer.input)
        for layer in layers
    )
    lacks_inputs = len(layers) > 1 and any(_is_fp8_stack_alone(layer) for layer in layers if layer)
    if lacks_inputs or any(other != first for other in others):
        raise QuantizationError(f"vllm runs {what} as one matrix; enable all their quantizers or none")
    return first


def _is_fp8_stack_alone(layer: NamedLayer) -> bool:
    weight = layer.weight
    return not isinstance(weight, Tensor) and weight.codes.dim() == 3 and weight.type == "e4m3" and not layer.input


def _unreached(path: str, blocks: str) -> str:
    """Return the pattern for the tower that holds a layer. vLLM has its own names for the layers in there."""
    *holders, _ = path.split(".")
    tower = next((part for part in holders if part not in blocks.split(".")), None)
    return path if tower is None else names.part_pattern(tower)


WRITER = CompressedWriter()
