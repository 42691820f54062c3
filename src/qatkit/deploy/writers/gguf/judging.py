"""Whether a GGUF file is the model: its tensors as ``gguf`` reads them, its token ids and its predictions."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.result import ExportResult
from qatkit.deploy.runtimes import llama_cpp
from qatkit.deploy.verify.predictions import AWKWARD, PROSE, AsFile, marked_texts, other_token, refusal, scored, warn
from qatkit.deploy.writers.gguf.metadata import context_length
from qatkit.deploy.writers.gguf.tensors import Stored
from qatkit.deploy.writers.gguf.vocabulary import leading_token, needs_typed_space
from qatkit.support.errors import QuantizationError
from qatkit.targets.decoders import LanguageModel

_LENGTH, _CHUNKS = 256, 2


def _predictions(frozen: FrozenModel, tokens: Tensor, *, rounds: bool) -> Tensor:
    """Return log-probabilities at the places where ``llama-perplexity`` saves them, cut off as it cuts them."""
    found = AsFile(frozen, blockwise=rounds).logits(tokens)[:, tokens.shape[1] // 2 : -1].log_softmax(-1)
    return found.clamp_min_(found.amax(-1, keepdim=True) - 16)


def token_fault(path: Path, tokenizer: Any, text: str | None = None) -> str | None:
    """Return the tokens at which llama.cpp parts from the tokenizer, if it does. It reads only the file's header."""
    text = text or " " * needs_typed_space(tokenizer) + PROSE + AWKWARD
    first = [] if (token := leading_token(tokenizer)) is None else [token]
    wanted = first + tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    return other_token(tokenizer, wanted, llama_cpp.token_ids(path, text))


def _has_same_marks(path: Path, model: LanguageModel, tokenizer: Any) -> bool:
    for where, text in marked_texts(model.module, tokenizer).items():
        if at := token_fault(path, tokenizer, text):
            warn(
                f"llama.cpp gives other token ids than the tokenizer {where}, at {at}: a GGUF file can't say for each "
                "added token what happens to the spaces around it. For the very same ids, send those of transformers"
            )
            return False
    return not needs_typed_space(tokenizer)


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
    if not llama_cpp.installed("tokenize", "perplexity"):
        return replace(result, untried=(f"a run; {llama_cpp.HOW_TO_GET}, and put it on PATH",))

    length = min(_LENGTH, context_length(model)) // 2 * 2
    count = len(tokenizer(PROSE + AWKWARD, verbose=False).input_ids)
    text = (PROSE + AWKWARD + "\n") * (2 + length * (_CHUNKS + 1) // count)
    try:
        at = token_fault(path, tokenizer)
        tokens, found = llama_cpp.log_probabilities(path, text, length, _CHUNKS)
    except QuantizationError as error:
        raise refusal(result, "the file", f"{error}, in {llama_cpp.version()}") from error
    if at:
        raise refusal(result, "the tokenizer", f"llama.cpp gives other token ids at {at}")
    if (first := leading_token(tokenizer)) is not None:
        tokens[:, 0] = first
    result = replace(result, runtime=llama_cpp.version(), compared_shapes=({"input_ids": tuple(tokens.shape)},))
    result = replace(result, same_token_ids=_has_same_marks(path, model, tokenizer))
    return scored(result, _predictions(frozen, tokens, rounds=False), found, _predictions(frozen, tokens, rounds=True))
