"""Matching a data set's labels to a classifier's outputs."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from qatkit.jobs.reading.columns import plain, quoted
from qatkit.jobs.reading.samples import Sample
from qatkit.support.errors import warn

_MISSING = {"na", "n/a", "nan", "null", "?"}
_BINARY = {"false": 0, "no": 0, "true": 1, "yes": 1}
_SHORTEST_PREFIX = 3
_STRAY = 0.1
_FEWEST_PREDICTIONS, _RECALLED, _GAINED = 32, 0.7, 0.2

Predictions = Callable[[], Iterable[tuple[str, Any]]]
"""Returns labels of the training data, each with the output that the float model picks."""


def match(
    labels: Counter[str], classes: Sequence[Sequence[str]], outputs: int, predictions: Predictions = tuple
) -> dict[str, int]:
    """Return each label's output, or warn and return nothing if more than a few samples have none.

    ``classes`` has the names of each output. It is empty if the model does not name them. Labels that are not
    those names have only an order, which the float model may show to be another than its own.
    """
    if not labels:
        return {}
    if outputs < 2:
        warn("accuracy is not measured, since the model's first output is not a score for each class")
        return {}
    names = _names(classes)
    given = [label for label in labels if label.casefold() in names or not _is_missing(label, labels)]
    found = {label: _output(label, names, outputs) for label in given}
    unknown = sorted(label for label, index in found.items() if index is None)
    counted_from_one = unknown == [str(outputs)] and "0" not in labels
    if sum(labels[label] for label in unknown) <= _STRAY * labels.total() and not counted_from_one:
        if unknown:
            warn(f"the model has no class {quoted(unknown)}, so those samples do not count toward the accuracy")
        known = {label: index for label, index in found.items() if index is not None}
        are_indices = all(label[:1].isdigit() and label not in names for label in known)
        return (are_indices and _aligned(known, predictions)) or known
    order = list(dict.fromkeys(label.casefold() for label in sorted(given, key=_sorting)))
    if not classes and len(order) == outputs:
        assumed = {label: order.index(label.casefold()) for label in given}
        if not (aligned := _aligned(assumed, predictions)):
            warn(f"the model does not name its classes, so the labels are taken in sorted order: {quoted(order)}")
        return aligned or assumed
    takes = f"0 to {outputs - 1}" + (f", or {quoted([known[0] for known in classes])}" if classes else "")
    warn(f"accuracy is not measured, since the model has no class {quoted(unknown)}; labels can be {takes}")
    return {}


def with_tags_aligned(samples: list[Sample], outputs: int, predictions: Predictions) -> list[Sample]:
    """Give tags that are numbers the model's own numbers."""
    if not any((sample.label or "")[:1].isdigit() for sample in samples):
        return samples
    if not (own := _aligned({str(index): index for index in range(outputs)}, predictions)):
        warn("the tags are numbers, taken as the model's own; if its order differs, give their names")
    tags = (" ".join(str(own.get(tag, tag)) for tag in (sample.label or "").split()) for sample in samples)
    return [sample._replace(label=label or None) for sample, label in zip(samples, tags, strict=True)]


def _aligned(assumed: dict[str, int], predictions: Predictions) -> dict[str, int]:
    """Return the order that the float model bears out: the assumed one, another, or nothing if it is unclear."""
    pairs = Counter((assumed[label], int(output)) for label, output in predictions() if label in assumed)
    totals, order = Counter(index for index, _ in pairs.elements()), dict[int, int]()
    if len(totals) < 2 or pairs.total() < _FEWEST_PREDICTIONS:
        return {}
    recalls = Counter({pair: count / totals[pair[0]] / len(totals) for pair, count in pairs.items()})
    for (index, output), _ in pairs.most_common():
        if index not in order and output not in order.values():
            order[index] = output
    best, kept = sum(map(recalls.__getitem__, order.items())), sum(recalls[index, index] for index in totals)
    if best < max(_RECALLED, kept + _GAINED):
        return assumed if kept >= _RECALLED else {}
    left, free = (sorted({*assumed.values()} - {*taken}) for taken in (order, order.values()))
    order |= dict(zip(left, [*free, *left], strict=False))
    aligned = {label: order[index] for label, index in assumed.items()}
    moved = [f"{label} is its output {index}" for label, index in sorted(aligned.items()) if index != assumed[label]]
    warn(f"the labels are in another order than the model's; by its predictions on the training data, {quoted(moved)}")
    return aligned


def _names(classes: Sequence[Sequence[str]]) -> dict[str, int]:
    """Index the outputs by their names, and by simpler spellings of them where those are unambiguous."""
    names: dict[str, int] = {}
    for rank in range(max(map(len, classes), default=0)):  # A class's first name wins over another's synonym.
        for index, known in enumerate(classes):
            if rank < len(known):
                names.setdefault(known[rank].strip().casefold(), index)
    simpler: dict[str, set[int]] = {}
    for name, index in names.items():
        stars = re.fullmatch(r"([0-9]+) stars?", name)
        simpler.setdefault(stars[1] if stars else _simplified(name), set()).add(index)
    return {name: indices.pop() for name, indices in simpler.items() if len(indices) == 1} | names


def _simplified(name: str) -> str:
    return plain(name) if any(map(str.isalpha, name)) else name


def _is_missing(label: str, labels: Counter[str]) -> bool:
    """-1 marks a missing label where it is rare, or all that there is. Otherwise it is a class."""
    if label in ("-1", "-1.0"):
        return len(labels) == 1 or labels[label] <= _STRAY * labels.total()
    return label.casefold() in _MISSING


def _sorting(label: str) -> tuple[int, str]:
    return int(label) if re.fullmatch(r"-?[0-9]{1,9}", label) else -1, label


def _output(label: str, names: dict[str, int], outputs: int) -> int | None:
    spelt = _simplified(label)
    for form in (label.casefold(), spelt):
        if form in names:
            return names[form]
    with contextlib.suppress(ValueError):
        number = float(label.casefold().removeprefix("label_").replace(",", "."))
        if number.is_integer():
            return names.get(str(int(number)), int(number) if 0 <= number < outputs else None)
    if outputs == 2 and spelt in _BINARY:
        return _BINARY[spelt]
    # "pos" for "positive", but among many classes a prefix would be chance.
    longer = {index for name, index in names.items() if name.startswith(spelt)}
    return longer.pop() if len(longer) == 1 and len(spelt) >= _SHORTEST_PREFIX and outputs <= 10 else None
