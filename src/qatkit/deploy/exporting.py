"""``export``: write the ONNX file, run it, and only then put it in place."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from qatkit import files
from qatkit.deploy import signature
from qatkit.deploy.deployable import deployable, deployable_inputs, run_example
from qatkit.deploy.rehearsal import Rehearsal
from qatkit.deploy.result import ExportResult, VerificationError
from qatkit.deploy.script import Script
from qatkit.errors import QuantizationError
from qatkit.plan import Plan
from qatkit.recording.calls import tensors_in
from qatkit.recording.frames import unwrap, wrap
from qatkit.recording.inputs import Inputs, evaluating
from qatkit.recording.record import keeping_buffers
from qatkit.run.engine import Engine, find_engine
from qatkit.targets import target_named

if TYPE_CHECKING:
    import onnx_ir as ir

EXTERNAL_DATA_FROM = 2**31 - 2**26
"""Protobuf holds 2 GiB at most. From this many bytes of weights on they go into ``<file>.data``."""


def export(
    model: nn.Module,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    dynamic_shapes: Any = None,
    verify: bool = True,
) -> ExportResult:
    """Write a prepared model, or one of hand-placed layers, as an ONNX file with Q/DQ nodes.

    The model is left as it was. Inputs are named after ``forward``'s arguments, and outputs keep their order.

    Args:
        example_inputs: as for ``prepare``. Real data makes the verification mean more.
        dynamic_shapes: as for ``torch.export.export``. By default batch and sequence axes are dynamic.
        verify: run the file in its target's runtime and compare it with the model, layer by layer.

    Raises:
        VerificationError: if the file disagrees with the model. Nothing is written then.
    """
    # The ONNX packages take a second to import, which training does not need.
    from qatkit.deploy import verification
    from qatkit.deploy.onnx import axes, lowering, runtimes, tensorrt_rules

    path = files.destination(path)
    model = deployable(model)
    example = deployable_inputs(example_inputs)
    inputs = signature.input_names(model, example)
    with engine_for(model) as engine, evaluating(model), keeping_buffers(model), files.scratch_beside(path) as scratch:
        target = target_named(engine.plan.target)
        if verify:
            runtimes.require(target)
        script, result = _rehearse(model, engine, example)
        if not engine.plan.scopes and not script.placed:
            raise QuantizationError(
                "this model is not prepared and has no hand-placed quantizer; call qatkit.prepare first"
            )
        expected = dict(zip(signature.output_names(result, inputs), tensors_in(result), strict=True))
        proto = axes.traced(model, engine, example, dynamic_shapes, script, inputs, list(expected))
        lowered = lowering.lower(proto, script, target)
        written = write_onnx(proto, scratch / "file" / path.name)
        outcome = ExportResult(
            path=path,
            target=target.name,
            size=sum(file.stat().st_size for file in written),
            float_size=float_size(model),
            inputs={name: axes.shape_of(value) for name, value in zip(inputs, proto.graph.inputs, strict=True)},
            outputs=tuple(expected),
            float_layers=engine.plan.floats | script.floats,
        )
        if target.name == "tensorrt" and (broken := next(tensorrt_rules.violations(written[-1]), None)):
            raise VerificationError(
                f"the exported file breaks a rule of TensorRT, so {path} was not written: {' '.join(broken)}. "
                "Skip that layer in prepare, or remove its hand-placed quantizer",
                dataclasses.replace(outcome, first_mismatch=broken[0]),
            )
        if verify:
            verdict = verification.verify(
                written[-1], model, engine, example, inputs, expected, script, lowered.taps, target
            )
            integer, floats = runtimes.kernels(written[-1], scratch, script, lowered.weights, target)
            outcome = dataclasses.replace(
                outcome,
                float_layers=outcome.float_layers | floats,
                integer_layers=integer,
                verified=verdict.mismatch is None,
                snr=verdict.snr,
                agreement=verdict.agreement,
                first_mismatch=verdict.mismatch,
            )
            if not outcome.verified:
                raise VerificationError(
                    f"the exported file disagrees with the model, so {path} was not written: {verdict.mismatch} "
                    f"{verdict.detail}. Skip that layer in prepare, or pass verify=False to inspect the file",
                    outcome,
                )
        for file in written:
            files.publish(file, path.with_name(file.name))
    return outcome


@contextlib.contextmanager
def engine_for(model: nn.Module) -> Iterator[Engine]:
    """Yield the model's engine or, for a model of hand-placed layers, one with an empty plan."""
    engine = find_engine(model)
    if engine is not None:
        yield engine
        return
    engine = Engine(model, Plan())
    try:
        wrap(model, engine)
        yield engine
    finally:
        unwrap(model, engine)


def _rehearse(model: nn.Module, engine: Engine, example: Inputs) -> tuple[Script, Any]:
    script = Script()
    with engine.running(lambda e, _: Rehearsal(e, script)):
        return script, run_example(model, example)


def float_size(model: nn.Module) -> int:
    """Return the bytes of the model's own float parameters and buffers as float32."""
    engine = find_engine(model)
    ours = set() if engine is None else {id(tensor) for tensor in (*engine.parameters(), *engine.buffers())}
    tensors = (*model.parameters(), *model.buffers())
    return sum(4 * t.numel() for t in tensors if t.is_floating_point() and id(t) not in ours)


def write_onnx(proto: "ir.Model", path: Path) -> list[Path]:
    """Write the model and return its files, the model's own last."""
    import onnx_ir as ir

    path.parent.mkdir(exist_ok=True)
    weights = sum(
        value.const_value.nbytes for value in proto.graph.initializers.values() if value.const_value is not None
    )
    data = f"{path.name}.data" if weights >= EXTERNAL_DATA_FROM else None
    ir.save(proto, path, format="protobuf", external_data=data)
    return [path] if data is None else [path.with_name(data), path]
