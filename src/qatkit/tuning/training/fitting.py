"""Training a language model block by block, so that each makes up for the errors in it and before it.

Much of the error at a block's output is a linear function of what its last layer reads. So that layer is fitted to the
float block's output by least squares, on the quantized model's own inputs, and rounded again with GPTQ. GPTAQ (Li et
al., 2025) has the same target for single layers. Steps of gradient descent on the codes do worse than leaving them,
since every code that flips undoes what GPTQ had arranged around it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit.kernels.cpu import memory
from qatkit.models.store import RoundedStore
from qatkit.models.weights import WeightSource
from qatkit.quantizers.gptq import factorize, ridge_damping
from qatkit.quantizers.scale_search import Rounded
from qatkit.recording.calls import tensors_in
from qatkit.recording.inputs import Inputs
from qatkit.support.collectives import average_over_ranks, from_all_ranks, own_share
from qatkit.support.progress import track
from qatkit.support.store import Store
from qatkit.support.torch_internals import fast_products
from qatkit.tuning.draws import random_signs
from qatkit.tuning.hessian import Hessian
from qatkit.tuning.hessian.language import even_weights
from qatkit.tuning.pruning import Pruned
from qatkit.tuning.rounding.language import Rounding
from qatkit.tuning.training.tuned_weights import TunedWeights
from qatkit.tuning.walk import Walk
from qatkit.tuning.walker import LayerCall

_LEAST_SLOPE = 0.1  # Of the median one. A channel that the block passes on more weakly is corrected only in part.
_LONG = 4  # Times the median squared length of a token.
_MOST_MIXING = 0.3


class _Rows(NamedTuple):
    """One batch at a block's last layer, without its padding.

    Attributes:
        weights: how much each token counts.
        errors: the float block's output less this one's.
        slopes: how much each value of the block's output moves with the same value of the layer's.
    """

    inputs: Tensor
    weights: Tensor
    errors: Tensor
    slopes: Tensor

    def at_layer(self, errors: Tensor) -> Tensor:
        """Return the change in the layer's output that would remove these errors from the block's."""
        floor = (_LEAST_SLOPE * self.slopes[::16].abs().cpu().median()).square().clamp_min(1e-30)
        return errors * self.slopes / self.slopes.square().clamp_min(float(floor))


class BlockFitting:
    """A block keeps its new layer only if that is better on the batches that are held back.

    Attributes:
        state: the weights, with the blocks that are done.
    """

    def __init__(self, start: TunedWeights, batches: list[Inputs], held: list[Inputs], store: Store) -> None:
        self.state, self.walker, self._store = start, start.walker, store
        self._fitted = RoundedStore(store, self.walker.weights.quantizers)
        self._batches, self._count = [*batches, *held], len(batches)
        self._floats = Walk(self.walker, self._batches, start.floats, on_disk=True)
        self._ours = Walk(self.walker, self._batches, self._weights, quantizes_inputs=True, on_disk=True)

    def _weights(self, name: str) -> Any:
        return self.state(name)

    def run(self, outputs: Callable[[str], Tensor | None], pruned: Pruned, between: Callable[[], None]) -> TunedWeights:
        """``outputs`` gives the output Hessian of each block's last layer, and None for any other."""
        probe = Walk(self.walker, self._batches[-1:], self.state.floats)
        for place, layers in enumerate(track(self.walker.layers, "Fitting blocks", piped=True)):
            for name in (name for name in layers if name in self.state.rounded):
                if not all(from_all_ranks((hessian := outputs(name)) is not None)):
                    continue
                if not all(from_all_ranks(f"tried{place}" in self._store.own)):
                    between()
                    if all(from_all_ranks(self._reaches_output(probe, place, name))):
                        self._fit(place, name, self.walker.to_device(hessian), pruned)  # type: ignore[arg-type]
                    self._store.own.put(f"tried{place}", {})
                    memory.trim()
                if name in self._fitted:
                    self.state = replace(self.state, rounded=self.state.rounded | {name: self._fitted})
        return self.state

    def _reaches_output(self, probe: Walk, place: int, name: str) -> bool:
        """Whether each of the layer's outputs goes to its own place in the block's. Experts in between mix them."""
        probe.finish(place)
        first, second = (self._run(probe, 0, place, name, self.state.floats, seed)[2] for seed in range(2))
        return first is not None and second is not None and bool((first - second).norm() < _MOST_MIXING * first.norm())

    def _fit(self, place: int, name: str, outputs: Tensor, pruned: Pruned) -> None:
        self._ours.finish(place)
        self._floats.finish(place + 1)
        walker, quantizer = self.walker, self.walker.weights.quantizers[name]
        block = {other: walker.to_device(self.state(other)) for other in walker.block_names[place]}
        before, weight = block[name], walker.to_device(self.state.floats(name))

        def rows(index: int, values: Tensor) -> _Rows:
            def source(other: str) -> Any:
                return values if other == name else block[other] if other in block else self.state(other)

            return self._rows(index, place, name, source)

        hessian, change = self._least_squares(lambda index: rows(index, weight), quantizer.as_rows(weight))
        target, hessian.outputs = weight + quantizer.from_rows(change), outputs.clone()
        rounding = Rounding(walker, lambda _: target, {name: {name: quantizer.number}}, pruned)
        for _ in own_share([name], [1]):
            rounding.add_matrices({name: hessian})
        rounded: Rounded = rounding.of_all_ranks()[name]
        after, gain = quantizer.from_rows(self.state.values(rounded)), 0.0
        for index in range(self._count, len(self._batches)):
            old, new = rows(index, before), rows(index, after)
            gain += _cost(old, old.errors, outputs) - _cost(old, new.errors, outputs)
        if sum(from_all_ranks(gain)) > 0:
            self._fitted.put({self._fitted.entry(name): rounded})

    def _least_squares(self, rows_of: Callable[[int], _Rows], like: Tensor) -> tuple[Hessian, Tensor]:
        """Return the layer's input Hessian in the quantized model, and the change in its weight that fits best."""
        inputs, products = like.new_zeros(like.shape[1], like.shape[1]), like.new_zeros(like.shape[::-1])
        hessian = Hessian(inputs)
        with fast_products():
            for rows in map(rows_of, range(self._count)):
                hessian.add_inputs(rows.inputs, rows.weights)
                products.addmm_(rows.inputs.T, rows.at_layer(rows.errors) * rows.weights.unsqueeze(1))
                hessian.rows += float(rows.weights.count_nonzero())
        hessian.complete()
        average_over_ranks([inputs, products])
        hessian.rows = sum(from_all_ranks(hessian.rows))
        factors = factorize(inputs[None].clone(), ridge_damping(hessian.rows, len(inputs)))
        return hessian, factors.solve(factors.whiten(products[None]))[0].T.nan_to_num(0, 0, 0)

    def _rows(self, index: int, place: int, name: str, source: WeightSource) -> _Rows:
        x, output, slopes = self._run(self._ours, index, place, name, source, index)
        assert slopes is not None
        target = next(tensors_in(self._floats.result(index, place))).flatten(0, -2)
        real = self.walker.real_tokens(self._batches[index]) > 0
        some = real if len(real) == len(x) and real.any() else slice(None)
        x, target, output, slopes = (tensor[some].nan_to_num(0, 0, 0) for tensor in (x, target, output, slopes))
        # An attention sink is far longer than the other tokens. So is its error, which the next norm scales down.
        lengths = target.square().sum(1, keepdim=True).clamp_min(1e-30)
        errors = (target - output) * (_LONG * float(lengths.cpu().median()) / lengths).clamp_max(1)
        return _Rows(x, even_weights(x, x.new_ones(len(x))), errors, slopes)

    def _run(
        self, walk: Walk, index: int, place: int, name: str, source: WeightSource, seed: int
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the layer's input, the block's output, and the slopes, which a gradient of random signs shows."""
        calls: list[tuple[Tensor, Tensor]] = []

        def watch(layer: LayerCall) -> Tensor:
            calls.append((layer.input.detach().flatten(0, -2), layer.output.detach().requires_grad_()))
            return calls[-1][1].clone()  # The model may write to it.

        with self.walker.watching(source, [name], watch), torch.enable_grad():
            output = next(tensors_in(walk.result(index, place, source)))
        rows = output.detach().flatten(0, -2)
        if len(calls) != 1 or calls[0][1].flatten(0, -2).shape != rows.shape or not output.requires_grad:
            return rows, rows, None
        signs = random_signs(output.shape, torch.Generator().manual_seed(seed)).to(output)
        gradient = torch.autograd.grad(output, calls[0][1], signs)[0]
        return calls[0][0], rows, gradient.reshape(rows.shape) * signs.view(rows.shape)


def _cost(rows: _Rows, errors: Tensor, outputs: Tensor) -> float:
    """Return the errors' part in the KL divergence, up to a factor, given the blocks of the output Hessian."""
    parts = rows.at_layer(errors).unflatten(1, outputs.shape[:2]).transpose(0, 1)
    return float((parts @ outputs * parts).sum((0, 2)) @ rows.weights)
