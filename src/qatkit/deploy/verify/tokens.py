"""Whether the tokenizer in a language model's file gives the ids that the model's own does."""

from typing import Any

from torch import nn

from qatkit.deploy.result import VerificationError
from qatkit.deploy.runtimes.runtime import LanguageRuntime, LanguageSession, runtime_of
from qatkit.deploy.verify.layers import Fault
from qatkit.deploy.writers.writer import WeightWriter, writer_of
from qatkit.deploy.writers.written import WrittenWeights
from qatkit.support.errors import first_line, warn
from qatkit.targets import generating
from qatkit.targets.matching import find_language_model
from qatkit.targets.target import Target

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
_ON_PLAIN_TEXT = "on plain text"
# Where llama.cpp errs and no file can help it: the sign of such a tokenizer in its rules, and that part of AWKWARD.
_LIMITS = {
    "on Korean, of whose syllables it keeps only the first letters": (b"BertNormalizer", "한국어"),
    "on several spaces before a number": (rb"d{3})*", "  42"),
}


def check_tokenizer(target: Target, root: nn.Module, tokenizer: Any) -> None:
    """Raise what an export would, as far as that follows from a language model's config and its tokenizer.

    This takes a moment, so it can precede hours of tuning. A ``tokenizer`` of None stands for the model's own.
    """
    writer, runtime, model = writer_of(target), runtime_of(target), find_language_model(root, target.name)
    assert isinstance(writer, WeightWriter) and isinstance(runtime, LanguageRuntime)
    tokenizer = generating.fitting_tokenizer(model.module, tokenizer, writer.description)
    with writer.without_weights(model, tokenizer) as written:
        if written is None:
            return
        session = runtime.session(written.files[-1], tokenizer, **written.runtime_options)
        if detail := _difference(session, _ON_PLAIN_TEXT, plain_text(written)):
            raise VerificationError(f"{runtime.name} {detail}. {_advice(tokenizer)}")


def compare_token_ids(
    runtime: LanguageRuntime, session: LanguageSession, written: WrittenWeights, model: nn.Module
) -> tuple[bool | None, Fault | None]:
    """Return whether the ids are the same, which is None if the runtime has no tokenizer, and any fault.

    Other ids get only a warning, unless they are those of plain text in a runtime that takes nothing but text.
    """
    if not runtime.has_tokenizer:
        return None, None
    texts = _plain_texts(written) | _marked_texts(model, written.tokenizer)
    for where, text in texts.items():
        if not (detail := _difference(session, where, text)):
            continue
        if where == _ON_PLAIN_TEXT and runtime.takes_only_text:
            fault = f"can't be kept: {runtime.name} {detail}"
            return False, Fault("the tokenizer", fault, advice=_advice(written.tokenizer))
        warn(f"{runtime.name} {detail}{runtime.token_advice * (where not in _LIMITS)}")
        return False, None
    return not written.prompt_prefix, None


def plain_text(written: WrittenWeights) -> str:
    """Return a text with all kinds of tokens, on which the runtime has to give the tokenizer's ids."""
    return _plain_texts(written)[_ON_PLAIN_TEXT]


def _plain_texts(written: WrittenWeights) -> dict[str, str]:
    """Return the text that must have the same ids, and by themselves the parts of it that meet a known limit."""
    backend, texts = getattr(written.tokenizer, "backend_tokenizer", None), {_ON_PLAIN_TEXT: PROSE + AWKWARD}
    stages = (getattr(backend, stage, None) for stage in ("normalizer", "pre_tokenizer"))
    rules = b"".join(stage.__getstate__() for stage in stages if stage is not None)
    for where, (sign, part) in _LIMITS.items():
        if sign in rules:
            texts |= {_ON_PLAIN_TEXT: texts[_ON_PLAIN_TEXT].replace(part, ""), where: part}
    return {where: written.prompt_prefix + text for where, text in texts.items()}


def _advice(tokenizer: Any) -> str:
    normalizer = getattr(getattr(tokenizer, "backend_tokenizer", None), "normalizer", None)
    if False in (getattr(normalizer, "lowercase", None), getattr(normalizer, "strip_accents", None)):
        return "This tokenizer keeps capitals or accents, which older builds of llama.cpp always drop; update it"
    return "Remove the tokens that were added to it, or use another target"


def _difference(session: LanguageSession, where: str, text: str) -> str | None:
    """Say at which tokens the runtime parts from the tokenizer, if it does."""
    adds = where == _ON_PLAIN_TEXT  # A chat has its first token from the template.
    expected = session.expected_ids(text, add_special_tokens=adds)
    try:
        found = session.token_ids(text, add_special_tokens=adds)
    except RuntimeError as error:
        return f"can't load this tokenizer ({first_line(error)})"
    if found is None or found == expected:
        return None
    at = next((i for i, (a, b) in enumerate(zip(found, expected, strict=False)) if a != b), len(expected) - 1)
    near = "".join(session.tokenizer.convert_ids_to_tokens(expected[max(at - 1, 0) : at + 2]))
    return f"gives other token ids than the tokenizer {where}, at {near!r}"


def _marked_texts(model: Any, tokenizer: Any) -> dict[str, str]:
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
