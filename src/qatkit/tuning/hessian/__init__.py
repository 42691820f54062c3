"""The Hessian pass: backward passes of the float model show which errors its outputs are sensitive to.

A random gradient is drawn at the outputs, so that its second moment is the Hessian of the loss there. Carried back to a
weight, its second moment is that weight's Hessian. This is kept as a Kronecker product, with one factor for the layer's
inputs and one for its outputs (YAQA: Tseng et al., 2025). GPTQ, clipping and the bit allocator all rest on this pass.
``language`` makes it for a language model, block by block.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from qatkit.recording.calls import Call
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.run.padding import output_masks
from qatkit.run.runner import FLOAT, Handler
from qatkit.support.errors import is_out_of_memory
from qatkit.support.progress import track
from qatkit.tuning.batches import run_batch
from qatkit.tuning.distillation import compared_outputs, is_classifier, is_embedding
from qatkit.tuning.draws import fisher_noise, random_signs
from qatkit.tuning.layers import PRODUCTS, Layer, windows_of
from qatkit.tuning.walker import LayerCall, Walker

SIDE = 2048
"""The greatest side of an output factor's blocks, whatever the size of the model."""

_MOST_BATCHES, _WINDOW_BYTES = 32, 1 << 26
_SKETCH = 24  # So many random mixtures of a sample's gradient stand for all its rows, and as many for its columns.
_BYTES = 1 << 30  # For the factors of all layers together, in a model that is no language model.
_PANEL, _MOST_PANELS = 192, 16


@dataclass
class Hessian:
    """The two factors of one weight's Hessian. Each is known only up to a constant.

    Attributes:
        inputs: ``[n, n]``, or only its diagonal. None for experts, which have one each.
        outputs: the square blocks along the factor's diagonal, ``[count, side, side]``. None for a table of tokens.
        rows: in a language model, from how many tokens they are.
    """

    inputs: Tensor | None
    outputs: Tensor | None = None
    rows: float = 0

    def diagonals(self) -> tuple[Tensor, Tensor | None]:
        """Return what a squared error costs for each input, and for each output."""
        assert self.inputs is not None
        outputs = None if self.outputs is None else self.outputs.diagonal(dim1=1, dim2=2).flatten()
        return self.inputs if self.inputs.dim() == 1 else self.inputs.diagonal(), outputs

    def add_inputs(self, rows: Tensor, weights: Tensor | None = None) -> None:
        """Add the outer product of each row with itself, times that row's entry of ``weights``."""
        assert self.inputs is not None
        if self.inputs.dim() == 1:
            self.inputs += rows.square().sum(0) if weights is None else weights @ rows.square()
        else:
            _add_products(self.inputs[None], (rows if weights is None else rows * weights.sqrt().unsqueeze(1))[None])

    def add_outputs(self, rows: Tensor) -> None:
        assert self.outputs is not None
        _add_products(self.outputs, rows.unflatten(1, self.outputs.shape[:2]).transpose(0, 1))

    def complete(self) -> None:
        """Fill in the upper triangles, which adding leaves out. Call it once all rows are added."""
        for factor in (self.inputs, self.outputs):
            for start, end in _panels(factor.shape[-1]) if factor is not None and factor.dim() > 1 else ():
                factor[..., :start, start:end] = factor[..., start:end, :start].mT  # type: ignore[index]

    def add_tokens(self, x: Tensor, gradient: Tensor) -> None:
        """Add a linear layer's call, with each token as a sample of its own."""
        rows = gradient.flatten(0, -2)
        self.add_outputs(rows)
        self.add_inputs(x.flatten(0, -2), torch.linalg.vector_norm(rows, dim=1).square())

    def add_images(self, call: Call, random: torch.Generator, x: Tensor, gradient: Tensor) -> None:
        """Add a convolution's call, with each image as a sample.

        An image's gradient of the weight is a sum over its positions. So the factors know that errors which are alike
        everywhere add up, and that others cancel.
        """
        gradient, width, rows, columns = gradient.flatten(2), call.weights()[0][0].numel(), [], []
        count = max(1, _WINDOW_BYTES // (4 * width * gradient.shape[2]))
        for images, g in zip(x.split(count), gradient.split(count), strict=True):
            windows = windows_of(images, call).reshape(len(g), -1, width)
            left, right = (torch.randn(n, _SKETCH, generator=random, device="cpu").to(g) for n in (g.shape[1], width))
            rows.append((left.T @ g @ windows).flatten(0, 1))
            columns.append((g @ (windows @ right)).mT.flatten(0, 1))
        self.add_inputs(torch.cat(rows))
        self.add_outputs(torch.cat(columns))


def _panels(side: int) -> list[tuple[int, int]]:
    height = max(_PANEL, -(-side // _MOST_PANELS))
    return [(start, min(start + height, side)) for start in range(0, side, height)]


def _add_products(sums: Tensor, rows: Tensor) -> None:
    """Add ``rows.mT @ rows``, but only up to the diagonal, which saves nearly half of the work."""
    if len(panels := _panels(sums.shape[1])) == 1:
        sums.baddbmm_(rows.mT, rows)
        return
    for (total, own), (start, end) in itertools.product(zip(sums, rows, strict=True), panels):
        total[start:end, :end].addmm_(own[:, start:end].T, own[:, :end])


def output_blocks(outputs: int, limit: int) -> tuple[int, int, int]:
    """Return the shape of an output factor that has the largest equal blocks with a side of at most ``limit``."""
    side = max(side for side in range(1, limit + 1) if outputs % side == 0)
    return outputs // side, side, side


class GradientTaps:
    """Hands over the gradients at chosen tensors of a run.

    A tap adds a zero that requires a gradient. So it works in a frozen model too, and no parameter gets a gradient.
    """

    def __init__(self) -> None:
        self.random, self._zeros = torch.Generator().manual_seed(0), dict[torch.device, Tensor]()

    def tap(self, x: Tensor, take: Callable[[Tensor], None], *, in_place: bool = False) -> Tensor:
        """Return the tensor to go on with. In backward, ``take`` gets its gradient."""
        if x.device not in self._zeros:
            self._zeros[x.device] = torch.zeros((), device=x.device, requires_grad=True)
        x = x.add_(self._zeros[x.device]) if in_place else x + self._zeros[x.device]
        if x.requires_grad:
            x.register_hook(take)
        return x

    def run(self, engine: Engine, handler: Handler, batches: list[Inputs], *, by_divergence: bool) -> Exception | None:
        """Run each batch forward, under a handler that taps, and backward. Return the error if a backward failed."""
        failure = None
        with torch.inference_mode(False), torch.enable_grad(), engine.running(handler):
            for index, inputs in enumerate(track(batches, "Estimating Hessians")):
                result, outputs, gradients = run_batch(engine.root, inputs, index), [], []
                for name, y in compared_outputs(result, output_masks(engine.root, inputs)):
                    if y.requires_grad:
                        outputs.append(y)
                        gradients.append(self._gradient(y.detach(), by_divergence and not is_embedding(name)))
                try:
                    if outputs and self._zeros:
                        torch.autograd.grad(outputs, [*self._zeros.values()], gradients, allow_unused=True)
                except RuntimeError as error:
                    if is_out_of_memory(error):
                        raise
                    failure = error.with_traceback(None)
        return failure

    def _gradient(self, output: Tensor, by_divergence: bool) -> Tensor:
        """Return a random gradient whose second moment is the Hessian of the squared error in ``output``.

        With ``by_divergence``, a classifier's logits get that of the KL divergence instead: the Fisher information.
        """
        signs = random_signs(output.shape, self.random).to(output)
        if not (by_divergence and output.dim() == 2 and is_classifier(shares := output.float().softmax(1))):
            return signs
        return fisher_noise(shares, signs).to(output.dtype)


def layer_hessians(walker: Walker, layers: Iterable[Layer], batches: list[Inputs]) -> dict[str, Hessian]:
    """Return the Hessians of as many of these layers as there is memory for. A model without a backward has none.

    The layers are convolutions without groups, or linear layers. The walker's model has the float weights.
    """
    hessians, room, taps = dict[str, Hessian](), _BYTES, GradientTaps()
    for layer in layers:
        shapes = torch.Size([layer.inputs] * 2), torch.Size(output_blocks(layer.outputs, SIDE))
        if (size := 4 * sum(shape.numel() for shape in shapes)) <= room:
            room -= size
            inputs, outputs = (torch.zeros(shape, device=layer.weight.device) for shape in shapes)
            hessians[layer.name] = Hessian(inputs, outputs)

    def watch(layer: LayerCall) -> Tensor | None:
        hessian, x = hessians[layer.name], layer.input.detach().clone()

        def take(gradient: Tensor) -> None:
            finite = (tensor.float().nan_to_num(0, 0, 0) for tensor in (x, gradient))
            if layer.site.kind == "conv":
                hessian.add_images(layer.call, taps.random, *finite)
            else:
                hessian.add_tokens(*finite)

        has_batch_axis = x.dim() >= layer.call.weights()[0].dim()
        return taps.tap(layer.output, take) if has_batch_axis and layer.site.kind in PRODUCTS else None

    with walker.watching(FLOAT, hessians, watch) as handler:
        assert isinstance(handler, Handler)
        if not hessians or taps.run(walker.engine, handler, batches[:_MOST_BATCHES], by_divergence=True):
            return {}
    for hessian in hessians.values():
        hessian.complete()
    return {name: hessian for name, hessian in hessians.items() if 0 < hessian.diagonals()[0].sum() < torch.inf}
