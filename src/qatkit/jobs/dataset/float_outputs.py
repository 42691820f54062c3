"""What the float model's outputs add to the data: the meaning of its labels, and the replies for a decoder to learn."""

import itertools
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from qatkit.deploy.freeze import signature
from qatkit.jobs.dataset import kinds
from qatkit.jobs.dataset.batches import Batches
from qatkit.jobs.reading import labels
from qatkit.jobs.reading.samples import Sample
from qatkit.jobs.tasks import decoding, measures
from qatkit.recording.calls import tensors_in
from qatkit.recording.inputs import as_inputs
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


def match_labels(training: Batches, scoring: Batches, counts: Counter[str], example: Any, rows: int) -> None:
    """Check that the model gives scores, settle its kind, and find the output that each label or tag stands for."""
    loaded, inputs = training.loaded, as_inputs(example, "what the preprocessing returns")
    shapes = ", ".join(str(list(tensor.shape)) for tensor in inputs.tensors())
    with torch.no_grad(), kinds.last_layer(loaded.model) as last:
        result = inputs.run(loaded.model, f"the model rejected a batch of shape {shapes} from its preprocessing")
    named = dict(signature.named_outputs(result, []))
    loaded.output_names, first = [*named], next(iter(named.values()), None)
    if first is None or not (first.is_floating_point() or "boxes" in named):
        raise QuantizationError("the model's first output must be a tensor of scores or embeddings")
    if first.isnan().any():
        raise QuantizationError("the float model gives NaN on the data; check its weights and its preprocessing")
    first = measures.by_sample(first, rows)
    if loaded.is_task_guessed:
        kinds.infer_task(loaded, result, first, last, counts)
    if loaded.task.measure is measures.CLASSES:
        outputs = 2 if loaded.boundary is not None else first.shape[1] if first.dim() == 2 else 0
        loaded.outputs = labels.match(counts, loaded.classes, outputs, partial(_predictions, training))
    elif loaded.task.name == "detector":  # Some processors need more outputs than the file has.
        with explained("the detector's boxes can't be had from its logits and its boxes alone"):
            batch = measures.ScoredBatch(loaded, [], {}, inputs)
            [*loaded.task.measure.predict(batch, *map(named.__getitem__, loaded.task.outputs))]
    elif loaded.task.reads == "tags":
        config: Any = loaded.model.config
        tagged = partial(_word_tags, training, {name: index for index, name in config.id2label.items()})
        scoring.samples = labels.with_tags_aligned(scoring.samples, config.num_labels, tagged)


def _predictions(training: Batches) -> Iterator[tuple[str, Any]]:
    """Yield the labels of some training samples, each with what the float model predicts."""
    loaded, labelled = training.loaded, [sample for sample in training.samples if sample.label]
    for some in Batches(loaded, labelled[:_PREDICTED], training.size).parts():
        inputs = as_inputs(training.encode(some))
        with torch.no_grad():
            output, *_ = tensors_in(inputs.run(loaded.model, "the model failed on a batch of the data"))
        found = loaded.task.measure.predict(measures.ScoredBatch(loaded, some, dict(inputs.kwargs), inputs), output)
        yield from zip((sample.label or "" for sample in some), found, strict=True)


def _word_tags(training: Batches, outputs: dict[str, int]) -> Iterator[tuple[str, int]]:
    for label, found in _predictions(training):
        yield from ((tag, outputs[name]) for tag, name in zip(label.split(), found, strict=False) if name in outputs)
