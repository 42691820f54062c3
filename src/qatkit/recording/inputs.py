"""Examples and batches as the arguments of a call."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from qatkit.errors import QuantizationError


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def map(self, function: Any) -> "Inputs":
        """Return the inputs with ``function`` applied to each tensor."""
        return Inputs(*pytree.tree_map_only(Tensor, function, (self.args, self.kwargs)))

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in pytree.tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]

    def copied(self) -> "Inputs":
        """Return inputs that the model may overwrite, no two of them the same tensor."""
        return self.map(lambda tensor: tensor.detach().clone())

    def call(self, model: nn.Module) -> Any:
        return model(*self.args, **self.kwargs)

    def describe(self) -> dict[str, Any]:
        """Return what ``from_batch`` needs to know of an example."""
        scalar = (bool, int, float, str, type(None))
        return {
            "positional": len(self.args),
            "nested": len(self.args) == 1 and isinstance(self.args[0], tuple | list),
            "keywords": list(self.kwargs),
            "constants": {str(k): v for k, v in (*enumerate(self.args), *self.kwargs.items()) if isinstance(v, scalar)},
        }


def as_inputs(value: Any, what: str = "example_inputs") -> Inputs:
    if isinstance(value, Tensor):
        return Inputs((value,), {})
    if isinstance(value, Mapping):
        return Inputs((), dict(value))
    if isinstance(value, nn.utils.rnn.PackedSequence):
        return Inputs((value,), {})
    if isinstance(value, tuple | list):
        return Inputs(tuple(value), {})
    raise QuantizationError(
        f"{what} must be a tensor, a tuple of positional arguments or a mapping of keyword arguments, "
        f"not {type(value).__name__}"
    )


def from_batch(batch: Any, example: dict[str, Any], names: tuple[str, ...]) -> Inputs:
    """Take from ``batch`` what the example had: as many leading items, or the same keys. Labels are left behind.

    ``names`` are forward's parameters, by which a mapping can serve for a tuple and the other way round.
    """
    given, count, constants = as_inputs(batch, "each batch"), example["positional"], example["constants"]
    if count and given.kwargs and not all(name in given.kwargs for name in names[:count] or [""]):
        given = Inputs((batch,), {})  # The model takes the mapping as one argument.
    elif count == 1 and example["nested"] and given.args and isinstance(given.args[0], Tensor):
        given = Inputs((batch,), {})  # The model takes the list as one argument.

    def pick(key: str, name: str | None, position: int | None) -> Any:
        if name in given.kwargs:
            return given.kwargs[name]
        if key in constants:  # Before the position, where a loader may have put its labels.
            found = given.args[position] if position is not None and position < len(given.args) else None
            return constants[key] if found is None or isinstance(found, Tensor) else found
        if position is not None and position < len(given.args):
            return given.args[position]
        raise QuantizationError(f"a batch lacks the argument {name or key!r}; give each batch the example's form")

    args = tuple(pick(str(i), names[i] if i < len(names) else None, i) for i in range(count))
    return Inputs(args, {name: pick(name, name, i) for i, name in enumerate(example["keywords"])})


def check_batches(batches: Any) -> Iterable[Any]:
    if isinstance(batches, Tensor | Mapping | str) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise QuantizationError(
            f"batches must be an iterable of batches, not a {type(batches).__name__}; pass [batch] for a single one"
        )
    return batches


def device_of(model: nn.Module) -> torch.device:
    tensors = itertools.chain(model.parameters(), model.buffers())
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run in eval mode without gradients, then give every module its mode back and restore the random state."""
    modes = [(module, module.training) for module in model.modules()]
    device = device_of(model)
    accelerators = [] if device.type in ("cpu", "meta") else [device]
    with torch.no_grad(), torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"):
        try:
            model.eval()
            yield
        finally:
            model.train(modes[0][1])  # Some models drop their eval caches here.
            for module, training in modes:
                module.training = training
