"""``export``: freeze the model, write the file, run it, compare, and only then put the file in place."""

import functools
import glob
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from qatkit.deploy import quality
from qatkit.deploy.freeze import cutting, layouts, state
from qatkit.deploy.freeze.axes import Axis
from qatkit.deploy.freeze.freezing import freeze, unwrapped
from qatkit.deploy.freeze.frozen import AxisError, FrozenModel
from qatkit.deploy.freeze.source import engine_for, repeated_part
from qatkit.deploy.result import ExportResult, VerificationError, joined
from qatkit.deploy.verify import verification
from qatkit.deploy.verify.trials import Trials, constant_axes
from qatkit.deploy.writers.shared_data import SharedData
from qatkit.deploy.writers.writer import Writer, Written, writer_of
from qatkit.models import pretrained
from qatkit.plan import POST_PROCESSING, Plan
from qatkit.recording.inputs import as_inputs
from qatkit.run.engine import Engine, find_engine, is_peft_of
from qatkit.support import files, folders
from qatkit.support.errors import QuantizationError, QuantizationWarning
from qatkit.targets import TARGETS, target_named
from qatkit.targets.target import Target


def export(
    model: nn.Module,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    dynamic_shapes: Any = None,
    verify: bool = True,
    tokenizer: Any = None,
    outputs: str | Sequence[str] | None = None,
) -> ExportResult:
    """Write a prepared model, a part of one, or a model of hand-placed layers, as the file that its target runs.

    The model is left as it was. Inputs are named after ``forward``'s arguments, and outputs keep their order. A buffer
    that ``forward`` changes becomes one more of each.

    Args:
        path: a file, or a folder for onnxruntime-genai and vLLM. For ONNX, a model of transformers gets a folder in
            optimum's layout if ``path`` is a folder or ends in "/", and an encoder-decoder unless it ends in ".onnx".
            A folder is written whole or not at all, and replaces only one that qatkit wrote.
        example_inputs: as for ``prepare``. Real data makes the verification mean more.
        dynamic_shapes: as for ``torch.export.export``. By default batch and sequence axes are dynamic, except
            for phones, where only ExecuTorch takes any.
        verify: run the file in its target's runtime and compare it with the model, layer by layer: on the example, on
            a second input and at other sizes. An axis at whose other sizes the file would be wrong is fixed, unless it
            is in ``dynamic_shapes``: that is an error. Also measure how far the model is from float on the example.
        tokenizer: for a file or folder that holds one, or a processor. By default that of the model's name.
        outputs: glob patterns of the modules whose results the file returns, in place of the model's. If only a
            part of the model exports, such as a detector without its post-processing, the error gives this value.

    Raises:
        VerificationError: if the file disagrees with the model. Nothing is written then.
    """
    model = unwrapped(model)
    engine = engine_for(model)
    target = target_named(Plan.target if engine is None else engine.plan.target)
    if (
        engine is not None
        and target.is_for_language_models
        and (is_peft_of(model, engine.root) or is_peft_of(engine.root, model))
    ):
        model = engine.root  # A language model's writer finds the layers by their paths in the plan.
    whole = layouts.Graph("", model, example_inputs, dynamic_shapes)
    if target.suffix and not (target.has_folders and layouts.wants_folder(model, path)):
        path = files.destination(path)
        with files.scratch_beside(path) as scratch:
            write = functools.partial(_export, place=scratch / path.name, path=path, verify=verify, tokenizer=tokenizer)
            result, written = _up_to_outputs(write, whole, engine, target, outputs)
            _warn(result, written, model)
            for file in (*written.notes, *written.files):
                files.publish(file, path.with_name(file.name))
        return result
    if outputs is not None:
        raise QuantizationError("outputs is for a single file, and a folder holds the whole model; leave it out")
    path = folders.destination(path)
    with files.scratch_beside(path.resolve()) as scratch:
        (folder := scratch / "folder").mkdir()
        if target.suffix:
            result, written = _export_for_optimum(whole, folder, path, verify, tokenizer)
        else:
            result, written = _export(whole, folder, path, verify, tokenizer=tokenizer)
        _warn(result, written, model)
        folders.publish(folder, path)
    return result


def _warn(result: ExportResult, written: Written, model: nn.Module) -> None:
    engine = engine_for(model)
    doubts = [
        f"{axis} has a fixed size in {result.path}, since {reason}. Export once for each size that you need"
        for axis, reason in result.fixed_axes.items()
    ]
    if engine is not None and (part := repeated_part(model, engine)):
        doubts.append(
            f"the model calls {part} several times, with other ranges each time, and {result.path} has those of the "
            "first call; for the later ones, export a module that makes all the calls"
        )
    for message in (*doubts, *written.warnings):
        warnings.warn(message, QuantizationWarning, stacklevel=3)
    if result.quality is not None and result.quality.ruin:
        message = (
            f"the model in {result.path} is ruined, if the example is real data: {result.quality.ruin} "
            f"({result.quality}). Calibrate on data like the example and run finetune, or give more bits to the layers "
            "that qatkit.report names"
        )
        if engine is not None and engine.steps:
            message += ". If your own training has fitted the weights to their rounding, go by your own metric"
        warnings.warn(message, quality.QualityWarning, stacklevel=3)


def _up_to_outputs(
    write: Callable[..., tuple[ExportResult, Written]],
    whole: layouts.Graph,
    engine: Engine | None,
    target: Target,
    outputs: Any,
) -> tuple[ExportResult, Written]:
    """Cut the model only where the user says. If a cut would help, the error says where."""
    if engine is None or not writer_of(target).traces:
        if outputs is not None:
            raise QuantizationError("outputs is for a model that prepare has made ready for ONNX or a phone")
        return write(whole)
    given = whole.module, engine, as_inputs(whole.example)

    def part(outputs: Any) -> layouts.Graph:
        return layouts.Graph("", *cutting.cut(*given, outputs), whole.dynamic_shapes)

    if outputs is not None:
        return write(part(outputs))
    if target.static_shapes and (ending := cutting.ending(*given)).selection:
        cause = f"{ending.selection} keeps results by their values, which a file for {target.name} can't do"
        raise cutting.PartOnlyError(cause, ending.outputs)
    try:
        return write(whole)
    except (VerificationError, AxisError):
        raise
    except QuantizationError as error:
        try:
            write(part(outputs := cutting.ending(*given).outputs), verify=False)
        except QuantizationError:
            raise error from error.__cause__
        raise cutting.PartOnlyError(error, outputs) from error


def _export_for_optimum(
    whole: layouts.Graph, folder: Path, path: Path, verify: bool, tokenizer: Any
) -> tuple[ExportResult, Written]:
    """The files are verified beside ``folder``, since that leaves others behind."""
    inner = layouts.pretrained_in(whole.module)
    if inner.can_generate() and not inner.config.is_encoder_decoder:
        advice = "prepare it with target='onnxruntime-genai', whose folder optimum loads too"
        try:
            target_named("onnxruntime-genai").require_architecture(inner.config)
        except QuantizationError:
            advice = "onnxruntime-genai, which has one, can't run this model"
        raise QuantizationError(f"a language model's folder needs a key/value cache; {advice}")
    graphs = layouts.graphs(*whole[1:])
    shared = SharedData(folder.with_name(layouts.SHARED_DATA)) if len(graphs) > 1 else None
    if (tokenizer := pretrained.own_preprocessor(inner) if tokenizer is None else tokenizer) is None:
        message = f"{path} gets no tokenizer or processor, since the model's name gave none; pass tokenizer="
        warnings.warn(message, QuantizationWarning, stacklevel=3)
    pretrained.save(inner, tokenizer, folder)
    parts = [_export(graph, folder.with_name(graph.file), path, verify, shared=shared) for graph in graphs]
    written = [file for _, part in parts for file in part.files] + ([shared.path] if shared else [])
    size = sum(file.stat().st_size for file in written)
    for file in written:
        file.rename(folder / file.name)
    return replace(joined([result for result, _ in parts]), size=size), parts[0][1]


def _export(
    graph: layouts.Graph,
    place: Path,
    path: Path,
    verify: bool,
    *,
    tokenizer: Any = None,
    shared: SharedData | None = None,
) -> tuple[ExportResult, Written]:
    """Write and verify at ``place`` what messages call ``path``."""
    with freeze(*graph[1:]) as frozen:
        if not frozen.engine.plan.scopes and not frozen.uses:
            raise QuantizationError(
                "this model is not prepared and has no hand-placed quantizer; call qatkit.prepare first"
            )
        if not frozen.outputs:
            raise QuantizationError("the model returns no tensor, so there is nothing to export")
        writer, frozen.tokenizer, frozen.shared_data = writer_of(frozen.target), tokenizer, shared
        _check_suffix(path, frozen.target)
        if frozen.target.static_shapes and frozen.dynamic_shapes is not None and not writer.resizes:
            raise QuantizationError(
                f"{frozen.target.name} needs static shapes; leave dynamic_shapes out, and export once for each size"
            )
        if verify:
            writer.require_runtime()
            if name := verification.not_finite(frozen):
                raise VerificationError(
                    f"{path} was not written: {name} is not finite; training has diverged, so go back to an earlier "
                    "checkpoint"
                )
        if writer.traces and (fault := state.carry_state(frozen)) and verify:
            raise VerificationError(f"{path} was not written: {fault}")
        # An encoder-decoder's axes are of our choice, and not of the user's.
        require_dynamic = frozen.require_dynamic if shared is None else lambda obstacles: None
        while True:
            written = writer.write(frozen, place)
            if verify or frozen.dynamic_shapes is not None:
                require_dynamic(constants := constant_axes(frozen))
                frozen.fixed |= constants
            result = _described(frozen, written, path)
            result, wrong = _verified(result, frozen, writer, written) if verify else (result, {})
            if not wrong:
                return replace(result, quality=quality.measure(frozen) if verify else None), written
            require_dynamic(wrong)
            frozen.fixed |= wrong


def _check_suffix(path: Path, target: Target) -> None:
    others = [other.name for other in TARGETS.values() if other.suffix == path.suffix.lower() != target.suffix]
    if others and path.suffix:
        form = f"whose files end in {target.suffix}" if target.suffix else "which takes a folder"
        raise QuantizationError(
            f"the model was prepared for {target.name}, {form}; for {path.name}, prepare "
            f"it with target={others[0]!r} and a recipe of that target's"
        )


def _described(frozen: FrozenModel, written: Written, path: Path) -> ExportResult:
    is_cut = isinstance(frozen.model, cutting.UpTo)
    types = {name: str(x.dtype).removeprefix("torch.") for name, x in frozen.inputs.items()} | written.types
    result = ExportResult(
        path=path,
        target=frozen.target.name,
        size=sum(file.stat().st_size for file in written.files),
        float_size=float_size(frozen.model),
        inputs=written.inputs,
        input_types={name: kind for name in written.inputs if (kind := types.get(name))},
        input_forms=written.forms,
        ends_at=tuple(frozen.model.ends) if isinstance(frozen.model, cutting.UpTo) else (),
        outputs=written.outputs or tuple(frozen.outputs),
        float_layers=frozen.float_layers,
        fixed_axes={frozen.axis_name(axis): reason for axis, reason in sorted(frozen.fixed.items())},
        float_reasons={
            kind: why for kind, why in frozen.engine.plan.float_ops.items() if not (is_cut and why == POST_PROCESSING)
        },
        left_out=_left_out(frozen),
        state=dict(zip(frozen.state_inputs, frozen.state_outputs, strict=True)),
    )
    if written.fault is not None:
        node, sentence = written.fault
        raise VerificationError(
            f"{path} was not written: {sentence}. Skip that layer in prepare, or remove its hand-placed quantizer",
            replace(result, first_mismatch=node),
        )
    state.check_state_fits(frozen, written.inputs)
    return result


def _left_out(frozen: FrozenModel) -> tuple[str, ...]:
    if not isinstance(frozen.model, cutting.UpTo):
        return ()
    held = {layer.name for layer in frozen.layers.values()}
    return tuple(
        site.name.partition(":")[0]
        for site in frozen.engine.plan.sites()
        if any(site.weights) and site.name not in held
    )


def _verified(
    result: ExportResult, frozen: FrozenModel, writer: Writer, written: Written
) -> tuple[ExportResult, dict[Axis, str]]:
    """Return the result with its evidence, or else the axes to fix before the file is written again."""
    if not writer.traces:
        return writer.judged(result, frozen, written), {}
    run = writer.runner(frozen, written)
    # An axis of length 1 was traced at 2, so a branch on it shows on the example itself.
    ones = [axis for axis in frozen.traced.formulas if frozen.traced.size(axis) == 1] if frozen.traced else []
    grown = dict.fromkeys(ones, "at size 1, forward takes another branch")
    try:
        verdict = verification.verify(frozen, run(frozen.inputs))
    except QuantizationError:
        if not grown:
            raise
        return result, grown
    if verdict.fault and grown:
        return result, grown
    trials = Trials(frozen, run)
    fault, when = (verdict.fault, "") if verdict.fault else (trials.second_input(), " on a second input")
    if not fault and (wrong := trials.wrong_axes()):
        return result, wrong

    shown = verdict.compared | {index for index, use in written.shown_by.items() if use in verdict.compared}
    layers = {layer.name: None for layer in frozen.layers.values()}
    missed = {layer.name: None for index, layer in frozen.layers.items() if index not in shown}
    example = [tuple(x.shape) for x in frozen.inputs.values()]
    result = replace(
        result,
        verified=fault is None,
        snr=verdict.snr,
        agreement=verdict.agreement,
        first_mismatch=fault and fault.where,
        stand_in=writer.stand_in,
        slack=writer.slack,
        runtime=writer.runtime_name(),
        compared_layers=tuple(name for name in layers if name not in missed),
        uncompared_layers=tuple(missed | dict.fromkeys(frozen.float_layers)),
        compared_shapes=tuple(dict(zip(frozen.inputs, shapes, strict=True)) for shapes in (example, *trials.shapes)),
        untried=tuple(trials.untried),
    )
    del run, trials  # They hold the runtime's sessions.
    result = _with_kernels(result, frozen, writer, written)
    if fault:
        module = verification.faulty_module(frozen, fault)
        skip = module and glob.escape(module)
        advice = "Replace the op that leads to it" if skip is None else f"Add {skip!r} to skip in prepare"
        raise VerificationError(
            f"the exported file disagrees with the model{when}, so {result.path} was not written: {fault.where} "
            f"{fault.detail}. {advice}, or pass verify=False to inspect the file",
            result,
            skip,
        )
    return result, {}


def _with_kernels(result: ExportResult, frozen: FrozenModel, writer: Writer, written: Written) -> ExportResult:
    if (kernels := writer.float_kernels(frozen, written)) is None:
        return result
    reasons = [(frozen.uses[index].name, reason) for index, reason in kernels.items()]
    return replace(
        result,
        float_layers=result.float_layers | {name: reason for name, reason in reasons if reason},
        integer_layers=tuple({name: None for name, reason in reasons if not reason}),
        float_ops=writer.float_ops(written),
    )


def float_size(model: nn.Module) -> int:
    """Return the bytes of the model's own float parameters and buffers as float32."""
    engine = find_engine(model)
    ours = set() if engine is None else {id(tensor) for tensor in (*engine.parameters(), *engine.buffers())}
    tensors = (*model.parameters(), *model.buffers())
    return sum(4 * t.numel() for t in tensors if t.is_floating_point() and id(t) not in ours)
