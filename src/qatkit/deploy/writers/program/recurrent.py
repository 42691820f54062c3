"""Recurrent layers as loops, which a converter would unroll. A cell that Python calls in a loop is rolled up too."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from qatkit.deploy.writers.program.coded import ConverterDialect
from qatkit.deploy.writers.program.markers import MARKED, ProgramMarkers, is_marker
from qatkit.deploy.writers.program.qdq_groups import NEXT_TO_NOTHING
from qatkit.formats.tensor import QuantizedTensor
from qatkit.recording.calls import CELLS, RECURRENT, TRACED_MOVES, op_name

aten = torch.ops.aten


class Matrix(NamedTuple):
    """``x @ values.T * scale + bias``. The values are int8 codes, or floats with a scale of 1."""

    values: Any
    scale: Any
    bias: Any


Loop = Callable[[str, list[Matrix], Tensor, list[Tensor], bool], Sequence[Tensor]]
"""Takes a kind, its matrices, an input with time first, the first state, and whether to go backward in time. Returns
the results of all steps, and then the last state."""


def step(kind: str, layers: list[Callable[[Any], Any]], x: Any, state: Sequence[Any]) -> list[Any]:
    """Return the next state, whose first part is the step's result. ``layers`` apply the matrices."""
    from_input, from_state = layers[0](x), layers[1](state[0])
    if kind == "lstm":
        admit, forget, new, show = (from_input + from_state).chunk(4, 1)
        memory = forget.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
        hidden = show.sigmoid() * memory.tanh()
        return [layers[2](hidden) if layers[2:] else hidden, memory]
    if kind == "gru":
        reset, update, new = zip(from_input.chunk(3, 1), from_state.chunk(3, 1), strict=True)
        candidate = (new[0] + (reset[0] + reset[1]).sigmoid() * new[1]).tanh()
        return [candidate + (update[0] + update[1]).sigmoid() * (state[0] - candidate)]
    total = from_input + from_state
    return [total.relu() if kind == "rnn_relu" else total.tanh()]


def scan(kind: str, matrices: list[Matrix], x: Tensor, state: list[Tensor], backward: bool) -> Sequence[Tensor]:
    """The ``Loop`` that is PyTorch's own op. The codes become floats once, before it."""
    count = len(state)

    def body(*given: Tensor) -> list[Tensor]:
        pairs = zip(given[count + 1 :: 2], given[count + 2 :: 2], strict=True)
        layers: list[Any] = [lambda x, w=weight, b=bias: torch.addmm(b, x, w) for weight, bias in pairs]
        after = step(kind, layers, given[count], given[:count])
        return [*after, after[0].clone()]

    floats = [part for values, scale, bias in matrices for part in (values.T.contiguous().float() * scale, bias)]
    # XNNPACK's converter fails on two transposes that cancel, unless an op that computes is beside them.
    x = (x + NEXT_TO_NOTHING).contiguous()
    x = x.flip(0) if backward else x
    if len(x) > 1 and isinstance(x.shape[1], int):
        first = [part.clone(memory_format=torch.contiguous_format) for part in state]  # It takes no tensor twice.
        *last, y = torch.ops.higher_order.scan(body, first, [x], tuple(floats))
    else:  # ExecuTorch's scan can't resize its state for a dynamic batch.
        last, results = state, []
        for frame in x:
            *last, result = body(*last, frame, *floats)
            results.append(result)
        y = torch.stack(results)
    return (y.flip(0) if backward else y) + NEXT_TO_NOTHING, *last


def roll_up(marked: fx.GraphModule, markers: ProgramMarkers, loop: Loop, dialect: ConverterDialect) -> None:
    """Replace the recurrent ops of a marked trace by functions that call ``loop``."""
    graph, roller = marked.graph, _Roller(markers, loop)
    varying = _descendants(*graph.find_nodes(op="placeholder"))
    for node in list(graph.nodes):
        if op_name(node) in RECURRENT and isinstance(node.args[3], bool) and varying.keys().isdisjoint(node.args[2]):
            roller.layer(node)
        elif op_name(node) in CELLS and node.users and varying.keys().isdisjoint(node.args[2:]):
            roller.cells(node)
    for node in graph.nodes:
        _join_at_once(node)
    if dialect.eager:
        _hide_grids(graph)


class _Roller:
    def __init__(self, markers: ProgramMarkers, loop: Loop) -> None:
        self.markers, self.loop = markers, loop

    def layer(self, node: Any) -> None:
        x, state, parameters, has_bias, depth, _, _, bidirectional, batch_first = node.args
        kind, directions, coded = op_name(node), 1 + bidirectional, self._coded(parameters)
        each = len(parameters) // (depth * directions)

        def recurrent_layer(x: Tensor, state: list[Tensor], floats: list[Any]) -> tuple[Tensor, ...]:
            given = [codes or tensor for codes, tensor in zip(coded, floats, strict=True)]
            x, lasts = x.transpose(0, 1) if batch_first else x, []
            for layer in range(depth):
                results = []
                for place in range(layer * directions, (layer + 1) * directions):
                    matrices = _matrices(given[place * each : (place + 1) * each], has_bias)
                    y, *last = self.loop(kind, matrices, x, [part[place] for part in state], bool(place % directions))
                    results.append(y)
                    lasts.append(last)
                x = torch.cat(results, 2) if bidirectional else results[0]
            return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*lasts, strict=True))

        node.target, node.args = recurrent_layer, (x, _listed(state), _floats(parameters))
        with node.graph.inserting_after(node):
            y = node.graph.call_function(operator.getitem, (node, 0))
        _show(y, parameters)

    def cells(self, first: Any) -> None:
        """Replace a cell, and those that continue its state. Each one's result becomes a slice of the loop's."""
        graph, kind, parameters = first.graph, op_name(first).removesuffix("_cell"), first.args[2:]
        later, chain, coded = _descendants(first), [first], self._coded(parameters)
        while (cell := self._next(chain[-1])) is not None and cell.args[0] not in later:
            chain.append(cell)
        inputs = [cell.args[0] for cell in chain]
        sequence, axis, backward = _sliced(inputs) or (inputs, 0, False)

        def recurrent_cells(x: Any, state: list[Tensor], floats: list[Any]) -> Sequence[Tensor]:
            given = [codes or tensor for codes, tensor in zip(coded, floats, strict=True)]
            steps = torch.stack(x) if isinstance(x, list) else x.movedim(axis, 0)
            return self.loop(
                kind, _matrices(given, any(part is not None for part in given[2:])), steps, state, backward
            )

        with graph.inserting_before(output := graph.output_node()):
            loop = graph.call_function(recurrent_cells, (sequence, _listed(first.args[1]), _floats(parameters)))
            results = graph.call_function(operator.getitem, (loop, 0))
        loop.meta["val"], results.meta["val"] = None, torch.empty(len(chain), device="meta")
        for node in later:  # The loop needs all its inputs, so whatever needs one of its results has to wait.
            if node is not output:
                output.prepend(node)
        for time, cell in enumerate(chain):
            own, (hidden, *memory) = cell.args[2:], _next_state(cell)
            for node in filter(None, memory):
                node.args = (loop, 2)
            if hidden is not None:
                hidden.target, hidden.args = aten.select.int, (results, 0, len(chain) - 1 - time if backward else time)
                _show(hidden, own)
            if hidden is not cell:
                graph.erase_node(cell)

    def _next(self, cell: Any) -> Any:
        """Return the call of the same cell that takes this one's state, unless another op needs an LSTM's memory."""
        hidden, *memory = state = _next_state(cell)
        for user in hidden.users if all(state) and all(len(node.users) == 1 for node in memory) else ():
            if user.target is cell.target and _listed(user.args[1]) == state and self._key(user) == self._key(cell):
                return user
        return None

    def _key(self, cell: Any) -> list[Any]:
        return [weight.name if (weight := self._weight(node)) else node for node in cell.args[2:]]

    def _weight(self, node: Any) -> QuantizedTensor | None:
        return self.markers.weights[node.args[2]] if is_marker(node, "weight") else None

    def _coded(self, parameters: Sequence[Any]) -> list[tuple[Tensor, Tensor] | None]:
        """Return the codes and the scales of each parameter that is quantized."""
        weights = map(self._weight, parameters)
        return [weight and (weight.codes, weight.scale.expand(len(weight.codes)).contiguous()) for weight in weights]


def _floats(parameters: Sequence[Any]) -> list[Any]:
    return [None if is_marker(node, "weight") else node for node in parameters]


def _listed(state: Any) -> list[Any]:
    return list(state) if isinstance(state, tuple | list) else [state]


def _matrices(parameters: list[Any], has_bias: bool) -> list[Matrix]:
    """They come as two weights, their biases, and a projection. A quantized weight is its codes and its scales."""
    biases, weights = parameters[2:4] * has_bias, [*parameters[:2], *parameters[2 + 2 * has_bias :]]
    found = []
    for place, weight in enumerate(weight for weight in weights if weight is not None):
        values, scale = weight if isinstance(weight, tuple) else (weight, torch.ones(len(weight)))
        bias = biases[place] if place < len(biases) else None
        found.append(Matrix(values, scale, torch.zeros(len(values)) if bias is None else bias))
    return found


def _show(result: fx.Node, parameters: Sequence[Any]) -> None:
    """Mark a result, so that verification compares it."""
    if weight := next((node for node in parameters if is_marker(node, "weight")), None):
        with result.graph.inserting_after(result):
            result.graph.call_function(MARKED, (result, "result", weight.args[2]))


def _descendants(*nodes: fx.Node) -> dict[fx.Node, None]:
    """Return these nodes and all that depend on them, in their order."""
    found: dict[fx.Node, None] = {}
    for node in nodes[0].graph.nodes if nodes else ():
        if node in nodes or any(operand in found for operand in node.all_input_nodes):
            found[node] = None
    return found


def _next_state(cell: Any) -> list[Any]:
    """Return the nodes that hold what a cell returns. One that nothing reads is None."""
    if op_name(cell) != "lstm_cell":
        return [cell]
    parts = {user.args[1]: user for user in cell.users}
    return [parts.get(0), parts.get(1)]


def _sliced(nodes: Sequence[Any]) -> tuple[fx.Node, int, bool] | None:
    """If these are all the slices of a tensor in their order, return it, the axis, and whether they go backward."""
    places = []
    for node in nodes:
        while op_name(node) in ("clone", "alias", "dropout"):
            node = node.args[0]
        if op_name(node) == "select":
            places.append(node.args)
        elif op_name(node) == "getitem" and op_name(node.args[0]) == "unbind":
            places.append((*(*node.args[0].args, 0)[:2], node.args[1]))
        else:
            return None
    whole, axis, start = places[0]
    times = range(len(nodes))[:: -1 if start else 1]
    is_all = str(whole.meta["val"].shape[axis]) == str(len(nodes)) and places == [(whole, axis, t) for t in times]
    return (whole, axis, bool(start)) if is_all else None


def _join_at_once(node: Any) -> None:
    """Where the results of all steps are stacked, take the tensor that they are slices of."""
    if op_name(node) not in ("stack", "cat"):
        return
    parts, place = node.args[0], node.args[1] if node.args[1:] else 0
    if op_name(node) == "cat":
        if not all(op_name(part) == "unsqueeze" and part.args[1] == place for part in parts):
            return
        parts = [part.args[0] for part in parts]
    if (found := _sliced(parts)) and op_name(found[0].args[0] if found[0].args else node) == "recurrent_cells":
        whole, _, backward = found

        def recurrent_results(y: Tensor) -> Tensor:
            return (y.flip(0) if backward else y).movedim(0, place)

        node.target, node.args = recurrent_results, (whole,)


def _hide_grids(graph: fx.Graph) -> None:
    """A converter would put all of a loop's results on the grid of a slice of them, for every op that takes them."""
    moved = set[fx.Node]()
    for node in list(graph.nodes):
        is_fed = not moved.isdisjoint(node.all_input_nodes)
        if op_name(node).startswith("recurrent_") or (is_fed and op_name(node) in TRACED_MOVES):
            moved.add(node)
        elif is_fed and is_marker(node, "activation"):
            with graph.inserting_before(node):
                hidden = graph.call_function(aten.add.Tensor, (node.args[0], NEXT_TO_NOTHING))
            hidden.meta["val"] = node.meta["val"]
            node.update_arg(0, hidden)
