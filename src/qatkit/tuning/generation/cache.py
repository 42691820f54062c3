"""The keys, values and recurrent states of the passages that are being written. On the CPU they lie on disk."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatkit.support import scratch

_STATE_BYTES = 2 * 128 * 4  # For each channel of the hidden state, about as in Mamba 2 and Gated DeltaNet.


class CacheSize(NamedTuple):
    """What one passage takes in all layers: values for each token, and the bytes of its recurrent states."""

    token_values: int
    state_bytes: int

    def bytes_for(self, tokens: int, dtype: torch.dtype) -> int:
        return tokens * self.token_values * dtype.itemsize + self.state_bytes


def cache_size(config: Any) -> CacheSize:
    """Estimate it from the config of the decoder."""
    from transformers import cache_utils

    values = states = 0
    layers = cache_utils.DynamicCache(config=config).layers or [cache_utils.DynamicLayer()] * config.num_hidden_layers
    for index, layer in enumerate(layers):
        own = config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config
        if isinstance(layer, cache_utils.DynamicLayer) and (heads := getattr(own, "num_attention_heads", None)):
            size = getattr(own, "qk_head_dim", None) or getattr(own, "head_dim", None) or own.hidden_size // heads
            values += 2 * size * (getattr(own, "num_key_value_heads", None) or heads)
        if hasattr(layer, "recurrent_states"):
            states += _STATE_BYTES * own.hidden_size
    return CacheSize(values, states)


def new_cache(config: Any, length: int) -> Any:
    """Return a cache for so many tokens that grows in place. The usual one copies itself for each token."""
    from transformers import cache_utils

    cache = cache_utils.DynamicCache(config=config)
    plain = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)  # A window's mask hides older tokens.
    for index, layer in enumerate(cache.layers):
        if type(layer) in plain:
            cache.layers[index] = _in_place_layer()(length)
        elif hasattr(layer, "recurrent_states"):
            cache.layers[index] = _states_on_disk(layer.__class__)(layer)
    return cache


def room_for(length: int, token: Tensor) -> Tensor:
    """Return zeros for so many keys or values like one token's, which are ``[rows, heads, size]``."""
    shape = (length, *token.shape)  # With tokens outermost, a step changes only pages that no other step does.
    return (scratch.zeros(shape, token.dtype) if token.is_cpu else token.new_zeros(shape)).permute(1, 2, 0, 3)


@functools.cache
def _in_place_layer() -> Callable[[int], Any]:
    from transformers import cache_utils

    class Layer(cache_utils.DynamicLayer):
        def __init__(self, length: int) -> None:
            super().__init__()
            self.length = length

        def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
            if not (start := self.get_seq_length()):
                self.lazy_initialization(keys, values)
                self.room = [room_for(self.length, x[:, :, 0]) for x in (keys, values)]
            self.keys, self.values = (room[:, :, : start + keys.shape[2]] for room in self.room)
            self.keys[:, :, start:], self.values[:, :, start:] = keys, values
            return self.keys, self.values

    return Layer


@functools.cache
def _states_on_disk(kind: Any) -> Callable[[Any], Any]:
    class Layer(kind):
        def __init__(self, layer: Any) -> None:
            self.__dict__ = dict(vars(layer))

        def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
            super().lazy_initialization(*args, **kwargs)
            for states in (self.conv_states, self.recurrent_states):
                for key, state in states.items() if isinstance(states, dict) else ():
                    if state is not None and state.is_cpu and not scratch.is_mapped(state):
                        states[key] = scratch.copy(state)

    return Layer
