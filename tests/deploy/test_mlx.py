"""Folders for MLX, loaded as a user of mlx_lm would."""

import copy
import inspect
import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import qatkit
from qatkit import Format, QuantizationError, QuantizationWarning, Recipe, Rule
from qatkit.cli import main
from qatkit.deploy.metrics import snr
from qatkit.deploy.mlx import runtime
from qatkit.targets import mlx
from tests import families
from tests.jobs import samples
from tests.language_models import VOCABULARY, batches, tokenizer, transformers

if not runtime.installed():
    pytest.skip("MLX is not installed", allow_module_level=True)
mx, mlx_lm = runtime.libraries()
pytestmark = pytest.mark.filterwarnings("ignore:mlx_lm ", "ignore:the model in .* is ruined")

EXAMPLE = {"input_ids": torch.arange(20, 28).view(1, 8)}
FIRST = "model.layers.0"
NAMES = """llama mistral ministral3 qwen2 qwen3 qwen3_moe qwen3_next qwen3_5_text qwen3_5 qwen3_vl mixtral gpt_oss
deepseek_v3 glm4 glm4_moe gemma2 gemma3_text gemma3 gemma4_text gemma4 granite granite_moe granite_moe_hybrid cohere
cohere2 olmo2 olmo3 smollm3 phi2 phi3 gpt_neox lfm2 mamba2"""
FAMILIES = {name: families.FAMILIES[name] for name in NAMES.split()}
FAMILIES["qwen3_5_moe"] = families._family(
    "Qwen3_5MoeForCausalLM",
    families._SIZED | families._EXPERTS | families._DELTA_NET | {"shared_expert_intermediate_size": 256},
)
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 512}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 24, "long_factor": [9.0] * 24}


@pytest.fixture
def build(tmp_path):
    def build(family="llama", **changes):
        usual = {"intermediate_size": 4 * families.HIDDEN} if family == "gpt_neox" else {}
        return FAMILIES[family](tmp_path / "float", **usual | changes)

    return build


def exported(model, tmp_path):
    return qatkit.export(model, EXAMPLE, tmp_path / "out", tokenizer=tokenizer("smollm"))


def settings(tmp_path):
    return json.loads((tmp_path / "out/config.json").read_text())


def both_logits(model, tmp_path, length):
    """Return the model's, and those of the folder as it is, with the name of their type."""
    tokens = torch.randint(20, VOCABULARY, (1, length), generator=torch.Generator().manual_seed(0))
    with runtime._uncompiled(), torch.no_grad():
        theirs = mlx_lm.load(str(tmp_path / "out"))[0](mx.array(tokens.numpy()))
        found = torch.from_numpy(np.array(theirs.astype(mx.float32)))
        return model(input_ids=tokens, use_cache=False).logits.float(), found, str(theirs.dtype).split(".")[-1]


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name == "qwen3_next" else pytest.mark.slow) for name in FAMILIES]
)
def test_each_family_is_verified_and_stays_in_bfloat16(family, build, tmp_path):
    model = qatkit.prepare(build(family, dtype=torch.bfloat16), EXAMPLE, target="mlx")
    result = exported(model, tmp_path)
    assert result.verified and result.snr > 50
    ours, theirs, dtype = both_logits(model, tmp_path, 5)
    assert dtype == "bfloat16"
    assert np.median([snr([a], [b]) for a, b in zip(ours[0], theirs[0], strict=True)]) > 22


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype"), [("gemma4_text", torch.bfloat16), ("gemma2", torch.bfloat16), ("gemma3_text", torch.float32)]
)
def test_gemma_is_verified_at_a_width_whose_root_is_rounded(family, dtype, build, tmp_path, monkeypatch):
    monkeypatch.setattr(families, "HIDDEN", 96)
    model = qatkit.prepare(build(family, dtype=dtype, hidden_size=96), EXAMPLE, target="mlx")
    assert exported(model, tmp_path).snr > 80


def test_a_tokenizer_that_transformers_overrules_is_explained(build, tmp_path):
    with pytest.warns(QuantizationWarning, match="other token ids .* from AutoTokenizer"):
        result = exported(qatkit.prepare(build("qwen2", num_hidden_layers=1), EXAMPLE, target="mlx"), tmp_path)
    assert result.same_token_ids is False


@pytest.mark.slow
def test_a_joined_layer_in_float_is_split(build, tmp_path):
    model = build("granite_moe_hybrid", num_local_experts=0, num_experts_per_tok=0)
    assert exported(qatkit.prepare(model, EXAMPLE, target="mlx", skip="*.shared_mlp"), tmp_path).verified


def test_every_row_of_the_table_has_a_family():
    kinds = (inspect.getclosurevars(save).nonlocals["kind"] for save in FAMILIES.values())
    configs = (getattr(transformers, kind).config_class() for kind in kinds)
    assert {config.get_text_config().model_type for config in configs} >= mlx.FAMILIES.keys()


VARIANTS = [
    ("llama", {"rope_parameters": YARN | {"attention_factor": 1.5}, "attention_bias": True, "mlp_bias": True}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}, "head_dim": 32}),
    ("qwen3", {"rope_parameters": YARN | {"mscale": 0.5}, "tie_word_embeddings": False}),
    ("ministral3", {"rope_parameters": YARN | {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3}}),
    ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}, "q_lora_rank": None}),
    ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": False}),
    ("glm4_moe", {"use_qk_norm": True, "n_shared_experts": 2, "routed_scaling_factor": 2.5}),
    ("gemma3", {"layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2}),
    ("gemma4", {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
     | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
    ("gemma4_text", {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96}
     | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}),
    ("granite_moe_hybrid", {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"}
     | {"shared_intermediate_size": 384}),
    ("cohere", {"use_qk_norm": True}),
    ("cohere2", {}),
    ("olmo3", {"rope_parameters": {"full_attention": YARN | {"attention_factor": 1.2}}
     | {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}}),
    ("lfm2", {"block_auto_adjust_ff_dim": True, "conv_bias": True, "intermediate_size": 1024}),
    ("mamba2", {"time_step_limit": (0.01, 0.05), "use_bias": True, "tie_word_embeddings": True}),
]  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize(("family", "changes"), VARIANTS, ids=[family for family, _ in VARIANTS])
def test_other_settings_hold_beyond_the_window(family, changes, build, tmp_path):
    model = qatkit.prepare(build(family, seed=1, **changes), EXAMPLE, "w4", target="mlx")
    qatkit.export(model, EXAMPLE, tmp_path / "out", tokenizer=tokenizer("smollm"))
    ours, theirs, _ = both_logits(model, tmp_path, 40)
    assert snr([ours], [theirs]) > 80


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen2", {"rope_parameters": YARN | {"truncate": False}}, "truncate"),
        ("qwen3_moe", {"rope_parameters": YARN}, "rope_type"),
        ("qwen3_next", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ("gemma2", {"final_logit_softcapping": None}, "final_logit_softcapping"),
        ("gemma3_text", {"num_hidden_layers": 2}, "full_attention among"),
        ("cohere", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("gpt_neox", {"intermediate_size": 512}, "intermediate_size"),
        ("mamba2", {"n_groups": 2}, "n_groups"),
    ],
)
def test_a_setting_that_mlx_lm_would_ignore_is_refused_by_name(family, changes, named, build):
    with pytest.raises(QuantizationError, match=f"mlx runs .* only with .*{named}"):
        qatkit.prepare(build(family, **changes), EXAMPLE, target="mlx")


def test_what_holds_only_for_short_texts_is_said(build, tmp_path):
    rope = LONG_ROPE | {"partial_rotary_factor": 0.75}
    model = build("phi3", rope_parameters=rope, original_max_position_embeddings=512, sliding_window=16)
    with pytest.warns(QuantizationWarning) as caught:
        assert exported(qatkit.prepare(model, EXAMPLE, target="mlx"), tmp_path).verified
    assert re.search("sliding_window=16.*LongRoPE.* 512 tokens", " ".join(str(each.message) for each in caught))


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)], ids=str)
def test_mixed_widths_hold_the_trained_scales_and_biases(dtype, build, tmp_path, monkeypatch):
    widths = {"q_proj": (2, 32), "k_proj": (3, 128), "v_proj": (5, None), "o_proj": (6, 64), "lm_head": (8, 128)}
    rules = [Rule(f"*{name}", weight=Format(bits=bits, block_size=size)) for name, (bits, size) in widths.items()]
    model = build(intermediate_size=160, tie_word_embeddings=True)
    qatkit.prepare(model, EXAMPLE, target="mlx", rules=rules, skip=f"{FIRST}.mlp.up_proj")
    optimizer = torch.optim.Adam(model.train().parameters(), 3e-3)
    for batch in batches(3, length=8):
        model(**batch, labels=batch["input_ids"]).loss.backward()
        optimizer.step()
    assert exported(model.eval().to(dtype), tmp_path).verified
    formats, stored = settings(tmp_path)["quantization"], load_file(tmp_path / "out/model.safetensors")
    assert (formats["bits"], formats["group_size"], formats[f"{FIRST}.mlp.down_proj"]["group_size"]) == (4, 64, 32)
    assert formats["lm_head"] == {"group_size": 128, "bits": 8, "mode": "affine"}
    assert {tensor.dtype for tensor in stored.values()} == {dtype, torch.uint32}
    assert stored[f"{FIRST}.mlp.up_proj.weight"].dtype == dtype
    name = f"{FIRST}.self_attn.k_proj"
    quantizer = qatkit.quantizers(model)[f"{name}.weight"]
    assert quantizer._learned.any(0).any(0).all() and torch.equal(stored[f"{name}.scales"].float(), quantizer.scale)

    monkeypatch.setattr(runtime, "installed", lambda: False)
    result = exported(model, tmp_path)
    assert not result.verified and "bit for bit" in str(result) and "qatkit[mlx]" in str(result)


@pytest.mark.slow
def test_experts_in_mxfp4_keep_their_codes(build, tmp_path, monkeypatch):
    model = build("gpt_oss", dtype=torch.bfloat16, num_local_experts=2)
    stack = model.get_parameter(f"{FIRST}.mlp.experts.down_proj")
    shipped = mx.dequantize(*mx.quantize(mx.array(stack.mT.float().numpy(force=True)), mode="mxfp4"), mode="mxfp4")
    stack.data.copy_(values := torch.from_numpy(np.array(shipped.astype(mx.float32))).mT)
    qatkit.prepare(model, EXAMPLE, "mxfp4", target="mlx", rules=[Rule("*.self_attn", weight=Format(bits=8))])
    assert exported(model, tmp_path).verified and both_logits(model, tmp_path, 2)[2] == "bfloat16"
    monkeypatch.setattr(runtime, "installed", lambda: False)
    stored = runtime.MlxSession(tmp_path / "out", None).weights()
    pieces = [rows for name, rows in stored if name == f"{FIRST}.mlp.experts.down_proj.weight"]
    assert torch.equal(torch.cat(pieces), values.mT.flatten(0, 1))


@pytest.mark.slow
def test_the_command_writes_w4_by_default(build, tmp_path):
    build("granite_moe", dtype=torch.bfloat16, num_hidden_layers=1)
    (text := tmp_path / "text.txt").write_text("\n".join(samples.sentences()))
    options = f"--target mlx --data {text} --steps 1 --eval-samples 4 -o {tmp_path / 'out'}".split()
    with pytest.raises(SystemExit) as stopped:
        main(["quantize", str(tmp_path / "float"), *options])
    assert stopped.value.code in (0, 3)  # With random weights it may count as ruined.
    assert settings(tmp_path)["quantization"] == {"group_size": 64, "bits": 4, "mode": "affine"}
    assert isinstance(mlx_lm.generate(*mlx_lm.load(str(tmp_path / "out")), "Hello", max_tokens=2), str)


@pytest.mark.parametrize("family", ["gpt_oss", pytest.param("mixtral", marks=pytest.mark.slow)])
def test_experts_and_rows_that_no_group_divides_stay_in_float(family, build, tmp_path):
    model = build(family, intermediate_size=80)
    assert exported(qatkit.prepare(model, EXAMPLE, target="mlx", skip="*.1.mlp"), tmp_path).verified
    scaled = [
        name for name in load_file(tmp_path / "out/model.safetensors") if re.search("(gate|up|down).*scales", name)
    ]
    assert len(scaled) == 2


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["w2", "w3", "w5", "w6", "w8"])
def test_tuning_beats_the_rounding_of_mlx(recipe, build, tmp_path):
    model, data = build("qwen3", num_hidden_layers=1, dtype=torch.bfloat16), batches(8)
    floats = copy.deepcopy(model).float()
    plain = copy.deepcopy(floats)
    for weight in (weight.data for weight in plain.parameters() if weight.dim() == 2):
        stored = mx.quantize(mx.array(weight.numpy()).astype(mx.bfloat16), 64, int(recipe[1]))
        wide = stored[0], *(part.astype(mx.float32) for part in stored[1:])
        weight.copy_(torch.from_numpy(np.array(mx.dequantize(*wide, 64, int(recipe[1])))))
    qatkit.refine(qatkit.prepare(model, data[0], recipe, target="mlx"), data)
    assert exported(model, tmp_path).verified and settings(tmp_path)["quantization"]["bits"] == int(recipe[1])
    expected, ours, theirs = (each(**data[0]).logits for each in (floats, model.float(), plain))
    assert snr([expected], [ours]) > snr([expected], [theirs]) + 0.5


@pytest.mark.slow
@pytest.mark.parametrize(("family", "dtype"), [("qwen3_vl", torch.bfloat16), ("granite_moe", torch.float32)])
def test_choose_bits_fills_a_size_with_several_widths(family, dtype, build, tmp_path):
    model, data = build(family, dtype=dtype), batches(2, length=16)
    prepared = qatkit.prepare(copy.deepcopy(model), EXAMPLE, target="mlx")
    size = int(1.1 * qatkit.export(prepared, EXAMPLE, tmp_path / "w4", tokenizer=tokenizer(), verify=False).size)
    rules = qatkit.choose_bits(prepared, data, size=size)
    result = exported(qatkit.prepare(model, EXAMPLE, target="mlx", rules=rules), tmp_path)
    assert result.verified and 0.96 * size < result.size <= size
    assert len({rule.weight.bits for rule in rules}) > 2


@pytest.mark.slow
def test_adapters_are_merged_and_training_keeps_the_type(build, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(build("qwen3_5", dtype=torch.bfloat16), config)
    qatkit.prepare(model, EXAMPLE, target="mlx", skip="*.1.mlp")
    qatkit.finetune(model, batches(3, length=16), steps=1)
    with pytest.warns(QuantizationWarning, match="runs only text"):
        assert exported(model, tmp_path).verified
    assert both_logits(model, tmp_path, 2)[2] == "bfloat16"


def test_float16_runs_only_where_it_is_safe(build, tmp_path):
    model = qatkit.prepare(build("gpt_neox", dtype=torch.float16, num_hidden_layers=1), EXAMPLE, target="mlx")
    assert exported(model, tmp_path).verified and both_logits(model, tmp_path, 2)[2] == "float32"
    model = build(dtype=torch.float16, num_hidden_layers=1)
    model.get_parameter(f"{FIRST}.post_attention_layernorm.weight").data.mul_(1000)
    with pytest.raises(qatkit.VerificationError, match="overflows in float16"):
        exported(qatkit.prepare(model, EXAMPLE, target="mlx"), tmp_path)


def test_a_hook_that_the_folder_lacks_is_caught(build, tmp_path):
    model = build()
    model.model.layers[1].input_layernorm.register_forward_hook(lambda _, x, y: 1.05 * y)
    with pytest.raises(qatkit.VerificationError, match=r"layers\.1\.self_attn\.q_proj"):
        exported(qatkit.prepare(model, EXAMPLE, target="mlx"), tmp_path)
    assert not (tmp_path / "out").exists()


def test_formats_that_mlx_lacks_are_refused(build, tmp_path):
    model = build("cohere")
    for weight, said in (
        (Format(bits=7), "7-bit"),
        (Format(bits=4, block_size=16), "block_size=32 or 64 or 128"),
        (Format(bits=4, symmetric=True), "leave symmetric"),
        (Format(type="q4_0"), "llama.cpp"),
    ):
        with pytest.raises(QuantizationError, match=said):
            qatkit.prepare(model, EXAMPLE, Recipe(weight=weight, activation=None), target="mlx")
    with pytest.raises(QuantizationError, match="activations in float"):
        qatkit.prepare(model, EXAMPLE, "w8a8", target="mlx")
    with pytest.raises(QuantizationError, match="as its head too"):
        exported(qatkit.prepare(model, EXAMPLE, target="mlx", skip="lm_head"), tmp_path)
