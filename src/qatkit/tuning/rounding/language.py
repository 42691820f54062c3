"""GPTQ for a language model: each block is rounded as the backward pass leaves it, with the Hessians of that pass.

Ranks divide the work. Each has its own rows of text, and rounds its own share of a block's matrices.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

import torch
from torch import Tensor

from qatkit.formats.blocks import BlockScales
from qatkit.kernels.cpu import memory
from qatkit.models.store import RoundedStore
from qatkit.models.weights import WeightSource
from qatkit.quantizers.gptq import EXPERT_DAMPING, FIXED_BLOCK, Cholesky, factorize, output_damping, token_damping
from qatkit.quantizers.scale_search import Rounded, concatenated, round_blocks
from qatkit.support.collectives import from_all_ranks, own_share, rank_count, this_rank
from qatkit.support.progress import track
from qatkit.support.store import Store, Tensors
from qatkit.tuning.hessian import Hessian
from qatkit.tuning.hessian.language import BlockHessians, LanguageHessians
from qatkit.tuning.pruning import Pruned
from qatkit.tuning.walker import Walker

_PIECE = 1 << 24  # Where rows are independent, so many weights go to the device at a time.
_INNER_LOOP = 4000  # What the inner loop takes for a weight, in the operations of a matrix product.


class Rounding:
    """Gathers the parts of some weights that this rank rounds."""

    def __init__(self, walker: Walker, source: WeightSource, pruned: Pruned) -> None:
        self.walker, self.weights, self.source, self.pruned = walker, walker.weights, source, pruned
        self._parts: dict[tuple[str, int], Rounded] = {}  # By the weight's name and the first row.

    def of_all_ranks(self) -> dict[str, Rounded]:
        """Return the whole weights. All ranks call this."""
        parts, by_name = (
            {key: part for own in from_all_ranks(self._parts) for key, part in own.items()},
            defaultdict(list),
        )
        self._parts = {}
        for key in sorted(parts):
            by_name[key[0]].append(parts.pop(key))
        return {name: concatenated(by_name.pop(name)) for name in list(by_name)}

    def add_block(self, found: BlockHessians) -> None:
        """Weights that share an input Hessian go to one rank, which factorizes it once."""
        groups = list(found.groups)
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
        blocks = list(dict.fromkeys(map(self._block, hessians)))
        moment, rows = next((hessian.inputs, hessian.rows) for hessian in hessians.values())
        for block in blocks:
            inputs = _input_factors(
                moment.clone() if moment is not None and block != blocks[-1] else moment, rows, block
            )
            for name in (name for name in hessians if self._block(name) == block):
                matrix = self._matrix(name)
                self._add(name, matrix, range(len(matrix)), inputs, _output_factors(hessians[name]))
                hessians[name].inputs = hessians[name].outputs = None

    def add_rows(self, name: str, hessian: Hessian) -> None:
        """Round this rank's share of a weight without an output Hessian, whose rows are therefore independent."""
        matrix, inputs = self._matrix(name), _input_factors(hessian.inputs, hessian.rows, self._block(name))
        start, end = (len(matrix) * rank // rank_count() for rank in (this_rank(), this_rank() + 1))
        step = max(1, _PIECE // matrix.shape[1])
        for top in range(start, end, step):
            self._add(name, matrix, range(top, min(top + step, end)), inputs, None)

    def _add_experts(self, name: str, hessian: Hessian, moments: Iterator[Tensor]) -> None:
        """All ranks add up the Hessians of some experts, and then each rounds its share of those side by side."""
        count, ranks, (height, width) = self.weights.matrix_count(name), rank_count(), self.weights.matrix_shape(name)
        matrix, outputs = self._matrix(name), _output_factors(hessian)
        share = max(1, min(-(-count // ranks), _PIECE // (height * width + width**2)))
        turn = (this_rank() + sum(name.encode())) % ranks  # Experts in a list go to different ranks by their names.
        for first in range(0, count, share * ranks):
            wave = enumerate(itertools.islice(moments, share * ranks))
            if own := [moment for place, moment in wave if place // share == turn]:
                start = (first + turn * share) * height
                inputs = factorize(torch.stack(own), EXPERT_DAMPING, self._block(name))
                each = outputs and Cholesky(*(torch.cat([part] * len(own)) for part in outputs))
                self._add(name, matrix, range(start, start + len(own) * height), inputs, each)

    def _add(self, name: str, matrix: Tensor, rows: range, inputs: Cholesky | None, outputs: Cholesky | None) -> None:
        quantizer, zeros = self.weights.quantizers[name], self.pruned.get(self.weights.parameters[name])
        some, device = slice(rows.start, rows.stop), self.walker.device
        mask = None if zeros is None else quantizer.as_rows(zeros)[some].to(device)
        levels, scales = round_blocks(matrix[some].to(device), quantizer.number, inputs, outputs, mask)
        self._parts[name, rows.start] = Rounded(levels.cpu(), scales.to("cpu"))

    def _matrix(self, name: str) -> Tensor:
        return self.weights.quantizers[name].as_rows(self.source(name))

    def _block(self, name: str) -> int:
        blocks = self.weights.quantizers[name].blocks
        return FIXED_BLOCK if blocks.whole_rows else blocks.size


def _input_factors(moment: Tensor | None, rows: float, block: int) -> Cholesky | None:
    return None if moment is None else factorize(moment[None], token_damping(rows, len(moment)), block)


def _output_factors(hessian: Hessian) -> Cholesky | None:
    moments = hessian.outputs
    return None if moments is None else factorize(moments, output_damping(hessian.rows, moments.shape[1]))


def round_language_model(
    estimate: LanguageHessians,
    store: RoundedStore,
    names: Collection[str],
    pruned: Pruned,
    between_blocks: Callable[[], None],
) -> None:
    """Round the named weights into ``store``."""
    walker = estimate.walker
    rounding, others = Rounding(walker, estimate.source, pruned), sorted(set(names).difference(*walker.layers))
    for found in estimate.by_block(names, "Rounding blocks", between_blocks):
        rounding.add_block(found)
        store.put(rounding.of_all_ranks())
        memory.trim()
    # The embedding and the head have an input Hessian. Any other weight outside the blocks is rounded plainly.
    ends = estimate.of_ends(others)
    for name in others:
        between_blocks()
        rounding.add_rows(name, ends.pop(name, Hessian(None)))
        store.put(rounding.of_all_ranks())


def search_scales(walker: Walker, store: Store) -> None:
    """Give each weight that has no scales yet those of plain rounding. Its first use would search them on the CPU."""
    weights = walker.weights
    quantizers = {name: q for name, q in weights.quantizers.items() if name in weights.parameters}
    missing = {name for own in from_all_ranks([n for n, q in quantizers.items() if not q.has_range()]) for name in own}
    rounding = Rounding(walker, weights.present, Pruned())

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
