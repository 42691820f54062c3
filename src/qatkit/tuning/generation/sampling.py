"""The loop that samples the next token of many passages at once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qatkit.models.pretrained import cache_keyword
from qatkit.recording.inputs import Inputs
from qatkit.support.errors import QuantizationError
from qatkit.support.progress import track
from qatkit.tuning.draws import draw
from qatkit.tuning.generation.cache import new_cache
from qatkit.tuning.generation.passages import Openings, Passage
from qatkit.tuning.generation.placement import Placement

_CPU_LOGITS, _GPU_LOGITS = 1 << 20, 1 << 25  # So many become probabilities at a time.


def complete(model: Any, passages: Sequence[Passage], openings: Openings, plan: Placement, seed: int) -> None:
    """Append the model's tokens to each passage. Where it ends one early, another opening follows."""
    random, steps = torch.Generator().manual_seed(seed), plan.passage + len(openings.start) - 1
    keyword, cache = cache_keyword(model), None
    for count in track(range(-(-len(passages) // plan.rows) * steps), "Writing text", piped=True):
        part, place = divmod(count, steps)
        some = passages[part * plan.rows : (part + 1) * plan.rows]
        cache = cache if place else new_cache(model.config, steps)
        ids = torch.tensor([[passage.tokens[place]] for passage in some], device="cpu").to(plan.device)
        inputs = Inputs((), {"input_ids": ids, keyword: cache, "use_cache": True})
        drawn = sampled(inputs.run(model, "the model could not generate").logits[:, -1], random)
        for passage, token in zip(some, drawn, strict=True):
            if len(passage.tokens) == place + 1:
                following = openings.draw(passage.is_chat) if token in openings.ends else []
                passage.tokens.extend(following or [token])


def sampled(logits: Tensor, random: torch.Generator) -> list[int]:
    """Draw a token for each row."""
    tokens = []
    for some in logits.split(max(1, (_CPU_LOGITS if logits.is_cpu else _GPU_LOGITS) // logits.shape[1])):
        probabilities = some.float().softmax(1)
        if probabilities[:, 0].isnan().any():  # One NaN spreads to its whole row.
            raise QuantizationError("the float model gives NaN; check its weights, or load it in another dtype")
        tokens += draw(probabilities, random).tolist()
    return tokens
