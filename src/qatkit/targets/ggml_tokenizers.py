"""The tokenizers that llama.cpp has. It takes a vocabulary from the file, but knows rules of splitting only by name."""

import json
from typing import Any, NamedTuple

from qatkit.support.errors import QuantizationError

_SUFFIXES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(digits: str) -> str:
    return rf"{_SUFFIXES}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased_words(suffix: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


SPLITS: dict[tuple[Any, ...], str] = {
    ("gpt-2's words",): "gpt-2",
    ("digits", "gpt-2's words"): "smollm",
    (_words(r"\p{N}{1,3}"), "bytes", "whole words first"): "llama-bpe",
    (_words(r"\p{N}{1,3}"), "bytes"): "dbrx",
    (_words(r"\p{N}"), "bytes"): "qwen2",
    (_cased_words("", r"\p{N}"), "bytes", "whole words first"): "tekken",
    (_cased_words(f"{_SUFFIXES}?", r"\p{N}{1,3}"), "bytes"): "gpt-4o",
}
"""Byte-level BPE: from a tokenizer's steps to ``tokenizer.ggml.pre``."""
_PIECES = {("marks",): False, ("leading mark", "marks"): True}
"""SentencePiece: from the steps to whether a text gets a space before it."""


class Tokenization(NamedTuple):
    """``data`` is the content of ``tokenizer.json``. The other fields are keys of ``tokenizer.ggml``."""

    model: str
    pre: str
    add_space_prefix: bool
    composes: bool
    data: dict[str, Any]


def _steps(stage: dict[str, Any] | None) -> list[str]:
    """Say what a normalizer or a pre-tokenizer does, in the words of the two tables where it does what they mean."""
    match stage:
        case None | {"type": "NFC"}:  # It has a key of its own.
            return []
        case {"type": "Sequence"}:
            return [step for part in stage.get("normalizers", stage.get("pretokenizers", [])) for step in _steps(part)]
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ["gpt-2's words" if stage.get("use_regex", True) else "bytes"]
        case {"type": "Digits", "individual_digits": True}:
            return ["digits"]
        case {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}:
            return [regex]
        case {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Removed", "invert": True}:
            return [regex]
        case {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}:
            return []  # Gemma's, which comes when no space is left.
        case {"type": "Prepend", "prepend": "▁"}:
            return ["leading mark"]
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return ["marks"]
        case {"type": "Metaspace", "replacement": "▁", "split": False}:
            return ["marks"] if stage["prepend_scheme"] == "never" else ["leading mark", "marks"]
    return [stage["type"]] if stage else []


def tokenization(tokenizer: Any) -> Tokenization:
    """Recognize a tokenizer of transformers by what it does, or raise."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise QuantizationError(
            f"tokenizer must be one from transformers.AutoTokenizer.from_pretrained, not {type(tokenizer).__name__}"
        )
    data = json.loads(tokenizer.backend_tokenizer.to_str())
    model = data["model"]
    steps = (*_steps(data["normalizer"]), *_steps(data["pre_tokenizer"]))
    steps += ("whole words first",) * bool(model.get("ignore_merges"))
    if model["type"] == "BPE" and not model["continuing_subword_prefix"] and not model["end_of_word_suffix"]:
        composes = '"NFC"' in json.dumps(data["normalizer"])
        if steps in SPLITS and not model["merges"]:
            raise QuantizationError("the tokenizer has no merges, and llama.cpp loads no byte-level BPE without them")
        if steps in SPLITS:
            return Tokenization("gpt2", SPLITS[steps], False, composes, data)
        if steps in _PIECES and model["byte_fallback"]:
            return Tokenization("llama", "default", _PIECES[steps], composes, data)
    raise QuantizationError(
        f"this tokenizer ({model['type']}, after {list(steps)}) is none that qatkit knows llama.cpp to have, and a "
        f"guess would give other token ids; known are SentencePiece BPE and the rules {', '.join(SPLITS.values())}"
    )
