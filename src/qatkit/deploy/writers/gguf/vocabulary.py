"""The keys of a GGUF file that hold the tokenizer."""

import re
from typing import Any

from qatkit.deploy.runtimes.llama_cpp import leading_token
from qatkit.models.provenance import last_name
from qatkit.targets import generating
from qatkit.targets.decoders import LanguageModel
from qatkit.targets.gguf.tokenizers import Tokenization, closing_token, tokenization, trailing_token

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
# llama.cpp stops at the token in each of these roles, and at those that have one of these texts.
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_KNOWN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>")
# With Phi-3 in a model's name, it drops the spaces after all added tokens but three, and needs those and "</s>".
_PHI_3, _KEEP_SPACES = re.compile("(phi)-?3", re.IGNORECASE), ("<unk>", "<s>", "<|endoftext|>")
# llama.cpp leaves control tokens out of an answer, and its parser needs these to find Gemma 4's thoughts and calls.
_SHOWN = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>')


def add_tokenizer(file: Any, model: LanguageModel, tokenizer: Any) -> None:
    kind, rows = tokenization(tokenizer), generating.rows_of(model.module)
    added = [token for token in kind.data["added_tokens"] if token["id"] < rows]
    tokens, types = _tokens(kind, added, rows)
    unknown = kind.data["model"].get("unk_id", tokenizer.unk_token_id)
    if kind.model in ("llama", "t5") and unknown is not None and unknown < rows:
        types[unknown] = _UNKNOWN
    name = last_name(source) if (source := model.config.name_or_path) else model.architecture.name
    if _arrange_stripping(tokens, types, added, "".join(generating.sample_chats(tokenizer))):
        file.add_name(name if _PHI_3.search(name) else f"{name} (Phi-3)")
    else:
        file.add_name(_PHI_3.sub(r"\1 3", name))
    file.add_vocab_size(rows)
    file.add_token_list(tokens)
    file.add_token_types(types)
    _add_rules(file, model, tokenizer, kind, tokens)
    _add_roles(file, model, tokenizer, rows, unknown)
    if model.module.can_generate() and (template := tokenizer.chat_template):
        named = (
            [{"name": key, "template": text} for key, text in template.items()] if isinstance(template, dict) else []
        )
        file.add_chat_template(named or template)


def _add_rules(file: Any, model: LanguageModel, tokenizer: Any, kind: Tokenization, tokens: list[str]) -> None:
    """Write how a text is normalized, split and merged."""
    own, name, settings = kind.data["model"], kind.model, kind.settings
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in own.get("merges", ())]
    is_gemma_4 = model.architecture.name == "gemma4" and settings.get("add_space_prefix") is False
    # That kind goes by the merges, but always splits at line ends and puts the first token before a text.
    if is_gemma_4 and leading_token(tokenizer) is not None and not any("\n" in t and t.strip("\n") for t in tokens):
        name = "gemma4"
    file.add_tokenizer_model(name)
    file.add_tokenizer_pre(kind.pre)
    if kind.model == "llama":
        # llama.cpp merges first the pair whose result scores highest.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        file.add_token_scores([-float(ranks.get(text, len(merges))) for text in tokens])
        settings = settings | {"add_space_prefix": False} if needs_typed_space(tokenizer) else settings
    if kind.model == "t5":
        file.add_token_scores([float(score) for _, score in own["vocab"]] + [0.0] * (len(tokens) - len(own["vocab"])))
    if kind.model == "gpt2" or is_gemma_4:
        file.add_token_merges([" ".join(merge) for merge in merges])
    for key, value in settings.items():
        (file.add_bool if isinstance(value, bool) else file.add_array)(f"tokenizer.ggml.{key}", value)


def _vocabulary(kind: Tokenization, added: list[dict[str, Any]]) -> dict[str, int]:
    """Return the ids of the ordinary tokens by their texts in the file."""
    own = kind.data["model"]["vocab"]
    if kind.model == "t5":
        return {text: index for index, (text, _) in enumerate(own)}
    if kind.model != "bert":
        return own
    # WordPiece marks the pieces within a word, and llama.cpp those that start one.
    marked = {text[2:] if text.startswith("##") and text[2:] else f"▁{text}": index for text, index in own.items()}
    contents = {token["content"] for token in added}
    return {text: index for text, index in marked.items() if text not in contents}


def _tokens(kind: Tokenization, added: list[dict[str, Any]], rows: int) -> tuple[list[str], list[int]]:
    """Return a text and a type for each row of the embedding. llama.cpp loads no file in which a text comes twice."""
    vocabulary, is_pieces = _vocabulary(kind, added), kind.model == "llama"
    taken = {*vocabulary, *(token["content"] for token in added)}
    tokens, types = [f"[PAD{index}]" for index in range(rows)], [_UNUSED] * rows
    tokens = [f"{text}_" if text in taken else text for text in tokens]
    for text, index in vocabulary.items():
        tokens[index], types[index] = text, _BYTE if is_pieces and re.fullmatch(r"<0x[0-9A-F]{2}>", text) else _NORMAL
    for token in added:
        text, index = token["content"], token["id"]
        if types[index] != _BYTE:
            # It looks for added tokens before it marks the spaces.
            if is_pieces and not token["special"] and (spaced := text.replace("▁", " ")) not in taken:
                taken.add(text := spaced)
            tokens[index], types[index] = text, _CONTROL if token["special"] and text not in _SHOWN else _USER_DEFINED
    return tokens, types


def _arrange_stripping(tokens: list[str], types: list[int], added: list[dict[str, Any]], chats: str) -> bool:
    """Return whether llama.cpp should drop the spaces after added tokens, which it does for all or for none.

    If a chat depends on it, spare rows get the texts that llama.cpp then needs.
    """
    marks = [token for token in added if token["content"] not in _KEEP_SPACES]
    spaced = [token for token in marks if re.search(re.escape(token["content"]) + r"\s", chats)]
    is_wanted = all(token["rstrip"] for token in spaced) if spaced else any(token["rstrip"] for token in marks)
    missing = sorted({*_KEEP_SPACES, "</s>"} - {*tokens})
    spare = [index for index, type in enumerate(types) if type == _UNUSED and spaced]
    if not is_wanted or len(missing) > len(spare):
        return False
    for index, text in zip(reversed(spare), missing, strict=False):
        tokens[index] = text
    return True


def needs_typed_space(tokenizer: Any) -> bool:
    """Whether the file leaves out the space that SentencePiece puts before a text, so as to get chats right.

    llama.cpp puts it after each added token too, or nowhere. A plain prompt can bring its own.
    """
    chats, marks = generating.sample_chats(tokenizer), tuple(tokenizer.get_added_vocab())
    is_once = getattr(tokenizer.backend_tokenizer.pre_tokenizer, "prepend_scheme", None) == "first"
    return is_once and bool(chats) and all(chat.startswith(marks) for chat in chats)


def ends_by_need(model: LanguageModel, tokenizer: Any) -> tuple[list[int], list[str]]:
    """Return the end tokens, with those last that need no role, and the texts of any that llama.cpp can't stop at."""
    if not model.module.can_generate():
        return [end for end in (trailing_token(tokenizer), tokenizer.eos_token_id) if end is not None][:1], []
    first, *others = generating.end_tokens(model.module, tokenizer)
    text = tokenizer.convert_ids_to_tokens
    ends = [first, *(sorted(others, key=lambda end: text(end) in _KNOWN_ENDS) if len(others) > 2 else others)]
    return ends, [str(text(end) or end) for end in ends[len(_END_ROLES) :] if text(end) not in _KNOWN_ENDS]


def _add_roles(file: Any, model: LanguageModel, tokenizer: Any, rows: int, unknown: int | None) -> None:
    first, ends = leading_token(tokenizer), ends_by_need(model, tokenizer)[0]
    last = closing_token(tokenizer) if model.module.can_generate() else trailing_token(tokenizer)
    ids = {
        "bos": tokenizer.bos_token_id if first is None else first,
        "unknown": unknown,
        "padding": tokenizer.pad_token_id,
        **({} if last is None else {"seperator": last, "mask": tokenizer.mask_token_id}),  # The key is spelled so.
        **dict(zip(_END_ROLES, ends, strict=False)),
    }
    for role, index in ids.items():
        if index is not None and index < rows:
            file.add_uint32(f"tokenizer.ggml.{role}_token_id", index)
    file.add_array("tokenizer.ggml.eos_token_ids", ends)  # Ollama's own engine reads these.
    file.add_add_bos_token(first is not None)
    # A decoder's tokenizer that appends its end token was saved for training. A prompt must stay open.
    file.add_add_eos_token(last is not None)
    if last is not None:
        # Each text of a pair gets the end token. This says whether another one stands between them, as in RoBERTa.
        file.add_add_sep_token(tokenizer.num_special_tokens_to_add(pair=True) > 3)
