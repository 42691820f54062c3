"""Finding the tensors of a template among a model's parameters, by their content.

The two may be rounded to different types, but rounding keeps a number's sign. So a row of a matrix is looked up by the
signs of its first values, and then compared whole. Nothing is copied but one template tensor's rows at a time.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from qatkit.targets.gguf.header import FLOATS, Entry, Header
from qatkit.targets.gguf.origins import CHANGES, Origin, Part, block_of

_SIGNS, _SHORTEST_ROW = 64, 32  # Fewer signs do not tell rows apart.
_PROBED_ROWS, _LONGEST_STRIDE = 256, 15
_PRECISION, _SMALLEST = 2.0**-7, 2.0**-23  # Twice what rounding to bfloat16 and then to float16 can change.
_COMPARED_AT_ONCE = 1 << 22


def find_origins(header: Header, parameters: dict[str, Tensor]) -> list[Origin]:
    """Return the origin of each tensor of the template that is made of the parameters' values."""
    entries = [entry for entry in header.entries.values() if entry.type in FLOATS and entry.size]
    finder = _MatrixFinder(header, parameters, [entry for entry in entries if _has_rows(entry)])
    found = {entry.name: origin for entry in finder.entries if (origin := finder.find(entry))}
    taken = {id(parameters[part.path]) for origin in found.values() for part in origin.parts}
    left = defaultdict[int, dict[str, Tensor]](dict)
    for path, parameter in parameters.items():
        if id(parameter) not in taken:
            left[block_of(path)][path] = parameter
    vectors = []
    for entry in (entry for entry in entries if entry.name not in found):
        values = header.values(entry)
        guesses = (_like_weight(entry, found, parameters), _whole(entry, left[block_of(entry.name)]))
        for candidates in (*guesses, _reordered(entry, values, left[block_of(entry.name)])):
            if fitting := [origin for origin in candidates if _fits(origin, parameters, values)]:
                # Of two parameters with equal values, either might be meant.
                vectors += fitting[:1] * (len({origin.parts[0].path for origin in fitting}) == 1)
                break
    uses = Counter(part.path for origin in vectors for part in origin.parts if part.rows is None)
    return [*found.values(), *(origin for origin in vectors if all(uses[part.path] < 2 for part in origin.parts))]


def _has_rows(entry: Entry) -> bool:
    return (
        len(entry.shape) > 1 and entry.shape[-1] >= _SHORTEST_ROW and not entry.name.endswith((".bias", "norm.weight"))
    )


def _signatures(matrices: Tensor) -> np.ndarray:
    """Return a number for each row, from its length and its first signs."""
    signs = matrices.detach()[..., :_SIGNS].signbit().flatten(0, -2).cpu().numpy()
    packed = np.zeros((len(signs), _SIGNS // 8), np.uint8)
    packed[:, : math.ceil(signs.shape[1] / 8)] = np.packbits(signs, axis=1)
    return packed.view(np.int64).ravel() ^ matrices.shape[-1]


def _is_close(ours: Tensor, theirs: Tensor, slack: Tensor | float = 0.0) -> bool:
    ours, theirs = ours.cpu().float(), theirs.float()
    return bool(((ours - theirs).abs() <= _PRECISION * theirs.abs() + _SMALLEST + slack).all())


class _MatrixFinder:
    """Finds the tensors that are made of whole rows or columns of parameters.

    Attributes:
        hits: by a tensor's name, how many of its probed rows each parameter seems to have, either way up.
        taken: by parameter, which of its rows are in a tensor that has been found.
    """

    def __init__(self, header: Header, parameters: dict[str, Tensor], entries: list[Entry]) -> None:
        self.header, self.parameters, self.entries = header, parameters, entries
        self.hits, self.taken = defaultdict[str, dict[Part, int]](dict), dict[Part, np.ndarray]()
        probes, widths = [np.zeros(0, np.int64)], {entry.shape[-1] for entry in entries}
        for entry in entries:
            rows = header.values(entry).flatten(0, -2)
            probes.append(np.unique(_signatures(rows[:: min(1 + len(rows) // _PROBED_ROWS | 1, _LONGEST_STRIDE)])))
        owners = np.repeat(np.arange(-1, len(entries)), [len(each) for each in probes])
        order = np.argsort(known := np.concatenate(probes))
        known, owners = known[order], owners[order]
        parts = (Part(path, None, turned) for path, p in parameters.items() if p.dim() > 1 for turned in (False, True))
        for part in parts:
            if (matrices := self._matrices(part)).shape[-1] in widths:
                ours = np.unique(_signatures(matrices))
                starts, ends = np.searchsorted(known, ours), np.searchsorted(known, ours, "right")
                counts = ends - starts
                places = np.repeat(ends - counts.cumsum(), counts) + np.arange(counts.sum())
                for index, count in zip(*np.unique(owners[places], return_counts=True), strict=True):
                    self.hits[entries[index].name][part] = int(count)

    def _matrices(self, part: Part) -> Tensor:
        return self.parameters[part.path].mT if part.turned else self.parameters[part.path]

    def find(self, entry: Entry) -> Origin | None:
        rows, hits, block = self.header.values(entry).flatten(0, -2), self.hits[entry.name], block_of(entry.name)
        wanted, sources, indices = _signatures(rows), np.full(len(rows), -1), np.zeros(len(rows), np.int64)
        # Of equal parameters, as in a model whose layers were copied, that in the same block is meant.
        candidates = sorted(hits, key=lambda part: (block_of(part.path) != block, -hits[part], part in self.taken))
        for number, part in enumerate(candidates):
            if len(missing := np.flatnonzero(sources < 0)) and self._matrices(part).shape[-1] == rows.shape[1]:
                places, theirs = self._paired(part, wanted[missing])
                if len(places) and self._are_same(part, theirs, rows, missing[places]):
                    sources[missing[places]], indices[missing[places]] = number, theirs
        if (sources < 0).any():
            return None
        parts, cuts = [], np.flatnonzero(np.diff(sources)) + 1
        for number, some in zip(sources[[0, *cuts]], np.split(indices, cuts), strict=True):
            part = candidates[number]
            taken = self.taken.setdefault(part, np.zeros(self._matrices(part).shape[:-1].numel(), bool))
            taken[some] = True
            is_whole = np.array_equal(some, np.arange(len(taken)))
            parts.append(part._replace(rows=None if is_whole else torch.from_numpy(some)))
        return Origin(entry.name, entry.shape, entry.shape[-1], tuple(parts))

    def _paired(self, part: Part, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return which of the wanted rows a parameter has, and where. Rows with the same signs pair up in order."""
        ours = _signatures(self._matrices(part))
        order = np.lexsort((self.taken.get(part, np.zeros(len(ours), bool)), ours))
        ours, places = ours[order], np.argsort(wanted, kind="stable")
        wanted = wanted[places]
        at = np.searchsorted(ours, wanted) + np.arange(len(wanted)) - np.searchsorted(wanted, wanted)
        is_there = at < np.searchsorted(ours, wanted, "right")
        return places[is_there], order[at[is_there]]

    def _are_same(self, part: Part, ours: np.ndarray, rows: Tensor, theirs: np.ndarray) -> bool:
        matrices, step = self._matrices(part).detach(), max(_COMPARED_AT_ONCE // rows.shape[1], 1)
        chunks = (slice(start, start + step) for start in range(0, len(ours), step))
        return all(
            _is_close(matrices[np.unravel_index(ours[at], matrices.shape[:-1])], rows[theirs[at]]) for at in chunks
        )


def _fits(origin: Origin, parameters: dict[str, Tensor], values: Tensor) -> bool:
    """A change carries over the error by which our values were rounded."""
    pieces = [part.of(parameters[part.path], origin.width).cpu().float() for part in origin.parts]
    ours, otherwise = (origin.arranged([piece * factor for piece in pieces]) for factor in (1, 1 + _PRECISION))
    return _is_close(ours, values, (otherwise - ours).abs() * (origin.change != "none"))


def _like_weight(entry: Entry, found: dict[str, Origin], parameters: dict[str, Tensor]) -> Iterator[Origin]:
    """A bias is split, fused and reordered as the rows of its weight are."""
    weight = found.get(entry.name.removesuffix(".bias") + ".weight")
    if weight is None or math.prod(weight.shape[:-1]) != math.prod(entry.shape):
        return
    parts = []
    for path, rows, _ in weight.parts:
        bias = f"{path.removesuffix('.weight')}.bias" if path.endswith(".weight") else f"{path}_bias"
        if bias not in parameters or parameters[bias].numel() * weight.width != parameters[path].numel():
            return
        parts.append(Part(bias, rows))
    yield Origin(entry.name, entry.shape, 1, tuple(parts))


def _whole(entry: Entry, parameters: dict[str, Tensor]) -> Iterator[Origin]:
    for path in (path for path, parameter in parameters.items() if parameter.numel() == math.prod(entry.shape)):
        changes = ("none",) if _has_rows(entry) else CHANGES
        yield from (Origin(entry.name, entry.shape, 1, (Part(path),), change=change) for change in changes)


def _reordered(entry: Entry, values: Tensor, parameters: dict[str, Tensor]) -> Iterator[Origin]:
    """The order of a vector shows in its values, if no two of them are equal."""
    if _has_rows(entry) or len(values.float().unique()) < values.numel():
        return
    ranks = values.float().flatten().argsort().argsort()
    for origin in _whole(entry, parameters):
        ours = CHANGES[origin.change](parameters[origin.parts[0].path].detach().float().flatten().cpu())
        if len(ours.unique()) == len(ours):
            yield origin._replace(parts=(origin.parts[0]._replace(rows=ours.argsort()[ranks]),))
