"""A language model is tuned with one block at a time in memory, and with a fixed number of passes over its weights."""

from collections import Counter

import pytest
import torch

import qatkit
from qatkit import QuantizationError
from qatkit.models.weights import ModelWeights
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import engine_of
from qatkit.support import scratch
from qatkit.support.store import Store
from qatkit.tuning.backward import BackwardWalk
from qatkit.tuning.hessian import Hessian
from qatkit.tuning.hessian.language import LanguageHessians
from qatkit.tuning.training.effort import EFFORTS
from qatkit.tuning.training.trainer import Trainer
from qatkit.tuning.walker import Walker
from tests.families import FAMILIES
from tests.language_models import batches, build
from tests.support import assert_same_state, snapshot


def prepared(**changes):
    return qatkit.prepare(build(**changes)[0], batches(1)[0], "q4_0")


def test_a_weight_is_read_as_often_for_many_rows_as_for_few(monkeypatch):
    reads, original, found = Counter(), ModelWeights.original, []
    monkeypatch.setattr(ModelWeights, "original", lambda self, name: reads.update([name]) or original(self, name))
    for count in (2, 12):
        reads.clear()
        qatkit.finetune(prepared(num_hidden_layers=3), batches(count), effort="standard")
        found.append({reads[f"model.layers.{place}.mlp.up_proj.weight"] for place in range(3)})
    assert found == [{6}, {6}]  # For the rows that are held back, twice to smooth, forward, backward, and to round.


@pytest.mark.parametrize("family", ["llama", "granite_moe", pytest.param("qwen3_5", marks=pytest.mark.slow)])
@torch.no_grad()
def test_the_walk_back_gives_the_gradients_of_a_whole_backward(family, tmp_path, monkeypatch):
    monkeypatch.setattr(BackwardWalk, "kept_as", torch.float32)  # Rounding could send a token to another expert.
    data = [Inputs((), batch) for batch in batches(2)]
    model = qatkit.prepare(FAMILIES[family](tmp_path), data[0].kwargs, "q4_0")
    walker = Walker(engine_of(model))
    walk = BackwardWalk(walker, data, walker.weights.original, Store())
    walk.go_forward("", lambda: None)
    walk.start(lambda index, hidden: hidden.cos())
    while walk.remaining:
        walk.go_back((), lambda layer: None, lambda index: None)
    for inputs, found in zip(data, walk.at_embedding(), strict=True):
        with torch.enable_grad():
            start = walker.spec.embedding.weight[inputs.kwargs["input_ids"]].detach().requires_grad_()
            hidden = walker.run(
                inputs, walker.weights.original, replacements={walker.spec.embedding: lambda *_, x=start: x}
            )
            wanted = torch.autograd.grad(hidden.sin().sum(), start)[0]
        assert (found - wanted).norm() < 0.02 * wanted.norm()


@torch.no_grad()
def test_the_blocks_of_output_hessians_do_not_shrink_with_depth():
    for depth in (1, 6):
        walker = Walker(engine_of(prepared(num_hidden_layers=depth)))
        estimate = LanguageHessians(walker, [Inputs((), batches(1)[0])], walker.weights.original, Store())
        found = next(estimate.by_block(walker.weights.quantizers, ""))
        assert all(len(hessian.outputs) == 1 for hessian in found.hessians.values())
        assert sorted(map(len, found.groups)) == [1, 1, 2, 3]


def test_half_of_each_product_gives_the_whole_factors():
    x, gradient = torch.randn(50, 500), torch.randn(50, 800)
    hessian = Hessian(torch.zeros(500, 500), torch.zeros(2, 400, 400))
    hessian.add_tokens(x, gradient)
    hessian.complete()
    squares = gradient.square().sum(1)
    torch.testing.assert_close(hessian.inputs, x.T @ (x * squares[:, None]), rtol=1e-3, atol=0.1)
    torch.testing.assert_close(hessian.outputs[1], gradient[:, 400:].T @ gradient[:, 400:], rtol=1e-3, atol=1e-3)


def test_the_effort_and_the_width_set_the_tokens():
    model, data, tokens = prepared(), batches(100, 2, 128), []
    for effort in EFFORTS.values():
        stream = Trainer(model, data, effort=effort).stream
        tokens.append(256 * (len(stream.sample) + len(stream.held)))
        assert 0 <= tokens[-1] - effort.tokens_for(64) < 256 and effort.tokens_for(8192) > 2 * effort.tokens_for(576)
    assert tokens == sorted(set(tokens))
    with pytest.raises(QuantizationError, match="quick"):
        qatkit.finetune(model, data, effort="fast")


def test_a_mapped_model_gets_the_same_result_in_other_files_and_keeps_its_own(monkeypatch):
    monkeypatch.setattr(scratch, "SMALLEST", 1)
    data, plain, model = batches(9, 4), prepared(), build()[0]
    for parameter in model.parameters():
        parameter.data = scratch.copy(parameter)
    files, before = [p.data for p in model.parameters()], [p.clone() for p in model.parameters()]
    parameters = list(model.parameters())
    for each in (plain, qatkit.prepare(model, data[0], "q4_0")):
        qatkit.finetune(each, data, steps=2)
    assert_same_state(model, snapshot(plain))
    assert all(map(scratch.is_mapped, parameters)) and all(map(torch.equal, files, before))
    assert not torch.equal(parameters[1], before[1])


def test_a_full_disk_at_the_end_leaves_a_mapped_model_as_it_was(monkeypatch):
    monkeypatch.setattr(scratch, "SMALLEST", 1)
    model, copy, written = build()[0], scratch.copy, []
    for parameter in model.parameters():
        parameter.data = scratch.copy(parameter)
    qatkit.quantizers(qatkit.prepare(model, batches(1)[0], "q4_0"))
    before = snapshot(model)

    def running_full(tensor):
        written.append(tensor)
        if len(written) > 5:
            raise QuantizationError("the disk is full")
        return copy(tensor)

    with pytest.raises(QuantizationError, match="full"):
        Trainer(model, batches(9, 4), steps=0).run(at_end=lambda: monkeypatch.setattr(scratch, "copy", running_full))
    assert_same_state(model, before)
