"""The writer of the folder."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir
from torch import nn

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.result import ExportResult
from qatkit.deploy.runtimes import genai
from qatkit.deploy.verify.predictions import naming_a_full_disk, warn, warn_of_rowless_tokens
from qatkit.deploy.writers.genai import judging
from qatkit.deploy.writers.genai.decoder import Decoder
from qatkit.deploy.writers.genai.layers import Tap
from qatkit.deploy.writers.onnx.lowering import shape_of
from qatkit.deploy.writers.writer import Writer, Written
from qatkit.models import pretrained
from qatkit.targets import generating
from qatkit.targets.decoders import LanguageModel, longest_text
from qatkit.targets.genai import NAME, language_model

# The runtime's "gpt2" is another layout of the cache.
_MODEL_TYPES = {"gemma3": "gemma3_text", "gpt2": "decoder"}
_HOLDER = f"a folder for {NAME}"
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


@dataclass
class GenaiFolder(Written):
    taps: dict[str, Tap] = field(default_factory=dict)
    tokenizer: Any = None


class GenaiWriter(Writer):
    traces = False

    def require_runtime(self) -> None:
        genai.library()

    def check(self, model: nn.Module, tokenizer: Any) -> None:
        generating.fitting_tokenizer(language_model(model).module, tokenizer, _HOLDER)

    def write(self, frozen: FrozenModel, path: Path) -> GenaiFolder:
        model = language_model(frozen.model)
        tokenizer = generating.fitting_tokenizer(model.module, frozen.tokenizer, _HOLDER)
        warn_of_rowless_tokens(model.module, tokenizer)
        if (turn := model.longrope_switch) and turn < model.config.max_position_embeddings:
            warn(
                f"LongRoPE changes all angles after {turn} tokens, and {NAME} keeps its cache when appended tokens "
                "cross that; at that point, give the whole text to a new Generator"
            )
        decoder, graph = Decoder(frozen, model), path / "model.onnx"
        tensors = (value.const_value for value in decoder.onnx.graph.initializers.values())
        size = sum(tensor.nbytes for tensor in tensors if tensor is not None)
        with naming_a_full_disk(path, size):
            generating.save(model.module, tokenizer, path, use_cache=True)
            _spell_out_digits(path / "tokenizer.json")
            ir.save(decoder.onnx, graph, format="protobuf", external_data="model.onnx_data")
        (path / "genai_config.json").write_text(json.dumps(_config(model, tokenizer), indent=2), encoding="utf-8")
        inputs = {value.name or "": shape_of(value) for value in decoder.graph.inputs}
        outputs = tuple(value.name or "" for value in decoder.graph.outputs)
        files = [path / "model.onnx_data", graph]
        types = {name: "float32" if name.startswith("past") else "int64" for name in inputs}
        return GenaiFolder(files, inputs, outputs=outputs, types=types, taps=decoder.taps, tokenizer=tokenizer)

    def judged(self, result: ExportResult, frozen: FrozenModel, written: GenaiFolder) -> ExportResult:
        return judging.judged(result, frozen, written.files[-1], written.taps, written.tokenizer)

    def tokens_per_second(self, path: Path, count: int) -> float:
        return genai.tokens_per_second(genai.load(path), count)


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


def _config(model: LanguageModel, tokenizer: Any) -> dict[str, Any]:
    config, ends = model.config, generating.end_tokens(model.module, tokenizer)

    def token(role: str) -> int:
        sources = model.module.generation_config, config, tokenizer
        given = (getattr(source, f"{role}_token_id", None) for source in sources)
        return next((index for index in given if index is not None and 0 <= index < config.vocab_size), ends[0])

    decoder = {
        "filename": "model.onnx",
        "session_options": {"provider_options": []},
        "head_size": model.head_size,
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "num_key_value_heads": model.shared_heads,
        "num_hidden_layers": config.num_hidden_layers,
        "inputs": {name: name for name in ("input_ids", "attention_mask")}
        | {f"past_{part}_names": f"past_key_values.%d.{part}" for part in ("key", "value")},
        "outputs": {"logits": "logits"} | {f"present_{part}_names": f"present.%d.{part}" for part in ("key", "value")},
    }
    return {
        "model": {
            "type": _MODEL_TYPES.get(model.architecture.name, model.architecture.name),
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
