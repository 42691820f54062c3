"""Examples and batches as the arguments of a call."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qatkit.support.errors import QuantizationError, explained, warn
from qatkit.support.torch_internals import tree_leaves, tree_map_only

_LABELS = re.compile(r"label|target|_positions$|^y$")


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def map(self, function: Any) -> "Inputs":
        """Return the inputs with ``function`` applied to each tensor."""
        return Inputs(*tree_map_only(Tensor, function, (self.args, self.kwargs)))

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]

    def copied(self) -> "Inputs":
        """Return inputs that the model may overwrite, no two of them the same tensor."""
        return self.map(lambda tensor: tensor.detach().clone())

    def call(self, model: Any) -> Any:
        return model(*self.args, **self.kwargs)

    def run(self, model: Any, failure: str = "the model rejected example_inputs", advice: str | None = None) -> Any:
        """Call ``model`` on a copy, and report its own errors under ``failure``."""
        with explained(failure, advice=advice):
            return self.copied().call(model)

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
    inputs = _as_call(value, what)
    if any(tensor.is_meta for tensor in inputs.tensors()):
        raise QuantizationError(
            f"{what} must have values, and a tensor on the meta device has none; leave it on the CPU"
        )
    return inputs


def on_cpu(example: Any) -> Any:
    """Return an example with its tensors on the CPU. Those on the meta device become ones, which any mask may be."""
    inputs = _as_call(example, "example_inputs").map(
        lambda t: torch.ones_like(t, device="cpu") if t.is_meta else t.cpu()
    )
    return inputs.kwargs or inputs.args


def _as_call(value: Any, what: str) -> Inputs:
    if isinstance(value, Tensor | nn.utils.rnn.PackedSequence):
        return Inputs((value,), {})
    if isinstance(value, Mapping):
        return Inputs((), dict(value))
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

    _warn_of_misreading(given, example, names)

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


def _warn_of_misreading(batch: Inputs, example: dict[str, Any], names: tuple[str, ...]) -> None:
    """Warn where a batch may be meant in another way than it is read."""
    keywords, taken = example["keywords"], {*names[: example["positional"]], *example["keywords"]}
    order = [name for name in keywords if name not in example["constants"]][: len(batch.args)]
    if order != (usual := sorted(order, key=lambda name: names.index(name) if name in names else len(names))):
        warn(f"a batch without keys is read in the example's order, {order}, but forward's is {usual}; give it keys")
    for key in (key for key in batch.kwargs.keys() - taken if isinstance(key, str) and not _LABELS.search(key)):
        if key == "attention_mask" and isinstance(mask := batch.kwargs[key], Tensor) and bool((mask == 1).all()):
            continue
        close = difflib.get_close_matches(key, taken - batch.kwargs.keys(), n=1)
        if close or (key in names and isinstance(batch.kwargs[key], Tensor)):
            advice = (
                f"did you mean {close[0]!r}?" if close else "if the model needs it, give it to prepare's example too"
            )
            warn(f"the batches' {key!r} is not passed to the model, since the example had none; {advice}")


def check_batches(batches: Any) -> Iterable[Any]:
    if isinstance(batches, Tensor | Mapping | str) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise QuantizationError(
            f"batches must be an iterable of batches, not a {type(batches).__name__}; pass [batch] for a single one"
        )
    return batches
