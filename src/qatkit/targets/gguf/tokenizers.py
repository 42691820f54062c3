"""The tokenizers that llama.cpp has. It takes a vocabulary from the file, but knows rules of splitting only by name."""

import base64
import json
from typing import Any, NamedTuple

from qatkit.support.errors import QuantizationError

_SUFFIXES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# Other ways to write parts of these patterns, which split every text alike.
_SPELLINGS = {
    "\r": r"\r",
    "\n": r"\n",
    "'(?i:[sdmt]|ll|ve|re)": _SUFFIXES,
    "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": _SUFFIXES,
    "]?+": "]?",
    "]++": "]+",
    r"|\s*[\r\n]|": r"|\s*[\r\n]+|",
}
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(digits: str, marks: str = "") -> str:
    letters = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    return rf"{_SUFFIXES}|{_LEAD}{letters}+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(suffix: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_O200K = _cased_words(f"{_SUFFIXES}?", r"\p{N}{1,3}")
_DEEPSEEK = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
)
SPLITS: dict[tuple[Any, ...], str] = {
    ("gpt-2's words",): "gpt-2",
    ("digits", "gpt-2's words"): "smollm",
    (_words(r"\p{N}{1,3}"), "bytes", "whole words first"): "llama-bpe",
    (_words(r"\p{N}{1,3}"), "bytes"): "dbrx",
    (_words(r"\p{N}"), "bytes"): "qwen2",
    (_words(r"\p{N}", r"\p{M}"), "bytes"): "qwen35",
    (_cased_words("", r"\p{N}"), "bytes", "whole words first"): "tekken",
    (_O200K, "bytes"): "gpt-4o",
    (_O200K, "bytes", "whole words first"): "gpt-4o",  # gpt-oss's, whose merges arrive at the same words.
    (r"\d{1,3}(?=(?:\d{3})*\b)", _O200K, "bytes"): "tiny_aya",
    (r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", _DEEPSEEK, "bytes"): "deepseek-v3",
}
"""Byte-level BPE: from a tokenizer's steps to ``tokenizer.ggml.pre``."""
_PIECES = {("marks",): False, ("leading mark", "marks"): True}
"""SentencePiece: from the steps to whether a text gets a space before it."""
_WORD_PIECE = ("BERT's cleaning", "BertPreTokenizer")
_UNIGRAM = {
    ("Precompiled", "WhitespaceSplit", "marked words"),
    ("Precompiled", "single spaces", "marked words"),
    ("Precompiled", "single spaces", "WhitespaceSplit", "marked words"),
}


class Tokenization(NamedTuple):
    """``data`` is the content of ``tokenizer.json``. The rest and the ``settings`` are keys of ``tokenizer.ggml``."""

    model: str
    pre: str
    settings: dict[str, bool | bytes]
    data: dict[str, Any]


def _respelled(regex: str) -> str:
    for other, ours in _SPELLINGS.items():
        regex = regex.replace(other, ours)
    return regex


def _parts(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    if stage is None or stage["type"] != "Sequence":
        return [stage] if stage else []
    return [part for inner in stage.get("normalizers", stage.get("pretokenizers", [])) for part in _parts(inner)]


def _steps(stage: dict[str, Any]) -> list[str]:
    """Say what a normalizer or a pre-tokenizer does, in the words of the tables where it does what they mean."""
    match stage:
        case {"type": "NFC"}:  # It has a key of its own.
            return []
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ["gpt-2's words" if stage.get("use_regex", True) else "bytes"]
        case {"type": "Digits", "individual_digits": True}:
            return ["digits"]
        case {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}:
            return [_respelled(regex)]
        case {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Removed", "invert": True}:
            return [_respelled(regex)]
        case {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}:
            return []  # Gemma's, which comes when no space is left.
        case {"type": "Prepend", "prepend": "▁"}:
            return ["leading mark"]
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return ["marks"]
        case {"type": "Metaspace", "replacement": "▁", "split": False}:
            return ["marks"] if stage["prepend_scheme"] == "never" else ["leading mark", "marks"]
        case {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}:
            return ["marked words"]
        case {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " " | "▁"}:
            return ["single spaces"]
        case {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}:
            return ["BERT's cleaning"]
    return [stage["type"]]


def closing_token(tokenizer: Any) -> int | None:
    """Return the token after each text, if the tokenizer is an encoder's, which puts a text between CLS and SEP."""
    ids = tokenizer("a").input_ids
    return ids[-1] if len(ids) > 2 and (ids[0], ids[-1]) == (tokenizer.cls_token_id, tokenizer.sep_token_id) else None


def trailing_token(tokenizer: Any) -> int | None:
    """Return the token that the tokenizer puts after each text. A decoder that serves as an embedder pools that one."""
    bare, whole = (tokenizer("a", add_special_tokens=special).input_ids for special in (False, True))
    return whole[-1] if whole[-1] != bare[-1] else None


def tokenization(tokenizer: Any) -> Tokenization:
    """Recognize a tokenizer of transformers by what it does, or raise."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise QuantizationError(
            f"tokenizer must be one from transformers.AutoTokenizer.from_pretrained, not {type(tokenizer).__name__}"
        )
    data = json.loads(tokenizer.backend_tokenizer.to_str())
    model, stages = data["model"], [*_parts(data["normalizer"]), *_parts(data["pre_tokenizer"])]
    steps = tuple(step for stage in stages for step in _steps(stage))
    steps += ("whole words first",) * bool(model.get("ignore_merges"))
    by_type = {stage["type"]: stage for stage in stages}
    settings: dict[str, bool | bytes] = {"normalizer.nfc": True} if "NFC" in by_type else {}
    match model:
        case {"type": "BPE", "continuing_subword_prefix": None | "", "end_of_word_suffix": None | ""}:
            if steps in SPLITS and not model["merges"]:
                raise QuantizationError(
                    "the tokenizer has no merges, and llama.cpp loads no byte-level BPE without them"
                )
            if steps in SPLITS:
                return Tokenization("gpt2", SPLITS[steps], settings, data)
            if steps in _PIECES and model["byte_fallback"]:
                return Tokenization("llama", "default", settings | {"add_space_prefix": _PIECES[steps]}, data)
        case {"type": "WordPiece", "continuing_subword_prefix": "##"} if steps == _WORD_PIECE:
            if closing_token(tokenizer) is None:
                raise QuantizationError(
                    "llama.cpp puts every text of a WordPiece tokenizer between its cls_token and its sep_token, and "
                    "this tokenizer does not"
                )
            lowers, strips = by_type["BertNormalizer"]["lowercase"], by_type["BertNormalizer"]["strip_accents"]
            settings["normalizer.lowercase"] = lowers
            settings["normalizer.strip_accents"] = lowers if strips is None else strips
            return Tokenization("bert", "default", settings, data)
        case {"type": "Unigram", "byte_fallback": False, "unk_id": int()} if steps in _UNIGRAM:
            settings["precompiled_charsmap"] = base64.b64decode(by_type["Precompiled"]["precompiled_charsmap"])
            settings["add_space_prefix"] = settings["remove_extra_whitespaces"] = True
            return Tokenization("t5", "default", settings, data)
    rules = ", ".join(dict.fromkeys(SPLITS.values()))
    raise QuantizationError(
        f"this tokenizer ({model['type']}, after {list(steps)}) is none that qatkit knows llama.cpp to have, and a "
        "guess would give other token ids; known are SentencePiece BPE, BERT's WordPiece, XLM-R's Unigram, and "
        f"byte-level BPE with the rules {rules}"
    )
