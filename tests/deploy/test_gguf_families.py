"""Every family that has a row, run by llama.cpp."""

import re
import subprocess

import pytest
import torch

import qatkit
from qatkit import QuantizationError, VerificationError
from qatkit.inspection.gguf_file import GgufFindings
from qatkit.targets.architectures import ARCHITECTURES
from qatkit.targets.gguf import keys
from qatkit.targets.matching import require_config
from tests import families
from tests.families import FAMILIES, RELATIVES
from tests.language_models import needs_llama_cpp, tokenizer, transformers

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.filterwarnings("ignore::qatkit.QuantizationWarning")

DECODERS = {name: family for name, family in (FAMILIES | RELATIVES).items() if name != "bert"}
EXAMPLE = torch.arange(20, 36).view(1, 16)
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
_PLAIN = {"rope_type": "default", "rope_theta": 1e4}
_SLIDING, _FULL = "sliding_attention", "full_attention"
VARIANTS = {
    "deepseek with yarn": ("deepseek_v3", {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}),
    "deepseek without a latent for queries": ("deepseek_v3", {"q_lora_rank": None, "topk_group": 2, "v_head_dim": 32}),
    "gemma 4 that shares keys": (
        "gemma4_text",
        {"num_hidden_layers": 4, "layer_types": [_SLIDING, _FULL] * 2, "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True},
    ),
    "gemma 4 with experts": (
        "gemma4_text",
        {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    ),
    "gemma 3 with a shorter pattern": ("gemma3_text", {"num_hidden_layers": 2, "layer_types": [_SLIDING, _FULL]}),
    "gemma 3 without a window": ("gemma3_text", {"num_hidden_layers": 2, "layer_types": [_FULL] * 2}),
    "dense granite hybrid": ("granite_moe_hybrid", {"num_local_experts": 0, "num_experts_per_tok": 0}),
    "granite hybrid with only attention": (
        "granite_moe_hybrid",
        {"num_local_experts": 0, "layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    ),
    "granite hybrid with rope": ("granite_moe_hybrid", {"position_embedding_type": "rope", "mamba_n_groups": 2}),
    "glm with head norms": ("glm4_moe", {"use_qk_norm": True, "norm_topk_prob": False, "routed_scaling_factor": 2.5}),
    "mamba with groups": ("mamba2", {"n_groups": 4, "tie_word_embeddings": True}),
    "ministral beyond its first length": (
        "ministral3",
        {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}},
    ),
    "olmo with yarn": ("olmo3", {"rope_parameters": {_FULL: _YARN | {"attention_factor": 1.4}, _SLIDING: _PLAIN}}),
    "sequential and tied neox": ("gpt_neox", {"use_parallel_residual": False, "tie_word_embeddings": True}),
    "three values for each key": ("qwen3_5_text", {"linear_num_value_heads": 6}),
    "lfm with a derived width": ("lfm2", {"block_auto_adjust_ff_dim": True, "intermediate_size": 900}),
}


def exported(model, recipe, path, **options):
    return qatkit.export(
        qatkit.prepare(model, EXAMPLE, recipe), EXAMPLE, path, tokenizer=tokenizer("smollm"), **options
    )


def types_in(path):
    return {tensor.name: tensor.tensor_type.name.lower() for tensor in gguf.GGUFReader(path).tensors}


def slow_but(names, *quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@needs_llama_cpp
@pytest.mark.parametrize("name", slow_but(DECODERS, "granite_moe_hybrid", "qwen3_5_text"))
def test_llama_cpp_runs_each_family(name, tmp_path):
    assert exported(DECODERS[name](tmp_path, dtype=torch.bfloat16), "q4_k_m", tmp_path / "model.gguf").verified


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_other_settings_agree_with_transformers_in_float(variant, tmp_path):
    name, changes = VARIANTS[variant]
    assert exported(DECODERS[name](tmp_path, **changes), "f16", tmp_path / "model.gguf").verified


@needs_llama_cpp
@pytest.mark.slow
def test_gemma_is_verified_at_a_width_whose_root_is_rounded(tmp_path, monkeypatch):
    monkeypatch.setattr(families, "HIDDEN", 96)
    model = DECODERS["gemma4_text"](tmp_path, dtype=torch.bfloat16, hidden_size=96)
    assert exported(model, "f16", tmp_path / "model.gguf").verified


def test_a_convolution_in_float32_is_no_fallback_to_inspect(tmp_path):
    exported(DECODERS["lfm2"](tmp_path), "q4_k_m", path := tmp_path / "model.gguf", verify=False)
    assert not GgufFindings(path).risks


def test_a_model_that_no_target_knows_is_sent_to_the_template():
    with pytest.raises(QuantizationError, match=r"Nor does another .* --template"):
        require_config(transformers.BloomConfig(), "mlx")


@pytest.mark.slow
def test_each_row_has_a_family(tmp_path):
    tested = {family(tmp_path / name).config.get_text_config().model_type for name, family in DECODERS.items()}
    assert {name for name, row in ARCHITECTURES.items() if row.head != "none"} == tested | {"gpt2"}


@needs_llama_cpp
@pytest.mark.parametrize(("recipe", "dtype"), [("f16", torch.bfloat16), ("bf16", torch.float32)])
def test_the_float_recipes_need_no_tuning(recipe, dtype, tmp_path):
    model = qatkit.prepare(DECODERS["gpt_oss"](tmp_path, dtype=dtype), EXAMPLE, recipe)
    before = {name: tensor.clone() for name, tensor in model.named_parameters()}
    for tune in (qatkit.calibrate, qatkit.refine, qatkit.finetune):
        tune(model, [EXAMPLE])
    assert all(tensor.equal(before[name]) for name, tensor in model.named_parameters())
    result = qatkit.export(model, EXAMPLE, path := tmp_path / "model.gguf", tokenizer=tokenizer("smollm"))
    assert result.verified and not result.float_layers
    types = types_in(path)
    assert (types["blk.0.ffn_up_exps.weight"], types["blk.0.ffn_gate_inp.weight"]) == (recipe, "f32")
    assert (
        gguf.GGUFReader(path).fields["general.file_type"].contents() == gguf.LlamaFileType[f"MOSTLY_{recipe.upper()}"]
    )
    with pytest.raises(QuantizationError, match="type of GGUF files"):
        qatkit.prepare(DECODERS["llama"](tmp_path), EXAMPLE, recipe, target="onnxruntime")


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mixtral", {"num_local_experts": 8}),
        ("glm4_moe", {"num_hidden_layers": 4, "num_key_value_heads": 1}),
        ("lfm2", {"num_hidden_layers": 5, "layer_types": ["conv", _FULL, "conv", _FULL, _FULL]}),
    ],
)
def test_experts_and_hybrids_get_the_types_of_llama_quantize(name, changes, tmp_path):
    floats, path = tmp_path / "float.gguf", tmp_path / "model.gguf"
    exported(DECODERS[name](tmp_path, **changes), "f16", floats, verify=False)
    for recipe in ("q4_k_m", "q4_k_s", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k"):
        log = subprocess.run(
            ["llama-quantize", "--dry-run", floats, recipe], check=True, capture_output=True, text=True
        )
        exported(DECODERS[name](tmp_path, **changes), recipe, path, verify=False)
        ours = {name: type for name, type in types_in(path).items() if type != "f32"}
        assert ours == dict(re.findall(r"\] (\S+) .* -> .*\((\w+)\)", log.stderr.lower())), recipe


@needs_llama_cpp
@pytest.mark.parametrize("fault", slow_but(("one expert", "count", "scale"), "one expert"))
def test_a_wrong_mixture_of_experts_fails_verification(fault, tmp_path, monkeypatch):
    model, right = DECODERS["glm4_moe"](tmp_path), keys.of_row
    wrong = {"count": {"expert_used_count": 3}, "scale": {"expert_weights_scale": 1.3}}.get(fault, {})
    monkeypatch.setattr(keys, "of_row", lambda model: right(model) | wrong)
    if fault == "one expert":
        experts = model.model.layers[1].mlp.experts
        experts.register_forward_pre_hook(lambda _, args: (*args[:2], args[2] * (args[1] != 0)))
    with pytest.raises(VerificationError, match="KL divergence"):
        exported(model, "q8_0", tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("kind", "settings", "said"),
    [
        ("Starcoder2", {}, "--template FILE.gguf"),
        ("Qwen3Moe", {"norm_topk_prob": False}, "norm_topk_prob=True"),
        ("GptOss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("Olmo3", {"num_hidden_layers": 3, "layer_types": [_FULL, _SLIDING, _FULL]}, "layer_types"),
        ("Cohere", {"use_qk_norm": True}, "use_qk_norm"),
        ("Mamba2", {"time_step_limit": (0.1, 1.0)}, "time_step_limit"),
        ("DeepseekV3", {"rope_parameters": _YARN}, "mscale_all_dim"),
        ("DeepseekV3", {"num_hidden_layers": 48, "vocab_size": 128_256}, "q_lora_rank"),
        ("Gemma4Text", {"vocab_size": 262_150}, "vocab_size_per_layer_input"),
    ],
)
def test_what_llama_cpp_would_ignore_is_refused_from_the_config(kind, settings, said):
    with pytest.raises(QuantizationError, match=said):
        require_config(getattr(transformers, f"{kind}Config")(**settings), "llama.cpp")
