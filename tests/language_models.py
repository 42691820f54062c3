"""Tiny random language models of each architecture that llama.cpp runs, and small tokenizers of each kind."""

import copy
import functools
import json
import subprocess

import pytest
import torch

from qatkit.deploy.runtimes import llama_cpp
from qatkit.deploy.verify.tokens import AWKWARD, PROSE
from qatkit.models import pretrained
from qatkit.targets.gguf.tokenizers import SPLITS

transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
pytest.importorskip("gguf")

needs_llama_cpp = pytest.mark.skipif(
    not llama_cpp.installed("tokenize", "perplexity", "quantize", "bench"), reason="llama.cpp is not on PATH"
)
TEXT = [PROSE, AWKWARD]
TEMPLATE = "{% for m in messages %}<|user|>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
VOCABULARY = 640

_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_LONGROPE = {"short_factor": [1.0] * 6, "long_factor": [1.0, 1.5, 2, 3, 4, 6], "partial_rotary_factor": 0.75}
_LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
_YARN = _LINEAR | {"rope_type": "yarn", "original_max_position_embeddings": 128}
MODELS = {
    "llama": ("Llama", "llama-bpe", {"tie_word_embeddings": True}),
    "llama3": ("Llama", "llama-bpe", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **_LLAMA3}}),
    "llama_biases": ("Llama", "smollm", {"attention_bias": True, "mlp_bias": True, "rope_parameters": _LINEAR}),
    "mistral": ("Mistral", "pieces", {"head_dim": 32, "sliding_window": None}),
    "qwen2": ("Qwen2", "qwen2", {"rope_parameters": _YARN}),
    "qwen3": ("Qwen3", "tekken", {"head_dim": 32}),
    "gemma3": (
        "Gemma3Text",
        "gemma",
        {
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "sliding_window": 16,
            "num_hidden_layers": 6,
            "rope_parameters": {
                "full_attention": _LINEAR,
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            },
        },
    ),
    "phi3": ("Phi3", "dbrx", {}),
    "phi3_long": (
        "Phi3",
        "gpt-4o",
        {
            "original_max_position_embeddings": 64,
            "rope_parameters": {"rope_type": "longrope", "rope_theta": 500.0, **_LONGROPE},
        },
    ),
    "gpt2": ("GPT2", "gpt-2", {}),
}


@functools.cache
def tokenizer(kind="llama-bpe"):
    split, is_pieces = tokenizers.pre_tokenizers, kind in ("pieces", "gemma")
    steps = next((steps for steps, name in SPLITS.items() if name == kind), ())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    known = {"digits": split.Digits(True), "gpt-2's words": split.ByteLevel(False)}
    known["bytes"] = split.ByteLevel(False, use_regex=False)
    parts = [known.get(s) or split.Split(tokenizers.Regex(s), "isolated") for s in steps if s != "whole words first"]
    backend.pre_tokenizer = split.Metaspace() if is_pieces else split.Sequence(parts)
    special = ["<unk>", "<s>", "</s>", "<|user|>"] + [f"<0x{byte:02X}>" for byte in range(256 * is_pieces)]
    options = {"limit_alphabet": 60} if is_pieces else {"initial_alphabet": split.ByteLevel.alphabet()}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, special_tokens=special, show_progress=False, **options)
    backend.train_from_iterator(TEXT, trainer)
    data = json.loads(backend.to_str())
    data["added_tokens"] = data["added_tokens"][:4]
    data["model"] |= {"byte_fallback": is_pieces, "ignore_merges": "whole words first" in steps}
    backend = tokenizers.Tokenizer.from_str(json.dumps(data))
    backend.decoder = tokenizers.decoders.Metaspace() if is_pieces else tokenizers.decoders.ByteLevel()
    if is_pieces:
        marks = [tokenizers.normalizers.Prepend("▁")] * (kind == "pieces") + [tokenizers.normalizers.Replace(" ", "▁")]
        backend.normalizer, backend.pre_tokenizer = tokenizers.normalizers.Sequence(marks), None
    if is_pieces or kind == "llama-bpe":
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **names)


def build(name="llama", width=64, **changes):
    """Return a model whose attention, norms and biases all matter, and its tokenizer."""
    family, kind, settings = MODELS[name]
    sizes = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512}
    if family != "GPT2":
        sizes |= {"intermediate_size": 2 * width, "num_key_value_heads": 2}
    ids = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    config = getattr(transformers, f"{family}Config")(**(sizes | ids | json.loads(json.dumps(settings)) | changes))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 2:
                parameter.normal_(0, width**-0.5)
            else:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model, tokenizer(kind)


def with_marks(own, *marks):
    """Return a copy of a tokenizer with more special tokens, and their ids."""
    own = copy.deepcopy(own)
    own.add_tokens(list(marks), special_tokens=True)
    return own, own.convert_tokens_to_ids([str(mark) for mark in marks])


def always_says(model, token):
    """Make ``token`` by far the likeliest after any text. The head must not be tied."""
    model.get_input_embeddings().weight.data[:, 0] = 30
    model.lm_head.weight.data[token, 0] = 2
    return model


def saved_as_smollm(folder):
    """Save a model whose tokenizer.json splits digits, and whose config names a class that does not."""
    for part in build("llama_biases"):
        part.save_pretrained(folder)
    with pretrained.edited(folder / "tokenizer_config.json") as config:
        config["tokenizer_class"] = "GPT2Tokenizer"
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def whole_log(command, last, **options):
    """Run a program of llama.cpp until its log gets as far as ``last``. On a busy machine it may exit before that."""
    for _ in range(10):
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", **options)
        assert not done.returncode, done.stderr[-2000:]
        if last in done.stdout + done.stderr:
            return done
    pytest.fail(f"{command[0]} never printed {last!r}: {done.stderr[-2000:]}")


def batches(count=9, rows=2, length=32):
    return [{"input_ids": torch.randint(3, 600, (rows, length))} for _ in range(count)]
