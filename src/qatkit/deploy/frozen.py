"""The frozen model: every number that a file needs, in no runtime's terms. A writer reads this and nothing else."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from qatkit.errors import QuantizationError
from qatkit.kernels import Grid
from qatkit.passes.freezing import FrozenLayer
from qatkit.quantizers.quantizer import Clip
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.targets.target import Target


class FrozenActivation(NamedTuple):
    """One use of an activation's quantizer.

    Attributes:
        grid: as it was on the example.
        clip: the ReLU that it has absorbed.
        constant: whether ``grid`` is one scale and zero point that hold for every input. If not, the file has to
            compute the grid as the trace does.
        hand_placed: whether the model's own code quantizes it, outside any site.
    """

    name: str
    grid: Grid
    clip: Clip = None
    constant: bool = True
    per_token: bool = False
    hand_placed: bool = False


@dataclass(kw_only=True)
class FrozenModel:
    """A model in float32 on the CPU, with what one run of its example met.

    Attributes:
        dynamic_shapes: as given to ``export``.
        inputs: the example's tensors by name.
        outputs: what the model returned for them, by name.
        uses: the activations and the layers, in the order in which they ran. Writers know them by their index.
        float_layers: the weighted ops that ran in float, with the reason.
        sources: for each layer, the ids of the parameters and buffers that its weight is computed from.
        replaced: the ids of those whose float values nothing needs any more.
    """

    model: nn.Module
    engine: Engine
    target: Target
    example: Inputs
    dynamic_shapes: Any = None
    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    uses: list[FrozenActivation | FrozenLayer] = field(default_factory=list)
    float_layers: dict[str, str] = field(default_factory=dict)
    sources: dict[int, frozenset[int]] = field(default_factory=dict)
    replaced: frozenset[int] = frozenset()

    @property
    def activations(self) -> dict[int, FrozenActivation]:
        return {index: use for index, use in enumerate(self.uses) if isinstance(use, FrozenActivation)}

    @property
    def layers(self) -> dict[int, FrozenLayer]:
        return {index: use for index, use in enumerate(self.uses) if isinstance(use, FrozenLayer)}


class Cursor:
    """How far a later run has got in a frozen model's uses, which it has to meet in the same order."""

    def __init__(self, frozen: FrozenModel) -> None:
        self.uses, self.index = frozen.uses, -1

    def next(self, name: str | None) -> int:
        """Return the index of the next use. It has this name or, for None, is placed by hand."""
        self.index += 1
        use = self.uses[self.index] if self.index < len(self.uses) else None
        if use is None or (not use.hand_placed if name is None else use.name != name):
            raise _other_path(name or "a hand-placed quantizer", use.name if use else "the end")
        return self.index

    def finish(self) -> None:
        if self.index + 1 < len(self.uses):
            raise _other_path("the end", self.uses[self.index + 1].name)


def _other_path(found: str, expected: str) -> QuantizationError:
    return QuantizationError(
        f"the model takes different paths on the same input: it reached {found} in place of {expected}; make its "
        "forward deterministic in eval mode"
    )
