"""The writer of the folder. It names its tensors as transformers does, and vLLM builds the graph itself."""

import copy
import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.result import ExportResult
from qatkit.deploy.verify.predictions import naming_a_full_disk, warn_of_rowless_tokens
from qatkit.deploy.writers.compressed import judging, schemes
from qatkit.deploy.writers.named_layers import NamedLayer, NamedLayers
from qatkit.deploy.writers.writer import Writer, Written
from qatkit.quantizers.block_quantizer import BlockQuantizer
from qatkit.support.errors import QuantizationError
from qatkit.targets import generating
from qatkit.targets.vllm import language_model

_HOLDER = "a folder for vLLM"


@dataclass
class CompressedFolder(Written):
    """``layers`` are by their paths in the folder."""

    layers: dict[str, NamedLayer] = field(default_factory=dict)
    tokenizer: Any = None


class CompressedWriter(Writer):
    traces = False
    stand_in = "transformers"

    def require_runtime(self) -> None:
        judging.library()

    def check(self, model: nn.Module, tokenizer: Any) -> None:
        generating.fitting_tokenizer(language_model(model)[0], tokenizer, _HOLDER)

    def write(self, frozen: FrozenModel, path: Path) -> CompressedFolder:
        import huggingface_hub
        import transformers

        module, inside, kind = language_model(frozen.model)
        tokenizer = generating.fitting_tokenizer(module, frozen.tokenizer, _HOLDER)
        warn_of_rowless_tokens(module, tokenizer)
        with torch.device("meta"):
            empty = getattr(transformers, kind)(copy.deepcopy(module.config))
        named, prefix = NamedLayers(frozen), f"{inside}." * bool(inside)
        kinds = torch.nn.Linear | torch.nn.Embedding
        layers = {name: named.take(prefix + name) for name, part in empty.named_modules() if isinstance(part, kinds)}
        named.finish()
        _check_joined(frozen, layers)
        tensors, is_tied = _tensors(frozen, module, empty, layers)
        ignored = [
            n
            for n, layer in layers.items()
            if isinstance(layer.weight, Tensor) and isinstance(empty.get_submodule(n), torch.nn.Linear)
        ]
        settings = _settings(layers, ignored)
        # transformers unpacks FP4 to bfloat16, whatever type the rest has.
        dtype = torch.bfloat16 if "fp4" in json.dumps(settings) else module.get_input_embeddings().weight.dtype
        config = {"dtype": str(dtype).removeprefix("torch."), "tie_word_embeddings": is_tied, "architectures": [kind]}
        with naming_a_full_disk(path, sum(tensor.nbytes for tensor in tensors.values())):
            huggingface_hub.save_torch_state_dict(tensors, path)
            generating.save(module, tokenizer, path, quantization_config=settings, **config)
        files = sorted(path.glob("*.safetensors"))
        inputs: Any = {"input_ids": ("batch", "sequence")}
        return CompressedFolder(
            files, inputs, outputs=("logits",), types={"input_ids": "int64"}, layers=layers, tokenizer=tokenizer
        )

    def judged(self, result: ExportResult, frozen: FrozenModel, written: CompressedFolder) -> ExportResult:
        return judging.judged(result, frozen, written.files[0].parent, written.layers, written.tokenizer)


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
