"""The writer of the folder."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from qatkit import pretrained
from qatkit.deploy.frozen import FrozenModel
from qatkit.deploy.genai import judging, runtime
from qatkit.deploy.genai.decoder import Decoder
from qatkit.deploy.genai.layers import Tap
from qatkit.deploy.onnx.lowering import shape_of
from qatkit.deploy.result import ExportResult
from qatkit.deploy.writer import Writer, Written
from qatkit.targets.decoders import LanguageModel
from qatkit.targets.genai import language_model

# The runtime's "gpt2" is another layout of the cache.
_MODEL_TYPES = {"gemma3": "gemma3_text", "gpt2": "decoder"}
_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")


@dataclass
class GenaiFolder(Written):
    taps: dict[str, Tap] = field(default_factory=dict)
    tokenizer: Any = None


class GenaiWriter(Writer):
    traces = False

    def require_runtime(self) -> None:
        runtime.library()

    def write(self, frozen: FrozenModel, path: Path) -> GenaiFolder:
        model = language_model(frozen.model)
        tokenizer = pretrained.required_tokenizer(model.module, frozen.tokenizer, "a folder for onnxruntime-genai")
        pretrained.save(model.module, tokenizer, path, use_cache=True)
        decoder, graph = Decoder(frozen, model), path / "model.onnx"
        ir.save(decoder.onnx, graph, format="protobuf", external_data="model.onnx_data")
        (path / "genai_config.json").write_text(json.dumps(_config(model, tokenizer), indent=2), encoding="utf-8")
        inputs = {value.name or "": shape_of(value) for value in decoder.graph.inputs}
        outputs = tuple(value.name or "" for value in decoder.graph.outputs)
        files = [path / "model.onnx_data", graph]
        return GenaiFolder(files, inputs, outputs=outputs, taps=decoder.taps, tokenizer=tokenizer)

    def judged(self, result: ExportResult, frozen: FrozenModel, written: GenaiFolder) -> ExportResult:
        return judging.judged(result, frozen, written.files[-1], written.taps, written.tokenizer)

    def tokens_per_second(self, path: Path, count: int) -> float:
        return runtime.tokens_per_second(runtime.load(path), count)


def _config(model: LanguageModel, tokenizer: Any) -> dict[str, Any]:
    config, generation = model.config, model.module.generation_config

    def token(role: str, otherwise: Any) -> Any:
        given = (getattr(source, f"{role}_token_id", None) for source in (generation, config, tokenizer))
        return next((ids for ids in given if ids is not None), otherwise)

    ends = token("eos", 0)
    first_end = ends if isinstance(ends, int) else ends[0]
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
    sampling = {key: value for key in _SAMPLING if (value := getattr(generation, key, None)) is not None}
    return {
        "model": {
            "type": _MODEL_TYPES.get(model.architecture.name, model.architecture.name),
            "vocab_size": config.vocab_size,
            "context_length": config.max_position_embeddings,
            "bos_token_id": token("bos", first_end),
            "eos_token_id": ends,
            "pad_token_id": token("pad", first_end),
            "decoder": decoder,
        },
        "search": {"max_length": config.max_position_embeddings, "past_present_share_buffer": True, **sampling},
    }


WRITER = GenaiWriter()
