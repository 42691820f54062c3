"""What a row of the table in ``architectures.py`` holds, and how the writers read a model through its row."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from torch import nn

from qatkit.recording.dataflow import Node
from qatkit.support.errors import QuantizationError

Condition = tuple[str, Any, tuple[Any, ...]]
"""The name of a setting, the model's value for it, and the values that a runtime can follow."""

Requirement = Callable[["LanguageModel"], Iterable[Condition]]
"""Returns the conditions that a model must meet. It may read the model's config and row, but not its module."""


def config_has(**allowed: tuple[Any, ...]) -> Requirement:
    """Return the requirement that each of these keys of the config has one of the given values."""
    return lambda model: [(key, getattr(model.config, key, None), values) for key, values in allowed.items()]


class Architecture(NamedTuple):
    """One architecture, as llama.cpp and onnxruntime-genai build it.

    Attributes:
        requirements: what a model must meet for llama.cpp.
        blocks: the path of the list of decoder blocks.
        name: llama.cpp's name for it, which a GGUF file stores as ``general.architecture``.
        genai_type: onnxruntime-genai's name for it, if that is not ``name``.
        outer: maps each tensor outside the blocks to its module's path. Tensors always go by llama.cpp's names.
        inner: does the same for the tensors of one block, with paths that start at the block.
        activation: the function in the feed-forward network. GELU is its tanh approximation.
        ropes: the kinds of rope scaling that llama.cpp has for it. It is empty if positions are learned instead.
        permutes: whether llama.cpp rotates neighbouring features of q and k, where transformers pairs the two halves.
        norm_offset: what the model adds to the weight of each norm.
        has_window: whether llama.cpp implements its sliding windows.
        all_layers_slide: whether ``sliding_window`` applies to every layer if the config has no ``layer_types``.
    """

    requirements: tuple[Requirement, ...] = ()
    blocks: str = "model.layers"
    name: str = ""
    genai_type: str = ""
    outer: Mapping[str, str] = {}
    inner: Mapping[str, str] = {}
    activation: Literal["silu", "gelu"] = "silu"
    ropes: tuple[str, ...] = ("default", "linear", "yarn")
    permutes: bool = False
    norm_offset: float = 0.0
    has_window: bool = False
    all_layers_slide: bool = False


class LanguageModel(NamedTuple):
    """A model of transformers together with its row of the table.

    Attributes:
        whole_config: the model's own config, which may also describe a vision tower.
        model_type: the row's key: the type of the text config, or of one that it derives from.
        architecture: its row, or an empty one if it has none.
        module: the model itself, or None before its weights are loaded.
        path: where ``module`` lies within the model that was prepared. It is not empty if PEFT has wrapped it.
    """

    whole_config: Any
    model_type: str
    architecture: Architecture
    module: Any = None
    path: str = ""

    @property
    def config(self) -> Any:
        """The config of the text model."""
        return self.whole_config.get_text_config()

    @property
    def class_name(self) -> str:
        """The name of the class of transformers that the model is, or derives from."""
        return next(kind for kind in type(self.module).__mro__ if kind.__module__.startswith("transformers.")).__name__

    @property
    def blocks(self) -> str:
        """The path in ``module`` of the text model's list of blocks."""
        modules, table = dict(self.module.named_modules()), self.module.get_input_embeddings()
        parts = next(path for path, module in modules.items() if module is table).split(".")
        lists = [path for path, module in modules.items() if isinstance(module, nn.ModuleList) and len(module)]
        # It is the first list in the innermost module that holds both the embedding and a list.
        holders = (parts[:count] for count in reversed(range(len(parts))))
        return next(path for holder in holders for path in lists if path.split(".")[: len(holder)] == holder)

    @property
    def head_size(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    @property
    def shared_heads(self) -> int:
        """The number of heads of keys and values, which groups of query heads share."""
        return getattr(self.config, "num_key_value_heads", None) or self.config.num_attention_heads

    @property
    def is_tied(self) -> bool:
        ends = self.module.get_input_embeddings(), self.module.get_output_embeddings()
        first, last = (end.token_adapter.base_layer if hasattr(end, "token_adapter") else end for end in ends)
        return first.weight is last.weight

    @property
    def longrope_switch(self) -> int | None:
        """The length beyond which LongRoPE takes its long factors."""
        return self.rope()["original_max_position_embeddings"] if self.rope().get("rope_type") == "longrope" else None

    def window(self, layer: int) -> int | None:
        """Return how many tokens a layer's attention sees, if not all."""
        kinds = getattr(self.config, "layer_types", None)
        slides = kinds[layer] == "sliding_attention" if kinds else self.architecture.all_layers_slide
        return self.config.sliding_window if slides else None

    def rope(self, layers: str = "full_attention") -> dict[str, Any]:
        """Return the parameters of the rotary embedding for one kind of layer."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        return rope.get(layers, rope)

    def is_in_block(self, path: str) -> bool:
        """Whether a module of the prepared model is part of a decoder block, unlike the embedding and the head."""
        return path.removeprefix(f"{self.path}.").startswith(f"{self.blocks}.")

    def tensors(self) -> Iterator[tuple[str, str]]:
        """Yield the name of each tensor, without ``.weight``, and the path of its module in the prepared model."""
        prefix, architecture = f"{self.path}." * bool(self.path), self.architecture
        yield from ((name, prefix + path) for name, path in architecture.outer.items())
        for index in range(self.config.num_hidden_layers):
            for name, path in architecture.inner.items():
                yield f"blk.{index}.{name}", f"{prefix}{architecture.blocks}.{index}.{path}"

    def tensor_namer(self, runtime: str) -> Callable[[Node], str]:
        """Return a function that gives the name of a recorded layer's tensor, and raises for a layer that has none."""
        names = {path: name for name, path in self.tensors()}

        def tensor_name(node: Node) -> str:
            if (name := names.get(plain_path(node.module), names.get(node.weights[0].path or ""))) is None:
                raise QuantizationError(f"{node.name} is no layer of {self.architecture.name} as {runtime} runs it")
            return name

        return tensor_name


def longest_text(config: Any) -> int:
    """Return how many tokens a model takes. YaRN and linear scaling are often added to a config with the old length."""
    length, rope = config.max_position_embeddings, getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("linear", "yarn"):  # Gemma's come by the kind of layer, and its length has them.
        return length
    return max(length, int((rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or length)))


def plain_path(path: str) -> str:
    """Return a layer's path without the wrapper that PEFT has put around it."""
    return re.sub(r"(\.(base_layer|token_adapter|original_module|modules_to_save\.[^.]+))+$", "", path)
