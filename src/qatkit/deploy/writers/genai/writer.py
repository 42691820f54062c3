"""The writer of folders for onnxruntime-genai."""

import functools
import json
from pathlib import Path
from typing import Any

import onnx_ir as ir
from torch import Tensor, nn

from qatkit.deploy.runtimes import genai
from qatkit.deploy.writers.genai.decoder import decoder_graph
from qatkit.deploy.writers.genai.graph import STATES, DecoderGraph
from qatkit.deploy.writers.named_layers import NamedLayers
from qatkit.deploy.writers.onnx.lowering import shape_of
from qatkit.deploy.writers.onnx.taps import tapped_copy
from qatkit.deploy.writers.writer import WeightWriter, naming_a_full_disk
from qatkit.deploy.writers.written import WrittenWeights
from qatkit.models import pretrained
from qatkit.support.errors import warn
from qatkit.support.folders import CARD_BYTES
from qatkit.targets import generating
from qatkit.targets.decoders import LanguageModel, longest_text
from qatkit.targets.genai import GENAI
from qatkit.targets.matching import find_language_model

_GRAPH_BYTES, _NODE_BYTES = 8192, 1536  # Upper bounds: for the graph's fixed part, and for each tensor's nodes.
_ALIGNED_FROM, _ALIGNMENT = 1 << 20, 1 << 16  # In the data file, ONNX aligns each tensor of more bytes.
_IR_VERSION = 10
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


class GenaiWriter(WeightWriter):
    description = f"a folder for {GENAI}"

    def write_weights(self, layers: NamedLayers, model: LanguageModel, tokenizer: Any, path: Path) -> WrittenWeights:
        if (turn := model.longrope_switch) and turn < model.config.max_position_embeddings:
            warn(
                f"LongRoPE changes all angles after {turn} tokens, and {GENAI} keeps its cache when appended tokens "
                "cross that; at that point, give the whole text to a new Generator"
            )
        if towers := [key for key in ("vision", "audio") if getattr(model.whole_config, f"{key}_config", None)]:
            warn(f"the folder for {GENAI} holds only the text model, and takes no {' or '.join(towers)} inputs")
        decoder, graph = decoder_graph(layers, model), path / "model.onnx"
        whole = ir.Model(decoder.graph, ir_version=_IR_VERSION, producer_name="qatkit")
        tensors = (value.const_value for value in decoder.graph.initializers.values())
        size = sum(tensor.nbytes for tensor in tensors if tensor is not None)
        with naming_a_full_disk(path, size):
            generating.save(model.module, tokenizer, path, use_cache=True)
            _spell_out_digits(path / "tokenizer.json")
            ir.save(whole, graph, format="protobuf", external_data="model.onnx_data")
        (path / "genai_config.json").write_text(json.dumps(_config(decoder, tokenizer), indent=2), encoding="utf-8")
        inputs = {value.name or "": shape_of(value) for value in decoder.graph.inputs}
        positions = getattr(model.config, "max_position_embeddings", longest_text(model.config))
        return WrittenWeights(
            [path / "model.onnx_data", graph],
            inputs,
            outputs=tuple(value.name or "" for value in decoder.graph.outputs),
            types={name: "float32" if name.startswith("past") else "int64" for name in inputs},
            tapped=functools.partial(tapped_copy, graph, layers.by_index(decoder.taps)),
            tokenizer=tokenizer,
            longest_run=genai.longest_run(positions, model.longrope_switch),
        )

    def most_other_bytes(self, model: nn.Module, quantized: list[Tensor], floats: list[Tensor]) -> int:
        decoder = find_language_model(model, GENAI)
        config, left_out = decoder.config, decoder.other_parameters()
        floats = [tensor for tensor in floats if tensor not in left_out]
        stored = [tensor.nbytes if tensor.dim() > 1 else 4 * tensor.numel() for tensor in floats]
        # At 8 bits in the shortest blocks, a weight has a byte of codes and an eighth of scales. Q, K and V are joined.
        counts = [weight.numel() for weight in quantized]
        for layer in range(config.num_hidden_layers if hasattr(config, "num_attention_heads") else 0):
            shared_heads, size = decoder.heads(layer)
            counts.append((config.num_attention_heads + 2 * shared_heads) * size * config.hidden_size)
        aligned = sum(size > _ALIGNED_FROM for size in (*stored, *counts, *(count // 8 for count in counts)))
        graph = _GRAPH_BYTES + (len(quantized) + len(floats)) * _NODE_BYTES
        return graph + CARD_BYTES + sum(stored) + aligned * _ALIGNMENT


def _spell_out_digits(path: Path) -> None:
    """The runtime skips a rule for digits, such as SmolLM2's. It follows the same steps as regular expressions."""
    if not path.exists():
        return
    with pretrained.edited(path) as data:
        match steps := (data["pre_tokenizer"] or {}).get("pretokenizers"):
            case [
                {"type": "Digits"} as digits,
                {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True} as last,
            ]:
                patterns = r"\p{N}" if digits["individual_digits"] else r"\p{N}+", _GPT2_WORDS
                split = {"type": "Split", "behavior": "Isolated", "invert": False}
                steps[1:] = [
                    *(split | {"pattern": {"Regex": regex}} for regex in patterns),
                    last | {"use_regex": False},
                ]


def _config(graph: DecoderGraph, tokenizer: Any) -> dict[str, Any]:
    model, config, states = graph.model, graph.config, [kind for kind in STATES if kind in graph.states]
    ends = generating.end_tokens(model.module, tokenizer)
    shared_heads, _, head_size = graph.states.get("key") or graph.states["recurrent"]

    def token(role: str) -> int:
        sources = model.module.generation_config, config, tokenizer
        given = (getattr(source, f"{role}_token_id", None) for source in sources)
        return next((index for index in given if index is not None and 0 <= index < config.vocab_size), ends[0])

    decoder = {
        "filename": "model.onnx",
        "session_options": {"provider_options": []},
        "head_size": head_size,
        "hidden_size": config.hidden_size,
        "num_attention_heads": getattr(config, "num_attention_heads", shared_heads),
        "num_key_value_heads": shared_heads,
        "num_hidden_layers": config.num_hidden_layers,
        "inputs": {name: name for name in ("input_ids", "attention_mask")}
        | {f"past_{part}_names": STATES[part][0] for part in states},
        "outputs": {"logits": "logits"} | {f"present_{part}_names": STATES[part][1] for part in states},
    }
    if graph.decoder.type == "lfm2":
        decoder |= {"layer_types": list(config.layer_types), "conv_cache_size": config.conv_L_cache - 1}
    return {
        "model": {
            "type": graph.decoder.type,
            "vocab_size": config.vocab_size,
            "context_length": longest_text(config),
            "bos_token_id": token("bos"),
            "eos_token_id": ends,
            "pad_token_id": token("pad"),
            "decoder": decoder,
        },
        "search": {"max_length": longest_text(config), "past_present_share_buffer": True, **_search(model)},
    }


def _search(model: LanguageModel) -> dict[str, Any]:
    """The runtime has no ``min_p``, and like transformers it is greedy unless it is told to sample."""
    settings, rows = generating.sampling(model.module), model.config.vocab_size
    settings.pop("min_p", None)
    if "top_k" in settings:
        settings |= {"top_k": min(settings["top_k"], rows), "temperature": settings["temperature"] or 1.0}
    return settings | {"do_sample": bool(model.module.generation_config.do_sample)}


WRITER = GenaiWriter()
