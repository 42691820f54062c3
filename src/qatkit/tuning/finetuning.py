"""``finetune``: quantization-aware training without labels, by distillation."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from qatkit.run.engine import engine_of
from qatkit.snapshots import Model
from qatkit.support.checks import check_integer, check_number
from qatkit.support.errors import QuantizationError
from qatkit.tuning.training.effort import MOST_MINUTES, effort_named
from qatkit.tuning.training.trainable import thawed
from qatkit.tuning.training.trainer import Trainer


def finetune(
    model: Model,
    batches: Iterable[Any],
    *,
    steps: int | None = None,
    effort: str | None = None,
    minutes: float | None = None,
    teacher: Callable[..., Any] | None = None,
    loss: Callable[..., Tensor] | None = None,
    evaluate: Callable[[nn.Module], float] | None = None,
) -> Model:
    """Train a prepared model, in place, to give its teacher's outputs, and return it in the best state that it reached.

    It calibrates the model if need be, makes ``refine``'s default corrections, and trains without dropout. The state
    on entry competes too, so the model never gets worse. Ctrl-C leaves the best state so far; any other failure leaves
    the model as it was. Pruned zeros stay. So do frozen parameters, unless all are frozen.

    A model for a runtime of language models, such as vLLM, is rounded block by block. If there are steps, each block
    is then fitted to the float one, and its scales, norms and biases train for at most one pass over ``batches``.
    With a ``teacher``, a ``loss`` or adapters to train, it trains as any other model does.

    Args:
        batches: as for ``calibrate``, and read again as often as ``steps`` needs. Labels are not needed.
        steps: by default 300, or as many as the ``effort`` gives.
        effort: ``"quick"``, ``"standard"`` or ``"thorough"``. It sets the steps, and how many of the batches' tokens
            a language model is rounded on. Without it, those are the first 64 batches, or more for a wide model.
        minutes: how long the call may take, in place of ``steps`` and ``effort``. It trains for as many steps as fit,
            and a language model also gets as many of the tokens. The corrections before training always run.
        teacher: takes the model's arguments. By default the float model, as it was before any ``refine`` or
            ``finetune``. Once you have trained it yourself, that is the model as it is now.
        loss: ``loss(output, teacher_output)``, or with a third parameter for the whole batch, labels included.
        evaluate: ``evaluate(model)`` gives a score, and higher is better. By default the loss on batches that are
            held back decides.
    """
    engine = engine_of(model)
    with thawed(engine):
        _check(engine.root, steps, teacher, loss, evaluate)
    if minutes is not None:
        check_number("finetune", "minutes", minutes, 0, MOST_MINUTES)
        if steps is not None or effort not in (None, "thorough"):
            raise QuantizationError("finetune: minutes sets the steps and the effort; give only one of the three")
        effort = None
    chosen = None if effort is None else effort_named("finetune", effort)
    if engine.quantizers or teacher is not None or loss is not None:  # A float model equals its own teacher already.
        Trainer(
            model, batches, steps=steps, effort=chosen, minutes=minutes, teacher=teacher, loss=loss, evaluate=evaluate
        ).run()
    return model


def _check(model: nn.Module, steps: int | None, teacher: Any, loss: Any, evaluate: Any) -> None:
    if steps is not None:
        check_integer("finetune", "steps", steps, 0)
    for name, value in (("teacher", teacher), ("loss", loss), ("evaluate", evaluate)):
        if value is not None and not callable(value):
            raise QuantizationError(f"finetune: {name} must be callable or None, not {type(value).__name__}")
    trained = {parameter for parameter in model.parameters() if parameter.requires_grad}
    if isinstance(teacher, nn.Module) and set(teacher.parameters()) & trained:
        raise QuantizationError("finetune: the teacher shares parameters with the model; pass a copy, or None")
    if not trained:
        raise QuantizationError("finetune: the model has no parameters")
