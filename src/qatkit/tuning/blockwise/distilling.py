"""The last pass: with the codes fixed, train scales, norms and biases to give the float model's predictions."""

import torch
from torch import Tensor

from qatkit.quantizers.block_rounding import Rounded
from qatkit.recording.inputs import Inputs
from qatkit.support.collectives import average_over_ranks
from qatkit.tuning.blockwise import logits
from qatkit.tuning.blockwise.stack import Head, Stack, Weights
from qatkit.tuning.blockwise.store import Store
from qatkit.tuning.pruning import Pruned

State = dict[str, Tensor]

_RATE = 0.006  # A relative change, times the share of a grid that one step is.


class Student:
    """The weights of a run: those in the store, moved by what distillation has learned, or else the model's, rounded.

    Attributes:
        offsets: by the name of a weight, the logarithm of a factor on each of its units. For a norm or a bias, what
            is added to it.
        floats: those that the store's were rounded from. Without a store, the model's present ones.
    """

    def __init__(self, stack: Stack, store: Store | None = None, floats: Weights | None = None) -> None:
        self.stack, self.store, self.floats, self.offsets = stack, store, floats or stack.present, State()
        self.stored = {} if store is None else store.places

    def rounded(self, name: str) -> Rounded:
        assert self.store is not None
        levels, scales = self.store.get(name)
        scales = scales.to(self.stack.device)
        if name in self.offsets:
            scales = scales.moved(self.offsets[name].to(self.stack.device), self.stack.quantizers[name].blocks.mantissa)
        return Rounded(levels.to(self.stack.device), scales)

    def __call__(self, name: str) -> Tensor:
        stack = self.stack
        if name in self.stored:
            return stack.quantizers[name].as_rows(self.rounded(name).values())
        if name in stack.quantizers:
            with torch.no_grad():
                return stack.quantizers[name](stack.present(name).float())
        stored = self.floats(name)
        if name not in self.offsets:
            return stored
        exact = stored.float() + self.offsets[name].to(stored.device)
        return exact.detach().to(stored.dtype).float() + (exact - exact.detach())


class Distillation:
    """Adam on a student's offsets, which stay where the model's weights are."""

    def __init__(self, student: Student, steps: int, pruned: Pruned) -> None:
        self.student, self.steps, self.pruned, stack = student, steps, pruned, student.stack
        names = [name for layers in stack.layers for name in layers if name in student.stored]
        shares = {name: 2.0 ** -stack.quantizers[name].format.bits for name in names}
        typical, self.rates = sum(shares.values()) / max(len(shares), 1), dict[str, float]()
        for name in names:
            student.offsets[name] = torch.zeros_like(stack.quantizers[name].learned)  # type: ignore[arg-type]
            self.rates[name] = _RATE * shares[name]
        for name, vector in stack.parameters.items():
            if vector.dim() == 1 and vector.requires_grad:
                student.offsets[name] = torch.zeros_like(vector, dtype=torch.float32)
                self.rates[name] = _RATE * typical * float(student.floats(name).abs().float().cpu().median())
        groups = [{"params": [offset.requires_grad_()]} for offset in student.offsets.values()]
        self.adam = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12)
        self.table = student(stack.embedding)
        self.heads = Head(stack, self.weights), Head(stack, stack.original)

    def weights(self, name: str) -> Tensor:
        return self.table if name == self.student.stack.embedding else self.student(name)

    def step(self, inputs: Inputs, target: Tensor, step: int) -> None:
        stack, offsets = self.student.stack, self.student.offsets
        with torch.enable_grad():
            hidden = stack.run(inputs, self.weights, rounds=True).flatten(0, -2)
        gradient = logits.divergence(hidden, self.heads[0], stack.here(target), self.heads[1], with_gradient=True)[1]
        real = stack.real(inputs).unsqueeze(1)
        hidden.backward(gradient * real / real.sum().clamp_min(1))
        gradients = {
            name: offset.grad.nan_to_num_(0, 0, 0) for name, offset in offsets.items() if offset.grad is not None
        }
        for name, gradient in gradients.items():
            if gradient.dim() == 1 and (vector := stack.parameters[name]) in self.pruned:
                gradient.masked_fill_(self.pruned[vector], 0)
            shared = gradient.to(stack.device)
            average_over_ranks([shared])
            gradient.copy_(shared)
        # The rates rise briefly, then fall in a straight line.
        share = min((step + 1) / 4, 1) * (1 - step / self.steps)
        for group, rate in zip(self.adam.param_groups, self.rates.values(), strict=True):
            group["lr"] = rate * share
        self.adam.step()
        self.adam.zero_grad()
