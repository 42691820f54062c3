"""How llama.cpp turns the tokens' vectors into one result for each text: an embedding, or a classifier's scores."""

import functools
from typing import Any

from torch import nn

from qatkit.models import encoders
from qatkit.models.pretrained import source_file
from qatkit.support.errors import QuantizationError
from qatkit.targets.decoders import LanguageModel

RANK = "rank"
DECODERS = ("llama", "mistral", "qwen2", "qwen3")
"""The types of decoder that are also written without their head, as embedders."""

_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3, RANK: 4}  # By the names of sentence-transformers.


def is_classifier(model: LanguageModel) -> bool:
    return model.architecture.head == "none" and model.class_name.endswith("ForSequenceClassification")


def pooling_of(model: LanguageModel) -> str | None:
    """Return the pooling, or None for a model that predicts tokens. Raise if llama.cpp can't compute the result."""
    is_encoder = model.architecture.head == "none"
    if is_classifier(model):
        return RANK
    if model.head_path and not is_encoder:
        return None
    if model.module.base_model is not model.module:
        raise _refusal(model, "it does not compute that head. For embeddings, prepare model.base_model")
    if not is_encoder and model.model_type not in DECODERS:
        raise _refusal(model, f"of the decoders, only {', '.join(DECODERS)} are written as embedders")
    if not is_encoder and not getattr(model.config, "is_causal", True):
        raise _refusal(model, "it runs a decoder only with is_causal=True")
    steps = model.steps or encoders.listed_steps(functools.partial(source_file, model.module))
    if len(steps.poolings) > 1 or steps.poolings[0] not in _TYPES:
        named = " and ".join(steps.poolings)
        raise _refusal(model, f"its pooling is {named}, and llama.cpp takes one of mean, cls and lasttoken")
    if any(isinstance(step, nn.Linear) for step in steps.head):
        raise _refusal(model, "its modules.json lists a Dense layer, which llama.cpp would leave out")
    if not steps.pools_prompt:
        raise _refusal(model, "its pooling has include_prompt=False, and llama.cpp pools all tokens")
    return steps.poolings[0]


def keys(model: LanguageModel) -> dict[str, Any]:
    if (pooling := pooling_of(model)) is None:
        return {}
    labels = [str(label) for _, label in sorted(model.config.id2label.items())] if pooling == RANK else None
    return {"pooling_type": _TYPES[pooling], "classifier_output_labels": labels}


def _refusal(model: LanguageModel, reason: str) -> QuantizationError:
    return QuantizationError(
        f"qatkit can't write this {model.class_name} for llama.cpp: {reason}. A .onnx file holds any such model whole"
    )
