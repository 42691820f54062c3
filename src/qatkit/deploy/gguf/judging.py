"""Whether a GGUF file is the model: its tensors as ``gguf`` reads them, its token ids and its predictions."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qatkit.deploy import verification
from qatkit.deploy.frozen import Cursor, FrozenModel
from qatkit.deploy.gguf import programs
from qatkit.deploy.gguf.metadata import context_length
from qatkit.deploy.gguf.tensors import Stored
from qatkit.deploy.result import ExportResult, VerificationError
from qatkit.errors import QuantizationError
from qatkit.formats.types import NUMBER_TYPES
from qatkit.plan import Site
from qatkit.recording.calls import ROLES, Call
from qatkit.run.runner import Grids, Handler, Runner
from qatkit.snapshots import device_of
from qatkit.targets.ggml_models import LanguageModel
from qatkit.torch_internals import tree_map_only

_PROSE = (
    "The lighthouse keeper climbed the stairs every evening, trimmed the wick, and wrote down the weather. In winter "
    "the supply boat came once a month, if the sea allowed it, with flour, oil and a bundle of old newspapers. "
)
_AWKWARD = (
    "Hello,  world!   It's 3.14159, they've 1234567 of 'em; I'LL pay $20 (or  42€).\n\n\tif (x->y[0] != a_b) {\n"
    '        return "\\n";  \n}\r\n naïve café Ünïcödé Привет, мир! 你好，世界。こんにちは 한국어 مرحبا 🙂👍🏽 '
    "https://example.org/a?b=c&d=%20 CamelCaseWord ... --- !!! \n \n end"
)
_LENGTH, _CHUNKS = 256, 2
_NOISE_ROOM = 4.0  # Times the divergence that rounding the activations causes in PyTorch.
_FLOAT_ROOM = 1e-4  # As a share of the divergence of the predictions from chance.


class _AsFile(Handler):
    """Computes in float32 with the frozen weights. With ``rounds``, inputs get 8 bits as in ggml's products."""

    def __init__(self, frozen: FrozenModel, *, rounds: bool) -> None:
        self.layers, self.cursor, self.rounds = frozen.layers, Cursor(frozen), rounds

    def op(self, run: Runner, call: Call) -> Any:
        if call.kind in ("layer_norm", "rms_norm", "linear", "addmm"):
            original = call.func  # The operands stay as they are until then, since a site is known by its weight.
            call.func = lambda *args, **kwargs: original(*tree_map_only(Tensor, Tensor.float, args), **kwargs)
        result = run.dispatch(call)
        return result.float() if call.kind == "embedding" else result

    def compute(self, run: Runner, site: Site, call: Call, grids: Grids) -> Any:
        if not any(site.weights) or not run.engine.quantizers[site.weight].rounds:
            return call.run()
        weight, roles = self.layers[self.cursor.next(site.name)].weight, ROLES[site.kind]
        x, blocks = call.get(roles.input), NUMBER_TYPES[weight.type].blocks
        if self.rounds and blocks is not None and x.is_floating_point():
            parts = x.unflatten(-1, (-1, blocks.span))
            step = parts.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
            x = ((parts / step).round() * step).flatten(-2)
        return call.run_on(x, weight.dequantize(), call.get(roles.bias))

    def unplanned(self, run: Runner, name: str) -> None:
        pass


def _predictions(frozen: FrozenModel, tokens: Tensor, *, rounds: bool) -> Tensor:
    """Return log-probabilities at the places where ``llama-perplexity`` saves them, cut off as it cuts them."""
    with frozen.engine.running(_AsFile(frozen, rounds=rounds)):
        logits = frozen.model(input_ids=tokens.to(device_of(frozen.model)), use_cache=False).logits
    found = logits[:, tokens.shape[1] // 2 : -1].float().log_softmax(-1).cpu()
    return found.clamp_min_(found.amax(-1, keepdim=True) - 16)


def _divergence(expected: Tensor, found: Tensor) -> float:
    """Return the mean KL divergence to second order, which rounding can't make negative."""
    weights, difference = expected.softmax(-1), found - expected
    difference -= (weights * difference).sum(-1, keepdim=True)
    return float(difference.square_().mul_(weights).sum(-1).mean()) / 2


def judged(
    result: ExportResult, frozen: FrozenModel, model: LanguageModel, path: Path, tensors: list[Stored], tokenizer: Any
) -> ExportResult:
    import gguf

    def refuse(where: str, sentence: str) -> VerificationError:
        message = f"the exported file disagrees with the model, so {result.path} was not written: {sentence}"
        return VerificationError(message, replace(result, first_mismatch=where))

    for ours, theirs in zip(tensors, gguf.GGUFReader(path).tensors, strict=True):
        expected = ours.values()
        if not np.isfinite(expected).all():
            raise refuse(ours.name, f"{ours.name} is not finite as {ours.type}")
        if not np.array_equal(
            gguf.quants.dequantize(theirs.data, theirs.tensor_type).reshape(expected.shape), expected
        ):
            raise refuse(ours.name, f"{ours.name} reads back with other values")
    sites = tuple(site for tensor in tensors for site in tensor.sites)
    result = replace(result, compared_layers=sites, read_back=f"all {len(tensors)} tensors, bit for bit")
    if not programs.installed("tokenize", "perplexity"):
        return replace(result, untried=(f"a run; {programs.HOW_TO_GET}, and put it on PATH",))

    length = min(_LENGTH, context_length(model)) // 2 * 2
    text = (_PROSE + _AWKWARD + "\n") * (1 + length * (_CHUNKS + 1) // len(tokenizer(_PROSE + _AWKWARD).input_ids))
    try:
        for sample in (_AWKWARD, _PROSE.strip()):
            wanted, ids = tokenizer(sample).input_ids, programs.token_ids(path, sample)
            if ids != wanted:
                at = next((i for i, (a, b) in enumerate(zip(ids, wanted, strict=False)) if a != b), len(wanted) - 1)
                raise refuse(
                    "the tokenizer", f"llama.cpp gives other token ids at {tokenizer.decode(wanted[at : at + 3])!r}"
                )
        tokens, found = programs.log_probabilities(path, text, length, _CHUNKS)
    except VerificationError:
        raise
    except QuantizationError as error:
        raise refuse("the file", f"{error}; an older llama.cpp may not know {model.architecture.name}") from error
    if (first := tokenizer("a").input_ids[0]) != tokenizer("a", add_special_tokens=False).input_ids[0]:
        tokens[:, 0] = first
    expected = _predictions(frozen, tokens, rounds=False)
    divergence, noise = _divergence(expected, found), _divergence(expected, _predictions(frozen, tokens, rounds=True))
    signal = _divergence(expected, torch.zeros_like(expected))
    centered = [x - x.mean(-1, keepdim=True) for x in (expected, found)]
    result = replace(
        result,
        verified=math.isfinite(divergence) and divergence <= _NOISE_ROOM * noise + _FLOAT_ROOM * signal,
        snr=verification.snr(centered[:1], centered[1:]),
        agreement=float((expected.argmax(-1) == found.argmax(-1)).float().mean()),
        divergence=divergence,
        runtime=programs.version(),
        compared_shapes=({"input_ids": tuple(tokens.shape)},),
    )
    if not result.verified:
        raise refuse(
            "the predictions",
            f"llama.cpp's predictions have a KL divergence of {divergence:.2g} from the model's, and its 8-bit "
            f"activations explain {noise:.2g}. Remove any hook or change that is not in the weights or the config",
        )
    return result
