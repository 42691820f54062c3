"""Rebuilding a marked graph so that each integer op is one Q/DQ group: its own DQ on every input, the op, and a Q.

That includes the ops that only move values, which training has no need to quantize again. What depends on no input is
computed on the way.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from qatkit.deploy.writers.program.coded import Coded, ConverterDialect, FxBuilder, Weight
from qatkit.deploy.writers.program.markers import MARKED, ProgramMarkers, is_marker
from qatkit.deploy.writers.program.substitutes import SUBSTITUTES, QdqGroup
from qatkit.deploy.writers.standard_ops import AffineArguments
from qatkit.recording.calls import op_name

aten = torch.ops.aten

NEXT_TO_NOTHING = 1e-30
_MOVES = frozenset({
    "view", "_unsafe_view", "permute", "transpose", "t", "squeeze", "unsqueeze", "slice", "select", "split",
    "split_with_sizes", "unbind", "max_pool1d", "max_pool2d", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle",
    "upsample_nearest2d", "pad", "constant_pad_nd",
})  # fmt: skip
_LAYERS = ("conv", "linear", "addmm", "matmul")


def rebuilt(
    marked: fx.GraphModule, markers: ProgramMarkers, dialect: ConverterDialect, *, tapped: bool
) -> tuple[fx.GraphModule, dict[int, int]]:
    """Return the new graph and, by the index of a use, the place of its values among that graph's results.

    The model's outputs come first. Only a ``tapped`` graph has further results.
    """
    rebuilder = _Rebuilder(marked, markers, dialect)
    with torch.no_grad():
        results = list(rebuilder.run(enable_io_processing=False))
    places, taps = {id(value): place for place, value in enumerate(results)}, {}
    for index, value in rebuilder.shown.items() if tapped else ():
        taps[index] = places.setdefault(id(value), len(results))
        results += [value] * (taps[index] == len(results))
    return rebuilder.build.module(results), taps


class _Rebuilder(fx.Interpreter):
    """``shown`` has, by the index of a use, its value in the new graph."""

    def __init__(self, marked: fx.GraphModule, markers: ProgramMarkers, dialect: ConverterDialect) -> None:
        super().__init__(marked)
        self.markers, self.dialect, self.build = markers, dialect, (dialect.builder or FxBuilder)(dialect)
        self.grids: dict[int, Any] = {
            i: AffineArguments.of(use.grid) for i, use in markers.activations.items() if use.constant
        }
        self.shown: dict[int, Any] = {}

    def run_node(self, node: Any) -> Any:
        if node.op == "placeholder":
            return fx.Proxy(self.build.graph.placeholder(f"input{len(self.build.graph.nodes)}"), self.build.tracer)
        if node.op != "call_function":
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        name = op_name(node)
        if node.target is MARKED:
            return self.marker(*args)
        if name.startswith(("_assert", "sym_constrain")):
            return None
        given: list[Any] = []
        fx.node.map_aggregate((args, kwargs), given.append)
        is_known = node.target is operator.getitem and not isinstance(args[0], fx.Proxy)
        if is_known or not any(isinstance(value, fx.Proxy | Coded | Weight) for value in given):
            return node.target(*args, **kwargs)
        if name in ("clone", "alias", "detach") or (name in ("copy", "_to_copy") and _changes_nothing(node)):
            return args[name == "copy"]
        if name == "embedding" and isinstance(args[0], Weight):
            return self.build.lookup(_value(node).shape, args[0].tensor, args[1])
        if name == "linear" and isinstance(args[1], Weight) and self.is_per_token(node.args[0]):
            return self.build.linear_per_token(_value(node).shape, *args, **kwargs)
        # Without its clone, a tensor may not be one that can be viewed.
        op = aten.reshape.default if name in ("view", "_unsafe_view") and isinstance(args[1], list) else node.target
        if isinstance(args[0], Coded) and (result := self.on_codes(node, name, op, args, kwargs)) is not None:
            return result
        is_planned = self.index_after(node) is not None and not any(isinstance(value, fx.Proxy) for value in given)
        is_float_layer = name.startswith(_LAYERS) and any(isinstance(value, Tensor) for value in args[1:2])
        if self.dialect.eager and (is_float_layer or (name in self.dialect.eager and not is_planned)):
            return self.kept_in_float(op, args, kwargs)
        if name in ("add", "sub", "mul"):
            args = tuple(self.with_rank(value, _value(node).dim()) for value in args)
        return self.build.call(op, *args, **kwargs)

    def marker(self, x: Any, role: str, index: int) -> Any:
        if role == "weight":
            return Weight(self.markers.weights[index])
        result = x
        if role == "activation":
            if (grid := self.grids.get(index)) is None:
                return self.build.per_token(x)
            clip, is_there = self.markers.activations[index].clip, isinstance(x, Coded) and x.grid == grid
            result = x if is_there and (clip is None or x.clip == clip) else self.build.coded(x, grid, clip)
        if not isinstance(result, Coded) or result.values is None:
            self.shown[index] = result
        return result

    def on_codes(self, node: Any, name: str, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return what an op on a quantized tensor becomes, or None if it stays as it is."""
        x, value = args[0], _value(node)
        fills = "pad" in name and any(isinstance(number, int | float) and number for number in args[2:])
        if name in _MOVES - self.dialect.float_moves and not fills and op is not aten.view.dtype:
            result = self.build.call(op, *args, **kwargs)
            if isinstance(value, Tensor):
                return self.build.coded(result, x.grid)
            return [self.build.coded(result[index], x.grid) for index in range(len(value))]
        end = node if isinstance(value, Tensor) else next(iter(node.users), node)
        if name not in self.dialect.substitutes or (index := self.index_after(end)) is None:
            return None
        weight = next((value.tensor for value in args if isinstance(value, Weight)), None)
        shapes, clip = (_value(node.args[0]).shape, _value(end).shape), self.markers.activations[index].clip
        return SUBSTITUTES[name](QdqGroup(self.build, *shapes, self.grids[index], clip, weight), *args, **kwargs)

    def is_per_token(self, node: Any) -> bool:
        return is_marker(node, "activation") and node.args[2] not in self.grids

    def index_after(self, node: Any) -> int | None:
        """Return the static activation that a result becomes, if nothing else reads it."""
        users = [user for user in node.users if not (user.target is aten.copy.default and user.args[0] is node)]
        is_only = len(users) == 1 and is_marker(users[0], "activation")
        return users[0].args[2] if is_only and users[0].args[2] in self.grids else None

    def kept_in_float(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Hide the grids on both sides from the converter, behind sums that change only zero, and that by nothing."""

        def hidden(value: Any) -> Any:
            return self.build.call(aten.add.Tensor, value, NEXT_TO_NOTHING) if isinstance(value, Coded) else value

        result = self.build.call(op, *fx.node.map_aggregate(args, hidden), **kwargs)
        blends = str(op).split(".")[1].endswith(("pool2d", "linear2d"))
        return aten.add.Tensor(result, NEXT_TO_NOTHING) if blends else result

    def with_rank(self, value: Any, rank: int) -> Any:
        """A constant with fewer axes would keep a converter from moving the channels last."""
        if not isinstance(value, Coded) or value.values is None:
            return value
        return self.build.coded(value.values[(None,) * (rank - value.values.dim())], value.grid)


def _value(node: Any) -> Any:
    return node.meta["val"]


def _changes_nothing(node: fx.Node) -> bool:
    source, result = _value(node.args[node.target is aten.copy.default]), _value(node)
    return source.dtype == result.dtype and str(source.shape) == str(result.shape)
