"""Rounding a convolution's coarse weights by what their errors cost the model's outputs, as for language models.

An image's gradient of a weight sums over its positions, so it knows that errors which are alike everywhere add up and
that others cancel. Its second moments, along the inputs and along the outputs, weigh the rounding (Tseng et al., 2025).
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qatkit.formats.format import searched_type
from qatkit.plan import Site
from qatkit.quantizers.block_rounding import RUN, Feedback, round_steps
from qatkit.quantizers.quantizer import Quantizer
from qatkit.recording.calls import ROLES, Call
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.run.runner import Grids, Handler, Runner
from qatkit.support.errors import is_out_of_memory
from qatkit.support.progress import track
from qatkit.tuning.batches import run_batch
from qatkit.tuning.rounding.layers import Layer, windows_of
from qatkit.tuning.rounding.problem import Rows, span_of
from qatkit.tuning.training.distillation import compared_outputs, sampled_gradient

_MOST_BATCHES, _MOMENT_BYTES, _WINDOW_BYTES = 32, 1 << 30, 1 << 26
_SKETCH = 24  # Random mixtures of an image's gradient stand for all its rows, and for all its columns.
_EVEN_SHARE = 0.5  # Of the inputs' moment. The rest follows the gradients, which few images tell only roughly.
_INPUT_DAMPING, _OUTPUT_DAMPING = (0.05, 0.001), (0.1, 0.1)
_FACTORS = (1.0, 0.87, 1.15, 1.32, 1.52)  # On a scale. Making up for errors needs room, so most scales grow.


class Moments(NamedTuple):
    inputs: Tensor
    outputs: Tensor


def _is_weighed(layer: Layer, quantizer: Quantizer) -> bool:
    """Eight bits gain too little to pay for a backward pass."""
    format = quantizer.format
    is_coarse = format.bits < 8 and format.symmetric and format.granularity == "channel" and format.range == "learned"
    is_dense = layer.site.kind == "conv" and layer.groups == 1 and span_of(layer.outputs, layer.inputs) == layer.inputs
    return bool(is_coarse) and is_dense and len(layer.biases) == 1


class _Sketching(Handler):
    """Runs the float model, and adds a zero to each layer's result, through which its gradient comes back."""

    def __init__(self, moments: dict[str, Moments]) -> None:
        self.moments, self.zeros = moments, dict[torch.device, Tensor]()
        self.random = torch.Generator().manual_seed(0)

    def compute(self, run: Runner, site: Site, call: Call, grids: Grids) -> Any:
        result = super().compute(run, site, call, grids)
        if not any(site.weights) or site.weight not in self.moments or result.dim() < call.weights()[0].dim():
            return result
        result = result + self.zeros.setdefault(
            result.device, torch.zeros((), device=result.device, requires_grad=True)
        )
        if result.requires_grad:
            x = call.get(ROLES["conv"].input).detach().clone()
            result.register_hook(functools.partial(self.add, self.moments[site.weight], x, call))
        return result

    def add(self, moments: Moments, x: Tensor, call: Call, gradient: Tensor) -> None:
        gradient, width, rows, columns = gradient.float().flatten(2), len(moments.inputs), [], []
        count = max(1, _WINDOW_BYTES // (4 * width * gradient.shape[2]))
        for images, g in zip(x.split(count), gradient.split(count), strict=True):
            windows = windows_of(images.float(), call).reshape(len(g), -1, width)
            left, right = (
                torch.randn(n, _SKETCH, generator=self.random, device="cpu").to(g) for n in (g.shape[1], width)
            )
            rows.append((left.T @ g @ windows).flatten(0, 1))
            columns.append((g @ (windows @ right)).mT.flatten(0, 1))
        for moment, parts in zip(moments, (rows, columns), strict=True):
            sketch = torch.cat(parts).nan_to_num_(0, 0, 0)
            moment.addmm_(sketch.T, sketch)


def measure(engine: Engine, original: Engine, layers: list[Layer], batches: list[Inputs]) -> dict[str, Moments]:
    """Return the moments of as many of the layers as there is memory for. A model without a backward has none."""
    moments, room = {}, _MOMENT_BYTES
    for layer in layers:
        size = 4 * (layer.inputs**2 + layer.outputs**2)
        if _is_weighed(layer, engine.quantizers[layer.name]) and size <= room:
            room -= size
            zeros = (torch.zeros(n, n, device=layer.weight.device) for n in (layer.inputs, layer.outputs))
            moments[layer.name] = Moments(*zeros)
    sketching = _Sketching(moments)
    with torch.inference_mode(False), torch.enable_grad(), original.running(sketching):
        for index, inputs in enumerate(track(batches[:_MOST_BATCHES], "Weighing errors") if moments else ()):
            outputs = [
                y for _, y in compared_outputs(run_batch(original.root, inputs, index), inputs) if y.requires_grad
            ]
            gradients = [sampled_gradient(y.detach(), sketching.random) for y in outputs]
            try:
                torch.autograd.grad(outputs, [*sketching.zeros.values()], gradients, allow_unused=True)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                return {}
    return {name: found for name, found in moments.items() if 0 < found.inputs.trace() < torch.inf}


def rounded(quantizer: Quantizer, layer: Layer, rows: Rows, moments: Moments, pruned: Tensor | None) -> Tensor:
    """Give each channel the scale at which it rounds best, and return the weight on its levels."""
    more, x = -layer.inputs % RUN, rows.quantized[0]
    even = x.T @ x
    cost = even.mul_(_EVEN_SHARE / even.trace().clamp_min(1e-30))
    cost = F.pad(cost.add_(moments.inputs, alpha=(1 - _EVEN_SHARE) / float(moments.inputs.trace())), (0, more, 0, more))
    inputs = Feedback.damped(cost, _INPUT_DAMPING, RUN)
    weight = F.pad(layer.as_matrices(layer.weight.detach().float())[0], (0, more))
    pruned = None if pruned is None else F.pad(layer.as_matrices(pruned)[0], (0, more))
    number = searched_type(dataclasses.replace(quantizer.format, range="searched"), RUN)
    steps = quantizer.grid(layer.weight).scale.detach().view(-1, 1)

    def error(factor: float) -> Tensor:
        misses = round_steps(weight / (steps * factor), number, inputs, None, pruned) * (steps * factor) - weight
        return (misses @ cost).mul_(misses).sum(1)

    if not quantizer.frozen:
        factors = steps.new_tensor(_FACTORS)[torch.stack(list(map(error, _FACTORS))).argmin(0)]
        quantizer.set_range(*(quantizer.range().ends * factors.unsqueeze(1)).unbind(1))
        steps = quantizer.grid(layer.weight).scale.detach().view(-1, 1)
    # The rows are rounded in their own steps. Damping comes first, as it is for errors in the weight's units.
    outputs = Feedback.damped(moments.outputs[None], _OUTPUT_DAMPING)
    ordered = steps[outputs.order[0]]
    outputs = outputs._replace(spread=outputs.spread * ordered / ordered.T)
    levels = round_steps(weight / steps, number, inputs, outputs, pruned)
    return layer.as_weight((levels * steps)[:, : layer.inputs]).to(layer.weight.dtype)
