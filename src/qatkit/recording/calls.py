"""One intercepted PyTorch call: its kind, its tensor operands, and the roles of a weighted op's arguments."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from qatkit.support.torch_internals import constant_result

_ALIASES = {
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), "conv"),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), "conv_transpose"),
    **dict.fromkeys(("mm", "bmm"), "matmul"),
    **dict.fromkeys(("iadd", "radd"), "add"),
    **dict.fromkeys(("isub", "rsub", "subtract"), "sub"),
    **dict.fromkeys(("imul", "rmul", "multiply"), "mul"),
    **dict.fromkeys(("truediv", "itruediv", "idiv", "divide", "true_divide"), "div"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    **{f"{form}avg_pool{n}d": "avg_pool" for form in ("", "adaptive_") for n in (1, 2, 3)},
    **{f"{form}max_pool{n}d": "max_pool" for form in ("", "adaptive_") for n in (1, 2, 3)},
    **{f"dropout{n}d": "dropout" for n in (1, 2, 3)},
    "clip": "clamp",
}
_IN_PLACE = frozenset({"__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__", "__setitem__"})
_TAKES_INPLACE = frozenset({"relu", "relu6", "hardtanh", "silu", "hardswish", "hardsigmoid", "leaky_relu"})

ARITHMETIC = frozenset({"add", "sub", "mul", "div", "pow"})
RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
CELLS = frozenset({"lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"})
# The results of these hold the values of their first operand: all of them, or some.
REARRANGES = frozenset({
    "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose", "t", "T", "movedim",
    "contiguous", "clone", "dropout", "channel_shuffle", "pixel_shuffle", "pixel_unshuffle", "view_as", "reshape_as",
    "mT", "swapaxes", "moveaxis",
})  # fmt: skip
SELECTS = frozenset({"max_pool", "getitem", "chunk", "split", "narrow", "select", "unbind"})
# The same, as ``op_name`` gives them for a trace. Rounding before one of them is the same as rounding after it.
TRACED_MOVES = REARRANGES | SELECTS | {
    "_unsafe_view", "alias", "detach", "slice", "split_with_sizes", "cat", "stack", "flip", "index", "index_select",
    "expand", "repeat", "pad", "constant_pad_nd", "max_pool2d", "upsample_nearest2d",
}  # fmt: skip
# These hand a tensor's values to Python.
READS_VALUES = frozenset({"item", "bool", "float", "int", "tolist", "numpy", "array", "equal", "allclose"})
# These take only a type or a shape from all their tensors but the first.
READS_FIRST = frozenset({"type_as", "to", "view_as", "expand_as", "reshape_as"})


class Argument(NamedTuple):
    position: int
    names: tuple[str, ...]


class Roles(NamedTuple):
    """Where a weighted op takes its data, its weight and its bias."""

    input: Argument
    weight: Argument
    bias: Argument | None = None


_LAYER = Roles(Argument(0, ("input",)), Argument(1, ("weight",)), Argument(2, ("bias",)))
ROLES = {
    "conv": _LAYER,
    "conv_transpose": _LAYER,
    "linear": _LAYER,
    "embedding": _LAYER._replace(bias=None),
    "matmul": Roles(Argument(0, ("input",)), Argument(1, ("other", "mat2"))),
    "addmm": Roles(Argument(1, ("mat1",)), Argument(2, ("mat2",)), Argument(0, ("input",))),
}
STACK = "stack_of_weights"
"""The kind of a pseudo-op: reading a 3-D parameter that holds a matrix for each expert (see ``passes/stacks.py``)."""
WEIGHTED = frozenset({*ROLES, *RECURRENT, *CELLS, STACK})

ATTENTION = "scaled_dot_product_attention"
ATTENTION_MASK = Argument(3, ("attn_mask",))


def output_axis(kind: str) -> int:
    """Return the axis of a weighted op's weight that counts output channels."""
    return int(kind in ("conv_transpose", "matmul", "addmm"))


@constant_result
def kind_of(func: Any) -> str:
    """Return one name for all the spellings of an op: ``torch.add``, ``+`` and ``add_`` are all ``"add"``."""
    name = getattr(func, "__name__", "")
    if name == "__get__":  # A property, such as Tensor.T.
        name = getattr(func.__self__, "__name__", "")
    name = name.strip("_")
    return _ALIASES.get(name, name)


def op_name(node: Any) -> str:
    """Return ATen's name for the op of a node in a trace, such as ``"add"``, or "" if it calls none."""
    return getattr(node.target, "__name__", "").partition(".")[0]


@constant_result
def _works_in_place(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in nested sequences, mappings and dataclasses, in order."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from tensors_in(item)
    elif hasattr(type(value), "get_text_config"):
        return  # A config of transformers has none, and raises when asked for a size that differs among its layers.
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from tensors_in(getattr(value, field.name, None))


def operands_of(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors among an op's arguments, and in those that are lists."""
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


class Call:
    """A call that has not run yet, with arguments that can be replaced."""

    def __init__(self, func: Any, kind: str, args: Any, kwargs: dict[str, Any]) -> None:
        self.func, self.kind, self.args, self.kwargs = func, kind, list(args), dict(kwargs)

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def get(self, argument: Argument | None, default: Any = None) -> Any:
        if argument is None:
            return default
        if argument.position < len(self.args):
            return self.args[argument.position]
        for name in argument.names:
            if name in self.kwargs:
                return self.kwargs[name]
        return default

    def option(self, position: int, name: str, default: Any = None) -> Any:
        return self.get(Argument(position, (name,)), default)

    def set(self, argument: Argument, value: Any) -> None:
        if argument.position < len(self.args):
            self.args[argument.position] = value
        else:
            given = [name for name in argument.names if name in self.kwargs]
            self.kwargs[(given or argument.names)[0]] = value

    def run_on(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        """Run a weighted op on other operands."""
        other = Call(self.func, self.kind, self.args, self.kwargs)
        for role, value in zip(ROLES[self.kind], (x, weight, bias), strict=True):
            if role is not None:
                other.set(role, value)
        return other.run()

    def operands(self) -> list[Tensor]:
        return operands_of(self.args, self.kwargs)

    def map_operands(self, function: Callable[[int, Tensor], Tensor]) -> None:
        """Replace each tensor operand by ``function(index, operand)``."""
        count = [0]

        def one(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            count[0] += 1
            return function(count[0] - 1, value)

        def visit(value: Any) -> Any:
            if isinstance(value, tuple | list) and any(isinstance(item, Tensor) for item in value):
                items = [one(item) for item in value]
                return tuple(items) if isinstance(value, tuple) else items
            return one(value)

        self.args = [visit(value) for value in self.args]
        self.kwargs = {name: visit(value) for name, value in self.kwargs.items()}

    def weights(self) -> list[Tensor]:
        """Return the operands in the places where this kind of op takes weights."""
        if self.kind in RECURRENT:
            # The list comes one place later for a packed sequence.
            flat = self.args[2] if isinstance(self.args[3], bool) else self.args[3]
            return [tensor for tensor in flat if tensor.dim() == 2]
        if self.kind == STACK:
            return self.args[:1]
        if self.kind in CELLS:
            return self.args[2:4]
        weight = self.get(ROLES[self.kind].weight) if self.kind in ROLES else None
        return [weight] if isinstance(weight, Tensor) else []

    def is_in_place(self) -> bool:
        """Whether the op overwrites its first operand."""
        if _works_in_place(self.func):
            return True
        return bool(self.kwargs.get("inplace")) or (
            len(self.args) > 1 and self.kind in _TAKES_INPLACE and self.args[-1] is True
        )

    def clip(self) -> tuple[float, float] | None:
        """Return the interval that the op clamps to, if it is a ReLU or one of its bounded forms."""
        if self.kind == "relu":
            return 0.0, math.inf
        if self.kind == "relu6":
            return 0.0, 6.0
        if self.kind == "clamp" and len(self.operands()) == 1:
            low, high = self.option(1, "min"), self.option(2, "max")
            is_fixed = all(end is None or isinstance(end, int | float) for end in (low, high))
            ends = -math.inf if low is None else low, math.inf if high is None else high
            return (float(ends[0]), float(ends[1])) if is_fixed and ends[0] < ends[1] else None
        if self.kind == "hardtanh":
            return float(self.option(1, "min_val", -1.0)), float(self.option(2, "max_val", 1.0))
        return None
