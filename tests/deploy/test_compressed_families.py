"""Every family as a folder of compressed-tensors, with the names that vLLM's loaders look for."""

import copy
import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import qatkit
from qatkit import Format, QuantizationError, QuantizationWarning, Rule
from qatkit.deploy.metrics import snr
from qatkit.deploy.writers.compressed import names
from qatkit.recording.inputs import as_inputs
from qatkit.run.engine import engine_of
from qatkit.targets import TARGETS
from qatkit.tuning.walker import Walker
from tests.families import FAMILIES
from tests.language_models import VOCABULARY, tokenizer

pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("ignore::qatkit.QuantizationWarning")
slow = pytest.mark.slow
BATCH = {"input_ids": torch.arange(20, 52).view(2, 16)}
RECIPES = TARGETS["vllm"].recipes
GATED, NUMBERED = ("gate_proj.", "up_proj.", "down_proj."), ("w1.", "w3.", "w2.")
# Where vLLM 0.36 has the experts of the last block, and what it calls their projections.
EXPERTS = {
    "granite_moe": ("block_sparse_moe", GATED),
    "granite_moe_hybrid": ("block_sparse_moe", GATED),
    "mixtral": ("block_sparse_moe", NUMBERED),
    "gpt_oss": ("mlp", ("w13_", "w2_")),
    **dict.fromkeys(("qwen3_moe", "qwen3_next", "deepseek_v3", "glm4_moe"), ("mlp", GATED)),
}
PACKED = {"weight_packed": torch.int32, "weight_scale": torch.bfloat16, "weight_shape": torch.int64}
FIELDS = {
    "w4": PACKED,
    "w8a8": PACKED,
    "fp8": {"weight": torch.float8_e4m3fn, "weight_scale": torch.float32},
    "mxfp4": {"weight_packed": torch.uint8, "weight_scale": torch.uint8},
    "nvfp4": {"weight_packed": torch.uint8, "weight_scale": torch.float8_e4m3fn, "weight_global_scale": torch.float32},
}
_ROUTED = {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 64}
_LOCAL = {"num_experts_per_tok": 2, "num_local_experts": 4}
_MROPE = {"head_dim": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
# The types that have no tiny checkpoint of their own, with what their configs need.
OTHERS = {
    **{kind: {} for kind in ("gemma", "olmo", "starcoder2", "stablelm", "arcee", "ernie4_5", "glm", "nemotron")},
    **{kind: {} for kind in ("seed_oss", "exaone4")},
    "qwen2_moe": _ROUTED | {"shared_expert_intermediate_size": 64},
    "olmoe": _ROUTED,
    "lfm2_moe": _ROUTED | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "minimax_m2": _LOCAL,
    "granitemoeshared": _LOCAL | {"shared_intermediate_size": 64},
    "qwen3_5_moe_text": _ROUTED | _HYBRID | {"shared_expert_intermediate_size": 64},
    "qwen3_vl_moe_text": _ROUTED | _MROPE,
    "qwen2_5_vl_text": _MROPE,
}


def prepared(model, recipe, **options):
    qatkit.calibrate(qatkit.prepare(model, BATCH, recipe, target="vllm", **options), [BATCH])
    return model


def exported(model, folder):
    """Return the tensors and the quantization config of a folder that has passed verification."""
    assert qatkit.export(model, BATCH, folder, tokenizer=tokenizer("smollm")).verified
    config = json.loads((folder / "config.json").read_text())
    return load_file(folder / "model.safetensors"), config["quantization_config"]


def group_of(settings, layer):
    """Return the group that vLLM finds for one of its layers, or None for float. Names come before classes."""

    def is_among(targets):
        return any(re.match(target[3:], layer) if target.startswith("re:") else target == layer for target in targets)

    groups = [] if is_among(settings["ignore"]) else list(settings["config_groups"].values())
    found = [group for group in groups if is_among(group["targets"])]
    return next(iter(found + [group for group in groups if group["targets"] == ["Linear"]]), None)


@slow
@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in EXPERTS])
def test_each_dense_family_is_written(name, tmp_path):
    recipe = RECIPES[list(FAMILIES).index(name) % len(RECIPES)]
    exported(prepared(FAMILIES[name](tmp_path / "source", dtype=torch.bfloat16), recipe), tmp_path / "out")


@slow
@pytest.mark.parametrize("kind", OTHERS)
def test_each_other_type_is_written(kind, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    settings = sizes | ids | {"num_key_value_heads": 4} | OTHERS[kind]
    if "_vl" in kind:
        config = transformers.AutoConfig.for_model(kind[:-5], text_config=settings, vision_config=_TOWER)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    exported(prepared(model.eval(), "w4"), tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("granite_moe", "w4"),
        *(pytest.param("mixtral", recipe, marks=slow) for recipe in RECIPES),
        *(pytest.param("gpt_oss", recipe, marks=slow) for recipe in ("w4", "mxfp4")),
        pytest.param("granite_moe_hybrid", "fp8", marks=slow),
        pytest.param("qwen3_moe", "mxfp4", marks=slow),
        pytest.param("qwen3_next", "w8a8", marks=slow),
        pytest.param("deepseek_v3", "nvfp4", marks=slow),
        pytest.param("glm4_moe", "w4", marks=slow),
    ],
)
def test_experts_have_the_names_and_the_scheme_that_vllm_reads(name, recipe, tmp_path):
    model = prepared(FAMILIES[name](tmp_path / "source", dtype=torch.bfloat16), recipe)
    (tensors, settings), (holder, projections) = exported(model, tmp_path / "out"), EXPERTS[name]
    path, fields = f"model.layers.1.{holder}.experts.", dict(FIELDS[recipe])
    if name == "gpt_oss":
        fields = {field: dtype for field, dtype in fields.items() if field != "weight_shape"} | {"bias": torch.bfloat16}
    found = {key.removeprefix(path): tensor.dtype for key, tensor in tensors.items() if key.startswith(path)}
    assert found == {f"{e}.{part}{field}": fields[field] for e in range(4) for part in projections for field in fields}
    group = group_of(settings, f"{path}0.{'w1' if name == 'mixtral' else 'gate_proj'}")
    inputs = group["input_activations"] and group["input_activations"]["strategy"]
    strategy = {"fp8": "channel", "nvfp4": "tensor_group"}.get(recipe, "group")
    assert (group["weights"]["strategy"], inputs) == (strategy, "token" if recipe == "fp8" else None)
    # These two families hand their routers to the config.
    assert name not in ("qwen3_moe", "qwen3_next") or group_of(settings, "model.layers.1.mlp.gate") is None
    assert "granite" not in name or "model.layers.1.block_sparse_moe.router.layer.weight" in tensors


@slow
@pytest.mark.parametrize("recipe", ["w4", "mxfp4", "w8a8", "fp8"])
def test_transformers_stacks_the_same_experts_by_itself(recipe, tmp_path):
    model = prepared(FAMILIES["qwen3_moe"](tmp_path / "source", num_hidden_layers=1), recipe)
    exported(model, tmp_path / "out")
    loaded, name = type(model).from_pretrained(tmp_path / "out"), "model.layers.0.mlp.experts.gate_up_proj"
    assert snr([qatkit.quantizers(model)[name](model.get_parameter(name))], [loaded.get_parameter(name).float()]) > 45


@pytest.mark.parametrize(("name", "recipe"), [("granite_moe", "w4"), ("mixtral", "nvfp4")])
@slow
def test_export_warns_of_experts_that_transformers_would_misread(name, recipe, tmp_path):
    with pytest.warns(QuantizationWarning, match="only with vLLM"):
        exported(prepared(FAMILIES[name](tmp_path / "source", num_hidden_layers=1), recipe), tmp_path / "out")


def test_swapped_experts_are_caught(tmp_path, monkeypatch):
    original = names.CheckpointNames.matrices

    def swapped(*args):
        starts, matrices = zip(*original(*args), strict=True)
        return zip(starts, matrices[::-1], strict=True)

    monkeypatch.setattr(names.CheckpointNames, "matrices", swapped)
    with pytest.raises(qatkit.VerificationError, match=r"experts\.gate_up_proj reads back with other values"):
        exported(prepared(FAMILIES["mixtral"](tmp_path / "source", num_hidden_layers=1), "w4"), tmp_path / "out")


@slow
@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm", "eager"])
def test_fp8_experts_train_on_rows_with_scales_of_their_own(implementation, tmp_path):
    model = FAMILIES["mixtral"](tmp_path, num_hidden_layers=1)
    model.set_experts_implementation(implementation)
    experts, seen = prepared(model, "fp8").model.layers[0].mlp.experts, []
    walker = Walker(engine_of(model))
    experts.register_forward_hook(lambda _, args, result: seen.append((*args, result)))
    model.train()(**BATCH, labels=BATCH["input_ids"]).loss.backward()
    assert experts.gate_up_proj.grad.any()
    model.eval()
    with torch.no_grad():
        walker.run(as_inputs(BATCH), walker.weights.quantized, quantizes_inputs=True)

    def rounded(x):
        scale = x.abs().amax(-1, keepdim=True) / 448
        return (x / scale).to(torch.float8_e4m3fn).float() * scale

    first, last = (walker.weights.quantized(f"model.layers.0.mlp.experts.{end}_proj") for end in ("gate_up", "down"))
    for x, chosen, shares, result in seen:
        gate, up = torch.einsum("tkoi,ti->tko", first[chosen], rounded(x)).chunk(2, -1)
        expected = torch.einsum("tkoi,tki,tk->to", last[chosen], rounded(torch.nn.functional.silu(gate) * up), shares)
        assert snr([expected], [result]) > 50


@slow
def test_fp8_experts_are_tuned_and_reported(tmp_path):
    model = prepared(FAMILIES["granite_moe"](tmp_path / "source", num_hidden_layers=1), "fp8")
    data = [{"input_ids": torch.randint(20, 36, (4, 32))} for _ in range(4)]
    qatkit.finetune(model, data, steps=1)
    assert any("experts" in layer.name for layer in qatkit.report(model, data[:1]).layers)
    exported(model, tmp_path / "out")


@slow
@pytest.mark.parametrize("name", ["mixtral", "granite_moe", "gpt_oss"])
def test_skipped_experts_are_stored_as_in_the_source(name, tmp_path):
    model = FAMILIES[name](tmp_path / "source", dtype=torch.bfloat16)
    tensors, settings = exported(prepared(model, "w4", skip="*.layers.1.*.experts"), tmp_path / "out")
    source = load_file(tmp_path / "source/model.safetensors")
    keys = [key for key in source if re.search(r"layers\.1\.(mlp|block_sparse_moe)", key)]
    assert keys and all(tensors[key].equal(source[key]) for key in keys)
    assert group_of(settings, f"model.layers.1.{EXPERTS[name][0]}.experts.0.gate_proj") is None


def test_both_stacks_get_blocks_that_fit_and_one_format(tmp_path):
    model = FAMILIES["qwen3_next"](tmp_path, moe_intermediate_size=96)
    with pytest.raises(QuantizationError, match=r"experts.* as one matrix"):
        prepared(copy.deepcopy(model), "w4", rules=[Rule("*.down_proj", weight=Format(bits=8))])
    found = {name: q.format.block_size for name, q in qatkit.quantizers(prepared(model, "w4")).items()}
    assert all(size == (32 if ".experts." in name else 64) for name, size in found.items())
    assert not [name for name in found if "in_proj_ba" in name or "gate." in name]


@pytest.mark.parametrize(
    ("recipe", "width", "advice"), [("fp8", 256, "'mxfp4' or 'w4'"), ("nvfp4", 256, "'mxfp4'"), ("w4", 192, "'mxfp4',")]
)
def test_experts_with_biases_are_refused_where_vllm_would_drop_those(recipe, width, advice):
    sizes = {"hidden_size": width, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.GptOssConfig(**sizes, num_hidden_layers=1, vocab_size=64, **_LOCAL)
    with pytest.raises(QuantizationError, match=f"biases.*use the recipe {advice}"):
        prepared(transformers.GptOssForCausalLM(config), recipe)


@slow
@pytest.mark.parametrize(
    ("name", "skip", "in_vllm"),
    [
        ("granite_moe_hybrid", "*.mamba.in_proj", "model.layers.0.mixer.in_proj"),
        ("bert", "*.0.attention.self", "encoder.layer.0.attention.output.query"),
    ],
)
def test_a_layer_in_float_is_ignored_under_its_path_in_vllm(name, skip, in_vllm, tmp_path):
    _, settings = exported(prepared(FAMILIES[name](tmp_path / "source"), "w4", skip=skip), tmp_path / "out")
    assert group_of(settings, in_vllm) is None


@slow
def test_gemma_4_with_experts_shared_keys_and_keys_for_values(tmp_path):
    changes = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
    changes |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 2}
    changes |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    model = prepared(FAMILIES["gemma4_text"](tmp_path / "source", **changes), "w4", skip="*.1.self_attn")
    tensors, settings = exported(model, tmp_path / "out")
    assert "model.layers.0.experts.3.up_proj.weight_packed" in tensors
    assert group_of(settings, "model.layers.1.self_attn.v_proj") is None


@pytest.mark.parametrize(
    ("name", "draft", "in_vllm"),
    [
        ("qwen3_5", "mtp.layers.0.mlp.down_proj", "visual.blocks.0.attn.qkv"),
        pytest.param("gemma3", "", "vision_tower.vision_model.encoder.layers.0.self_attn.qkv_proj", marks=slow),
        pytest.param("glm4_moe", "model.layers.2.mlp.experts.0.up_proj", "model.layers.2.mlp.experts.0.w", marks=slow),
    ],
)
def test_towers_draft_layers_and_processors_are_carried_over(name, draft, in_vllm, tmp_path):
    folder, changes = tmp_path / "source", {"num_mtp_layers": 1} if name == "glm4_moe" else {}
    kind = type(FAMILIES[name](folder, dtype=torch.bfloat16, **changes))
    source = load_file(folder / "model.safetensors") | ({f"{draft}.weight": torch.randn(8, 8)} if draft else {})
    save_file({key: tensor.clone() for key, tensor in source.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "preprocessor_config.json").write_text('{"size": 56}')
    tensors, settings = exported(prepared(kind.from_pretrained(folder), "w4"), tmp_path / "out")
    # vLLM wants SigLIP under the name that its released checkpoints have.
    source = {re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", k): t for k, t in source.items()}
    kept = [key for key in source if "vis" in key or key == f"{draft}.weight"]
    assert kept and all(tensors[key].equal(source[key]) for key in kept)
    assert group_of(settings, in_vllm) is None and not (draft and group_of(settings, draft))
    assert (tmp_path / "out/preprocessor_config.json").exists() == (name != "glm4_moe")


@pytest.mark.parametrize(
    ("kind", "recipe", "options"),
    [
        ("BertModel", "w4", {"add_pooling_layer": False}),
        pytest.param("BertForSequenceClassification", "fp8", {}, marks=slow),
        pytest.param("RobertaModel", "w8a8", {}, marks=slow),
        pytest.param("XLMRobertaForSequenceClassification", "w4", {}, marks=slow),
        pytest.param("Qwen3Model", "nvfp4", {}, marks=slow),
        pytest.param("Qwen3ForSequenceClassification", "w4", {}, marks=slow),
    ],
)
def test_embedders_and_rerankers_keep_their_pooling(kind, recipe, options, tmp_path):
    kind, folder = getattr(transformers, kind), tmp_path / "source"
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = kind.config_class(**sizes, num_key_value_heads=2, vocab_size=VOCABULARY, pad_token_id=0)
    kind(config).save_pretrained(folder)
    (folder / "modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}]')
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text("{}")
    tensors, settings = exported(prepared(kind.from_pretrained(folder, **options), recipe), tmp_path / "out")
    assert (tmp_path / "out/1_Pooling/config.json").exists()
    ends = [key.removesuffix(".weight") for key in tensors if re.search(r"(pooler|classifier|score).*weight", key)]
    assert not any(group_of(settings, end) for end in ends)
