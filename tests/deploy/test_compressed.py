"""Folders of compressed-tensors, loaded as a user of transformers would."""

import copy
import json
import pickle
import re

import pytest
import torch
from safetensors.torch import load_file

import qatkit
from qatkit import Format, QuantizationError, QuantizationWarning, Recipe, Rule
from qatkit.deploy.metrics import snr
from qatkit.targets import TARGETS
from qatkit.targets.matching import require_config
from tests.language_models import batches, build, tokenizer, transformers, with_marks

pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("ignore:.*Blackwell")
LAYOUTS = {"w4": "pack", "w8a8": "int", "fp8": "float", "mxfp4": "mxfp4-pack", "nvfp4": "nvfp4-pack"}
ATTENTION = "model.layers.0.self_attn"


def trained(recipe, dtype=torch.float32, **options):
    model, data = build("llama_biases")[0].to(dtype), batches(3)
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight.mul_(9)
    qatkit.calibrate(qatkit.prepare(model, data[0], recipe, target="vllm", **options), data)
    optimizer = torch.optim.Adam(model.train().parameters(), 3e-3)
    for batch in data:
        model(**batch, labels=batch["input_ids"]).loss.backward()
        optimizer.step()
    return model.eval(), data[0]


@pytest.mark.parametrize("recipe", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.slow
def test_the_folder_holds_what_was_trained(recipe, dtype, tmp_path):
    model, batch = trained(recipe, dtype)
    result = qatkit.export(model, batch, tmp_path / "out", tokenizer=tokenizer())
    assert result.verified and "vllm (not run; transformers stood in" in str(result)
    settings = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    assert (settings["format"], settings["ignore"]) == (f"{LAYOUTS[recipe]}-quantized", ["lm_head"])
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert snr([model(**batch).logits], [loaded(**batch).logits]) > (14 if recipe == "fp8" else 22)
    name = f"{ATTENTION}.v_proj.weight"
    ours, theirs = qatkit.quantizers(model)[name](model.get_parameter(name)), loaded.get_parameter(name)
    assert torch.equal(ours.to(theirs), theirs)


@pytest.mark.parametrize(("recipe", "shared"), [("nvfp4", "weight_global_scale"), ("fp8", "input_scale")])
def test_joined_layers_share_a_scale_also_after_a_pickle(recipe, shared, tmp_path):
    model, batch = trained(recipe)
    qatkit.export(pickle.loads(pickle.dumps(model)), batch, tmp_path / "out", tokenizer=tokenizer())
    stored = load_file(tmp_path / "out/model.safetensors")
    assert len({float(stored[f"{ATTENTION}.{part}_proj.{shared}"]) for part in "qkv"}) == 1


def test_blocks_far_below_a_joined_layers_train_as_e4m3_will_hold_them(tmp_path):
    model, batch = build()[0], batches(1)[0]
    with torch.no_grad():
        model.model.layers[0].self_attn.q_proj.weight[:8] *= 1e-4
        model.model.layers[0].self_attn.v_proj.weight[0] *= 300
    assert qatkit.export(qatkit.prepare(model, batch, "nvfp4"), batch, tmp_path / "out", tokenizer=tokenizer()).verified


@pytest.mark.parametrize("recipe", ["mxfp4", "nvfp4", "fp8"])
@pytest.mark.slow
def test_refining_beats_the_nearest_levels(recipe):
    model, data, scored = build()[0], batches(36), batches(1, rows=16)[0]
    floats = copy.deepcopy(model)(**scored).logits
    qatkit.calibrate(qatkit.prepare(model, data[0], recipe, target="vllm"), data[:4])
    before = snr([floats], [model(**scored).logits])
    qatkit.refine(model, data)
    qatkit.calibrate(model, data[:4])
    assert snr([floats], [model(**scored).logits]) > before


def test_mixed_formats(tmp_path):
    rules = [Rule("*.down_proj", weight=Format(bits=8)), Rule("*.o_proj", weight=Format(bits=4))]
    model, batch = trained("w4", rules=rules, skip="*.layers.1.self_attn")
    assert qatkit.export(model, batch, tmp_path / "out", tokenizer=tokenizer()).verified
    settings = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    assert len(settings["config_groups"]) == 3 and len(settings["ignore"]) == 5


def test_a_hook_that_the_folder_lacks_is_caught(tmp_path):
    model, batch = build()[0], batches(1)[0]
    model.model.layers[1].input_layernorm.register_forward_hook(lambda _, x, y: 1.05 * y)
    with pytest.raises(qatkit.VerificationError, match=r"layers\.1\.self_attn\.q_proj"):
        qatkit.export(qatkit.prepare(model, batch, "mxfp4"), batch, tmp_path / "out", tokenizer=tokenizer())
    assert not list(tmp_path.iterdir())


def test_prepare_warns_and_refuses():
    batch = batches(1)[0]
    with pytest.warns(QuantizationWarning, match="Blackwell.*'fp8'"):
        qatkit.prepare(build()[0], batch, "w8a8", target="vllm")
    for name, options, said in (
        ("gpt2", {}, "can't write a GPT2LMHeadModel"),
        ("llama", {"skip": "*.k_proj"}, "as one matrix"),
        ("llama", {"rules": [Rule("*", weight=Format(bits=3, block_size=32))]}, "of 8 bits, or of 4"),
        ("llama", {"rules": [Rule("*", weight=Format(bits=4, symmetric=False))]}, "symmetric=True"),
    ):
        with pytest.raises(QuantizationError, match=said):
            qatkit.prepare(build(name)[0], batch, "w4", target="vllm", **options)


@pytest.mark.parametrize("name", ["llama3", "qwen2", "gemma3", "phi3_long"])
@pytest.mark.slow
def test_the_config_has_its_rope_as_both_versions_of_transformers_read_it(name, tmp_path):
    (model, own), batch = build(name), batches(1)[0]
    own("a long text", truncation=True, max_length=2)
    assert qatkit.export(
        qatkit.prepare(model, batch, "w4", target="vllm"), batch, tmp_path / "out", tokenizer=own
    ).verified
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["rope_theta"] == 500 and config["rope_scaling"] and "rope_parameters" not in config
    assert json.loads((tmp_path / "out/tokenizer.json").read_text())["truncation"] is None
    assert all(
        (t > 0).all() for key, t in load_file(tmp_path / "out/model.safetensors").items() if key.endswith("scale")
    )


@pytest.mark.parametrize("recipe", ["nvfp4", "w8a8"])
@pytest.mark.slow
def test_a_compiled_graph_and_a_saved_file_give_the_same(recipe, tmp_path):
    model, batch = trained(recipe)
    qatkit.save(model, tmp_path / "saved.safetensors")
    others = (
        qatkit.load(build("llama_biases")[0], tmp_path / "saved.safetensors"),
        torch.compile(model, backend="eager"),
    )
    for other in others:
        torch.testing.assert_close(other(**batch, use_cache=False).logits, model(**batch).logits)


@pytest.mark.filterwarnings("error::qatkit.QuantizationWarning")
@pytest.mark.parametrize(("recipe", "usual"), [("w4", 64), (Recipe.named("w4"), 32)])
def test_w4_gets_the_blocks_of_the_fastest_kernels_where_they_fit(recipe, usual, tmp_path):
    (model, own), batch = build(intermediate_size=96), batches(1)[0]
    sizes = {
        name: q.format.block_size
        for name, q in qatkit.quantizers(qatkit.prepare(model, batch, recipe, target="vllm")).items()
    }
    assert all(size == (32 if "down_proj" in name else usual) for name, size in sizes.items())
    assert qatkit.export(model, batch, tmp_path / "out", tokenizer=own).verified


def test_the_folder_has_all_end_tokens_and_yarns_context(tmp_path):
    (model, own), batch = build("qwen2", max_position_embeddings=128), batches(1)[0]
    own, (end,) = with_marks(own, "<|done|>")
    own.eos_token = "<|done|>"
    qatkit.export(qatkit.prepare(model, batch, "w4", target="vllm"), batch, tmp_path / "out", tokenizer=own)
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [end, 2]
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").max_position_embeddings == 512


def test_the_folder_gets_the_code_that_auto_map_names(tmp_path):
    (model, own), batch, source = build(), batches(1)[0], tmp_path / "source"
    model.config.auto_map = {"AutoModelForCausalLM": "net.Net", "AutoModel": "gone.Net", "AutoConfig": "a/b--c.Config"}
    own = copy.deepcopy(own)
    own.init_kwargs["auto_map"] = {"AutoTokenizer": [None, "words.Words"]}
    for part in (model, own):
        part.save_pretrained(source)
    code = {"net": "from .parts import a", "parts": "from .net import b", "words": "raise SystemExit", "unused": ""}
    for name, text in code.items():
        (source / f"{name}.py").write_text(text)
    model = qatkit.prepare(transformers.LlamaForCausalLM.from_pretrained(source), batch, "w4", target="vllm")
    assert qatkit.export(model, batch, tmp_path / "out", tokenizer=own).verified
    assert {path.stem for path in (tmp_path / "out").glob("*.py")} == {"net", "parts", "words"}
    assert set(json.loads((tmp_path / "out/config.json").read_text())["auto_map"]) == {
        "AutoModelForCausalLM",
        "AutoConfig",
    }


@pytest.mark.parametrize(
    ("family", "settings", "target", "advised"),
    [
        ("Bloom", {}, "vllm", []),
        ("Mixtral", {"hidden_act": "relu"}, "vllm", []),
        ("Cohere", {"tie_word_embeddings": False}, "vllm", []),
        ("Llama", {"hidden_act": "relu"}, "onnxruntime-genai", []),
        ("Nemotron", {}, "llama.cpp", ["vllm"]),
        ("GPT2", {}, "vllm", ["llama.cpp", "onnxruntime-genai"]),
        ("Llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "onnxruntime-genai", ["vllm"]),
    ],
)
def test_a_config_is_refused_with_advice_that_works(family, settings, target, advised, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = getattr(transformers, f"{family}Config")(**sizes, num_key_value_heads=4, vocab_size=640, **settings)
    with pytest.raises(QuantizationError) as refusal:
        require_config(config, target)
    named = re.findall(r"target='(.+?)'", str(refusal.value))
    assert set(advised) <= set(named) - {target}
    for other in advised:
        model, batch = transformers.AutoModelForCausalLM.from_config(config), batches(1)[0]
        path = tmp_path / f"out{TARGETS[other].suffix}"
        assert qatkit.export(qatkit.prepare(model, batch, target=other), batch, path, tokenizer=tokenizer()).size
