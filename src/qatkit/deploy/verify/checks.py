"""The faults that show without running a file: in the frozen model, and in what its writer reports."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from qatkit.deploy.freeze import state
from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.result import ExportResult, VerificationError
from qatkit.deploy.runtimes.runtime import runtime_of
from qatkit.deploy.writers.writer import writer_of
from qatkit.deploy.writers.written import Written
from qatkit.formats.pieces import is_finite
from qatkit.formats.tensor import QuantizedTensor
from qatkit.recording.calls import WEIGHTED
from qatkit.support.errors import QuantizationError
from qatkit.targets import TARGETS
from qatkit.targets.target import Target

_LIMITS = frozenset({"clamp", "clamp_max", "minimum", "min", "where"})


def before_writing(frozen: FrozenModel, path: Path, verify: bool) -> None:
    """Raise what shows before anything is written. Buffers that forward changes become inputs and outputs here."""
    target = frozen.target
    if not frozen.engine.plan.scopes and not frozen.uses:
        raise QuantizationError(
            "this model is not prepared and has no hand-placed quantizer; call qatkit.prepare first"
        )
    if not frozen.outputs:
        raise QuantizationError("the model returns no tensor, so there is nothing to export")
    _check_suffix(path, target)
    if target.static_shapes and frozen.dynamic_shapes is not None and not writer_of(target).resizes:
        raise QuantizationError(
            f"{target.name} needs static shapes; leave dynamic_shapes out, and export once for each size"
        )
    if verify:
        runtime_of(target).require()
        if name := _not_finite(frozen):
            raise VerificationError(
                f"{path} was not written: {name} is not finite; training has diverged, so go back to an earlier "
                "checkpoint"
            )
    if not target.is_for_language_models and (fault := state.carry_state(frozen)) and verify:
        raise VerificationError(f"{path} was not written: {fault}")


def _check_suffix(path: Path, target: Target) -> None:
    others = [other.name for other in TARGETS.values() if other.suffix == path.suffix.lower() != target.suffix]
    if others and path.suffix:
        form = f"whose files end in {target.suffix}" if target.suffix else "which takes a folder"
        raise QuantizationError(
            f"the model was prepared for {target.name}, {form}; for {path.name}, prepare "
            f"it with target={others[0]!r} and a recipe of that target's"
        )


def after_writing(frozen: FrozenModel, written: Written, result: ExportResult) -> None:
    """Raise what shows in the file without running it."""
    if written.violation is not None:
        node, sentence = written.violation
        raise VerificationError(
            f"{result.path} was not written: {sentence}. Skip that layer in prepare, or remove its hand-placed "
            "quantizer",
            replace(result, first_mismatch=node),
        )
    state.check_state_fits(frozen, written.inputs)


def _not_finite(frozen: FrozenModel) -> str | None:
    """Name a stored tensor that is not finite, since a file would agree with a diverged model, NaN for NaN."""
    # A mask may hold -inf, and a limit +inf.
    for name, parameter in frozen.model.named_parameters():
        is_mask = "mask" in name and not parameter.requires_grad
        if id(parameter) in frozen.coded:
            continue
        if not is_finite(parameter.detach().clamp_min(0) if is_mask else parameter):
            return name
    for name, tensor in (state.buffers(frozen.model) | state.attributes(frozen.model)).items():
        if (kinds := frozen.readers.get(id(tensor))) and isinstance(tensor, Tensor) and tensor.is_floating_point():
            may_mask = not any(kind in {*WEIGHTED, "mul", "div"} or kind.endswith("norm") for kind in kinds)
            allowed = (may_mask & tensor.isneginf()) | (bool(kinds & _LIMITS) & tensor.isposinf())
            if not (tensor.isfinite() | allowed).all():
                return name
    grids = ((use.name, use.grid.scale) for use in frozen.activations.values() if use.constant)
    weights = ((layer.weight.name, _scales(frozen, layer.weight)) for layer in frozen.layers.values())
    scales = itertools.chain(grids, ((name, scale) for name, parts in weights for scale in parts))
    return next((f"the scale of {name}" for name, scale in scales if not is_finite(scale)), None)


def _scales(frozen: FrozenModel, weight: QuantizedTensor) -> Iterable[Tensor]:
    """Return a weight's scales or, without reading a weight whose codes are made on demand, what they follow from."""
    if weight.make_rows is None:
        return [weight.scale]
    quantizer = frozen.engine.quantizers[weight.name]
    return [*quantizer.buffers(), *quantizer.parameters()]
