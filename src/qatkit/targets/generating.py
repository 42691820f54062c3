"""The settings that shape a model's text: its end tokens, its sampling options and its chat template."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from qatkit.models import pretrained
from qatkit.models.saving import save_configs
from qatkit.support.errors import QuantizationError
from qatkit.targets.decoders import longest_text

# What transformers samples with where the generation config is silent. Each runtime has other defaults.
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
_TURNS = {"system": "Be brief.", "user": "Hello there, what is 12 + 345?", "assistant": "It is 357."}


def rows_of(model: Any) -> int:
    """Return how many tokens the model's embedding has a row for."""
    return model.get_input_embeddings().weight.shape[0]


def end_tokens(model: Any, tokenizer: Any) -> list[int]:
    """Return every id that ends a text, the tokenizer's own first."""
    given = [getattr(source, "eos_token_id", None) for source in (tokenizer, model.generation_config, model.config)]
    ends, rows = [end for ids in given for end in (ids if isinstance(ids, list | tuple) else [ids])], rows_of(model)
    if ends := [end for end in dict.fromkeys(ends) if end is not None and 0 <= end < rows]:
        return ends
    # Without one, a runtime stops at an ordinary token of its own choice. The model does not write these.
    if idle := [*range(len(tokenizer), rows), *(index for index in tokenizer.all_special_ids if index < rows)]:
        return idle[:1]
    raise QuantizationError("nothing names a token that ends a text; set model.generation_config.eos_token_id")


def sampling(model: Any) -> dict[str, Any]:
    """Return the settings by their names in transformers. Greedy search has a temperature of 0.

    A config that says nothing of sampling leaves it to the runtime, except that there is no penalty.
    """
    config = model.generation_config
    given = {key: value for key in _SAMPLING if (value := getattr(config, key, None)) is not None}
    found = _SAMPLING | given if given or config.do_sample is not None else {}
    found |= {"temperature": 0.0} if config.do_sample is False else {}
    return found | {"repetition_penalty": config.repetition_penalty or 1.0}


def rendered(tokenizer: Any, turns: Iterable[tuple[str, str]], **options: Any) -> str | None:
    """Return the prompt for a chat of roles and texts, or None if there is no template that takes it."""
    messages = [{"role": role, "content": text} for role, text in turns]
    with contextlib.suppress(Exception):  # A template can raise anything.
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
    return None


def as_parts(text: str) -> Any:
    return [{"type": "text", "text": text}]


def needs_parts(tokenizer: Any) -> bool:
    """Whether the chat template, as some for images do, loses a text that is not among a list of parts."""
    text = _TURNS["user"]
    plain, listed = (rendered(tokenizer, [("user", content)]) or "" for content in (text, as_parts(text)))
    return text not in plain and text in listed


def sample_chats(tokenizer: Any) -> list[str]:
    roles = ("system", "user", "assistant", "user")
    chats = (rendered(tokenizer, [(role, _TURNS[role]) for role in roles[first:]]) for first in (1, 0))
    return [chat for chat in chats if chat]


def without_rows(model: Any, tokenizer: Any) -> list[str]:
    """Return the tokens that the embedding has no row for."""
    rows = rows_of(model)
    return sorted(text for text, index in tokenizer.get_vocab().items() if index >= rows)


def fitting_tokenizer(model: Any, given: Any, holder: str) -> Any:
    """Return the tokenizer to write with a language model, or raise if the model could not read or end a prompt.

    ``given`` is the user's tokenizer, if any. ``holder`` names the file or folder that needs one, for the error.
    """
    given = getattr(given, "tokenizer", given) if hasattr(given, "image_processor") else given
    if (tokenizer := pretrained.own_preprocessor(model) if given is None else pretrained.as_trained(given)) is None:
        raise QuantizationError(f"{holder} holds the tokenizer, and the model's name gave none; pass tokenizer=")
    if not hasattr(tokenizer, "get_vocab") or not hasattr(tokenizer, "save_pretrained"):
        raise QuantizationError(
            f"tokenizer must be one from transformers.AutoTokenizer.from_pretrained, not {type(tokenizer).__name__}"
        )
    if tokenizer.vocab_size > (rows := rows_of(model)):
        raise QuantizationError(
            f"the tokenizer has {tokenizer.vocab_size:,} tokens and the model {rows:,}; pass the model's own"
        )
    texts = ("a", *sample_chats(tokenizer))
    needed = [tokenizer.eos_token_id or 0, *(i for text in texts for i in tokenizer(text, verbose=False).input_ids)]
    if missing := [index for index in dict.fromkeys(needed) if index >= rows]:
        raise QuantizationError(
            f"the model's embedding has no row for {', '.join(tokenizer.convert_ids_to_tokens(missing))}, which the "
            "tokenizer needs for a prompt or its end; call model.resize_token_embeddings(len(tokenizer)) before "
            "prepare and train the new rows, or use the tokenizer that the model was trained with"
        )
    if model.can_generate():
        end_tokens(model, tokenizer)
    return tokenizer


def save(model: Any, tokenizer: Any, folder: Path, **settings: Any) -> None:
    """Write the configs and the tokenizer of a language model's folder, with all end tokens and the whole context."""
    text = model.config.get_text_config()
    of_text: dict[str, Any] = {key: settings[key] for key in ("tie_word_embeddings", "dtype") if key in settings}
    if (getattr(text, "rope_parameters", None) or {}).get("rope_type") == "yarn":
        of_text["max_position_embeddings"] = longest_text(text)  # vLLM applies only a linear factor by itself.
    save_configs(model, tokenizer, folder, **settings)
    with pretrained.edited(folder / "config.json") as config:
        config.get("text_config", config).update(of_text)
    if not model.can_generate():
        return
    with pretrained.edited(folder / "generation_config.json") as config:
        ends = end_tokens(model, tokenizer)
        config["eos_token_id"] = ends if len(ends) > 1 else ends[0]
        config.pop("_from_model_config", None)  # With it, transformers 4 may go back to the model's config.
