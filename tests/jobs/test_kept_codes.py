"""A checkpoint's codes in FP8 or MXFP4 reach the file byte for byte, where its target holds them."""

import copy
import json
import pickle
import re
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import qatkit
from qatkit import Format, Rule
from qatkit.deploy.runtimes import llama_cpp
from qatkit.inspection.gguf_file import GgufFindings
from qatkit.jobs.loading import hub
from qatkit.models import shipped as checkpoint
from qatkit.models.pretrained import edited
from qatkit.quantizers.block_quantizer import KeptQuantizer
from tests.families import FAMILIES
from tests.jobs.test_checkpoints import BLOCKS, E2M1, compressed, fp8, shipped

IDS = {"input_ids": torch.arange(3, 35).view(1, -1), "use_cache": False}
BRIEF = ("--steps", 2, "--max-length", 16, "--eval-samples", 2, "--data", "text.txt")
MXFP4 = {"quant_method": "mxfp4"}
slow = pytest.mark.slow


def mxfp4(name, weight):
    """Values alone do not tell these exponents: some blocks stop short of the top levels, and some are all zeros."""
    shape = weight.mT.shape if weight.dim() == 3 else weight.shape
    codes = torch.randint(16, (*shape[:-1], shape[-1] // 32, 32), dtype=torch.uint8)
    scales = torch.randint(118, 121, codes.shape[:-1], dtype=torch.uint8)
    codes[..., 1, :] &= 0b1011
    codes[..., ::5, 2, :], scales[..., ::5, 2] = 0, 0
    values = (E2M1[codes.long()] * 2.0 ** (scales[..., None].float() - 127)).flatten(-2)
    packed = codes[..., 0::2] | codes[..., 1::2] << 4
    if weight.dim() == 3:
        return {f"{name}_blocks": packed, f"{name}_scales": scales}, values.mT.contiguous()
    return {f"{name}_packed": packed.flatten(-2), f"{name}_scale": scales}, values


def small_fp8(block, ending):
    """Return a quantizer like ``fp8``, for weights of a usual size."""

    def quantize(name, weight):
        stored, values = fp8(block, ending)(name, weight)
        return stored | {name + ending: stored[name + ending] / 4}, values / 4

    return quantize


def tensors_in(folder):
    return {name: t for file in Path(folder).glob("*.safetensors") for name, t in load_file(file).items()}


def same_bytes(a, b):
    return a.contiguous().view(torch.uint8).flatten().equal(b.contiguous().view(torch.uint8).flatten())


def loaded(folder):
    return hub.Repository(str(folder)).load(dtype="auto").model


def kept(model):
    return {name for name, quantizer in qatkit.quantizers(model).items() if isinstance(quantizer, KeptQuantizer)}


def experts_of(folder):
    """Yield gpt-oss's packed codes and exponents, by block and projection."""
    source = tensors_in(folder)
    for name in source:
        if found := re.fullmatch(r"(model\.layers\.(\d+)\.mlp\.experts\.(\w+)_proj)_blocks", name):
            yield int(found[2]), found[3], source[name], source[f"{found[1]}_scales"]


def halves(projection):
    return {"down": slice(None)} if projection == "down" else {"gate": slice(0, None, 2), "up": slice(1, None, 2)}


def check_gguf(source, path):
    found = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for block, projection, packed, scales in experts_of(source):
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
        expected = torch.cat([scales[..., None], codes[..., :16] | codes[..., 16:] << 4], -1)
        for name, rows in halves(projection).items():
            tensor = found[f"blk.{block}.ffn_{name}_exps.weight"]
            assert tensor.tensor_type.name == "MXFP4"
            assert same_bytes(torch.from_numpy(np.array(tensor.data)), expected[:, rows])
    assert found["blk.0.attn_q.weight"].tensor_type.name[0] == "Q"
    stacks = [tensor for tensor in GgufFindings(Path(path)).tensors if tensor.type == "MXFP4"]
    assert len(stacks) == 6 and all(len(t.shape) == 3 and 32 * t.size == 17 * t.parameters for t in stacks)


def check_mlx(source, path):
    found = tensors_in(path)
    for block, projection, packed, scales in experts_of(source):
        for name, rows in halves(projection).items():
            layer = f"model.layers.{block}.mlp.experts.{name}_proj"
            assert same_bytes(found[f"{layer}.weight"], packed[:, rows])
            assert same_bytes(found[f"{layer}.scales"], scales[:, rows])
    assert "model.layers.0.self_attn.q_proj.biases" in found


def check_vllm(source, path):
    found = tensors_in(path)
    for block, projection, packed, scales in experts_of(source):
        for expert in range(len(packed)):
            layer = f"model.layers.{block}.mlp.experts.{expert}.{'w2' if projection == 'down' else 'w13'}_weight"
            assert same_bytes(found[f"{layer}_packed"], packed[expert])
            assert same_bytes(found[f"{layer}_scale"], scales[expert])
    assert found["model.layers.0.self_attn.q_proj.weight_packed"].dtype == torch.int32


@pytest.fixture
def quantize(command):
    Path("text.txt").write_text(" ".join(f"the cat {n} sat on a mat, and {n * n} dogs ran." for n in range(40)))

    def run(*arguments):
        status, out, err = command("quantize", "model", *arguments, *BRIEF)
        assert status == 0, err
        return out

    return run


@slow
@pytest.mark.parametrize(
    ("output", "check"),
    [
        (("-o", "out.gguf"), check_gguf),
        (("-o", "out", "--target", "vllm"), check_vllm),
        (("-o", "out", "--target", "mlx"), check_mlx),
    ],
)
def test_gpt_oss_keeps_its_experts_under_each_default_recipe(quantize, monkeypatch, output, check):
    """Like the released width of 2880, this one is a multiple of 64, and not of 128."""
    family = FAMILIES["gpt_oss"]
    monkeypatch.setitem(FAMILIES, "gpt_oss", lambda *a, **k: family(*a, hidden_size=192, intermediate_size=192, **k))
    shipped(Path("model"), "gpt_oss", mxfp4, MXFP4)
    result = quantize(*output, "--json")
    assert len(result["kept_layers"]) == 4 and result["steps"] == 2 and "bit for bit" in result["read_back"]
    assert result["verified"] or (check is check_gguf and not llama_cpp.installed("perplexity")) or check is check_mlx
    check("model", output[1])


@pytest.mark.parametrize(
    ("family", "codes", "settings", "dtype"),
    [
        ("qwen2", small_fp8((1, 0), "_scale"), compressed("float-quantized"), "float16"),
        pytest.param("deepseek_v3", small_fp8((128, 128), "_scale_inv"), BLOCKS, "bfloat16", marks=slow),
        pytest.param("gemma3", small_fp8((0, 0), "_scale_inv"), {"quant_method": "fp8"}, "bfloat16", marks=slow),
        pytest.param("qwen3_moe", small_fp8((0, 0), "_scale_inv"), {"quant_method": "fp8"}, "bfloat16", marks=slow),
    ],
)
def test_fp8_stays_for_vllm_by_default(quantize, family, codes, settings, dtype):
    shipped(Path("model"), family, codes, settings)
    with edited(Path("model/config.json")) as config:
        config["dtype"] = dtype
    report = ("--report", "report.html") * (family == "qwen3_moe")
    assert "codes are kept in" in quantize("-o", "out", "--target", "vllm", *report)
    source, found = tensors_in("model"), tensors_in("out")
    for name, tensor in source.items():
        if re.search(r"vision|projector|\.gate\.", name):  # A tower stays in float, and some routers in float32.
            continue
        if tensor.element_size() == 1:
            scale = source.get(f"{name}_scale", source.get(f"{name}_scale_inv"))
            assert same_bytes(found[name], tensor) and (found[f"{name}_scale"] == scale).all()
        elif tensor.dtype == torch.bfloat16:
            assert same_bytes(found[name], tensor.to(getattr(torch, dtype)))
    assert json.loads(Path("out/config.json").read_bytes())["dtype"] == dtype


@slow
def test_fp8_is_requantized_elsewhere_and_the_rest_keeps_16_bits(quantize):
    shipped(Path("model"), "qwen3", small_fp8((128, 128), "_scale_inv"), BLOCKS)
    assert not quantize("-o", "out", "--target", "vllm", "--recipe", "w4", "--json")["kept_layers"]
    assert {t.dtype for t in tensors_in("out").values() if t.is_floating_point()} == {torch.bfloat16}


@slow
@pytest.mark.parametrize(("target", "output"), [("llama.cpp", "out.gguf"), ("mlx", "out"), ("vllm", "out")])
def test_plain_layers_keep_mxfp4_too(tmp_path, target, output):
    settings = compressed("mxfp4-pack-quantized", num_bits=4, group_size=32)
    shipped(source := tmp_path / "model", "llama", mxfp4, settings)
    result = qatkit.export(qatkit.prepare(loaded(source), IDS, target=target), IDS, tmp_path / output)
    assert len(result.kept_layers) == 14 and "bit for bit" in result.read_back
    if target == "vllm":
        found = tensors_in(result.path)
        assert all(same_bytes(found[name], tensor) for name, tensor in tensors_in(source).items())


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    shipped(folder := tmp_path_factory.mktemp("gpt_oss"), "gpt_oss", mxfp4, MXFP4)
    return folder


@pytest.mark.parametrize(
    ("recipe", "options", "count"),
    [
        ("q8_0", {}, 4),
        ("q3_k_m", {}, 0),
        ("bf16", {}, 0),
        ("q4_k_m", {"rules": [Rule("*.0.mlp.experts", weight=Format(type="q5_0"))]}, 2),
        ("q4_k_m", {"skip": "*.experts"}, 0),
        ("fp8", {"target": "vllm"}, 4),
        ("w3", {"target": "mlx"}, 0),
    ],
)
def test_rules_and_fewer_bits_requantize(gpt_oss, recipe, options, count):
    assert len(kept(qatkit.prepare(loaded(gpt_oss), IDS, recipe, **options))) == count


def test_a_changed_weight_and_those_joined_to_it_lose_their_codes(tmp_path):
    shipped(tmp_path, "llama", small_fp8((128, 128), "_scale_inv"), BLOCKS)
    model = loaded(tmp_path)
    model.model.layers[0].self_attn.v_proj.weight.data[-1] *= 1.01
    lost = set(qatkit.quantizers(qatkit.prepare(model, IDS, target="vllm"))) - kept(model)
    assert {name for name in lost if name.endswith("weight")} == {
        f"model.layers.0.self_attn.{name}_proj.weight" for name in "qkv"
    }


def test_float16_does_not_merge_the_least_codes(tmp_path):
    model = FAMILIES["llama"](tmp_path, num_hidden_layers=1)
    weight, known = model.model.layers[0].mlp.down_proj.weight, checkpoint.Shipped(torch.float16)
    codes = (torch.randn(weight.shape) / 99).to(torch.float8_e4m3fn)
    weight.data = codes.float() * 1e-5
    known.add("e4m3", weight.data, torch.full((1, 1), 1e-5), weight.shape, has_tiles=False)
    known.attach(model)
    checkpoint.narrow(qatkit.prepare(model, IDS, target="vllm"))
    written = qatkit.quantizers(model)["model.layers.0.mlp.down_proj.weight"].to_codes(weight)
    assert weight.dtype == torch.float16 and same_bytes(written.codes, codes)


def test_values_alone_serve_and_survive_tuning_and_storing(gpt_oss, tmp_path):
    model = loaded(gpt_oss)
    del model._qatkit_shipped
    plain = copy.deepcopy(model)
    qatkit.refine(qatkit.prepare(model, IDS, target="vllm"), [IDS])
    qatkit.save(model, tmp_path / "saved.safetensors")
    before = {name: plain.get_parameter(name).clone() for name in kept(model)}
    for copied in (model, pickle.loads(pickle.dumps(model)), qatkit.load(plain, tmp_path / "saved.safetensors")):
        for name, values in before.items():
            codes = qatkit.quantizers(copied)[name].to_codes(copied.get_parameter(name))
            assert codes.is_kept and codes.dequantize().equal(values.float())
    assert len(before) == 4
    model.get_parameter(name).data[0, 0] += 0.001
    with pytest.warns(UserWarning, match="has changed since prepare"):
        result = qatkit.export(model, IDS, tmp_path / "out", verify=False)
    assert "as shipped in 3 layers" in str(result)
