"""What a forward has to settle first, for all ranks to quantize alike whichever branches they take."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from qatkit.collectives import Ranks
from qatkit.kernels import Grid
from qatkit.quantizers.quantizer import Quantizer
from qatkit.quantizers.shards import Spread, extremes
from qatkit.run import folding
from qatkit.sharding import whole

if TYPE_CHECKING:
    from qatkit.run.engine import Engine


@torch.no_grad()
def start_learned_weights(engine: "Engine") -> None:
    """Start every learned weight's range now. DDP would overwrite one that only another rank has reached."""
    if all(quantizer._ready for quantizer in engine.learned_weights):
        return
    stored = dict(engine.root.named_parameters())
    for site in engine.plan.sites():
        for quantizer in (engine.quantizers[name] for name in site.weights if name in stored):
            if quantizer._learned is None or quantizer._has_range():
                continue
            weight = folding.as_quantized(engine.root, site, quantizer, whole(stored[quantizer.name].detach()))
            if weight.shape == quantizer._size:
                quantizer._start_from(weight)


def share_weight_extremes(engine: "Engine") -> None:
    """Find the extremes of all tensor-parallel weights together, which spares a collective for each."""
    stored = dict(engine.root.named_parameters())
    by_mesh: dict[Any, list[Quantizer]] = defaultdict(list)
    for name, quantizer in engine.quantizers.items():
        if quantizer._spread is not None:
            mesh, weight = quantizer._spread.mesh, stored.get(name)
            # Under FSDP too, the parameter is cut more finely now than when it is used.
            if quantizer._follows and getattr(weight, "device_mesh", None) == mesh:
                by_mesh[mesh].append(quantizer)
    for mesh, quantizers in by_mesh.items():
        found = extremes([(stored[quantizer.name], quantizer._groups) for quantizer in quantizers])
        for quantizer, ends in zip(quantizers, found, strict=True):
            quantizer._spread = Spread(mesh, stored[quantizer.name], ends)


def forget_weight_extremes(engine: "Engine") -> None:
    for quantizer in engine.quantizers.values():
        quantizer._spread = quantizer._spread and Spread(quantizer._spread.mesh)


def averaged_over(mesh: Any, grid: Grid) -> Grid:
    """Return ``grid`` with its gradient averaged over a tensor-parallel mesh.

    A plain tensor does not say whether it is one rank's part or the whole. The mean is exact for the whole, is the
    gradient up to a constant for a part, and keeps the ranks equal in both cases.
    """

    def averaged(x: Tensor) -> Tensor:
        for ranks in (Ranks(mesh.get_group(dimension)) for dimension in range(mesh.ndim) if x.requires_grad):
            x = x.detach() + (ranks.copy(x) - x.detach()) / ranks.size
        return x

    return grid.map(averaged)
