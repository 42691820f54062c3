"""One run of ``refine`` or ``finetune`` on a language model: weigh, round, distil, and keep what is best."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from qatkit.models.reference import float_weights, plain_name, remember, unknown
from qatkit.quantizers.block_quantizer import BlockQuantizer
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.snapshots import Snapshot, device_of, evaluating, parked
from qatkit.support.collectives import average_over_ranks, max_over_ranks
from qatkit.support.errors import QuantizationWarning
from qatkit.support.progress import track
from qatkit.support.sharding import is_sharded
from qatkit.support.torch_internals import full_precision
from qatkit.targets import target_named
from qatkit.tuning.blockwise import logits
from qatkit.tuning.blockwise.curvature import Curvature
from qatkit.tuning.blockwise.distilling import Distillation, State, Student
from qatkit.tuning.blockwise.stack import Head, Stack, Weights
from qatkit.tuning.blockwise.store import Store
from qatkit.tuning.blockwise.walk import Walk
from qatkit.tuning.calibration import is_calibrated, set_ranges
from qatkit.tuning.pruning import find_pruned, off_zero
from qatkit.tuning.smoothing.factors import Smoothed
from qatkit.tuning.training.feed import Feed
from qatkit.tuning.training.optimizer import adam_state, load_adam
from qatkit.tuning.training.trainable import is_frozen, thawed

_CALIBRATED_BATCHES = 8


def has_blocks(engine: Engine) -> bool:
    return any(isinstance(quantizer, BlockQuantizer) for quantizer in engine.quantizers.values())


def obstacle(engine: Engine) -> str | None:
    """Say why a model with searched scales can't be tuned block by block."""
    if is_sharded(engine.root):
        return "it is sharded"
    if getattr(engine.root, "get_output_embeddings", type(None))() is None:
        return "it is not a causal language model of transformers"
    stack = Stack(engine, device_of(engine.root))
    weights = (name for name, quantizer in engine.quantizers.items() if quantizer.role == "weight")
    if computed := [name for name in weights if name not in stack.parameters and name not in stack.fixed.values()]:
        return f"{computed[0]} is not a parameter of its own, but computed"
    if not stack.embedding or not stack.head:
        return "its embedding or its head has no weight of its own; merge any adapters, and prepare the merged model"
    if not stack.follows_forward():
        return "its logits do not follow from each token's last hidden state alone"
    return None


class BlockwiseTuning:
    """The model is not written to until the end, so it needs no copy as its teacher, and a failure leaves it as it was.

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
        remembers: bool = False,
    ) -> None:
        """With ``frozen_stay``, a weight that requires no gradient is not changed. ``device`` does the work.

        A run that ``remembers`` keeps the float weights for later calls, which takes their size on disk. After any
        other, they are unknown.
        """
        self.engine, self.evaluate, self.step, self.remembers = engine, evaluate, 0, remembers
        if (originals := float_weights(engine)) is None:
            raise unknown("finetune", "load the float weights into the model first, or pass that model as teacher=")
        self.originals, self.frozen_stay = originals, frozen_stay and not is_frozen(engine)
        self.stack = stack = Stack(engine, device or device_of(engine.root), originals)
        self.feed = Feed(engine, batches, holds_back=True)
        self.sample = [batch.inputs for batch in self.feed.sample]
        self.names = set(filter(self._may_change, stack.quantizers))
        # A second pass over the same tokens would only learn them by heart.
        most = -int(max_over_ranks(torch.tensor(-(self.feed.length or steps), device=stack.device)))
        self.steps, self.pruned, self.scores = min(steps, most), find_pruned(engine), dict[str, float]()
        if any(stack.layers) and all(self.names.isdisjoint(layers) for layers in stack.layers):
            warnings.warn(
                "finetune can gain little, since the weights of all blocks are frozen and some other parameters are "
                "not, as merge_and_unload may leave them; call model.requires_grad_() first to have them all tuned",
                QuantizationWarning,
                stacklevel=3,
            )
            self.steps *= any(self._may_change(name) for name, p in stack.parameters.items() if p.dim() == 1)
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
        root = self.engine.root
        with torch.inference_mode(False), evaluating(root, keep_buffers=False), thawed(self.engine), Store() as store:
            self.store, self.floats = store, Smoothed(self.stack)
            self.student = Student(self.stack, store, self._source)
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
        state = {f"rounded/{n}/{part}": t for n in self.store.places for part, t in self.store.read(n).items()}
        state |= {f"offsets/{name}": offset.detach() for name, offset in self.student.offsets.items()}
        state |= {f"factors/{key}": factors for key, factors in self.floats.state().items()}
        if self.distillation is not None:
            state |= {f"adam/{key}": tensor for key, tensor in adam_state(self.distillation.adam).items()}
        return state | {"progress": torch.tensor([self.step], device="cpu")}

    def _tune(self, parts: dict[str, State], between_steps: Callable[[], None]) -> None:
        stack, student = self.stack, self.student
        if not is_calibrated(self.engine):
            set_ranges(self.engine, self.sample[:_CALIBRATED_BATCHES])
        with self._in_float():
            self.held = [(batch.inputs, self._target(batch.inputs, stack.original)) for batch in self.feed.held]
            if self.store.places:  # Its weights have the factors of the run that was stopped.
                self.floats.load(parts.get("factors", {}))
            # A static range would no longer fit its channels.
            elif not target_named(self.engine.plan.target).ggml and not self.engine.activations():
                self.floats = Smoothed(stack, self.sample, self.names)
        rounded = Student(stack, self.store, self._source)
        self._judge("start", Student(stack))
        targets: tuple[Tensor, ...] = ()
        if self.names - self.store.places.keys():
            with self._in_float():
                curvature = Curvature(stack, self.sample, self.floats)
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
                # With the same weights as for ``targets``, which a resumed run may lack.
                target = targets[step] if step < len(targets) else self._target(batch.inputs, self.floats)
                distillation.step(batch.inputs, target, step)
                self.step = step + 1
        self.distillation = None
        del distillation
        self._judge("distilled", student)

    @contextlib.contextmanager
    def _in_float(self) -> Iterator[None]:
        with self.engine.running(None), full_precision():
            yield

    def _may_change(self, name: str) -> bool:
        return name not in self.stack.fixed and (not self.frozen_stay or self.stack.parameters[name].requires_grad)

    def _source(self, name: str) -> Tensor:
        return self.floats(name) if self._may_change(name) else self.stack.present(name)

    def _target(self, inputs: Inputs, weights: Weights) -> Tensor:
        return self.stack.run(inputs, weights).flatten(0, -2).cpu()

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
            heads = Head(stack, weights), Head(stack, stack.original)
            sums = torch.zeros(2, device=stack.device)
            for hidden, (inputs, target) in zip(found, self.held, strict=True):
                values, real = logits.divergence(hidden, heads[0], stack.here(target), heads[1])[0], stack.real(inputs)
                sums += torch.stack([values[real > 0].sum(), real.sum()])
        average_over_ranks([sums])
        return float(sums[0] / sums[1])

    def _finish(self) -> None:
        if self.best is None:
            return
        changed = {plain_name(name): self.stack.parameters[name] for name in self._changed(self.best)}
        originals = parked(changed | self.originals) if self.remembers else None
        self._write(self.best)
        remember(self.engine, originals)

    def _changed(self, student: Student) -> list[str]:
        """An earlier run may have changed what this one leaves as it is in the float model."""
        ours = {*student.stored, *student.offsets, *self.floats.factors}
        names = filter(self._may_change, self.stack.parameters)
        return [name for name in names if name in ours or plain_name(name) in self.originals]

    def _write(self, student: Student) -> None:
        stack = self.stack
        for name in self._changed(student):
            if name not in student.stored:
                stack.write(name, student(name))
                continue
            parameter, quantizer, rounded = stack.parameters[name], stack.quantizers[name], student.rounded(name)
            levels = quantizer.as_rows(rounded.values()).to(parameter.device)
            stack.write(name, off_zero(levels, levels.new_tensor(2.0**-24), parameter))
            if parameter in self.pruned:
                parameter.masked_fill_(self.pruned[parameter], 0)
            quantizer.reset()
            quantizer.set_scales(rounded.scales)


def _nested(state: State, *, last: bool = False) -> dict[str, State]:
    """Split each key at its first "/", or its last."""
    parts: dict[str, State] = {}
    for key, tensor in state.items():
        outer, _, inner = key.rpartition("/") if last else key.partition("/")
        parts.setdefault(outer, {})[inner] = tensor
    return parts
