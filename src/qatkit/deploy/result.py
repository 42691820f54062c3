"""What ``export`` returns, and what it raises when the file is not the model."""

import math
from dataclasses import dataclass
from pathlib import Path

from qatkit.errors import QuantizationError


def format_bytes(size: int) -> str:
    return f"{size / 1e6:.2f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


@dataclass(frozen=True, kw_only=True)
class ExportResult:
    """A written file. Print it for a summary. What only a run can tell is None under ``verify=False``.

    Attributes:
        path: the file.
        target: the runtime that it is for.
        size: its bytes, external data included.
        float_size: the bytes of the model's parameters and buffers as float32.
        inputs: each input's shape by name. A dynamic axis is a name.
        outputs: the names of the outputs, in order.
        float_layers: each weighted op that computes in float, with the reason.
        integer_layers: the weighted ops that the runtime runs on integer kernels. None for TensorRT, which is
            not run.
        verified: whether the file was run and agrees with the model.
        snr: the signal-to-noise ratio in dB of the file's outputs against the model's on the example, end to end.
        agreement: the share of the example's predictions (the first output's argmax) on which the two agree.
        first_mismatch: the first layer whose result, from the same input, is not the model's within one step.
        stand_in: the runtime that ran the file in place of the target's own, if one did.
    """

    path: Path
    target: str = "onnxruntime"
    size: int
    float_size: int
    inputs: dict[str, tuple[int | str, ...]]
    outputs: tuple[str, ...]
    float_layers: dict[str, str]
    integer_layers: tuple[str, ...] | None = None
    verified: bool = False
    snr: float | None = None
    agreement: float | None = None
    first_mismatch: str | None = None
    stand_in: str | None = None

    def __str__(self) -> str:
        inputs = ", ".join(f"{name} [{', '.join(map(str, shape))}]" for name, shape in self.inputs.items())
        ratio = self.size / max(self.float_size, 1)
        lines = [
            str(self.path),
            f"  size      {format_bytes(self.size)}, {ratio:.2f} of float ({format_bytes(self.float_size)})",
            f"  inputs    {inputs}",
            f"  outputs   {', '.join(self.outputs)}",
            f"  verified  {self._verdict()}",
        ]
        if self.target != "onnxruntime":
            stand_in = f" (not run; {self.stand_in} stood in for it)" if self.stand_in else ""
            lines.insert(1, f"  target    {self.target}{stand_in}")
        if self.integer_layers is not None:
            lines.append(f"  layers    {len(self.integer_layers)} integer, {len(self.float_layers)} float")
        return "\n".join(lines + [f"  float     {name}: {reason}" for name, reason in self.float_layers.items()])

    def _verdict(self) -> str:
        if self.snr is None:
            return "no: the file was not run"
        layers = "yes: every layer is within one step" if self.verified else f"NO: {self.first_mismatch} differs"
        outputs = "identical" if math.isinf(self.snr) and self.snr > 0 else f"at {self.snr:.1f} dB"
        return f"{layers}; outputs {outputs}" + ("" if self.agreement is None else f", {self.agreement:.1%} agree")


class VerificationError(QuantizationError):
    """The file did not compute what the model does, and was not written. ``result`` has the measurements."""

    def __init__(self, message: str, result: ExportResult | None = None) -> None:
        super().__init__(message)
        self.result = result
