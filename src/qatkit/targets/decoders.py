"""What a row of the table in ``architectures.py`` holds, and how the writers read a model through its row."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from qatkit.models.adapters import tensor_of, unwrapped

Condition = tuple[str, Any, tuple[Any, ...]]
"""The name of a setting, the model's value for it, and the values that a runtime can follow."""

Requirement = Callable[["LanguageModel"], Iterable[Condition]]
"""Returns the conditions that a model must meet. It may read the model's config and row, but not its module."""

Keys = Callable[["LanguageModel"], dict[str, Any]]
"""Returns some keys of a model's GGUF file."""

Arrangement = Callable[["LanguageModel", Any], Iterable[Any]]
"""Takes the ``Origin`` of a tensor, and returns those of the tensors that llama.cpp wants in its place."""

_ANY_LENGTH = 2**20  # The context of a model without positions.


def config_has(**allowed: tuple[Any, ...]) -> Requirement:
    """Return the requirement that each of these keys of the config has one of the given values."""
    return lambda model: [(key, getattr(model.config, key, None), values) for key, values in allowed.items()]


class Architecture(NamedTuple):
    """One architecture, as llama.cpp builds it.

    Attributes:
        name: llama.cpp's name for it, which a GGUF file stores as ``general.architecture``.
        requirements: what a model must meet for llama.cpp.
        keys: what its file holds beyond the sizes that all have. A later one wins.
        arrangements: what is done to its tensors, in this order.
        name_for: gives the ``name`` for a config, where that depends on it.
        ropes: the kinds of rope scaling that llama.cpp has for it. It is empty if there is no rope.
        head: whether llama.cpp needs a head of its ``"own"`` in the file, takes only a ``"tied"`` one, or ``"either"``.
            A model with ``"none"`` predicts no tokens.
        norm_offset: what the model adds to the weight of each norm, 0 or 1.
        window_period: after how many layers llama.cpp expects one with full attention, unless the file says otherwise.
            It is 0 if llama.cpp ignores the sliding windows.
        all_layers_slide: whether ``sliding_window`` applies to every layer if the config has no ``layer_types``.
        interleaves_experts: whether the rows of an expert's gate and up projections take turns.
        rounds_yarn: whether a model is taken although llama.cpp rounds the ends of YaRN's ramp and its config does not.
    """

    name: str = ""
    requirements: tuple[Requirement, ...] = ()
    keys: tuple[Keys, ...] = ()
    arrangements: tuple[Arrangement, ...] = ()
    name_for: Callable[[Any], str] | None = None
    ropes: tuple[str, ...] = ("default", "linear", "yarn")
    head: Literal["either", "own", "tied", "none"] = "either"
    norm_offset: int = 0
    window_period: int = 0
    all_layers_slide: bool = False
    interleaves_experts: bool = False
    rounds_yarn: bool = False

    def extended(self, name: str = "", requirements: tuple[Requirement, ...] = (), **fields: Any) -> "Architecture":
        """Return a row like this one. Requirements, keys and arrangements are added, and other fields replaced."""
        fields |= {field: (*getattr(self, field), *fields.get(field, ())) for field in ("keys", "arrangements")}
        return self._replace(name=name or self.name, requirements=self.requirements + requirements, **fields)


class LanguageModel(NamedTuple):
    """A model of transformers together with its row of the table.

    Attributes:
        whole_config: the model's own config, which may also describe a vision tower.
        model_type: the row's key: the type of the text config, or of one that it derives from.
        architecture: its row, or an empty one if it has none or has a template.
        module: the model itself, or None before its weights are loaded.
        path: where ``module`` lies within the model that was prepared. It is not empty if that is a wrapper.
        template: the ``Template`` that takes the place of a row, if any.
        steps: the pooling and layers of the ``SentenceEncoder`` that has wrapped it, if one has.
    """

    whole_config: Any
    model_type: str
    architecture: Architecture
    module: Any = None
    path: str = ""
    template: Any = None
    steps: Any = None

    @property
    def config(self) -> Any:
        """The config of the text model."""
        return self.whole_config.get_text_config()

    @property
    def class_name(self) -> str:
        """The name of the class of transformers that the model is, or derives from."""
        return next(kind for kind in type(self.module).__mro__ if kind.__module__.startswith("transformers.")).__name__

    @property
    def prefix(self) -> str:
        """What a path in ``module`` starts with in the prepared model."""
        return f"{self.path}." * bool(self.path)

    @property
    def blocks(self) -> str:
        """The path in ``module`` of the text model's list of blocks."""
        return self._tower_and_blocks()[1]

    @property
    def tower(self) -> str:
        """What the paths in ``module`` of the embedding and the blocks start with."""
        return self._tower_and_blocks()[0]

    def _tower_and_blocks(self) -> tuple[str, str]:
        """The blocks are the first list in the innermost module that holds both the embedding and a list."""
        modules, table = dict(self.module.named_modules()), self.module.get_input_embeddings()
        parts = next(path for path, module in modules.items() if module is table).split(".")
        lists = [path for path, module in modules.items() if isinstance(module, nn.ModuleList) and len(module)]
        towers = ("".join(f"{part}." for part in parts[:count]) for count in reversed(range(len(parts))))
        return next((tower, path) for tower in towers for path in lists if path.startswith(tower))

    @property
    def embedding_path(self) -> str | None:
        """The path of the embedding in the prepared model."""
        return self._path_of(self.module.get_input_embeddings())

    @property
    def head_path(self) -> str | None:
        """The path of the output head in the prepared model, if it has one."""
        return self._path_of(self.module.get_output_embeddings())

    def _path_of(self, wanted: nn.Module | None) -> str | None:
        return next(
            (self.prefix + plain_path(p) for p, module in self.module.named_modules() if module is wanted), None
        )

    @property
    def text_paths(self) -> tuple[str, str]:
        """What the paths of the text model's and the head's tensors start with, unlike those of a vision tower."""
        return self.prefix + self.tower, f"{self.head_path}."

    def other_parameters(self) -> set[Tensor]:
        """Return the model's parameters outside the text model and its head."""
        text, named = self.text_paths, self.module.named_parameters(prefix=self.path)
        return {parameter for name, parameter in named if not name.startswith(text) and "qatkit." not in name}

    @property
    def rotary(self) -> Any:
        """The text model's rotary embedding."""
        return self.module.get_submodule(f"{self.tower}rotary_emb")

    def heads(self, layer: int) -> tuple[int, int]:
        """Return how many heads of keys and values a layer has, which groups of query heads share, and their size."""
        config = self.config.per_layer_config[layer] if getattr(self.config, "is_heterogeneous", False) else self.config
        size = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None)
        count = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        return count, size or config.hidden_size // config.num_attention_heads

    @property
    def shared_heads(self) -> int:
        """The number of the last layer's ``heads``."""
        return self.heads(self.config.num_hidden_layers - 1)[0]

    @property
    def head_size(self) -> int:
        return self.heads(self.config.num_hidden_layers - 1)[1]

    @property
    def is_tied(self) -> bool:
        ends = self.module.get_input_embeddings(), self.module.get_output_embeddings()
        if ends[1] is None:
            return False
        first, last = (end.token_adapter.base_layer if hasattr(end, "token_adapter") else end for end in ends)
        return first.weight is last.weight

    @property
    def longrope_switch(self) -> int | None:
        """The length beyond which LongRoPE takes its long factors."""
        return self.rope()["original_max_position_embeddings"] if self.rope_type() == "longrope" else None

    @property
    def has_exact_ramp(self) -> bool:
        """Whether it has YaRN with a ramp whose ends are not rounded to whole features."""
        return self.rope_type() == "yarn" and not self.rope().get("truncate", True)

    @property
    def limiting_window(self) -> int | None:
        """The length of the sliding window, if a layer has it and a text can outgrow it."""
        window, kinds = getattr(self.config, "sliding_window", None), getattr(self.config, "layer_types", None)
        slides = not kinds or "sliding_attention" in kinds
        return window if window and slides and window < longest_text(self.config) else None

    def window(self, layer: int) -> int | None:
        """Return how many tokens a layer's attention sees, if not all."""
        kinds = getattr(self.config, "layer_types", None)
        slides = kinds[layer] == "sliding_attention" if kinds else self.architecture.all_layers_slide
        return self.config.sliding_window if slides else None

    def rope(self, layers: str = "full_attention") -> dict[str, Any]:
        """Return the parameters of the rotary embedding for one kind of layer."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        return rope.get(layers, rope)

    def rope_type(self, layers: str = "full_attention") -> str:
        return self.rope(layers).get("rope_type", "default")

    @property
    def rope_factor(self) -> float:
        """By how much linear scaling or YaRN stretches the context."""
        rope = self.rope()
        return rope.get("factor") or self.config.max_position_embeddings / rope["original_max_position_embeddings"]

    def is_in_block(self, path: str) -> bool:
        """Whether a module of the prepared model is part of a decoder block, unlike the embedding and the head."""
        return path.startswith(f"{self.prefix}{self.blocks}.")

    def tensor_paths(self) -> Iterator[str]:
        """Yield the path in the prepared model of each parameter and buffer, as it is without PEFT's wrappers."""
        for path, module in self.module.named_modules(remove_duplicate=False):
            if path and path == plain_path(path):
                module = unwrapped(module)
                own = (
                    name for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
                )
                # Wrappers, pruning and parametrizations leave these two as attributes of another kind.
                names = dict.fromkeys(("weight", "bias", *own))
                yield from (f"{self.prefix}{path}.{n}" for n in names if isinstance(getattr(module, n, None), Tensor))

    def holder(self, path: str) -> Any:
        """Return the module that has the tensor at a path in the prepared model."""
        return unwrapped(self.module.get_submodule(path.removeprefix(self.prefix).rpartition(".")[0]))

    def tensor(self, path: str) -> Tensor:
        module, _, attribute = path.removeprefix(self.prefix).rpartition(".")
        return tensor_of(self.module.get_submodule(module), attribute)


def longest_text(config: Any) -> int:
    """Return how many tokens a model takes. YaRN and linear scaling are often added to a config with the old length."""
    length = getattr(config, "max_position_embeddings", _ANY_LENGTH)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("linear", "yarn"):  # Gemma's come by the kind of layer, and its length has them.
        return length
    return max(length, int((rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or length)))


def plain_path(path: str) -> str:
    """Return a layer's path without the wrapper that PEFT has put around it."""
    return re.sub(r"(\.(base_layer|token_adapter|original_module|modules_to_save\.[^.]+))+$", "", path)
