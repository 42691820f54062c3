"""ggml's types in the user's own loop, and the search that chooses their codes and scales."""

import copy
import io

import pytest
import torch

import qatkit
from qatkit import Format, QuantizationError, kernels
from qatkit.formats.types import GGML_TYPES
from qatkit.quantizers.gptq import Damping, factorize
from qatkit.quantizers.scale_search import round_blocks
from tests.language_models import batches, build

gguf = pytest.importorskip("gguf")


def moment(size):
    rows = torch.randn(4 * size, size) @ (torch.randn(size, size) * torch.logspace(0, -1.5, size)[:, None])
    return rows.T @ rows / len(rows) + 0.1 * torch.eye(size)


@pytest.mark.parametrize("type", ["q8_0", "q5_1", "q5_0", "q4_1", "q4_0"])
def test_the_search_beats_ggmls_own_rounding(type):
    weight, kind = torch.randn(16, 256), gguf.GGMLQuantizationType[type.upper()]
    theirs = torch.tensor(gguf.quants.dequantize(gguf.quants.quantize(weight.numpy(), kind), kind))
    assert torch.dist(round_blocks(weight, GGML_TYPES[type]).values(), weight) < 0.97 * torch.dist(theirs, weight)


@pytest.mark.parametrize("type", ["q4_0", "iq4_xs", "q4_k", "q3_k"])
def test_each_side_of_the_feedback_lowers_the_cost(type):
    weight, inputs, outputs, number = torch.randn(160, 512), moment(512), moment(160), GGML_TYPES[type]
    sides = (
        factorize(inputs[None].clone(), Damping(0, 0), number.blocks.size),
        factorize(outputs[None].clone(), Damping(0, 0)),
    )
    errors = [weight - round_blocks(weight, number, *sides[:count]).values() for count in range(3)]
    costs = [((outputs @ error) * (error @ inputs)).sum() for error in errors]
    assert costs[2] < 0.5 * costs[1] < 0.25 * costs[0]


@pytest.mark.parametrize("type", GGML_TYPES)
def test_extreme_weights_get_finite_scales_that_are_not_zero(type):
    weight = torch.randn(6, 256) * torch.tensor([0, 1e-30, 1e-7, 1, 1e3, 1e30])[:, None]
    weight[3, :32], weight[3, 32:64] = 5, weight[3, 32:64].abs() + 3
    rounded = round_blocks(weight, GGML_TYPES[type])
    assert rounded.values().isfinite().all() and rounded.scales.per_block()[0].all()
    assert (
        rounded.values()[:2].abs().max() < 1e-6 and torch.dist(rounded.values()[4], weight[4]) < 0.35 * weight[4].norm()
    )


def trained(model, data):
    optimizer, losses = torch.optim.Adam(model.parameters(), 2e-3), []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(model.train()(**data, labels=data["input_ids"], use_cache=False).loss)
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


@pytest.mark.parametrize("recipe", ["q4_0", "iq4_nl", "q4_k_m"])
def test_it_trains_alike_on_the_reference_and_under_checkpointing(recipe):
    data = batches(1)[0]
    model = qatkit.prepare(build("llama", 256, num_hidden_layers=1)[0], data, recipe)
    plain, recomputing = copy.deepcopy(model), copy.deepcopy(model)
    recomputing.gradient_checkpointing_enable()
    losses = trained(model, data)
    assert losses[-1] < 0.7 * losses[0]
    with kernels.fused_kernels(False):
        torch.testing.assert_close(trained(plain, data), losses, rtol=2e-2, atol=0)
    torch.testing.assert_close(trained(recomputing, data), losses)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_pickles_state_dicts_and_compiled_graphs_give_the_same(name):
    data, file = batches(1)[0] | {"use_cache": False}, io.BytesIO()
    model, fresh = (qatkit.prepare(build(name, 256, num_hidden_layers=1)[0], data, "q4_k_m") for _ in range(2))
    trained(model, batches(1)[0])
    torch.save(model, file)
    fresh.load_state_dict(model.state_dict())
    others = (
        fresh,
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        torch.compile(model, backend="aot_eager"),
    )
    for other in others:
        torch.testing.assert_close(other.eval()(**data).logits, model.eval()(**data).logits)


def test_the_report_ranks_the_layers():
    model = qatkit.prepare(build(num_hidden_layers=1)[0], batches(1)[0], "q4_0")
    assert len(qatkit.report(model, batches(1)).layers) >= 8


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: Format(type="q4_0", block_size=64), "leave block_size out"),
        (lambda: Format(type="q4_k", bits=5), "leave bits out"),
        (lambda: qatkit.Recipe(activation=Format(type="q8_0")), "weights only"),
    ],
)
def test_a_type_settles_the_other_fields(make, said):
    with pytest.raises(QuantizationError, match=said):
        make()
