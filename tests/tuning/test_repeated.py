"""Tuning a model that was tuned before, or that PEFT has frozen."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qatkit
from qatkit import QuantizationError, snapshots
from qatkit.models.reference import float_model
from qatkit.run.engine import engine_of
from tests.support import ConvNet, assert_same_state, calibrated, images, snapshot, snr
from tests.tuning.test_finetuning import TWO_BITS, mlp, rows


def refined(recipe=TWO_BITS, **options):
    exact, batches = mlp().eval(), rows()
    model = qatkit.prepare(copy.deepcopy(exact), batches[0], recipe)
    qatkit.refine(model, batches, **options)
    return model, exact, batches


def in_float(model, x):
    with float_model(engine_of(model)) as is_known:
        return model(x) if is_known else None


@pytest.mark.parametrize("resident", [0, 1 << 20], ids=["on disk", "in memory"])
def test_the_float_model_outlasts_any_tuning_a_copy_and_a_cast(resident, monkeypatch):
    monkeypatch.setattr(snapshots, "_RESIDENT_BYTES", resident)
    exact, x = ConvNet().eval(), images(16)
    model = calibrated(copy.deepcopy(exact), x, "w4a8").eval()
    qatkit.refine(model, [x], methods=("equalization", "gptq", "bias", "batch_norm"))
    model = copy.deepcopy(qatkit.finetune(model, [x], steps=2))
    model.load_state_dict(before := snapshot(model))
    assert snr(exact(x), in_float(model, x)) > 80
    assert_same_state(model, before)
    assert snr(exact(x), in_float(model.bfloat16(), x.bfloat16()).float()) > 30


def test_finetune_after_refine_learns_from_the_float_model():
    model, exact, batches = refined()
    taught = qatkit.finetune(copy.deepcopy(model), batches, steps=20, teacher=exact)
    assert_same_state(qatkit.finetune(model, batches, steps=20), snapshot(taught))
    assert torch.equal(in_float(taught, batches[0]), exact(batches[0]))


def test_refine_in_two_calls_does_as_well_as_in_one():
    model, exact, batches = refined(methods="gptq")
    whole, x = qatkit.prepare(copy.deepcopy(exact), batches[0], TWO_BITS), torch.cat(batches)
    qatkit.refine(whole, batches)
    weight, before = model[3].weight.clone(), snr(exact(x), model(x))
    qatkit.refine(model, batches, methods="bias")
    assert torch.equal(model[3].weight, weight) and snr(exact(x), model(x)) > before
    qatkit.refine(model, batches)
    assert snr(exact(x), model(x)) > snr(exact(x), whole(x)) - 0.1


def test_choose_bits_and_report_compare_with_the_float_model():
    model, exact, batches = refined("w4")
    plain, x = qatkit.prepare(copy.deepcopy(exact), batches[0], "w4"), torch.cat(batches[:8])
    assert qatkit.choose_bits(model, batches, error=0.02) == qatkit.choose_bits(plain, batches, error=0.02)
    assert qatkit.report(model, batches).snr == pytest.approx(snr(exact(x), model(x)), abs=0.01)


@pytest.mark.parametrize("by", ["a loop", "labels", "a teacher"])
def test_what_the_model_has_learned_since_is_not_taken_away(by):
    (model, _, batches), other = refined("int8"), mlp().eval()
    if by == "a loop":
        model.load_state_dict(model.state_dict() | other.state_dict())
    elif by == "labels":
        qatkit.finetune(model, batches, steps=10, loss=lambda ours, _, x: F.mse_loss(ours, other(x)))
    else:
        qatkit.finetune(model, batches, steps=10, teacher=other)
    with qatkit.disabled(model):
        learned = model(batches[0])
    assert torch.equal(in_float(model, batches[0]), learned)
    assert snr(learned, qatkit.finetune(model, batches, steps=4)(batches[0])) > 10


def test_a_restored_model_needs_its_teacher_or_its_float_weights():
    tuned, exact, batches = refined()
    model = qatkit.prepare(mlp().eval(), batches[0], TWO_BITS)
    model.load_state_dict(tuned.state_dict())
    assert in_float(model, batches[0]) is None
    for call in (qatkit.finetune, qatkit.refine):
        with pytest.raises(QuantizationError, match="teacher="):
            call(model, batches)
    qatkit.finetune(model, batches, steps=2, teacher=exact)
    with pytest.raises(QuantizationError, match="load the float weights"):
        qatkit.choose_bits(model, batches, error=0.1)
    model.load_state_dict(exact.state_dict())
    qatkit.refine(model, batches)
    assert torch.equal(in_float(model, batches[0]), exact(batches[0]))


@pytest.mark.parametrize(
    "tune", [qatkit.refine, lambda *given: qatkit.finetune(*given, steps=4)], ids=["refine", "finetune"]
)
@pytest.mark.parametrize("merged", [False, True], ids=["loaded", "merged"])
def test_a_model_that_peft_has_frozen_gains(merged, tune, tmp_path):
    peft, base = pytest.importorskip("peft"), nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8))
    settings = peft.LoraConfig(r=2, target_modules=["0", "2"], init_lora_weights=False)
    peft.get_peft_model(copy.deepcopy(base), settings).save_pretrained(tmp_path)
    exact = peft.PeftModel.from_pretrained(base, tmp_path)
    exact, batches = exact.merge_and_unload() if merged else exact, list(torch.randn(9, 64, 4) @ torch.randn(4, 32))
    model, x = qatkit.prepare(copy.deepcopy(exact), batches[0], "w4"), batches[0]
    before, flags = snr(exact(x), model(x)), [p.requires_grad for p in model.parameters()]
    tune(model, batches)
    assert snr(exact(x), model(x)) > before + 3 and [p.requires_grad for p in model.parameters()] == flags
    assert torch.equal(in_float(model, x), exact(x))
