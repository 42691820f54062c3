"""Greedy decoding over the three graphs of an encoder-decoder, in PyTorch or in a runtime."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from qatkit.deploy.freeze import layouts

GraphFunction = Callable[[dict[str, Tensor]], dict[str, Tensor]]


def in_pytorch(model: Any) -> dict[str, GraphFunction]:
    encoder, decoder = layouts.Encoder(model), layouts.Decoder(model)
    steps = dict.fromkeys((layouts.DECODER, layouts.WITH_PAST), lambda inputs: decoder(**inputs))
    return {layouts.ENCODER: lambda inputs: encoder(**inputs), **steps}


def _forced(settings: Any) -> list[int | None]:
    """Return the tokens after the first that are not the model's to choose. Whisper does choose its language."""
    if (plain := getattr(settings, "no_timestamps_token_id", None)) is None:
        return [settings.forced_bos_token_id]
    return [None, settings.task_to_id["transcribe"], plain] if getattr(settings, "is_multilingual", False) else [plain]


@torch.no_grad()
def greedy(graphs: Mapping[str, GraphFunction], model: Any, batch: Mapping[str, Tensor], most: int) -> Tensor:
    """Return rows from the start token on, each filled up with its end token."""
    settings, main = model.generation_config, model.main_input_name
    mask = {"encoder_attention_mask": batch["attention_mask"]} if main == "input_ids" else {}
    source = {main: batch[main]} | ({"attention_mask": batch["attention_mask"]} if mask else {})
    start = next(n for n in (settings.decoder_start_token_id, settings.bos_token_id, 0) if n is not None)
    ends = torch.tensor(-1 if settings.eos_token_id is None else settings.eos_token_id).flatten()
    rows, forced = [torch.full((len(batch[main]),), start)], _forced(settings)
    is_done = torch.zeros_like(rows[0], dtype=torch.bool)
    graph, carried = layouts.DECODER, {"encoder_hidden_states": graphs[layouts.ENCODER](source)["last_hidden_state"]}
    limits = (getattr(model.config, key, None) for key in ("max_target_positions", "max_position_embeddings"))
    for step in range(min([most, *(limit - 1 for limit in limits if limit)])):
        outputs = graphs[graph]({"input_ids": rows[-1][:, None], **mask, **carried})
        graph, carried = layouts.WITH_PAST, (carried if step else {}) | layouts.as_past(outputs)
        logits = outputs["logits"][:, -1]
        logits[:, [n for n in settings.suppress_tokens or () if n < logits.shape[1]]] = -torch.inf
        given = forced[step] if step < len(forced) else None
        rows.append(torch.where(is_done, rows[-1], logits.argmax(1) if given is None else given))
        if (is_done := is_done | torch.isin(rows[-1], ends)).all():
            break
    return torch.stack(rows, 1)
