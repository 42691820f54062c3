"""Each family of language models in onnxruntime-genai."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import qatkit
from qatkit import Format, QuantizationError, Rule
from qatkit.deploy.metrics import snr
from qatkit.deploy.runtimes import genai
from qatkit.targets.genai import TARGET
from qatkit.targets.matching import require_config
from tests.families import FAMILIES, RELATIVES
from tests.language_models import batches, tokenizer, transformers

pytest.importorskip("onnxruntime_genai")
pytestmark = pytest.mark.filterwarnings(
    "ignore:onnxruntime-genai gives other token ids", "ignore:.*only the text model", "ignore:.*is ruined"
)

DECODERS = {name: save for name, save in (FAMILIES | RELATIVES).items() if name != "bert"}
_WARM = {"rope_type": "default", "rope_theta": 1e4, "llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 16}
_SHARING = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
VARIANTS = [
    ("ministral3", {"rope_parameters": _WARM, "sliding_window": 24}),
    ("gemma2", {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0, "query_pre_attn_scalar": 32}),
    ("gemma4_text", _SHARING | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
    ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}),
    ("gpt_neox", {"use_parallel_residual": False, "rotary_pct": 0.3125}),
    ("glm4", {"head_dim": 40}),
    ("cohere", {"use_qk_norm": True}),
    ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "n_routed_experts": 8}),
    ("granite_moe_hybrid", {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2}),
    ("qwen3_next", {"linear_value_head_dim": 32}),
    ("lfm2", {"conv_bias": True}),
]


def exported(folder, name, recipe="w4", *, options=None, **changes):
    model, batch = DECODERS[name](folder / "model", **changes), batches(1)[0]
    qatkit.prepare(model, batch, recipe, target=TARGET.name, **options or {})
    return model, qatkit.export(model, batch, folder / "out", tokenizer=tokenizer("smollm"))


def ops(folder):
    return {node.op_type for node in onnx.load(folder / "out/model.onnx", load_external_data=False).graph.node}


def assert_padding_changes_nothing(folder):
    """A row of 8 tokens is padded on the left, and another on the right. Then each gets one more."""
    session, row = onnxruntime.InferenceSession(folder / "out/model.onnx"), np.arange(30, 39)

    def last_logits(ids, mask):
        shapes = {x.name: [n if isinstance(n, int) else 0 for n in x.shape[1:]] for x in session.get_inputs()[2:]}
        state = {name: np.zeros((len(ids), *shape), np.float32) for name, shape in shapes.items()}
        _, *present = session.run(None, {"input_ids": ids, "attention_mask": mask, **state})
        step = {
            "input_ids": np.full((len(ids), 1), row[8]),
            "attention_mask": np.pad(mask, ((0, 0), (0, 1)), "maximum"),
        }
        return torch.from_numpy(session.run(None, step | dict(zip(state, present, strict=True)))[0])

    ids = np.stack([np.pad(row[:8], sides, constant_values=2) for sides in ((4, 0), (0, 4))])
    alone = last_logits(row[None, :8], np.ones((1, 8), np.int64))
    assert all(snr([alone[0]], [padded]) > 30 for padded in last_logits(ids, (ids != 2).astype(np.int64)))


@pytest.mark.parametrize(
    "name", [name if name == "qwen3_next" else pytest.param(name, marks=pytest.mark.slow) for name in DECODERS]
)
def test_each_family_in_bfloat16(name, tmp_path):
    _, result = exported(tmp_path, name, dtype=torch.bfloat16)
    assert result.verified and not {"DequantizeLinear", "MoE"} & ops(tmp_path)
    assert_padding_changes_nothing(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "changes"), VARIANTS)
def test_other_settings_in_float32(name, changes, tmp_path):
    assert exported(tmp_path, name, seed=1, **changes)[1].verified
    assert_padding_changes_nothing(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "recipe", "options", "op"),
    [
        ("granite_moe_hybrid", "w8a8", {}, "QMoE"),
        ("glm4_moe", "w4", {"rules": [Rule("*.experts", weight=Format(bits=8, block_size=64))]}, "QMoE"),
        ("gpt_oss", "w4", {"skip": "*.experts"}, "MoE"),
        ("deepseek_v3", "w8a8", {"skip": "*.experts"}, "MoE"),
    ],
)
def test_experts_in_other_formats(name, recipe, options, op, tmp_path):
    assert exported(tmp_path, name, recipe, options=options)[1].verified and op in ops(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2", "mamba2", "gemma4_text"])
def test_the_runtime_keeps_the_state_for_a_second_turn(name, tmp_path):
    changes = _SHARING | {"num_kv_shared_layers": 2} if name == "gemma4_text" else {}
    exported(tmp_path, name, **changes)
    loaded, ids = genai.load(tmp_path / "out"), torch.arange(30, 90)[None]
    generator = genai._generator(loaded, 61)
    for turn in ids[0].split(40):
        generator.append_tokens(turn.numpy().astype(np.int32))
    assert snr([genai.logits(loaded, ids, 60)[:, 40:]], [torch.tensor(generator.get_output("logits"))]) > 30


@pytest.mark.slow
def test_a_vision_tower_is_left_out_with_a_warning(tmp_path):
    with pytest.warns(qatkit.QuantizationWarning, match="only the text model, and takes no vision inputs"):
        exported(tmp_path, "gemma3", num_hidden_layers=2)
    assert json.loads((tmp_path / "out/genai_config.json").read_text())["model"]["type"] == "gemma3_text"


@pytest.mark.parametrize(
    ("kind", "settings", "said"),
    [
        ("Gemma4Text", {"enable_moe_block": True}, "enable_moe_block=False"),
        ("Mixtral", {"hidden_act": "gelu"}, "hidden_act='silu'"),
        ("DeepseekV3", {"v_head_dim": 256}, "v_head_dim=192"),
        ("Bert", {}, "it knows the types"),
    ],
)
def test_what_has_no_op_is_refused_from_the_config(kind, settings, said):
    with pytest.raises(QuantizationError, match=said):
        require_config(getattr(transformers, f"{kind}Config")(**settings), TARGET.name)
