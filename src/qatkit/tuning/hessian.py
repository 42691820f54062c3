"""The Hessian pass: backward passes of the float model show which errors its outputs are sensitive to.

A random gradient is drawn at the outputs, so that its second moment is the Hessian of the loss there. Carried back to a
weight, its second moment is that weight's Hessian. This is kept as a Kronecker product, with one factor for the layer's
inputs and one for its outputs (YAQA: Tseng et al., 2025). GPTQ, clipping and the bit allocator all rest on this pass.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qatkit.models.weights import WeightSource
from qatkit.recording.calls import Call, tensors_in
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.run.padding import output_masks
from qatkit.run.runner import FLOAT, Handler
from qatkit.support.collectives import average_over_ranks, max_over_ranks, rank_count
from qatkit.support.errors import is_out_of_memory
from qatkit.support.progress import track
from qatkit.tuning.batches import run_batch
from qatkit.tuning.distillation import compared_outputs, is_classifier
from qatkit.tuning.layers import PRODUCTS, Layer, windows_of
from qatkit.tuning.logits import Head
from qatkit.tuning.walker import LayerCall, Walker

EVEN_SHARE = 0.5
"""The share of an input factor in which all rows count alike. The gradients, which are noisy, set only the rest."""

_SPAN = 256
_DESCRIPTION = "Estimating Hessians"
_MOST_BATCHES, _WINDOW_BYTES = 32, 1 << 26
_SKETCH = 24  # So many random mixtures of a sample's gradient stand for all its rows, and as many for its columns.
# The memory for the factors of all layers together, and the greatest side of an output factor's blocks.
_BYTES, _SIDE = 1 << 30, 2048
_LANGUAGE_BYTES, _LANGUAGE_SIDE = 1 << 28, 1024
_TOKENS_PER_OUTPUT = 16  # With fewer, the correlations in the experts' output factor are trusted that much less.


@dataclass
class Hessian:
    """The two factors of one weight's Hessian. Each is known only up to a constant.

    Attributes:
        inputs: ``[n, n]``, or only its diagonal, or None if it is summed later.
        outputs: the square blocks along the factor's diagonal, ``[count, side, side]``. None for a table of tokens.
    """

    inputs: Tensor | None
    outputs: Tensor | None = None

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
            self.inputs.addmm_(rows.T, rows if weights is None else rows * weights.unsqueeze(1))

    def add_outputs(self, rows: Tensor) -> None:
        assert self.outputs is not None
        parts = rows.unflatten(1, self.outputs.shape[:2]).transpose(0, 1)
        self.outputs.baddbmm_(parts.mT, parts)

    def add_tokens(self, x: Tensor | None, gradient: Tensor) -> Tensor:
        """Add a linear layer's call, with each token as a sample of its own. Return each one's squared gradient."""
        rows = gradient.flatten(0, -2)
        squares = torch.linalg.vector_norm(rows, dim=1).square()
        if self.outputs is not None:
            self.add_outputs(rows)
        if x is not None:
            self.add_inputs(x.flatten(0, -2), squares)
        return squares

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


def _output_blocks(outputs: int, limit: int) -> tuple[int, int, int]:
    """Return the shape of an output factor that has the largest equal blocks with a side of at most ``limit``."""
    side = max(side for side in range(1, limit + 1) if outputs % side == 0)
    return outputs // side, side, side


# Drawing a gradient at the outputs, and reading it inside the model.


def draw(probabilities: Tensor, random: torch.Generator) -> Tensor:
    """Sample a column for each row, far faster than ``multinomial``, from a generator on the CPU.

    It picks a span of columns and then one in it, so that few numbers leave the device.
    """
    width, device = probabilities.shape[1], probabilities.device
    whole = width // _SPAN * _SPAN
    sums = probabilities[:, :whole].unflatten(1, (-1, _SPAN)).sum(2), probabilities[:, whole:].sum(1, keepdim=True)
    columns = _pick(torch.cat(sums, 1), random).unsqueeze(1) * _SPAN + torch.arange(_SPAN, device=device)
    within = probabilities.gather(1, columns.clamp_max(width - 1)) * (columns < width)
    return (columns[:, 0] + _pick(within, random)).clamp_max(width - 1)


def _pick(shares: Tensor, random: torch.Generator) -> Tensor:
    sums = shares.cpu().cumsum(1)  # CUDA has no deterministic cumsum.
    picks = (1 - torch.rand(len(sums), 1, generator=random, device="cpu")) * sums[:, -1:]
    return torch.searchsorted(sums, picks).clamp_max(sums.shape[1] - 1)[:, 0].to(shares.device)


def sampled_gradient(output: Tensor, random: torch.Generator, *, by_divergence: bool) -> Tensor:
    """Return a random gradient whose second moment is the Hessian of the squared error in ``output``.

    With ``by_divergence``, a classifier's logits get that of the KL divergence instead: the Fisher information.
    """
    signs = torch.randint(2, output.shape, generator=random, dtype=torch.int8, device="cpu").mul_(2).sub_(1).to(output)
    if not (by_divergence and output.dim() == 2 and is_classifier(shares := output.float().softmax(1))):
        return signs
    noise = signs * shares.sqrt()
    return (noise - shares * noise.sum(1, keepdim=True)).to(output.dtype)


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

    def backward(self, outputs: list[Tensor], gradients: list[Tensor]) -> None:
        if outputs and self._zeros:
            torch.autograd.grad(outputs, [*self._zeros.values()], gradients, allow_unused=True)

    def run(self, engine: Engine, handler: Handler, batches: list[Inputs], *, by_divergence: bool) -> Exception | None:
        """Run each batch forward, under a handler that taps, and backward. Return the error if a backward failed."""
        failure = None
        with torch.inference_mode(False), torch.enable_grad(), engine.running(handler):
            for index, inputs in enumerate(track(batches, _DESCRIPTION)):
                result = run_batch(engine.root, inputs, index)
                outputs = [y for _, y in compared_outputs(result, output_masks(engine.root, inputs)) if y.requires_grad]
                gradients = [sampled_gradient(y.detach(), self.random, by_divergence=by_divergence) for y in outputs]
                try:
                    self.backward(outputs, gradients)
                except RuntimeError as error:
                    if is_out_of_memory(error):
                        raise
                    failure = error.with_traceback(None)
        return failure


# The pass over a model's layers.


def layer_hessians(walker: Walker, layers: Iterable[Layer], batches: list[Inputs]) -> dict[str, Hessian]:
    """Return the Hessians of as many of these layers as there is memory for. A model without a backward has none.

    The layers are convolutions without groups, or linear layers. The walker's model has the float weights.
    """
    hessians, room, taps = dict[str, Hessian](), _BYTES, GradientTaps()
    for layer in layers:
        shapes = torch.Size([layer.inputs] * 2), torch.Size(_output_blocks(layer.outputs, _SIDE))
        if (size := 4 * sum(shape.numel() for shape in shapes)) <= room:
            room -= size
            hessians[layer.name] = Hessian(*(torch.zeros(shape, device=layer.weight.device) for shape in shapes))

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
    return {name: hessian for name, hessian in hessians.items() if 0 < hessian.diagonals()[0].sum() < torch.inf}


class LanguageHessians:
    """The same pass over a language model, whose input factors would not fit in memory all at once.

    It keeps each token's squared gradient in their place, from which ``token_weights`` lets them be summed later.
    Which tokens reach an expert changes as the model is rounded, so for those it keeps that of each block's result.

    Attributes:
        hessians: by the name of a weight. Those of the embedding and the head have a whole input factor, and no other.
        routed: the weights that do not get each token once, such as those of experts.
        writers: the last stack in each module of experts. All its matrices write to the same channels, so they share
            an output factor. The matrices of another stack read the same channels. No other routed weight has an
            output factor, since one from few tokens does more harm than none.
        source: the float weights that the pass ran on.
        tokens: how many this rank's batches have, without padding.
        targets: for each batch, what the float model's head takes.
    """

    def __init__(
        self, walker: Walker, batches: list[Inputs], source: WeightSource, *, input_diagonals: bool = False
    ) -> None:
        self._walker, self.source, weights = walker, source, walker.weights
        self._real, self._taps = [walker.real_tokens(inputs).cpu() for inputs in batches], GradientTaps()
        self.tokens = int(torch.cat(self._real).sum())
        names = [name for block in walker.layers for name in block]
        shapes = {name: weights.matrix_shape(name) for name in names}
        holders = {name: layer for block in walker.layers for name, layer in block.items() if weights.is_stack(name)}
        self.routed = set(walker.spec.experts)
        self.writers = set({holders[name]: name for name in walker.spec.experts if name in holders}.values())
        alone = self.routed - self.writers  # These get no output factor.
        width, zeros = weights.parameters[weights.embedding].shape[1], partial(torch.zeros, device=walker.device)
        all_outputs = sum(outputs for name, (outputs, _) in shapes.items() if name not in alone)
        limit = min(_LANGUAGE_SIDE, width, max(1, _LANGUAGE_BYTES // (4 * all_outputs or 1)))
        self.hessians = {name: Hessian(zeros(width, width)) for name in (weights.embedding, weights.head) if name}
        for name, (outputs, columns) in shapes.items():
            diagonal = zeros(columns) if input_diagonals else None
            self.hessians[name] = Hessian(diagonal, None if name in alone else zeros(_output_blocks(outputs, limit)))
        # Made beforehand: small tensors that outlast a batch would keep its freed memory from being used again.
        counts = [len(real) for real in self._real]
        kept = (*(name for name in names if name not in self.routed), *(block.path for block in walker.spec.blocks))
        self._squares = {name: torch.zeros(sum(counts), device="cpu").split(counts) for name in kept}
        self.targets = torch.zeros(sum(counts), width, device="cpu").split(counts)
        head = Head(walker, source)
        for index, inputs in enumerate(track(batches, _DESCRIPTION, piped=True)):
            with walker.watching(source, names, partial(self._watch, index)):
                self._add(index, inputs, head)
        self._settle_routed(names)
        for hessian in self.hessians.values():
            average_over_ranks([factor for factor in (hessian.inputs, hessian.outputs) if factor is not None])

    def token_weights(self, name: str) -> list[Tensor]:
        """Return, for each batch, how much each token counts in a layer, or in the block of this path. Ask once."""
        squares = self._squares.pop(name)
        means = torch.stack([torch.cat(squares).mean(), torch.cat(self._real).mean()]).to(self._walker.device)
        average_over_ranks([means])
        mean, pairs = float(means[0] / means[1]) or 1.0, zip(self._real, squares, strict=True)
        return [EVEN_SHARE * real + (1 - EVEN_SHARE) * own / mean for real, own in pairs]

    def _settle_routed(self, names: list[str]) -> None:
        """Have all ranks agree on the routed weights, and keep of their output factors what the data bears out."""
        is_routed = torch.tensor([int(name in self.routed) for name in names], device=self._walker.device)
        for name in itertools.compress(names, max_over_ranks(is_routed).tolist()):
            self.routed.add(name)
            if name not in self.writers:
                self.hessians[name].outputs = None
            elif (factor := self.hessians[name].outputs) is not None:
                sizes = factor.diagonal(dim1=1, dim2=2).clone()
                factor.mul_(min(1, self.tokens * rank_count() / (_TOKENS_PER_OUTPUT * factor.shape[1])))
                factor.diagonal(dim1=1, dim2=2).copy_(sizes)

    def _watch(self, index: int, layer: LayerCall) -> None:
        # The hook must not refer to the output: that cycle would keep the block's graph and weights in memory.
        name, hessian, rows = layer.name, self.hessians[layer.name], layer.input.shape[:-1].numel()
        x = None if hessian.inputs is None else layer.input.detach()
        self._rows[name].append(rows)

        def take(gradient: Tensor) -> None:
            squares = hessian.add_tokens(x, gradient.reshape(rows, -1))
            if name not in self.routed:
                self._squares[name][index].copy_(squares)

        if rows and layer.output.requires_grad:  # It follows from the tapped embedding, and needs no tap of its own.
            layer.output.register_hook(take)

    def _add(self, index: int, inputs: Inputs, head: Head) -> None:
        walker, real = self._walker, self._real[index].to(self._walker.device)
        table = self.hessians[walker.weights.embedding]

        def tapped(forward: Any, ids: Tensor) -> Tensor:
            return self._taps.tap(forward(ids).detach(), lambda gradient: table.add_inputs(gradient.flatten(0, -2)))

        def noting(path: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            def take(gradient: Tensor) -> None:
                self._squares[path][index].copy_(gradient.square().sum(-1).flatten())

            result = forward(*args, **kwargs)
            if (first := next(tensors_in(result))).shape[:-1].numel() == len(real):
                first.register_hook(take)
            return result

        self._rows = {name: list[int]() for layers in walker.layers for name in layers}  # Those of each call.
        blocks = {block.module: partial(noting, block.path) for block in walker.spec.blocks}
        with torch.enable_grad():
            hidden = walker.run(inputs, self.source, replacements={walker.spec.embedding: tapped, **blocks})
            hidden = hidden.flatten(0, -2)
        self.routed |= {name for name, calls in self._rows.items() if calls != [len(real)]}
        if head.gives_logits:
            gradient, squares = self._gradient_of_drawn_tokens(hidden, head)
            self.hessians[walker.weights.head].add_inputs(hidden.detach(), squares * real)
        else:
            gradient = sampled_gradient(hidden.detach(), self._taps.random, by_divergence=False)
        self._taps.backward([hidden], [gradient * real.unsqueeze(1)])
        self.targets[index].copy_(hidden.detach())

    @torch.no_grad()
    def _gradient_of_drawn_tokens(self, hidden: Tensor, head: Head) -> tuple[Tensor, Tensor]:
        """Return the gradient at ``hidden`` of the loss on tokens that the model draws, and its square after the head.

        This too has the Fisher information as its second moment, and takes one random number for a whole vocabulary.
        """
        gradient, squares = torch.empty_like(hidden), list[Tensor]()

        def note(after_head: Tensor) -> None:
            squares.append(torch.linalg.vector_norm(after_head, dim=-1).square().flatten())

        for some in head.chunks(hidden):
            with torch.enable_grad():
                found = head(rows := hidden[some].detach().requires_grad_(), note)
            slope = found.softmax(1).nan_to_num_(0)
            slope[torch.arange(len(slope), device=slope.device), draw(slope, self._taps.random)] -= 1
            gradient[some] = torch.autograd.grad(found, rows, slope)[0]
        return gradient, torch.cat(squares)
