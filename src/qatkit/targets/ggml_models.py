"""What llama.cpp takes for granted of each architecture."""

from collections.abc import Iterator

from torch import nn

from qatkit.targets.decoders import RUNTIMES, Condition, LanguageModel, find_decoder, table_runtime

_PLAIN_YARN = {"attention_factor": None, "mscale": None, "beta_fast": 32, "beta_slow": 1, "truncate": True}
_GLOBAL_EVERY, _GEMMA_27B_LAYERS = 6, 62


def language_model(root: nn.Module) -> LanguageModel:
    return find_decoder(root, RUNTIME)


def _conditions(model: LanguageModel) -> Iterator[Condition]:
    config, architecture, rope = model.config, model.architecture, model.rope()
    layers, even_share = config.num_hidden_layers, config.hidden_size // config.num_attention_heads
    if architecture.ropes:
        yield "rope_type", rope.get("rope_type", "default"), architecture.ropes
    if rope.get("rope_type") == "yarn":
        yield from ((key, rope.get(key, usual), (usual,)) for key, usual in _PLAIN_YARN.items())
    if architecture.name != "phi3":
        yield "partial_rotary_factor", rope.get("partial_rotary_factor") or 1, (1,)
    if architecture.name in ("qwen2", "phi3"):
        yield "head_dim", model.head_size, (even_share,)
    if architecture.has_window:
        kinds = ["sliding_attention" if (index + 1) % _GLOBAL_EVERY else "full_attention" for index in range(layers)]
        yield "layer_types", list(config.layer_types), (kinds,)
        yield "the sliding layers' rope_type", model.rope("sliding_attention").get("rope_type", "default"), ("default",)
        scalar = even_share if layers == _GEMMA_27B_LAYERS else model.head_size
        yield "query_pre_attn_scalar", config.query_pre_attn_scalar, (scalar,)


RUNTIMES.append(RUNTIME := table_runtime("llama.cpp", "a .gguf file", _conditions))
