"""What ``export`` returns, and what it raises when the file is not the model."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qatkit.support.errors import QuantizationError
from qatkit.support.printing import counted

FEW_TOKENS = 32
"""Among fewer, the first ones weigh too much. A model can be erratic on those if its start token is missing."""


def format_bytes(size: int) -> str:
    return f"{size / 1e6:.2f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def _figures(snr: float | None, agreement: float | None, divergence: float | None) -> str:
    figures = [
        divergence is not None and f"KL divergence {divergence:.2g}",
        snr is not None and ("outputs identical" if snr == math.inf else f"outputs at {snr:.1f} dB"),
        agreement is not None and f"same {'prediction' if divergence is None else 'top token'} {agreement:.1%}",
    ]
    return ", ".join(figure for figure in figures if figure)


@dataclass(frozen=True, kw_only=True)
class Quality:
    """How far the quantized model is from the float one on the example, without its padding. Both run in PyTorch.

    Attributes:
        snr: the signal-to-noise ratio in dB of the worst output.
        agreement: the share of the ``predictions`` that are the same.
        divergence: for a language model, the KL divergence of its next tokens from the float model's.
        ruin: if the model is too far from float to ship, what shows that.
        unknown: if nothing could be measured, why.
        own_training: whether the user's own loop has trained the model. The figures then compare it with its trained
            weights without rounding, which may be the worse model, so no distance counts as ruin.
    """

    snr: float | None = None
    agreement: float | None = None
    predictions: int = 0
    divergence: float | None = None
    ruin: str | None = None
    unknown: str | None = None
    own_training: bool = False

    def __str__(self) -> str:
        if self.unknown:
            return f"not measured against float: {self.unknown}"
        figures = _figures(self.snr, self.agreement, self.divergence) + f" of {self.predictions}" * bool(
            self.predictions
        )
        other = "its trained weights without rounding" if self.own_training else "float"
        is_short = self.divergence is not None and self.predictions < FEW_TOKENS
        caution = "; so few tokens can mislead, so judge by a whole chat" * is_short
        return f"the quantized model against {other}, on the example: {figures}{caution}"


@dataclass(frozen=True, kw_only=True)
class FileFacts:
    """What was written.

    Attributes:
        path: the file or folder.
        target: the runtime that it is for.
        size: its bytes, with external data, and without the config and tokenizer of a folder.
        float_size: the bytes of the model's parameters and buffers as float32.
        inputs: each input's shape by name. A dynamic axis is a name.
        input_types: each input's type in the file, such as ``"int64"``, by name.
        input_scales: the scale and the zero point of each input that is codes. With 1 and 0, bytes go in as they are.
        input_forms: in words, what else a caller has to know of an input: its order in memory, and its scale.
        outputs: the names of the outputs, in order.
        fixed_axes: the axes that are not dynamic since the file would be wrong at another size, with the evidence.
        state: for each input that is a buffer which forward changes, the output that holds its next value.
        ends_at: if ``outputs`` has ended the file early, the modules whose results it returns.
        left_out: the quantized layers that come after those.
        projector_size: the bytes of the ``projector``, which ``size`` does not count.
        kept_layers: the layers that have the very codes with which the model's checkpoint shipped.
    """

    path: Path
    target: str = "onnxruntime"
    size: int
    float_size: int
    inputs: dict[str, tuple[int | str, ...]]
    input_types: dict[str, str] = field(default_factory=dict)
    input_scales: dict[str, tuple[float, int]] = field(default_factory=dict)
    input_forms: dict[str, str] = field(default_factory=dict)
    outputs: tuple[str, ...]
    fixed_axes: dict[str, str] = field(default_factory=dict)
    state: dict[str, str] = field(default_factory=dict)
    ends_at: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    projector_size: int = 0
    kept_layers: tuple[str, ...] = ()

    @property
    def projector(self) -> Path | None:
        """The file beside a GGUF file that holds the model's vision tower, if there is one."""
        return self.path.with_name(f"mmproj-{self.path.name}") if self.projector_size else None

    def ending(self) -> str:
        """Say where the file stops, and which layers it lacks."""
        return ", ".join(self.ends_at) + f"; not in the file: {', '.join(self.left_out)}" * bool(self.left_out)

    def inputs_in_words(self) -> str:
        """Give each input's name, shape, type and form."""
        return _listed(map(self._input, self.inputs))

    def _file_lines(self) -> list[str]:
        ratio = self.size / max(self.float_size, 1)
        tower = f"{self.projector}, {format_bytes(self.projector_size)}: the vision tower, read back but not run"
        return [
            f"  size      {format_bytes(self.size)}, {ratio:.2f} of float ({format_bytes(self.float_size)})",
            *([f"  images    {tower}"] if self.projector else []),
            *([f"  codes     as shipped in {counted(len(self.kept_layers), 'layer')}"] if self.kept_layers else []),
            f"  inputs    {self.inputs_in_words()}",
            f"  outputs   {_listed(self.outputs)}",
            *([f"  ends at   {self.ending()}"] if self.ends_at else []),
            *(f"  state     {name}: pass {output} to the next call" for name, output in self.state.items()),
            *(f"  fixed     {axis}: {reason}" for axis, reason in self.fixed_axes.items()),
        ]

    def _input(self, name: str) -> str:
        form = self.input_forms.get(name)
        parts = name, f"[{', '.join(map(str, self.inputs[name]))}]", self.input_types.get(name), form and f"({form})"
        return " ".join(filter(None, parts))


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What shows that the file computes what the quantized model does.

    Attributes:
        verified: whether the file was run and agrees with the quantized model.
        first_mismatch: the first layer whose result, from the same input, is not the model's within one step.
        runtime: the name and version of the runtime that ran the file.
        stand_in: its name, if it ran the file in place of the target's own.
        slack: if not 0, the runtime's kernels approximate, and layers were allowed so many 256ths of their ranges.
        read_back: what was read from the file and found equal to the model's, whether or not the file was run.
        compared_layers: the weighted ops whose own results were compared, each from the same input.
        uncompared_layers: the others, which count only through what comes after them.
        same_token_ids: whether the runtime's own tokenizer gave the same ids on awkward text. None if it has none.
        snr: the signal-to-noise ratio in dB of the file's outputs against the quantized model's, on the example.
        agreement: the share of the example's predictions (the first output's argmax) on which the two agree.
        divergence: for a language model, the KL divergence of the runtime's next tokens from the quantized model's.
        compared_shapes: for each run that was compared, the shapes of its inputs. The example's are first.
        untried: the runs that could not be made, since the model took no input that was derived for them.
    """

    verified: bool = False
    first_mismatch: str | None = None
    runtime: str | None = None
    stand_in: str | None = None
    slack: int = 0
    read_back: str | None = None
    compared_layers: tuple[str, ...] = ()
    uncompared_layers: tuple[str, ...] = ()
    same_token_ids: bool | None = None
    snr: float | None = None
    agreement: float | None = None
    divergence: float | None = None
    compared_shapes: tuple[dict[str, tuple[int, ...]], ...] = ()
    untried: tuple[str, ...] = ()

    def _verdict(self) -> str:
        if self.snr is None:
            return "no: the file was not run" + ", only read back" * bool(self.read_back)
        if self.divergence is not None or self.same_token_ids is not None:
            same = "the same token ids; " * bool(self.same_token_ids)
            return (
                f"yes: {same}it predicts as the quantized model does"
                if self.verified
                else f"NO: {self.first_mismatch} differ"
            )
        count, missed = len(self.compared_layers), len(self.uncompared_layers)
        which = "every layer matches" if count and not missed else f"{count} of {count + missed} layers compared"
        return f"yes: {which}" if self.verified else f"NO: {self.first_mismatch} differs"

    def _evidence_lines(self) -> list[str]:
        runs = Counter(" ".join(dict.fromkeys(str(list(s)) for s in run.values())) for run in self.compared_shapes)
        shapes = ", ".join(f"{shape} ({count} inputs)" if count > 1 else shape for shape, count in runs.items())
        missed = self.uncompared_layers
        more = f" and {len(missed) - 3} more" if len(missed) > 3 else ""
        figures = _figures(self.snr if self.divergence is None else None, self.agreement, self.divergence)
        lines = [
            figures and f"the file against the quantized model: {figures}",
            self.read_back and f"read back: {self.read_back}",
            shapes and f"run in {self.runtime} at {shapes}",
            self.slack and f"its kernels approximate, so a layer may be off by {self.slack}/256 of its range",
            missed and f"not compared, except through later results: {', '.join(missed[:3])}{more}",
            self.untried and f"not tried: {'; '.join(self.untried)}",
        ]
        return [f"  verified  {self._verdict()}", *(f"            {line}" for line in lines if line)]


@dataclass(frozen=True, kw_only=True)
class Kernels:
    """What the runtime computes on integers, and what in float.

    Attributes:
        float_layers: each weighted op that computes in float, with the reason.
        integer_layers: the weighted ops that the runtime runs on integer kernels. None for TensorRT, which is not run.
        float_ops: how many of each op the runtime computes in float between integer layers.
        float_reasons: why the model's ops without weights stay in float, by their kind.
    """

    float_layers: dict[str, str]
    integer_layers: tuple[str, ...] | None = None
    float_ops: dict[str, int] | None = None
    float_reasons: dict[str, str] = field(default_factory=dict)

    def _kernel_lines(self) -> list[str]:
        lines = []
        if self.integer_layers is not None:
            lines.append(f"  layers    {len(self.integer_layers)} integer, {len(self.float_layers)} float")
        if self.float_ops:
            ops = ", ".join(f"{count} {op}" for op, count in self.float_ops.items())
            lines.append(f"  between   in float between integer layers: {ops}")
            for why in dict.fromkeys(self.float_reasons.values()):
                kinds = (kind for kind, same in self.float_reasons.items() if same == why)
                lines.append(f"            {', '.join(kinds)}: {why}")
        # A cell has a name for each step.
        layers = (f"  float     {re.sub(r'@[0-9]+:', ':', name)}: {why}" for name, why in self.float_layers.items())
        return lines + list(dict.fromkeys(layers))


@dataclass(frozen=True, kw_only=True)
class ExportResult(Kernels, Evidence, FileFacts):
    """A written file. Print it for a summary. What only a run can tell is None under ``verify=False``.

    Its fields are in three groups: ``FileFacts``, ``Evidence`` and ``Kernels``.

    Attributes:
        quality: how far the quantized model is from the float one.
        arena_size: for TFLite Micro, the bytes of the smallest tensor arena in which the file ran on this machine.
    """

    quality: Quality | None = None
    arena_size: int | None = None

    def arena_in_words(self) -> str:
        return f"{self.arena_size} bytes, as measured on this 64-bit host with Micro's reference kernels"

    def __str__(self) -> str:
        lines = [str(self.path)]
        if self.target != "onnxruntime":
            stand_in = f" (not run; {self.stand_in} stood in for it)" if self.stand_in else ""
            lines.append(f"  target    {self.target}{stand_in}")
        arena = [f"  arena     {self.arena_in_words()}"] if self.arena_size else []
        lines += [*self._file_lines(), *arena, *self._evidence_lines()]
        if self.quality is not None:
            lines.append(f"  quality   {self.quality}")
            lines += [f"            RUINED: {self.quality.ruin}"] * bool(self.quality.ruin)
        return "\n".join(lines + self._kernel_lines())


def _listed(names: Iterable[str]) -> str:
    """Name a cache once for all layers."""
    return ", ".join(dict.fromkeys(re.sub(r"^(past_key_values|present)\.\d+\.", r"\1.*.", name) for name in names))


def joined(parts: list[ExportResult]) -> ExportResult:
    """Return the result for several graphs of one model, with the worst of their figures."""

    def merged(name: str) -> Any:
        values = [value for part in parts if (value := getattr(part, name)) is not None]
        if not values or isinstance(values[0], float):
            return min(values, default=None)
        if isinstance(values[0], dict):
            return {key: value for table in values for key, value in table.items()}
        return sum(values, ()) if name == "compared_shapes" else tuple(dict.fromkeys(sum(values, ())))

    layers = "float_layers", "integer_layers", "compared_layers", "uncompared_layers"
    names = "inputs", "outputs", "snr", "agreement", "compared_shapes", "untried", "fixed_axes", "state", "float_ops"
    qualities = [part.quality for part in parts if part.quality is not None]
    worst = min(qualities, key=lambda q: (not q.ruin, -(q.divergence or 0), q.snr or 0), default=None)
    return replace(parts[0], quality=worst, **{name: merged(name) for name in (*layers, *names, "input_types")})


class VerificationError(QuantizationError):
    """The file did not compute what the model does, and was not written.

    Attributes:
        result: the measurements.
        skip: the pattern by which ``prepare`` leaves the faulty layer in float, if there is such a layer.
    """

    def __init__(self, message: str, result: ExportResult | None = None, skip: str | None = None) -> None:
        super().__init__(message)
        self.result, self.skip = result, skip
