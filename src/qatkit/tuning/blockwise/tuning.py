"""One run of ``refine`` or ``finetune`` on a language model: weigh, round, distil, and keep what is best."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qatkit import files
from qatkit.collectives import average_over_ranks, max_over_ranks
from qatkit.progress import track
from qatkit.quantizers.block_quantizer import BlockQuantizer
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.sharding import is_sharded
from qatkit.snapshots import Snapshot, device_of, evaluating
from qatkit.targets import target_named
from qatkit.torch_internals import full_precision
from qatkit.tuning.batches import Feed
from qatkit.tuning.blockwise import logits
from qatkit.tuning.blockwise.curvature import Curvature
from qatkit.tuning.blockwise.distilling import Distillation, State, Student
from qatkit.tuning.blockwise.smoothing import Smoothed
from qatkit.tuning.blockwise.stack import Stack, Weights
from qatkit.tuning.blockwise.store import Store
from qatkit.tuning.blockwise.walk import Walk
from qatkit.tuning.calibration import is_calibrated, set_ranges
from qatkit.tuning.optimizer import adam_state, load_adam
from qatkit.tuning.pruning import find_pruned, off_zero

_CALIBRATED_BATCHES = 8


def has_blocks(engine: Engine) -> bool:
    return any(isinstance(quantizer, BlockQuantizer) for quantizer in engine.quantizers.values())


def obstacle(engine: Engine) -> str | None:
    """Say why a model with searched scales can't be tuned block by block."""
    stored = dict(engine.root.named_parameters())
    if is_sharded(engine.root):
        return "it is sharded"
    if hasattr(engine.root, "peft_config"):
        return "it has adapters; merge them, and prepare the merged model"
    if computed := [
        name for name in engine.quantizers if engine.quantizers[name].role == "weight" and name not in stored
    ]:
        return f"{computed[0]} is not a parameter of its own, but computed or tied to one in another format"
    return None


class BlockwiseTuning:
    """The model is not written to until the end, so its weights are the teacher's and a failure leaves it as it was.

    Attributes:
        step: how many steps of distillation are done.
        scores: the KL divergence on held batches, or minus ``evaluate``, by stage: "start", "rounded", "distilled".
    """

    def __init__(
        self,
        engine: Engine,
        batches: Iterable[Any],
        *,
        steps: int,
        frozen_stay: bool = False,
        evaluate: Callable[[], float] | None = None,
        device: torch.device | None = None,
    ) -> None:
        """With ``frozen_stay``, a weight that requires no gradient is not changed. ``device`` does the work."""
        self.engine, self.evaluate, self.step = engine, evaluate, 0
        self.stack = stack = Stack(engine, device or device_of(engine.root))
        self.feed = Feed(engine, batches, holds_back=True)
        self.sample = [batch.inputs for batch in self.feed.sample]
        self.names = {name for name in stack.quantizers if stack.parameters[name].requires_grad or not frozen_stay}
        # A second pass over the same tokens would only learn them by heart.
        most = -int(max_over_ranks(torch.tensor(-(self.feed.length or steps), device=stack.device)))
        self.steps, self.pruned, self.scores = min(steps, most), find_pruned(engine), dict[str, float]()
        self.distillation: Distillation | None = None
        self.best: Student | None = None

    def run(
        self,
        *,
        state: State | None = None,
        between_steps: Callable[[], None] = lambda: None,
        at_end: Callable[[], None] = lambda: None,
    ) -> None:
        """Tune, from the start or from the ``state`` of a run with the same float model, batches and steps."""
        with torch.inference_mode(False), evaluating(self.engine.root, keep_buffers=False), files.scratch() as folder:
            self.store = Store(Path(folder))
            self.student = Student(self.stack, self.store)
            quantizers = Snapshot(self.engine) if not is_calibrated(self.engine) else None
            parts = _nested(state or {})
            for name, tensors in _nested(parts.pop("rounded", {}), last=True).items():
                self.store.write(name, tensors)
            if state:
                state.clear()
            try:
                self._tune(parts, between_steps)
            except KeyboardInterrupt:
                self._finish()
                raise
            except BaseException:
                if quantizers is not None:
                    quantizers.restore()
                raise
            at_end()
            self._finish()

    def state(self) -> State:
        """Return what ``run`` needs to go on from here. Call it between steps."""
        state = {f"rounded/{n}/{part}": t for n in self.store.paths for part, t in self.store.read(n).items()}
        state |= {f"offsets/{name}": offset.detach() for name, offset in self.student.offsets.items()}
        state |= {f"factors/{key}": factors for key, factors in self.student.floats.state().items()}
        if self.distillation is not None:
            state |= {f"adam/{key}": tensor for key, tensor in adam_state(self.distillation.adam).items()}
        return state | {"progress": torch.tensor([self.step], device="cpu")}

    def _tune(self, parts: dict[str, State], between_steps: Callable[[], None]) -> None:
        stack, student = self.stack, self.student
        if not is_calibrated(self.engine):
            set_ranges(self.engine, self.sample[:_CALIBRATED_BATCHES])
        with self._in_float():
            self.held = [(batch.inputs, self._target(batch.inputs)) for batch in self.feed.held]
            if self.store.paths:  # Its weights have the factors of the run that was stopped.
                student.floats.load(parts.get("factors", {}))
            # A static range would no longer fit its channels.
            elif not target_named(self.engine.plan.target).ggml and not self.engine.activations():
                student.floats = Smoothed(stack, self.sample, self.names)
        rounded = Student(stack, self.store, student.floats)
        self._judge("start", Student(stack))
        targets: tuple[Tensor, ...] = ()
        if self.names - self.store.paths.keys():
            with self._in_float():
                curvature = Curvature(stack, self.sample, student.floats)
                Walk(stack, curvature, self.store, self.names, self.pruned).run(self.sample, rounded, between_steps)
            targets = curvature.targets
            del curvature
        self._judge("rounded", rounded)
        if not self.steps:
            return
        with self._in_float():
            distillation = Distillation(student, self.steps, self.pruned)
            if "offsets" in parts:
                for name, offset in parts["offsets"].items():
                    student.offsets[name].copy_(offset)
                load_adam(distillation.adam, parts.get("adam", {}))
                self.step = int(parts["progress"][""])
            self.distillation = distillation
            batches = itertools.islice(enumerate(self.feed), self.step, self.steps)
            for step, batch in track(batches, "Distilling", self.steps, done=self.step, piped=True):
                between_steps()
                target = targets[step] if step < len(targets) else self._target(batch.inputs)
                distillation.step(batch.inputs, target, step)
                self.step = step + 1
        self.distillation = None
        del distillation
        self._judge("distilled", student)

    @contextlib.contextmanager
    def _in_float(self) -> Iterator[None]:
        with self.engine.running(None), full_precision():
            yield

    def _target(self, inputs: Inputs) -> Tensor:
        return self.stack.run(inputs, self.stack.parameters.__getitem__).flatten(0, -2).cpu()

    def _judge(self, stage: str, student: Student) -> None:
        if self.evaluate is None:
            score = self._divergence(student)
        else:
            before = Snapshot(self.engine.root)
            try:
                self._write(student)
                score = -self.evaluate()
            finally:
                before.restore()
        if self.scores and score <= min(self.scores.values()):
            self.best = student
        self.scores[stage] = math.inf if math.isnan(score) else score

    def _divergence(self, weights: Weights) -> float:
        stack = self.stack
        with self._in_float():
            found = [stack.run(inputs, weights, rounds=True).flatten(0, -2) for inputs, _ in self.held]
            heads = stack.here(weights(stack.head)), stack.here(stack.parameters[stack.head])
            sums = torch.zeros(2, device=stack.device)
            for hidden, (inputs, target) in zip(found, self.held, strict=True):
                values, real = logits.divergence(hidden, heads[0], stack.here(target), heads[1])[0], stack.real(inputs)
                sums += torch.stack([values[real > 0].sum(), real.sum()])
        average_over_ranks([sums])
        return float(sums[0] / sums[1])

    def _finish(self) -> None:
        if self.best is not None:
            self._write(self.best)

    def _write(self, student: Student) -> None:
        for name, parameter in self.stack.parameters.items():
            if name in student.stored:
                quantizer, rounded = self.stack.quantizers[name], student.rounded(name)
                levels = quantizer.as_rows(rounded.values()).to(parameter.device)
                levels = off_zero(levels, levels.new_tensor(2.0**-24), parameter)
                parameter.copy_(levels.masked_fill_(self.pruned[parameter], 0) if parameter in self.pruned else levels)
                quantizer.reset()
                quantizer.set_scales(rounded.scales)
            elif name in student.offsets or name in student.floats.factors:
                parameter.copy_(student(name))


def _nested(state: State, *, last: bool = False) -> dict[str, State]:
    """Split each key at its first "/", or its last."""
    parts: dict[str, State] = {}
    for key, tensor in state.items():
        outer, _, inner = key.rpartition("/") if last else key.partition("/")
        parts.setdefault(outer, {})[inner] = tensor
    return parts
