"""Feeding a user's batches to a prepared model."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from qatkit.errors import QuantizationError, first_line
from qatkit.graph.engine import Engine
from qatkit.graph.frames import positional_names
from qatkit.graph.inputs import Inputs, device_of, from_batch


def inputs_of(engine: Engine, batches: Iterable[Any]) -> Iterator[Inputs]:
    """Yield each batch as the model's arguments, on the model's device."""
    names, device = positional_names(engine.root.forward), device_of(engine.root)
    for batch in batches:
        yield from_batch(batch, engine.plan.example, names).map(lambda tensor: tensor.to(device))


def run_batch(model: nn.Module, inputs: Inputs, index: int) -> Any:
    try:
        return inputs.call(model)
    except (QuantizationError, MemoryError):
        raise
    except Exception as error:
        raise QuantizationError(
            f"the model rejected batch {index} ({first_line(error)}); give each batch the form of the example"
        ) from error
