"""A handler that shows callbacks the tensors at each site, in the float model or in the quantized one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from qatkit.kernels import Grid
from qatkit.plan import Site
from qatkit.quantizers.quantizer import Clip, Quantizer
from qatkit.recording.calls import Call
from qatkit.run.runner import FLOAT, Grids, Handler, OnGrid, Runner, Write


@dataclass
class Observe(Handler):
    """Computes what ``inner`` does, and calls back on the way.

    Attributes:
        on_activation: gets each quantizer with its result and the ReLU that it absorbed. In the float model it gets
            a tensor once, however many ops take it, and without the rows that are padding.
        on_site: gets each site with its call and its input's grid, just before the op runs.
        on_unplanned: gets the name of each weighted op without a site, in place of a warning.
    """

    inner: Handler = FLOAT
    on_activation: Callable[[Quantizer, OnGrid, Clip], None] = lambda *_: None
    on_site: Callable[[Site, Call, Grid | None], None] = lambda *_: None
    on_unplanned: Callable[[str], None] | None = None
    op: Callable[[Runner, Call], Any] | None = None

    def __post_init__(self) -> None:
        self.requantizes = self.inner.requantizes

    def forward(self, run: Runner, call: Callable[[], Any]) -> Any:
        return self.inner.forward(run, call)

    def activation(self, run: Runner, quantizer: Quantizer, x: Tensor, clip: Clip, write: Write) -> OnGrid:
        result = self.inner.activation(run, quantizer, x, clip, write)
        if self.inner is FLOAT:
            shown = x if clip is None else result.values
            if run.recall(shown, quantizer.name):
                return result
            run.remember(shown, quantizer.name, True)
            if (real := run.real_rows(quantizer, x)) is not None:
                self.on_activation(quantizer, OnGrid(result.values[real]), clip)
                return result
        self.on_activation(quantizer, result, clip)
        return result

    def compute(self, run: Runner, site: Site, call: Call, grids: Grids) -> Any:
        self.on_site(site, call, next(iter(grids.values()), None))
        return self.inner.compute(run, site, call, grids)

    def unplanned(self, run: Runner, name: str) -> None:
        if self.on_unplanned is None:
            super().unplanned(run, name)
        else:
            self.on_unplanned(name)
