"""The verifier: it proves that a written file computes what the frozen model does.

It has five steps, and takes each one that the file's runtime offers:

1. Read the weights back.
2. Compare layer by layer, each on the same input (``layers.py``).
3. Compare the token ids that the file's tokenizer gives (``tokens.py``).
4. Compare end to end.
5. Try other inputs, and other sizes (``other_inputs.py``).

What the model should compute is in ``graphs.py`` for a traced file, and in ``language.py`` for a file of weights.
"""

import glob
import itertools
import operator
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit.deploy.freeze.axes import Axis
from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.result import ExportResult, VerificationError
from qatkit.deploy.runtimes.runtime import FileRejectedError, runtime_of
from qatkit.deploy.verify import tokens
from qatkit.deploy.verify.graphs import GraphRun
from qatkit.deploy.verify.language import LanguageRun
from qatkit.deploy.verify.layers import Fault, faulty_module
from qatkit.deploy.verify.other_inputs import OtherInputs
from qatkit.deploy.writers.writer import naming_a_full_disk
from qatkit.deploy.writers.written import Written, WrittenWeights
from qatkit.formats.pieces import is_finite
from qatkit.recording.calls import CELLS, RECURRENT, ROLES
from qatkit.support.errors import QuantizationError


class Verdict(NamedTuple):
    """What the verifier has found.

    Attributes:
        fault: the first way in which the file is wrong.
        wrong_axes: the axes to fix before the file is written again, with the evidence. Nothing else counts then.
    """

    result: ExportResult
    fault: Fault | None
    wrong_axes: dict[Axis, str]


def verify(frozen: FrozenModel, written: Written, path: Path, result: ExportResult) -> Verdict:
    """Verify the file or folder at ``path``. The runtime holds none of its files afterwards."""
    verifier = _Verifier(frozen, written, result)
    try:
        if isinstance(written, WrittenWeights):
            with naming_a_full_disk(path.parent):
                fault = verifier.weights(LanguageRun(frozen, written, path))
        else:
            fault = verifier.graph(GraphRun(frozen, written, path))
    except FileRejectedError as error:
        fault = Fault(error.where, error.detail, advice=f"That was in {verifier.runtime.version()}")
    verified = fault is None and verifier.result.snr is not None  # Reading back alone proves too little.
    return Verdict(replace(verifier.result, verified=verified), fault, verifier.wrong_axes)


class _Verifier:
    """Each step adds its evidence to ``result``, and returns the fault that it has found, if any."""

    def __init__(self, frozen: FrozenModel, written: Written, result: ExportResult) -> None:
        self.frozen, self.written, self.runtime = frozen, written, runtime_of(frozen.target)
        self.result = replace(result, stand_in=self.runtime.name if self.runtime.stands_in else None)
        self.wrong_axes: dict[Axis, str] = {}

    def weights(self, run: LanguageRun) -> Fault | None:
        """A runtime that builds the graph itself takes any size, so there are no other inputs to try."""
        if fault := self.read_back(run):
            return fault
        if missing := run.runtime.missing_programs() or run.session.missing_programs():
            self.note(untried=(f"a run; {missing}",))
            return None
        self.note(untried=run.written.untried)
        return _first(self.layer_by_layer(run), self.token_ids(run), self.end_to_end(run))

    def graph(self, run: GraphRun) -> Fault | None:
        """A traced file has no tokenizer, and the results of its layers show whether its weights are right."""
        # An axis of length 1 was traced at 2, so a branch on it shows on the example itself.
        traced = self.frozen.traced
        ones = [axis for axis in traced.formulas if traced.size(axis) == 1] if traced else []
        try:
            fault = _first(self.layer_by_layer(run), self.end_to_end(run))
        except QuantizationError as error:
            if not ones:
                raise
            fault = Fault("the file", f"does not run: {error}")
        if fault and ones:
            self.wrong_axes = dict.fromkeys(ones, "at size 1, forward takes another branch")
            return None
        return fault or self.other_inputs(run)

    def note(self, **facts: Any) -> None:
        self.result = replace(self.result, **facts)

    def read_back(self, run: LanguageRun) -> Fault | None:
        stored, unread = run.written.stored, set(run.written.stored)
        for name, pieces in itertools.groupby(run.session.weights(), operator.itemgetter(0)):
            if name not in stored:
                continue
            found, is_same = _Values(piece for _, piece in pieces), True
            for expected in stored[name].values():
                if not is_finite(expected):
                    advice = "Give it a wider type"
                    return Fault(name, "is not finite in the type that the file gives it", advice=advice)
                is_same = is_same and found.go_on_with(expected)
            if is_same and found.are_over():
                unread.discard(name)
        if name := next((name for name in stored if name in unread), ""):
            return Fault(name, "reads back with other values", advice="Leave that layer in float")
        if stored:
            sites = tuple(site for weight in stored.values() for site in weight.sites)
            what = "matrices" if all(weight.is_matrix for weight in stored.values()) else "tensors"
            self.note(compared_layers=sites, read_back=f"all {len(stored)} {what}, bit for bit")
        return None

    def layer_by_layer(self, run: GraphRun | LanguageRun) -> Fault | None:
        if (comparison := run.compare_layers()) is None:
            return None
        compared, layers = comparison.compared, self.frozen.layers
        shown = compared | {index for index, use in self.written.shown_by.items() if use in compared}
        missed = dict.fromkeys(layer.name for index, layer in layers.items() if index not in shown)
        self.note(
            compared_layers=tuple(dict.fromkeys(layer.name for layer in layers.values() if layer.name not in missed)),
            uncompared_layers=tuple(missed | dict.fromkeys(self.frozen.float_layers)),
            slack=self.runtime.slack,
        )
        return _first(*comparison.faults)

    def token_ids(self, run: LanguageRun) -> Fault | None:
        are_same, fault = tokens.compare_token_ids(run.runtime, run.session, run.written, run.model)
        self.note(same_token_ids=are_same)
        return fault

    def end_to_end(self, run: GraphRun | LanguageRun) -> Fault | None:
        fault, figures = run.compare_outputs()
        self.note(runtime=self.runtime.version(), **figures)
        return fault

    def other_inputs(self, run: GraphRun) -> Fault | None:
        others = OtherInputs(self.frozen, run)
        if not (fault := others.second_input()):
            self.wrong_axes = others.wrong_axes()
        shapes = (dict(zip(self.frozen.inputs, shapes, strict=True)) for shapes in others.shapes)
        self.note(compared_shapes=(*self.result.compared_shapes, *shapes), untried=tuple(others.untried))
        return fault and fault._replace(when=" on a second input")


class _Values:
    """The values of a tensor that comes in pieces, to be compared with others that are cut elsewhere."""

    def __init__(self, pieces: Iterable[Tensor]) -> None:
        self.pieces, self.rest = (piece.flatten() for piece in pieces if piece.numel()), torch.empty(0)

    def are_over(self) -> bool:
        if not len(self.rest):
            self.rest = next(self.pieces, self.rest)
        return not len(self.rest)

    def go_on_with(self, expected: Tensor) -> bool:
        """Take as many values as ``expected`` has, and return whether they are those."""
        expected = expected.flatten()
        while len(expected) and not self.are_over():
            count = min(len(expected), len(self.rest))
            if not torch.equal(self.rest[:count], expected[:count].to(self.rest)):
                return False
            expected, self.rest = expected[count:], self.rest[count:]
        return not len(expected)


def _first(*faults: Fault | None) -> Fault | None:
    """Steps go on after a fault, so that the error has all the figures."""
    return next(filter(None, faults), None)


def mismatch_error(frozen: FrozenModel, fault: Fault, result: ExportResult) -> VerificationError:
    """Return the error that says what is wrong with the file, and what to do."""
    advice, skip = fault.advice, None
    if advice is None:
        skip = (module := faulty_module(frozen, fault)) and glob.escape(module)
        remedy = "Replace the op that leads to it" if skip is None else f"Add {skip!r} to skip in prepare"
        advice = f"{remedy}, or pass verify=False to inspect the file"
    return VerificationError(
        f"the exported file disagrees with the model{fault.when}, so {result.path} was not written: {fault.where} "
        f"{fault.detail}. {advice}",
        replace(result, verified=False, first_mismatch=fault.where),
        skip,
    )


def with_runtime_kernels(frozen: FrozenModel, written: Written, path: Path, result: ExportResult) -> ExportResult:
    """Add which layers the runtime computes on integers, and why it computes the others in float, if it can say."""
    runtime, layers = runtime_of(frozen.target), frozen.layers
    if (choice := written.kernels or runtime.kernels(path, written.weight_names or {})) is None:
        return result
    # Where a runtime keeps no names, a layer in float is told by elimination, as far as that is possible.
    open_ended = [index for index, layer in layers.items() if not (layer.site.result or frozen.takes_tokens(index))]
    suspects = (open_ended or layers) if choice.unnamed_layers > len(frozen.float_layers) else ()

    def why_float(index: int) -> str | None:
        site = layers[index].site
        if not layers[index].weight.is_integer:
            return f"its weights are stored as FP8, which {runtime.name} computes in float on the CPU"
        if site.kind in RECURRENT | CELLS and written.weight_names is None:
            return "its weights are stored as integers, but its gates and its state are floats"
        if index in suspects:
            return f"{runtime.name} runs some layers in float, and this may be one"
        if site.kind == "embedding" or index not in choice.float_weights:
            return None
        if site.kind in ROLES and not site.inputs:
            return "its weights are stored as integers, but its input is not quantized"
        return f"its weights are stored as integers, but {runtime.name} has no integer kernel for this {site.kind}"

    in_file = layers if written.weight_names is None else written.weight_names
    reasons = [(layers[index].name, why_float(index)) for index in in_file]
    return replace(
        result,
        float_layers=result.float_layers | {name: reason for name, reason in reasons if reason},
        integer_layers=tuple({name: None for name, reason in reasons if not reason}),
        float_ops=choice.float_ops,
    )
