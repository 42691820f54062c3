"""A language model stays on disk: as the command loads it, on the meta device, and with a device map."""

import copy
import json
import os
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import qatkit
from qatkit import QuantizationError
from qatkit.jobs.loading import hub
from qatkit.models import mapped, offloaded, reference, spec
from qatkit.models.shipped import narrow
from qatkit.run.engine import engine_of
from qatkit.snapshots import Snapshot, parked
from qatkit.support import scratch
from qatkit.tuning.pruning import find_pruned
from tests.families import FAMILIES
from tests.jobs.test_checkpoints import BLOCKS, fp8, shipped
from tests.language_models import transformers

accelerate = pytest.importorskip("accelerate")

IDS = {"input_ids": torch.arange(3, 11).view(1, -1), "use_cache": False}
OFFLOADED = {"model.embed_tokens": "disk", "model.layers.0": "cpu", "model.layers.1": "disk", "lm_head": "disk"}
OFFLOADED |= {"model.norm": "disk", "model.rotary_emb": "cpu"}
Auto = transformers.AutoModelForCausalLM


def saved(folder, family="qwen2"):
    """Return the model as transformers loads it."""
    model = FAMILIES[family](folder, dtype=torch.bfloat16)
    if biases := [buffer for name, buffer in model.named_buffers() if name.endswith("bias")]:
        biases[0].normal_()
        model.save_pretrained(folder)
    return type(model).from_pretrained(folder)


def loaded(folder):
    return hub.Repository(str(folder)).load(dtype="auto").model


def assert_mapped_and_equal(model, expected):
    large = [p for name, p in model.named_parameters() if p.nbytes >= scratch.SMALLEST and "qatkit" not in name]
    assert large
    assert all(map(scratch.is_mapped, large))
    found = model.state_dict()
    assert all(found[name].dtype == t.dtype and found[name].equal(t) for name, t in expected.state_dict().items())


@pytest.fixture
def scratch_bytes(monkeypatch):
    """Give the function that tells how much of the disk a model's parameters take beside its checkpoint."""
    files, mapping = [], scratch._mapping
    monkeypatch.setattr(scratch, "_mapping", lambda *given: files.append(mapping(*given)) or files[-1])

    def count(model):
        addresses = {file.data_ptr() for file in files}
        return sum(p.nbytes for p in model.parameters() if p.untyped_storage().data_ptr() in addresses)

    return count


def empty(folder, how):
    if how == "device_map":
        return Auto.from_pretrained(folder, device_map="meta", use_kernels=False)
    if how == "offloaded":
        model = Auto.from_pretrained(folder, device_map=OFFLOADED, offload_folder=folder / "offload")
        model(**IDS)  # This unties the head.
        return model
    with torch.device("meta") if how == "meta" else accelerate.init_empty_weights():
        return Auto.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()


@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_only_what_is_converted_goes_to_scratch(family, tmp_path, scratch_bytes):
    expected, model = saved(tmp_path, family), loaded(tmp_path)
    assert_mapped_and_equal(model, expected)
    assert scratch_bytes(model) == sum(p.nbytes for p in model.parameters() if p.dim() == 3)
    assert "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ


def test_dequantized_weights_go_to_scratch_and_stay_there_when_narrowed(tmp_path, scratch_bytes):
    shipped(tmp_path, "llama", fp8((128, 128), "_scale_inv"), BLOCKS)
    model = loaded(tmp_path)
    large = [parameter for parameter in model.parameters() if parameter.dim() == 2]
    assert scratch_bytes(model) == 4 * sum(map(torch.numel, large))
    narrow(qatkit.prepare(model, IDS, target="vllm"))
    assert all(scratch.is_mapped(parameter) and parameter.dtype == torch.bfloat16 for parameter in large)


def test_a_pickled_checkpoint_is_mapped_too(tmp_path):
    expected = copy.deepcopy(saved(tmp_path))
    torch.save(expected.state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / mapped.ONE_FILE).unlink()
    assert_mapped_and_equal(loaded(tmp_path), expected)


def rewrite_header(path, change):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = change(json.loads(data[8:end]), len(data) - end)
    path.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])


def test_tensors_at_odd_addresses_are_copied(tmp_path):
    expected = copy.deepcopy(saved(tmp_path))
    rewrite_header(tmp_path / mapped.ONE_FILE, lambda header, _: json.dumps(header).encode().ljust(8191))
    assert_mapped_and_equal(model := loaded(tmp_path), expected)
    assert not any(parameter.data_ptr() % 2 for parameter in model.parameters())


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a sparse file")
def test_a_file_larger_than_the_memory_is_mapped(tmp_path):
    expected, path = copy.deepcopy(saved(tmp_path)), tmp_path / mapped.ONE_FILE
    size = 4 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def with_unused(header, end):
        unused = {"dtype": "U8", "shape": [size], "data_offsets": [end, end + size]}
        return json.dumps(header | {"unused": unused}).encode().ljust(8192)

    rewrite_header(path, with_unused)
    os.truncate(path, path.stat().st_size + size)
    try:
        assert_mapped_and_equal(loaded(tmp_path), expected)
        assert_mapped_and_equal(qatkit.prepare(empty(tmp_path, "meta"), IDS, "q8_0"), expected)
    finally:
        path.unlink()


def test_a_merged_adapter_goes_to_scratch(tmp_path, scratch_bytes):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(saved(tmp_path / "base"), config)
    adapted.save_pretrained(tmp_path / "adapter")
    model = loaded(tmp_path / "adapter")
    assert_mapped_and_equal(model, adapted.float().merge_and_unload().bfloat16())
    assert scratch_bytes(model) == sum(layer.self_attn.q_proj.weight.nbytes for layer in model.model.layers)


@pytest.mark.parametrize(
    ("family", "how"),
    [
        *(("qwen2", how) for how in ("device_map", "meta", "init_empty_weights", "offloaded")),
        ("deepseek_v3", "init_empty_weights"),
        ("mixtral", "offloaded"),
    ],
)
def test_prepare_fills_a_model_from_its_files(family, how, tmp_path):
    expected, model = saved(tmp_path, family), empty(tmp_path, how)
    model.model.norm.requires_grad_(False)
    random = torch.get_rng_state()
    qatkit.prepare(model, IDS | {"input_ids": IDS["input_ids"].to(model.device)}, "q8_0")
    assert torch.get_rng_state().equal(random)
    assert_mapped_and_equal(model, expected)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == model.config.tie_word_embeddings
    assert [name for name, p in model.named_parameters() if not p.requires_grad] == ["model.norm.weight"]
    assert offloaded.work_device(model).type == ("cuda" if torch.cuda.is_available() and how != "offloaded" else "cpu")
    with torch.no_grad(), qatkit.disabled(model):
        assert model(**IDS).logits.equal(expected(**IDS).logits)
    assert not any(parameter.is_meta for parameter in model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("how", ["meta", "offloaded"])
def test_it_is_tuned_and_exported_as_one_in_memory(how, tmp_path):
    models, states = (saved(tmp_path), empty(tmp_path, how)), []
    batches = [IDS | {"input_ids": torch.randint(3, 640, (2, 32))} for _ in range(3)]
    for model in models:
        torch.manual_seed(0)
        qatkit.refine(qatkit.prepare(model, IDS, "w4", target="vllm"), batches)
        states.append(model.state_dict())
    assert all(tensor.equal(states[1][name]) for name, tensor in states[0].items())
    assert scratch.is_mapped(model.model.layers[0].mlp.up_proj.weight)
    assert qatkit.export(model, IDS, tmp_path / "out").verified


@pytest.mark.parametrize("how", ["meta", "offloaded"])
def test_a_failed_prepare_leaves_the_model_as_it_was(how, tmp_path):
    expected, model = saved(tmp_path), empty(tmp_path, how)
    before = [*model.parameters(), *model.buffers()]
    with pytest.raises(QuantizationError, match="rejected example_inputs"):
        qatkit.prepare(model, {"input_ids": torch.tensor([[10**9]])}, "q8_0")
    assert all(a is b for a, b in zip(before, [*model.parameters(), *model.buffers()], strict=True))
    if how == "offloaded":
        assert model(**IDS).logits.equal(expected(**IDS).logits)


def test_a_meta_model_without_its_weights_is_refused(tmp_path):
    expected, path = saved(tmp_path), tmp_path / mapped.ONE_FILE
    with pytest.raises(QuantizationError, match="names no files"):
        qatkit.prepare(FAMILIES["qwen2"](tmp_path / "other").to("meta"), IDS, "q8_0")
    with pytest.raises(QuantizationError, match="example_inputs must have values"):
        qatkit.prepare(expected, IDS["input_ids"].to("meta"), "q8_0")
    save_file({name: t.clone() for name, t in load_file(path).items() if name != "model.norm.weight"}, path)
    with pytest.raises(QuantizationError, match=r"model\.norm\.weight is on the meta device"):
        qatkit.prepare(empty(tmp_path, "meta"), IDS, "q8_0")
    path.unlink()
    with pytest.raises(QuantizationError, match="its weights could not be read"):
        qatkit.prepare(empty(tmp_path, "meta"), IDS, "q8_0")


def test_the_hooks_of_a_device_map_can_be_set_aside():
    layer = torch.nn.Linear(2, 2)
    accelerate.hooks.add_hook_to_module(layer, hook := accelerate.hooks.AlignDevicesHook())
    hook.execution_device = "meta"
    seen = []
    layer._old_forward = lambda x: seen.append(x.is_meta)
    with offloaded.without_device_map(layer):
        layer(torch.ones(2))
    layer(torch.ones(2))
    assert seen == [False, True]


@pytest.fixture
def engine(tmp_path):
    """That of a mapped model, with layers that are wide enough for a recording to read only a part of them."""
    sizes = {"hidden_size": 256, "intermediate_size": 1280, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=640, **sizes)).eval()
    model.model.layers[0].mlp.up_proj.weight.data[:, ::2] = 0
    plan = engine_of(qatkit.prepare(copy.deepcopy(model), IDS, "q8_0")).plan
    mapped.move_to_disk(model)
    engine = engine_of(qatkit.prepare(model, IDS, "q8_0"))
    assert engine.plan == plan
    return engine


def test_nothing_keeps_a_copy_of_mapped_weights_in_memory(engine):
    with torch.no_grad():
        engine.root.model.layers[0].self_attn.q_proj(torch.ones(256))
    assert not engine.cache
    assert all(map(scratch.is_mapped, Snapshot(engine.root).values.values()))
    ((weight, zeros),) = find_pruned(engine).items()
    assert scratch.is_mapped(zeros)
    assert zeros.equal(weight == 0)
    assert parked({"": (data := weight.data)})[""] is data
    assert parked({"": weight})[""].data_ptr() != weight.data_ptr()
    with pytest.raises(KeyError), Snapshot(engine.root, shares_mapped=True):
        weight.data = scratch.copy(weight + 1)
        raise KeyError
    assert weight.data_ptr() == data.data_ptr()


def test_a_model_is_described_again_only_once_it_has_changed(engine):
    first = spec.describe(engine)
    assert spec.describe(engine) is first
    engine.root.lm_head.weight = engine.root.model.embed_tokens.weight
    assert spec.describe(engine).tied != first.tied


def test_remembered_checksums_notice_training_through_data(engine):
    weight = engine.root.model.layers[1].mlp.up_proj.weight
    floats, weight.data = {"model.layers.1.mlp.up_proj.weight": weight.data}, scratch.copy(weight * 2)
    reference.remember(engine, floats)
    assert reference.float_weights(engine).keys() == floats.keys()
    weight.data.mul_(2)
    assert reference.float_weights(engine) == {}
