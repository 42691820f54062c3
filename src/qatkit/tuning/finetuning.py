"""``finetune``: quantization-aware training without labels, by distillation."""

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from qatkit.models.reference import float_copy, float_weights, own_tensors, put_back, remember, unknown
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine, engine_of
from qatkit.run.runner import FLOAT
from qatkit.snapshots import Snapshot, device_of, evaluating
from qatkit.support.checks import check_integer
from qatkit.support.collectives import average_over_ranks, is_distributed
from qatkit.support.errors import QuantizationError
from qatkit.support.progress import track
from qatkit.support.sharding import is_sharded, reshard
from qatkit.support.torch_internals import full_precision
from qatkit.tuning.batches import rows_of, run_batch
from qatkit.tuning.blockwise.tuning import BlockwiseTuning, has_blocks, obstacle
from qatkit.tuning.calibration import is_calibrated, set_ranges
from qatkit.tuning.clipping import choose_clipping
from qatkit.tuning.pruning import find_pruned
from qatkit.tuning.refinement import correct_layers
from qatkit.tuning.rounding.gptq import compensated_rounding
from qatkit.tuning.smoothing.equalization import equalize
from qatkit.tuning.stages import find_layers
from qatkit.tuning.training import norms
from qatkit.tuning.training.distillation import distillation_loss
from qatkit.tuning.training.feed import Batch, Feed
from qatkit.tuning.training.optimizer import Optimizer, is_very_coarse
from qatkit.tuning.training.trainable import thawed, trains_adapters

Model = TypeVar("Model", bound=nn.Module)
State = dict[str, Tensor]

_CHECKS, _EQUALIZED_BATCHES = 4, 8
_FREEZE_AT = 0.9  # The share of the steps after which batch norms keep still, for the weights to settle against.
_BATCH_NOISE = 1.25  # How much worse the loss may be on batch statistics for training to use them.
_SAME_TEACHER = 1e-3  # A loss between two models that their float types explain.


def finetune(
    model: Model,
    batches: Iterable[Any],
    *,
    steps: int = 300,
    teacher: Callable[..., Any] | None = None,
    loss: Callable[..., Tensor] | None = None,
    evaluate: Callable[[nn.Module], float] | None = None,
) -> Model:
    """Train a prepared model, in place, to give its teacher's outputs, and return it in the best state that it reached.

    It calibrates the model if need be, makes ``refine``'s default corrections, and trains without dropout. The state
    on entry competes too, so the model never gets worse. Ctrl-C leaves the best state so far; any other failure leaves
    the model as it was. Pruned zeros stay. So do frozen parameters, unless all are frozen.

    A language model for llama.cpp, onnxruntime-genai or vLLM is rounded block by block, and then only its scales, norms
    and biases train, for at most one pass over ``batches``. With a ``teacher``, a ``loss`` or adapters to train, it
    trains as any other model does.

    Args:
        batches: as for ``calibrate``, and read again as often as ``steps`` needs. Labels are not needed.
        teacher: takes the model's arguments. By default the float model, as it was before any ``refine`` or
            ``finetune``. Once you have trained it yourself, that is the model as it is now.
        loss: ``loss(output, teacher_output)``, or with a third parameter for the whole batch, labels included.
        evaluate: ``evaluate(model)`` gives a score, and higher is better. By default the loss on batches that are
            held back decides.
    """
    engine = engine_of(model)
    with thawed(engine):
        _check(engine.root, steps, teacher, loss, evaluate)
    if teacher is None and loss is None and _goes_by_blocks(engine):
        score = evaluate and functools.partial(_evaluated, evaluate, engine.root)
        BlockwiseTuning(engine, batches, steps=steps, frozen_stay=True, evaluate=score, remembers=True).run()
    else:
        Finetuning(model, batches, steps=steps, teacher=teacher, loss=loss, evaluate=evaluate).run()
    return model


def _goes_by_blocks(engine: Engine) -> bool:
    return has_blocks(engine) and not trains_adapters(engine) and not obstacle(engine)


def _check(model: nn.Module, steps: int, teacher: Any, loss: Any, evaluate: Any) -> None:
    check_integer("finetune", "steps", steps, 0)
    for name, value in (("teacher", teacher), ("loss", loss), ("evaluate", evaluate)):
        if value is not None and not callable(value):
            raise QuantizationError(f"finetune: {name} must be callable or None, not {type(value).__name__}")
    trained = {parameter for parameter in model.parameters() if parameter.requires_grad}
    if isinstance(teacher, nn.Module) and set(teacher.parameters()) & trained:
        raise QuantizationError("finetune: the teacher shares parameters with the model; pass a copy, or None")
    if not trained:
        raise QuantizationError("finetune: the model has no parameters")


def _evaluated(evaluate: Callable[[nn.Module], float], model: nn.Module) -> float:
    try:
        score = evaluate(model)
    finally:
        model.eval()
    if not isinstance(score, Tensor | int | float) and not hasattr(score, "__float__"):
        raise QuantizationError(f"finetune: evaluate must return a number, not {type(score).__name__}")
    return _over_ranks(float(score), model)


def _over_ranks(value: float, model: nn.Module) -> float:
    if not is_distributed():  # MPS has no float64, and no collectives either.
        return float(value)
    shared = torch.tensor(value, dtype=torch.float64, device=device_of(model))
    average_over_ranks([shared])
    return float(shared)


class Finetuning:
    """One run of ``finetune``, which can be stopped between two steps and taken up by another process.

    Attributes:
        step: how many steps are done.
        original: a copy of the float model, with the channels scaled as in the best state.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        *,
        steps: int,
        teacher: Callable[..., Any] | None = None,
        loss: Callable[..., Tensor] | None = None,
        evaluate: Callable[[nn.Module], float] | None = None,
    ) -> None:
        self.engine = engine_of(model)
        self.model = self.engine.root
        self.steps, self.teacher, self.user_loss, self.evaluate = steps, teacher, loss, evaluate
        self.loss_takes_batch = loss is not None and _required_arguments(loss) > 2
        self.floats, self.by_blocks = float_weights(self.engine), _goes_by_blocks(self.engine)
        if self.floats is None and teacher is None:
            raise unknown("finetune", "pass the float model as teacher=")
        self.feed = Feed(self.engine, batches, holds_back=evaluate is None)
        # The corrections and estimates that precede training should not outlast it.
        self.sample = [batch.inputs for batch in self.feed.sample[: max(8, steps // 4)]]
        self.very_coarse = is_very_coarse(self.engine)
        self.best: Snapshot | None = None
        self.best_score = -math.inf
        self.step = self.live_until = 0

    def run(
        self,
        *,
        state: State | None = None,
        between_steps: Callable[[], None] = lambda: None,
        at_end: Callable[[], None] = lambda: None,
    ) -> None:
        """Train, from the start or from the ``state`` of a run with the same float model, batches and steps."""
        interrupt = None
        with Snapshot(self.model), self._undisturbed(), thawed(self.engine):
            self._copy_float_model(self.floats)
            learns_anew = self.steps > 0 and (self.loss_takes_batch or self._has_another_teacher())
            self.teacher = self.original.root if self.teacher is None else self.teacher
            self.pruned = find_pruned(self.engine)
            self.held_at_zero = find_pruned(self.engine, new_channels_learn=True) if learns_anew else self.pruned
            if not is_calibrated(self.engine):
                set_ranges(self.engine, self.sample)
            if state is None:
                self._keep_if_best()
            entry = self.best
            try:
                if state is None:
                    self._begin()
                else:
                    self._resume(state)
                self._train(between_steps)
            except KeyboardInterrupt as error:
                interrupt = error
            self._restore_best()
            if self.best is not entry:
                # What the model has learned from labels or from another model, no later call may take away.
                remember(
                    self.engine, None if self.floats is None else {} if learns_anew else own_tensors(self.original)
                )
        if interrupt is not None:
            raise interrupt
        at_end()

    def state(self) -> State:
        """Return what ``run`` needs to go on from here. Call it between steps, or after the last."""
        assert self.best is not None
        parts = {"best": self.best.values}
        if self.step < self.steps:
            parts |= {"model": Snapshot(self.model).values, "adam": self.optimizer.state()}
        progress = torch.tensor([self.step, self.live_until, self.best_score], dtype=torch.float64, device="cpu")
        return {f"{part}/{name}": t for part in parts for name, t in parts[part].items()} | {"progress": progress}

    def _resume(self, state: State) -> None:
        def part(prefix: str) -> State:
            return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}

        step, live_until, self.best_score = state["progress"].tolist()
        self.step, self.live_until = int(step), int(live_until)
        self.best = Snapshot(self.model, part("best/"))
        Snapshot(self.model, part("model/")).restore()
        self._make_optimizer()
        self.optimizer.load(part("adam/"))

    def _copy_float_model(self, floats: State | None) -> None:
        self.original = float_copy(self.engine, floats)
        self.original.handlers.append(FLOAT)

    def _has_another_teacher(self) -> bool:
        if self.teacher is None:
            return False
        ours, theirs = (run_batch(self.original.root, self.sample[0], 0), self._taught(self.sample[0], 0))
        try:
            distance = float(distillation_loss(ours, theirs, self.sample[0]))
        except QuantizationError:
            return True
        return not _over_ranks(distance, self.model) < _SAME_TEACHER

    def _begin(self) -> None:
        if is_sharded(self.model):
            pass
        elif has_blocks(self.engine):
            self._round_blocks()
        else:
            with self._from_the_float_weights():
                self._correct()
        if self.steps:
            self.live_until = self._steps_on_batch_statistics()
            self._make_optimizer()

    def _make_optimizer(self) -> None:
        relearns = self.very_coarse and self.live_until > 0
        self.optimizer = Optimizer(self.engine, self.steps, self.held_at_zero, relearns=relearns)

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """Work in eval mode, which is what gets deployed, and give back the modes, gradients and random state."""
        gradients = {parameter: parameter.grad for parameter in self.model.parameters()}
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            for module in (self.model, self.teacher):
                if isinstance(module, nn.Module):
                    stack.enter_context(evaluating(module, keep_buffers=False))
            if any(p.is_cuda for m in self.model.modules() if isinstance(m, nn.RNNBase) for p in m.parameters()):
                # cuDNN has no backward in eval mode. Its ``flags`` would reset the user's other settings.
                stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
                torch.backends.cudnn.enabled = False
            try:
                self.model.zero_grad()
                yield
            finally:
                reshard(self.model)
                for parameter, gradient in gradients.items():
                    parameter.grad = gradient

    def _round_blocks(self) -> None:
        if self.by_blocks and self.floats is not None:
            known = self.engine.plan.tuned, self.engine.float_weights
            try:
                BlockwiseTuning(self.engine, [b.whole for b in self.feed.sample], steps=0, frozen_stay=True).run()
            finally:  # This run settles them at its end.
                self.engine.plan.tuned, self.engine.float_weights = known
            self._keep_if_best()
            self._restore_best()

    @contextlib.contextmanager
    def _from_the_float_weights(self) -> Iterator[None]:
        """Have a model that was tuned before start over, and then compete with what it was."""
        if not self.floats:
            yield
            return
        entry = self.best, self.best_score, self.original
        try:
            put_back(self.engine, self.floats, frozen_stay=True)
            self.best, self.best_score = None, -math.inf
            self._keep_if_best()
            yield
        finally:
            if self.best is None or entry[1] > self.best_score:
                self.best, self.best_score, self.original = entry
                self._restore_best()

    @full_precision()
    def _correct(self) -> None:
        """Make ``refine``'s default corrections to what may be trained, and keep them if they help."""
        if any(quantizer.format.granularity == "token" for quantizer in self.engine.quantizers.values()):
            self._equalize()
        choose_clipping(self.engine, self.sample)
        self._keep_if_best()
        layers = [layer for layer in find_layers(self.engine, self.sample) if layer.stored.requires_grad]
        for layer in layers:
            layer.biases = [bias if bias is not None and bias.requires_grad else None for bias in layer.biases]
        correct_layers(self.engine, self.original, layers, self.sample, [compensated_rounding], self.pruned, bias=True)
        self._keep_if_best()
        self._restore_best()

    def _equalize(self) -> None:
        """Even out the outlier channels, each of which sets a whole token's scale."""
        equalize(self.engine, self.sample[:_EQUALIZED_BATCHES], frozen_stay=True)
        if self.engine.activations():
            set_ranges(self.engine, self.sample)
        self._keep_if_best()
        self._restore_best()
        still_tuned = own_tensors(self.engine).items() if self.floats else ()
        frozen = {name for name, tensor in still_tuned if isinstance(tensor, nn.Parameter) and not tensor.requires_grad}
        self._copy_float_model({name: values for name, values in (self.floats or {}).items() if name in frozen})

    def _train(self, between_steps: Callable[[], None]) -> None:
        if self.step == self.steps:
            return
        checks = {math.ceil(self.steps * (index + 1) / _CHECKS) for index in range(_CHECKS)}
        usual_rows, live_until = rows_of(self.sample[0]), self.live_until
        batches = itertools.islice(enumerate(self.feed), self.step, self.steps)
        for step, batch in track(batches, "Fine-tuning", self.steps, done=self.step):
            between_steps()
            live = step < live_until and 2 * rows_of(batch.inputs) > usual_rows
            with norms.batch_statistics(self.engine) if live else contextlib.nullcontext(), torch.enable_grad():
                loss = self._loss(batch, step)
                if not loss.requires_grad:
                    raise QuantizationError("finetune: the loss has no gradient; it must depend on the model's output")
                self.optimizer.step(loss, step)
            if step < live_until and step + 1 in (*checks, live_until):
                norms.reestimate(self.engine, self.sample)
            if step + 1 in checks:
                self._keep_if_best()
            self.step = step + 1

    def _steps_on_batch_statistics(self) -> int:
        """Return for how long batch norms follow the batches: not at all if that adds much noise of its own."""
        last = int(_FREEZE_AT * self.steps)
        last = last if self.engine.plan.freeze_bn is None else min(last, self.engine.plan.freeze_bn)
        some = self.feed.sample[:1]
        lacks_variance = _over_ranks(rows_of(some[0].inputs) < 2, self.model)
        if not last or not norms.batch_norms(self.model) or lacks_variance:
            return 0
        some += [batch for batch in self.feed.sample[1:4] if rows_of(batch.inputs) > 1]
        still, buffers = self._mean_loss(some), Snapshot(self.model, parameters=False)
        with norms.batch_statistics(self.engine):
            live = self._mean_loss(some)
        buffers.restore()
        return last if live <= still + (_BATCH_NOISE - 1) * abs(still) else 0

    @torch.no_grad()
    def _taught(self, inputs: Inputs, index: int) -> Any:
        return run_batch(self.teacher, inputs, index, "teacher")

    def _loss(self, batch: Batch, index: int) -> Tensor:
        theirs = self._taught(batch.inputs, index)
        ours = run_batch(self.model, batch.inputs, index)
        if self.user_loss is None:
            return distillation_loss(ours, theirs, batch.inputs, predictions_first=self.very_coarse)
        loss = self.user_loss(ours, theirs, *[batch.whole] * self.loss_takes_batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise QuantizationError(f"finetune: loss must return a tensor of one element, not {found}")
        return loss.reshape(())

    @full_precision()
    def _mean_loss(self, batches: list[Batch]) -> float:
        total = sum(float(self._loss(batch, index)) for index, batch in enumerate(batches))
        return _over_ranks(total / len(batches), self.model)

    def _score(self) -> float:
        return -self._mean_loss(self.feed.held) if self.evaluate is None else _evaluated(self.evaluate, self.model)

    def _keep_if_best(self) -> None:
        """Among equals the later state wins, as it is closer to the teacher."""
        score = self._score()
        if self.best is None or score >= self.best_score:
            self.best, self.best_score = Snapshot(self.model), -math.inf if math.isnan(score) else score

    def _restore_best(self) -> None:
        if self.best is not None:
            self.best.restore()


def _required_arguments(function: Callable[..., Any]) -> int:
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):
        return 0
    return sum(p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)
