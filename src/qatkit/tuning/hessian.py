"""The Hessian pass: backward passes of the float model show which errors its outputs are sensitive to.

A random gradient is drawn at the outputs, so that its second moment is the Hessian of the loss there. Carried back to a
weight, its second moment is that weight's Hessian. This is kept as a Kronecker product, with one factor for the layer's
inputs and one for its outputs (YAQA: Tseng et al., 2025). GPTQ, clipping and the bit allocator all rest on this pass.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qatkit.models.weights import WeightSource
from qatkit.recording.calls import Call
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import Engine
from qatkit.run.padding import output_masks
from qatkit.run.runner import FLOAT, Handler
from qatkit.support.collectives import average_over_ranks, from_all_ranks, this_rank
from qatkit.support.errors import is_out_of_memory
from qatkit.support.progress import track
from qatkit.support.store import Store
from qatkit.support.torch_internals import fast_products
from qatkit.tuning.backward import BackwardWalk
from qatkit.tuning.batches import run_batch
from qatkit.tuning.distillation import compared_outputs, is_classifier
from qatkit.tuning.experts import ExpertRows
from qatkit.tuning.layers import PRODUCTS, Layer, windows_of
from qatkit.tuning.logits import Head
from qatkit.tuning.walker import LayerCall, Walker

EVEN_SHARE = 0.5
"""The share of an input factor in which all rows count alike. The gradients, which are noisy, set only the rest."""

SIDE = 2048
"""The greatest side of an output factor's blocks, whatever the size of the model."""

_SIGN_ROWS = 96
_EVEN_TOKENS = 0.75  # A language model's even share.
_TEMPERING = 0.75  # With 1, all of its gradients would be brought to one length.
_SPAN = 256
_TINY = 1e-30
_DESCRIPTION = "Estimating Hessians"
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
    signs = random_signs(output.shape, random).to(output)
    if not (by_divergence and output.dim() == 2 and is_classifier(shares := output.float().softmax(1))):
        return signs
    return _fisher_noise(shares, signs).to(output.dtype)


def random_signs(shape: Sequence[int], random: torch.Generator) -> Tensor:
    return torch.randint(2, shape, generator=random, dtype=torch.int8, device="cpu").mul_(2).sub_(1)


def _fisher_noise(shares: Tensor, signs: Tensor) -> Tensor:
    """Return rows whose second moment is diag(p) − ppᵀ. They vary far less in size than those of sampled classes."""
    noise = shares.sqrt().mul_(signs)
    return noise.addcmul_(shares, noise.sum(1, keepdim=True), value=-1)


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


# The pass over a language model.


@dataclass
class _Use:
    """One call of a layer. ``squares`` are those of the gradient at each row's output."""

    x: Tensor
    experts: Tensor | None
    squares: Tensor


def _token_weights(x: Tensor, squares: list[Tensor], counts: Tensor) -> Tensor:
    """Return how much each row counts in an input factor, given the squared gradients of the layers that read it.

    In the even share, rows are brought to one length. Otherwise an attention sink, which may be a thousand times as
    long as the others, would outweigh them all. It keeps the share that its gradient gives it.
    """
    lengths = torch.linalg.vector_norm(x, dim=1).square().nan_to_num(0, 0).clamp_min(_TINY)
    counts = counts * (lengths > _TINY)
    usual = (lengths.log() @ counts / counts.sum().clamp_min(1)).exp()
    relative = torch.stack([own / own.sum().clamp_min(_TINY) for own in squares]).mean(0) * counts.sum()
    return _EVEN_TOKENS * counts * (usual / lengths).clamp_max(4) + (1 - _EVEN_TOKENS) * relative


def _tempering(squares: Tensor) -> Tensor:
    """Return a factor on each token's gradient, without which a few tokens would make up most of an output factor."""
    mean = squares.sum() / squares.count_nonzero().clamp_min(1)
    return (squares / mean.clamp_min(_TINY) + 1e-3) ** (-_TEMPERING / 2)


class BlockHessians:
    """The Hessians of one block of a language model.

    Attributes:
        hessians: by the name of a weight.
        groups: the weights that multiply the same input, and so share one input factor, or else single ones.
        routed: for the weights of experts, their rows. Of those, only the last stack in a module has an output factor,
            which its matrices share since they all write to the same channels. The others' matrices read the same.
    """

    def __init__(self, walker: Walker, layers: dict[str, Any], tokens: int, side: int) -> None:
        """With a ``side`` of 1, each weight gets only the diagonals, and in the units of the loss."""
        weights, zeros = walker.weights, partial(torch.zeros, device=walker.device)
        shapes = {name: weights.matrix_shape(name) for name in layers}
        experts = [name for name in walker.spec.experts if name in layers]
        self._writers = set({layers[name]: name for name in experts if weights.is_stack(name)}.values())
        self._is_diagonal, self._uses = side == 1, defaultdict[str, list[_Use]](list)
        self.routed = {
            name: ExpertRows(weights.matrix_count(name), shapes[name][1], walker.device, tokens)
            for name in experts * (not self._is_diagonal)
        }
        alone = [name for name in layers if name not in self.routed]
        shared = walker.spec.shared_inputs * (not self._is_diagonal)
        firsts = {name: next((group[0] for group in shared if name in group), name) for name in alone}
        self.groups = [[name for name in alone if firsts[name] == first] for first in dict.fromkeys(firsts.values())]
        self.hessians = {name: Hessian(None) for name in layers}
        for names in self.groups:
            moment = zeros([shapes[names[0]][1]] * (1 if self._is_diagonal else 2))
            for name in names:
                self.hessians[name].inputs = moment
        for name in (name for name in layers if name not in experts or name in self._writers):
            self.hessians[name].outputs = zeros(output_blocks(shapes[name][0], side))
        self._copied = {*self.routed, *(names[0] for names in self.groups)}

    def watch(self, layer: LayerCall) -> None:
        # The hook must not refer to the output: that cycle would keep the block's graph and weights in memory.
        x, hessian = layer.input.detach().flatten(0, -2), self.hessians[layer.name]
        use = _Use(x.clone() if layer.name in self._copied else x[:, :0], layer.experts, x.new_zeros(len(x)))

        def take(gradient: Tensor) -> None:
            rows = gradient.reshape(len(use.x), -1).nan_to_num(0, 0, 0)
            use.squares = torch.linalg.vector_norm(rows, dim=1).square()
            if hessian.outputs is not None:
                hessian.add_outputs(rows if self._is_diagonal else rows * _tempering(use.squares).unsqueeze(1))

        if len(x):
            self._uses[layer.name].append(use)
            if layer.output.requires_grad:
                layer.output.register_hook(take)

    def end_batch(self, real: Tensor) -> None:
        """Add the batch's inputs, each by how much it matters. ``real`` is 1 for each token and 0 for padding."""
        for names in (*self.groups, *([name] for name in self.routed)):
            for call, use in enumerate(self._uses[names[0]]):
                uses = (other for name in names for other in self._uses[name][call : call + 1])
                squares = [other.squares for other in uses if len(other.x) == len(use.x)]
                has_tokens = len(use.x) == len(real) and names[0] not in self.routed
                counts = real if has_tokens else (use.squares > 0).float()
                weights = use.squares if self._is_diagonal else _token_weights(use.x, squares, counts)
                if names[0] in self.routed:
                    self.routed[names[0]].add(use.x * weights.sqrt().unsqueeze(1), use.experts)
                else:
                    self.hessians[names[0]].add_inputs(use.x, weights)
                for name in names:
                    self.hessians[name].rows += len(use.x) * float(real.mean())
        self._uses.clear()

    def complete(self) -> None:
        """Add up what all ranks have found."""
        counts = from_all_ranks({name: hessian.rows for name, hessian in self.hessians.items()})
        for name, hessian in self.hessians.items():
            hessian.rows = sum(own[name] for own in counts)
            part = Hessian(hessian.inputs if name in self._copied else None, hessian.outputs)
            part.complete()
            for factor in (factor for factor in (part.inputs, part.outputs) if factor is not None):
                average_over_ranks([factor])

    def expert_inputs(self, name: str) -> Iterator[Tensor]:
        """Yield the input factor of each expert in a routed weight. Ask once."""
        return self.routed.pop(name).hessians(same_inputs=name not in self._writers)


class LanguageHessians:
    """The same pass over a language model, whose Hessians would not fit in memory all at once.

    All batches go backward through one block at a time, so a block's Hessians are whole when the next one's turn comes.
    What is done stays in the ``store``, where a later pass with the same batches finds it and goes on.

    Attributes:
        source: the float weights that the pass runs on.
    """

    def __init__(
        self, walker: Walker, batches: list[Inputs], source: WeightSource, store: Store, side: int = SIDE
    ) -> None:
        self.walker, self.source, self._store, self._side = walker, source, store.own, side
        self._real = [walker.real_tokens(inputs) for inputs in batches]
        self._tokens = int(torch.cat(self._real).sum())
        self._walk = BackwardWalk(walker, batches, source, store)

    def by_block(
        self, names: Collection[str], description: str, between_blocks: Callable[[], None] = lambda: None
    ) -> Iterator[BlockHessians]:
        """Yield the Hessians of the named weights, from the last block to the first. Use each before the next."""
        walk, layers, weights = self._walk, self.walker.layers, self.walker.weights
        needed = [place for place, own in enumerate(layers) if not own.keys().isdisjoint(names)]
        first = 0 if weights.embedding in names else min(needed, default=len(layers))
        if walk.remaining is None:
            with fast_products():
                walk.go_forward("Running the float model", between_blocks)
                self._start()
            walk.save()
        places = range((walk.remaining or 0) - 1, first - 1, -1)
        total = len(layers) - first
        for place in track(iter(places), description, total, done=total - len(places), piped=True):
            between_blocks()
            yield self.of_next_block({name: layer for name, layer in layers[place].items() if name in names})
            walk.save()

    def of_next_block(self, layers: dict[str, Any]) -> BlockHessians:
        found = BlockHessians(self.walker, layers, self._tokens, self._side)
        with fast_products():
            self._walk.go_back(layers, found.watch, lambda index: found.end_batch(self._real[index]))
        found.complete()
        return found

    def of_ends(self, names: Collection[str]) -> dict[str, Hessian]:
        """Return the Hessians of the embedding and the head, if they are named, after those of the blocks."""
        weights, found = self.walker.weights, dict[str, Hessian]()
        for name in dict.fromkeys(name for name in (weights.embedding, weights.head) if name in names):
            found[name] = hessian = self._for_table()
            if name == weights.head:
                hessian.inputs += self.walker.to_device(self._store.get("head")["inputs"])  # type: ignore[operator]
            for gradient in self._walk.at_embedding() if name == weights.embedding else ():
                hessian.add_inputs(self.walker.to_device(gradient).flatten(0, -2).nan_to_num(0, 0, 0))
            hessian.complete()
            hessian.rows = sum(from_all_ranks(self._tokens))
            average_over_ranks([factor for factor in [hessian.inputs] if factor is not None])
        return found

    def _for_table(self) -> Hessian:
        width = self.walker.weights.parameters[self.walker.weights.embedding].shape[1]
        return Hessian(torch.zeros(width, width, device=self.walker.device))

    def _start(self) -> None:
        """Draw the gradients at the last hidden states, and sum the head's input factor on the way."""
        head, hessian = Head(self.walker, self.source), self._for_table()
        random = torch.Generator().manual_seed(this_rank())
        signs = self.walker.to_device(random_signs((2, _SIGN_ROWS, head.width), random))

        def gradient_at(index: int, hidden: Tensor) -> Tensor:
            rows, real = hidden.flatten(0, -2), self._real[index]
            picks = torch.randint(_SIGN_ROWS, (2, len(rows)), generator=random, device="cpu").to(rows.device)
            gradient = torch.empty_like(rows)
            for some in head.chunks(rows):
                # The product of two random rows is a third, and far cheaper than a random number for each logit.
                noise = signs[0, picks[0, some]] * signs[1, picks[1, some]]
                if head.gives_logits:
                    gradient[some], squares = _fisher_gradient(head, rows[some], noise)
                    hessian.add_inputs(rows[some], squares * real[some])
                else:
                    gradient[some] = noise
            return (gradient * real.unsqueeze(1)).view(hidden.shape)

        self._walk.start(gradient_at)
        self._store.put("head", {"inputs": hessian.inputs})  # type: ignore[dict-item]


def _fisher_gradient(head: Head, rows: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
    """Return a random gradient of the KL divergence at rows of the last hidden state, and its square after the head."""
    squares: list[Tensor] = []
    with torch.enable_grad():
        logits = head(rows := rows.detach().requires_grad_(), lambda after: squares.append(after.norm(dim=-1).square()))
    slope = _fisher_noise(logits.detach().softmax(1).nan_to_num_(0), signs)
    return torch.autograd.grad(logits, rows, slope)[0], squares[0].flatten()
