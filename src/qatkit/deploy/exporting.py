"""``export``, in six steps: freeze the model, check it, write the file, verify that, measure quality, and publish.

``_export`` takes one graph through the first five, in a scratch folder. ``export`` then puts the files in place.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qatkit.deploy import quality
from qatkit.deploy.freeze import cutting, layouts
from qatkit.deploy.freeze.axes import Axis
from qatkit.deploy.freeze.freezing import freeze
from qatkit.deploy.freeze.frozen import AxisError, FrozenModel
from qatkit.deploy.freeze.source import engine_for, repeated_part, unwrapped
from qatkit.deploy.quiet import without_full_collections
from qatkit.deploy.result import ExportResult, VerificationError, joined
from qatkit.deploy.runtimes.runtime import runtime_of
from qatkit.deploy.verify import checks, verifier
from qatkit.deploy.verify.other_inputs import constant_axes
from qatkit.deploy.writers.writer import Description, job_description, writer_of
from qatkit.deploy.writers.written import Written
from qatkit.models import pretrained, saving
from qatkit.plan import POST_PROCESSING, PRE_PROCESSING, Plan
from qatkit.recording.inputs import as_inputs
from qatkit.run.engine import Engine, find_engine, is_peft_of
from qatkit.snapshots import with_autocast
from qatkit.support import files, folders
from qatkit.support.errors import QuantizationError, warn
from qatkit.targets import target_named
from qatkit.targets.matching import require_config
from qatkit.targets.target import Target

_job_device: ContextVar[torch.device | None] = ContextVar("job_device", default=None)


@contextlib.contextmanager
def in_job(device: torch.device, description: Description | None = None) -> Iterator[None]:
    """Have ``export`` measure no quality, which a job scores on its data, and verify a language model on ``device``.

    A GGUF file gets the ``description`` as metadata.
    """
    tokens = _job_device.set(device), job_description.set(description)
    try:
        yield
    finally:
        _job_device.reset(tokens[0])
        job_description.reset(tokens[1])


@with_autocast(False)  # A file computes the same whatever the caller's precision is.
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
        path: a file, or a folder for a target such as vLLM. For ONNX, a model of transformers gets a folder in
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
    whole = layouts.GraphSource("", model, example_inputs, dynamic_shapes)
    if target.suffix and not (target.has_folders and layouts.wants_folder(model, path)):
        path = files.destination(path)
        with files.scratch_beside(path) as scratch:
            write = functools.partial(_export, place=scratch / path.name, path=path, verify=verify, tokenizer=tokenizer)
            result, written = _up_to_outputs(write, whole, engine, target, outputs)
            _warn(result, written, model)
            for file in (*written.notes, *written.files):  # 6. Publish.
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
        folders.publish(folder, path)  # 6. Publish.
    return result


def _export(
    graph: layouts.GraphSource,
    place: Path,
    path: Path,
    verify: bool,
    *,
    tokenizer: Any = None,
    shared: layouts.SharedData | None = None,
) -> tuple[ExportResult, Written]:
    """Write and verify at ``place`` what messages call ``path``."""
    measures = verify and _job_device.get() is None
    with (
        freeze(graph.module, graph.example, graph.dynamic_shapes, needs_outputs=measures) as frozen,  # 1. Freeze.
        contextlib.nullcontext() if frozen.target.is_for_language_models else without_full_collections(),
    ):
        frozen.tokenizer, frozen.shared_data, frozen.device = tokenizer, shared, _job_device.get()
        if writer_of(frozen.target).transposes_bytes:
            frozen.transpose_bytes()
        checks.before_writing(frozen, path, verify)  # 2. Check.
        while True:
            written = writer_of(frozen.target).write(frozen, place)  # 3. Write.
            if verify or frozen.dynamic_shapes is not None:
                _fix_axes(frozen, constant_axes(frozen))
            result = _unverified_result(frozen, written, path)
            checks.after_writing(frozen, written, result)
            if not verify:
                return result, written
            verdict = verifier.verify(frozen, written, place, result)  # 4. Verify.
            if not verdict.wrong_axes:
                break
            _fix_axes(frozen, verdict.wrong_axes)  # The file is written again, with a fixed size on those.
        result = verifier.with_runtime_kernels(frozen, written, place, verdict.result)
        if verdict.fault:
            raise verifier.mismatch_error(frozen, verdict.fault, result)
        result = replace(result, arena_size=runtime_of(frozen.target).arena_size(place))
        return replace(result, quality=quality.measure(frozen) if measures else None), written  # 5. Measure quality.


def _fix_axes(frozen: FrozenModel, reasons: dict[Axis, str]) -> None:
    if frozen.shared_data is None:  # An encoder-decoder's axes are of our choice, and not of the user's.
        frozen.require_dynamic(reasons)
    frozen.fixed |= reasons


def _unverified_result(frozen: FrozenModel, written: Written, path: Path) -> ExportResult:
    """Return what the plan and the writer tell of a file. One that ends early lacks the post-processing."""
    plan, held = frozen.engine.plan, {layer.name for layer in frozen.layers.values()}
    ends_at = tuple(frozen.model.ends) if isinstance(frozen.model, cutting.UpTo) else ()
    left_out = (site.name.partition(":")[0] for site in plan.sites() if any(site.weights) and site.name not in held)
    types = {name: str(x.dtype).removeprefix("torch.") for name, x in frozen.inputs.items()} | written.types
    scales = {name: (1.0, 0) for name, kind in types.items() if kind == "uint8"} | written.scales
    absent = [POST_PROCESSING] * bool(ends_at) + [PRE_PROCESSING] * (written.folded_inputs == list(frozen.inputs))
    return ExportResult(
        path=path,
        target=frozen.target.name,
        size=sum(file.stat().st_size for file in written.files),
        float_size=float_size(frozen.model),
        projector_size=written.projector.stat().st_size if written.projector else 0,
        kept_layers=tuple(layer.name for layer in frozen.layers.values() if layer.weight.is_kept),
        inputs=written.inputs,
        input_types={name: kind for name in written.inputs if (kind := types.get(name))},
        input_scales=scales,
        input_forms=_input_forms(frozen, written, scales),
        outputs=written.outputs or tuple(frozen.outputs),
        fixed_axes={frozen.axis_name(axis): reason for axis, reason in sorted(frozen.fixed.items())},
        state=frozen.state,
        ends_at=ends_at,
        left_out=tuple(left_out) if ends_at else (),
        float_layers=frozen.float_layers,
        float_reasons={kind: why for kind, why in plan.float_ops.items() if why not in absent},
    )


def _input_forms(frozen: FrozenModel, written: Written, scales: dict[str, tuple[float, int]]) -> dict[str, str]:
    transposed = {list(frozen.inputs)[place]: "channels last, unlike the model's" for place in frozen.transposed}
    coded = {name: f"scale {scale:.9g}, zero point {zero}" for name, (scale, zero) in scales.items()}
    parts = written.forms, transposed, coded
    forms = {name: "; ".join(part[name] for part in parts if name in part) for name in written.inputs}
    return {name: form for name, form in forms.items() if form}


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
        warn(message)
    if result.quality is not None and result.quality.ruin:
        warn(
            f"the model in {result.path} is ruined, if the example is real data: {result.quality.ruin} "
            f"({result.quality}). Calibrate on data like the example and run finetune, or give more bits to the layers "
            "that qatkit.report names",
            quality.QualityWarning,
        )


def _up_to_outputs(
    write: Callable[..., tuple[ExportResult, Written]],
    whole: layouts.GraphSource,
    engine: Engine | None,
    target: Target,
    outputs: Any,
) -> tuple[ExportResult, Written]:
    """Cut the model only where the user says. If a cut would help, the error says where."""
    if engine is None or target.is_for_language_models:
        if outputs is not None:
            raise QuantizationError("outputs is for a model that prepare has made ready for ONNX or a phone")
        return write(whole)
    given = whole.module, engine, as_inputs(whole.example)

    def part(outputs: Any) -> layouts.GraphSource:
        return layouts.GraphSource("", *cutting.up_to(*given, outputs), whole.dynamic_shapes)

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
    whole: layouts.GraphSource, folder: Path, path: Path, verify: bool, tokenizer: Any
) -> tuple[ExportResult, Written]:
    """The files are verified beside ``folder``, since that leaves others behind."""
    inner = pretrained.pretrained_in(whole.module)
    if inner.can_generate() and not inner.config.is_encoder_decoder:
        advice = "prepare it with target='onnxruntime-genai', whose folder optimum loads too"
        try:
            require_config(inner.config, "onnxruntime-genai")
        except QuantizationError:
            advice = "onnxruntime-genai, which has one, can't run this model"
        raise QuantizationError(f"a language model's folder needs a key/value cache; {advice}")
    graphs = layouts.graphs(*whole[1:])
    shared = layouts.SharedData(folder.with_name(layouts.SHARED_DATA)) if len(graphs) > 1 else None
    if (tokenizer := pretrained.own_preprocessor(inner) if tokenizer is None else tokenizer) is None:
        message = f"{path} gets no tokenizer or processor, since the model's name gave none; pass tokenizer="
        warn(message)
    saving.save_configs(inner, tokenizer, folder)
    parts = [_export(graph, folder.with_name(graph.file), path, verify, shared=shared) for graph in graphs]
    written = [file for _, part in parts for file in part.files] + ([shared.path] if shared else [])
    size = sum(file.stat().st_size for file in written)
    for file in written:
        file.rename(folder / file.name)
    return replace(joined([result for result, _ in parts]), size=size), parts[0][1]


def float_size(model: nn.Module) -> int:
    """Return the bytes of the model's own float parameters and buffers as float32."""
    engine = find_engine(model)
    ours = set() if engine is None else {id(tensor) for tensor in (*engine.parameters(), *engine.buffers())}
    tensors = (*model.parameters(), *model.buffers())
    return sum(4 * t.numel() for t in tensors if t.is_floating_point() and id(t) not in ours)
