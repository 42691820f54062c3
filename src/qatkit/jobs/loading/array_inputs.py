"""A model whose data is arrays, and the shape in which it takes their samples."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qatkit.jobs.loading.preprocessing import LoadedModel, class_names
from qatkit.jobs.reading.media import arrays
from qatkit.jobs.reading.samples import random_subset
from qatkit.jobs.tasks import TASKS, Task, boxes, measures
from qatkit.recording.inputs import as_inputs
from qatkit.snapshots import evaluating
from qatkit.support.errors import QuantizationError, explained, first_line, is_out_of_memory, warn

_LOOKED_AT = 8
_ROWS = 7  # A convolution takes a batch without channels for one sample with that many, and no model has 7.
_FORMS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda x: x,
    lambda x: x.unsqueeze(1),
    lambda x: x.movedim(-1, 1),
    lambda x: x.squeeze(1),
)
"""A batch as it is, with an axis of channels, with its channels first, and without the batch axis of each sample."""


def wanted_by(model: nn.Module, label: str | None) -> arrays.Wanted:
    named = [p for p in inspect.signature(model.forward).parameters.values() if p.kind < p.VAR_POSITIONAL]
    required = sum(p.default is p.empty for p in named)
    # A model of transformers takes its labels too, to compute a loss.
    names = [p.name for p in named if p.default is p.empty or p.name != "labels"]
    return arrays.Wanted(names or ["input"], max(required, 1), label)


def first_row(data: Path | None, model: nn.Module, label: str | None) -> arrays.Row | None:
    """If the data is arrays, return a sample that shows the shape and the type of all. No values are read."""
    if data is None or not arrays.holds(data):
        return None
    wanted = wanted_by(model, label)
    if not data.is_dir():
        return arrays.Row(arrays.table(data, wanted).inputs, 0)
    failure = QuantizationError(f"{data} holds no .npy file")
    for sample in random_subset(arrays.read(data, wanted), _LOOKED_AT).samples:
        try:
            return arrays.row_of(sample.content, wanted)
        except QuantizationError as error:
            failure = error
    raise failure


def are_images(first: arrays.Row, model: nn.Module) -> bool:
    """Whether the samples go through a model's preprocessing as photos do."""
    return first.is_image and any(isinstance(module, nn.Conv2d) for module in model.modules())


def array_model(model: nn.Module, task: Task, first: arrays.Row, preprocess: Any = None) -> LoadedModel:
    """The arrays are the model's inputs, or else those of ``preprocess``, which takes one sample."""
    if task.measure not in (measures.CLASSES, measures.EMBEDDINGS, boxes.QUERIES):
        raise QuantizationError(f"a {task.name} can't be scored on arrays; give the data that they were made from")
    (main, array), shapes = next(iter(first.inputs.items())), first.shapes()
    takes_ids = any(isinstance(module, nn.Embedding) for module in model.modules())
    if array.dtype.kind in "iu" and not takes_ids and preprocess is None:
        warn(f"{array.name} is {array.dtype}, and the model gets these numbers as floats, without any scaling")

    def stacked(samples: list[dict[str, np.ndarray]]) -> dict[str, Tensor]:
        if preprocess is not None:
            with explained("the function's preprocessing failed on an array", advice="return the model alone"):
                samples = [sample | {main: np.asarray(preprocess(sample[main]))} for sample in samples]
        batch = {name: torch.from_numpy(np.stack([sample[name] for sample in samples])) for name in first.inputs}
        return {name: _typed(x, as_floats=name == main and not takes_ids) for name, x in batch.items()}

    def arguments(batch: dict[str, Tensor], form: Callable[[Tensor], Tensor]) -> Any:
        x = form(batch[main]).clone(memory_format=torch.contiguous_format)
        return batch | {main: x} if len(batch) > 1 else x

    trial = stacked([first.blank()] * _ROWS)
    form = _form_taken(model, lambda form: arguments(trial, form), array.name)
    if (shape := form(trial[main]).shape) != trial[main].shape:
        given = list(trial[main].shape[1:])
        warn(f"the model does not take samples of the shape {given}, so it gets them as {list(shape[1:])}")

    def encode(rows: list[arrays.Row]) -> Any:
        for row in rows:
            if row.shapes() != shapes or row.inputs.keys() != first.inputs.keys():
                raise QuantizationError(
                    f"a sample of {next(iter(row.inputs.values())).name} has the shape {_listed(row)}, and one of "
                    f"{array.name} has {_listed(first)}; pad or cut all to one shape"
                )
        return arguments(stacked([row.load() for row in rows]), form)

    task = TASKS["array classifier"] if task.measure is measures.CLASSES else task._replace(reads="arrays")
    return LoadedModel(model, task, encode, class_names(model), fits_optimum=False)


def _typed(x: Tensor, *, as_floats: bool) -> Tensor:
    if as_floats or x.is_floating_point():
        return x.float()
    return x if x.dtype == torch.bool else x.long()


def _listed(row: arrays.Row) -> str:
    return " with ".join(map(str, row.shapes()))


def _form_taken(model: nn.Module, batch_in: Callable[[Any], Any], name: str) -> Callable[[Tensor], Tensor]:
    failures = []
    for form in _FORMS:
        try:
            with evaluating(model), torch.no_grad():
                as_inputs(batch_in(form)).call(model)
            return form
        except Exception as error:
            if is_out_of_memory(error):
                raise
            failures.append(error)
    shape = list(as_inputs(batch_in(_FORMS[0])).tensors()[0].shape[1:])
    raise QuantizationError(
        f"the model rejects the samples of {name}, which have the shape {shape}, and does so with channels first too "
        f"({first_line(failures[0])})"
    ) from failures[0]
