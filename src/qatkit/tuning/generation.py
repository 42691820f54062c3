"""``generate_batches``: text that the float model writes itself, for when there is no data."""

import contextlib
import re
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.models.pretrained import cache_keyword, generates_text
from qatkit.models.reference import float_model
from qatkit.models.weights import has_block_scales
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import check_module, find_engine
from qatkit.snapshots import device_of, evaluating
from qatkit.support.checks import check_integer
from qatkit.support.errors import QuantizationError, explained
from qatkit.support.progress import track
from qatkit.targets import target_named
from qatkit.targets.generating import as_parts, needs_parts
from qatkit.targets.gguf.tokenizers import tokenization
from qatkit.tuning.hessian import draw
from qatkit.tuning.logits import Head, why_not_blockwise
from qatkit.tuning.walker import Walker

TOKENS = 18_432
MOST_TOKENS = 100_000_000
_LENGTH, _ROWS = 256, 2  # Of a batch.
_SHORTEST = 4
_CACHE_BYTES, _MOST_ROWS = 1 << 29, 80  # For the rows that are written at once. A large model may take more bytes.
_CHAT_EVERY = 4
_COMMON_TOKENS = 20_000  # Vocabularies list the common ones first.
_MARK = "QATKITQUESTION"


def generate_batches(
    model: nn.Module, tokenizer: Any, *, tokens: int = TOKENS, length: int | None = None, seed: int = 0
) -> list[dict[str, Tensor]]:
    """Sample text from a causal language model of transformers, in float, as batches for ``finetune`` or ``refine``.

    Most rows start from a random word. If the tokenizer has a chat template, every fourth starts where that opens a
    user's message, and the model writes both sides. The model and the global random state stay as they were.

    Args:
        tokens: at least so many in all. A batch has ``input_ids`` and ``attention_mask`` of 2 rows.
        length: the tokens in a row, if the model takes so many. By default 256, or fewer for few ``tokens``.
        seed: the same gives the same text on the same machine. Give each rank its own.
    """
    check_module(model)
    return generated(model, tokenizer, tokens, seed, device_of(model), length)


def generated(
    model: Any, tokenizer: Any, tokens: int, seed: int, device: torch.device, length: int | None = None
) -> list[dict[str, Tensor]]:
    """A model that is tuned block by block need not be on ``device``: its blocks then go there in turn."""
    engine, walker = find_engine(model), None
    check_integer("generate_batches", "tokens", tokens, 1, MOST_TOKENS)
    check_integer("generate_batches", "seed", seed, 0)
    length = min(_LENGTH, max(16, tokens // 8)) if length is None else length
    check_integer("generate_batches", "length", length, _SHORTEST, MOST_TOKENS)
    config = getattr(model, "config", None)
    if config is None or config.is_encoder_decoder or not generates_text(model):
        raise QuantizationError(f"generate_batches needs a causal language model, not a {type(model).__name__}")
    if not hasattr(tokenizer, "convert_ids_to_tokens"):
        raise QuantizationError(f"generate_batches needs a tokenizer of transformers, not {type(tokenizer).__name__}")
    if engine is not None and target_named(engine.plan.target).ggml:
        tokenization(tokenizer)  # Before any work is spent on a model that could not be written.
    if engine is not None and has_block_scales(engine):
        is_slow = device.type == "cpu" and model.dtype != torch.float32 and not _multiplies_fast(model.dtype)
        if (is_slow or device != device_of(model)) and not why_not_blockwise(engine):
            walker = Walker(engine, device=device)
    length = min(length, getattr(config.get_text_config(), "max_position_embeddings", None) or length)
    generator = torch.Generator().manual_seed(seed)
    starts = _starts(model, tokenizer, -(-tokens // (length * _ROWS)) * _ROWS, length, generator)
    rounds = -(-len(starts) // _rows_at_once(model, length))
    with evaluating(model), contextlib.nullcontext() if engine is None else float_model(engine):
        parts = zip(range(rounds), starts.tensor_split(rounds), strict=True)
        rows = [
            _continued(model, walker, part, generator, f"Writing text, part {n + 1} of {rounds}") for n, part in parts
        ]
    keys = (
        ("input_ids", "labels")
        if engine is not None and "labels" in engine.plan.example["keywords"]
        else ("input_ids",)
    )
    return [dict.fromkeys(keys, ids) | {"attention_mask": torch.ones_like(ids)} for ids in torch.cat(rows).split(_ROWS)]


def _starts(model: Any, tokenizer: Any, count: int, length: int, generator: torch.Generator) -> Tensor:
    """Return the rows, with -1 where the model is to write."""
    known = min(len(tokenizer), model.get_input_embeddings().weight.shape[0], _COMMON_TOKENS)
    names, special = tokenizer.convert_ids_to_tokens(range(known)), set(tokenizer.all_special_ids)
    plain = [index for index, name in enumerate(names) if name is not None and index not in special]
    words = [index for index in plain if re.fullmatch(r"[Ġ▁]?[^\W\d_]{2,}", names[index])] or plain
    opening = tokenizer("a").input_ids[:1]
    opening = opening if opening[0] in special else []
    rows = torch.full((count, length), -1, device="cpu")
    chat: list[int] = []
    if getattr(tokenizer, "chat_template", None):
        with explained("the tokenizer's chat template failed on a user's message"):
            content = as_parts(_MARK) if needs_parts(tokenizer) else _MARK
            text = tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
        chat = tokenizer(text.partition(_MARK)[0], add_special_tokens=False).input_ids[: length // 2]
    for row, pick in enumerate(torch.randint(len(words), (count,), generator=generator, device="cpu").tolist()):
        start = chat if chat and row % _CHAT_EVERY == 1 else [*opening, words[pick]]
        rows[row, : len(start)] = torch.tensor(start)
    return rows


def _rows_at_once(model: Any, length: int) -> int:
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1  # A state-space model has none.
    first = config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config
    shared = (getattr(first, "num_key_value_heads", None) or heads) / heads
    each = 2 * config.num_hidden_layers * config.hidden_size * shared * length * model.dtype.itemsize
    room = max(_CACHE_BYTES, 0.4 * sum(parameter.nbytes for parameter in model.parameters()))
    return max(_ROWS, min(_MOST_ROWS, int(room / each)))


def _multiplies_fast(dtype: torch.dtype) -> bool:
    """Whether this CPU has kernels for a type of 16 bits. Without them, widening each weight on the way is faster."""
    return dtype == torch.bfloat16 and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _cache(config: Any, length: int) -> Any:
    """Return a key/value cache that grows in place. The usual one copies itself for each token."""
    from transformers import cache_utils

    class Layer(cache_utils.DynamicLayer):
        def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
            if not (start := self.get_seq_length()):
                self.lazy_initialization(keys, values)
                self.room = [x.new_empty(*x.shape[:2], length, x.shape[3]) for x in (keys, values)]
            self.keys, self.values = (room[:, :, : start + keys.shape[2]] for room in self.room)
            self.keys[:, :, start:], self.values[:, :, start:] = keys, values
            return self.keys, self.values

    cache = cache_utils.DynamicCache(config=config)
    cache.layers = [Layer() if type(layer) is cache_utils.DynamicLayer else layer for layer in cache.layers]
    return cache


def _continued(model: Any, walker: Walker | None, rows: Tensor, generator: torch.Generator, description: str) -> Tensor:
    rows, cache = rows.to(device_of(model), copy=True), _cache(model.config, rows.shape[1])
    head = None if walker is None else Head(walker, walker.weights.original)
    for place in track(range(1, rows.shape[1]), description, piped=True):
        inputs = Inputs((), {"input_ids": rows[:, place - 1 : place], cache_keyword(model): cache, "use_cache": True})
        if walker is None or head is None:
            logits = inputs.run(model, "the model could not generate").logits[:, -1]
        else:
            logits = head(walker.run(inputs, walker.weights.original)[:, -1])
        probabilities = logits.float().softmax(1).to(rows.device)
        if probabilities.isnan().any():
            raise QuantizationError("the float model gives NaN; check its weights, or load it in another dtype")
        rows[:, place] = torch.where(rows[:, place] < 0, draw(probabilities, generator), rows[:, place])
    return rows.cpu()
