"""What one run of the example met, in order.

torch.export traces with tensors that have no values. So the example is run first, and the trace then meets the same
activations and layers in the same order and takes their numbers from here. Verification follows that order too.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor

from qatkit import kernels
from qatkit.errors import QuantizationError
from qatkit.kernels import Grid
from qatkit.passes.freezing import FrozenLayer
from qatkit.plan import Site
from qatkit.quantizers.quantizer import Quantizer
from qatkit.run.engine import Engine
from qatkit.run.simulation import Clip, Simulation


class Activation(NamedTuple):
    """One use of an activation quantizer, with the ReLU that it absorbed.

    Attributes:
        form: how the file holds it: Q/DQ with the constants of ``grid``, Q/DQ with a computed scale, or float ops;
            or, for FP8 and integers alike, with scales computed per ``"token"`` or for the whole ``"tensor"``.
    """

    name: str
    grid: Grid
    clip: Clip = None
    form: Literal["static", "computed", "float", "token", "tensor"] = "static"


class Tap(NamedTuple):
    """Where the file holds the codes of an activation, and the code of zero there; None if it holds the values.

    Attributes:
        scale: where it holds their scales, if it computes them.
    """

    value: str
    dtype: int
    zero_point: int | None
    scale: str | None = None


class Layer(NamedTuple):
    """One use of a quantized weight.

    Attributes:
        own_bias: whether the op's bias is in ``frozen``; otherwise the op computes it as the float model does.
    """

    site: Site
    frozen: FrozenLayer
    own_bias: bool = False


@dataclass
class Script:
    """The uses in order, and the weighted ops that ran in float.

    Attributes:
        placed: for each call of a hand-placed quantizer, its name and whether it got a weight.
    """

    activations: list[Activation] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    placed: list[tuple[str, bool]] = field(default_factory=list)
    floats: dict[str, str] = field(default_factory=dict)


class Cursor:
    """How far a later run has got in the script."""

    def __init__(self, script: Script) -> None:
        self.script, self.activations, self.layers, self.placed = script, 0, 0, 0

    def next_activation(self, name: str) -> int:
        _expect(name, [use.name for use in self.script.activations[self.activations : self.activations + 1]])
        self.activations += 1
        return self.activations - 1

    def next_layer(self, name: str) -> int:
        _expect(name, [use.site.name for use in self.script.layers[self.layers : self.layers + 1]])
        self.layers += 1
        return self.layers - 1

    def next_placed(self) -> tuple[str, bool]:
        if self.placed == len(self.script.placed):
            _expect("a hand-placed quantizer", [])
        self.placed += 1
        return self.script.placed[self.placed - 1]

    def finish(self) -> None:
        left = [use.name for use in self.script.activations[self.activations :]]
        left += [use.site.name for use in self.script.layers[self.layers :]]
        if left:
            _expect("the end", left)


def _expect(found: str, expected: list[str]) -> None:
    if [found] != expected[:1]:
        raise QuantizationError(
            f"the model takes different paths on the same input: it reached {found} in place of "
            f"{expected[0] if expected else 'the end'}; make its forward deterministic in eval mode"
        )


class ScriptedRun(Simulation):
    """An eval run that also sees the quantizers that are no part of the plan."""

    shares_opaque_results = False  # Every use is a call, as it is in the trace, where results are not remembered.

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine, training=False)
        self.calling = ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is kernels.fake_quantize:
            return self.placed(*args)
        return super().__torch_function__(func, types, args, kwargs)

    def opaque(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        self.calling = quantizer.name
        return super().opaque(quantizer, x)

    @property
    def place(self) -> str:
        return self.calling if self.frame is None else self.frame.path

    def placed(self, x: Tensor, grid: Grid) -> Tensor:
        raise NotImplementedError

    def report_unknown(self, name: str) -> None:
        pass
