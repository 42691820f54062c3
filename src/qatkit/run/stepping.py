"""What surrounds one outermost forward: the step clock, what ranks must agree on, and cleaning up after a failure."""

from typing import TYPE_CHECKING, Any

import torch

from qatkit.collectives import is_distributed
from qatkit.quantizers.advance import put_back_statistics, statistics_of
from qatkit.recording.adapters import merge_adapters
from qatkit.recording.frames import ScopedForward
from qatkit.run import compiled, parallel
from qatkit.run.execution import Execution
from qatkit.torch_internals import in_backward

if TYPE_CHECKING:
    from qatkit.run.engine import Engine


class Stepping(Execution):
    """An execution that takes part in training steps.

    Attributes:
        rerun: whether this is a checkpoint's second forward, within a backward.
    """

    quantizes_weights = True

    def __init__(self, engine: "Engine", training: bool) -> None:
        super().__init__(engine, training)
        self.compiled = torch.compiler.is_dynamo_compiling()
        self.rerun = not torch.compiler.is_compiling() and in_backward()

    def run_outermost(self, forward: ScopedForward, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.compiled:
            result = super().run_outermost(forward, args, kwargs)
            return compiled.ending_step(self.engine, result) if self.training else result
        engine, clock, steps = self.engine, self.engine.clock, self.training and not self.rerun
        if steps:
            clock.forward_began()
        elif self.training:
            clock.backward_began()
        if not torch.compiler.is_compiling():
            self._before_forward()
        earlier = statistics_of(engine.activations()) if steps and clock.gathered else None
        try:
            result = super().run_outermost(forward, args, kwargs)
        except BaseException:
            if steps:
                put_back_statistics(engine.activations(), earlier)
            raise
        finally:
            if engine.mesh is not None:
                parallel.forget_weight_extremes(engine)
        if steps:
            clock.forward_ended(result)
        return result

    def _before_forward(self) -> None:
        engine = self.engine
        if not engine.has_adapters and "peft_config" in vars(engine.root):
            engine.has_adapters = True
            merge_adapters(engine.root)
        if is_distributed() and self.quantizes_weights and not self.rerun:
            parallel.start_learned_weights(engine)
            if engine.mesh is not None:
                parallel.share_weight_extremes(engine)
