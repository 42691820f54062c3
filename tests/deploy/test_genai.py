"""Folders for onnxruntime-genai, run in it."""

import copy
import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import qatkit
from qatkit import Format, QuantizationError, Rule
from qatkit.deploy.metrics import snr
from qatkit.deploy.runtimes import genai
from qatkit.deploy.writers.genai import decoder
from qatkit.support.store import Store
from qatkit.tuning.training.on_disk import DiskOptions
from qatkit.tuning.training.trainer import Trainer
from tests.language_models import MODELS, always_says, batches, build, saved_as_smollm, transformers, with_marks
from tests.support import assert_same_state, file_size_limit

pytest.importorskip("onnxruntime_genai")
pytestmark = pytest.mark.filterwarnings("ignore:onnxruntime-genai gives other token ids", "ignore:LongRoPE")
TARGET = "onnxruntime-genai"
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [1.0, 1, 2, 2, 3, 3, 4, 6]}
CHANGES = {
    "phi3_long": {"width": 128, "rope_parameters": LONGROPE | {"partial_rotary_factor": 0.5, "rope_theta": 500.0}},
    "mistral": {"sliding_window": 24},
    "qwen2": {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1},
}


def exported(folder, name="llama", recipe="w4", dtype=torch.float32, **options):
    (model, tokenizer), batch = build(name, **CHANGES.get(name, {})), batches(1)[0]
    qatkit.prepare(model.to(dtype), batch, recipe, target=TARGET, **options)
    return model, qatkit.export(model, batch, folder, tokenizer=tokenizer)


def ops(folder):
    return [node.op_type for node in onnx.load(folder / "model.onnx", load_external_data=False).graph.node]


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_on_fused_ops(name, tmp_path):
    model, result = exported(tmp_path / "out", name)
    assert result.verified and result.runtime.startswith(TARGET) and result.snr > 28
    assert [shapes["input_ids"] for shapes in result.compared_shapes] == [(1, 80), *[(1, 1)] * 8]
    assert ops(tmp_path / "out").count("GroupQueryAttention") == model.config.num_hidden_layers
    assert not {"MatMul", "Softmax", "DequantizeLinear"} & set(ops(tmp_path / "out"))


@pytest.mark.parametrize("name", ["llama_biases", "gemma3", "gpt2"])
def test_w8a8_in_bfloat16(name, tmp_path):
    assert exported(tmp_path / "out", name, "w8a8", torch.bfloat16)[1].snr > 28
    assert "MatMulIntegerToFloat" in ops(tmp_path / "out")


def test_a_tied_head_is_stored_once_and_the_runtime_writes_what_the_model_does(tmp_path):
    model, result = exported(tmp_path / "out", recipe="w8a8")
    tensors = onnx.load(tmp_path / "out/model.onnx", load_external_data=False).graph.initializer
    assert sum(list(tensor.dims) == [640, 64] for tensor in tensors) == 1 and result.same_token_ids
    generator = genai._generator(genai.load(tmp_path / "out"), 20)
    generator.append_tokens(np.array([1, 50, 60], np.int32))
    while not generator.is_done():
        generator.generate_next_token()
    expected = model.generate(torch.tensor([[1, 50, 60]]), min_length=20, max_length=20, do_sample=False)
    assert generator.get_sequence(0).tolist() == expected[0].tolist()


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_rows_get_what_they_would_alone(name, side, tmp_path):
    model, _ = exported(tmp_path / "out", name, "w8a8")
    session, row = onnxruntime.InferenceSession(tmp_path / "out/model.onnx"), torch.randint(3, 600, (9,))
    real, ids, mask = slice(4, 12) if side == "left" else slice(0, 8), np.full((2, 12), 7), np.ones((2, 12), np.int64)
    ids[0, real], mask[0] = row[:8], 0
    mask[0, real] = 1
    cache = {x.name: np.zeros((2, x.shape[1], 0, x.shape[3]), np.float32) for x in session.get_inputs()[2:]}
    first, *present = session.run(None, {"input_ids": ids, "attention_mask": mask, **cache})
    step = {
        "input_ids": np.full((2, 1), int(row[8])),
        "attention_mask": np.pad(mask, ((0, 0), (0, 1)), constant_values=1),
    }
    second = session.run(None, step | dict(zip(cache, present, strict=True)))[0]
    found = torch.from_numpy(np.concatenate([first[0, real], second[0]]))
    assert snr([model(input_ids=row[None]).logits[0].detach()], [found]) > 30


@pytest.mark.parametrize(("name", "tokens"), [("llama_biases", None), ("gemma3", [20])])
def test_rules_skips_and_adapters(name, tokens, tmp_path):
    peft = pytest.importorskip("peft")
    (model, tokenizer), batch = build(name), batches(1)[0]
    settings = {"target_modules": ["q_proj", "up_proj"], "init_lora_weights": False, "trainable_token_indices": tokens}
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    rules = [Rule("*.v_proj", weight=Format(bits=8, block_size=64)), Rule("*lm_head", weight=Format(bits=8))]
    qatkit.prepare(model, batch, "w4", target=TARGET, rules=rules, skip="*.1.mlp")
    result = qatkit.export(model, batch, tmp_path / "out", tokenizer=tokenizer)
    assert result.verified and len(result.float_layers) == 3


@pytest.mark.parametrize("recipe", ["w4", "w8a8"])
@pytest.mark.slow
def test_tuning_evens_out_outlier_channels(recipe, tmp_path):
    (model, tokenizer), data = build(), batches(18)
    with torch.no_grad():
        for block in model.model.layers:
            block.post_attention_layernorm.weight[:2] *= 40
            block.mlp.gate_proj.weight[:, :2] /= 40
            block.mlp.up_proj.weight[:, :2] /= 40
    floats, scored = copy.deepcopy(model), batches(1, rows=8)[0]
    qatkit.prepare(model, data[0], recipe, target=TARGET)
    before = snr([floats(**scored).logits], [model(**scored).logits])
    qatkit.finetune(model, data, steps=2)
    assert snr([floats(**scored).logits], [model(**scored).logits]) > before + 2
    assert qatkit.export(model, data[0], tmp_path / "out", tokenizer=tokenizer).verified


def test_a_wrong_graph_is_caught_and_the_old_folder_stays(tmp_path, monkeypatch):
    exported(tmp_path / "out", "mistral")
    before = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    monkeypatch.setattr(decoder.LanguageModel, "window", lambda self, layer: 25)
    with pytest.raises(qatkit.VerificationError, match="o_proj"):
        exported(tmp_path / "out", "mistral")
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert json.loads(before["genai_config.json"])["search"]["past_present_share_buffer"]


@pytest.mark.parametrize(
    ("model", "recipe", "said"),
    [
        (lambda: nn.Sequential(nn.Embedding(640, 64)), "w4", "can't write a Sequential"),
        (lambda: build(width=80)[0], "w4", "head size % 8"),
        (lambda: build()[0], "int8", "use the recipe 'w8a8' or 'w4'"),
        (lambda: build()[0], "nvfp4", "target='vllm'"),
        (lambda: build(intermediate_size=80)[0], "w4", "a multiple of 32"),
    ],
)
def test_prepare_refuses(model, recipe, said):
    model = model()
    with pytest.raises(QuantizationError, match=said):
        qatkit.prepare(model, batches(1)[0]["input_ids"], recipe, target=TARGET)
    assert not any("qatkit" in key for key in model.state_dict())


def test_a_run_that_resumes_on_other_text_keeps_its_factors():
    models = [qatkit.prepare(build()[0], batches(1)[0], "w4", target=TARGET) for _ in range(2)]
    options = DiskOptions(store=Store())
    for model in models:
        Trainer(model, batches(), steps=0, on_disk=options).run()
    assert_same_state(models[1], models[0].state_dict())


def written(model, tokenizer, folder, **options):
    batch = batches(1)[0]
    qatkit.prepare(model, batch, "w8a8", target=TARGET)
    return qatkit.export(model, batch, folder, tokenizer=tokenizer, **options)


def test_the_runtime_stops_and_samples_as_the_model_does(tmp_path):
    model, tokenizer = build("qwen3")
    tokenizer, (end, other) = with_marks(tokenizer, "<|done|>", "<|tool|>")
    tokenizer.eos_token = "<|done|>"
    model.generation_config.update(eos_token_id=other, do_sample=True, temperature=0.5)
    written(always_says(model, end), tokenizer, tmp_path / "out", verify=False)
    config = json.loads((tmp_path / "out/genai_config.json").read_text())
    assert config["model"]["eos_token_id"] == [end, other, 2]
    assert config["search"].items() >= {"do_sample": True, "temperature": 0.5, "top_k": 50, "top_p": 1.0}.items()
    loaded = genai.load(tmp_path / "out")
    generator = genai.library().Generator(loaded, genai.library().GeneratorParams(loaded))
    generator.append_tokens(np.array([1, 50], np.int32))
    generator.generate_next_token()
    assert generator.is_done()


@pytest.mark.parametrize("name", ["qwen2", "llama_biases"])
def test_rope_scaling_lengthens_the_context(name, tmp_path):
    (model, tokenizer), ids = build(name, max_position_embeddings=128), torch.randint(3, 600, (1, 500))
    expected = model(input_ids=ids).logits.detach()
    written(model, tokenizer, tmp_path / "out", verify=False)
    assert snr([expected[:, -50:]], [genai.logits(genai.load(tmp_path / "out"), ids, 500)[:, -50:]]) > 25


@pytest.mark.parametrize("name", ["llama3", "gemma3"])
def test_a_cast_leaves_the_rotary_frequencies_in_the_file_exact(name, tmp_path):
    def frequencies(folder):
        tensors = onnx.load(folder / "model.onnx").graph.initializer
        return [onnx.numpy_helper.to_array(tensor).tolist() for tensor in tensors if "frequencies" in tensor.name]

    written(*build(name), tmp_path / "plain", verify=False)
    model, tokenizer = build(name)
    assert written(model.bfloat16(), tokenizer, tmp_path / "cast").verified
    assert frequencies(tmp_path / "cast") == frequencies(tmp_path / "plain") != []
    assert {buffer.dtype for buffer in model.model.rotary_emb.buffers()} == {torch.bfloat16}


def test_longropes_switch_is_named(tmp_path):
    with pytest.warns(qatkit.QuantizationWarning, match="after 64 tokens.*new Generator"):
        exported(tmp_path / "out", "phi3_long")


def test_a_folder_keeps_the_rules_of_tokenizer_json(tmp_path):
    result, text = written(saved_as_smollm(tmp_path / "tiny"), None, tmp_path / "out"), "In  1234567, or  42"
    ids = [transformers.AutoTokenizer.from_pretrained(tmp_path / name)(text).input_ids for name in ("tiny", "out")]
    assert result.same_token_ids and ids[1] == build("llama_biases")[1](text).input_ids != ids[0]


def test_a_full_disk_is_named(tmp_path):
    (model, tokenizer), batch = build("gpt2", max_position_embeddings=8192), batches(1)[0]
    qatkit.export(qatkit.prepare(model, batch, target=TARGET), batch, tmp_path / "a", tokenizer=tokenizer, verify=False)
    with file_size_limit(10**6), pytest.raises(QuantizationError, match="too large"):
        qatkit.export(model, batch, tmp_path / "b", tokenizer=tokenizer)
