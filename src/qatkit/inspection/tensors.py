"""The tensors that a file stores, and their bytes by type."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple


class StoredTensor(NamedTuple):
    """``shape`` is as in PyTorch, with the rows first. ``size`` is in bytes."""

    name: str
    type: str
    shape: list[int]
    parameters: int
    size: int


def by_type(tensors: Iterable[StoredTensor]) -> dict[str, dict[str, int]]:
    totals: dict[str, Counter[str]] = {}
    for tensor in tensors:
        totals.setdefault(tensor.type, Counter()).update(tensors=1, parameters=tensor.parameters, size=tensor.size)
    return {type: dict(total) for type, total in sorted(totals.items(), key=lambda item: -item[1]["size"])}
