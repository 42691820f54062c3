"""A file of a language model's weights against what it should compute: the frozen weights, in float32."""

import math
from pathlib import Path
from typing import Any

from torch import Tensor

from qatkit.deploy import metrics
from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.runtimes.runtime import LanguageRuntime, Predictions, runtime_of
from qatkit.deploy.runtimes.vllm import in_float32
from qatkit.deploy.verify.layers import Fault, LayerComparison
from qatkit.deploy.verify.tokens import AWKWARD, PROSE
from qatkit.deploy.writers.written import WrittenWeights
from qatkit.formats.types import NUMBER_TYPES
from qatkit.plan import Site
from qatkit.recording.calls import ROLES, STACK, Call
from qatkit.run.runner import Grids, Handler, Runner
from qatkit.snapshots import device_of
from qatkit.support.errors import explained
from qatkit.targets.matching import find_language_model

_NOISE_ROOM = 4.0  # Times the divergence that rounding the activations causes in PyTorch.
_FLOAT_ROOM = 1e-4  # As a share of the spread of the logits.
_NOT_IN_THE_FILE = "Remove any hook or change that is not in the weights or the config"


class LanguageRun:
    """The file in its runtime, on a text with all kinds of tokens."""

    def __init__(self, frozen: FrozenModel, written: WrittenWeights, path: Path) -> None:
        runtime = runtime_of(frozen.target)
        assert isinstance(runtime, LanguageRuntime)
        self.frozen, self.written, self.runtime, self.path = frozen, written, runtime, path
        self.model = find_language_model(frozen.model, frozen.target.name).module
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
        _FrozenWeights(self.frozen, self.runtime.shows_quantized_inputs, comparison=comparison).logits(tokens)
        return comparison

    def compare_outputs(self) -> tuple[Fault | None, dict[str, Any]]:
        """The logits may be a few times as far off as the model's own are when its activations round otherwise."""
        with explained(f"{self.runtime.name} could not run the exported model"):
            predictions = self.session.predict(PROSE + AWKWARD, self.length)
        found, expected = predictions.logits, _like(predictions, _FrozenWeights(self.frozen, True))
        noise = 0.0
        if self.frozen.activations or self.runtime.rounds_blocks:
            otherwise = _FrozenWeights(self.frozen, False, rounds_blocks=self.runtime.rounds_blocks)
            noise = float(metrics.kl_divergence(expected, _like(predictions, otherwise)).mean())
        distance, fault = float(metrics.kl_divergence(expected, found).mean()), None
        if not (math.isfinite(distance) and distance <= _NOISE_ROOM * noise + _FLOAT_ROOM * _spread(expected)):
            detail = (
                f"of {self.runtime.version()} have a KL divergence of {distance:.2g} from the model's, and 8-bit "
                f"activations explain {noise:.2g}"
            )
            fault = Fault("the predictions", detail, advice=_NOT_IN_THE_FILE)
        centered = [logits - logits.mean(-1, keepdim=True) for logits in (expected, found)]
        snr, shapes = metrics.snr(centered[:1], centered[1:]), tuple({"input_ids": call} for call in predictions.calls)
        agreement = metrics.agreement(expected, found)
        return fault, {"compared_shapes": shapes, "snr": snr, "agreement": agreement, "divergence": distance}


class _FrozenWeights(Handler):
    """One run of the model with its frozen weights.

    Attributes:
        quantizes_inputs: whether the inputs of layers go through their quantizers.
        rounds_blocks: whether the inputs of weights in blocks get 8 bits in those blocks, as in the fast kernels.
        comparison: is given each layer's result.
    """

    def __init__(
        self,
        frozen: FrozenModel,
        quantizes_inputs: bool,
        *,
        rounds_blocks: bool = False,
        comparison: LayerComparison | None = None,
    ) -> None:
        self.frozen, self.comparison = frozen, comparison
        self.quantizes_inputs, self.rounds_blocks = quantizes_inputs, rounds_blocks
        self.layers = {layer.name: (index, layer.weight) for index, layer in frozen.layers.items()}

    def logits(self, tokens: Tensor) -> Tensor:
        with self.frozen.engine.running(self):
            logits = self.frozen.model(input_ids=tokens.to(device_of(self.frozen.model)), use_cache=False).logits
        return logits.float().cpu()

    def op(self, run: Runner, call: Call) -> Any:
        return in_float32(call, run.dispatch)

    def compute(self, run: Runner, site: Site, call: Call, grids: Grids) -> Any:
        if site.name not in self.layers:
            return call.run()
        index, weight = self.layers[site.name]
        if site.kind == STACK:
            return weight.dequantize()
        roles = ROLES[site.kind]
        x, blocks = call.get(roles.input), NUMBER_TYPES[weight.type].blocks
        for name in site.inputs.values() if self.quantizes_inputs else ():
            x = run.engine.quantizers[name](x.float())
        if self.rounds_blocks and (span := blocks.span if blocks else weight.groups.block) and x.is_floating_point():
            parts = x.unflatten(-1, (-1, span))
            step = parts.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
            x = ((parts / step).round() * step).flatten(-2)
        result = call.run_on(x, weight.dequantize(), call.get(roles.bias))
        if self.comparison is not None and index in (theirs := self.comparison.theirs):
            theirs[index] = theirs[index].to(result).reshape(result.shape)
            self.comparison.compare(index, result)
        return result

    def unplanned(self, run: Runner, name: str) -> None:
        pass


def _like(predictions: Predictions, model: _FrozenWeights) -> Tensor:
    """Return the model's logits for the same tokens, at the same places, and cut off as the runtime cuts them."""
    logits = model.logits(predictions.tokens)[:, predictions.places]
    if predictions.depth is None:
        return logits
    logits = logits.log_softmax(-1)
    return logits.clamp_min_(logits.amax(-1, keepdim=True) - predictions.depth)


def _spread(logits: Tensor) -> float:
    """Return half the variance of the logits under their own softmax: to second order, the divergence from chance."""
    weights = logits.softmax(-1)
    deviations = logits - (weights * logits).sum(-1, keepdim=True)
    return float(deviations.square_().mul_(weights).sum(-1).mean()) / 2
