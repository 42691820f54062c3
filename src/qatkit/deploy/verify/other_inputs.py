"""Running a file on more than its example: on a second input, and at other sizes of each dynamic axis."""

import contextlib
from typing import Any, Literal

from qatkit.deploy.freeze import signature, state
from qatkit.deploy.freeze.axes import CONSTANT, DECIDED, EMPTY, Axis, Group, Shapes, Traced
from qatkit.deploy.freeze.frozen import FrozenModel, OtherPathError
from qatkit.deploy.freeze.variants import Tensors, variants
from qatkit.deploy.verify.graphs import GraphRun, Outputs
from qatkit.deploy.verify.layers import Fault
from qatkit.support.errors import QuantizationError

_NEAR = 32  # Up to this size, or twice the example's, the model is run. Beyond, it is traced, which takes no memory.
_MOST_TRACES = 8
_BRANCH = Fault("forward", "takes another branch")

Outcome = Fault | Literal["agrees", "rejected"]


def constant_axes(frozen: FrozenModel) -> dict[Axis, str]:
    """Return the axes that the trace has fixed, although the model takes other sizes or the user has demanded them."""
    if (traced := frozen.traced) is None:
        return {}
    groups: dict[tuple[int, int], dict[Axis, Any]] = {}
    for axis, dim in frozen.offered_axes().items():
        is_broadcast = frozen.dynamic_shapes is None and axis[1] and traced.size(axis) == 1
        if axis not in traced.formulas and not is_broadcast:
            groups.setdefault((axis[1], traced.size(axis)), {})[axis] = dim
    found: dict[Axis, str] = {}
    for (_, size), dims in groups.items():
        shapes = [
            tuple(max(2 * size, 2) if (index, axis) in dims else n for axis, n in enumerate(shape))
            for index, shape in enumerate(traced.shapes)
        ]
        if _model_accepts(frozen, shapes):
            found |= dict.fromkeys(dims, CONSTANT if size else EMPTY)
        else:
            found |= {axis: DECIDED for axis, dim in dims.items() if not signature.is_optional(dim)}
    return found


def _model_accepts(frozen: FrozenModel, shapes: Shapes) -> bool:
    for inputs in variants(frozen.inputs, shapes):
        with contextlib.suppress(QuantizationError), state.kept(frozen.model), frozen.engine.running(None):
            return bool(frozen.run(inputs))
    return False


class OtherInputs:
    """Tries one file.

    Attributes:
        shapes: those of the inputs on which the file has agreed with the model, after the example.
        untried: what could not be tried, since the model took none of the inputs that were made for it.
    """

    def __init__(self, frozen: FrozenModel, run: GraphRun) -> None:
        self.frozen, self.run, self.traces = frozen, run, 0
        self.shapes: list[Shapes] = []
        self.untried: list[str] = []
        self.outcomes: dict[str, Outcome] = {}

    def second_input(self) -> Fault | None:
        frozen, inputs = self.frozen, dict(self.frozen.inputs)
        for name, output in frozen.state.items():
            if frozen.outputs[output].shape == inputs[name].shape:
                inputs[name] = frozen.outputs[output]
        for other in variants(inputs):
            is_new = any(not other[name].equal(x) for name, x in frozen.inputs.items())
            if is_new and (outcome := self._compare(other)) != "rejected":
                return outcome if isinstance(outcome, Fault) else None
        self.untried.append("a second input")
        return None

    def wrong_axes(self) -> dict[Axis, str]:
        """Return the dynamic axes with a size that the model takes and the file gets wrong, and the evidence."""
        traced, wrong = self.frozen.traced, dict[Axis, str]()
        if traced is None:
            self.untried.append("other sizes")
            return wrong
        tied = traced.groups()
        for group in tied:
            if reason := self._second_size(traced, group) or self._branches(traced, group):
                wrong |= dict.fromkeys(group.axes, reason)
        # A mask of another length than its ids is a misuse, so here a file may refuse. It may not be wrong.
        names = list(self.frozen.inputs)
        for group in traced.groups(tied=False):
            tries = [] if group in tied else [(group, n) for n in sorted({group.size + 1, *traced.breaking(group)})]
            # Axes share a symbol if the trace took them for equal, which may have been a branch. Batches are equal.
            equal = [axis for axis in sorted(group.axes) if "mask" not in names[axis[0]]]
            if len(equal) > 1 and any(axis for _, axis in equal):
                tries += [(group._replace(axes=frozenset({axis})), group.size + 1) for axis in equal]
            is_shared = len({index for index, _ in group.axes}) > 1 or group not in tied
            for part, size in tries:
                if not group.axes & wrong.keys() and (reason := self._try(traced, part, size, may_refuse=is_shared)):
                    wrong |= dict.fromkeys(group.axes, reason)
        return wrong

    def _second_size(self, traced: Traced, group: Group) -> str | None:
        n, is_batch = group.size, all(axis == 0 for _, axis in group.axes)
        if reason := self._try(traced, group, 1):  # A trace takes every size for 2 or more, without a guard.
            return reason
        for size in dict.fromkeys((3 - n % 2 if is_batch and n > 3 else n + 1, 2 * n, n - 1, n // 2)):
            if reason := self._try(traced, group, size):
                return reason
            if traced.shapes_at(group, size) in self.shapes and size != n:
                return None
        if n == 1 or traced.shapes_at(group, 1) not in self.shapes:
            self.untried.append(f"a second size of {self.frozen.axis_name(min(group.axes))}")
        return None

    def _branches(self, traced: Traced, group: Group) -> str | None:
        """Try the other side of each guard. Where the file is right there, that side may have guards of its own."""
        first = self.frozen.traced or traced
        for size in dict.fromkeys(traced.breaking(group)):
            shapes, is_larger = traced.shapes_at(group, size), size > group.size
            if traced is not first and not is_larger:
                continue
            if reason := self._try(traced, group, size):
                return reason
            if is_larger and self.outcomes.get(str(shapes)) == "agrees" and self.traces < _MOST_TRACES:
                beyond = self._retraced(shapes)
                if isinstance(beyond, Traced):
                    for same in beyond.groups():
                        if same.axes & group.axes and (reason := self._branches(beyond, same)):
                            return reason
        return None

    def _try(self, traced: Traced, group: Group, size: int, *, may_refuse: bool = False) -> str | None:
        shapes, example = traced.shapes_at(group, size), [x.shape for x in self.frozen.inputs.values()]
        if shapes == example or not self.frozen.allows(shapes):
            return None
        if str(shapes) not in self.outcomes:
            is_near = all(shapes[i][axis] <= max(2 * example[i][axis], _NEAR) for i, axis in group.axes)
            self.outcomes[str(shapes)] = self._run_at(shapes, may_refuse) if is_near else self._trace_at(shapes)
        outcome = self.outcomes[str(shapes)]
        return f"at size {size}, {outcome.where} {outcome.detail}" if isinstance(outcome, Fault) else None

    def _run_at(self, shapes: Shapes, may_refuse: bool) -> Outcome:
        """One variant that agrees is enough: the other may have been cut down to nothing but padding."""
        found: Outcome = "rejected"
        for inputs in variants(self.frozen.inputs, shapes):
            if (outcome := self._compare(inputs, may_refuse)) == "agrees":
                return outcome
            found = outcome if found == "rejected" else found
        return found

    def _trace_at(self, shapes: Shapes) -> Outcome:
        beyond = self._retraced(shapes)
        if not isinstance(beyond, Traced):
            return beyond
        return (
            "agrees" if self.frozen.traced and beyond.ops_at(shapes) == self.frozen.traced.ops_at(shapes) else _BRANCH
        )

    def _retraced(self, shapes: Shapes) -> Traced | Outcome:
        assert self.frozen.traced is not None
        self.traces += 1
        inputs = zip(self.frozen.inputs.values(), shapes, strict=True)
        try:
            with state.kept(self.frozen.model):
                return self.frozen.traced.retrace(
                    [x if x.shape == to else x.new_zeros(()).expand(to) for x, to in inputs]
                )
        except OtherPathError:
            return _BRANCH
        except QuantizationError:
            return "rejected"

    def _compare(self, inputs: Tensors, may_refuse: bool = False) -> Outcome:
        found: Outputs | QuantizationError
        try:
            found = self.run.outputs(inputs)
        except QuantizationError as error:
            if may_refuse:
                return "rejected"
            found = error
        try:
            faults = self.run.compare(inputs, found if isinstance(found, Outputs) else None).faults
        except OtherPathError:
            return _BRANCH
        except QuantizationError:
            return "rejected"
        if isinstance(found, QuantizationError):
            return Fault("the file", f"does not run: {found}")
        if faults:
            return faults[0]
        self.shapes.append([tuple(x.shape) for x in inputs.values()])
        return "agrees"
