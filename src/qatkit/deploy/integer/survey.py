"""A rehearsal that also finds the float tensors which the integers replace."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from qatkit.deploy.rehearsal import Rehearsal
from qatkit.deploy.script import Layer, Script
from qatkit.kernels import Grid
from qatkit.plan import Site
from qatkit.recording.calls import READS_FIRST, READS_VALUES, ROLES, Call, operands_of, tensors_in
from qatkit.recording.frames import Frame, ScopedForward
from qatkit.run.engine import Engine

_NEEDS_VALUES = READS_VALUES | {"index"}


class Use(NamedTuple):
    """One use of a quantized weight, and the ids of the parameters and buffers that it is computed from."""

    layer: Layer
    quantizer: str
    sources: frozenset[int]


class Survey(Rehearsal):
    """Follows each parameter and buffer until a layer freezes it, or until it has a part in an activation.

    Attributes:
        frozen: the ids of the stored tensors that went into integers.
        needed: the ids of those whose float values something reads.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine, Script())
        self.uses: list[Use] = []
        self.frozen: set[int] = set()
        self.needed: set[int] = set()
        self.sources, self.normalized = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self.taken: list[Tensor] = []
        for tensor in (*self.root.parameters(), *self.root.buffers()):
            self.sources[tensor] = frozenset({id(tensor)})

    def sources_of(self, value: Any) -> frozenset[int]:
        return frozenset().union(*(self.sources.get(tensor, ()) for tensor in tensors_in(value)))

    def run_outermost(self, forward: ScopedForward, args: Any, kwargs: dict[str, Any]) -> Any:
        result = super().run_outermost(forward, args, kwargs)
        self.needed |= self.sources_of(result)
        return result

    def run_op(self, frame: Frame, func: Any, kind: str, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = operands_of(args, kwargs)[: 1 if kind in READS_FIRST else None]
        self.taken = []
        result = super().run_op(frame, func, kind, args, kwargs)
        self.frozen |= self.sources_of(self.taken)
        for tensor in self.taken:
            del operands[next(index for index, operand in enumerate(operands) if operand is tensor)]
        read, outputs = self.sources_of(operands), list(tensors_in(result))
        if self.taken or Call(func, kind, args, kwargs).is_in_place() or (kind in _NEEDS_VALUES and not outputs):
            self.needed |= read
        else:
            for tensor in outputs:
                self.sources[tensor] = read | self.sources_of(tensor)
        return result

    def compute(self, site: Site, call: Call, grids: dict[int, Grid | None]) -> Any:
        if site.folded and call.operands()[0] in self.normalized:
            self.taken += call.operands()[1:]
        return super().compute(site, call, grids)

    def weighted(self, site: Site, call: Call, input_grid: Grid | None) -> Any:
        if site.kind not in ROLES:
            return super().weighted(site, call, input_grid)
        weight, bias = call.get(ROLES[site.kind].weight), call.get(ROLES[site.kind].bias)
        before = len(self.script.layers)
        result = super().weighted(site, call, input_grid)
        for layer in self.script.layers[before:]:
            self._take(layer, site.weight, weight)
            if layer.own_bias and bias is not None:
                self.taken.append(bias)
            if site.fold is not None:
                self.normalized[result] = True
        return result

    def recurrent_weight(self, site: Site, name: str, weight: Tensor) -> Tensor:
        before = len(self.script.layers)
        result = super().recurrent_weight(site, name, weight)
        for layer in self.script.layers[before:]:
            self._take(layer, name, weight)
        return result

    def _take(self, layer: Layer, quantizer: str, weight: Tensor) -> None:
        self.uses.append(Use(layer, quantizer, self.sources_of(weight)))
        self.taken.append(weight)
