"""How far the quantized model is from the float one. That its file equals it says nothing about this."""

from torch import Tensor

from qatkit.deploy import metrics
from qatkit.deploy.freeze import state
from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.result import FEW_TOKENS, Quality
from qatkit.models.pretrained import generates_text
from qatkit.models.reference import float_model, float_weights
from qatkit.run.padding import real_positions, without_padding
from qatkit.run.runner import FLOAT
from qatkit.support.errors import QuantizationWarning

LEAST_SNR, LEAST_AGREEMENT, MOST_DIVERGENCE = 6.0, 0.7, 1.0
"""A model beyond one of these floors is ruined."""
_FEWEST_VALUES = 16  # Among fewer, a variance is luck.
# In dB against the outputs' variance. On one photo, a ruined ResNet-18 is below 2 and a usable one mostly above 6.
_FAR = 3.0
_CLOSE = 12.0  # Above it, other predictions are near ties, or the outputs are no scores of classes.
_USUAL = 0.25  # A KL divergence that a usable model of few bits stays below on most tokens.


class QualityWarning(QuantizationWarning):
    """The file equals the quantized model, but that is ruined."""


def measure(frozen: FrozenModel) -> Quality:
    """Run the float model on the example, and compare the frozen model's outputs with its own."""
    if not frozen.engine.plan.scopes:
        return Quality(unknown="hand-placed quantizers can't be switched off")
    with float_model(frozen.engine) as is_known, frozen.engine.running(FLOAT), state.kept(frozen.model):
        if not is_known:
            return Quality(unknown="tuning has changed the weights, and the float ones are no longer at hand")
        floats = frozen.run(frozen.inputs)
    masks = real_positions(list(frozen.inputs.items()))
    pairs = {
        name: [without_padding(masks, y) for y in (floats[name], ours)]
        for name, ours in frozen.outputs.items()
        if name not in ("loss", *frozen.state.values()) and ours.shape == floats[name].shape and ours.numel()
    }
    if not pairs:
        return Quality(unknown="the float model's outputs have other shapes")
    if predicts_tokens := generates_text(frozen.model) and "logits" in pairs:
        # The softmax ignores what a token's logits share.
        pairs["logits"] = [y.float() - y.float().nan_to_num(neginf=0).mean(-1, keepdim=True) for y in pairs["logits"]]
    wanted, found = pairs.get("logits", next(iter(pairs.values())))
    same = metrics.same_predictions(wanted, found)
    divergences = metrics.kl_divergence(wanted, found) if predicts_tokens else None
    divergence = None if divergences is None else float(divergences.mean())
    scores = [pair for pair in pairs.values() if pair[0].is_floating_point()]
    # A placeholder such as torch.zeros says nothing about the model.
    is_data = any(len(x) == 1 or bool((x != x[:1]).any()) for x in map(Tensor.flatten, frozen.example.tensors()))
    # The user's own training has fitted the weights to their rounding, so at few bits they are worse without it.
    own_training = frozen.engine.steps > 0 and not float_weights(frozen.engine)
    # In a short text, one or two erratic tokens must not condemn a model that is right on the others.
    is_mostly_right = divergences is not None and divergences.numel() < FEW_TOKENS and divergences.median() < _USUAL
    ruin = _new_nan(scores) if own_training or is_mostly_right else _ruin(scores, same, divergence)
    return Quality(
        snr=min((metrics.snr([a], [b]) for a, b in scores), default=None),
        agreement=None if same is None else float(same.float().mean()),
        predictions=0 if same is None else same.numel(),
        divergence=divergence,
        ruin=ruin if is_data else None,
        own_training=own_training,
    )


def _new_nan(scores: list[list[Tensor]]) -> str | None:
    has_nan = any(found.isnan().any() and not wanted.isnan().any() for wanted, found in scores)
    return "its outputs have NaN" if has_nan else None


def _ruin(scores: list[list[Tensor]], same: Tensor | None, divergence: float | None) -> str | None:
    snr = min((_centered_snr(*pair) for pair in scores), default=None)
    if snr is not None and snr < _FAR:
        return "its error is about as large as the spread of the float model's outputs, or larger"
    if divergence is not None:  # Where many tokens are about as likely, a good model picks another one too.
        return None if divergence <= MOST_DIVERGENCE else "it expects other tokens than the float model does"
    if any(metrics.snr([wanted], [found]) < LEAST_SNR for wanted, found in scores):
        return "its error is at least half as large as the float model's outputs"
    if same is None or (snr is not None and snr > _CLOSE):
        return None
    is_low = same.float().mean() + same.numel() ** -0.5 < LEAST_AGREEMENT  # By two standard errors or more.
    return "too few of its predictions are the float model's" if is_low else None


def _centered_snr(wanted: Tensor, found: Tensor) -> float:
    """An offset that all logits share tells nothing, and must not count as signal."""
    values = wanted[wanted.abs() < 1e4].float()  # Without masked scores.
    mean = values.mean() if values.numel() >= _FEWEST_VALUES and values.std() > 0 else 0
    return metrics.snr([wanted.float() - mean], [found.float() - mean])
