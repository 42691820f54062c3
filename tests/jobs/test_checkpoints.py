"""Checkpoints with a vision tower, and those that ship in FP8 or MXFP4."""

import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from qatkit import QuantizationError
from qatkit.jobs.loading import hub
from qatkit.models.pretrained import edited
from tests.families import FAMILIES

QUICK = ("qwen3_5", "mamba2")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def load(folder):
    return hub.Repository(str(folder)).load(dtype="auto")


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES if name != "bert"],
)
def test_a_family_is_loaded_whole_as_a_language_model(tmp_path, family):
    saved = FAMILIES[family](tmp_path, dtype=torch.bfloat16)
    loaded = load(tmp_path)
    assert (type(loaded.model), loaded.task.name, loaded.model.dtype) == (type(saved), "language model", torch.bfloat16)
    assert loaded.encode([("Hello there",)])["use_cache"] is False


def test_a_processors_template_is_found_and_gets_its_texts_as_parts(tmp_path):
    FAMILIES["gemma3"](tmp_path, num_hidden_layers=1, max_position_embeddings=40)
    (tmp_path / "chat_template.jinja").unlink()
    template = "{% for m in messages %}[{% for part in m.content %}{{ part.text }}{% endfor %}]{% endfor %}"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    loaded = load(tmp_path)
    assert (loaded.as_text([{"role": "user", "content": "Hi"}]), loaded.tokens) == ("[Hi]", 40)


def fp8(block, ending):
    def quantize(name, weight):
        sides = [side or size for side, size in zip(block, weight.shape, strict=True)]
        scales = torch.rand([math.ceil(size / side) for size, side in zip(weight.shape, sides, strict=True)]) / 99
        codes = (torch.randn(weight.shape) * 9).to(torch.float8_e4m3fn)
        rows, columns = (torch.arange(size) // side for size, side in zip(weight.shape, sides, strict=True))
        stored = {name: codes, name + ending: scales if any(block) else scales.squeeze()}
        return stored | {name.replace("weight", "input_scale"): torch.ones(())}, codes.float() * scales[rows][
            :, columns
        ]

    return quantize


def mxfp4(name, weight):
    shape = weight.mT.shape if weight.dim() == 3 else weight.shape
    codes = torch.randint(16, (*shape[:-1], shape[-1] // 32, 32), dtype=torch.uint8)
    scales = torch.randint(118, 124, codes.shape[:-1], dtype=torch.uint8)
    values = (E2M1[codes.long()] * 2.0 ** (scales[..., None].float() - 127)).flatten(-2)
    packed = codes[..., 0::2] | codes[..., 1::2] << 4
    if weight.dim() == 3:
        return {f"{name}_blocks": packed, f"{name}_scales": scales}, values.mT.contiguous()
    return {f"{name}_packed": packed.flatten(-2), f"{name}_scale": scales}, values


def compressed(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8} | weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def shipped(folder, family, quantize, settings):
    """Save a quantized checkpoint in two shards, and return the model of one that holds its values in float32."""
    FAMILIES[family](folder, dtype=torch.bfloat16)
    floats = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    stored = {}
    for name, weight in floats.items():
        if name.endswith("_proj") if family == "gpt_oss" else "proj" in name and weight.dim() == 2:
            tensors, floats[name] = quantize(name, weight)
            stored |= tensors
        else:
            stored[name] = weight
    save_file(floats, folder / "model.safetensors", {"format": "pt"})
    expected = {name: value.clone() for name, value in hub.Repository(str(folder)).load().model.state_dict().items()}
    (folder / "model.safetensors").unlink()
    shards = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(stored)}
    for shard in set(shards.values()):
        save_file({name: stored[name] for name in stored if shards[name] == shard}, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    with edited(folder / "config.json") as config:
        config["quantization_config"] = settings
    return expected


BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.mark.parametrize(
    ("family", "quantize", "settings"),
    [
        ("deepseek_v3", fp8((128, 128), "_scale_inv"), BLOCKS),  # Its 288 rows end in a short block.
        ("gemma3", fp8((0, 0), "_scale_inv"), {"quant_method": "fp8", "weight_block_size": None}),
        ("qwen3_moe", fp8((128, 128), "_scale"), compressed("float-quantized", block_structure=[128, 128])),
        ("qwen2", fp8((1, 0), "_scale"), compressed("naive-quantized")),
        ("gpt_oss", mxfp4, {"quant_method": "mxfp4"}),
        ("mixtral", mxfp4, compressed("mxfp4-pack-quantized", num_bits=4, group_size=32)),
    ],
)
def test_codes_are_loaded_as_exactly_their_values(tmp_path, family, quantize, settings):
    expected = shipped(tmp_path, family, quantize, settings)
    model = load(tmp_path).model
    assert model.dtype == (torch.bfloat16 if quantize is mxfp4 else torch.float32)
    assert all(value.float().equal(expected[name]) for name, value in model.state_dict().items())
    assert "quant" not in model.config.to_json_string() and model.config.name_or_path == str(tmp_path)


def test_codes_without_their_scale_are_refused(tmp_path):
    shipped(tmp_path, "llama", fp8((0, 0), "_other"), BLOCKS)
    with pytest.raises(QuantizationError, match=r"lacks the scale of model\.layers"):
        load(tmp_path)


def test_codes_that_the_config_does_not_declare_are_refused(tmp_path):
    shipped(tmp_path, "llama", fp8((1, 0), "_scale"), None)
    with pytest.raises(QuantizationError, match=r"down_proj\.weight is stored as codes with scales"):
        load(tmp_path)


def test_a_scale_that_is_not_finite_is_refused(tmp_path):
    def damaged(name, weight):
        return {name: weight.to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.tensor(math.nan)}, weight

    shipped(tmp_path, "llama", damaged, BLOCKS)
    with pytest.raises(QuantizationError, match="has a scale that is infinite or NaN"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "output", "said"),
    [
        ({"quantization_config": compressed("pack-quantized", type="int")}, "out.gguf", "quantized already"),
        ({"quantization_config": compressed("nvfp4-pack-quantized", num_bits=4)}, "out.gguf", "quantized already"),
        (
            {"quantization_config": compressed("float-quantized") | {"transform_config": {"a": 1}}},
            "out.gguf",
            "already",
        ),
        ({"model_type": "next_month"}, "out.gguf", "no model of the type 'next_month'"),
        ({"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}, "out.onnx", "text tower"),
    ],
)
def test_others_are_refused_from_their_config(command, settings, output, said):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps({"model_type": "llama"} | settings))
    status, _, err = command("quantize", "model", "-o", output)
    assert status == 1 and said in err
