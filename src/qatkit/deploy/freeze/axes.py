"""What a trace has assumed about the sizes of its inputs, and the sizes at which that does not hold."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit.support.torch_internals import size_formula, size_function, size_guards

Axis = tuple[int, int]
"""The index of an input, and one of its axes."""
Shapes = list[tuple[int, ...]]

CONSTANT = "forward takes its size for a constant, as len(x) does and x.shape[0] does not"
DECIDED = f"a weight or another input decides its size, or {CONSTANT}"
EMPTY = "it is empty in the example, and a trace takes a size of 0 for a constant"

_SCANNED, _DOUBLINGS = 1024, 24
# A trace leaves these out at the sizes at which they change nothing.
_MAY_DO_NOTHING = ("aten.alias.", "aten.contiguous.", "aten.slice.")


class Group(NamedTuple):
    """Dynamic axes that change together, their size now, and the symbols that the trace has for that."""

    axes: frozenset[Axis]
    size: int
    symbols: frozenset[str]


class Traced:
    """One trace, on tensors that stand for ``inputs``.

    Attributes:
        fits: whether it takes ``inputs``, if it was made at other sizes.
        retrace: traces the model on other tensors.
    """

    def __init__(self, program: Any, inputs: Sequence[Tensor], retrace: Callable[[list[Tensor]], "Traced"]) -> None:
        nodes, names = list(program.graph.nodes), program.graph_signature.user_inputs
        self.shapes, self.retrace, self.program = [tuple(x.shape) for x in inputs], retrace, program
        fakes = [node.meta["val"] for node in nodes if node.op == "placeholder" and node.name in names]
        sizes = {(i, axis): size for i, fake in enumerate(fakes) for axis, size in enumerate(fake.shape)}
        dynamic = {axis: s for axis, s in sizes.items() if isinstance(s, torch.SymInt) and size_formula(s).free_symbols}
        self.fits = all(axis in dynamic or int(size) == self.size(axis) for axis, size in sizes.items())
        self.symbols = {axis: set(map(str, size_formula(size).free_symbols)) for axis, size in dynamic.items()}
        self.formulas = {axis: size_function(size_formula(size)) for axis, size in dynamic.items()}
        self.bare = {str(size_formula(size)): axis for axis, size in dynamic.items() if size_formula(size).is_symbol}
        self.values = self.values_at(self.shapes)
        guards = {guard for size in list(dynamic.values())[:1] for guard in size_guards(size)}
        known = sorted((g for g in guards if set(map(str, g.free_symbols)) <= self.values.keys()), key=str)
        self.guards = [holds for holds in map(size_function, known) if _holds(holds, self.values)]
        self.constants = {abs(int(atom)) for guard in known for atom in guard.atoms() if atom.is_Integer}

    def size(self, axis: Axis) -> int:
        return self.shapes[axis[0]][axis[1]]

    def values_at(self, shapes: Shapes) -> dict[str, int]:
        values = {name: shapes[i][axis] for name, (i, axis) in self.bare.items()}
        for (i, axis), formula in self.formulas.items():  # A symbol may appear only in a formula, such as 2 * s.
            if unknown := self.symbols[i, axis] - values.keys():
                tries = (dict.fromkeys(unknown, n) | values for n in range(shapes[i][axis] + _SCANNED))
                values = next((v for v in tries if formula(v) == shapes[i][axis]), dict.fromkeys(unknown, 2) | values)
        return values

    def groups(self, *, tied: bool = True) -> list[Group]:
        """Return the axes by symbol. If ``tied``, those in one place and of one size go together, as ids and masks."""
        found: dict[Any, set[str]] = {}
        for name, value in self.values.items():
            place = min(axis for (_, axis), names in self.symbols.items() if name in names)
            found.setdefault((place, value) if tied else name, set()).add(name)
        return [
            Group(
                frozenset(axis for axis, own in self.symbols.items() if own & names),
                self.values[min(names)],
                frozenset(names),
            )
            for names in found.values()
        ]

    def shapes_at(self, group: Group, size: int) -> Shapes:
        values = self.values | dict.fromkeys(group.symbols, size)
        return [
            tuple(int(self.formulas[i, axis](values)) if (i, axis) in group.axes else n for axis, n in enumerate(shape))
            for i, shape in enumerate(self.shapes)
        ]

    def breaking(self, group: Group) -> Iterator[int]:
        """Yield for each guard a size that breaks it: the nearest of those that break the fewest others."""
        sizes = {*range(1, _SCANNED), *(group.size * 2**power for power in range(_DOUBLINGS))}
        sizes |= {n + step for n, step in itertools.product((group.size, *self.constants), (-1, 0, 1))}
        broken = {}
        for size in sorted(n for n in sizes if 0 < n <= group.size * 2**_DOUBLINGS):
            values = self.values | dict.fromkeys(group.symbols, size)
            broken[size] = [guard for guard in self.guards if not _holds(guard, values)]
        for guard in self.guards:
            if found := [size for size, guards in broken.items() if guard in guards]:
                yield min(found, key=lambda size: (len(broken[size]), abs(size - group.size)))

    def ops_at(self, shapes: Shapes) -> list[int]:
        """Describe what the program computes at these sizes. Two that took the same branches give equal lists."""
        values, described = self.values_at(shapes), dict[Any, Any]()

        @functools.cache
        def evaluated(formula: Any) -> int | None:
            return size_function(formula)(values) if set(map(str, formula.free_symbols)) <= values.keys() else None

        def number(size: Any) -> Any:
            return evaluated(size_formula(size)) if isinstance(size, torch.SymInt) else size

        ops = [hash(str(t.flatten()[:16].tolist())) for t in self.program.constants.values() if type(t) is Tensor]
        for node in self.program.graph.nodes:
            result, arguments = node.meta.get("val"), torch.fx.node.map_arg((node.args, node.kwargs), described.get)
            if isinstance(result, int | torch.SymInt):
                described[node] = number(result)
                continue
            shape = tuple(map(number, result.shape)) if isinstance(result, Tensor) else None
            if str(node.target).startswith(_MAY_DO_NOTHING) and arguments[0][0][1] == shape:
                described[node] = arguments[0][0]
            else:
                described[node] = hash((str(node.target), str(arguments))), shape
                ops += [hash(described[node])] * (shape is not None or node.op == "output")
        return ops


def _holds(guard: Callable[[dict[str, int]], Any], values: dict[str, int]) -> bool:
    try:
        return bool(guard(values))
    except (ArithmeticError, ValueError):
        return False
