"""Feeding a user's batches to a prepared model."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from qatkit.recording.frames import positional_names
from qatkit.recording.inputs import Inputs, check_batches, from_batch
from qatkit.run.engine import Engine
from qatkit.run.runner import Handler
from qatkit.snapshots import device_of, with_autocast
from qatkit.support.errors import QuantizationError


@contextlib.contextmanager
def tuning_modes(engine: Engine, *, in_float32: bool) -> Iterator[None]:
    """Leave the caller's inference mode, since tuning takes gradients, unless the model itself was made in it.

    Work ``in_float32`` leaves autocast too.
    """
    with contextlib.ExitStack() as stack:
        if torch.is_inference_mode_enabled() and not any(map(torch.is_inference, engine.root.parameters())):
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(with_autocast(not in_float32))
        yield


def inputs_of(engine: Engine, batches: Iterable[Any]) -> Iterator[Inputs]:
    """Yield each batch as the model's arguments, on the model's device."""
    names, device = positional_names(engine.root.forward), device_of(engine.root)
    for batch in batches:
        yield from_batch(batch, engine.plan.example, names).map(lambda tensor: tensor.to(device))


def batch_size(inputs: Inputs) -> int:
    """Return the size of a batch."""
    return next((len(tensor) for tensor in inputs.tensors() if tensor.dim()), 1)


def first_batches(engine: Engine, batches: Iterable[Any], limit: int, caller: str) -> list[Inputs]:
    """Return copies, since a loader may fill the same memory with its next batch."""
    data = [inputs.copied() for inputs in itertools.islice(inputs_of(engine, check_batches(batches)), limit)]
    if not data:
        raise QuantizationError(f"{caller} needs batches, but there were none (a generator can be read only once)")
    return data


def run_batch(model: Any, inputs: Inputs, index: int, who: str = "model") -> Any:
    return inputs.run(model, f"the {who} rejected batch {index}", "give each batch the form of the example")


def run_batches(engine: Engine, handler: Handler, batches: Iterable[Inputs]) -> int:
    """Show all ``batches`` to a handler, and return how many there were."""
    count = 0
    with engine.running(handler):
        for count, inputs in enumerate(batches, 1):
            run_batch(engine.root, inputs, count - 1)
    return count


def count_to_reach(tokens: float, sizes: Iterable[int]) -> int:
    """Return how many of the first sizes it takes to have so many tokens. If all fall short, that is one more."""
    return 1 + sum(total < tokens for total in itertools.accumulate(sizes))
