"""A file of a language model's weights against what it should compute: the frozen weights, in float32."""

import contextlib
import copy
import inspect
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit.deploy import metrics
from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.freeze.streaming import StreamedLayers
from qatkit.deploy.runtimes.float32 import in_float32
from qatkit.deploy.runtimes.runtime import LanguageRuntime, Predictions, runtime_of
from qatkit.deploy.verify.layers import Fault, LayerComparison
from qatkit.deploy.verify.tokens import AWKWARD, PROSE, plain_text
from qatkit.deploy.writers.written import WrittenWeights
from qatkit.formats.pieces import in_pieces
from qatkit.formats.types import FLOAT_TYPES, NUMBER_TYPES
from qatkit.models.encoders import POOLINGS, SentenceEncoder
from qatkit.plan import TEMPLATE_MATCH, Site
from qatkit.quantizers.quantizer import Clip, Quantizer
from qatkit.recording.calls import ROLES, STACK, Call
from qatkit.run.runner import Grids, Handler, OnGrid, Runner, Write
from qatkit.snapshots import device_of
from qatkit.support.errors import explained
from qatkit.targets.matching import find_language_model

_NOISE_ROOM = 4.0  # Times the divergence that rounding the activations causes in PyTorch.
_FLOAT_ROOM = 1e-4  # As a share of the spread of the logits.
_FLIPPED = 0.1  # The share of the tokens that may go to other experts.
_NOT_IN_THE_FILE = "Remove any hook or change that is not in the weights or the config"
_OF_A_TEMPLATE = "Export the untuned model with the recipe 'f16': if that fails too, the template itself is wrong"


class LanguageRun:
    """The file in its runtime, on a text with all kinds of tokens."""

    def __init__(self, frozen: FrozenModel, written: WrittenWeights, path: Path) -> None:
        runtime = runtime_of(frozen.target)
        assert isinstance(runtime, LanguageRuntime)
        self.frozen, self.written, self.runtime, self.path = frozen, written, runtime, path
        self.model = find_language_model(frozen.model, frozen.target.name).module
        self.has_head = self.model.get_output_embeddings() is not None
        self.has_experts = any("topk" in kinds for kinds in frozen.readers.values())
        self.length = min(runtime.sample_length, written.longest_run)
        with explained(f"{runtime.name} could not load the exported model"):
            self.session = runtime.session(path, written.tokenizer, **written.runtime_options)

    def compare_layers(self) -> LayerComparison | None:
        """Return None if the runtime shows no layer's result."""
        if self.written.tapped is None:
            return None
        (tapped, taps), tokens = self.written.tapped(), self.session.row_of(PROSE + AWKWARD, self.length)
        with explained(f"{self.runtime.name} could not run the exported model"):
            results = self.session.layer_results(tapped, tokens)
        if tapped not in (self.path, *self.written.files):  # A folder is published with all that is in it.
            tapped.unlink()
        theirs = {index: tap.read(results) for index, tap in taps.items()}
        comparison = LayerComparison(self.frozen, theirs, advice=_NOT_IN_THE_FILE)
        _FrozenWeights(self, [_Rounding(self.runtime.shows_quantized_inputs)], comparison).logits(tokens)
        return comparison

    def compare_outputs(self) -> tuple[Fault | None, dict[str, Any]]:
        """The logits may be a few times as far off as the model's own are when its activations round otherwise."""
        pooling = self.written.runtime_options.get("pooling")  # With one, the runtime does not show its token ids.
        with explained(f"{self.runtime.name} could not run the exported model"):
            predictions = self.session.predict(plain_text(self.written) if pooling else PROSE + AWKWARD, self.length)
        roundings = [_Rounding(True)]
        if self.frozen.activations or self.runtime.rounds_blocks:
            roundings.append(_Rounding(False, self.runtime.rounds_blocks))
        found, (expected, *otherwise) = predictions.logits, self._references(predictions, roundings, pooling)
        distances = self._distances(expected, found)
        noise = self._distances(expected, otherwise.pop()) if otherwise else torch.zeros(1)
        floor = _FLOAT_ROOM * (_spread(expected) if self.has_head else float(expected.square().mean()) / 2)
        distance, fault = float(distances.mean()), None
        if not (math.isfinite(distance) and _is_explained(distances, noise, floor, self.has_experts)):
            detail = (
                f"of {self.runtime.version()} have a {'KL divergence' if self.has_head else 'squared distance'} of "
                f"{distance:.2g} from the model's, and rounded activations explain {float(noise.mean()):.2g}"
            )
            advice = _OF_A_TEMPLATE if TEMPLATE_MATCH in self.frozen.engine.plan.request else _NOT_IN_THE_FILE
            fault = Fault("the predictions", detail, advice=advice)
        of_tokens = {"agreement": metrics.agreement(expected, found), "divergence": distance} if self.has_head else {}
        centered = [y - y.mean(-1, keepdim=True) * self.has_head for y in (expected, found)]
        snr, shapes = metrics.snr(centered[:1], centered[1:]), tuple({"input_ids": call} for call in predictions.calls)
        return fault, {"compared_shapes": shapes, "snr": snr, **of_tokens}

    def _references(self, predictions: Predictions, roundings: list["_Rounding"], pooling: str | None) -> list[Tensor]:
        """Return the model's predictions with each rounding, from one pass over its weights where that can be.

        It can't where a layer's input may be other than the batch's rows in their order, as for experts or positions.
        """
        has_stacks = any(layer.site.kind == STACK for layer in self.frozen.layers.values())
        is_narrow = self.frozen.engine.plan.recipe_field("float_type")
        is_apart = self.has_experts or has_stacks or is_narrow or predictions.mask is not None
        runs = [[rounding] for rounding in roundings] if is_apart else [roundings]
        return [y for run in runs for y in _like(predictions, _FrozenWeights(self, run), pooling).chunk(len(run))]

    def _distances(self, expected: Tensor, found: Tensor) -> Tensor:
        """Return one for each token. Without a head, the outputs are hidden states or scores, and no distribution."""
        distances = (
            metrics.kl_divergence(expected, found) if self.has_head else (expected - found).square().mean(-1) / 2
        )
        return distances.flatten()


def _is_explained(distances: Tensor, noise: Tensor, floor: float, has_experts: bool) -> bool:
    """A near tie between two experts flips on rounding, and changes that token's whole output.

    So there the few worst tokens are left out of the mean, and the median has to be as small as it is without flips.
    """
    if not has_experts:
        return bool(distances.mean() <= _NOISE_ROOM * noise.mean() + floor)
    usual = distances.sort().values[: math.ceil(len(distances) * (1 - _FLIPPED))]
    return _is_explained(usual, noise, floor, False) and bool(
        distances.median() <= _NOISE_ROOM * noise.median() + floor
    )


class _Rounding(NamedTuple):
    """How a run rounds the inputs of layers.

    Attributes:
        quantizes_inputs: whether they go through their quantizers.
        rounds_blocks: whether the inputs of weights in blocks get 8 bits in those blocks, as in the fast kernels.
    """

    quantizes_inputs: bool
    rounds_blocks: bool = False


class _FrozenWeights(Handler):
    """One run of the model with its frozen weights.

    Attributes:
        roundings: the batch holds the tokens once for each.
        comparison: is given each layer's result.
        gains: by the id of a buffer, what the runtime has in its place.
    """

    def __init__(self, run: LanguageRun, roundings: list[_Rounding], comparison: LayerComparison | None = None) -> None:
        frozen = self.frozen = run.frozen
        self.comparison, self.gains = comparison, _embedding_gains(run.model, run.written.embedding_gain_type)
        self.roundings, self.rounds_blocks = roundings, all(rounding.rounds_blocks for rounding in roundings)
        self.streamed = StreamedLayers(frozen.is_mapped, frozen.device)
        self._cuts_logits = "logits_to_keep" in inspect.signature(type(run.model).forward).parameters
        self._stack: tuple[Tensor, Any] | None = None  # The last that was read, and the length of its blocks.
        self._narrow = FLOAT_TYPES.get(frozen.engine.plan.recipe_field("float_type")) if self.rounds_blocks else None
        self.layers = {layer.name: (index, layer.weight) for index, layer in frozen.layers.items()}

    def logits(self, tokens: Tensor, mask: Tensor | None = None, places: slice = slice(None)) -> Tensor:
        """Return the transformer's first output, which in an embedder is the tokens' vectors."""
        model = root.model if isinstance(root := self.frozen.model, SentenceEncoder) else root
        inputs = {"input_ids": tokens} | ({} if mask is None else {"attention_mask": mask})
        given: dict[str, Any] = {k: x.repeat(len(self.roundings), 1).to(device_of(model)) for k, x in inputs.items()}
        if self._cuts_logits and (places.start or 0) < 0:
            given["logits_to_keep"] = -places.start
        with self.frozen.engine.running(self), _with_ggml_ramp(self.frozen):
            logits = model(**given, use_cache=False)[0]
        return logits[:, places].float().cpu()

    def _each(self, x: Tensor, change: Callable[[Tensor], Tensor], applies: list[bool]) -> Tensor:
        """Change the part of the batch that belongs to each rounding which ``applies``."""
        if all(applies) or not any(applies):
            return change(x) if all(applies) else x
        parts = zip(x.tensor_split(len(applies)), applies, strict=True)
        return torch.cat([change(part) if is_changed else part for part, is_changed in parts])

    def op(self, run: Runner, call: Call) -> Any:
        if call.kind == "to" and id(call.args[0]) in self.gains:
            return self.gains[id(call.args[0])]
        is_grouped, original = call.kind.startswith("grouped_mm"), call.func
        if self.frozen.target.ggml and (is_grouped or call.kind in ("linear", "addmm")):
            call.func = lambda *args, **kwargs: original(*self._as_multiplied(args), **kwargs)
        result = in_float32(call, run.dispatch)
        if self._narrow and call.kind == "embedding":
            return result.to(self._narrow).float()
        if self.frozen.target.ggml and call.kind in ("to", "type_as") and result.dtype in FLOAT_TYPES.values():
            # Some layers round their input to the type of their weights, which llama.cpp does not.
            return call.args[0] if call.args[0].dtype == torch.float32 and result.dim() > 1 else result
        return result

    def _as_multiplied(self, args: tuple[Any, ...]) -> list[Any]:
        """Return a product's operands in float32, with the rounding that a file of 16 bits or a stack's blocks add."""
        is_matrix = [isinstance(x, Tensor) and x.is_floating_point() and x.dim() > 1 for x in args]
        found = [x.to(self._narrow or x.dtype).float() if wide else x for x, wide in zip(args, is_matrix, strict=True)]
        if self.rounds_blocks and self._stack is not None and len(args) > 1:
            stack, span = self._stack
            if args[1].untyped_storage().data_ptr() == stack.untyped_storage().data_ptr():
                found[0] = _in_8_bits(found[0], span)
        return found

    def activation(self, run: Runner, quantizer: Quantizer, x: Tensor, clip: Clip, write: Write) -> OnGrid:
        applies = [rounding.quantizes_inputs for rounding in self.roundings]
        return OnGrid(self._each(x, lambda part: quantizer(part.float()), applies))

    def compute(self, run: Runner, site: Site, call: Call, grids: Grids) -> Any:
        if site.name not in self.layers:
            return call.run()
        index, weight = self.layers[site.name]
        span = blocks.span if (blocks := NUMBER_TYPES[weight.type].blocks) else weight.groups.block
        if site.kind == STACK:
            self._stack = None  # Its memory is free for the next.
            self._stack = self.streamed.stack(weight, call.weights()[0], torch.float32), span
            return self._stack[0]
        x = call.get(ROLES[site.kind].input)
        if span and x.is_floating_point():
            applies = [rounding.rounds_blocks for rounding in self.roundings]
            x = self._each(x, lambda part: _in_8_bits(part, span), applies)
        result = self.streamed.layer(site, call, weight, x, torch.float32)
        if self.comparison is not None and index in (theirs := self.comparison.theirs):
            theirs[index] = theirs[index].to(result).reshape(result.shape)
            self.comparison.compare(index, result)
        return result

    def unplanned(self, run: Runner, name: str) -> None:
        pass


def _embedding_gains(model: Any, dtype: torch.dtype | None) -> dict[int, Tensor]:
    """Gemma multiplies its embeddings by the root of their width, rounded to its own type. A runtime may differ."""
    tables = (table for table in model.modules() if dtype and "scalar_embed_scale" in vars(table))
    return {
        id(table.embed_scale): table.embed_scale.new_tensor(table.scalar_embed_scale, dtype=dtype).float()
        for table in tables
    }


@contextlib.contextmanager
def _with_ggml_ramp(frozen: FrozenModel) -> Iterator[None]:
    """Give a model the only frequencies that llama.cpp has for YaRN. The writer has warned of that."""
    with contextlib.ExitStack() as stack:
        if frozen.target.ggml and (model := find_language_model(frozen.model, frozen.target.name)).has_exact_ramp:
            config, rotary = copy.deepcopy(model.config), model.rotary
            config.rope_parameters["truncate"] = True
            stack.callback(setattr, rotary, "inv_freq", rotary.inv_freq)
            rotary.inv_freq = type(rotary)(config).inv_freq.to(rotary.inv_freq.device)
        yield


def _in_8_bits(x: Tensor, span: int) -> Tensor:
    parts = x.unflatten(-1, (-1, span))
    step = parts.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return ((parts / step).round() * step).flatten(-2)


def _like(predictions: Predictions, model: _FrozenWeights, pooling: str | None) -> Tensor:
    """Return the model's logits for the same tokens, at the same places, and cut off as the runtime cuts them."""
    if (mask := predictions.mask) is not None:
        outputs = model.logits(predictions.tokens, mask)  # A classifier has pooled by itself.
        return POOLINGS[pooling](outputs, mask.unsqueeze(-1).float()) if pooling in POOLINGS else outputs
    logits = model.logits(predictions.tokens, places=predictions.places)[..., : predictions.logits.shape[-1]]
    for row in logits if predictions.depth is not None else ():
        row.copy_(row.log_softmax(-1))
        row.clamp_min_(row.amax(-1, keepdim=True) - predictions.depth)
    return logits


def _spread(logits: Tensor) -> float:
    """Return half the variance of the logits under their own softmax: to second order, the divergence from chance."""
    variances = []
    for piece in (piece for row in logits for piece in in_pieces(torch.atleast_2d(row))):
        weights = piece.softmax(-1)
        deviations = piece - (weights * piece).sum(-1, keepdim=True)
        variances.append(deviations.square_().mul_(weights).sum(-1))
    return float(torch.cat(variances).mean()) / 2
