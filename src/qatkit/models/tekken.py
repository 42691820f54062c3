"""Mistral's own tokenizer, tekken.json, in the form of every other tokenizer of transformers."""

from pathlib import Path
from typing import Any

from qatkit.support.errors import QuantizationError


def with_backend(tokenizer: Any) -> Any:
    """Return a tokenizer of the ``tokenizers`` library with the ids of mistral-common. Any other is returned as it is.

    With mistral-common installed, ``AutoTokenizer`` gives a class that has no merges and no chat template to write.
    Without it, a folder that has only tekken.json gives a tokenizer that knows no first token and no end token.
    """
    is_bare = hasattr(tokenizer, "backend_tokenizer") and tokenizer.bos_token is None
    source = tokenizer.init_kwargs.get("vocab_file") if is_bare else getattr(tokenizer, "_tokenizer_path", None)
    if source is None or not Path(source).match("*tekken*.json"):
        return tokenizer
    from transformers.integrations.mistral import convert_tekken_tokenizer

    try:
        converted = convert_tekken_tokenizer(str(source), getattr(tokenizer, "chat_template", None))
    except OSError as error:
        raise QuantizationError(f"the tokenizer came from {source}, which can't be read: {error.strerror}") from error
    converted.add_bos_token, converted.name_or_path = True, tokenizer.name_or_path
    return converted
