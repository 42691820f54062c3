"""The keys of a GGUF file: the model's sizes, and its tokenizer."""

import re
import warnings
from pathlib import PurePath
from typing import Any

from qatkit.errors import QuantizationError, QuantizationWarning
from qatkit.targets.decoders import LanguageModel
from qatkit.targets.ggml_tokenizers import tokenization

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_PHI_3 = re.compile("(phi)-?3", re.IGNORECASE)


def context_length(model: LanguageModel) -> int:
    """Return how many tokens llama.cpp and the model attend to alike."""
    config = model.config
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None) if slides and not model.architecture.has_window else None
    return min(config.max_position_embeddings, window or config.max_position_embeddings)


def add_sizes(file: Any, model: LanguageModel) -> None:
    config, rope = model.config, model.rope()
    if context_length(model) < config.max_position_embeddings:
        message = (
            f"llama.cpp ignores this model's sliding window, so the file's context length is {context_length(model)} "
            "tokens, up to which the two agree"
        )
        warnings.warn(message, QuantizationWarning, stacklevel=2)
    file.add_context_length(context_length(model))
    file.add_embedding_length(config.hidden_size)
    file.add_block_count(config.num_hidden_layers)
    file.add_head_count(config.num_attention_heads)
    if not model.architecture.ropes:
        file.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        file.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count_kv(model.shared_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_key_length(model.head_size)
    file.add_value_length(model.head_size)
    file.add_rope_dimension_count(int(model.head_size * (rope.get("partial_rotary_factor") or 1)))
    file.add_rope_freq_base(rope["rope_theta"])
    name = model.architecture.name
    if rope.get("rope_type") in ("linear", "yarn"):
        file.add_string(f"{name}.rope.scaling.type", rope["rope_type"])
        file.add_rope_scaling_factor(rope["factor"])
    if rope.get("rope_type") in ("yarn", "longrope"):
        file.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope.get("rope_type") == "longrope":
        file.add_rope_scaling_attn_factors(model.module.model.rotary_emb.attention_scaling)
    if model.architecture.has_window:
        file.add_sliding_window(config.sliding_window)
        file.add_float32(f"{name}.rope.freq_base_swa", model.rope("sliding_attention")["rope_theta"])
    elif name == "phi3":
        file.add_sliding_window(0)


def add_tokenizer(file: Any, model: LanguageModel, tokenizer: Any) -> None:
    kind, rows = tokenization(tokenizer), model.module.get_input_embeddings().weight.shape[0]
    vocabulary, is_pieces = kind.data["model"]["vocab"], kind.model == "llama"
    added = [token for token in kind.data["added_tokens"] if token["id"] < rows]
    if (needed := max(vocabulary.values()) + 1) > rows:
        raise QuantizationError(f"the tokenizer has {needed:,} tokens and the model {rows:,}; pass the model's own")
    tokens, types = [f"[PAD{index}]" for index in range(rows)], [_UNUSED] * rows
    for text, index in vocabulary.items():
        tokens[index], types[index] = text, _BYTE if is_pieces and re.fullmatch(r"<0x[0-9A-F]{2}>", text) else _NORMAL
    for token in added:
        text, index = token["content"], token["id"]
        if types[index] != _BYTE:
            types[index] = _CONTROL if token["special"] else _USER_DEFINED
            tokens[index] = text.replace("▁", " ") if is_pieces and not token["special"] else text
    if is_pieces and tokenizer.unk_token_id is not None:
        types[tokenizer.unk_token_id] = _UNKNOWN
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in kind.data["model"]["merges"]]
    file.add_name(_name(model, added))
    file.add_vocab_size(rows)
    file.add_tokenizer_model(kind.model)
    file.add_tokenizer_pre(kind.pre)
    file.add_token_list(tokens)
    file.add_token_types(types)
    if is_pieces:
        # llama.cpp merges first the pair whose result scores highest.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        file.add_token_scores([-float(ranks.get(text, len(merges))) for text in tokens])
        file.add_add_space_prefix(kind.add_space_prefix)
    elif merges:
        file.add_token_merges([" ".join(merge) for merge in merges])
    else:
        raise QuantizationError("the tokenizer has no merges, and llama.cpp loads no byte-level BPE without them")
    _add_special_tokens(file, model, tokenizer, rows)


def _name(model: LanguageModel, added: list[dict[str, Any]]) -> str:
    """It is by a name with Phi-3 in it that llama.cpp drops the spaces after special tokens."""
    name, strips = PurePath(model.config.name_or_path).name or model.architecture.name, any(t["rstrip"] for t in added)
    if strips and {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= {token["content"] for token in added}:
        return name if _PHI_3.search(name) else f"{name} (Phi-3)"
    return _PHI_3.sub(r"\1 3", name)


def _add_special_tokens(file: Any, model: LanguageModel, tokenizer: Any, rows: int) -> None:
    plain, whole = (tokenizer("a", add_special_tokens=special).input_ids for special in (False, True))
    adds_first, adds_last = whole[0] != plain[0], whole[-1] != plain[-1]
    ends = getattr(model.module.generation_config, "eos_token_id", None)
    others = [end for end in (ends if isinstance(ends, list) else []) if end != tokenizer.eos_token_id]
    ids = {
        "bos": whole[0] if adds_first else tokenizer.bos_token_id,
        "eos": tokenizer.eos_token_id,
        "unknown": tokenizer.unk_token_id,
        "padding": tokenizer.pad_token_id,
        **dict(zip(("eot", "eom"), others, strict=False)),
    }
    for role, index in ids.items():
        if index is not None and index < rows:
            file.add_uint32(f"tokenizer.ggml.{role}_token_id", index)
    file.add_add_bos_token(adds_first)
    file.add_add_eos_token(adds_last)
    if template := tokenizer.chat_template:
        named = (
            [{"name": name, "template": text} for name, text in template.items()] if isinstance(template, dict) else []
        )
        file.add_chat_template(named or template)
