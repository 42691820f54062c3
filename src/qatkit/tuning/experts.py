"""What tuning needs for a mixture of experts: the rows that reach each expert, and a Hessian from few of them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qatkit.passes.stacks import ADDING, CASTS, PICKS, PRODUCTS
from qatkit.recording.calls import Call, kind_of, tensors_in
from qatkit.run.runner import map_expert_rows
from qatkit.support.collectives import average_over_ranks, rank_count

_TURNS = frozenset({"t", "T", "mT", "transpose", "permute"})
_POOLED_ROWS, _PRIOR_ROWS = 1 << 14, 16
# Once a weight's rows take so many bytes, an expert that has so many for each channel gets no more.
MOST_BYTES, _ROWS_PER_CHANNEL = 1 << 30, 2


class ExpertProducts(TorchFunctionMode):
    """Follows stacks of matrices through a forward, however that picks the experts, and shows each product.

    ``show`` gets the stack's name, the input as rows, the expert of each row, and the result. It returns the result.
    """

    def __init__(self, stacks: dict[str, Tensor], show: Callable[[str, Tensor, Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self._show = show
        self._matrices = {
            stack: (name, torch.arange(len(stack), device=stack.device)) for name, stack in stacks.items()
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, kind_of(func), args, kwargs or {})
        result, operands = call.run(), call.operands()
        if call.kind == "linear" or call.kind in PRODUCTS:
            return self._product(call, operands[call.kind in ADDING :], result)
        if call.kind in PICKS | CASTS | _TURNS and operands and operands[0] in self._matrices:
            name, experts = self._matrices[operands[0]]
            if call.kind in PICKS:  # The same index picks their numbers.
                experts = func(experts[..., None, None], *args[1:], **call.kwargs)
            for matrices, numbers in zip(tensors_in(result), tensors_in(experts), strict=True):
                self._matrices[matrices] = name, numbers.reshape(matrices.shape[:-2])
        return result

    def _product(self, call: Call, operands: list[Tensor], result: Tensor) -> Tensor:
        x, matrices, *rest = operands
        if x in self._matrices and matrices.shape[-1] == 1:  # Each matrix times one column.
            x, matrices = matrices.mT, x
        if matrices not in self._matrices:
            return result
        (name, experts), rows = self._matrices[matrices], x.flatten(0, -2)
        if "grouped" in call.kind:  # The rows are sorted by expert, and the third operand says where each one's end.
            places = torch.arange(len(rows), device=rows.device)
            experts = experts[torch.searchsorted(rest[0], places, right=True).clamp_max(len(experts) - 1)]
        else:
            experts = experts.flatten().repeat_interleave(len(rows) // experts.numel())
        return self._show(name, rows, experts, result)


class QuantizedRows(TorchFunctionMode):
    """Quantizes the rows that experts multiply. Those have scales of their own, so one quantizer serves all stacks."""

    def __init__(self, quantizer: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.quantizer = quantizer

    def run(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return forward(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, kind_of(func), args, kwargs or {})
        map_expert_rows(call, lambda rows, _: self.quantizer(rows))
        return call.run()


class ExpertRows:
    """The inputs of one weight, by the expert that each went to. Few rows take less memory than a Hessian."""

    def __init__(self, experts: int, width: int, device: torch.device, tokens: int) -> None:
        """``tokens`` is how many there are in all. Each gives a row to every expert that it goes to."""
        self._rows = [[torch.empty(0, width, device=device)] for _ in range(experts)]
        self._tokens, self._bytes = tokens, 0

    def add(self, rows: Tensor, experts: Tensor | None) -> None:
        """Take rows that have been scaled by how much each matters. Without ``experts`` the weight is one matrix."""
        experts = rows.new_zeros(len(rows), dtype=torch.int64) if experts is None else experts
        matters = rows.any(1)  # Padding does not, and must not take the place of other rows.
        rows, experts = rows[matters], experts[matters]
        counts = torch.bincount(experts, minlength=len(self._rows)).tolist()
        for own, part in zip(self._rows, rows[experts.argsort(stable=True)].split(counts), strict=True):
            if self._bytes < MOST_BYTES or sum(map(len, own)) < _ROWS_PER_CHANNEL * rows.shape[1]:
                own.append(part.clone())  # A view would keep the other experts' rows too.
                self._bytes += part.nbytes

    def hessians(self, *, same_inputs: bool) -> Iterator[Tensor]:
        """Yield each expert's input Hessian, shrunk toward a prior as far as its rows are too few to do better.

        Where all experts read the ``same_inputs``, the prior is their pooled Hessian. Otherwise it is the identity,
        with which GPTQ is plain rounding.
        """
        first = self._rows[0][0]
        prior = torch.eye(first.shape[1], device=first.device)
        if same_inputs and len(self._rows) > 1:
            stride = 1 + sum(len(part) for own in self._rows for part in own) // _POOLED_ROWS
            pooled = torch.cat([torch.cat(own)[::stride].clone() for own in self._rows])
            prior = _shrunk(pooled, prior, copies=max(1, len(pooled) / max(self._tokens, 1)))
        while self._rows:
            yield _shrunk(torch.cat(self._rows.pop(0)), prior)


def _shrunk(rows: Tensor, prior: Tensor, copies: float = 1) -> Tensor:
    """Return the second moment of all ranks' rows, shrunk toward ``prior``, which may differ from it by any factor.

    In the sizes of the channels, the prior counts as a few more rows. In their correlations, its share is the part of
    the squared distance between the two that sampling noise explains (Ledoit and Wolf, 2004). So many ``copies`` of
    each row have the noise of one.
    """
    rows = rows.nan_to_num(0, 0, 0)
    moment = rows.T @ rows
    average_over_ranks([moment])
    own, usual = moment.diagonal().clone(), prior.diagonal()
    if not 0 < own.sum() < torch.inf:
        return prior.clone()
    inverses = torch.where(own > 1e-12 * own.amax(), own, torch.inf).rsqrt()
    correlations, expected = moment.mul_(inverses).mul_(inverses[:, None]), prior / (usual * usual[:, None]).sqrt()
    # The variance of a sum of independent outer products is at most the sum of their squares.
    noise = (rows * inverses).square().sum(1).square().sum() * copies / rank_count()
    average_over_ranks([noise])
    share = noise / (correlations.fill_diagonal_(1) - expected).square().sum()
    count = inverses.count_nonzero() ** 2 / noise  # Of rows that are all alike in size, so many have this noise.
    ratios = (own / usual)[inverses > 0]
    sizes = (own / ratios.sort().values[len(ratios) // 2]).lerp(usual, _PRIOR_ROWS / (_PRIOR_ROWS + count)).sqrt()
    return correlations.lerp_(expected, share.clamp_max(1)).mul_(sizes).mul_(sizes[:, None])
