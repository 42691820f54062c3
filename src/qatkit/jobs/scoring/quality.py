"""Whether a file's scores are below the floor that anyone would ship, or miss ``--max-loss``, and what to try then."""

import math
from typing import Any

from qatkit.deploy.quality import LEAST_AGREEMENT, LEAST_SNR, MOST_DIVERGENCE
from qatkit.jobs.dataset import Batches, Dataset
from qatkit.jobs.scoring.blockwise import UNTYPED
from qatkit.jobs.scoring.loss import measured_loss
from qatkit.jobs.scoring.metrics import METRICS
from qatkit.jobs.scoring.scorer import Scorer
from qatkit.jobs.settings import Settings
from qatkit.jobs.tasks.measures import Scores
from qatkit.passes import defaults
from qatkit.passes.recipe import as_recipe
from qatkit.targets import TARGETS
from qatkit.targets.target import Target

_LEAST_COSINE, _LEAST_CORRELATION = 0.9, 0.7
# One other word changes all that a model writes after it, so two good texts may have little in common.
_LEAST_SAME_WORDS = 0.25
_LEAST_MINORITY_AGREEMENT = 0.25
_KEPT_SHARE = 0.5  # Of a score on the labels.
_MOST_ADDED_WORD_ERRORS = 0.25
_ROUNDING = 1e-9  # Two of 200 samples are one point, and not a hair more.
_FOR_TOKEN_TYPES = (
    "No recipe helps, since the float model is ruined too without its token types, which llama.cpp lacks. Write a "
    ".onnx file or a folder with --target vllm, or take a model without token types, such as one built on XLM-R"
)
_FOR_BAD_LUCK = "That is within two standard errors, and may be luck. Score more samples"
_WIDER_RECIPES = ("int8", "w8a8", "w8a16")
_WIDEST_FOR_LANGUAGE_MODELS = ("q8_0", "w8a8", "w8")


def verdict(scores: dict[str, Scores], scored: Batches, settings: Settings, recipe: str) -> str | None:
    """Return the message for a run whose last model is ruined, and None for any other. The scores are ``as_data``."""
    floats, *_, ours = scores.values()
    if (fault := ruin(ours, floats, len(scored.samples), generates=scored.loaded.task.generates)) is None:
        return None
    target, has_report = TARGETS[settings.target], settings.report is not None
    remedy = advice(recipe.lower(), target, trained=bool(settings.steps), has_report=has_report)
    if settings.chooses_bits:
        remedy = "Try a larger --size" if settings.size else "Try a smaller --max-loss"
        remedy += ", or --effort thorough" * (settings.effort != "thorough")
    if UNTYPED in scores and ruin(scores[UNTYPED], floats, len(scored.samples)):
        remedy = _FOR_TOKEN_TYPES
    return f"{settings.output} computes what the quantized model does, but that is ruined: {fault}. {remedy}"


def budget_data(scorer: Scorer, dataset: Dataset, settings: Settings) -> dict[str, Any]:
    """Return what ``--json`` tells of ``--max-loss``: the written model's loss, and the message if that is too much."""
    (name, (points, error)), budget, missed = measured_loss(scorer, dataset.scoring), settings.max_loss or 0, None
    if not points <= budget + _ROUNDING:
        remedy = "Give --data that is like the scored samples" if points - 2 * error > budget else _FOR_BAD_LUCK
        missed = (
            f"{settings.output} loses {points:.3g} {METRICS[name].unit}, and so misses --max-loss {budget:g}. "
            f"{remedy}, or ask for a smaller loss, which gives a larger and safer file"
        )
    figures = {"points": points, "standard_error": error}
    loss = {"score": name} | {key: value if math.isfinite(value) else None for key, value in figures.items()}
    return {"max_loss": budget, "loss": loss, "missed": missed}


def ruin(ours: Scores, floats: Scores, samples: int, *, generates: bool = False) -> str | None:
    """Say which score shows that the model is ruined, if one does. With ``generates``, agreement is on words."""
    found = {name: value for name, value in ours.items() if value is not None}
    known = {name: value for name, value in floats.items() if value is not None}

    def is_below(name: str, floor: float) -> bool:
        """Whether a share is two standard errors under a floor, so that a few unlucky samples ruin nothing."""
        return name in found and found[name] < floor - 2 * math.sqrt(floor * (1 - floor) / samples)

    if "perplexity" in known:
        # Where tokens are nearly tied, the top one says little. The log of this ratio estimates the KL divergence.
        if not (perplexity := found.get("perplexity", math.inf)) < known["perplexity"] * math.exp(MOST_DIVERGENCE):
            return f"its perplexity is {perplexity:,.1f}, and float's {known['perplexity']:,.1f}"
        if found.get("divergence", 0) > MOST_DIVERGENCE:
            return f"its KL divergence from float is {found['divergence']:.2f}"
        return None
    if is_below("agreement", _LEAST_SAME_WORDS if generates else LEAST_AGREEMENT):
        return f"only {found['agreement']:.0%} of its {'words' if generates else 'predictions'} agree with float's"
    if found.get("minority_agreement", 1) < _LEAST_MINORITY_AGREEMENT:
        return f"it keeps only {found['minority_agreement']:.0%} of float's predictions outside the most common class"
    if is_below("kept_boxes", LEAST_AGREEMENT):
        return f"it keeps only {found['kept_boxes']:.0%} of float's confident boxes"
    for name, title in (("accuracy", "accuracy"), ("f1", "F1"), ("ndcg", "nDCG"), ("rouge_l", "ROUGE-L")):
        if is_below(name, _KEPT_SHARE * known.get(name, 0)):
            return f"its {title} is {found[name]:.0%}, and float's {known[name]:.0%}"
    if known.get("wer", 1) < 1 and found["wer"] > known["wer"] + _MOST_ADDED_WORD_ERRORS:
        return f"its word error rate is {found['wer']:.0%}, and float's {known['wer']:.0%}"
    for name, floor in (("cosine", _LEAST_COSINE), ("correlation", _LEAST_CORRELATION)):
        if name in known and not found.get(name, math.nan) >= floor:
            return f"its {name} with float's outputs is {found.get(name, math.nan):.2f}"
    if (
        not found.keys() & {"agreement", "kept_boxes", "cosine", "correlation"}
        and found.get("snr", math.inf) < LEAST_SNR
    ):
        return f"its outputs are only {found['snr']:.1f} dB above their error"
    return None


def advice(recipe: str, target: Target, *, trained: bool, has_report: bool) -> str:
    """Say what to try for a ruined model, with options that the target takes."""
    ladder = _WIDEST_FOR_LANGUAGE_MODELS if target.is_for_language_models else _WIDER_RECIPES
    wider = ladder[ladder.index(recipe) + 1 :] if recipe in ladder else ladder
    ways = [f"--recipe {name}" for name in wider if defaults.takes(target, as_recipe(name, target))][:2]
    training = "--effort thorough" if target.is_for_language_models else "leaving out --steps 0"
    ways += ["more --steps and --data" if trained else f"{training}, so that it trains"]
    ways += [f"{'the report' if has_report else '--report page.html'}, which names the layers that need more bits"]
    return f"Try {', or '.join(ways)}"
