"""What tuning a language model block by block will take: memory and disk from its shapes, and time from one block."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit.formats.types import NumberType
from qatkit.models.pretrained import pretrained_in
from qatkit.quantizers.gptq import OUTPUT_DAMPING, factorize
from qatkit.quantizers.scale_search import round_blocks
from qatkit.recording.calls import tensors_in
from qatkit.recording.inputs import Inputs
from qatkit.snapshots import evaluating
from qatkit.support.collectives import rank_count
from qatkit.support.torch_internals import fast_products, full_precision, tree_map_only
from qatkit.tuning.experts import MOST_BYTES
from qatkit.tuning.hessian import SIDE, output_blocks
from qatkit.tuning.logits import chunk_rows
from qatkit.tuning.rounding.language import block_of
from qatkit.tuning.rounding.trials import JUDGING_TOKENS, fewest_tokens
from qatkit.tuning.training.batch_stream import HELD_EVERY, few_held
from qatkit.tuning.training.effort import Effort
from qatkit.tuning.walker import SAVED_BYTES, EarlyExit, Walker

_TIMED_TOKENS = 512
_FLOAT = 4  # Bytes.
_TRIANGLE = 0.8  # Of the time of a whole product, for half of a symmetric one and for weighting its rows.
_STREAM_TRIAL = 0.06  # Of the Hessian pass.
_RUN_SECONDS = 1e-4  # What a run of the model takes for each block that it passes over.
# How often the logits are gone through, as a softmax does it, to draw a gradient and to compare two models.
_GRADIENT_SWEEPS, _SCORING_SWEEPS = 4, 12


class Work(NamedTuple):
    """One rank's share of a run.

    Attributes:
        batches: how many tokens each one has, with those that are held back.
        scored: how many more tokens are scored, before tuning and after it.
        side: that of the output Hessians' blocks.
    """

    batches: list[int]
    scored: int
    steps: int
    side: int


class Rates(NamedTuple):
    """Seconds on this device.

    Attributes:
        product: for one operation of a large matrix product.
        forward: for one token and one weight of a block, with all that a block does beside its products.
        backward: the same for the gradient at its input.
        load: to bring one weight to the device.
        logit: for one value of a softmax.
        exact: how many times as long a product takes without TF32, as in scoring, rounding and distillation.
        on_cpu: for one operation of a product on the CPU, where a runtime verifies the file.
    """

    product: float
    forward: float
    backward: float
    load: float
    logit: float
    exact: float
    on_cpu: float


def timed(device: torch.device, work: Callable[[], Any], runs: int = 2) -> tuple[float, Any]:
    """Return the seconds of the fastest of some runs, and a result. The first pays for kernels and fresh pages."""
    least = math.inf
    for _ in range(runs):
        start, result = time.perf_counter(), work()
        torch.zeros(1, device=device).tolist()  # This waits for a GPU.
        least = min(least, time.perf_counter() - start)
    return least, result


class TuningCosts:
    """Ask ``memory`` first: ``seconds`` needs the room for a block."""

    def __init__(self, walker: Walker) -> None:
        self.walker, self.weights = walker, walker.weights
        self.config = pretrained_in(walker.model).config.get_text_config()
        self.rows, self.width = self.weights.parameters[self.weights.embedding].shape
        self.logits = self.rows if self.weights.head else 0
        self.sizes = {name: parameter.numel() for name, parameter in self.weights.parameters.items()}
        self.rounded = [
            name for name in self.weights.quantizers if name in self.sizes and name not in self.weights.kept
        ]
        self._inner_loop, self._timed = functools.cache(self._time_inner_loop), functools.partial(timed, walker.device)
        self._saved = 0.0  # The bytes for each token that the timed block kept for its backward.

    def memory(self, work: Work) -> tuple[int, int]:
        """Return the peak bytes of what is on the device, and of what is on the CPU in any case."""
        longest, tokens = max(work.batches), sum(work.batches)
        heads = self.logits * _FLOAT * (self.width + 8 * chunk_rows(self.logits or 1))
        peaks: list[float] = [heads + self.logits * _FLOAT * self.width]
        kept = SAVED_BYTES + len(self.walker.layers) * longest * self.width * _FLOAT  # A step keeps each block's input.
        for layers, names in zip(self.walker.layers, self.walker.block_names, strict=True):
            shapes = [self.weights.matrix_shape(name) for name in layers]
            hessians = _FLOAT * sum(self._hessian_values(layers, work.side))
            hessians += sum(
                min(MOST_BYTES, _FLOAT * tokens * self._picked(name) * self.weights.matrix_shape(name)[1])
                for name in layers
                if self.weights.is_stack(name)
            )
            block = _FLOAT * sum(map(self.sizes.__getitem__, names))
            widths = sum(self._picked(name) * sum(shape) for name, shape in zip(layers, shapes, strict=True))
            scores = 3 * self._eager_heads() * longest * _FLOAT
            activations = longest * (max(_FLOAT * widths, self._saved) + _FLOAT * widths / 2 + scores)
            rounding = _FLOAT * max((inputs**2 + 5 * outputs * inputs for outputs, inputs in shapes), default=0)
            # Smoothing makes each weight twice, and the allocator keeps the memory of the first.
            widest = max((inputs for _, inputs in shapes), default=0)
            trials = _FLOAT * (2 * widest**2 + 3 * JUDGING_TOKENS * widths) * self._has_trials(work)
            peaks.append(hessians + block + max(block + activations, rounding, trials))
            peaks.append(peaks[0] + 2 * block + activations + kept if work.steps else 0)
            # Fitting a block needs its last layer's Hessian three times, and that layer's weight a few times more.
            peaks.append(block + activations + 3 * rounding if work.steps else 0)
        largest = max(map(self.sizes.__getitem__, self.rounded), default=0)
        return int(max(peaks)), 6 * tokens * self.width + 2 * _FLOAT * work.scored * self.width + largest // 2

    def disk(self, work: Work) -> tuple[int, int]:
        """Return the most bytes that all ranks have in the store at once, and those that stay until the end."""
        codes = sum(self.sizes[name] for name in self.rounded) * 9 // 8
        results = 2 * sum(work.batches) * rank_count() * self.width * (len(self.walker.layers) + 1)
        outputs = 2 * math.prod(output_blocks(self.width, work.side)) * len(self.walker.layers)
        lasting = codes * 17 // 16 + outputs + bool(work.steps) * codes * 5 // 6
        lasting += 2 * _FLOAT * self.rows * self.width * self._may_rotate(work)
        fitting = lasting + 4 * _FLOAT * sum(work.batches) * rank_count() * self.width if work.steps else 0
        return max(max(codes, results) + codes // 16 + outputs, fitting), lasting

    def seconds_of(self, effort: Effort) -> float:
        """Return the time that an effort takes on batches of a usual size."""
        count = max(2, effort.tokens_for(self.width) // rank_count() // _TIMED_TOKENS)
        steps = min(count, effort.steps_for(self.walker.engine))
        return self.seconds(Work([_TIMED_TOKENS] * count, 0, steps, SIDE))

    def seconds(self, work: Work, blocks_left: float = 1) -> float:
        """Return the time of all that is not text or export. ``blocks_left`` is the share that a stopped run left."""
        rates, layers, ranks = self.rates, self.walker.layers, rank_count()
        ninths, head = work.batches[::HELD_EVERY], 2 * self.logits * self.width * rates.product
        held = sum(ninths if work.steps else ninths[: few_held(ninths)])
        tokens, stored = sum(work.batches) - held, sum(self.sizes.values())
        active = sum(self._active(own) for own in layers)
        passing = len(layers) ** 2 * _RUN_SECONDS * len(work.batches) / sum(work.batches)
        # In rows that are longer than the timed one, attention does as much more as so many weights would.
        length = sum(count**2 for count in work.batches) / sum(work.batches)
        attention = len(layers) * self.width * max(length - _TIMED_TOKENS, 0)
        forward = (active + attention) * rates.forward + passing
        score = rates.exact * (forward + 2 * head) + _SCORING_SWEEPS * self.logits * rates.logit
        hessians = _TRIANGLE * sum(sum(self._hessian_values(own, work.side, of_experts=True)) for own in layers)
        gradient = 2 * head + _GRADIENT_SWEEPS * self.logits * rates.logit
        backward = forward + (active + 3 * attention) * rates.backward + hessians * rates.forward
        plain, guided = (sum(self._rounding(name, guided) for name in self.rounded) / ranks for guided in (False, True))
        before = plain + (held + work.scored) * (forward + score) + tokens * (forward + gradient)
        after = (held + work.scored) * score + 16 * stored * rates.load
        training = rates.exact * (3 * forward + 2 * active * rates.backward) + score
        step = tokens / len(work.batches) * training + 8 * stored * rates.load
        if self._has_trials(work):
            after += blocks_left * (guided + min(held, JUDGING_TOKENS) * (forward + backward))
            before += _STREAM_TRIAL * tokens * (forward + gradient + backward) * self._may_rotate(work)
        if work.steps:  # Fitting runs each block three times, and adds up one layer's input Hessian and its errors.
            widest = sum(max((self.weights.matrix_shape(name)[1] for name in own), default=0) ** 2 for own in layers)
            sums = (_TRIANGLE * widest + active / 3) * rates.forward
            after += tokens * (3 * forward + sums) + held * (4 * forward + score) + guided / 2
        return before * (blocks_left == 1) + blocks_left * (tokens * backward + guided) + work.steps * step + after

    @functools.cached_property
    def rates(self) -> Rates:
        walker = self.walker
        with evaluating(walker.model, keep_buffers=False), full_precision(), fast_products():
            walker.to_device(self.weights.original(self.weights.embedding)[:1])  # A GPU loads its kernels on first use.
            load, block = self._timed(
                lambda: {n: walker.to_device(self.weights.original(n)) for n in walker.block_names[0]}, 1
            )
            forward, backward = self._time_block(block)
            side = min(2 * self.width, 1024 if walker.device.type == "cpu" else 4096)
            x, logits = (torch.ones(shape, device=walker.device) for shape in ((side, side), (32, self.logits or 1)))
            product, softmax = self._timed(lambda: x @ x)[0], self._timed(lambda: logits.softmax(1))[0]
        exact, on_cpu = product, product / 2 / side**3
        if walker.device.type != "cpu":
            small = x[:1024, :1024].cpu()
            on_cpu = self._timed(lambda: small @ small)[0] / 2 / len(small) ** 3
            with full_precision():
                exact = self._timed(lambda: x @ x)[0]
        count = max(1, self._active(walker.layers[0]))
        size = sum(map(torch.numel, block.values()))
        usual = product / 2 / side**3, forward / count, backward / count, load / size, softmax / logits.numel()
        return Rates(*usual, exact / product, on_cpu)

    def _time_block(self, block: dict[str, Tensor]) -> tuple[float, float]:
        """Return the seconds for each token that the first block takes forward, and backward."""
        walker, own = self.walker, {tensor.untyped_storage().data_ptr() for tensor in block.values()}
        length = min(_TIMED_TOKENS, (getattr(self.config, "max_position_embeddings", None) or _TIMED_TOKENS) // 2)
        rows = 1 if walker.device.type == "cpu" else 4
        ids = torch.arange(rows * length, device="cpu").view(rows, length) % self.rows
        saved: dict[int, int] = {}

        def note(x: Tensor) -> Tensor:
            saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x.detach()

        def measured(forward: Any, /, *args: Any, **kwargs: Any) -> None:
            args, kwargs = tree_map_only(Tensor, _tapped, (args, kwargs))
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
                result = next(tensors_in(forward(*args, **kwargs)))
            self._saved = sum(size for place, size in saved.items() if place not in own) / ids.numel()
            back = self._timed(lambda: result.requires_grad and result.backward(result.detach(), retain_graph=True))[0]
            raise EarlyExit((self._timed(lambda: forward(*args, **kwargs))[0] / ids.numel(), back / ids.numel()))

        def source(name: str) -> Tensor:
            return block[name] if name in block else self.weights.original(name)

        replacements = {walker.spec.blocks[0].module: measured}
        inputs = Inputs((), {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
        return walker.run(inputs, source, replacements=replacements, recomputes=False)

    def _rounding(self, name: str, is_guided: bool) -> float:
        """Return the seconds to round a weight, plainly or with Hessians."""
        (outputs, inputs), size = self.weights.matrix_shape(name), self.sizes[name]
        products = size * inputs + self.weights.matrix_count(name) * inputs**3 / 2 + size * min(outputs, self.width)
        return (
            size * self._inner_loop(self.weights.quantizers[name].number, is_guided)
            + is_guided * products * self.rates.product * self.rates.exact
        )

    def _time_inner_loop(self, number: NumberType, is_guided: bool) -> float:
        device, block = self.walker.device, block_of(number)
        side = math.lcm(256, block) if device.type == "cpu" else 2048
        weight = torch.arange(2 * side * side, device=device).sin().view(-1, side)
        identity = torch.eye(side, device=device)
        inputs = factorize(identity.repeat(1, 1, 1), OUTPUT_DAMPING, block) if is_guided else None
        outputs = factorize(identity.repeat(2, 1, 1), OUTPUT_DAMPING) if is_guided else None
        return self._timed(lambda: round_blocks(weight, number, inputs, outputs))[0] / weight.numel()

    def _has_trials(self, work: Work) -> bool:
        return sum(work.batches) * rank_count() >= fewest_tokens(self.width)

    def _may_rotate(self, work: Work) -> bool:
        """Whether the residual stream may be rotated, which makes new tables of the embedding and the head."""
        return self._has_trials(work) and self.weights.head not in ("", self.weights.embedding)

    def _picked(self, name: str) -> float:
        """Return how many rows a weight gets for each token."""
        if name not in self.walker.spec.experts:
            return 1
        picks = getattr(self.config, "num_experts_per_tok", None) or getattr(self.config, "top_k_experts", None) or 2
        return picks if self.weights.is_stack(name) else picks / (getattr(self.config, "num_experts", None) or 8)

    def _active(self, layers: dict[str, Any]) -> float:
        """Return how many of these weights a token is multiplied by."""
        return sum(self._picked(name) * math.prod(self.weights.matrix_shape(name)) for name in layers)

    def _hessian_values(self, layers: dict[str, Any], side: int, *, of_experts: bool = False) -> list[float]:
        """Return the sizes of a block's factors or, ``of_experts`` too, how many of their values each token adds to."""
        followers = {name for group in self.walker.spec.shared_inputs for name in group[1:]}
        values = []
        for name in layers:
            outputs, inputs = self.weights.matrix_shape(name)
            count = self._picked(name) if of_experts else name not in self.walker.spec.experts
            values.append(count * (inputs**2 * (name not in followers) + math.prod(output_blocks(outputs, side))))
        return values

    def _eager_heads(self) -> int:
        """Return for how many heads attention keeps all scores. A GPU has no fused float32 kernel for shared keys."""
        heads = getattr(self.config, "num_attention_heads", None) or 0
        is_eager = vars(self.config).get("_attn_implementation_internal") == "eager"
        shares_keys = vars(self.config).get("num_key_value_heads") not in (None, heads)
        return heads * (is_eager or (shares_keys and self.walker.device.type != "cpu"))


def _tapped(x: Tensor) -> Tensor:
    return x.detach().requires_grad_().clone() if x.is_floating_point() and x.dim() == 3 else x
