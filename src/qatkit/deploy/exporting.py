"""``export``: freeze the model, write the file, run it, compare, and only then put the file in place."""

import dataclasses
import os
from typing import Any

from torch import nn

from qatkit import files
from qatkit.deploy import verification
from qatkit.deploy.freezing import freeze
from qatkit.deploy.frozen import FrozenModel
from qatkit.deploy.result import ExportResult, VerificationError
from qatkit.deploy.writer import Writer, Written, writer_of
from qatkit.errors import QuantizationError
from qatkit.run.engine import find_engine


def export(
    model: nn.Module,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    dynamic_shapes: Any = None,
    verify: bool = True,
) -> ExportResult:
    """Write a prepared model, or one of hand-placed layers, as the file that its target runs.

    The model is left as it was. Inputs are named after ``forward``'s arguments, and outputs keep their order.

    Args:
        example_inputs: as for ``prepare``. Real data makes the verification mean more.
        dynamic_shapes: as for ``torch.export.export``. By default batch and sequence axes are dynamic.
        verify: run the file in its target's runtime and compare it with the model, layer by layer.

    Raises:
        VerificationError: if the file disagrees with the model. Nothing is written then.
    """
    path = files.destination(path)
    with freeze(model, example_inputs, dynamic_shapes) as frozen, files.scratch_beside(path) as scratch:
        if not frozen.engine.plan.scopes and not frozen.uses:
            raise QuantizationError(
                "this model is not prepared and has no hand-placed quantizer; call qatkit.prepare first"
            )
        if not frozen.outputs:
            raise QuantizationError("the model returns no tensor, so there is nothing to export")
        writer = writer_of(frozen.target)
        if verify:
            writer.require_runtime()
        written = writer.write(frozen, scratch / path.name)
        result = ExportResult(
            path=path,
            target=frozen.target.name,
            size=sum(file.stat().st_size for file in written.files),
            float_size=float_size(frozen.model),
            inputs=written.inputs,
            outputs=tuple(frozen.outputs),
            float_layers=frozen.float_layers,
        )
        if written.fault is not None:
            node, sentence = written.fault
            raise VerificationError(
                f"{path} was not written: {sentence}. Skip that layer in prepare, or remove its hand-placed quantizer",
                dataclasses.replace(result, first_mismatch=node),
            )
        if verify:
            result = _verified(result, frozen, writer, written)
        for file in written.files:
            files.publish(file, path.with_name(file.name))
    return result


def _verified(result: ExportResult, frozen: FrozenModel, writer: Writer, written: Written) -> ExportResult:
    verdict = verification.verify(frozen, writer.run(frozen, written, frozen.inputs))
    kernels = writer.float_kernels(frozen, written)
    reasons = [(frozen.uses[index].name, reason) for index, reason in (kernels or {}).items()]
    result = dataclasses.replace(
        result,
        float_layers=result.float_layers | {name: reason for name, reason in reasons if reason},
        integer_layers=None if kernels is None else tuple({name: None for name, reason in reasons if not reason}),
        verified=verdict.mismatch is None,
        snr=verdict.snr,
        agreement=verdict.agreement,
        first_mismatch=verdict.mismatch,
        stand_in=writer.stand_in,
    )
    if not result.verified:
        raise VerificationError(
            f"the exported file disagrees with the model, so {result.path} was not written: {verdict.mismatch} "
            f"{verdict.detail}. Skip that layer in prepare, or pass verify=False to inspect the file",
            result,
        )
    return result


def float_size(model: nn.Module) -> int:
    """Return the bytes of the model's own float parameters and buffers as float32."""
    engine = find_engine(model)
    ours = set() if engine is None else {id(tensor) for tensor in (*engine.parameters(), *engine.buffers())}
    tensors = (*model.parameters(), *model.buffers())
    return sum(4 * t.numel() for t in tensors if t.is_floating_point() and id(t) not in ours)
