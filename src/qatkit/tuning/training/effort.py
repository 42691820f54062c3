"""How much work goes into tuning. Each effort is a row."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from qatkit.models.spec import token_layers
from qatkit.run.engine import Engine
from qatkit.support.checks import check_choice
from qatkit.tuning.training.optimizer import is_very_coarse

_NARROW, _WIDE = 512, 2048  # Between these widths, a model gets the tokens that the table gives.
_MOST_TOKENS = 1 << 22


class Effort(NamedTuple):
    """One row of ``EFFORTS``.

    Attributes:
        tokens: for a small language model. Hessians are estimated from these, so a wide one needs more.
        language_steps: how many steps of distillation a language model takes once it is rounded. With any, its
            blocks are fitted first.
        coarse_steps: the same if most of its weights have under 4 bits, where training gains more.
        step_factor: on the usual steps of any other model.
    """

    name: str
    tokens: int
    language_steps: int
    coarse_steps: int
    step_factor: float

    def tokens_for(self, width: int) -> int:
        """Return how many tokens to tune a language model on, given the size of its hidden state."""
        return round(self.tokens * max(min(width / _NARROW, 1) ** (2 / 3), width / _WIDE))

    def steps_for(self, engine: Engine) -> int:
        """Return how many steps a prepared language model takes once it is rounded."""
        return self.coarse_steps if is_very_coarse(engine) else self.language_steps


EFFORTS = {
    effort.name: effort
    for effort in (
        Effort("quick", 4608, 0, 0, 0.25),
        Effort("standard", 16_896, 0, 16, 1),
        Effort("thorough", 73_728, 64, 128, 4),
    )
}
DEFAULT_EFFORT = "standard"
MOST_MINUTES = 30 * 24 * 60


def effort_named(caller: str, name: str) -> Effort:
    check_choice(caller, "effort", name, tuple(EFFORTS))
    return EFFORTS[name]


def effort_within(seconds: float, needs: Callable[[Effort], float]) -> Effort:
    """Return ``thorough`` with as much text as fits the time, given the seconds that an effort ``needs``.

    Rounding gains more from text than training does. So where the time is short, training goes first.
    """
    quick, standard, thorough = EFFORTS.values()

    def with_tokens(tokens: int) -> Effort:
        share = max(0.0, (tokens - standard.tokens) / (thorough.tokens - standard.tokens))
        steps, coarse = (math.ceil(count * share) for count in (thorough.language_steps, thorough.coarse_steps))
        return thorough._replace(tokens=tokens, language_steps=steps, coarse_steps=coarse)

    least, most = quick.tokens, _MOST_TOKENS
    while most > 1.05 * least:
        middle = math.isqrt(least * most)
        least, most = (middle, most) if needs(with_tokens(middle)) <= seconds else (least, middle)
    return with_tokens(least)


def hidden_size(model: Any) -> int:
    """Return the width of a language model, or of an encoder of text."""
    embedding: Any = token_layers(model)[0]
    return embedding.weight.shape[1]
