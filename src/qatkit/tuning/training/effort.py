"""How much work goes into tuning. Each effort is a row."""

from typing import Any, NamedTuple

from qatkit.models.spec import token_layers
from qatkit.run.engine import Engine
from qatkit.support.checks import check_choice
from qatkit.tuning.training.optimizer import is_very_coarse

_NARROW, _WIDE = 512, 2048  # Between these widths, a model gets the tokens that the table gives.


class Effort(NamedTuple):
    """One row of ``EFFORTS``.

    Attributes:
        tokens: for a small language model. Hessians are estimated from these, so a wide one needs more.
        language_steps: how many steps of distillation a language model takes once it is rounded.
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


def effort_named(caller: str, name: str) -> Effort:
    check_choice(caller, "effort", name, tuple(EFFORTS))
    return EFFORTS[name]


def hidden_size(model: Any) -> int:
    """Return the width of a language model, or of an encoder of text."""
    embedding: Any = token_layers(model)[0]
    return embedding.weight.shape[1]
