"""Tracing a frozen model with ``torch.export``, with a writer's own ops wherever it has an activation or a weight."""

import contextlib
import re
import traceback
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, fx, nn

from qatkit import kernels
from qatkit.deploy.freeze import signature
from qatkit.deploy.freeze.axes import DECIDED, Axis, Traced
from qatkit.deploy.freeze.frozen import Cursor, FrozenModel, OtherPathError
from qatkit.deploy.freeze.state import kept
from qatkit.deploy.quiet import silenced
from qatkit.kernels import Grid, reference
from qatkit.plan import Site
from qatkit.quantizers.quantizer import Clip, Quantizer
from qatkit.recording.calls import ROLES, Call
from qatkit.run.runner import Grids, Handler, OnGrid, Runner, Write, clamp
from qatkit.run.simulation import in_float, replace_weights
from qatkit.support.errors import QuantizationError, causes, explained, first_line
from qatkit.support.torch_internals import data_dependent_errors


class Lowering:
    """The ops that stand for each of a frozen model's uses in a trace. These are PyTorch's own, on floats.

    Attributes:
        own_grids: the activations whose grids the writer's ops compute, so that the trace need not.
        shortcut: stands for ``FrozenModel.call`` and is traced sooner. It is dropped if it fails where that does not.
    """

    own_grids: Collection[int] = ()
    shortcut: Callable[[Any], list[Tensor]] | None = None

    def __init__(self, frozen: FrozenModel) -> None:
        self.activations, self.layers = frozen.activations, frozen.layers

    def activation(self, index: int, x: Tensor, grid: Grid) -> Tensor:
        """Return ``x`` on ``grid``, whose tensors are themselves traced unless the use is ``constant``."""
        return reference.quantize(x, grid._replace(clip=self.activations[index].clip)).values

    def activation_at(self, node: fx.Node) -> int | None:
        """Return the index of the activation that a node of the trace is the marker of, if it is one."""
        return None

    def weight(self, index: int) -> Tensor:
        return self.layers[index].weight.dequantize()

    def layer(self, index: int, call: Call, input: int | None) -> Any:
        """Run a weighted op, whose input has just been through the activation of index ``input``, if any."""
        layer, roles = self.layers[index], ROLES[call.kind]
        bias = layer.float_bias() if layer.own_bias else call.get(roles.bias)
        return call.run_on(call.get(roles.input), self.weight(index), bias)

    def result(self, index: int, y: Tensor) -> Tensor:
        """Return a layer's result, which may be marked so that a tapped copy of the file can show it."""
        return y

    def op(self, call: Call, run: Callable[[Call], Any]) -> Any:
        """Run any op, or another in its place."""
        return run(call)


class _Trace(Handler):
    requantizes = True

    def __init__(self, frozen: FrozenModel, lowering: Lowering) -> None:
        self.lowering, self.cursor = lowering, Cursor(frozen)

    def op(self, run: Runner, call: Call) -> Any:
        if call.kind == "bool" and _is_in_normalize():
            return False
        if call.func is kernels.min_max:
            return _min_max(*call.args)
        if call.func is not kernels.fake_quantize:
            return self.lowering.op(call, run.dispatch)
        (x, grid), index = call.args[:2], self.cursor.next(None)
        if use := self.lowering.activations.get(index):
            return self.lowering.activation(index, x, use.grid if use.constant else grid)
        is_whole = all(isinstance(size, int) for size in x.shape)  # Or else a slice of a table, as long as the input.
        return self.lowering.weight(index) if is_whole else reference.quantize(x, grid).values

    def activation(self, run: Runner, quantizer: Quantizer, x: Tensor, clip: Clip, write: Write) -> OnGrid:
        x = run.transformed(quantizer, x, write)
        if not quantizer.rounds:
            return OnGrid(clamp(x, clip, write))
        index = self.cursor.next(quantizer.name)
        grid = (use := self.lowering.activations[index]).grid
        if not use.constant and index not in self.lowering.own_grids:
            grid = run.without_sites(quantizer.grid, x).map(lambda scales: quantizer.groups.expand(scales, x.shape))
        y = self.lowering.activation(index, x, grid)
        return OnGrid(x.copy_(y) if write == "must" else y, grid)

    def compute(self, run: Runner, site: Site, call: Call, grids: Grids) -> Any:
        if not any(site.weights):
            return call.run()
        if site.kind not in ROLES:
            index = self.cursor.index + 1
            replace_weights(run, site, call, lambda *_: self.lowering.weight(self.cursor.next(site.name)))
            result = call.run()
            if index > self.cursor.index:
                return result
            if isinstance(result, tuple):
                return self.lowering.result(index, result[0]), *result[1:]
            return self.lowering.result(index, result)
        if not run.engine.quantizers[site.weight].rounds:
            return in_float(run, site, call)
        input = None if next(iter(grids.values()), None) is None else self.cursor.index
        index = self.cursor.next(site.name)
        result = self.lowering.result(index, self.lowering.layer(index, call, input))
        if self.lowering.layers[index].site.fold is not None:
            run.folded[id(result)] = result
        return result

    def unplanned(self, run: Runner, name: str) -> None:
        pass


def _is_in_normalize() -> bool:
    """torchvision's ``Normalize`` checks a tensor of its deviations for zeros, which the frozen run has passed."""
    places = ((frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in traceback.walk_stack(None))
    return ("torchvision.transforms._functional_tensor", "normalize") in places


def _min_max(x: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    padded = [1] * (x.dim() - len(shape)) + list(shape)
    axes = [axis for axis, size in enumerate(padded) if isinstance(size, int) and size == 1]
    keep = len(shape) == x.dim()
    low, high = (x.amin(axes, keep), x.amax(axes, keep)) if axes else (x, x)
    return (low, high) if keep or not shape else (low.reshape(shape), high.reshape(shape))


class _Flat(nn.Module):
    """The model as a function from tensors to tensors."""

    def __init__(self, model: nn.Module, call: Callable[[Any], list[Tensor]]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.call(tensors))


def trace(frozen: FrozenModel, lowering: Lowering) -> torch.export.ExportedProgram:
    """Return the program from the frozen model's input tensors to its outputs, with its dynamic axes."""
    try:
        return _fitting(frozen, lowering, frozen.dynamic_axes())
    except QuantizationError as error:
        if frozen.dynamic_shapes is not None and not isinstance(error, OtherPathError):
            frozen.require_dynamic(_refused_axes(frozen, lowering))
        raise


def _refused_axes(frozen: FrozenModel, lowering: Lowering) -> dict[Axis, str]:
    """Find the axes that torch.export refuses to keep dynamic, from a trace in which it may assume what it likes."""
    try:
        _fitting(frozen, lowering, [dict.fromkeys(own, torch.export.Dim.AUTO) for own in frozen.dynamic_axes()])
    except QuantizationError:
        return {}
    traced = frozen.traced
    assert traced is not None
    dims = {axis: dim for axis, dim in frozen.offered_axes().items() if not signature.is_optional(dim)}
    found = dict.fromkeys(dims.keys() - traced.formulas.keys(), DECIDED)
    for group in traced.groups(tied=False):
        # A derived Dim, such as 2 * n, has a root.
        names = {getattr(getattr(dims.get(axis), "root", dims.get(axis)), "__name__", None) for axis in group.axes}
        if len(names - {None}) > 1:
            others = " and ".join(map(frozen.axis_name, sorted(group.axes)[1:]))
            found[min(group.axes)] = f"forward ties its size to {others}, so they need one Dim, and not several"
    for group in (*traced.groups(), *traced.groups(tied=False)):
        sizes = (n for n in traced.breaking(group) if n > 1 and frozen.allows(traced.shapes_at(group, n)))
        if size := next(sizes, None):
            found = dict.fromkeys(group.axes, f"at size {size}, forward takes another branch or fails") | found
    return found


def _fitting(frozen: FrozenModel, lowering: Lowering, axes: list[signature.Axes]) -> torch.export.ExportedProgram:
    inputs = list(frozen.inputs.values())

    def retrace(tensors: list[Tensor]) -> Traced:
        return Traced(_trace(frozen, lowering, tensors, axes), tensors, retrace)

    for grown in signature.without_unit_axes(inputs, axes):
        with contextlib.suppress(QuantizationError):
            frozen.traced = Traced(program := _trace(frozen, lowering, grown, axes), inputs, retrace)
            if frozen.traced.fits:
                return program
    frozen.traced = Traced(program := _trace(frozen, lowering, [x.clone() for x in inputs], axes), inputs, retrace)
    return program


def _trace(frozen: FrozenModel, lowering: Lowering, tensors: list[Tensor], axes: list[signature.Axes]) -> Any:
    if lowering.shortcut is not None:
        with contextlib.suppress(QuantizationError), kept(frozen.model):
            return _export(frozen, lowering, _Flat(frozen.model, lowering.shortcut), tensors, axes)
    program = _export(frozen, lowering, _Flat(frozen.model, frozen.call), tensors, axes)
    lowering.shortcut = None
    return program


def _export(
    frozen: FrozenModel, lowering: Lowering, flat: _Flat, tensors: list[Tensor], axes: list[signature.Axes]
) -> torch.export.ExportedProgram:
    handler, distinct = _Trace(frozen, lowering), tuple(tensor.detach() for tensor in tensors)
    state = ", ".join(frozen.state_buffers)
    advice = f"forward changes {state}: assign to a buffer or use copy_, and avoid .data" if state else None
    with explained("torch.export could not trace the model", advice=advice), silenced(), frozen.engine.running(handler):
        try:
            # Strict mode drops sites without a word.
            program = torch.export.export(flat.eval(), distinct, dynamic_shapes=(tuple(axes),), strict=False)
        except Exception as error:
            if not any(isinstance(cause, data_dependent_errors()) for cause in causes(error)):
                raise
            raise OtherPathError(
                "the model branches on the values of a tensor, and the file would hold only the example's branch; "
                f"compute both and use torch.where, or export each branch by itself ({first_line(error)})"
            ) from error
    handler.cursor.finish()
    _rename_tensors(program)
    return program


def _rename_tensors(program: torch.export.ExportedProgram) -> None:
    """torch.fx writes the paths of tensors into Python source as they are, where a quotation mark ends the string."""

    def escaped(path: str) -> str:
        return re.sub(r'["\\\x00-\x1f]', lambda found: f"%{ord(found[0]):02x}", path)

    for spec in (*program.graph_signature.input_specs, *program.graph_signature.output_specs):
        spec.target = spec.target and escaped(spec.target)
    for tensors in (program.state_dict, program.constants):
        for path in list(tensors):
            tensors[escaped(path)] = tensors.pop(path)
