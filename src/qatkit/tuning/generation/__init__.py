"""``generate_batches``: text that the float model writes itself, for when there is no data.

Steps in sequence are what costs, so the model writes many short passages at once, and those are packed into rows.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.models.reference import float_model
from qatkit.run.engine import check_module, find_engine
from qatkit.snapshots import device_of, evaluating
from qatkit.support.checks import check_integer
from qatkit.support.errors import QuantizationError
from qatkit.targets import target_named
from qatkit.targets.gguf.tokenizers import tokenization
from qatkit.tuning.generation.cost import Cost, estimate
from qatkit.tuning.generation.passages import Openings, packed
from qatkit.tuning.generation.placement import placed, plan_for
from qatkit.tuning.generation.sampling import complete
from qatkit.tuning.generation.shapes import batch_shapes, text_config
from qatkit.tuning.training.effort import DEFAULT_EFFORT, effort_named

__all__ = ["Cost", "batch_shapes", "estimate", "generate_batches", "generated"]


def generate_batches(
    model: nn.Module,
    tokenizer: Any,
    *,
    tokens: int | None = None,
    length: int | None = None,
    seed: int = 0,
    effort: str = DEFAULT_EFFORT,
) -> list[dict[str, Tensor]]:
    """Sample text from a causal language model of transformers, in float, as batches for ``finetune`` or ``refine``.

    The model continues built-in openings of prose, code, mathematics and other languages. If the tokenizer has a chat
    template, every fourth row is a chat. The model and the global random state stay as they were.

    Args:
        tokens: at least so many in all. By default they follow from ``effort`` and the model's width.
        length: the tokens in each of a batch's 2 rows, if the model takes so many. By default a batch is one row of
            512 tokens or of 2,048, or two shorter rows for few ``tokens``.
        seed: the same gives the same text on the same machine. Give each rank its own.
        effort: ``"quick"``, ``"standard"`` or ``"thorough"``.
    """
    check_module(model)
    usual = effort_named("generate_batches", effort).tokens_for(text_config(model).hidden_size)
    return generated(model, tokenizer, usual if tokens is None else tokens, seed, device_of(model), length)


def generated(
    model: Any, tokenizer: Any, tokens: int, seed: int, device: torch.device, length: int | None = None
) -> list[dict[str, Tensor]]:
    """Return batches of ``batch_shapes``. A model on the CPU computes on ``device``, as far as that has room."""
    engine, shapes = find_engine(model), batch_shapes(model, tokens, length)
    check_integer("generate_batches", "seed", seed, 0)
    if not hasattr(tokenizer, "convert_ids_to_tokens"):
        raise QuantizationError(f"generate_batches needs a tokenizer of transformers, not {type(tokenizer).__name__}")
    if engine is not None and target_named(engine.plan.target).ggml:
        tokenization(tokenizer)  # Before any work is spent on a model that could not be written.
    lengths = [size for count, size in shapes for _ in range(count)]
    plan = plan_for(model, lengths, device)
    openings = Openings(model, tokenizer, plan.passage, seed)
    rows = openings.for_rows(lengths)
    in_float = contextlib.nullcontext() if engine is None else float_model(engine)
    with evaluating(model, keep_buffers=False), in_float, placed(model, plan):
        complete(model, [passage for row in rows for passage in row], openings, plan, seed)
    texts = (packed(row, plan.passage)[:size] for row, size in zip(rows, lengths, strict=True))
    batches = [torch.tensor([next(texts) for _ in range(count)], device="cpu") for count, _ in shapes]
    has_labels = engine is not None and "labels" in engine.plan.example["keywords"]
    keys = ("input_ids", "labels") if has_labels else ("input_ids",)
    return [dict.fromkeys(keys, ids) | {"attention_mask": torch.ones_like(ids)} for ids in batches]
