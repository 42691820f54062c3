"""The Hessian pass over a language model, whose Hessians would not fit in memory all at once."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit.models.weights import WeightSource
from qatkit.recording.inputs import Inputs
from qatkit.support.collectives import average_over_ranks, from_all_ranks, this_rank
from qatkit.support.progress import track
from qatkit.support.store import Store
from qatkit.support.torch_internals import fast_products
from qatkit.tuning.backward import BackwardWalk
from qatkit.tuning.draws import fisher_noise, random_signs
from qatkit.tuning.experts import ExpertRows
from qatkit.tuning.hessian import SIDE, Hessian, output_blocks
from qatkit.tuning.logits import Head
from qatkit.tuning.walker import LayerCall, Walker

_SIGN_ROWS = 96  # In each of two tables of random signs.
_EVEN_TOKENS = 0.75  # The share of an input factor in which all tokens count alike.
_EVEN_ROUTED = 0.25  # The same for an expert, whose gradients also tell its router's weight for each token.
_TEMPERING = 0.75  # With 1, all gradients would be brought to one length.
_TINY = 1e-30


@dataclass
class _Use:
    """One call of a layer. ``squares`` are those of the gradient at each row's output."""

    x: Tensor
    experts: Tensor | None
    squares: Tensor


class HeldRows(NamedTuple):
    """A layer's inputs x and the gradients g at its outputs. An error D in its weight costs the sum of (gᵀDx)²."""

    inputs: Tensor
    gradients: Tensor


def even_weights(x: Tensor, counts: Tensor) -> Tensor:
    """Return weights that bring the rows to one length. Those whose ``counts`` are 0 get none.

    Otherwise an attention sink, which may be a thousand times as long as the others, would outweigh them all.
    """
    lengths = torch.linalg.vector_norm(x, dim=1).square().nan_to_num(0, 0).clamp_min(_TINY)
    counts = counts * (lengths > _TINY)
    usual = (lengths.log() @ counts / counts.sum().clamp_min(1)).exp()
    return counts * (usual / lengths).clamp_max(4)


def _token_weights(x: Tensor, squares: list[Tensor], counts: Tensor, even: float) -> Tensor:
    """Return how much each row counts in an input factor, given the squared gradients of the layers that read it."""
    alike = even_weights(x, counts)
    relative = torch.stack([own / own.sum().clamp_min(_TINY) for own in squares]).mean(0) * alike.count_nonzero()
    return even * alike + (1 - even) * relative


def _tempering(squares: Tensor) -> Tensor:
    """Return a factor on each token's gradient, without which a few tokens would make up most of an output factor."""
    mean = squares.sum() / squares.count_nonzero().clamp_min(1)
    return (squares / mean.clamp_min(_TINY) + 1e-3) ** (-_TEMPERING / 2)


class BlockHessians:
    """The Hessians of one block of a language model.

    Attributes:
        hessians: by the name of a weight.
        groups: the weights that multiply the same input, and so share one input factor, or else single ones.
        routed: for the weights of experts, their rows. Of those, only the last stack in a module has an output factor,
            which its matrices share since they all write to the same channels. The others' matrices read the same.
        last: the weight that the block uses last, apart from those of experts.
        held: by the name of a weight, its inputs and the gradients at its outputs in the batches that only judge.
        orders: for a weight whose rows have been reordered since, that order. Its output factor can't follow it.
    """

    def __init__(self, walker: Walker, layers: dict[str, Any], tokens: int, side: int) -> None:
        """With a ``side`` of 1, each weight gets only the diagonals, and in the units of the loss."""
        weights, zeros = walker.weights, partial(torch.zeros, device=walker.device)
        shapes = {name: weights.matrix_shape(name) for name in layers}
        experts = [name for name in walker.spec.experts if name in layers]
        self._writers = set({layers[name]: name for name in experts if weights.is_stack(name)}.values())
        self._is_diagonal, self._uses = side == 1, defaultdict[str, list[_Use]](list)
        self.routed = {
            name: ExpertRows(weights.matrix_count(name), shapes[name][1], walker.device, tokens)
            for name in experts * (not self._is_diagonal)
        }
        alone = [name for name in layers if name not in self.routed]
        shared = walker.spec.shared_inputs * (not self._is_diagonal)
        firsts = {name: next((group[0] for group in shared if name in group), name) for name in alone}
        self.groups = [[name for name in alone if firsts[name] == first] for first in dict.fromkeys(firsts.values())]
        self.hessians = {name: Hessian(None) for name in layers}
        for names in self.groups:
            moment = zeros([shapes[names[0]][1]] * (1 if self._is_diagonal else 2))
            for name in names:
                self.hessians[name].inputs = moment
        for name in (name for name in layers if name not in experts or name in self._writers):
            self.hessians[name].outputs = zeros(output_blocks(shapes[name][0], side))
        self._copied = {*self.routed, *(names[0] for names in self.groups)}
        self.last = ""
        self.held: dict[str, list[HeldRows]] = {name: [] for name in layers}
        self.orders: dict[str, Tensor] = {}

    def by_input(self) -> list[list[str]]:
        """Return the ``groups``, and each routed weight as a group of its own."""
        return [*self.groups, *([name] for name in self.routed)]

    def held_rows(self, names: Iterable[str]) -> dict[str, HeldRows]:
        """Join the held batches of each of these weights that any has reached."""
        return {n: HeldRows(*map(torch.cat, zip(*self.held[n], strict=True))) for n in names if self.held[n]}

    def hold(self, layer: LayerCall) -> None:
        """Keep a call of a batch that only judges, and so adds to no Hessian."""
        x, held = layer.input.detach().flatten(0, -2).nan_to_num(0, 0, 0), self.held[layer.name]
        if len(x) and layer.output.requires_grad:
            layer.output.register_hook(lambda g: held.append(HeldRows(x, g.reshape(len(x), -1).nan_to_num(0, 0, 0))))

    def watch(self, layer: LayerCall) -> None:
        # The hook must not refer to the output: that cycle would keep the block's graph and weights in memory.
        x, hessian = layer.input.detach().flatten(0, -2), self.hessians[layer.name]
        use = _Use(x.clone() if layer.name in self._copied else x[:, :0], layer.experts, x.new_zeros(len(x)))

        def take(gradient: Tensor) -> None:
            rows = gradient.reshape(len(use.x), -1).nan_to_num(0, 0, 0)
            use.squares = torch.linalg.vector_norm(rows, dim=1).square()
            if hessian.outputs is not None:
                hessian.add_outputs(rows if self._is_diagonal else rows * _tempering(use.squares).unsqueeze(1))

        if len(x):
            self.last = self.last if layer.name in self.routed else layer.name
            self._uses[layer.name].append(use)
            if layer.output.requires_grad:
                layer.output.register_hook(take)

    def end_batch(self, real: Tensor) -> None:
        """Add the batch's inputs, each by how much it matters. ``real`` is 1 for each token and 0 for padding."""
        for names in self.by_input():
            for call, use in enumerate(self._uses[names[0]]):
                uses = (other for name in names for other in self._uses[name][call : call + 1])
                squares = [other.squares for other in uses if len(other.x) == len(use.x)]
                has_tokens = len(use.x) == len(real) and names[0] not in self.routed
                counts = real if has_tokens else (use.squares > 0).float()
                even = _EVEN_ROUTED if names[0] in self.routed else _EVEN_TOKENS
                weights = use.squares if self._is_diagonal else _token_weights(use.x, squares, counts, even)
                if names[0] in self.routed:
                    self.routed[names[0]].add(use.x * weights.sqrt().unsqueeze(1), use.experts)
                else:
                    self.hessians[names[0]].add_inputs(use.x, weights)
                for name in names:
                    self.hessians[name].rows += len(use.x) * float(real.mean())
        self._uses.clear()

    def complete(self) -> None:
        """Add up what all ranks have found."""
        counts = from_all_ranks({name: hessian.rows for name, hessian in self.hessians.items()})
        for name, hessian in self.hessians.items():
            hessian.rows = sum(own[name] for own in counts)
            part = Hessian(hessian.inputs if name in self._copied else None, hessian.outputs)
            part.complete()
            for factor in (factor for factor in (part.inputs, part.outputs) if factor is not None):
                average_over_ranks([factor])

    def expert_inputs(self, name: str) -> Iterator[Tensor]:
        """Yield the input factor of each expert in a routed weight. Ask once."""
        return self.routed.pop(name).hessians(same_inputs=name not in self._writers)


class LanguageHessians:
    """All batches go backward through one block at a time, so a block's Hessians are whole before the next one's turn.

    What is done stays in the ``store``, where a later pass with the same batches finds it and goes on.

    Attributes:
        source: the float weights that the pass runs on.
    """

    def __init__(
        self, walker: Walker, batches: list[Inputs], source: WeightSource, store: Store, side: int = SIDE, held: int = 0
    ) -> None:
        """The last batches, ``held`` many, only judge: no Hessian learns from them."""
        self.walker, self.source, self._store, self._side = walker, source, store.own, side
        self._real, self._learned = [walker.real_tokens(inputs) for inputs in batches], len(batches) - held
        self._tokens = int(torch.cat(self._real).sum())
        self._walk = BackwardWalk(walker, batches, source, store)

    def by_block(
        self, names: Collection[str], description: str, between_blocks: Callable[[], None] = lambda: None
    ) -> Iterator[BlockHessians]:
        """Yield the Hessians of the named weights, from the last block to the first. Use each before the next."""
        walk, layers, weights = self._walk, self.walker.layers, self.walker.weights
        needed = [place for place, own in enumerate(layers) if not own.keys().isdisjoint(names)]
        first = 0 if weights.embedding in names else min(needed, default=len(layers))
        if walk.remaining is None:
            with fast_products():
                walk.go_forward("Running the float model", between_blocks)
                self._start()
            walk.save()
        places = range((walk.remaining or 0) - 1, first - 1, -1)
        total = len(layers) - first
        for place in track(iter(places), description, total, done=total - len(places), piped=True):
            between_blocks()
            yield self.of_next_block({name: layer for name, layer in layers[place].items() if name in names})
            walk.save()

    def of_next_block(self, layers: dict[str, Any]) -> BlockHessians:
        found = BlockHessians(self.walker, layers, self._tokens, self._side)
        done = 0

        def after_batch(index: int) -> None:
            nonlocal done
            found.end_batch(self._real[index])
            done = index + 1

        with fast_products():
            self._walk.go_back(layers, lambda x: found.watch(x) if done < self._learned else found.hold(x), after_batch)
        found.complete()
        return found

    def of_ends(self, names: Collection[str]) -> dict[str, Hessian]:
        """Return the Hessians of the embedding and the head, if they are named, after those of the blocks."""
        weights, found = self.walker.weights, dict[str, Hessian]()
        learned = int(torch.cat(self._real[: self._learned]).sum())
        for name in dict.fromkeys(name for name in (weights.embedding, weights.head) if name in names):
            found[name] = hessian = self._for_table()
            if name == weights.head:
                hessian.inputs += self.walker.to_device(self._store.get("head")["inputs"])  # type: ignore[operator]
            for rows in self._at_embedding(slice(self._learned)) if name == weights.embedding else ():
                hessian.add_inputs(rows)
            hessian.complete()
            hessian.rows = sum(from_all_ranks(learned))
            assert hessian.inputs is not None
            average_over_ranks([hessian.inputs.mul_(self._tokens / max(learned, 1))])  # It stands for all batches.
        return found

    def held_at(self, name: str) -> Tensor:
        """Return held rows x for the embedding or an untied head. An error d in its rows costs the sum of (dᵀx)²."""
        if name == self.walker.weights.head:
            return self.walker.to_device(self._store.get("head")["held"])
        return torch.cat([*self._at_embedding(slice(self._learned, None))])

    def _at_embedding(self, batches: slice) -> Iterator[Tensor]:
        gradients = self._walk.at_embedding()[batches]
        return (self.walker.to_device(gradient).flatten(0, -2).nan_to_num(0, 0, 0) for gradient in gradients)

    def _for_table(self) -> Hessian:
        width = self.walker.weights.parameters[self.walker.weights.embedding].shape[1]
        return Hessian(torch.zeros(width, width, device=self.walker.device))

    def _start(self) -> None:
        """Draw the gradients at the last hidden states, and sum the head's input factor on the way."""
        head, hessian, held = Head(self.walker, self.source), self._for_table(), list[Tensor]()
        random = torch.Generator().manual_seed(this_rank())
        signs = self.walker.to_device(random_signs((2, _SIGN_ROWS, head.width), random))

        def gradient_at(index: int, hidden: Tensor) -> Tensor:
            rows, real = hidden.flatten(0, -2), self._real[index]
            picks = torch.randint(_SIGN_ROWS, (2, len(rows)), generator=random, device="cpu").to(rows.device)
            gradient = torch.empty_like(rows)
            for some in head.chunks(rows):
                # The product of two random rows is a third, and far cheaper than a random number for each logit.
                noise = signs[0, picks[0, some]] * signs[1, picks[1, some]]
                if head.gives_logits:
                    gradient[some], squares = _fisher_gradient(head, rows[some], noise)
                    if index < self._learned:
                        hessian.add_inputs(rows[some], squares * real[some])
                    else:
                        held.append(rows[some] * (squares * real[some]).sqrt().unsqueeze(1))
                else:
                    gradient[some] = noise
            return (gradient * real.unsqueeze(1)).view(hidden.shape)

        self._walk.start(gradient_at)
        assert hessian.inputs is not None
        self._store.put("head", {"inputs": hessian.inputs} | ({"held": torch.cat(held)} if held else {}))


def _fisher_gradient(head: Head, rows: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
    """Return a random gradient of the KL divergence at rows of the last hidden state, and its square after the head."""
    squares: list[Tensor] = []
    with torch.enable_grad():
        logits = head(rows := rows.detach().requires_grad_(), lambda after: squares.append(after.norm(dim=-1).square()))
    slope = fisher_noise(logits.detach().softmax(1).nan_to_num_(0), signs)
    return torch.autograd.grad(logits, rows, slope)[0], squares[0].flatten()
