"""Feeding a user's batches to a prepared model."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from qatkit.errors import QuantizationError, first_line
from qatkit.kernels import Grid
from qatkit.plan import Site
from qatkit.quantizers.quantizer import Quantizer
from qatkit.recording.calls import Call
from qatkit.recording.frames import positional_names
from qatkit.recording.inputs import Inputs, device_of, from_batch
from qatkit.run.engine import Engine
from qatkit.run.simulation import Clip, OnGrid, Simulation, Write, clamp


class FloatRun(Simulation):
    """Runs the float model through its sites, for subclasses to look at what passes."""

    quantizes_weights = False

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine, training=False)
        self.trusts_producers = True

    def activation(self, name: str, x: Tensor, clip: Clip = None, write: Write = "never") -> OnGrid:
        return OnGrid(clamp(x, clip, write), None)

    def is_new(self, name: str, x: Tensor) -> bool:
        """Whether this run has yet to show ``x`` to this quantizer; afterwards it has."""
        if x.is_inference():
            return True
        known = self.known.get(id(x))
        self._remember(x, (name,), None, None)
        return known is None or known.conditions != (name, x._version)

    def opaque(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        return self.activation(quantizer.name, quantizer._preprocessed(x)).values

    def weighted(self, site: Site, call: Call, input_grid: Grid | None) -> Any:
        return call.run()


def inputs_of(engine: Engine, batches: Iterable[Any]) -> Iterator[Inputs]:
    """Yield each batch as the model's arguments, on the model's device."""
    names, device = positional_names(engine.root.forward), device_of(engine.root)
    for batch in batches:
        yield from_batch(batch, engine.plan.example, names).map(lambda tensor: tensor.to(device))


def rows_of(inputs: Inputs) -> int:
    """Return the size of a batch."""
    return next((len(tensor) for tensor in inputs.tensors() if tensor.dim()), 1)


def run_batch(model: Any, inputs: Inputs, index: int, who: str = "model") -> Any:
    try:
        return inputs.call(model)
    except (QuantizationError, MemoryError):
        raise
    except Exception as error:
        raise QuantizationError(
            f"the {who} rejected batch {index} ({first_line(error)}); give each batch the form of the example"
        ) from error
