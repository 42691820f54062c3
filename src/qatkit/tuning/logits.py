"""A language model's distribution of the next token, a few tokens at a time, since a batch's logits are large."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from qatkit.models.spec import token_example, token_layers
from qatkit.models.weights import WeightSource
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.snapshots import evaluating
from qatkit.support.sharding import is_sharded
from qatkit.tuning.walker import Walker

_CHUNK, _FEWEST_ROWS = 1 << 22, 128  # So many logits are made at a time, but a product needs rows to be fast.
_TINY = 1e-20
_SAME_LOGITS = 0.03  # The model's own head may compute in 16 bits.


class Head:
    """The model's own way from the last hidden state to the logits, with any bias, factor or cap.

    An embedder has no logits. Its hidden states are compared in their place, by their relative squared error.

    Attributes:
        width: the size of the vocabulary, or of an embedder's hidden state.
    """

    def __init__(self, walker: Walker, source: WeightSource) -> None:
        self._walker, self.gives_logits, weights = walker, walker.spec.head is not None, walker.weights
        self._made = {name: walker.to_device(source(name)).detach() for name in walker.outer_names}
        self.width = weights.parameters[weights.head or weights.embedding].shape[not self.gives_logits]

    def _weights(self, name: str) -> Tensor:
        return self._made[name] if name in self._made else self._walker.weights.parameters[name].detach()

    def __call__(self, hidden: Tensor, note: Callable[[Tensor], None] | None = None) -> Tensor:
        """Return the logits for rows of the last hidden state. ``note`` gets the gradient at the head's own output.

        The model's forward runs on one token for each row, skips the blocks, and hands the rows to the head.
        """
        walker, layer = self._walker, self._walker.spec.head
        if layer is None:
            return hidden

        def head(forward: Any, _: Tensor) -> Tensor:
            with walker.using(self._weights, [layer]):
                result = forward(hidden.unsqueeze(1))
            if note is not None:
                result.register_hook(note)
            return result

        skipped = {block.module: functools.partial(_skip, block.tuple_length) for block in walker.spec.blocks}
        inputs = Inputs((), {"input_ids": torch.zeros(len(hidden), 1, dtype=torch.int64, device=walker.device)})
        return walker.run(inputs, self._weights, replacements={**skipped, layer: head})[0][:, 0]

    def chunks(self, hidden: Tensor) -> Iterator[slice]:
        """Cut the rows of ``hidden`` into parts whose logits are small."""
        size = chunk_rows(self.width)
        return (slice(start, start + size) for start in range(0, len(hidden), size))


def _skip(tuple_length: int, forward: Any, hidden: Tensor, /, *_: Any, **__: Any) -> Any:
    return (hidden, *[None] * (tuple_length - 1)) if tuple_length else hidden


def chunk_rows(width: int) -> int:
    """Return for how many tokens the logits are made at a time."""
    return max(_FEWEST_ROWS, _CHUNK // width)


def why_not_blockwise(engine: Engine) -> str | None:
    """Say why the walker can't run this model on a weight source, or return None if it can."""
    if is_sharded(engine.root):
        return "it is sharded"
    if token_layers(engine.root)[0] is None:
        return "it is not a causal language model of transformers, nor an encoder of text"
    walker = Walker(engine)
    weights = walker.weights
    names = (name for name, quantizer in engine.quantizers.items() if quantizer.role == "weight")
    if computed := [name for name in names if name not in weights.parameters and name not in weights.fixed.values()]:
        return f"{computed[0]} is not a parameter of its own, but computed"
    if not weights.embedding or (walker.spec.head is not None and not weights.head):
        return "its embedding or its head has no weight of its own; merge any adapters, and prepare the merged model"
    if not walker.spec.blocks[0].path:
        return "it has no repeated blocks"
    if weights.head and not _head_follows_forward(walker):
        return "its logits do not follow from each token's last hidden state alone"
    return None


def _head_follows_forward(walker: Walker) -> bool:
    """Whether ``Head`` gives the logits of a real forward, from what the model's own head takes there."""
    model: Any = walker.model
    example, taken = token_example(model), list[Tensor]()
    with evaluating(model), walker.engine.running(None):
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: taken.append(inputs[0])):
            wanted = walker.to_device(example.call(model)[0])[0].nan_to_num(0, 0, 0)
        if len(taken) != 1 or taken[0].shape[:-1] != example.kwargs["input_ids"].shape:
            return False
        found = Head(walker, walker.weights.present)(walker.to_device(taken[0][0])).nan_to_num(0, 0, 0)
    return found.shape == wanted.shape and bool((found - wanted).norm() <= _SAME_LOGITS * wanted.norm())


def hidden_divergence(theirs: Tensor, ours: Tensor) -> Tensor:
    """Return what stands for the KL divergence in an embedder. For close rows it is about 1 minus their cosine."""
    return (ours - theirs).square().sum(1) / theirs.square().sum(1).clamp_min(_TINY) / 2


@torch.no_grad()
def divergence_gradient(ours: Tensor, our_head: Head, theirs: Tensor, their_head: Head) -> Tensor:
    """Given rows of two models' last hidden states, return the gradient of each KL(theirs ‖ ours) at ``ours``."""
    if not our_head.gives_logits:
        return (ours - theirs) / theirs.square().sum(1, keepdim=True).clamp_min(_TINY)
    gradient = torch.empty_like(ours)
    for some in our_head.chunks(ours):
        with torch.enable_grad():
            logits = our_head(rows := ours[some].detach().requires_grad_())
        found, wanted = (side.log_softmax(1).exp_() for side in (logits, their_head(theirs[some])))
        gradient[some] = torch.autograd.grad(logits, rows, found.sub_(wanted))[0]
    return gradient
