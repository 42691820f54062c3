"""How much work goes into tuning. Each effort is a row."""

from typing import NamedTuple

from qatkit.support.checks import check_choice

_NARROW = 512  # A model of this width gets the tokens that the table gives.


class Effort(NamedTuple):
    """One row of ``EFFORTS``.

    Attributes:
        tokens: for a narrow language model. Hessians are estimated from these, so a wider one needs more.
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
        return int(self.tokens * max(min(width / _NARROW, 1), width / (4 * _NARROW)))


EFFORTS = {
    effort.name: effort
    for effort in (
        Effort("quick", 4096, 0, 0, 0.25),
        Effort("standard", 16_384, 0, 16, 1),
        Effort("thorough", 65_536, 64, 128, 4),
    )
}
DEFAULT_EFFORT = "standard"


def effort_named(caller: str, name: str) -> Effort:
    check_choice(caller, "effort", name, tuple(EFFORTS))
    return EFFORTS[name]
