"""Inputs in uint8, such as a camera's, for a runtime that is integer throughout.

Training normalizes them in float, and rounds once, onto the first layer's grid. The file does both with one integer
1 × 1 convolution. That can't become a part of the first layer, whose padding is zero only after the normalization.
The convolution is fitted to what the traced ops make of random bytes, so their spelling does not matter.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.export import ExportedProgram

from qatkit.deploy.freeze.frozen import FrozenActivation, FrozenModel
from qatkit.deploy.quiet import silenced
from qatkit.deploy.writers.tracing import Lowering
from qatkit.formats.groups import Groups
from qatkit.formats.tensor import QuantizedTensor
from qatkit.kernels import Grid
from qatkit.kernels.grid import fits_a_byte
from qatkit.passes.freezing import FrozenLayer
from qatkit.plan import Site
from qatkit.recording.calls import TRACED_MOVES, Call, op_name
from qatkit.support.errors import explained

_MAKE_FLOATS = frozenset({"_to_copy", "add", "sub", "rsub", "mul", "div"})
_PER_PIXEL = TRACED_MOVES | _MAKE_FLOATS | {
    "neg", "clamp", "copy", "select_scatter", "slice_scatter", "sym_size", "_native_batch_norm_legit_no_training",
}  # fmt: skip
_PROBED_BYTES, _MOST_CHANNELS = 2**14, 16
_CHANNELS_SECOND = {2: (0, 2, 1, 3), 3: (0, 3, 1, 2)}
_CHANNELS_BACK = {2: (0, 2, 1, 3), 3: (0, 2, 3, 1)}
_TOLERANCE = 0.01  # In levels of a byte.

_BYTES = Grid(torch.tensor(1.0), torch.tensor(0.0), 0, 255)
_WIDE_BYTES = Grid(torch.tensor(2.0**-7), None, -(2**15), 2**15 - 1)

Samples = dict[fx.Node, list[Tensor]]


class _Fit(NamedTuple):
    """``end`` is a convolution of ``start``, which holds bytes. Each has its channels on an axis of ``_as_image``."""

    start: fx.Node
    start_axis: int
    end: fx.Node
    end_axis: int
    weight: QuantizedTensor
    bias: Tensor


def folds_bytes(frozen: FrozenModel) -> bool:
    has_bytes = any(x.dtype == torch.uint8 and x.numel() for x in frozen.inputs.values())
    return has_bytes and frozen.target.all_integer and bool(frozen.uses)


class ByteFolding:
    """Rewrites one trace.

    Attributes:
        frozen: the model with further uses, for the bytes' grids and the convolutions.
        activation_at: returns the index of the activation that a node of the trace marks, if it marks one.
        folded: the names of the inputs that reach their layers without a float op.
    """

    def __init__(self, frozen: FrozenModel, activation_at: Callable[[fx.Node], int | None]) -> None:
        self.frozen, self.activation_at = dataclasses.replace(frozen, uses=list(frozen.uses)), activation_at
        self.folded: list[str] = []

    def fold(self, program: ExportedProgram, lowering_of: Callable[[FrozenModel], Any]) -> tuple[ExportedProgram, Any]:
        """Return the new trace, and the lowering whose markers it has."""
        with explained("the normalization of the uint8 inputs could not be folded"), silenced():
            module = program.run_decompositions({}).module(check_guards=False)  # Afterwards no op works in place.
            inputs = module.graph.find_nodes(op="placeholder")
            for node, (name, example) in zip(inputs, self.frozen.inputs.items(), strict=True):
                if example.dtype == torch.uint8 and example.numel():
                    self._fold_input(module, node, name, example)
            module.graph.eliminate_dead_code()
            module.recompile()
            self.lowering: Lowering = lowering_of(self.frozen)
            axes = tuple(self.frozen.dynamic_axes())
            return torch.export.export(module, program.example_inputs[0], dynamic_shapes=axes), self.lowering

    def _fold_input(self, module: fx.GraphModule, input: fx.Node, name: str, example: Tensor) -> None:
        graph, moved = module.graph, _following(input, TRACED_MOVES)
        for node in [node for node in graph.nodes if op_name(node) == "_assert_tensor_metadata"]:
            graph.erase_node(node)
        exits = {user for node in moved for user in node.users} - set(moved)
        if not all(op_name(node) == "sym_size" or _makes_floats(node) for node in exits):
            return  # The model computes with the bytes as integers.
        samples = _samples(module, _following(input, _PER_PIXEL), example)
        starts = [node for node in _following(input, TRACED_MOVES | {"_to_copy"}) if node in samples]
        with graph.inserting_after(input):
            values = graph.call_method("float", (input,))
        input.replace_all_uses_with(values, lambda user: user is not values)
        for end in reversed(samples):
            users = {user: self._reached(user) for user in end.users}
            index = next((index for index in users.values() if index is not None), None)
            if index is None or (fit := next(self._fits(samples, starts, end), None)) is None:
                continue
            with graph.inserting_after(end):
                start = values if fit.start is input else fit.start
                result = graph.call_function(self._convolution(fit, name, index), (start,))
            for user in (user for user, other in users.items() if self._are_alike(index, other)):
                user.replace_input_with(end, result)
            values.op, values.target = "call_function", self._rounding(name, _BYTES)
            self.folded += [name] * (name not in self.folded)

    def _reached(self, node: fx.Node) -> int | None:
        """Return the static activation that all that an op takes is moved into, if there is one."""
        if (index := self.activation_at(node)) is not None:
            return index if self.frozen.activations[index].constant else None
        users = node.users if op_name(node) in TRACED_MOVES else ()
        found = [self._reached(user) for user in users if op_name(user) != "sym_size"]
        return found[0] if found and all(self._are_alike(found[0], index) for index in found) else None

    def _are_alike(self, first: int | None, second: int | None) -> bool:
        uses = self.frozen.uses
        return first is not None and second is not None and uses[first].name == uses[second].name

    def _fits(self, samples: Samples, starts: list[fx.Node], end: fx.Node) -> Iterator[_Fit]:
        if self.frozen.dynamic_shapes is not None and samples[end][0].dim() != 4:
            return  # A dynamic axis might be taken for the channels.
        for end_axis, start, start_axis in itertools.product((1, 3, 2), starts, (1, 3, 2)):
            x, y = [_as_image(t, start_axis) for t in samples[start]], [_as_image(t, end_axis) for t in samples[end]]
            has_same_pixels = x[0][:, 0].shape == y[0][:, 0].shape
            if has_same_pixels and max(x[0].shape[1], y[0].shape[1]) <= _MOST_CHANNELS and (found := _fitted(x, y)):
                yield _Fit(start, start_axis, end, end_axis, *found)

    def _added(self, use: FrozenActivation | FrozenLayer) -> int:
        self.frozen.uses.append(use)
        return len(self.frozen.uses) - 1

    def _rounding(self, name: str, grid: Grid) -> Callable[[Tensor], Tensor]:
        index = self._added(FrozenActivation(f"{name}.bytes" + ".wide" * (grid is _WIDE_BYTES), grid))
        return lambda x: self.lowering.activation(index, x.float(), grid)

    def _convolution(self, fit: _Fit, name: str, index: int) -> Callable[[Tensor], Tensor]:
        """Return the function that computes ``end`` from ``start``, on the grid of the activation ``index``."""
        use = self.frozen.activations[index]._replace(clip=None)
        # A kernel's input has as many bits as its result.
        grid = _BYTES if fits_a_byte(use.grid) else _WIDE_BYTES
        rounded, step = self._rounding(name, grid), fit.weight.scale * grid.scale
        site = Site(f"{name}.normalization", "conv", integer_bias=True, result=use.name)
        weight = fit.weight._replace(name=f"{site.name}.weight")
        layer = self._added(FrozenLayer(site, weight, True, torch.round(fit.bias / step).int(), step))
        result, shape = self._added(use), fit.end.meta["val"].shape

        def convolve(start: Tensor) -> Tensor:
            image = rounded(_as_image(start, fit.start_axis))
            y = self.lowering.layer(layer, Call(F.conv2d, "conv", [image], {}), None)
            y = self.lowering.activation(result, y, use.grid)
            y = y if fit.end_axis == 1 else y.permute(_CHANNELS_BACK[fit.end_axis])
            return y if len(shape) == 4 else y.reshape(shape)

        return convolve


def _makes_floats(node: fx.Node) -> bool:
    return op_name(node) in _MAKE_FLOATS and node.meta["val"].is_floating_point()


def _is_constant(node: fx.Node) -> bool:
    """A marker is none, since only its writer knows its values."""
    is_plain = getattr(node.target, "namespace", "") == "aten" or op_name(node) == "getitem"
    return node.op == "get_attr" or (is_plain and all(map(_is_constant, node.all_input_nodes)))


def _following(input: fx.Node, names: frozenset[str]) -> list[fx.Node]:
    """Return an input, and in their order the nodes that ops of these names make of it and of constants."""
    found = {input: None}
    for node in input.graph.nodes:
        others = [operand for operand in node.all_input_nodes if operand not in found]
        if op_name(node) in names and len(others) < len(node.all_input_nodes) and all(map(_is_constant, others)):
            found[node] = None
    return list(found)


@torch.no_grad()
def _samples(module: fx.GraphModule, nodes: list[fx.Node], example: Tensor) -> Samples:
    """Return what each of the nodes that is a tensor holds for some random bytes. The first node is the input."""
    interpreter, generator = fx.Interpreter(module), torch.Generator().manual_seed(0)
    found: Samples = {node: [] for node in nodes if isinstance(node.meta["val"], Tensor)}

    def value(node: fx.Node) -> Any:
        if node not in interpreter.env:
            for operand in node.all_input_nodes:
                value(operand)
            interpreter.env[node] = interpreter.run_node(node)
        return interpreter.env[node]

    for _ in range(math.ceil(_PROBED_BYTES / example.numel())):
        interpreter.env = {nodes[0]: torch.empty_like(example).random_(256, generator=generator)}
        for node, tensors in found.items():
            tensors.append(value(node))
    return found


def _as_image(x: Tensor, axis: int) -> Tensor:
    """Give a tensor four axes, by adding or merging leading ones, and make ``axis`` of those the second."""
    x = x if x.dim() == 4 else x.reshape(-1, *(1, 1, 1, *x.shape)[-3:])
    return x if axis == 1 else x.permute(_CHANNELS_SECOND[axis])


def _fitted(images: list[Tensor], results: list[Tensor]) -> tuple[QuantizedTensor, Tensor] | None:
    """Return the weight and the bias of the 1 × 1 convolution that gives these results, if int8 can hold it."""
    x, y = (torch.cat(tensors).movedim(1, -1).flatten(0, 2).double() for tensors in (images, results))
    solution = torch.linalg.pinv(F.pad(x[:_PROBED_BYTES], (0, 1), value=1)) @ y[:_PROBED_BYTES]
    weight, bias = solution[:-1].T, solution[-1]
    peaks = weight.abs().amax(1)
    peaks = peaks.where(peaks > 1e-6 * peaks.max(), peaks.max())  # A constant channel still needs a scale.
    codes = torch.round(weight / peaks[:, None] * 127)
    if not ((x @ codes.T * peaks / 127 + bias - y).abs() < _TOLERANCE * peaks).all():
        return None
    kernel = codes.to(torch.int8)[:, :, None, None].contiguous()
    return QuantizedTensor("", kernel, (peaks / 127).float(), None, Groups(0), 8), bias.float()
