"""Deciding when a training step has ended, so that the activations' ranges can be updated.

A recomputed forward must see the ranges that the first one used, so ranges move only when no forward is waiting for its
backward. That is normally at the end of ``backward``, which every rank reaches, and which leaves the ``state_dict``
complete between steps.
"""

import weakref
from collections.abc import Callable
from typing import Any

from qatkit.recording.calls import tensors_in
from qatkit.support.collectives import is_distributed
from qatkit.support.torch_internals import after_backward, backward_keeps_graph, in_function_forward


class _Ticket:
    """Marks one forward that awaits its backward. Only its autograd graph holds it, so it is freed with the graph."""

    def __init__(self, clock: "StepClock") -> None:
        self.clock = clock

    def __call__(self, gradients: Any) -> None:
        if not backward_keeps_graph():
            self.clock.waiting.discard(self)
        self.clock.backward_began()


class StepClock:
    """Calls ``advance`` once per training step.

    Attributes:
        waiting: the tickets of the forwards whose backward has not run. ``issued`` counts all of this step's.
        gathered: whether a forward has gathered statistics since the last step ended.
        differentiated: whether a backward has begun since then.
        checkpointed: whether a whole forward ran inside a reentrant checkpoint.
    """

    def __init__(self, advance: Callable[[], None]) -> None:
        self.advance = advance
        self.waiting: weakref.WeakSet[_Ticket] = weakref.WeakSet()
        self.issued = 0
        self.forget()

    def forward_began(self) -> None:
        # A graph that was kept, or dropped without a backward, must not hold the ranges still for ever: once graphs
        # are being dropped, no backward is coming. That depends on the garbage collector, on which ranks may differ.
        abandoned = not self.checkpointed and (not self.waiting or len(self.waiting) < self.issued)
        if self.differentiated or (abandoned and not is_distributed()):
            self._tick()

    def forward_ended(self, result: Any) -> None:
        self.gathered = True
        nodes = [tensor.grad_fn for tensor in tensors_in(result) if tensor.grad_fn is not None]
        if nodes:
            ticket = _Ticket(self)
            self.waiting.add(ticket)
            self.issued += 1
            for node in nodes:
                node.register_prehook(ticket)
        elif in_function_forward():
            self.checkpointed = True  # The whole forward is inside a reentrant checkpoint, and has no graph yet.
        elif not self.waiting and not self.checkpointed:
            self._tick()

    def backward_began(self) -> None:
        self.differentiated = self.gathered
        after_backward(self._backward_ended)

    def compiled_forward(self) -> None:
        """Note a compiled forward. It needs no ticket, as its graph keeps the grids that it used."""
        self.gathered = True

    def compiled_forward_alone(self) -> None:
        """Note a compiled forward that will have no backward, and so ends its step at once."""
        self.gathered = True
        self._tick()

    def _backward_ended(self) -> None:
        if not self.waiting:
            self._tick()

    def _tick(self) -> None:
        if self.gathered:
            self.forget()
            self.advance()

    def forget(self) -> None:
        self.gathered = self.differentiated = self.checkpointed = False
        self.issued = 0
        self.waiting.clear()
