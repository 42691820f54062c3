"""The dataflow graph of one recorded run. Passes read it to write a plan; nothing ever executes it."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from qatkit.plan import Site
from qatkit.recording.calls import output_axis

Origin = Literal["activation", "weight", "constant"]


@dataclass(eq=False)
class Value:
    """One state of one tensor: an op that works in place starts a new value.

    Attributes:
        origin: an ``activation`` depends on the model's inputs or is a layer's output; a ``weight`` is computed from
            parameters and buffers alone; a ``constant`` from neither.
        path: where the parameter or buffer is that this value is, or is computed from.
        escapes: whether the model returns it.
        depth: the most weighted ops on any path from the inputs to it.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    origin: Origin
    path: str | None = None
    producer: "Node | None" = field(default=None, repr=False)
    consumers: list["Node"] = field(default_factory=list, repr=False)
    escapes: bool = False
    depth: int = 0

    @property
    def is_float_activation(self) -> bool:
        return self.origin == "activation" and self.dtype.is_floating_point

    @property
    def is_quantized(self) -> bool:
        """Whether a hand-placed quantizer made it."""
        return self.producer is not None and self.producer.kind == "fake_quantize"

    @property
    def only_consumer(self) -> "Node | None":
        return self.consumers[0] if len(self.consumers) == 1 and not self.escapes else None


@dataclass(eq=False)
class Node:
    """One call of an op.

    Attributes:
        site: what the passes have placed on it so far.
        module: the path of the module whose forward made the call.
        inputs: the tensor operands, in order.
        weights: the operands that are weights, in the places where this kind of op takes them.
        data: the index in ``inputs`` of what a weighted op multiplies its weight by.
        mask: the operand that says which scores attention leaves out.
        options: the few other arguments that passes ask about. ``Recorder._describe`` notes them, by the op's kind.
        attributes: what passes have noted about it.
    """

    site: Site
    module: str
    scope: str
    key: str
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    weights: list[Value] = field(default_factory=list)
    position: int = 0
    data: int = 0
    bias: Value | None = None
    mask: Value | None = None
    options: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.site.name

    @property
    def kind(self) -> str:
        return self.site.kind

    @property
    def summed_axis(self) -> int:
        """The axis of a linear layer's, a table's or an expert's weights along which those of one output lie."""
        return self.options.get("summed", 1 - output_axis(self.kind))

    @property
    def row_length(self) -> int:
        """How many weights belong to one output."""
        return self.weights[0].shape[self.summed_axis]

    @property
    def activations(self) -> list[int]:
        """The indices of the operands that an activation quantizer could go on. An attention mask is left out."""
        indices = [self.data] if self.weights else range(len(self.inputs))
        return [i for i in indices if self.inputs[i].is_float_activation and self.inputs[i] is not self.mask]
