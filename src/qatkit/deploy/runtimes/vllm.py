"""Running a compressed-tensors folder in transformers, which stands in for vLLM."""

import contextlib
import copy
import functools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from qatkit.deploy.quiet import silenced
from qatkit.deploy.runtimes.float32 import Float32
from qatkit.deploy.runtimes.runtime import FileRejectedError, LanguageRuntime, LanguageSession, Predictions, Tensors
from qatkit.formats.pieces import row_pieces
from qatkit.support import scratch
from qatkit.support.overriding import overridden

Readers = dict[str, Callable[[], Tensor]]
"""By name, the functions that unpack compressed weights."""

_EXPERT = re.compile(r"(?!mtp\.).*layers\.(\d+)\.(?:\w+\.)?experts\.(\d+)\.(\w+?)[._]((?:weight|bias)\w*)")
# For each projection, its stack in transformers. The gate's rows come before those of the up projection.
_STACKS = dict.fromkeys(("gate_proj", "up_proj", "w1", "w3", "w13"), "gate_up_proj") | dict.fromkeys(
    ("down_proj", "w2"), "down_proj"
)


class TransformersSession(LanguageSession):
    """Weights and layer results go by the paths of their modules, and a stack of experts by its own.

    The weights stay compressed, and compressed-tensors unpacks each one to float32 while its module runs. transformers
    reads only some of vLLM's layouts of experts, so those are taken from the files here.

    Args:
        dtype: the type to load the model in.
        rounded_buffers: by name, buffers that the model rounds to its own type, which FP4 changes. Each takes the
            place of the one that transformers has computed, if that rounds to it.
    """

    def __init__(self, path: Path, tokenizer: Any, dtype: Any = "auto", rounded_buffers: Tensors | None = None) -> None:
        super().__init__(path, tokenizer)
        self._mode, self._quantizes_inputs = Float32(), False
        with silenced():
            self.model, stacks = _load(path, dtype)
        for name, buffer in self.model.named_buffers():
            if (rounded := (rounded_buffers or {}).get(name)) is not None and torch.equal(buffer.to(rounded), rounded):
                buffer.copy_(rounded)
        modules = dict(self.model.named_modules())
        self.layers = {name: module for name, module in modules.items() if _is_layer(module)}
        self._readers: Readers = {}
        for name, layer in self.layers.items():
            if scheme := getattr(layer, "quantization_scheme", None):
                self._readers[name] = functools.partial(_unpacked, dict(layer.named_parameters()), scheme)
                self._unpack_while_running(layer, {"weight": self._readers[name]})
        for name, (scheme, readers) in stacks.items():
            self._readers |= {f"{name}.{attribute}": read for attribute, read in readers.items()}
            self._unpack_while_running(modules[name], readers, scheme and scheme.input_activations)

    def _unpack_while_running(self, module: nn.Module, readers: Readers, expert_inputs: Any = None) -> None:
        def before(*_: Any) -> None:
            for attribute, read in readers.items():
                setattr(module, attribute, nn.Parameter(read(), requires_grad=False))
            if expert_inputs and self._quantizes_inputs:
                self._mode.round_rows = lambda rows, _: _rounded(rows, expert_inputs)

        def after(*_: Any) -> None:
            self._mode.round_rows = None
            for attribute in readers:  # The model may ask for its type or its device.
                setattr(module, attribute, nn.Parameter(torch.empty(0), requires_grad=False))

        module.register_forward_pre_hook(before)
        module.register_forward_hook(after)
        after()

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        yield from ((name, layer.weight) for name, layer in self.layers.items() if name not in self._readers)
        yield from ((name, read()) for name, read in self._readers.items())

    def layer_results(self, tapped: Path, tokens: Tensor) -> Tensors:
        """Hooks show them, so the folder needs no copy."""
        results: Tensors = {}

        def keep(name: str, _: nn.Module, inputs: Any, result: Any) -> None:
            if isinstance(result, Tensor):  # A router returns several.
                results[name] = scratch.copy(result)  # Together they grow with the model's depth.

        hooks = [layer.register_forward_hook(functools.partial(keep, name)) for name, layer in self.layers.items()]
        self.logits(tokens, quantizes_inputs=False)
        for hook in hooks:
            hook.remove()
        return results

    def predict(self, text: str, length: int) -> Predictions:
        tokens = self.row_of(text, length)
        return Predictions(tokens, self.logits(tokens), (tuple(tokens.shape),))

    def logits(self, tokens: Tensor, *, quantizes_inputs: bool = True) -> Tensor:
        self._quantizes_inputs = quantizes_inputs
        for layer in self.layers.values():
            layer.quantization_enabled = quantizes_inputs  # type: ignore[assignment]
        with self._mode, torch.no_grad():
            return self.model(input_ids=tokens, use_cache=False)[0].float()


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or getattr(getattr(module, "weight", None), "ndim", 0) == 2


def _load(path: Path, dtype: Any) -> tuple[Any, dict[str, tuple[Any, Readers]]]:
    """Return the model and, for each module of experts, its scheme if it has one, and the readers of its stacks."""
    import transformers

    kind = getattr(transformers, json.loads((path / "config.json").read_bytes())["architectures"][0])
    config, stacks = kind.config_class.from_pretrained(path), {}
    dtype = config.dtype if dtype == "auto" else dtype
    with torch.device("meta"):
        empty = kind(copy.deepcopy(config))
    tensors = {key: tensor for file in path.glob("*.safetensors") for key, tensor in load_file(file).items()}
    for name, module in empty.named_modules():
        if name.endswith(".experts"):
            scheme = _experts_scheme(config.quantization_config, name)
            stacks[name] = scheme, _take_experts(tensors, name, module, scheme, dtype)
    scales = {key: t for key, t in tensors.items() if key.endswith(".weight_scale") and t.dtype == torch.float32}
    source = {"state_dict": tensors, "config": config} if stacks else {}
    with _without_initializing_packed(empty):
        model, notes = kind.from_pretrained(None if stacks else path, dtype=dtype, output_loading_info=True, **source)
    model.hf_quantizer.compressor.remove_decompression_hook(model)
    _restore_scales(model, scales)
    ignored = [pattern[3:] for pattern in config.quantization_config["ignore"] if pattern.startswith("re:")]
    unused = [key for key in notes["unexpected_keys"] if not any(re.match(pattern, key) for pattern in ignored)]
    missing = [key for key in notes["missing_keys"] if not key.startswith("pooler.")]  # vLLM pools by itself.
    if odd := sorted({*missing, *unused}):
        raise FileRejectedError(odd[0], "is a tensor that transformers lacks, or has no use for")
    return model, stacks


def _restore_scales(model: Any, stored: Tensors) -> None:
    """transformers rounds scales to the model's type, and vLLM keeps them in float32, as the files have them."""
    from transformers.core_model_loading import revert_weight_conversion

    scales = {name: scale for name, scale in model.named_parameters() if name.endswith(".weight_scale")}
    for key, scale in revert_weight_conversion(model, scales).items():
        scale.data = stored.get(key, scale.data)


@contextlib.contextmanager
def _without_initializing_packed(model: Any) -> Iterator[None]:
    """After loading, Mamba-2 and some others try to initialize a child's ``weight``, which a packed layer lacks."""

    def initialize(self: Any, original: Any, module: nn.Module) -> None:
        try:
            original(self, module)
        except AttributeError:
            if not any(hasattr(child, "weight_packed") for child in module.modules()):
                raise

    with contextlib.ExitStack() as stack:
        for kind in {type(module) for module in model.modules() if hasattr(module, "_init_weights")}:
            method = functools.partialmethod(initialize, kind._init_weights)  # noqa: SLF001
            stack.enter_context(overridden(kind, "_init_weights", method))
        yield


def _experts_scheme(settings: dict[str, Any], path: str) -> Any:
    """Return the scheme that vLLM finds for a module of experts, by the name of the first one's first projection."""
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.utils.match import match_name

    def is_among(targets: list[str]) -> bool:
        return any(match_name(f"{path}.0.gate_proj", target) for target in targets)

    groups = [] if is_among(settings["ignore"]) else settings["config_groups"].values()
    return next((QuantizationScheme(**group) for group in groups if is_among(group["targets"])), None)


def _take_experts(tensors: Tensors, path: str, empty: Any, scheme: Any, dtype: Any) -> Readers:
    """Return a reader for each stack of a module. In ``tensors``, stacks that take no memory replace its experts."""
    block = next(part for part in path.split(".") if part.isdigit())
    found: dict[str, Any] = defaultdict(lambda: defaultdict(dict))
    for match in filter(None, map(_EXPERT.fullmatch, list(tensors))):
        if match[1] == block:
            found[_STACKS[match[3]]][int(match[2]), match[3]][match[4]] = tensors.pop(match[0])

    def read(matrices: list[Tensors], shape: torch.Size) -> Tensor:
        rows = torch.empty(shape.numel(), dtype=torch.float32, device="cpu").view(len(matrices), -1)
        for row, matrix in zip(rows, matrices, strict=True):
            row.copy_(_unpacked(matrix, scheme).flatten())
        rows = rows.view(shape[0], -1, shape[1 if getattr(empty, "is_transposed", False) else 2])
        return rows.mT.contiguous() if getattr(empty, "is_transposed", False) else rows

    readers: Readers = {}
    for attribute, by_expert in found.items():
        matrices, shape = [by_expert[key] for key in sorted(by_expert)], getattr(empty, attribute).shape
        readers[attribute] = functools.partial(read, matrices, shape)
        tensors[f"{path}.{attribute}"] = torch.zeros((), dtype=dtype).expand(shape)
        if "bias" in matrices[0]:
            tensors[f"{path}.{attribute}_bias"] = torch.stack([matrix["bias"] for matrix in matrices])
    return readers


def _unpacked(stored: dict[str, Any], scheme: Any) -> Tensor:
    """Return a matrix in float32. compressed-tensors takes several times its memory, and so gets pieces of rows."""
    if scheme is None:
        return stored["weight"].float()
    codes = stored["weight_packed" if "weight_packed" in stored else "weight"]
    height, result = (scheme.weights.block_structure or [1])[0], None
    width = codes.shape[1] * codes.element_size() * 8 // scheme.weights.num_bits
    for some in row_pieces((len(codes), width), multiple=height):
        assert isinstance(some, slice)
        piece = stored | {name: stored[name][some] for name in ("weight", "weight_packed") if name in stored}
        piece["weight_scale"] = stored["weight_scale"][some.start // height : some.stop // height]
        if "weight_shape" in stored:  # The decoder has to see that of the file, less the other pieces' rows.
            piece["weight_shape"] = stored["weight_shape"].detach().clone()
            piece["weight_shape"][0] -= len(codes) - len(codes[some])
        values = _decompressed(piece, scheme)
        result = values.new_empty((len(codes), values.shape[1])) if result is None else result
        result[some] = values
    assert result is not None
    return result


def _decompressed(stored: dict[str, Any], scheme: Any) -> Tensor:
    from compressed_tensors.compressors import BaseCompressor

    stored = {name: tensor.detach() for name, tensor in stored.items()}
    if scheme.weights.type == "int" or scheme.weights.num_bits == 8:  # The result gets the type of such scales.
        stored["weight_scale"] = stored["weight_scale"].float()
    if scheme.format == "pack-quantized" and "weight_shape" not in stored:
        rows, words = stored["weight_packed"].shape
        stored["weight_shape"] = torch.tensor([rows, words * 32 // scheme.weights.num_bits])
    return BaseCompressor.get_value_from_registry(scheme.format).decompress(stored, scheme)["weight"].float()


def _rounded(rows: Tensor, format: Any) -> Tensor:
    """Return rows that compressed-tensors has quantized, each with its own scale."""
    from compressed_tensors.quantization import fake_quantize
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    return fake_quantize(rows, *compute_dynamic_scales_and_zp(rows, format, None), format)


class Transformers(LanguageRuntime):
    name, stands_in, session = "transformers", True, TransformersSession
    rounds_blocks, has_tokenizer = False, False
    # It divides a token's peak by 127.5, and vLLM and training by 127, so layers are compared with inputs in float.
    shows_quantized_inputs = False
    extra, modules = "vllm", ("compressed_tensors",)

    def version(self) -> str:
        return " with ".join(f"{name} {metadata.version(name)}" for name in ("transformers", "compressed-tensors"))


RUNTIME = Transformers()
