"""What ranks must agree on at the start of a forward, so that they quantize alike whichever branches they take."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from qatkit.kernels import Grid
from qatkit.quantizers.shards import extremes
from qatkit.run import folding
from qatkit.run.engine import Engine
from qatkit.support.collectives import Ranks
from qatkit.support.sharding import whole


@torch.no_grad()
def start_learned_weights(engine: Engine) -> None:
    """Start every learned weight's range now. DDP would overwrite one that only another rank has reached."""
    waiting = {quantizer for quantizer in engine.learned_weights if not quantizer.has_range()}
    stored = dict(engine.root.named_parameters()) if waiting else {}
    for site in engine.plan.sites() if waiting else ():
        for quantizer in (engine.quantizers[name] for name in site.weights if name in stored):
            if quantizer in waiting:
                weight = folding.as_quantized(engine.root, site, quantizer, whole(stored[quantizer.name].detach()))
                if weight.shape == quantizer.size:
                    quantizer.require_range(weight, may_start=True)


def weight_extremes(engine: Engine) -> dict[str, tuple[Tensor, tuple[Tensor, Tensor]]]:
    """Find the extremes of all tensor-parallel weights together, which spares a collective for each."""
    stored = dict(engine.root.named_parameters()) if engine.meshes else {}
    by_mesh: dict[Any, list[str]] = defaultdict(list)
    for name, quantizer in engine.quantizers.items() if engine.meshes else ():
        # Under FSDP too, the parameter is cut more finely now than when it is used.
        mesh = engine.meshes.get(name)
        if mesh is not None and quantizer.dynamic and getattr(stored.get(name), "device_mesh", None) == mesh:
            by_mesh[mesh].append(name)
    found: dict[str, Any] = {}
    for names in by_mesh.values():
        ends = extremes([(stored[name], engine.quantizers[name].groups) for name in names])
        found |= {name: (stored[name], pair) for name, pair in zip(names, ends, strict=True)}
    return found


def averaged(engine: Engine, grid: Grid) -> Grid:
    """Return ``grid`` with its gradient averaged over the tensor-parallel mesh.

    A plain tensor does not say whether it is one rank's part or the whole. The mean is exact for the whole, is the
    gradient up to a constant for a part, and keeps the ranks equal in both cases.
    """
    mesh = next(reversed(engine.meshes.values()))

    def one(x: Tensor) -> Tensor:
        for ranks in (Ranks(mesh.get_group(dimension)) for dimension in range(mesh.ndim) if x.requires_grad):
            x = x.detach() + (ranks.copy(x) - x.detach()) / ranks.size
        return x

    return grid.map(one)
