"""Tuning a language model in ggml's types, and the text that it writes for that."""

import copy
import os
import shutil
import sys
import tempfile

import pytest
import safetensors.torch
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import qatkit
from qatkit import QuantizationError, snapshots
from qatkit.deploy.metrics import kl_divergence
from qatkit.models.reference import float_model
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import engine_of
from qatkit.support.store import Store
from qatkit.tuning import logits, walker
from qatkit.tuning.training.on_disk import DiskOptions
from qatkit.tuning.training.scoring import TextScorer
from qatkit.tuning.training.trainer import Trainer
from tests.devices import CPU, FIRST, Devices
from tests.language_models import MODELS, VOCABULARY, batches, build
from tests.support import assert_same_state, snapshot


def prepared(name="llama", recipe="q4_0", width=64, dtype=torch.float32, **changes):
    """Return the model, a float copy, and its tokenizer. A few features dominate, as they do in a trained model."""
    model, tokenizer = build(name, width, **changes)
    for parameter in (p for path, p in model.named_parameters() if "norm" in path or "ln_" in path):
        parameter.data *= torch.logspace(-1, 0.4, len(parameter))
    exact = copy.deepcopy(model.to(dtype)).float()
    return qatkit.prepare(model, batches(1)[0], recipe), exact, tokenizer


@torch.no_grad()
def divergence(model, exact):
    ids = torch.randint(3, 600, (8, 32), generator=torch.Generator().manual_seed(1))
    ours, theirs = (each(input_ids=ids).logits.float().log_softmax(-1) for each in (model, exact))
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


@pytest.mark.parametrize(
    ("name", "recipe", "width", "dtype"),
    [
        ("llama", "q4_0", 64, torch.float32),
        ("gemma3", "iq4_nl", 64, torch.float32),
        ("phi3", "q4_1", 64, torch.bfloat16),
        ("gpt2", "q2_k", 256, torch.float32),
    ],
)
@pytest.mark.slow
def test_tuning_brings_the_model_closer_and_the_file_holds_the_result(name, recipe, width, dtype, tmp_path):
    model, exact, tokenizer = prepared(name, recipe, width, dtype)
    before, parameters = divergence(model, exact), list(model.parameters())
    qatkit.finetune(model, batches(18, 4), steps=4)
    assert divergence(model, exact) < 0.75 * before
    assert all(a is b and a.grad is None for a, b in zip(parameters, model.parameters(), strict=True))
    assert model.dtype == dtype
    qatkit.export(model, batches(1)[0], tmp_path / "model.gguf", tokenizer=tokenizer)
    qatkit.save(model, tmp_path / "model.safetensors")
    loaded = qatkit.load(exact.to(dtype), tmp_path / "model.safetensors")
    assert abs(divergence(loaded, model)) < 1e-6


def test_the_model_computes_what_was_measured():
    model, exact, _ = prepared("qwen2", "q4_k_m", 256, num_hidden_layers=1)
    data = batches(9)
    tuning = Trainer(model, data, steps=8)
    tuning.run()
    with torch.no_grad():
        ours, theirs = (each(**data[0]).logits.log_softmax(-1) for each in (model, exact))
    assert list(tuning.candidate.losses) in (
        ["start", "rounded", "distilled"],
        ["start", "rounded", "fitted", "distilled"],
    )
    assert float((theirs.exp() * (theirs - ours)).sum(-1).mean()) == pytest.approx(
        min(tuning.candidate.losses.values()), rel=1e-3
    )


def test_distillation_lowers_the_divergence():
    model, _, _ = prepared(recipe="q4_0")
    tuning = Trainer(model, batches(1, 8), steps=30)
    tuning.steps = 30
    tuning.run()
    assert tuning.candidate.losses["distilled"] < 0.95 * tuning.candidate.losses["rounded"]


def test_a_result_that_is_no_better_is_not_kept():
    model, scores = prepared()[0], iter([3.0, 2.0, 1.0, 0.0])
    qatkit.quantizers(model)
    before = snapshot(model)
    qatkit.finetune(model, batches(), steps=2, evaluate=lambda model: next(scores))
    assert_same_state(model, before)


def test_a_failure_leaves_the_model_as_it_was():
    model, _, _ = prepared()
    qatkit.quantizers(model)
    before, data = snapshot(model), batches()
    data[5]["input_ids"][0, 0] = VOCABULARY
    with pytest.raises(QuantizationError, match="rejected a batch"):
        qatkit.finetune(model, data)
    assert_same_state(model, before)
    assert model(**data[0]).logits.isfinite().all()


@pytest.mark.parametrize(("recipe", "target"), [("q4_0", "llama.cpp"), ("w4", "onnxruntime-genai"), ("w8a8", "vllm")])
@pytest.mark.slow
def test_a_run_that_stops_at_any_stage_resumes_to_the_same_bits(recipe, target, tmp_path):
    data, states = batches(4), []

    def tuning(folder):
        model = qatkit.prepare(build()[0], data[0], recipe, target=target)
        return Trainer(model, data, steps=2, on_disk=DiskOptions(store=Store(tmp_path / folder)))

    def note():
        shutil.copytree(tmp_path / "whole", tmp_path / str(len(states)))
        states.append(safetensors.torch.save({key: t.contiguous() for key, t in whole.state().items()}))

    whole = tuning("whole")
    whole.run(between_steps=note, at_end=note)
    # Two blocks forward and two backward, the embedding where it is quantized, two fits, two steps, and the end.
    assert len(states) == 10 - (target == "vllm")
    for index in range(10) if target == "llama.cpp" else (1, 3, 5, 7):
        resumed = tuning(str(index))
        resumed.run(state=safetensors.torch.load(states[index]))
        assert resumed.candidate.losses == whole.candidate.losses
        assert_same_state(resumed.engine.root, snapshot(whole.engine.root))


@pytest.mark.parametrize("frozen", [False, True])
def test_an_outlier_channel_is_smoothed_for_llama_cpp_unless_its_norm_is_frozen(frozen):
    model, data = build()[0], batches(4)
    norm, sink = model.model.layers[0].post_attention_layernorm, model.model.layers[0].mlp
    with torch.no_grad():
        norm.weight[3] *= 256
        sink.up_proj.weight[:, 3] /= 256
        sink.gate_proj.weight[:, 3] /= 256
    before = norm.weight.requires_grad_(not frozen).detach().clone()
    qatkit.finetune(qatkit.prepare(model, data[0], "q4_0"), data, steps=0)
    assert torch.equal(norm.weight, before) if frozen else norm.weight[3] < before[3] / 8


def test_the_rounded_weights_in_a_checkpoint_of_version_2_are_kept(tmp_path):
    data, name = batches(4), "model.layers.0.mlp.up_proj.weight"
    first, second = (Trainer(prepared()[0], own, steps=0) for own in (batches(4), data))
    first.run()
    (levels, (units, _)), state = first.candidate.rounding.store.get(name), {"progress": torch.tensor([0])}
    state |= {f"factors/{key}": factors for key, factors in first.candidate.rounding.source.state().items()}
    second.run(state=state | {f"rounded/{name}/levels": levels, f"rounded/{name}/units": units})
    kept, fresh = ([t.engine.root.get_parameter(n) for t in (first, second)] for n in (name, name.replace("0", "1")))
    assert torch.equal(*kept) and not torch.equal(*fresh)


@pytest.mark.skipif(sys.platform == "win32", reason="there, an open file has a name")
def test_the_rounded_weights_wait_in_files_without_names(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    found = []
    Trainer(prepared()[0], batches(2), steps=0).run(at_end=lambda: found.append(os.listdir(tmp_path)))
    assert found == [[]]


def test_finetune_after_refine_ends_where_it_does_alone(monkeypatch):
    monkeypatch.setattr(snapshots, "_RESIDENT_BYTES", 0)
    exact, data = build()[0], batches(9)
    alone, twice = (qatkit.prepare(copy.deepcopy(exact), data[0], "w4", target="vllm") for _ in range(2))
    qatkit.refine(twice, data)
    for model in (alone, twice):
        qatkit.finetune(model, data, steps=4)
    assert_same_state(twice, snapshot(alone))
    with float_model(engine_of(twice)):
        assert torch.equal(twice(**data[0]).logits, exact(**data[0]).logits)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Granite", {"logits_scaling": 8.0}),
        ("Cohere", {"logit_scale": 0.0625}),
        ("Gemma2", {"final_logit_softcapping": 1.0, "head_dim": 16}),
        ("Phi", {}),
    ],
)
def test_logits_and_their_gradient_are_the_models_own(family, settings, monkeypatch):
    monkeypatch.setitem(MODELS, family, (family, "gpt-2", settings))
    exact, batch = build(family, num_hidden_layers=1)[0], batches(1)[0]
    model = qatkit.prepare(copy.deepcopy(exact), batch, "w4", target="vllm")
    scorer = TextScorer(walker.Walker(engine_of(model), device=CPU), [Inputs((), batch)])
    assert scorer.float_score()["perplexity"] == pytest.approx(
        exact(**batch, labels=batch["input_ids"]).loss.exp().item(), rel=1e-4
    )
    taken = []
    exact.lm_head.register_forward_pre_hook(lambda _, inputs: taken.append(inputs[0]))
    found, wanted = (exact(**each).logits.flatten(0, 1).log_softmax(1) for each in (batch, batches(1)[0]))
    values = (wanted.exp() * (wanted - found)).sum(1)
    head = logits.Head(scorer.walker, scorer.walker.weights.original)
    ours, theirs = (hidden.flatten(0, 1) for hidden in taken)
    torch.testing.assert_close(
        (kl_divergence(head(theirs), head(ours)), logits.divergence_gradient(ours, head, theirs, head)),
        (values, torch.autograd.grad(values.sum(), taken[0])[0].flatten(0, 1)),
    )


def test_a_model_whose_logits_need_more_than_the_last_hidden_state_trains_as_others_do():
    exact, data = build(num_hidden_layers=1)[0], batches(2)
    exact.lm_head.register_forward_hook(lambda _, x, y: y.cumsum(1))
    model = qatkit.prepare(copy.deepcopy(exact), data[0], "q4_0")
    with pytest.raises(QuantizationError, match="logits do not follow"):
        qatkit.refine(model, data)
    before = model.model.layers[0].mlp.up_proj.weight.clone()
    qatkit.finetune(model, data, steps=1, evaluate=lambda _: 0)
    assert not torch.equal(model.model.layers[0].mlp.up_proj.weight, before)


@pytest.mark.parametrize("form", ["loaded", "merged", "added later"])
def test_a_model_that_peft_has_frozen_is_tuned(form):
    peft, data = pytest.importorskip("peft"), batches(9, 4)

    def adapted(model):
        torch.manual_seed(0)
        settings = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, inference_mode=True)
        model = peft.get_peft_model(model, settings).requires_grad_(False).eval()
        return model.merge_and_unload() if form == "merged" else model

    exact = adapted(build()[0])
    if form == "added later":
        model = adapted(qatkit.prepare(build()[0], data[0], "w4", target="vllm"))
    else:
        model = qatkit.prepare(copy.deepcopy(exact), data[0], "w4", target="vllm")
    before, flags = divergence(model, exact), [p.requires_grad for p in model.parameters()]
    assert divergence(qatkit.finetune(model, data, steps=2), exact) < 0.8 * before
    assert [p.requires_grad for p in model.parameters()] == flags


def test_the_flags_that_peft_leaves_on_a_loaded_model_choose_nothing(tmp_path):
    peft, data = pytest.importorskip("peft"), batches(9, 4)
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], bias="all")
    peft.get_peft_model(build("qwen2")[0], settings).save_pretrained(tmp_path)
    exact = peft.PeftModel.from_pretrained(build("qwen2")[0], tmp_path)
    model = qatkit.prepare(copy.deepcopy(exact), data[0], "q4_0")
    before, flags = divergence(model, exact), [p.requires_grad for p in model.parameters()]
    assert divergence(qatkit.finetune(model, data, steps=2), exact) < 0.9 * before
    assert [p.requires_grad for p in model.parameters()] == flags


def test_frozen_blocks_beside_a_head_that_trains_stay_and_the_advice_works():
    (model, exact, _), data = prepared(tie_word_embeddings=False), batches(9, 4)
    model.requires_grad_(False).lm_head.requires_grad_()
    before, frozen = divergence(model, exact), snapshot(model.model.layers)
    with pytest.warns(qatkit.QuantizationWarning, match="requires_grad_"):
        qatkit.finetune(model, data, steps=2)
    assert_same_state(model.model.layers, frozen)
    assert divergence(qatkit.finetune(model.requires_grad_(), data, steps=2), exact) < 0.8 * before


ENDS = {
    "head": {"target_modules": ["lm_head"]},
    "both": {"target_modules": ["lm_head", "embed_tokens"]},
    "tokens": {"target_modules": ["q_proj"], "trainable_token_indices": [5, 6]},
    "saved": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
}


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(
    ("ends", "first"), [("head", "peft"), ("both", "prepare"), ("tokens", "peft"), ("saved", "prepare")]
)
@pytest.mark.slow
def test_adapters_on_a_tied_embedding_or_head_do_not_keep_the_blocks_from_being_tuned(ends, first):
    peft, data = pytest.importorskip("peft"), batches(9, 4)

    def adapted(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, **ENDS[ends])).requires_grad_(False).eval()
        for name, parameter in model.named_parameters():
            if "lora_" in name or "tokens_delta" in name:
                parameter.normal_(0, 0.1)
        return model

    exact, model = (build(tie_word_embeddings=True)[0] for _ in range(2))
    exact, table = adapted(exact), model.lm_head.weight
    if first == "peft":
        model = qatkit.prepare(adapted(model), data[0], "q4_0")
    else:
        model = adapted(qatkit.prepare(model, data[0], "q4_0"))
    before, values = divergence(model, exact), table.clone()
    assert divergence(qatkit.finetune(model, data, steps=2), exact) < 0.9 * before
    assert torch.equal(table, values)


@pytest.mark.slow
def test_running_each_block_again_in_backward_changes_nothing(monkeypatch):
    models, data = [prepared("gemma3")[0] for _ in range(2)], batches(3)
    qatkit.finetune(models[0], data, steps=2)
    monkeypatch.setattr(walker, "SAVED_BYTES", 0)
    qatkit.finetune(models[1], data, steps=2)
    assert_same_state(models[1], snapshot(models[0]))


def test_padding_and_labels_do_not_count():
    data, models = batches(), [prepared()[0] for _ in range(2)]
    mask = (torch.arange(32) < 20).long().expand(2, -1)
    for model, filler in zip(models, (5, 77), strict=True):
        model.qatkit.plan.example["keywords"].append("attention_mask")
        padded = [{"input_ids": b["input_ids"].masked_fill(mask == 0, filler), "attention_mask": mask} for b in data]
        qatkit.finetune(model, [batch | {"labels": batch["input_ids"]} for batch in padded], steps=2)
    assert_same_state(models[1], snapshot(models[0]))


def test_no_tensor_has_the_logits_of_a_whole_batch(monkeypatch):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (VOCABULARY,):
                rows.append(result.numel() // VOCABULARY)
            return result

    model, rows = prepared()[0], []
    monkeypatch.setattr(logits, "_CHUNK", 1)
    with Watch():
        qatkit.finetune(model, batches(2, 4, 64), steps=1)
    assert 0 < max(rows) < 4 * 64


def test_pruned_zeros_and_frozen_weights_stay():
    model, _, _ = prepared()
    pruned, frozen = model.model.layers[0].mlp.up_proj.weight, model.model.layers[1].mlp.up_proj.weight
    pruned.data[:, ::2], before = 0, frozen.requires_grad_(False).clone()
    qatkit.finetune(model, batches(), steps=2)
    assert not pruned[:, ::2].any() and pruned[:, 1::2].all() and torch.equal(frozen, before)


def test_a_loss_of_the_users_trains_the_rounded_model():
    model, exact, _ = prepared()
    before = divergence(model, exact)
    qatkit.finetune(model, batches(18, 4), steps=2, loss=lambda a, b: (a.logits - b.logits).square().mean())
    assert divergence(model, exact) < 0.75 * before


def test_choose_bits_fills_a_size_with_ggml_types(tmp_path):
    model, exact, tokenizer = prepared("qwen2", "q4_k_m", 256)
    found = {}
    for size in (750_000, 1_100_000):
        rules = qatkit.choose_bits(model, batches(2), size=size)
        fresh = qatkit.prepare(copy.deepcopy(exact), batches(1)[0], "q4_k_m", rules=rules)
        result = qatkit.export(fresh, batches(1)[0], tmp_path / "model.gguf", tokenizer=tokenizer, verify=False)
        assert size - 70_000 < result.size <= size and len({rule.weight for rule in rules}) > 1
        found[size] = divergence(fresh, exact)
    assert found[1_100_000] < 0.5 * found[750_000]
    with pytest.raises(QuantizationError, match="smallest reachable"):
        qatkit.choose_bits(model, batches(2), size=0.01)


@pytest.mark.slow
def test_only_the_block_at_work_goes_to_another_device(monkeypatch):
    tensor = torch.tensor
    monkeypatch.setattr(torch, "tensor", lambda data, device=CPU, **options: tensor(data, **options).to(device))
    data, results = batches(3), []
    for device in (CPU, FIRST):
        model = prepared()[0]
        qatkit.quantizers(model)
        with Devices():
            tuning = Trainer(model, data, steps=1, on_disk=DiskOptions(device))
            tuning.run()
        assert all(type(parameter) is torch.nn.Parameter and parameter.is_cpu for parameter in model.parameters())
        results.append(tuning.candidate.losses)
    assert results[1] == pytest.approx(results[0], rel=0.2)


@pytest.mark.filterwarnings("error::qatkit.QuantizationWarning")
@pytest.mark.parametrize("form", ["tensor", "labelled"])
def test_generated_text_suits_any_form_of_the_example_and_calibrate_keeps_the_result(form):
    (model, tokenizer), ids = build(), batches(1)[0]["input_ids"]
    exact = copy.deepcopy(model)
    qatkit.prepare(model, ids if form == "tensor" else {"input_ids": ids, "labels": ids}, "q4_0")
    before, text = divergence(model, exact), qatkit.generate_batches(model, tokenizer, tokens=2400)
    qatkit.calibrate(qatkit.finetune(model, text, steps=1), text)
    assert divergence(model, exact) < 0.9 * before


def test_with_adapters_finetune_trains_those():
    peft = pytest.importorskip("peft")
    exact, data = build()[0], batches(1, 8)
    model = peft.get_peft_model(copy.deepcopy(exact), peft.LoraConfig(r=8, target_modules="all-linear"))
    qatkit.prepare(model, data[0], "q4_0")
    layer, scores = model.base_model.model.model.layers[0].mlp.up_proj, iter(range(9))
    qatkit.finetune(model, data, steps=2, evaluate=lambda model: next(scores))
    assert layer.lora_B.default.weight.any()
    assert torch.equal(layer.base_layer.weight, exact.model.layers[0].mlp.up_proj.weight)
