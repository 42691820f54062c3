"""Adam with rates that follow from the grids, so that one schedule suits every model and width."""

import math
import statistics

import torch
from torch import Tensor

from qatkit.formats.format import Format, type_of
from qatkit.run.engine import Engine
from qatkit.support import scratch
from qatkit.support.collectives import average_over_ranks, is_distributed, max_over_ranks
from qatkit.support.sharding import beside, is_dtensor, own_part, reshard, whole
from qatkit.tuning.pruning import Pruned

_MATRIX_RATE = 0.15  # In steps of a weight's grid, over the root of how many such weights add up in an output.
_VECTOR_RATE = 0.003
_WARM_UP = 0.05
_RELEARNING = 2, 10  # Factors on the two rates for a model that has to find other weights, under live batch norms.


def _rms(tensor: Tensor) -> float:
    return float(whole(torch.linalg.vector_norm(tensor.detach().float()))) / math.sqrt(tensor.numel())


def _coarseness(format: Format) -> float:
    """Return a grid's step over the size of its values. A good grid spans about five times that size."""
    return 5 / 2 ** type_of(format).precision(format.bits)


def is_very_coarse(engine: Engine) -> bool:
    """Whether most weights have under 4 bits, too few to stay near the float ones."""
    weights = [quantizer.format.bits for quantizer in engine.quantizers.values() if quantizer.role == "weight"]
    return statistics.median(weights or [8]) < 4


def parameter_rates(engine: Engine, *, relearns: bool) -> dict[Tensor, float]:
    """Return a rate for each parameter that asks for a gradient.

    Adam moves a value by about its rate, and what counts is how that compares with the rounding.
    """
    reshard(engine.root)
    stored = {name: p for name, p in engine.root.named_parameters() if p.requires_grad and p.numel()}
    formats = [q.format for q in engine.quantizers.values() if q.role == "weight" or q.format.bits < 8]
    typical = statistics.median(map(_coarseness, formats or [Format()]))
    axes = {name: site.axis for site in engine.plan.sites() for name in site.weights}
    grids = set(engine.parameters())
    matrix, vector = _RELEARNING if relearns else (1, 1)

    def rate(name: str, parameter: Tensor) -> float:
        if parameter in grids:  # Logarithms of steps.
            return vector * _VECTOR_RATE * typical
        if sum(size > 1 for size in parameter.shape) < 2 and name not in axes:
            return vector * _VECTOR_RATE * typical * max(_rms(parameter), 0.1)
        step = (_coarseness(engine.quantizers[name].format) if name in axes else typical) * (_rms(parameter) or 0.01)
        return matrix * _MATRIX_RATE * step / math.sqrt(parameter.numel() / parameter.shape[axes.get(name, 0)])

    return {parameter: rate(name, parameter) for name, parameter in stored.items()}


class Optimizer:
    """Trains tensors, each at its own peak rate. 16-bit ones get float32 twins, in which steps add up."""

    def __init__(self, rates: dict[Tensor, float], steps: int, pruned: Pruned, device: torch.device) -> None:
        """``pruned`` says which values of these tensors must not move. The ranks exchange gradients on ``device``."""
        self.parameters, self.rates, self.steps = list(rates), list(rates.values()), steps
        self.pruned, self.device = pruned, device
        self.twins = [p if p.element_size() > 2 else p.detach().float() for p in self.parameters]
        self._group()

    def _group(self) -> None:
        """Fused Adam makes one call for each group, so rates are rounded to a power of two and share one."""
        alike: dict[float, list[int]] = {}
        for index, rate in enumerate(self.rates):
            alike.setdefault(2.0 ** round(math.log2(rate)) if 0 < rate < math.inf else rate, []).append(index)
        self.order = [index for indices in alike.values() for index in indices]
        groups = [{"params": [self.twins[i] for i in indices], "peak": rate} for rate, indices in alike.items()]
        fused = all(type(twin) in (Tensor, torch.nn.Parameter) and twin.is_floating_point() for twin in self.twins)
        self.adam = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=fused)
        for twin in filter(scratch.is_mapped, self.twins):  # What belongs to a tensor on disk lies there too.
            twin.grad, first, second = (scratch.zeros_like(twin) for _ in range(3))
            self.adam.state[twin] = {"step": torch.zeros((), device="cpu"), "exp_avg": first, "exp_avg_sq": second}

    def state(self) -> dict[str, Tensor]:
        """Return the rates, which follow from the weights at the start, Adam's moments and the twins.

        A key starts with the tensor's place among ``parameters``. Adam numbers them in the order of its groups.
        """
        moments = self.adam.state_dict()["state"].items()
        state = {f"{self.order[place]}/{name}": tensor for place, named in moments for name, tensor in named.items()}
        state |= {f"{i}/twin": twin for i, twin in enumerate(self.twins) if twin is not self.parameters[i]}
        return state | {"rates": torch.tensor(self.rates, dtype=torch.float64, device="cpu")}

    def load(self, state: dict[str, Tensor]) -> None:
        self.rates = state.pop("rates").tolist() if "rates" in state else self.rates
        for index, twin in enumerate(self.twins):
            if f"{index}/twin" in state:
                twin.copy_(state.pop(f"{index}/twin"))
        self._group()
        places, moments = {index: place for place, index in enumerate(self.order)}, dict[int, dict[str, Tensor]]()
        for key, tensor in state.items():
            number, name = key.split("/")
            moments.setdefault(places[int(number)], {})[name] = tensor
        self.adam.load_state_dict(self.adam.state_dict() | {"state": moments})

    def step(self, step: int) -> None:
        """Descend the gradients, averaged over all ranks. The rates rise briefly, then fall in a line to zero."""
        for parameter, zeros in self.pruned.items():
            if parameter.grad is not None:  # Adam moves no value whose gradient has always been zero.
                parameter.grad.masked_fill_(beside(parameter, zeros), 0)
        # FSDP has averaged the gradients of what it shards.
        plain = [parameter for parameter in self.parameters if not is_dtensor(parameter)] if is_distributed() else []
        for parameter in plain:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        average_over_ranks([parameter.grad for parameter in plain if parameter.grad is not None], self.device)
        gradients = [own_part(parameter.grad) for parameter in self.parameters if parameter.grad is not None]
        overflowed = max_over_ranks((~torch.nn.utils.get_total_norm(gradients).isfinite()).to(self.device, torch.int32))
        share = min((step + 1) / (_WARM_UP * self.steps + 1), (self.steps - step) / ((1 - _WARM_UP) * self.steps + 1))
        for group in self.adam.param_groups:
            group["lr"] = group["peak"] * share
        apart = [(p, twin) for p, twin in zip(self.parameters, self.twins, strict=True) if p is not twin]
        for parameter, twin in apart:
            twin.grad, parameter.grad = None if parameter.grad is None else parameter.grad.float(), None
        if not overflowed:
            self.adam.step()
        for twin in self.twins:
            twin.grad = twin.grad.zero_() if twin.grad is not None and scratch.is_mapped(twin) else None
        for parameter, twin in apart:
            parameter.detach().copy_(twin)
