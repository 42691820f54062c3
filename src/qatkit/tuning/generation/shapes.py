"""How generated text is cut into batches. That depends on no device and no seed, so all ranks agree on it."""

from typing import Any

from qatkit.models.pretrained import generates_text
from qatkit.support.checks import check_integer
from qatkit.support.errors import QuantizationError

_MOST_TOKENS = 100_000_000
_SHORTEST, _PAIRED, _SHORT, _LONG = 4, 256, 512, 2048  # Tokens in a row.
_FEWEST_BATCHES = 8  # Fewer tokens make shorter rows, so that some can be held out.
_LONG_FROM = 8192  # Tokens in all.
_LONG_EVERY = 9  # Batches. Tuning validates on the first of every nine, which is never a long one.
_SHORT_AT_END = 6  # Batches. The command scores the last ones.


def text_config(model: Any) -> Any:
    """Return the config of a causal language model's decoder, or raise if it is any other model."""
    config = getattr(model, "config", None)
    if config is None or config.is_encoder_decoder or not generates_text(model):
        raise QuantizationError(f"generate_batches needs a causal language model, not a {type(model).__name__}")
    return config.get_text_config()


def batch_shapes(model: Any, tokens: int, length: int | None = None) -> list[tuple[int, int]]:
    """Return the number of rows and their length for each batch that would be generated."""
    check_integer("generate_batches", "tokens", tokens, 1, _MOST_TOKENS)
    if length is not None:
        check_integer("generate_batches", "length", length, _SHORTEST, _MOST_TOKENS)
    limit = getattr(text_config(model), "max_position_embeddings", None) or _MOST_TOKENS
    if length is not None or limit < _SHORT or tokens < _FEWEST_BATCHES * _SHORT:
        length = min(limit, length or min(_PAIRED, max(16, tokens // _FEWEST_BATCHES)))
        return [(2, length)] * -(-tokens // (2 * length))
    shapes: list[tuple[int, int]] = []
    long, left = min(limit, _LONG if tokens >= _LONG_FROM else _SHORT), tokens
    while left > 0:
        is_long = len(shapes) % _LONG_EVERY == 1 and left >= long + _SHORT_AT_END * _SHORT
        shapes.append((1, long if is_long else _SHORT))
        left -= shapes[-1][1]
    return shapes
