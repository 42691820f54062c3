"""GGUF files: read back by the gguf package and, where it is installed, run by llama.cpp."""

import contextlib
import copy
import re
import subprocess

import numpy as np
import pytest
import torch

import qatkit
from qatkit import Format, QuantizationError, QuantizationWarning, Rule, VerificationError
from qatkit.deploy.runtimes import llama_cpp
from qatkit.deploy.verify.tokens import check_tokenizer
from qatkit.deploy.writers.gguf.packing import packed
from qatkit.formats.types import GGML_TYPES
from qatkit.passes.recipe import RECIPES
from qatkit.targets import TARGETS
from qatkit.targets.generating import sample_chats
from qatkit.targets.gguf import mix
from qatkit.targets.gguf.naming import tensor_names
from qatkit.targets.llama_cpp import LLAMA_CPP, layout_of
from qatkit.targets.matching import find_language_model
from tests.language_models import (
    MODELS,
    TEMPLATE,
    always_says,
    batches,
    build,
    needs_llama_cpp,
    saved_as_smollm,
    tokenizers,
    transformers,
    whole_log,
    with_marks,
)
from tests.support import ConvNet, images

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.filterwarnings("error::qatkit.QuantizationWarning")
GGUF_RECIPES = [name for name, recipe in RECIPES.items() if recipe.weight and recipe.weight.type in GGML_TYPES]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture
def example():
    return batches(1)[0]


def read(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def written(model, tokenizer, path, **options):
    example = torch.arange(10, 42).view(2, 16)
    return qatkit.export(qatkit.prepare(model, example, "q8_0"), example, path, tokenizer=tokenizer, **options)


def key(path, name):
    return gguf.GGUFReader(path).fields[name].contents()


def completion(path, *options):
    command = ["llama-completion", "-m", path, "-p", "The", "-no-cnv", "-t", "1", "-n", "6", "--special", *options]
    return whole_log(command, "total time")


def values(tensor):
    return torch.tensor(gguf.quants.dequantize(tensor.data, tensor.tensor_type))


@needs_llama_cpp
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_llama_cpp_computes_what_the_model_does(name, path, example):
    model, tokenizer = build(name)
    with pytest.warns(QuantizationWarning, match="-c 64") if name == "phi3_long" else contextlib.nullcontext():
        result = qatkit.export(qatkit.prepare(model, example, "q4_0"), example, path, tokenizer=tokenizer)
    assert result.verified and result.runtime.startswith("llama.cpp") and result.snr > 25
    assert set(result.compared_layers) >= {site.name for site in model.qatkit.plan.sites() if any(site.weights)}
    assert "the same token ids" in str(result)


@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
@pytest.mark.parametrize("type", GGML_TYPES)
@pytest.mark.filterwarnings("ignore:.* is ruined")  # A random model at two bits is.
@pytest.mark.slow
def test_the_file_holds_the_bits_that_the_model_trained_with(type, name, path, example):
    model, tokenizer = build(name, 256, num_hidden_layers=1)
    layer = model.transformer.h[0].mlp.c_proj if name == "gpt2" else model.model.layers[0].mlp.down_proj
    layer.weight.data[:32, :32], layer.weight.data[40, 40] = 0, 30
    qatkit.prepare(model, example, "q8_0", rules=[Rule("*", weight=Format(type=type))])
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    model.train()(**example, labels=example["input_ids"]).loss.backward()
    optimizer.step()
    assert all(q.learned.any() for q in qatkit.quantizers(model).values())
    result, stored = qatkit.export(model, example, path, tokenizer=tokenizer), read(path)["blk.0.ffn_down.weight"]
    assert stored.tensor_type.name == type.upper() and result.verified == llama_cpp.installed("perplexity")
    with torch.no_grad():
        if layer.bias is not None:
            layer.bias.zero_()
        assert torch.equal(layer(torch.eye(int(stored.shape[0]))).T, values(stored))


@needs_llama_cpp
@pytest.mark.parametrize(
    ("name", "changes"),
    [("llama3", {"num_key_value_heads": 1, "intermediate_size": 96}), ("gpt2", {"n_inner": 256}), ("phi3", {})],
)
@pytest.mark.slow
def test_the_recipes_mix_types_as_llama_quantize_does(name, changes, path, example):
    model, tokenizer = build(name, 256, num_hidden_layers=8, **changes)
    prepared = qatkit.prepare(copy.deepcopy(model), example, "q8_0", skip="*.[0-7]")
    for quantizer in prepared.qatkit.quantizers.values():
        quantizer.enabled = False
    qatkit.export(prepared, example, path, tokenizer=tokenizer, verify=False)
    names = tensor_names(find_language_model(model, LLAMA_CPP))
    for recipe in GGUF_RECIPES:
        log = subprocess.run(["llama-quantize", "--dry-run", path, recipe], check=True, capture_output=True, text=True)
        theirs = dict(re.findall(r"\] (\S+) .* -> .*\((\w+)\)", log.stderr.lower()))
        chosen = qatkit.prepare(copy.deepcopy(model), example, recipe).qatkit.quantizers
        ours = {names[name]: quantizer.format.type for name, quantizer in chosen.items()}
        if recipe.startswith("iq"):  # Only without an importance matrix does it widen this one.
            del ours["blk.0.ffn_down.weight"], theirs["blk.0.ffn_down.weight"]
        assert ours == theirs, recipe


@needs_llama_cpp
@pytest.mark.slow
def test_a_model_as_deep_as_llama_70b_gets_wider_values(path, example):
    model, tokenizer = build(
        "llama", 256, num_hidden_layers=80, intermediate_size=32, head_dim=8, tie_word_embeddings=False
    )
    qatkit.export(qatkit.prepare(model, example, "f16"), example, path, tokenizer=tokenizer, verify=False)
    layout = layout_of(text := find_language_model(model, LLAMA_CPP))
    types = mix.Mix(layout, is_tied=text.is_tied)
    for recipe in (name for name in GGUF_RECIPES if "_k" in name):
        log = subprocess.run(["llama-quantize", "--dry-run", path, recipe], check=True, capture_output=True, text=True)
        ours = {origin.name: mix.fitting_type(types.widest(recipe, [origin]), [origin]) for origin in layout.origins}
        theirs = dict(re.findall(r"\] (\S+) .* -> .*\((\w+)\)", log.stderr.lower()))
        assert {name: type for name, type in ours.items() if type} == theirs, recipe


def test_without_llama_cpp_the_file_is_read_back_and_says_so(path, example, monkeypatch):
    monkeypatch.setenv("PATH", "")
    model, tokenizer = build()
    result = qatkit.export(qatkit.prepare(model, example, "Q4_K_M"), example, path, tokenizer=tokenizer)
    assert not result.verified and result.target == "llama.cpp" and result.size == path.stat().st_size
    assert all(words in str(result) for words in ("was not run", "bit for bit", "conda install"))
    fields = gguf.GGUFReader(path).fields
    assert fields["tokenizer.chat_template"].contents() == TEMPLATE and "output.weight" not in read(path)
    assert fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_K_M


def test_bytes_that_read_back_otherwise_fail_verification(path, example, monkeypatch):
    monkeypatch.setattr("qatkit.deploy.writers.gguf.tensors.packed", lambda weight: packed(weight)[::-1])
    model, tokenizer = build()
    with pytest.raises(VerificationError, match=r"token_embd\.weight reads back with other values"):
        qatkit.export(qatkit.prepare(model, example, "q8_0"), example, path, tokenizer=tokenizer)
    assert not list(path.parent.iterdir())


@needs_llama_cpp
@pytest.mark.parametrize("fault", ["hook", "rope", "tokenizer"])
def test_what_the_file_cannot_hold_fails_verification(fault, path, example):
    model, tokenizer = build()
    if fault == "hook":
        model.model.layers[1].mlp.register_forward_hook(lambda _, args, y: 0.8 * y)
    elif fault == "rope":
        model.model.rotary_emb.inv_freq *= 1.1
    else:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.add_tokens([tokenizers.AddedToken("world", lstrip=True)])
    with pytest.raises(VerificationError, match="token ids" if fault == "tokenizer" else "KL divergence"):
        qatkit.export(qatkit.prepare(model, example, "q8_0"), example, path, tokenizer=tokenizer)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_adapters_are_merged_also_where_a_layer_is_skipped(dtype, path, example):
    peft = pytest.importorskip("peft")
    model, tokenizer = build("qwen2")
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = qatkit.prepare(peft.get_peft_model(model.to(dtype), settings), example, "q4_0", skip="*.0.self_attn.v_proj")
    model.train()(**example, labels=example["input_ids"]).loss.backward()
    attention = model.base_model.model.model.layers[0].self_attn
    assert attention.q_proj.lora_B.default.weight.grad.any()
    qatkit.export(model, example, path, tokenizer=tokenizer)
    for layer, name in ((attention.q_proj, "attn_q"), (attention.v_proj, "attn_v")):
        layer.base_layer.bias.data.zero_()
        found = values(read(path)[f"blk.0.{name}.weight"]).to(dtype)
        assert torch.equal(layer.eval()(torch.eye(64, dtype=dtype)).T, found)
    assert {p.dtype for name, p in model.named_parameters() if "_proj.base" in name} == {dtype}


def test_the_tokenizer_comes_from_the_models_folder(tmp_path, path, example):
    for part in build("gpt2"):
        part.save_pretrained(tmp_path / "tiny")
    model = qatkit.prepare(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tiny"), example, "q8_0")
    qatkit.export(model, example, path)
    assert gguf.GGUFReader(path).fields["tokenizer.ggml.pre"].contents() == "gpt-2"
    with pytest.raises(QuantizationError, match="pass tokenizer="):
        qatkit.export(qatkit.prepare(build()[0], example, "q8_0"), example, path)


def test_a_sliding_window_that_llama_cpp_ignores_limits_the_context(path, example):
    model, tokenizer = build("mistral", sliding_window=48)
    with pytest.warns(QuantizationWarning, match="sliding window"):
        qatkit.export(qatkit.prepare(model, example, "q8_0"), example, path, tokenizer=tokenizer)
    assert gguf.GGUFReader(path).fields["llama.context_length"].contents() == 48


def test_rows_of_no_whole_block_are_float16(path, example):
    model, tokenizer = build(intermediate_size=72)
    qatkit.export(qatkit.prepare(model, example, "q4_k_m"), example, path, tokenizer=tokenizer)
    types = {name: tensor.tensor_type.name for name, tensor in read(path).items()}
    assert (types["blk.0.ffn_down.weight"], types["blk.0.ffn_up.weight"]) == ("F16", "Q5_0")
    assert np.isfinite(values(read(path)["blk.0.ffn_down.weight"]).numpy()).all()


@pytest.mark.parametrize(
    ("make", "options", "said"),
    [
        (lambda: build(hidden_act="relu")[0], {}, "hidden_act='silu'"),
        (lambda: build(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})[0], {}, "rope_type"),
        (lambda: build("gemma3", query_pre_attn_scalar=7)[0], {}, "query_pre_attn_scalar"),
        (lambda: build()[0], {"target": "onnxruntime"}, "target='llama.cpp'"),
        (lambda: build()[0], {"recipe": "w4", "target": "llama.cpp"}, "such as 'q4_k_m'"),
        (ConvNet, {}, "can't write a ConvNet"),
    ],
)
def test_what_llama_cpp_cannot_run_is_refused_by_prepare(make, options, said, example):
    model = make()
    with pytest.raises(QuantizationError, match=said):
        qatkit.prepare(model, images() if isinstance(model, ConvNet) else example, **{"recipe": "q4_0"} | options)
    assert "forward" not in vars(model)


def test_an_unknown_tokenizer_is_refused_before_any_work(tmp_path, example):
    model, tokenizer = build()
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    with pytest.raises(QuantizationError, match="Lowercase"):
        qatkit.prepare(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), example, "q4_0")
    with pytest.raises(QuantizationError, match="Lowercase"):
        qatkit.generate_batches(qatkit.prepare(model, example, "q4_0"), tokenizer)


def test_a_suffix_of_another_target_is_refused(tmp_path, example):
    with pytest.raises(QuantizationError, match=r"end in \.gguf"):
        qatkit.export(qatkit.prepare(build()[0], example, "q4_0"), example, tmp_path / "model.onnx")
    with pytest.raises(QuantizationError, match=r"target='llama\.cpp'"):
        qatkit.export(qatkit.prepare(build()[0], example, "w4"), example, tmp_path / "model.gguf")


@needs_llama_cpp
def test_llama_cpp_stops_at_every_end_token(path):
    model, tokenizer = build("qwen3")
    tokenizer, ends = with_marks(tokenizer, "<|im_end|>", *(f"<|{n}|>" for n in range(6)))
    model.generation_config.eos_token_id, model.config.eos_token_id = ends[:5], ends[5]
    written(always_says(model, ends[5]), tokenizer, path, verify=False)
    assert key(path, "tokenizer.ggml.eos_token_ids") == [2, *ends[1:6], ends[0]]
    assert completion(path, "--temp", "0").stdout.count("<|4|>") == 1
    model.generation_config.eos_token_id = ends
    with pytest.warns(QuantizationWarning, match=r"will not stop at <\|5\|>"):
        qatkit.export(model, batches(1)[0], path, tokenizer=tokenizer, verify=False)


def test_a_model_without_an_end_token_gets_one_that_it_never_writes(path):
    model, tokenizer = build(eos_token_id=None)
    (tokenizer := copy.deepcopy(tokenizer)).eos_token = None
    written(model, tokenizer, path, verify=False)
    assert key(path, "tokenizer.ggml.eos_token_id") == len(tokenizer)


@needs_llama_cpp
def test_the_sampling_settings_and_yarns_context_are_in_the_file(path):
    model, tokenizer = build("qwen2", max_position_embeddings=128)
    model.generation_config.update(do_sample=True, temperature=0.5, top_p=0.75, repetition_penalty=1.25)
    written(model, tokenizer, path, verify=False)
    said = completion(path).stderr
    settings = "top_k = 50", "top_p = 0.750", "min_p = 0.000", "temp = 0.500", "repeat_penalty = 1.250", "n_ctx = 512"
    assert [setting for setting in settings if setting not in said] == []
    assert re.search(r"sampler chain:.*temp.*top-k.*top-p", said)


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["first mark only", "lstrip", "rstrip"])
def test_the_same_token_ids_are_claimed_only_where_added_tokens_agree(kind, path):
    model, tokenizer = build("mistral" if kind == "first mark only" else "llama")
    strips = {side: side == kind for side in ("lstrip", "rstrip")}
    tokenizer, _ = with_marks(tokenizer, tokenizers.AddedToken("<|turn|>", special=True, **strips))
    tokenizer.chat_template = "{% for m in messages %}<|turn|>\n{{ m.content }}{% endfor %}"
    if kind == "first mark only":
        tokenizer.backend_tokenizer.normalizer = None
        tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("▁", "first", split=False)
    with pytest.warns(QuantizationWarning, match="with a space" if kind == "first mark only" else "next to an added"):
        result = written(model, tokenizer, path)
    for chat in sample_chats(tokenizer):
        assert llama_cpp.token_ids(path, chat) == tokenizer(chat).input_ids
    assert result.verified and result.same_token_ids is False and "same token ids" not in str(result)


@needs_llama_cpp
def test_an_appended_end_token_and_two_tokens_with_one_text(path):
    model, tokenizer = build("mistral")
    (tokenizer := copy.deepcopy(tokenizer)).add_tokens(["▁rye▁flour", " rye flour", "[PAD639]"])
    ends = tokenizers.processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    tokenizer.backend_tokenizer.post_processor = ends
    with pytest.warns(QuantizationWarning, match="next to an added token"):
        assert written(model, tokenizer, path).verified
    assert not key(path, "tokenizer.ggml.add_eos_token")


def test_tokens_without_a_row_are_named(path):
    model, tokenizer = build(vocab_size=len(build()[1]))
    tokenizer, _ = with_marks(tokenizer, "<|late|>")
    with pytest.warns(QuantizationWarning, match=r"no row for <\|late\|>"):
        written(copy.deepcopy(model), tokenizer, path, verify=False)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|late|>{% endfor %}"
    with pytest.raises(QuantizationError, match=r"no row for <\|late\|>.*resize_token_embeddings"):
        check_tokenizer(TARGETS["llama.cpp"], model, tokenizer)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    assert written(model, tokenizer, path, verify=False).size


@needs_llama_cpp
def test_check_tries_the_tokenizer_in_llama_cpp():
    model, tokenizer = build()
    check_tokenizer(TARGETS["llama.cpp"], model, tokenizer := copy.deepcopy(tokenizer))
    tokenizer.add_tokens([tokenizers.AddedToken("world", lstrip=True)])
    with pytest.raises(QuantizationError, match=r"other token ids.*world"):
        check_tokenizer(TARGETS["llama.cpp"], model, tokenizer)


@pytest.mark.parametrize("given", [False, True])
def test_the_rules_of_tokenizer_json_win_over_those_of_its_class(given, tmp_path, path):
    model = saved_as_smollm(tmp_path / "tiny")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "tiny")
    before = tokenizer("In  1234567").input_ids
    written(model, tokenizer if given else None, path, verify=False)
    assert key(path, "tokenizer.ggml.pre") == "smollm" and tokenizer("In  1234567").input_ids == before


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3"])
def test_tokens_that_an_adapter_trained_are_in_the_file(name, path):
    peft = pytest.importorskip("peft")
    model, tokenizer = build(name)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj"], trainable_token_indices=[20]))
    model.get_input_embeddings().token_adapter.trainable_tokens_delta.default.data.fill_(0.25)
    assert written(model, tokenizer, path).verified == llama_cpp.installed("perplexity")
    table = read(path)["token_embd.weight"]
    assert table.tensor_type.name == "Q8_0" and ("output.weight" in read(path)) == (name == "qwen3")
    torch.testing.assert_close(values(table)[20], torch.full((64,), 0.25), atol=0.002, rtol=0)


def test_a_full_disk_is_named(path, example):
    resource = pytest.importorskip("resource")
    model, tokenizer = build("gpt2", max_position_embeddings=8192)
    qatkit.export(qatkit.prepare(model, example, "q8_0"), example, path, tokenizer=tokenizer, verify=False)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))
    try:
        with pytest.raises(QuantizationError, match="too large"):
            qatkit.export(model, example, path, tokenizer=tokenizer)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
