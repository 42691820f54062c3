"""Writing a float GGUF file again, for a model whose row is hidden."""

import shutil

import numpy as np
import pytest
import torch

import qatkit
from qatkit import QuantizationError, QuantizationWarning
from qatkit.deploy.verify.tokens import check_tokenizer
from qatkit.targets import TARGETS
from tests.families import FAMILIES
from tests.language_models import batches, build, needs_llama_cpp, tokenizer

gguf = pytest.importorskip("gguf")
pytestmark = [needs_llama_cpp, pytest.mark.filterwarnings("ignore::qatkit.QuantizationWarning")]
EXAMPLE = batches(1)[0]


@pytest.fixture
def converted(tmp_path, monkeypatch):
    """Return the function that makes a model's template. From then on, qatkit knows no architecture."""

    def convert(model, recipe="f16"):
        qatkit.prepare(model, EXAMPLE, recipe)
        export(model, tmp_path / "float.gguf", verify=False)
        for name in list(known := TARGETS["llama.cpp"].architectures):
            monkeypatch.delitem(known, name)
        return tmp_path / "float.gguf"

    return convert


def export(model, path, **options):
    return qatkit.export(model, EXAMPLE, path, tokenizer=tokenizer("smollm"), **options)


def llama(**changes):
    return build("llama_biases", **changes)[0]


def read(path):
    reader = gguf.GGUFReader(path)
    fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return fields, {tensor.name: tensor for tensor in reader.tensors}


def rewrite(path, change=lambda tensors: None, **numbers):
    fields, tensors = gguf.GGUFReader(path).fields, {name: np.array(t.data) for name, t in read(path)[1].items()}
    writer = gguf.GGUFWriter(other := path.with_name("other.gguf"), fields.pop("general.architecture").contents())
    for key, field in fields.items():
        if not key.startswith("GGUF."):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for key, value in numbers.items():
        writer.add_uint16(key, value)
    change(tensors)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    for write in ("write_header_to_file", "write_kv_data_to_file", "write_tensors_to_file", "close"):
        getattr(writer, write)()
    return other


@torch.no_grad()
def move_vectors(model):
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 and parameter.requires_grad and "qatkit" not in name:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)


def test_a_tuned_model_is_written_into_its_template_after_a_round_trip(converted, tmp_path):
    template, model = converted(llama()), llama()
    with pytest.raises(QuantizationError, match="--template"):
        qatkit.prepare(model, EXAMPLE, "q4_0")
    qatkit.prepare(model, EXAMPLE, "q4_0", template=template)
    check_tokenizer(TARGETS["llama.cpp"], model, tokenizer("smollm"))
    qatkit.finetune(model, batches(), steps=2)
    move_vectors(model)
    resumed = qatkit.prepare(llama(), EXAMPLE, "q4_0", template=(moved := template.rename(tmp_path / "moved.gguf")))
    resumed.load_state_dict(model.state_dict())
    assert export(resumed, tmp_path / "model.gguf").verified
    (ours, written), (theirs, floats) = read(tmp_path / "model.gguf"), read(moved)
    assert ours == theirs | {"general.file_type": gguf.LlamaFileType.MOSTLY_Q4_0} and list(written) == list(floats)
    assert written["blk.0.attn_q.weight"].tensor_type.name == "Q4_0"
    assert not np.array_equal(written["blk.0.attn_q.bias"].data, floats["blk.0.attn_q.bias"].data)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "recipe", "dtype", "frozen"),
    [
        ("gpt_oss", "bf16", torch.float32, set()),
        ("gpt_neox", "f16", torch.bfloat16, set()),
        ("gemma2", "f16", torch.bfloat16, set()),
        ("granite_moe_hybrid", "f16", torch.float32, set()),
        ("deepseek_v3", "bf16", torch.bfloat16, {"kv_b_proj"}),
        ("qwen3_5_text", "f16", torch.bfloat16, {"out_proj", "conv1d"}),
    ],
)
def test_tensors_are_found_however_they_are_laid_out(name, recipe, dtype, frozen, converted, tmp_path):
    template = converted(FAMILIES[name](tmp_path), recipe)
    model = qatkit.prepare(FAMILIES[name](tmp_path, dtype=dtype), EXAMPLE, "q8_0", template=template)
    assert {path.split(".")[-2] for path, p in model.named_parameters() if not p.requires_grad} == frozen
    move_vectors(model)
    assert export(model, tmp_path / "model.gguf").verified
    floats = {name for name, tensor in read(tmp_path / "model.gguf")[1].items() if "16" in tensor.tensor_type.name}
    assert {name.split(".")[2] for name in floats} <= {"attn_k_b", "attn_v_b", "ssm_out"}


def test_columns_are_found_as_rows(converted, tmp_path):
    model = qatkit.prepare(build("gpt2")[0], EXAMPLE, "q8_0", template=converted(build("gpt2")[0]))
    assert len(qatkit.quantizers(model)) == 9 and export(model, tmp_path / "model.gguf").verified


def test_layers_that_the_template_joins_get_one_type(converted, tmp_path):
    def join(tensors):
        for at, suffix in ((f"blk.{index}.attn_", suffix) for index in (0, 1) for suffix in ("weight", "bias")):
            tensors[f"{at}qkv.{suffix}"] = np.concatenate([tensors.pop(f"{at}{part}.{suffix}") for part in "qkv"])

    template = rewrite(converted(llama()), join)
    with pytest.raises(QuantizationError, match="as one matrix"):
        qatkit.prepare(llama(), EXAMPLE, "q4_k_m", template=template, skip="*.k_proj")
    move_vectors(model := qatkit.prepare(llama(), EXAMPLE, "q4_k_m", template=template))
    assert export(model, tmp_path / "model.gguf").verified
    assert read(tmp_path / "model.gguf")[1]["blk.1.attn_qkv.weight"].tensor_type.name == "Q8_0"


def test_what_is_not_found_or_not_told_apart_does_not_train(converted, tmp_path):
    def made():
        model = llama()
        for norm in (model.model.layers[0].input_layernorm, model.model.layers[0].post_attention_layernorm):
            torch.nn.init.ones_(norm.weight)
        model.model.layers[1].mlp.up_proj.weight.data[:8] = 0
        return model

    def rescale(tensors):
        tensors["blk.0.attn_v.weight"] *= 2
        tensors["blk.0.attn_v.bias"] *= 2
        tensors["blk.0.attn_output.weight"] /= 2

    template = rewrite(converted(made()), rescale)
    with pytest.warns(QuantizationWarning, match="not found.*blk.0.attn_v.weight"):
        model = qatkit.prepare(made(), EXAMPLE, "q4_0", template=template)
    frozen = {name: p.clone() for name, p in model.named_parameters() if not p.requires_grad}
    assert len(frozen) == 5
    qatkit.finetune(model.requires_grad_(), batches(), steps=2)
    assert all(model.get_parameter(name).equal(values) for name, values in frozen.items())
    assert export(model, tmp_path / "model.gguf").verified


@pytest.mark.slow
def test_bits_are_chosen_for_a_size_and_adapters_are_merged(converted, tmp_path):
    peft, template = pytest.importorskip("peft"), converted(llama())
    model = qatkit.prepare(llama(), EXAMPLE, "q4_0", template=template)
    qatkit.refine(model, batches())
    qatkit.choose_bits(model, batches(), size=(size := 135_000))
    settings = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    adapted = qatkit.prepare(peft.get_peft_model(llama(), settings), EXAMPLE, "q4_0", template=template)
    result = export(adapted, tmp_path / "model.gguf")
    assert result.verified and result.size < size


def test_a_file_that_is_no_template_of_this_model_is_refused(converted, tmp_path):
    export(qatkit.prepare(llama(), EXAMPLE, "q8_0"), quantized := tmp_path / "quantized.gguf", verify=False)
    template, other, further = converted(llama()), llama(), llama()
    for parameter in other.parameters():
        parameter.data.normal_()
    further.model.layers[1].self_attn.v_proj.weight.data += 0.01 * torch.randn(32, 64)
    for name, length in (("header", 1000), ("tensors", template.stat().st_size - 100)):
        (tmp_path / name).write_bytes(template.read_bytes()[:length])
    cases = [
        (other, template, "another model: only"),
        (further, template, "trained further"),
        (llama(), quantized, "quantized already"),
        (llama(), rewrite(template, **{"split.count": 2}), "split file"),
        (llama(), tmp_path / "header", "truncated"),
        (llama(), tmp_path / "tensors", "truncated"),
        (llama(), tmp_path / "missing", "could not read"),
        (llama(), __file__, "no GGUF file"),
    ]
    for model, path, said in cases:
        with pytest.raises(QuantizationError, match=said):
            qatkit.prepare(model, EXAMPLE, template=path)
        assert "forward" not in vars(model) and all(parameter.requires_grad for parameter in model.parameters())
    with pytest.raises(QuantizationError, match="does not read"):
        qatkit.prepare(llama(), EXAMPLE, template=template, target="onnxruntime")
    model = qatkit.prepare(llama(), EXAMPLE, template=template)
    shutil.copy(rewrite(template, note=1), template)
    with pytest.raises(QuantizationError, match="has changed since prepare"):
        export(model, tmp_path / "model.gguf")
