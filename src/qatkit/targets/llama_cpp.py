"""llama.cpp, and with it Ollama and LM Studio: weights in ggml's types, mixed as ``llama-quantize`` mixes them."""

from torch import nn

from qatkit.formats.format import Format, type_of
from qatkit.formats.types import GGML_TYPES
from qatkit.models.pretrained import own_preprocessor
from qatkit.recording.calls import STACK
from qatkit.recording.dataflow import Node
from qatkit.targets.architectures import ARCHITECTURES
from qatkit.targets.ggml_tokenizers import tokenization
from qatkit.targets.matching import find_language_model
from qatkit.targets.target import LayerFormat, Op, Target

LLAMA_CPP = "llama.cpp"

# A row whose length is no multiple of its type's block gets this type instead or, if that does not fit either, float16.
_FALLBACKS = {"q2_k": "q4_0", "q3_k": "q4_0", "iq4_xs": "iq4_nl", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}


def mixed(base: str, tensor: str, layer: int, layers: int, heads_per_key: int) -> str:
    """Return the type that ``llama-quantize`` gives one tensor in a file that is named after the type ``base``."""
    is_values, is_down = tensor in ("attn_v", "attn_qkv"), tensor.startswith("ffn_down")
    if tensor == "output":
        return "q8_0" if base == "q8_0" else "q6_k"
    if base in ("q4_k", "q5_k") and (is_values or is_down):
        is_outer = layer < layers // 8 or layer >= 7 * layers // 8
        return "q6_k" if is_outer or (layer - layers // 8) % 3 == 2 else base
    if base == "q3_k" and (is_values or is_down or tensor == "attn_output"):
        return "q5_k" if (is_values and layer < 2) or (is_down and layer < layers // 16) else "q4_k"
    if base == "q2_k" and (is_values or is_down or tensor == "attn_output"):
        return "q4_k" if is_values and heads_per_key >= 4 else "q3_k"
    return "q5_k" if base.startswith("iq4") and is_values and heads_per_key >= 4 else base


def _layer_formats(root: nn.Module) -> LayerFormat:
    model = find_language_model(root, LLAMA_CPP)
    if (tokenizer := own_preprocessor(model.module, downloads=False)) is not None:
        tokenization(tokenizer)  # It refuses a tokenizer that llama.cpp lacks, before any tuning.
    config, tensor_name = model.config, model.tensor_namer(LLAMA_CPP)

    def layer_format(node: Node, format: Format, from_recipe: bool) -> Format | None:
        if (name := tensor_name(node)) == "position_embd":
            return None
        if format.type not in GGML_TYPES:
            return format  # ``Target.formats`` refuses it, with advice.
        *block, tensor = ("output" if model.is_tied and name == "token_embd" else name).split(".")
        place = (
            int(block[1]) if block else 0,
            config.num_hidden_layers,
            config.num_attention_heads // model.shared_heads,
        )
        wanted = mixed(format.type, tensor, *place) if from_recipe else format.type
        length = node.row_length
        choices = (Format(type=type) for type in (wanted, _FALLBACKS.get(wanted, wanted)))
        return next((f for f in choices if (blocks := type_of(f).blocks) and length % blocks.span == 0), None)

    return layer_format


TARGET = Target(
    name=LLAMA_CPP,
    ops=dict.fromkeys(("linear", "addmm", "embedding", STACK), Op()),
    writer="qatkit.deploy.writers.gguf.writer:WRITER",
    runtime="qatkit.deploy.runtimes.llama_cpp:RUNTIME",
    suffix=".gguf",
    types=GGML_TYPES,
    recipes=("q4_k_m", "q8_0"),
    refusal=lambda weight, activation: "rounds activations by itself; use activation=None" if activation else None,
    architectures={model_type: row.requirements for model_type, row in ARCHITECTURES.items()},
    layer_formats=_layer_formats,
)
