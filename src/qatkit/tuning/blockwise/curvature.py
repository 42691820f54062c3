"""Where errors matter: one backward pass of the float model shows which tokens and outputs the predictions rest on."""

import functools

import torch
from torch import Tensor

from qatkit.recording.inputs import Inputs
from qatkit.support.collectives import average_over_ranks
from qatkit.support.progress import track
from qatkit.tuning.blockwise import logits
from qatkit.tuning.blockwise.stack import Head, Stack, Weights

_MOMENT_BYTES = 1 << 28  # For the outputs of all layers together.
_WIDEST = 1024


class Curvature:
    """What the gradients of the float model say.

    Attributes:
        outputs: by weight, the square blocks along the diagonal of its output gradient's second moment.
        tokens: by weight and batch, the square of that gradient for each token.
        inputs: if asked for, by weight, the sum of each input's square times that.
        tables: for the embedding and the head, the moment that weighs an error in one of their rows.
        targets: for each batch, what the float model's head takes.
    """

    def __init__(self, stack: Stack, batches: list[Inputs], weights: Weights, *, with_inputs: bool = False) -> None:
        self.stack, self.weights, counts = stack, weights, [len(stack.real(inputs)) for inputs in batches]
        layers = {name: layer for block in stack.layers for name, layer in block.items()}
        table = stack.parameters[stack.embedding]
        heights = {name: stack.quantizers[name].as_rows(stack.parameters[name]).shape[0] for name in layers}
        limit = min(_WIDEST, table.shape[1], max(1, _MOMENT_BYTES // (4 * sum(heights.values()) or 1)))
        zeros = functools.partial(torch.zeros, device=stack.device)
        self.outputs: dict[str, Tensor] = {}
        for name, height in heights.items():
            side = max(side for side in range(1, limit + 1) if height % side == 0)
            self.outputs[name] = zeros(height // side, side, side)
        self.tables = {name: zeros(table.shape[1], table.shape[1]) for name in (stack.embedding, stack.head)}
        # Made beforehand: small tensors that outlast a batch would keep its freed memory from being used again.
        self.tokens = {name: torch.zeros(sum(counts), device="cpu").split(counts) for name in layers}
        self.targets = torch.zeros(sum(counts), table.shape[1], device="cpu").split(counts)
        self.inputs = {name: zeros(stack.parameters[name].numel() // heights[name]) for name in layers if with_inputs}
        self._generator, self._batch = torch.Generator().manual_seed(0), 0
        head = Head(stack, weights)
        with stack.watching(layers, self._watch):
            for self._batch, inputs in enumerate(track(batches, "Weighing errors", piped=True)):
                self._add(inputs, head)
        for moment in (*self.outputs.values(), *self.tables.values(), *self.inputs.values()):
            average_over_ranks([moment])

    def _watch(self, name: str, x: Tensor, y: Tensor) -> None:
        squares = x.detach().flatten(0, -2).square() if self.inputs else None

        def note(gradient: Tensor) -> None:
            moment, rows = self.outputs[name], gradient.flatten(0, -2)
            parts = rows.unflatten(1, moment.shape[:2]).transpose(0, 1)
            moment.baddbmm_(parts.mT, parts)
            sizes = torch.linalg.vector_norm(rows, dim=1).square()
            self.tokens[name][self._batch].copy_(sizes)
            if squares is not None:
                self.inputs[name] += sizes @ squares

        y.register_hook(note)

    def _add(self, inputs: Inputs, head: Head) -> None:
        stack, starts = self.stack, []

        def embedded(x: Tensor) -> Tensor:
            starts.append(x.detach().requires_grad_())
            return starts[0].clone()

        with torch.enable_grad():
            hidden = stack.run(inputs, self.weights, embedded=embedded).flatten(0, -2)
        real = stack.real(inputs).unsqueeze(1)
        gradient, sizes = logits.sampled_gradient(hidden, head, self._generator)
        first = torch.autograd.grad(hidden, starts, gradient * real)[0].flatten(0, -2)
        self.tables[stack.embedding].addmm_(first.T, first)
        self.tables[stack.head].addmm_(hidden.detach().T, hidden.detach() * sizes.unsqueeze(1) * real)
        self.targets[self._batch].copy_(hidden.detach())
