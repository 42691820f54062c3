"""GPTQ for the matrices of a language model, whose scales are searched, with the Hessians of the backward pass.

Ranks divide the work. Each has its own rows of text, and rounds its own share of a block's matrices.
"""

import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from qatkit.formats.blocks import BlockScales
from qatkit.formats.types import NumberType
from qatkit.models.store import Types
from qatkit.models.weights import WeightSource
from qatkit.quantizers.gptq import EXPERT_DAMPING, FIXED_BLOCK, Cholesky, factorize, output_damping, token_damping
from qatkit.quantizers.scale_search import Rounded, concatenated, round_blocks
from qatkit.support.collectives import from_all_ranks, own_share, rank_count, this_rank
from qatkit.support.progress import track
from qatkit.support.store import Store, Tensors
from qatkit.tuning.hessian import Hessian
from qatkit.tuning.hessian.language import BlockHessians
from qatkit.tuning.pruning import Pruned
from qatkit.tuning.walker import Walker

_PIECE = 1 << 24  # Where rows are independent, so many weights go to the device at a time.
_INNER_LOOP = 4000  # What the inner loop takes for a weight, in the operations of a matrix product.


class Rounding:
    """Gathers the parts of some weights that this rank rounds, each to all of its ``types``."""

    def __init__(self, walker: Walker, source: WeightSource, types: Types, pruned: Pruned) -> None:
        self.walker, self.weights, self.source, self.types, self.pruned = walker, walker.weights, source, types, pruned
        self._parts: dict[tuple[str, int], Rounded] = {}  # By the entry and the first row.
        self._orders: dict[str, Tensor] = {}

    def of_all_ranks(self) -> dict[str, Rounded]:
        """Return the whole weights, by their entries. All ranks call this."""
        parts = {key: part for own in from_all_ranks(self._parts) for key, part in own.items()}
        self._parts, by_entry = {}, itertools.groupby(sorted(parts), key=lambda key: key[0])
        return {entry: concatenated([*map(parts.pop, keys)]) for entry, keys in by_entry}

    def add_block(self, found: BlockHessians) -> None:
        """Weights that share an input Hessian go to one rank, which factorizes it once."""
        groups, self._orders = list(found.groups), found.orders
        for names in own_share(groups, [self.operations(names) for names in groups]):
            self.add_matrices({name: found.hessians[name] for name in names})
        for name in list(found.routed):
            self._add_experts(name, found.hessians[name], found.expert_inputs(name))
        found.hessians.clear()

    def operations(self, names: list[str]) -> float:
        """Return about how much arithmetic it takes to round matrices that share their input Hessian."""
        outputs, (width, *_) = zip(*map(self.weights.matrix_shape, names), strict=True)
        return sum(outputs) * width * (_INNER_LOOP + width) + width**3 / 3

    def add_matrices(self, hessians: dict[str, Hessian]) -> None:
        """Round whole matrices that share their input Hessian. This uses the Hessians up."""
        moment, rows = next((hessian.inputs, hessian.rows) for hessian in hessians.values())
        outputs = {name: output_factors(hessian) for name, hessian in hessians.items()}
        for hessian in hessians.values():
            hessian.inputs = hessian.outputs = None
        for block, own in self._for_each_block(hessians, moment):
            inputs = input_factors(own, rows, block)
            for name in (name for name in hessians if block in self._blocks([name])):
                matrix = self._matrix(name)
                self._add(name, block, matrix, range(len(matrix)), inputs, outputs[name])

    def add_rows(self, name: str, hessian: Hessian) -> None:
        """Round this rank's share of a weight without an output Hessian, whose rows are therefore independent."""
        matrix = self._matrix(name)
        start, end = (len(matrix) * rank // rank_count() for rank in (this_rank(), this_rank() + 1))
        step = max(1, _PIECE // matrix.shape[1])
        for block, moment in self._for_each_block([name], hessian.inputs):
            inputs = input_factors(moment, hessian.rows, block)
            for top in range(start, end, step):
                self._add(name, block, matrix, range(top, min(top + step, end)), inputs, None)

    def _add_experts(self, name: str, hessian: Hessian, moments: Iterator[Tensor]) -> None:
        """All ranks add up the Hessians of some experts, and then each rounds its share of those side by side."""
        count, ranks, (height, width) = self.weights.matrix_count(name), rank_count(), self.weights.matrix_shape(name)
        matrix, outputs = self._matrix(name), output_factors(hessian)
        share = max(1, min(-(-count // ranks), _PIECE // (height * width + width**2)))
        turn = (this_rank() + sum(name.encode())) % ranks  # Experts in a list go to different ranks by their names.
        for first in range(0, count, share * ranks):
            wave = enumerate(itertools.islice(moments, share * ranks))
            if own := [moment for place, moment in wave if place // share == turn]:
                start = (first + turn * share) * height
                each = outputs and Cholesky(*(torch.cat([part] * len(own)) for part in outputs))
                for block in self._blocks([name]):
                    inputs = factorize(torch.stack(own), EXPERT_DAMPING, block)
                    self._add(name, block, matrix, range(start, start + len(own) * height), inputs, each)

    def _add(
        self, name: str, block: int, matrix: Tensor, rows: range, inputs: Cholesky | None, outputs: Cholesky | None
    ) -> None:
        """Round some rows to each type whose blocks are those in which ``inputs`` is factorized."""
        quantizer, zeros = self.weights.quantizers[name], self.pruned.get(self.weights.parameters[name])
        some, device = slice(rows.start, rows.stop), self.walker.device
        mask = None if zeros is None else quantizer.as_rows(zeros)[some].to(device)
        for entry, number in self.types[name].items():
            if block_of(number) == block:
                levels, scales = round_blocks(matrix[some].to(device), number, inputs, outputs, mask)
                rounded = Rounded(levels.cpu(), scales.to("cpu"))
                self._parts[entry, rows.start] = rounded.rows(self._orders[name]) if name in self._orders else rounded

    def _matrix(self, name: str) -> Tensor:
        """Rows that have been reordered are rounded in their earlier order, which their output Hessian has."""
        matrix = self.weights.quantizers[name].as_rows(self.source(name))
        return matrix[self._orders[name].argsort().to(matrix.device)] if name in self._orders else matrix

    def _blocks(self, names: Iterable[str]) -> list[int]:
        return list(dict.fromkeys(block_of(number) for name in names for number in self.types[name].values()))

    def _for_each_block(self, names: Iterable[str], moment: Tensor | None) -> Iterator[tuple[int, Tensor | None]]:
        """Yield each size of block with an input Hessian to use up. The last one gets the original."""
        blocks = self._blocks(names)
        return ((block, moment if moment is None or block == blocks[-1] else moment.clone()) for block in blocks)


def block_of(number: NumberType) -> int:
    """Return how many neighbouring weights GPTQ has to keep together."""
    assert number.blocks is not None
    return FIXED_BLOCK if number.blocks.whole_rows else number.blocks.size


def input_factors(moment: Tensor | None, rows: float, block: int) -> Cholesky | None:
    """Factorize an input Hessian from so many tokens, which uses it up."""
    return None if moment is None else factorize(moment[None], token_damping(rows, len(moment)), block)


def output_factors(hessian: Hessian) -> Cholesky | None:
    moments = hessian.outputs
    return None if moments is None else factorize(moments, output_damping(hessian.rows, moments.shape[1]))


def search_scales(walker: Walker, store: Store) -> None:
    """Give each weight that has no scales yet those of plain rounding. Its first use would search them on the CPU."""
    weights = walker.weights
    quantizers = {name: q for name, q in weights.quantizers.items() if name in weights.parameters}
    missing = {name for own in from_all_ranks([n for n, q in quantizers.items() if not q.has_range()]) for name in own}
    rounding = Rounding(walker, weights.present, {name: {name: q.number} for name, q in quantizers.items()}, Pruned())

    def searched(names: Iterable[str]) -> Tensors:
        for name in names:
            rounding.add_rows(name, Hessian(None))
        parts = ((name, enumerate(each.scales)) for name, each in rounding.of_all_ranks().items())
        return {f"{name}/{part}": tensor for name, own in parts for part, tensor in own if tensor is not None}

    groups = [*walker.layers, *([name] for name in sorted(set(quantizers).difference(*walker.layers)))]
    for place, group in enumerate(track(groups, "Searching scales", piped=True) if missing else ()):
        if names := [name for name in group if name in missing]:
            found = store.once(f"scales{place}", lambda names=names: searched(names))  # type: ignore[misc]
            for name in names:
                quantizers[name].set_scales(BlockScales(found[f"{name}/0"], found.get(f"{name}/1")))
