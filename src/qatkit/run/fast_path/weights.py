"""The fast path for weights: neighbouring layers are rounded in one kernel, with one node in the autograd graph.

The first step notes which parameters each site takes. Later steps round a whole group when they reach its first layer.
"""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qatkit.formats.format import rule_of
from qatkit.formats.groups import Pairs
from qatkit.kernels import Grid, reference
from qatkit.kernels.dispatch import backend_for, has_memory
from qatkit.kernels.products import WeightGrid
from qatkit.kernels.rows import RowTable, has_pairs_in_rows, has_rows
from qatkit.plan import Site
from qatkit.quantizers.quantizer import Quantizer
from qatkit.run import folding
from qatkit.run.engine import Engine
from qatkit.run.fast_path.step import FastStep, learned_scales, with_derivative
from qatkit.run.saved_tensors import unchanged
from qatkit.run.weights import SimulatedWeight
from qatkit.support.sharding import is_sharded
from qatkit.support.torch_internals import bare_apply, copy_each, version

# Elements of a group, unless one weight has more. On a CPU the result stays in the cache until its layers have run.
_CPU_GROUP, _GPU_GROUP = 1 << 20, 1 << 25
_FEW_WEIGHTS = 3 << 20  # A model with no more keeps them rounded until backward, and so rounds them only once.
_MOST_CHANGES = 8  # A site that keeps getting other parameters, as under offloading, stays on the plain path.


@dataclass(eq=False)
class _Layer:
    """The arguments of a site's last call. ``source`` names its input's quantizer if its bias is rounded."""

    site: Site
    quantizer: Quantizer
    weight: Tensor
    bias: Tensor | None
    source: str | None
    settings: tuple[Any, ...]
    group: "_Group | None" = None


class RoundedLayer(NamedTuple):
    """A layer's fake-quantized operands. ``versions`` are those of the parameters when they were rounded."""

    weight: SimulatedWeight
    bias: Tensor | None
    versions: tuple[int, int]


def _settings(quantizer: Quantizer, weight: Tensor) -> tuple[Any, ...]:
    return quantizer.qmin, quantizer.qmax, quantizer.frozen, weight.requires_grad


def _versions(layer: _Layer) -> tuple[int, int]:
    return version(layer.weight), 0 if layer.bias is None else version(layer.bias)


class FastPath:
    """What the fast path has learned about one model, and keeps from step to step.

    Attributes:
        layers: by site, the layers whose weights are rounded in groups.
        changes: by site, how often it has been called with another weight than before.
        kernels: by quantizer, the activation kernel for the shape that it saw last.
        leaves: by forward and scope, the shortcut from ``run/leaves.py``, or None if there is none.
        norms: by its path, each folded batch norm.
        shared: the quantizers of weights that several sites use. They stay on the plain path.
    """

    def __init__(self, engine: Engine) -> None:
        self.layers: dict[str, _Layer] = {}
        self.changes: Counter[str] = Counter()
        self.kernels: dict[str, Any] = {}
        self.leaves: dict[tuple[Any, str], Any] = {}
        self.norms: dict[str, nn.Module] = {}
        self.is_grouped, self.is_sharded = True, is_sharded(engine.root)
        uses = Counter(name for site in engine.plan.sites() for name in site.weights)
        self.shared = {name for name, count in uses.items() if count > 1}

    def rounded_layer(
        self, engine: Engine, step: FastStep, site: Site, weight: Tensor, bias: Tensor | None, source: str | None
    ) -> RoundedLayer | None:
        """Return the operands as the deployed layer has them, or None if the plain path has to compute them."""
        layer = self.layers.get(site.name)
        is_same = layer is not None and layer.weight is weight and layer.bias is bias and layer.source == source
        if layer is None or not is_same or layer.settings != _settings(layer.quantizer, weight):
            layer = self._register(engine, site, weight, bias, source)
            if layer is None or layer.quantizer.dynamic or self.is_sharded:
                return None
            # The plain path sums a learned step's gradient in another order, and a resumed run must repeat every bit.
            layer.group = _Group([layer])
        if (group := layer.group) is None or step.stale:
            return None
        if group not in step.groups:
            step.groups.add(group)
            if not group.can_run(step):
                self.is_grouped = False
                return None
            step.layers |= group.run(engine.root, step)
        found = step.layers.pop(site.name, None)
        return found if found is not None and found.versions == _versions(layer) else None

    def _register(
        self, engine: Engine, site: Site, weight: Tensor, bias: Tensor | None, source: str | None
    ) -> _Layer | None:
        if (earlier := self.layers.pop(site.name, None)) is not None:
            self.is_grouped = False
        quantizer = engine.quantizers[site.weight]
        if (
            self.changes[site.name] < _MOST_CHANGES
            and site.weight not in self.shared
            and _can_be_grouped(quantizer, weight, bias)
        ):
            self.changes[site.name] += earlier is not None and earlier.weight is not weight
            self.layers[site.name] = _Layer(site, quantizer, weight, bias, source, _settings(quantizer, weight))
            self.is_grouped = False
        return self.layers.get(site.name)

    def regroup(self, engine: Engine) -> None:
        """Form the groups anew before a forward. Under FSDP there are none, since it gathers each weight late."""
        if self.is_grouped:
            return
        self.is_grouped, self.is_sharded = True, is_sharded(engine.root)
        groups: list[list[_Layer]] = []
        open_groups: dict[tuple[Any, ...], list[_Layer]] = {}
        for layer in self.layers.values():
            weight, layer.group = layer.weight, None
            if self.is_sharded or not _can_be_grouped(layer.quantizer, weight, layer.bias):
                continue
            key = weight.device, weight.dtype, layer.quantizer.dynamic
            members, most = open_groups.get(key), _CPU_GROUP if weight.is_cpu else _GPU_GROUP
            if members is None or sum(member.weight.numel() for member in members) + weight.numel() > most:
                groups.append(members := [])
                open_groups[key] = members
            members.append(layer)
        keeps = sum(layer.weight.numel() for layer in self.layers.values()) <= _FEW_WEIGHTS
        for members in groups:
            group = _Group(members, keeps=keeps)
            for layer in members:
                layer.group = group


def rounds_as_rows(quantizer: Quantizer) -> bool:
    """Whether a weight has a symmetric integer grid for each row, either learned or fitted to the row's extremes."""
    format = quantizer.format
    is_usual = (
        type(quantizer) is Quantizer and format.type == "int" and format.symmetric and quantizer.groups == (0, None)
    )
    return bool(is_usual) and (format.range == "learned" or (quantizer.dynamic and not rule_of(format).full_range))


def _can_be_grouped(quantizer: Quantizer, weight: Tensor, bias: Tensor | None) -> bool:
    if not rounds_as_rows(quantizer) or type(weight) is not nn.Parameter or weight.shape != quantizer.size:
        return False
    learned, dtype, device = quantizer.learned, weight.dtype, weight.device
    if learned is not None and not (has_memory(learned) and (learned.dtype, learned.device) == (torch.float32, device)):
        return False
    if bias is not None and not (type(bias) is nn.Parameter and (bias.dtype, bias.device) == (dtype, device)):
        return False
    if isinstance(quantizer.groups, Pairs) and not has_pairs_in_rows(weight):
        return False
    return has_rows(weight) and backend_for(weight) is not reference and not weight.is_inference()


class _Group:
    """Layers whose weights are rounded by one call of a kernel.

    Attributes:
        rounded: the layers whose biases are rounded too. The first ``plain`` of them have no batch norm folded in.
        keeps: whether the graph holds the rounded weights. Otherwise backward rounds them again.
    """

    def __init__(self, layers: list[_Layer], *, keeps: bool = False) -> None:
        self.layers, self.learns, self.keeps = layers, not layers[0].quantizer.dynamic, keeps
        paired = [isinstance(layer.quantizer.groups, Pairs) for layer in layers]
        self.rows = RowTable([layer.weight for layer in layers], [layer.settings[:2] for layer in layers], paired)
        rounded = [layer for layer in layers if layer.source and (layer.bias is not None or layer.site.fold)]
        self.rounded = sorted(rounded, key=lambda layer: layer.site.fold is not None)
        self.lengths = [len(layer.weight) for layer in self.rounded]
        self.plain = sum(not layer.site.fold for layer in rounded)
        if rounded:
            numbers = torch.arange(len(self.rows.table), device=layers[0].weight.device)
            places = dict(zip(layers, numbers.split(self.rows.counts), strict=True))
            self.places = torch.cat([places[layer] for layer in self.rounded])
            self.owners = torch.cat([torch.full_like(places[layer], index) for index, layer in enumerate(self.rounded)])
            self.zeros = {layer: layer.weight.new_zeros(len(layer.weight)) for layer in rounded if layer.bias is None}

    def can_run(self, step: FastStep) -> bool:
        first = self.layers[0].weight
        if not self.rows.is_current() or backend_for(first) is reference:
            return False
        if self.learns and not all(layer.quantizer.has_range() for layer in self.layers):
            return False
        return all(
            layer.source in step.grids and step.grids[layer.source or ""].scale.device == first.device
            for layer in self.rounded
        )

    def run(self, root: nn.Module, step: FastStep) -> dict[str, RoundedLayer]:
        layers, work = self.layers, _GroupStep(self, root, step)
        offsets = [_offsets(layer.quantizer) for layer in layers] if self.learns else []
        biases = [layer.bias for layer in self.rounded]
        results = _apply(work, *self.rows.weights, *offsets, *biases)
        moved = dict(zip(self.rounded, results[len(layers) :], strict=True))
        found = {}
        for index, (layer, scale) in enumerate(zip(layers, work.scales.split(self.rows.counts), strict=True)):
            if not self.learns:
                layer.quantizer.show(scale)
            grid = WeightGrid(scale, *self.rows.limits[index], self.rows.paired[index])
            again = None if self.keeps else partial(_round_again, work, index)
            weight = SimulatedWeight(results[index], scale, again, grid)
            found[layer.site.name] = RoundedLayer(weight, moved.get(layer, layer.bias), _versions(layer))
        return found

    def biases(self, root: nn.Module, step: FastStep, scales: Tensor) -> list[Tensor]:
        """Return the ops' biases, moved so that the deployed ones are whole numbers of their steps."""
        inputs = torch.stack([step.grids[layer.source or ""].scale for layer in self.rounded])
        own = torch.cat([self.zeros[layer] if layer.bias is None else layer.bias for layer in self.rounded])
        deployed, steps, gain = own.float(), scales[self.places], None
        if self.plain < len(self.rounded):
            folds = [layer.site.fold for layer in self.rounded[self.plain :]]
            affine = folding.affine_of_many(root, folds, sum(self.lengths[: self.plain]))
            deployed, steps, gain = affine.offset + affine.gain * deployed, steps * affine.gain.abs(), affine.gain
        error = folding.round_bias(deployed, steps * inputs[self.owners]) - deployed
        error = error if gain is None else error / folding.without_zeros(gain)
        return list((own + error.to(own.dtype)).split(self.lengths))


def _offsets(quantizer: Quantizer) -> Any:
    learned: Any = quantizer.learned
    return learned.detach() if quantizer.frozen else learned


class _GroupStep:
    """One group's part in one step."""

    def __init__(self, group: _Group, root: nn.Module, step: FastStep) -> None:
        self.group, self.given, self.backend = group, (root, step), backend_for(group.rows.weights[0])
        self.versions, self.flat = list(map(version, group.rows.weights)), None
        self.scales = self.slopes = group.rows.table

    def check(self, index: int) -> None:
        unchanged(self.group.rows.weights[index], self.versions[index])

    def rows(self) -> RowTable:
        """Return the rows to read in backward. Like autograd, this follows a weight that has moved in memory."""
        group = self.group
        if group.rows.is_current():
            return group.rows
        views = [(weight.shape, weight.stride(), weight.dtype) for weight in group.rows.weights]
        if views != [place[1:] for place in group.rows.layouts] or not all(
            w.device == self.scales.device and has_memory(w) for w in group.rows.weights
        ):
            raise RuntimeError("a weight needed for gradient computation has changed its layout since the forward")
        return RowTable(group.rows.weights, group.rows.limits, group.rows.paired)


def _round_again(work: _GroupStep, index: int) -> Tensor:
    work.check(index)
    if (flat := work.flat) is None:
        flat = work.flat = work.backend.quantize_rows(work.rows(), work.scales)[0]
    return flat.as_strided(*work.group.rows.views[index])


class _Round(torch.autograd.Function):
    """Maps a group's weights, learned offsets (if any) and biases to its rounded weights and biases."""

    @staticmethod
    def forward(ctx: Any, work: _GroupStep, *given: Tensor | None) -> tuple[Tensor, ...]:
        group, count, scales = work.group, len(work.group.layers), None
        if group.learns:
            steps = torch.cat([layer.quantizer.calibrated_scale() for layer in group.layers])
            scales, work.slopes = learned_scales(steps, torch.cat(given[count : 2 * count])[:, 0])  # type: ignore[arg-type]
        flat, work.scales = work.backend.quantize_rows(group.rows, scales)
        results = group.rows.split(flat) + (group.biases(*work.given, work.scales) if group.rounded else [])
        needs = ctx.needs_input_grad[1:]
        wanted = [needs[i] or (group.learns and needs[count + i]) for i in range(count)]
        wanted += needs[count * (1 + group.learns) :]  # The biases.
        ctx.mark_non_differentiable(*(result for result, want in zip(results, wanted, strict=True) if not want))
        ctx.set_materialize_grads(False)
        ctx.work = work
        del work.given
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        work, group, count = ctx.work, ctx.work.group, len(ctx.work.group.layers)
        work.flat = None
        found = [*_learned_gradients(work, gradients[:count]), *gradients[count:]] if group.learns else gradients
        return None, *(g if need else None for g, need in zip(found, ctx.needs_input_grad[1:], strict=True))


def _learned_gradients(work: _GroupStep, given: tuple[Tensor | None, ...]) -> list[Tensor | None]:
    """Return the gradients of the weights, followed by those of the learned offsets."""
    rows, used = work.rows(), [index for index, g in enumerate(given) if g is not None]
    for index in used:
        work.check(index)
    if not used or torch.is_grad_enabled() or not all(has_memory(given[index]) for index in used):  # type: ignore[arg-type]
        return _differentiable(work, given)
    flat = (rows.weights[0].new_empty if len(used) == len(given) else rows.weights[0].new_zeros)(rows.size)
    weights = rows.split(flat)
    copy_each([weights[index] for index in used], [given[index] for index in used])  # type: ignore[misc]
    offsets = (work.backend.row_gradients(rows, flat, work.scales) * work.slopes).unsqueeze(1).split(rows.counts)
    return [None if given[index % len(given)] is None else g for index, g in enumerate((*weights, *offsets))]


def _differentiable(work: _GroupStep, given: tuple[Tensor | None, ...]) -> list[Tensor | None]:
    """Compute the same gradients with PyTorch's operators, for a second derivative or a batch of gradients."""
    weights, offsets, counts = list[Tensor | None](), list[Tensor | None](), work.group.rows.counts
    for layer, g, scale, slope in zip(
        work.group.layers, given, work.scales.split(counts), work.slopes.split(counts), strict=True
    ):
        grid = Grid(layer.quantizer.groups.expand(scale, layer.weight.shape), None, *layer.settings[:2])
        found = None if g is None else reference.gradients(g, layer.weight, grid)
        weights.append(None if found is None else found.input)
        slope = with_derivative(slope, _offsets(layer.quantizer)[:, 0])
        offsets.append(None if found is None else (found.residual.flatten() * slope).unsqueeze(1))
    return weights + offsets


_apply = bare_apply(_Round)
