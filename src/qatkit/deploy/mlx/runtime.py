"""Reading a folder back, and running it in mlx_lm where that is installed."""

import contextlib
import functools
import importlib
import importlib.util
import json
import os
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from qatkit.deploy.quiet import silenced
from qatkit.deploy.runtimes.runtime import (
    FileRejectedError,
    LanguageRuntime,
    LanguageSession,
    Predictions,
    Tensors,
    as_generated,
    steps_per_second,
)
from qatkit.formats.pieces import row_pieces
from qatkit.formats.types import E2M1
from qatkit.kernels.cpu import memory
from qatkit.support import scratch
from qatkit.support.errors import explained
from qatkit.support.overriding import overridden

AS_HEAD = ":as_linear"  # After an embedding's path, this names its result as the output head.
_CACHED_STEPS = 4  # The last tokens of a text are run one by one, so that the cache is tried too.
_NARROW_TOKENS = 4  # The first token of a text usually has the greatest activations.


class MlxSession(LanguageSession):
    """Weights go by their names in the folder, and layer results by the paths of mlx_lm's modules.

    The model runs in float32, as the one that it is compared with does.

    Args:
        unrounded: by name, float32 values that the folder has only in 16 bits. Each takes the place of the stored
            tensor, if it rounds to that.
    """

    def __init__(self, path: Path, tokenizer: Any, unrounded: Tensors | None = None) -> None:
        super().__init__(path, tokenizer)
        self.unrounded, self.runs = unrounded or {}, dict[tuple[int, ...], tuple[Tensor, Tensors]]()

    @functools.cached_property
    def loaded(self) -> tuple[Any, Any]:
        with explained("mlx_lm could not load the exported model"), silenced():
            return libraries()[1].load(str(self.path), lazy=True)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        settings = json.loads((self.path / "config.json").read_bytes())["quantization"]
        stored = {name: t for file in self.path.glob("model*.safetensors") for name, t in load_file(file).items()}
        for name, tensor in stored.items():
            if tensor.dtype != torch.uint32:
                yield name, tensor
                continue
            layer = name.removesuffix(".weight")
            words, scales = tensor.flatten(0, -2), stored[f"{layer}.scales"].flatten(0, -2)
            own, biases = settings.get(layer, settings), stored.get(f"{layer}.biases")
            for some in row_pieces((len(words), scales.shape[1] * own["group_size"])):
                own_biases = None if biases is None else biases.flatten(0, -2)[some]
                yield name, _dequantized(words[some], scales[some], own_biases, own)

    def token_ids(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self.loaded[1].encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def layer_results(self, tapped: Path, tokens: Tensor) -> Tensors:
        """The model's own modules show them, so the folder needs no copy."""
        return self._run(tokens)[1]

    def predict(self, text: str, length: int) -> Predictions:
        tokens = self.row_of(text, length)
        calls = tuple(tuple(piece.shape) for piece in as_generated(tokens, _CACHED_STEPS))
        return Predictions(tokens, self._run(tokens)[0], calls)

    def logits(self, tokens: Tensor) -> Tensor:
        """This runs in the folder's own float type, as a user's program does."""
        mx = libraries()[0]
        with _uncompiled():
            return _tensor(self.loaded[0](mx.array(tokens.numpy())).astype(mx.float32))

    def _run(self, tokens: Tensor) -> tuple[Tensor, Tensors]:
        """Return the logits and the layers' results. MLX is slow without a GPU, so one run gives both."""
        if (key := tuple(tokens[0].tolist())) not in self.runs:
            (mx, mlx_lm), model = libraries(), self.loaded[0]
            self._check_range(model, tokens)
            self._widen(model)
            cache, logits = mlx_lm.models.cache.make_prompt_cache(model), []
            with _watching(model) as results, _uncompiled():
                for piece in as_generated(tokens, _CACHED_STEPS):
                    with self._releasing(model, mx.float32):
                        logits.append(_tensor(model(mx.array(piece.numpy()), cache=cache)))
            joined = {name: scratch.copy(torch.cat(results.pop(name), 1)) for name in list(results)}
            self.runs[key] = torch.cat(logits, 1), joined
            mx.clear_cache()
        return self.runs[key]

    def _check_range(self, model: Any, tokens: Tensor) -> None:
        """Raise if a model in float16 overflows, which a run in float32 would not show."""
        mx, tokens = libraries()[0], tokens[:, :_NARROW_TOKENS]
        with _uncompiled():
            if model(mx.array(tokens.numpy())).dtype != mx.float16:  # MLX computes them only if they are read.
                return
            with self._releasing(model):
                if not mx.isfinite(model(mx.array(tokens.numpy()))).all():
                    raise FileRejectedError("the model", "overflows in float16; load it in bfloat16 or in float32")

    def _releasing(self, model: Any, dtype: Any = None) -> contextlib.AbstractContextManager[None]:
        """MLX reads an array when it is needed, and then keeps it. So a layer that has run gets unread ones."""
        mx, mlx_lm = libraries()
        with silenced():
            unread = mlx_lm.utils.load_model(self.path, lazy=True)[0]
        if dtype is not None:
            unread.set_dtype(dtype)
        spares = {path: layer.parameters() for path, layer in unread.named_modules() if "scales" in layer}

        def release(layer: Any, path: str, _: str, result: Any) -> Any:
            mx.eval(result)
            layer.update(spares.pop(path, {}))
            memory.trim()  # The results that are kept lie between the freed weights, whose holes would add up.
            return result

        return _following({path: layer for path, layer in model.named_modules() if path in spares}, release)

    def _widen(self, model: Any) -> None:
        mx, stored = libraries()[0], dict(importlib.import_module("mlx.utils").tree_flatten(model.parameters()))
        exact = {name: mx.array(values.numpy(force=True)) for name, values in self.unrounded.items()}
        same = [(name, x) for name, x in exact.items() if mx.array_equal(x.astype(stored[name].dtype), stored[name])]
        model.load_weights(same, strict=False)
        model.set_dtype(mx.float32)


class Mlx(LanguageRuntime):
    name, session = "mlx_lm", MlxSession
    sample_length, rounds_blocks = 24, False
    token_advice = (
        ": it takes the tokenizer from AutoTokenizer, which for some types of model, such as qwen2, splits text by "
        "their usual rules whatever tokenizer.json says. For the model's own ids, give it those in place of a text"
    )

    def missing_programs(self) -> str | None:
        return None if installed() else "on macOS or Linux, run pip install 'qatkit[mlx]'"

    def version(self) -> str:
        return " with ".join(f"{name} {metadata.version(name)}" for name in ("mlx-lm", "mlx"))

    def tokens_per_second(self, path: Path, count: int) -> float | None:
        """MLX's kernels for the CPU say nothing about its speed on a Mac."""
        if not installed() or (mx := libraries()[0]).default_device() == mx.cpu:
            return None
        model = MlxSession(path, None).loaded[0]
        steps = importlib.import_module("mlx_lm.generate").generate_step(mx.array([3]), model, max_tokens=count + 1)
        next(steps)
        return steps_per_second(steps)


def installed() -> bool:
    return all(importlib.util.find_spec(name) for name in ("mlx", "mlx_lm"))


@functools.cache
def libraries() -> tuple[Any, Any]:
    """Return ``mlx.core`` and ``mlx_lm``, whose import would lower this process's limit on open files for good."""
    with explained("MLX does not load; run pip install 'qatkit[mlx]'"), silenced():
        import resource  # Windows has neither this nor MLX.

        with overridden(resource, "setrlimit", lambda *_: None):
            return importlib.import_module("mlx.core"), importlib.import_module("mlx_lm")


def _tensor(array: Any) -> Tensor:
    return torch.from_numpy(np.array(array))


def _dequantized(words: Tensor, scales: Tensor, biases: Tensor | None, format: dict[str, Any]) -> Tensor:
    """Decode a weight with MLX, or else as MLX would. MXFP4 has no biases."""
    group, bits = format["group_size"], format["bits"]
    if installed():
        mx, grid = libraries()[0], (scales,) if biases is None else (scales.float(), biases.float())
        arrays = (mx.array(part.numpy()) for part in (words, *grid))
        return _tensor(mx.dequantize(*arrays, group_size=group, bits=bits, mode=format["mode"], dtype=mx.float32))
    stream = np.unpackbits(words.numpy().view(np.uint8), bitorder="little").reshape(-1, bits)
    codes = torch.from_numpy(np.packbits(stream, axis=1, bitorder="little")).view(*scales.shape, group)
    if biases is None:
        levels = torch.tensor([*E2M1, *(-level for level in E2M1)], device="cpu")
        return (levels[codes.int()] * (scales.float() - 127).exp2().unsqueeze(-1)).flatten(-2)
    return (codes * scales.float().unsqueeze(-1) + biases.float().unsqueeze(-1)).flatten(-2)


@contextlib.contextmanager
def _watching(model: Any) -> Iterator[dict[str, list[Tensor]]]:
    """Gather what each quantized layer returns."""
    nn, results = importlib.import_module("mlx.nn"), dict[str, list[Tensor]]()

    def watch(_: Any, path: str, method: str, result: Any) -> Any:
        result = result.astype(libraries()[0].float32)  # An embedding in MXFP4 gives bfloat16.
        results.setdefault(path + AS_HEAD * (method == "as_linear"), []).append(scratch.copy(_tensor(result)))
        return result

    kinds = nn.QuantizedLinear | nn.QuantizedEmbedding
    with _following({path: layer for path, layer in model.named_modules() if isinstance(layer, kinds)}, watch):
        yield results


@contextlib.contextmanager
def _following(layers: dict[str, Any], hook: Callable[[Any, str, str, Any], Any]) -> Iterator[None]:
    """Pass each layer's result through ``hook``, after the layer, its path and the method that has run.

    MLX has no hooks, so each layer gets a class of its own meanwhile.
    """

    def followed(kind: Any, path: str, method: str) -> Any:
        return lambda layer, *args, **kwargs: hook(layer, path, method, getattr(kind, method)(layer, *args, **kwargs))

    with contextlib.ExitStack() as stack:
        for path, layer in layers.items():
            kind = type(layer)
            methods = {method: followed(kind, path, method) for method in ("__call__", "as_linear")}
            stack.callback(object.__setattr__, layer, "__class__", kind)
            object.__setattr__(layer, "__class__", type(kind.__name__, (kind,), methods))
        yield


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """On a CPU, MLX would run a C++ compiler for each fused op, and there may be none."""
    mx = libraries()[0]
    mx.disable_compile()
    try:
        yield
    finally:
        if "MLX_DISABLE_COMPILE" not in os.environ:
            mx.enable_compile()


RUNTIME = Mlx()
