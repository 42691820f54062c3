"""Running a compressed-tensors folder in transformers, which stands in for vLLM."""

import functools
import json
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qatkit.deploy.quiet import silenced
from qatkit.deploy.runtimes.runtime import FileRejectedError, LanguageRuntime, LanguageSession, Predictions, Tensors
from qatkit.recording.calls import Call, kind_of
from qatkit.recording.inputs import Inputs


def in_float32(call: Call, run: Callable[[Call], Any]) -> Any:
    """Run one op of a model that is stored in 16 bits."""
    if call.kind in ("layer_norm", "rms_norm", "linear", "addmm"):
        original = call.func  # The operands stay as they are until then, since a site is known by its weight.
        call.func = lambda *args, **kwargs: Inputs(args, kwargs).map(Tensor.float).call(original)
    result = run(call)
    return result.float() if call.kind == "embedding" else result


class _Float32(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return in_float32(Call(func, kind_of(func), args, kwargs or {}), Call.run)


class TransformersSession(LanguageSession):
    """Weights and layer results go by the paths of their modules.

    Args:
        dtype: the type to load the model in.
        rounded_buffers: by name, buffers that the model rounds to its own type, which FP4 changes. Each takes the
            place of the one that transformers has computed, if that rounds to it.
    """

    def __init__(self, path: Path, tokenizer: Any, dtype: Any = "auto", rounded_buffers: Tensors | None = None) -> None:
        import transformers

        super().__init__(path, tokenizer)
        kind = getattr(transformers, json.loads((path / "config.json").read_bytes())["architectures"][0])
        with silenced():
            self.model, notes = kind.from_pretrained(path, dtype=dtype, output_loading_info=True)
            self.model.hf_quantizer.compressor.decompress_model(self.model)
        if odd := sorted({*notes["missing_keys"], *notes["unexpected_keys"]}):
            raise FileRejectedError(odd[0], "is a tensor that transformers lacks, or has no use for")
        for name, buffer in self.model.named_buffers():
            if (rounded := (rounded_buffers or {}).get(name)) is not None and torch.equal(buffer.to(rounded), rounded):
                buffer.copy_(rounded)
        modules = self.model.named_modules()
        self.layers = {name: module for name, module in modules if isinstance(module, nn.Linear | nn.Embedding)}

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, layer.weight) for name, layer in self.layers.items())

    def layer_results(self, tapped: Path, tokens: Tensor) -> Tensors:
        """Hooks show them, so the folder needs no copy."""
        results: Tensors = {}

        def keep(name: str, _: nn.Module, inputs: Any, result: Tensor) -> None:
            results[name] = result

        hooks = [layer.register_forward_hook(functools.partial(keep, name)) for name, layer in self.layers.items()]
        self._logits(tokens, quantizes_inputs=False)
        for hook in hooks:
            hook.remove()
        return results

    def predict(self, text: str, length: int) -> Predictions:
        tokens = self.row_of(text, length)
        return Predictions(tokens, self._logits(tokens, quantizes_inputs=True), (tuple(tokens.shape),))

    def _logits(self, tokens: Tensor, *, quantizes_inputs: bool) -> Tensor:
        for layer in self.layers.values():
            layer.quantization_enabled = quantizes_inputs and _has_quantized_input(layer)  # type: ignore[assignment]
        with _Float32():
            return self.model(input_ids=tokens, use_cache=False).logits.float()


def _has_quantized_input(layer: nn.Module) -> bool:
    return getattr(getattr(layer, "quantization_scheme", None), "input_activations", None) is not None


class Transformers(LanguageRuntime):
    name, stands_in, session = "transformers", True, TransformersSession
    rounds_blocks, has_tokenizer = False, False
    # It divides a token's peak by 127.5, and vLLM and training by 127, so layers are compared with inputs in float.
    shows_quantized_inputs = False
    extra, modules = "vllm", ("compressed_tensors",)

    def version(self) -> str:
        return " with ".join(f"{name} {metadata.version(name)}" for name in ("transformers", "compressed-tensors"))


RUNTIME = Transformers()
