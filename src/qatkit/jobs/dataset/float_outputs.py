"""What the float model's outputs add to the data: the meaning of its labels, and the replies for a decoder to learn."""

import itertools
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qatkit.jobs.dataset.batches import Batches
from qatkit.jobs.reading import labels
from qatkit.jobs.reading.samples import Sample
from qatkit.jobs.tasks import decoding, measures
from qatkit.recording.calls import tensors_in
from qatkit.recording.inputs import Inputs, as_inputs
from qatkit.support.errors import QuantizationError, explained
from qatkit.support.progress import track

_REPLY_TOKENS = 64
_PREDICTED = 128  # Samples on which the float model shows what the labels mean.


def with_replies(batches: Batches, device: torch.device) -> Batches:
    """Return the samples with what the float model writes for each, which its decoder then learns on."""
    model, replied = batches.loaded.model.to(device), list[Sample]()
    graphs = decoding.in_pytorch(model)
    for some in track(batches.parts(), "Writing replies", len(batches)):
        batch = as_inputs(batches.encode(some)).map(lambda tensor: tensor.to(device)).kwargs
        with device, explained("the model could not generate"):
            rows = decoding.greedy(graphs, model, batch, _REPLY_TOKENS).tolist()
        for sample, row in zip(some, rows, strict=True):  # A row is filled up with its end token. One of those stays.
            before_end = len([*itertools.dropwhile(row[-1].__eq__, reversed(row))])
            replied.append(sample._replace(reply=tuple(row[: max(2, before_end + 1)])))
    model.cpu()
    return Batches(batches.loaded, replied, batches.size)


def match_labels(training: Batches, scoring: Batches, counts: Counter[str], example: Any) -> None:
    """Check that the model gives scores, and find the output that each label or tag of the data stands for."""
    loaded, inputs = training.loaded, as_inputs(example, "what the preprocessing returns")
    shapes = ", ".join(str(list(tensor.shape)) for tensor in inputs.tensors())
    first = _first_output(training, inputs, f"the model rejected a batch of shape {shapes} from its preprocessing")
    if first.isnan().any():
        raise QuantizationError("the float model gives NaN on the data; check its weights and its preprocessing")
    if loaded.task.measure is measures.CLASSES:
        outputs = first.shape[1] if first.dim() > 1 and first[0].numel() == first.shape[1] else 0
        loaded.outputs = labels.match(counts, loaded.classes, outputs, partial(_predictions, training))
    elif loaded.task.reads == "tags":
        config: Any = loaded.model.config
        tagged = partial(_word_tags, training, {name: index for index, name in config.id2label.items()})
        scoring.samples = labels.with_tags_aligned(scoring.samples, config.num_labels, tagged)


@torch.no_grad()
def _first_output(batches: Batches, inputs: Inputs, failure: str) -> Tensor:
    first = next(iter(tensors_in(inputs.run(batches.loaded.model, failure))), None)
    if first is None or not first.is_floating_point():
        raise QuantizationError("the model's first output must be a tensor of scores or embeddings")
    return first


def _predictions(training: Batches) -> Iterator[tuple[str, Any]]:
    """Yield the labels of some training samples, each with what the float model predicts."""
    loaded, labelled = training.loaded, [sample for sample in training.samples if sample.label]
    for some in Batches(loaded, labelled[:_PREDICTED], training.size).parts():
        inputs = as_inputs(training.encode(some))
        output = _first_output(training, inputs, "the model failed on a batch of the data")
        found = loaded.task.measure.predict(measures.ScoredBatch(loaded, some, dict(inputs.kwargs), inputs), output)
        yield from zip((sample.label or "" for sample in some), found, strict=True)


def _word_tags(training: Batches, outputs: dict[str, int]) -> Iterator[tuple[str, int]]:
    for label, found in _predictions(training):
        yield from ((tag, outputs[name]) for tag, name in zip(label.split(), found, strict=False) if name in outputs)
