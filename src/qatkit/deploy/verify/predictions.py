"""What a language model's file should predict, for the writers that trace nothing: the frozen weights, in float32."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.result import ExportResult, VerificationError
from qatkit.deploy.verify import verification
from qatkit.formats.types import NUMBER_TYPES
from qatkit.plan import Site
from qatkit.recording.calls import ROLES, Call
from qatkit.recording.inputs import Inputs
from qatkit.run.runner import Grids, Handler, Runner
from qatkit.snapshots import device_of
from qatkit.support import files
from qatkit.support.errors import QuantizationWarning
from qatkit.targets import generating

PROSE = (
    "The lighthouse keeper climbed the stairs every evening, trimmed the wick, and wrote down the weather. In winter "
    "the supply boat came once a month, if the sea allowed it, with flour, oil and a bundle of old newspapers. "
)
AWKWARD = (
    "Hello,  world!   It's 3.14159, they've 1234567 of 'em; I'LL pay $20 (or  42€).\n\n\tif (x->y[0] != a_b) {\n"
    '        return "\\n";  \n}\r\n naïve café Ünïcödé Привет, мир! 你好，世界。こんにちは 한국어 مرحبا 🙂👍🏽 '
    "https://example.org/a?b=c&d=%20 CamelCaseWord ... --- !!! \n \n end"
)
_TRIED_OF_A_KIND = 16
_NOISE_ROOM = 4.0  # Times the divergence that rounding the activations causes in PyTorch.
_FLOAT_ROOM = 1e-4  # As a share of the divergence of the predictions from chance.


def in_float32(call: Call, run: Callable[[Call], Any]) -> Any:
    """Run one op of a model that is stored in 16 bits."""
    if call.kind in ("layer_norm", "rms_norm", "linear", "addmm"):
        original = call.func  # The operands stay as they are until then, since a site is known by its weight.
        call.func = lambda *args, **kwargs: Inputs(args, kwargs).map(Tensor.float).call(original)
    result = run(call)
    return result.float() if call.kind == "embedding" else result


class AsFile(Handler):
    """One run.

    Attributes:
        planned: whether inputs go through their quantizers.
        blockwise: whether the inputs of weights in blocks get 8 bits in those blocks, as the fast kernels give them.
        theirs: by site, a runtime's results. Each is compared with the layer's own, and takes its place.
        fault: the first that differs.
    """

    def __init__(
        self,
        frozen: FrozenModel,
        *,
        planned: bool = True,
        blockwise: bool = False,
        theirs: dict[str, Tensor] | None = None,
    ) -> None:
        self.frozen, self.planned, self.blockwise, self.theirs = frozen, planned, blockwise, theirs or {}
        self.layers = {layer.name: layer for layer in frozen.layers.values()}
        self.fault: verification.Fault | None = None

    def logits(self, tokens: Tensor) -> Tensor:
        with self.frozen.engine.running(self):
            logits = self.frozen.model(input_ids=tokens.to(device_of(self.frozen.model)), use_cache=False).logits
        return logits.float().cpu()

    def op(self, run: Runner, call: Call) -> Any:
        return in_float32(call, run.dispatch)

    def compute(self, run: Runner, site: Site, call: Call, grids: Grids) -> Any:
        if site.name not in self.layers:
            return call.run()
        weight, roles = self.layers[site.name].weight, ROLES[site.kind]
        x, blocks = call.get(roles.input), NUMBER_TYPES[weight.type].blocks
        for name in site.inputs.values() if self.planned else ():
            x = run.engine.quantizers[name](x.float())
        if self.blockwise and (span := blocks.span if blocks else weight.groups.block) and x.is_floating_point():
            parts = x.unflatten(-1, (-1, span))
            step = parts.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
            x = ((parts / step).round() * step).flatten(-2)
        result = call.run_on(x, weight.dequantize(), call.get(roles.bias))
        if site.name not in self.theirs:
            return result
        theirs = self.theirs[site.name].to(result).reshape(result.shape)
        if self.fault is None and (detail := verification.difference(result, theirs)):
            self.fault = verification.Fault(site.name, detail)
        return theirs

    def unplanned(self, run: Runner, name: str) -> None:
        pass


def sample_tokens(tokenizer: Any, length: int) -> Tensor:
    """Return one row of a text with all kinds of tokens."""
    ids = tokenizer(PROSE + AWKWARD, verbose=False).input_ids
    return torch.tensor([(ids * (length // len(ids) + 1))[:length]], device="cpu")


def marked_texts(model: Any, tokenizer: Any) -> dict[str, str]:
    """Return texts with added tokens, by what to call them: chats, and each kind of token amid spaces and letters."""
    kinds: dict[Any, list[str]] = {}
    for index, token in sorted(tokenizer.added_tokens_decoder.items()):
        if index < generating.rows_of(model):
            kind = token.special, token.lstrip, token.rstrip, token.single_word, token.normalized
            kinds.setdefault(kind, []).append(token.content if token.special else token.content.replace("▁", " "))
    marks = [mark for marks in kinds.values() for mark in marks[:: -(-len(marks) // _TRIED_OF_A_KIND)]]
    texts = {
        "in a chat": "".join(generating.sample_chats(tokenizer)),
        "next to an added token": "".join(f"{mark} oil {mark}sea{mark}\n{mark}{mark}." for mark in marks),
    }
    return {where: text for where, text in texts.items() if text}


def other_token(tokenizer: Any, wanted: list[int], ids: list[int]) -> str | None:
    """Return the tokens at which a runtime's ``ids`` part from the tokenizer's, if they do."""
    at = next((i for i, (a, b) in enumerate(zip(ids, wanted, strict=False)) if a != b), len(wanted) - 1)
    return None if ids == wanted else repr("".join(tokenizer.convert_ids_to_tokens(wanted[max(at - 1, 0) : at + 2])))


def warn(message: str) -> None:
    warnings.warn(message, QuantizationWarning, stacklevel=3)


def warn_of_rowless_tokens(model: Any, tokenizer: Any) -> None:
    if texts := generating.without_rows(model, tokenizer):
        warn(
            f"the model's embedding has no row for {', '.join(texts[:5])}{' and others' * (len(texts) > 5)}, so keep "
            "those out of prompts, or call model.resize_token_embeddings(len(tokenizer)) before prepare and train them"
        )


@contextlib.contextmanager
def naming_a_full_disk(folder: Path, size: int = 0) -> Iterator[None]:
    """NumPy, safetensors and llama.cpp do not pass on why they could not write a file, so try again to see.

    ``size`` is that of a file which its library deletes when it fails.
    """
    try:
        yield
    except Exception:
        with (folder / "trial").open("wb") as file:
            file.writelines(itertools.repeat(bytes(1 << 16), size >> 16))
        files.require_room(folder)
        raise


def divergence(expected: Tensor, found: Tensor) -> float:
    """Return the mean KL divergence to second order, which rounding can't make negative."""
    weights, difference = expected.softmax(-1), found - expected
    difference -= (weights * difference).sum(-1, keepdim=True)
    return float(difference.square_().mul_(weights).sum(-1).mean()) / 2


def refusal(result: ExportResult, where: str, sentence: str) -> VerificationError:
    message = f"the exported file disagrees with the model, so {result.path} was not written: {sentence}"
    return VerificationError(message, replace(result, verified=False, first_mismatch=where))


def require_layers(result: ExportResult, run: AsFile, tokens: Tensor) -> None:
    run.logits(tokens)
    if run.fault:
        advice = "Remove any hook or change that is not in the weights or the config"
        raise refusal(result, run.fault.where, f"{run.fault.where} {run.fault.detail}. {advice}")


def scored(result: ExportResult, expected: Tensor, found: Tensor, rounded_otherwise: Tensor) -> ExportResult:
    """Judge a runtime's logits by how far the model's move when its activations are rounded otherwise."""
    distance, noise = divergence(expected, found), divergence(expected, rounded_otherwise)
    signal = divergence(expected, torch.zeros_like(expected))
    centered = [x - x.mean(-1, keepdim=True) for x in (expected, found)]
    result = replace(
        result,
        verified=math.isfinite(distance) and distance <= _NOISE_ROOM * noise + _FLOAT_ROOM * signal,
        snr=verification.snr(centered[:1], centered[1:]),
        agreement=float((expected.argmax(-1) == found.argmax(-1)).float().mean()),
        divergence=distance,
    )
    if not result.verified:
        raise refusal(
            result,
            "the predictions",
            f"the predictions of {result.runtime} have a KL divergence of {distance:.2g} from the model's, and 8-bit "
            f"activations explain {noise:.2g}. Remove any hook or change that is not in the weights or the config",
        )
    return result
