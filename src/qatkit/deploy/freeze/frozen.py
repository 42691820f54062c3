"""The frozen model: every number that a file needs, in no runtime's terms. A writer reads this and nothing else."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qatkit.deploy.freeze import signature
from qatkit.deploy.freeze.axes import Axis, Shapes, Traced
from qatkit.deploy.freeze.layouts import SharedData
from qatkit.kernels import Grid
from qatkit.passes.freezing import FrozenLayer
from qatkit.plan import Site
from qatkit.quantizers.quantizer import Clip
from qatkit.recording.calls import Call, tensors_in
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.support import scratch
from qatkit.support.errors import QuantizationError, explained
from qatkit.targets.target import Target

Trained = dict[tuple[str, str], list[Tensor]]
"""By site and quantizer, each weight that a model in 16 bits has computed."""


class OtherPathError(QuantizationError):
    """The model did not take the path that it took when it was frozen."""


class AxisError(QuantizationError):
    """An axis in ``dynamic_shapes`` can't be dynamic."""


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
    """A model with what one run of its example met. Unless it is for a weight writer, it is in float32 on the CPU.

    Attributes:
        dynamic_shapes: as given to ``export``.
        tokenizer: likewise.
        shared_data: where the weights go, if the file is one of several graphs of a model.
        inputs: the example's tensors by name, and then the state.
        transposed: the places of those that have their channels last, where the model takes them second.
        outputs: what the model returned for them, by name, and then the next state.
        uses: the activations and the layers, in the order in which they ran. Writers know them by their index.
        float_layers: the weighted ops that ran in float, with the reason.
        float_weights: their weights by module, with a row for each output.
        sources: for each layer, the ids of the parameters and buffers that its weight is computed from.
        replaced: the ids of those whose float values nothing needs any more.
        readers: by a tensor's id, the kinds of the ops that took it.
        buffers: the model's, as they were before the example.
        state: for each input that is a buffer which forward changes, the output that holds its next value.
        state_buffers: the paths of those buffers, in the same order.
        fixed: the axes that must not be dynamic, with the reason.
        traced: the last trace that a writer has made.
        coded: the ids of the parameters whose codes are made on demand, which shows whether they are finite.
        device: where verification multiplies by a language model's weights, if not where they are.
    """

    model: nn.Module
    engine: Engine
    target: Target
    example: Inputs
    dynamic_shapes: Any = None
    tokenizer: Any = None
    shared_data: SharedData | None = None
    inputs: dict[str, Tensor] = field(default_factory=dict)
    transposed: list[int] = field(default_factory=list)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    uses: list[FrozenActivation | FrozenLayer] = field(default_factory=list)
    float_layers: dict[str, str] = field(default_factory=dict)
    float_weights: dict[str, Tensor] = field(default_factory=dict)
    sources: dict[int, frozenset[int]] = field(default_factory=dict)
    replaced: frozenset[int] = frozenset()
    readers: dict[int, set[str]] = field(default_factory=dict)
    trained: Trained = field(default_factory=dict)
    buffers: dict[str, Tensor] = field(default_factory=dict)
    state: dict[str, str] = field(default_factory=dict)
    state_buffers: list[str] = field(default_factory=list)
    fixed: dict[Axis, str] = field(default_factory=dict)
    traced: Traced | None = None
    coded: set[int] = field(default_factory=set)
    device: torch.device | None = None

    @functools.cached_property
    def is_mapped(self) -> bool:
        """Whether weights of the model lie in files, so that nothing in memory should grow with it."""
        return any(map(scratch.is_mapped, self.model.parameters()))

    def set_aside(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return tensors that wait to be written. They wait on the disk if the model's own lie there."""
        new = {name: tensor for name, tensor in tensors.items() if not scratch.is_mapped(tensor)}
        return tensors | scratch.copies(new) if self.is_mapped else tensors

    @property
    def activations(self) -> dict[int, FrozenActivation]:
        return {index: use for index, use in enumerate(self.uses) if isinstance(use, FrozenActivation)}

    @property
    def layers(self) -> dict[int, FrozenLayer]:
        return {index: use for index, use in enumerate(self.uses) if isinstance(use, FrozenLayer)}

    def results(self) -> dict[int, int]:
        """Return, for each layer with an integer output, the activation that its result goes straight into."""
        found, upcoming = {}, dict[str | None, int]()
        for index, use in reversed(list(enumerate(self.uses))):
            if isinstance(use, FrozenActivation):
                upcoming[use.name] = index
            elif use.site.result in upcoming:
                found[index] = upcoming[use.site.result]
        return found

    def takes_tokens(self, index: int) -> bool:
        """Whether a layer's input has a scale per token."""
        return index > 0 and getattr(self.uses[index - 1], "per_token", False)

    def transpose_bytes(self) -> None:
        """Give each input in uint8 that is channels-last in memory the shape in which it lies there."""
        for place, (name, x) in enumerate(self.inputs.items()):
            if x.dtype == torch.uint8 and is_channels_last(x):
                self.inputs[name] = x.permute(0, 2, 3, 1)
                self.transposed.append(place)

    def call(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Return the outputs for these inputs, which a model that overwrites its arguments does not get to change."""
        supply = ((x.permute(0, 3, 1, 2) if i in self.transposed else x).clone() for i, x in enumerate(tensors))
        example = self.example.map(lambda _: next(supply))
        if not self.state:
            return list(tensors_in(example.call(self.model)))
        state = dict(zip(self.state_buffers, supply, strict=True))
        result = torch.func.functional_call(self.model, state, example.args, example.kwargs)
        return [*tensors_in(result), *(tensor.clone() for tensor in state.values())]

    def run(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        with explained("the model rejected its inputs"):
            outputs = [tensor.clone() for tensor in self.call(inputs.values())]  # One may be a buffer.
        if len(outputs) != len(self.outputs):
            raise _other_path(f"{len(outputs)} outputs", str(len(self.outputs)))
        return dict(zip(self.outputs, outputs, strict=True))

    def dynamic_axes(self) -> list[signature.Axes]:
        """Return those of each input, in torch.export's form."""
        if self.target.static_shapes and self.dynamic_shapes is None:
            return [{} for _ in self.inputs]
        axes = signature.dynamic_axes(self.model, self.example, self.dynamic_shapes)
        axes += [signature.default_axes(self.inputs[name]) for name in self.state]
        return [{axis: dim for axis, dim in own.items() if (i, axis) not in self.fixed} for i, own in enumerate(axes)]

    def offered_axes(self) -> dict[Axis, Any]:
        """Return the example's dynamic axes, each with its ``Dim``."""
        axes = self.dynamic_axes()[: len(self.inputs) - len(self.state)]
        return {(index, axis): dim for index, own in enumerate(axes) for axis, dim in own.items()}

    def require_dynamic(self, reasons: dict[Axis, str]) -> None:
        """Raise if one of these axes, which can't be dynamic for the given reasons, is in ``dynamic_shapes``."""
        asked = sorted(reasons.keys() & self.offered_axes().keys()) if self.dynamic_shapes is not None else ()
        if asked:
            raise AxisError(
                f"dynamic_shapes makes {self.axis_name(asked[0])} dynamic, but {reasons[asked[0]]}. Change forward, "
                "or leave the axis out of dynamic_shapes and export once for each size. If only small or large sizes "
                "are at fault, rule them out with the min or max of its Dim"
            )

    def allows(self, shapes: Shapes) -> bool:
        """Whether these lie within the bounds of ``dynamic_shapes``, with one size for each of its names."""
        dims = [
            (shape[axis], dim)
            for x, shape, own in zip(self.inputs.values(), shapes, self.dynamic_axes(), strict=True)
            for axis, dim in own.items()
            if x.shape[axis]  # An empty axis is never dynamic.
        ]
        named = {(dim.__name__, n) for n, dim in dims if hasattr(dim, "__name__")}
        within = all((getattr(dim, "min", 0) or 1) <= n <= (getattr(dim, "max", 0) or n) for n, dim in dims)
        return within and len(named) == len(dict(named))

    def axis_name(self, axis: Axis) -> str:
        return f"axis {axis[1]} of {list(self.inputs)[axis[0]]}"

    def as_trained(self) -> Callable[[Site, Call], None]:
        """Return the function that gives each call of one run the weights that the model computed in its own type."""
        turns: dict[Any, Any] = defaultdict(itertools.count)

        def overwrite(site: Site, call: Call) -> None:
            for name, weight in zip(site.weights, call.weights(), strict=False):
                if found := self.trained.get((site.name, name or "")):
                    trained = found[next(turns[site.name, name]) % len(found)].float()
                    if trained.shape == weight.shape and not trained.equal(weight):
                        weight.data = trained

        return overwrite


def is_channels_last(x: Tensor) -> bool:
    return x.dim() == 4 and not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)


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


def _other_path(found: str, expected: str) -> OtherPathError:
    return OtherPathError(
        f"the model takes different paths on the same input: it reached {found} in place of {expected}; make its "
        "forward deterministic in eval mode"
    )
