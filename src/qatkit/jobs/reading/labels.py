"""Matching a data set's labels to a classifier's outputs."""

import contextlib
import re
from collections import Counter
from collections.abc import Sequence

from qatkit.jobs.reading.columns import plain
from qatkit.jobs.reading.samples import warn

_MISSING = {"na", "n/a", "nan", "null", "?"}
_BINARY = {"false": 0, "no": 0, "true": 1, "yes": 1}
_SHORTEST_PREFIX = 3
_STRAY = 0.1


def match(labels: Counter[str], classes: Sequence[Sequence[str]], outputs: int) -> dict[str, int]:
    """Return each label's output, or warn and return nothing if more than a few samples have none.

    ``classes`` has the names of each output. It is empty if the model does not name them.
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
            warn(f"the model has no class {_some(unknown)}, so those samples do not count toward the accuracy")
        return {label: index for label, index in found.items() if index is not None}
    order = list(dict.fromkeys(label.casefold() for label in sorted(given, key=_sorting)))
    if not classes and len(order) == outputs:
        warn(f"the model does not name its classes, so the labels are taken in sorted order: {_some(order)}")
        return {label: order.index(label.casefold()) for label in given}
    takes = f"0 to {outputs - 1}" + (f", or {_some([known[0] for known in classes])}" if classes else "")
    warn(f"accuracy is not measured, since the model has no class {_some(unknown)}; labels can be {takes}")
    return {}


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


def _some(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:4]) + (", …" if len(names) > 4 else "")
