"""Whether a GGUF file is the model: its tensors as ``gguf`` reads them, its token ids and its predictions."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from qatkit.deploy.frozen import FrozenModel
from qatkit.deploy.gguf import programs
from qatkit.deploy.gguf.metadata import context_length
from qatkit.deploy.gguf.tensors import Stored
from qatkit.deploy.predictions import AWKWARD, PROSE, AsFile, other_token, refusal, scored
from qatkit.deploy.result import ExportResult, VerificationError
from qatkit.errors import QuantizationError
from qatkit.targets.decoders import LanguageModel

_LENGTH, _CHUNKS = 256, 2


def _predictions(frozen: FrozenModel, tokens: Tensor, *, rounds: bool) -> Tensor:
    """Return log-probabilities at the places where ``llama-perplexity`` saves them, cut off as it cuts them."""
    found = AsFile(frozen, blockwise=rounds).logits(tokens)[:, tokens.shape[1] // 2 : -1].log_softmax(-1)
    return found.clamp_min_(found.amax(-1, keepdim=True) - 16)


def judged(
    result: ExportResult, frozen: FrozenModel, model: LanguageModel, path: Path, tensors: list[Stored], tokenizer: Any
) -> ExportResult:
    import gguf

    for ours, theirs in zip(tensors, gguf.GGUFReader(path).tensors, strict=True):
        expected = ours.values()
        if not np.isfinite(expected).all():
            raise refusal(result, ours.name, f"{ours.name} is not finite as {ours.type}")
        if not np.array_equal(
            gguf.quants.dequantize(theirs.data, theirs.tensor_type).reshape(expected.shape), expected
        ):
            raise refusal(result, ours.name, f"{ours.name} reads back with other values")
    sites = tuple(site for tensor in tensors for site in tensor.sites)
    result = replace(result, compared_layers=sites, read_back=f"all {len(tensors)} tensors, bit for bit")
    if not programs.installed("tokenize", "perplexity"):
        return replace(result, untried=(f"a run; {programs.HOW_TO_GET}, and put it on PATH",))

    length = min(_LENGTH, context_length(model)) // 2 * 2
    text = (PROSE + AWKWARD + "\n") * (1 + length * (_CHUNKS + 1) // len(tokenizer(PROSE + AWKWARD).input_ids))
    try:
        for sample in (AWKWARD, PROSE.strip()):
            if at := other_token(tokenizer, sample, programs.token_ids(path, sample)):
                raise refusal(result, "the tokenizer", f"llama.cpp gives other token ids at {at}")
        tokens, found = programs.log_probabilities(path, text, length, _CHUNKS)
    except VerificationError:
        raise
    except QuantizationError as error:
        raise refusal(
            result, "the file", f"{error}; an older llama.cpp may not know {model.architecture.name}"
        ) from error
    if (first := tokenizer("a").input_ids[0]) != tokenizer("a", add_special_tokens=False).input_ids[0]:
        tokens[:, 0] = first
    result = replace(result, runtime=programs.version(), compared_shapes=({"input_ids": tuple(tokens.shape)},))
    result = replace(result, same_token_ids=True)
    return scored(result, _predictions(frozen, tokens, rounds=False), found, _predictions(frozen, tokens, rounds=True))
