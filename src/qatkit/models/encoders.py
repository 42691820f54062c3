"""Sentence encoders: a transformer, and the pooling and layers that its ``modules.json`` lists."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from qatkit.support.errors import QuantizationError

Fetch = Callable[[str], Path | None]


def _weighted_mean(tokens: Tensor, weights: Tensor) -> Tensor:
    return (tokens * weights).sum(1) / weights.sum(1).clamp_min(1e-9)


# By the names of sentence-transformers, and in the order in which it joins them. A mask is [batch, tokens, 1].
POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda tokens, mask: tokens[:, 0],
    "max": lambda tokens, mask: tokens.masked_fill(mask == 0, -1e9).amax(1),
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": lambda tokens, mask: (tokens * mask).sum(1) / mask.sum(1).clamp_min(1e-9).sqrt(),
    "weightedmean": lambda tokens, mask: _weighted_mean(tokens, mask * torch.ones_like(mask).cumsum(1)),
    "lasttoken": lambda tokens, mask: (tokens * mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))).sum(1),
}


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=-1)


class Steps(NamedTuple):
    """What follows the transformer.

    Attributes:
        poolings: keys of ``POOLINGS``, whose results are joined.
        head: the dense layers and the normalization after that.
        pools_prompt: whether the tokens of a prompt that is put before a text count in the pooling.
    """

    poolings: tuple[str, ...] = ("mean",)
    head: tuple[nn.Module, ...] = ()
    pools_prompt: bool = True


class SentenceEncoder(nn.Module):
    """Gives one vector for each text. Rules name the transformer's modules with ``model.`` before them.

    Attributes:
        shows_tokens: whether it first returns the tokens' vectors, for sentence-transformers to pool by itself.
    """

    shows_tokens = False

    def __init__(self, model: Any, steps: Steps | None = None) -> None:
        super().__init__()
        if (
            getattr(model, "pooler", None) is not None
            and "add_pooling_layer" in type(model).__init__.__code__.co_varnames
        ):
            model.pooler = None  # Its result is not used.
        if getattr(model.config, "use_cache", False):
            model.config.use_cache = False
        self.model, self.steps, self.config = model, steps or Steps(), model.config
        self.head = nn.Sequential(*self.steps.head) if self.steps.head else nn.Identity()

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **more: Tensor) -> dict[str, Tensor]:
        tokens = self.model(input_ids=input_ids, attention_mask=attention_mask, **more)[0]
        mask = attention_mask.unsqueeze(-1).to(tokens.dtype)
        joined = torch.cat([POOLINGS[name](tokens, mask) for name in self.steps.poolings], -1)
        pooled = {"sentence_embedding": self.head(joined)}
        return {"last_hidden_state": tokens, **pooled} if self.shows_tokens else pooled


def settings(fetch: Fetch, name: str) -> Any:
    path = fetch(name)
    return {} if path is None else json.loads(path.read_bytes())


def listed_steps(fetch: Fetch) -> Steps:
    """Return the modules that are listed after the transformer. Without a list, that is the mean over the tokens."""
    steps, head = Steps(), list[nn.Module]()
    for module in settings(fetch, "modules.json"):
        kind, folder = module["type"].rpartition(".")[2], module["path"]
        if kind == "Pooling":
            config = settings(fetch, f"{folder}/config.json")
            steps = Steps(_poolings(config), pools_prompt=config.get("include_prompt", True))
        elif kind == "Dense":
            head += _dense(fetch, folder)
        elif kind == "Normalize":
            head.append(_Normalize())
        elif kind != "Transformer":
            raise QuantizationError(
                f"its module {module['type']} is not supported; build the model in file.py:function"
            )
    return steps._replace(head=tuple(head))


def module_files(fetch: Fetch) -> dict[str, Path]:
    """Return what sentence-transformers reads beside the transformer and its tokenizer, by name."""
    names = ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"]
    for folder in filter(None, (module["path"] for module in settings(fetch, "modules.json"))):
        if not re.fullmatch(r"\w[\w.-]*", folder):
            raise QuantizationError(f"its modules.json names {folder!r}, which is no folder inside the model's")
        names += [f"{folder}/{file}" for file in ("config.json", "model.safetensors", "pytorch_model.bin")]
    return {name: path for name in names if (path := fetch(name))}


def _poolings(config: dict[str, Any]) -> tuple[str, ...]:
    named = config.get("pooling_mode")
    flags = {key.removeprefix("pooling_mode_") for key, value in config.items() if value is True}
    flagged = [name for name in POOLINGS if flags & {name, f"{name}_token", f"{name}_tokens"}]
    chosen = tuple([named] if isinstance(named, str) else named or flagged)
    if not chosen or not set(chosen) <= POOLINGS.keys():
        raise QuantizationError(f"its pooling is none of {', '.join(POOLINGS)}; build the model in file.py:function")
    return chosen


def _dense(fetch: Fetch, folder: str) -> list[nn.Module]:
    config = settings(fetch, f"{folder}/config.json")
    layer = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    if path := fetch(f"{folder}/model.safetensors"):
        weights = load_file(path)
    else:
        weights = torch.load(fetch(f"{folder}/pytorch_model.bin") or folder, "cpu", weights_only=True)
    layer.load_state_dict({key.removeprefix("linear."): value for key, value in weights.items()})
    # The name is looked up among PyTorch's activations, never imported.
    name = config.get("activation_function", "Tanh").rpartition(".")[2]
    if name != "Identity" and name not in nn.modules.activation.__all__:
        raise QuantizationError(f"its activation {name} is not PyTorch's; build the model in file.py:function")
    return [layer, getattr(nn, name)()]
