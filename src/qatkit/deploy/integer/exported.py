"""The handler of a converted model under ``torch.export``: float ops between standard quantize and dequantize ops."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit.deploy.integer.storage import IntegerStore
from qatkit.deploy.writers import standard_ops
from qatkit.deploy.writers.standard_ops import AffineArguments, StandardWeight
from qatkit.kernels import reference
from qatkit.kernels.grid import fits_a_byte
from qatkit.plan import Site
from qatkit.quantizers.quantizer import Clip, Quantizer
from qatkit.recording.calls import ROLES, Call
from qatkit.run.engine import child_name
from qatkit.run.runner import Grids, Handler, OnGrid, Runner, Write, clamp
from qatkit.run.simulation import replace_weights
from qatkit.support.errors import QuantizationError

_CODES = "codes"


class ExportConstants(NamedTuple):
    """The constants that those ops take as Python numbers, which a trace can't read from tensors.

    Attributes:
        grids: by quantizer, each static grid that they can express.
        weights: by key, the scale and the zero point of each weight that has only one.
        biases: by key, in float. A backend takes no bias that the graph computes.
        zeros: by key, the zero points of each weight that is symmetric per channel, which XNNPACK wants as tensors.
    """

    grids: Mapping[str, AffineArguments | None]
    weights: Mapping[str, tuple[float, int] | None]
    biases: Mapping[str, Tensor | None]
    zeros: Mapping[str, Tensor]

    @classmethod
    def of(cls, quantizers: list[Quantizer], integers: IntegerStore) -> "ExportConstants":
        with torch.no_grad():
            grids = {
                q.name: AffineArguments.of(q.stored_grid()) for q in quantizers if q.has_range() and not q.scale.is_meta
            }
        biases = {
            key: None if (values := bias.dequantized()) is None else values.clone()
            for key, bias in integers.biases.items()
        }
        whole = {key: w for key, w in integers.weights.items() if w.settings["groups"][0] is None}
        numbers = {key: (float(w.scale), 0 if w.zero_point is None else int(w.zero_point)) for key, w in whole.items()}
        zeros = {
            key: torch.zeros_like(w.scale, dtype=torch.int64)
            for key, w in integers.weights.items()
            if w.zero_point is None and w.scale.dim() == 1 and w.settings["type"] == "int" and w.settings["bits"] <= 8
        }
        return cls(grids, numbers, biases, zeros)


class ExportHandler(Handler):
    """Gives every op a dequantize op of its own, and runs none in place, since backends match no other pattern."""

    requantizes = True

    def __init__(self, integers: IntegerStore, numbers: ExportConstants) -> None:
        self.integers, self.numbers = integers, numbers

    def forward(self, run: Runner, call: Callable[[], Any]) -> Any:
        if run.training:
            raise QuantizationError("a converted model is exported in eval mode; call eval() on it")
        return call()

    def op(self, run: Runner, call: Call) -> Any:
        x = next(iter(call.operands()), None)
        if x is not None and call.kind == "max_pool" and (coded := run.recall(x, _CODES)):
            call.map_operands(lambda *_: coded[1].dequantize(coded[0]))
        if x is None or call.kind not in ("add", "sub", "mul") or not call.is_in_place():
            return run.dispatch(call)
        call.func = getattr(torch, call.kind)
        y = run.dispatch(call)
        return self._written(run, x, y.to(x.dtype) if y.dtype != x.dtype else y)

    def _written(self, run: Runner, x: Tensor, y: Tensor) -> Tensor:
        """Copy ``y`` into ``x`` for an op that worked in place. The trace drops the copy unless something reads it."""
        run.remember(x.copy_(y), _CODES, run.recall(y, _CODES) or (y, None))
        return x

    def activation(self, run: Runner, quantizer: Quantizer, x: Tensor, clip: Clip, write: Write) -> OnGrid:
        if not quantizer.rounds:
            return OnGrid(clamp(x, clip, write))
        held, lies_on = run.recall(x, _CODES) or (x, None)
        if (grid := self.numbers.grids.get(quantizer.name)) is None:
            y = self._other(quantizer, clamp(held if lies_on is None else lies_on.dequantize(held), clip, "never"))
        else:
            if lies_on != grid or clip is not None:
                held = grid.quantize(held if lies_on is None else lies_on.dequantize(held), clip)
            run.remember(y := grid.dequantize(held), _CODES, (held, grid))
        return OnGrid(self._written(run, x, y) if write == "must" else y)

    def _other(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        """Quantize per token or, with plain arithmetic, in a format that has no standard op."""
        if quantizer.format.granularity != "token":
            grid = quantizer.stored_grid() if quantizer.keeps_range else quantizer.covering(x.amin(), x.amax())
            return reference.quantize(x, grid).values
        if (quantizer.qmin, quantizer.qmax) == (0, 255):
            return standard_ops.per_token(x, None)
        grid = quantizer.covering(x.amin(-1, keepdim=True), x.amax(-1, keepdim=True))
        return standard_ops.per_token(x, grid) if fits_a_byte(grid) else reference.quantize(x, grid).values

    def compute(self, run: Runner, site: Site, call: Call, grids: Grids) -> Any:
        if any(site.weights) and site.kind not in ROLES:
            replace_weights(run, site, call, lambda quantizer, _: self._weight(site, quantizer.name))
        if site.kind not in ROLES or not any(site.weights) or (site.name, site.weight) not in self.integers.keys:
            return call.run()
        weight, key = self._weight(site, site.weight), child_name(site.name)
        bias = self.numbers.biases.get(key, call.get(ROLES[site.kind].bias))
        result = standard_ops.run_layer(call, weight, bias, own_bias=key in self.numbers.biases)
        if site.fold is not None:
            run.folded[id(result)] = result
        return result

    def _weight(self, site: Site, quantizer: str) -> Tensor:
        stored = self.integers.weights[key := self.integers.keys[site.name, quantizer]].unpacked()
        signed = stored.zero_point is None
        if stored.is_integer and stored.bits < 8:
            stored = stored._replace(codes=stored.codes.to(torch.int8 if signed else torch.uint8))
        stored = stored._replace(zero_point=self.numbers.zeros.get(key, stored.zero_point))
        return StandardWeight(stored, self.numbers.weights.get(key), signed).dequantize()
