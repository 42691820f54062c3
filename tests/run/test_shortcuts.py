"""What makes a step fast and small changes none of its results."""

import copy
import sys

import pytest
import torch
import torch._dynamo.testing
from torch import nn
from torch.testing import assert_close

import qatkit
from qatkit import Format, Recipe, kernels
from tests.support import Block, ConvNet, Net, TextNet, calibrated, images, scales, text

LEARNED = Recipe(weight=Format(range="learned"), activation=Format(range="learned"))


def gradients(model):
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


def loss_of(model, batch):
    return (model(batch) if torch.is_tensor(batch) else model(**batch)["logits"]).square().sum()


def saved_bytes(model, batch):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = loss_of(model, batch)
    loss.backward()
    return sum(storages.values())


@pytest.mark.parametrize("recipe", [Recipe(), LEARNED, Recipe(weight=Format(bits=4, block_size=8))], ids=range(3))
@pytest.mark.parametrize("kind", ["images", "channels_last", "text"])
def test_codes_give_the_gradients_of_saved_floats(kind, recipe, monkeypatch, backend):
    batch = text() if kind == "text" else images()
    model = calibrated(TextNet() if kind == "text" else ConvNet(), batch, recipe)
    if kind == "channels_last":
        model, batch = model.to(memory_format=torch.channels_last), batch.to(memory_format=torch.channels_last)
    plain = copy.deepcopy(model)
    loss = loss_of(model, batch)
    loss.backward(retain_graph=True)
    loss_of(model, batch if kind == "text" else batch * 5)  # Ends the step, which moves the ranges.
    model.zero_grad()
    loss.backward()
    monkeypatch.setattr("qatkit.run.products.run_saving_codes", lambda call, operands: call.run())
    loss_of(plain, batch).backward()
    assert_close(gradients(model), gradients(plain), rtol=0, atol=0)


def test_the_users_hooks_get_the_codes_and_less_is_saved_than_in_float():
    original, x = ConvNet(), torch.randn(8, 3, 32, 32)
    model = calibrated(copy.deepcopy(original), x)
    unhooked = copy.deepcopy(model)
    assert saved_bytes(model, x) < 0.8 * saved_bytes(original, x)
    loss_of(unhooked, x).backward()
    assert_close(gradients(model), gradients(unhooked), rtol=0, atol=0)


def test_an_absorbed_relu_is_not_missed_by_a_hook():
    model, seen = calibrated(ConvNet(), images()), {}
    model.stem[1].register_forward_hook(lambda module, args, result: seen.update(before=result))
    model.stem[2].register_forward_hook(lambda module, args, result: seen.update(after=result))
    model(images())
    assert seen["before"].min() < 0 == seen["after"].min()


@pytest.mark.parametrize("recipe", [Recipe(), LEARNED], ids=range(2))
def test_in_eval_a_weight_is_quantized_again_only_when_it_has_changed(recipe, monkeypatch):
    x = torch.randn(4, 64)
    model, calls = calibrated(nn.Linear(64, 600), x, recipe).eval(), []
    original = qatkit.Quantizer.quantize
    monkeypatch.setattr(qatkit.Quantizer, "quantize", lambda *args: calls.append(1) or original(*args))
    changes = [lambda p: None, lambda p: p.data.view(-1)[-1:].add_(0.1), lambda p: p.data.copy_(p.data.flip(0))]
    for parameter in (p for p in model.parameters() if p.dim() == 2):
        for change in changes:
            change(parameter)
            with torch.no_grad():
                found = model(x)
                calls.clear()
                assert torch.equal(model(x), found) and not calls
                assert torch.equal(copy.deepcopy(model)(x), found)


def test_a_checksum_sees_every_element():
    x = torch.randn(40_001).bfloat16()
    sums = {kernels.checksum(x)}
    for index in (0, 16_384, 40_000):
        x[index] += 1
        sums.add(kernels.checksum(x))
    assert len(sums) == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checksum_sees_changes_that_cancel_in_a_sum(dtype):
    eye = torch.eye(64, dtype=dtype)
    swapped = [eye[[b if i == a else a if i == b else i for i in range(64)]] for a in range(64) for b in range(a)]
    signs = [torch.cat([-eye[:rows], eye[rows:]]) for rows in range(1, 65)]
    variants = [eye, *swapped, *signs, *(eye.roll(rows, 0) for rows in range(1, 64))]
    assert len({kernels.checksum(x) for x in variants}) == len(variants)


@pytest.mark.parametrize("size", [1, 3, 4, 2049])
def test_a_checksum_reads_the_tensors_own_bytes_at_any_address(size):
    x = torch.randn(size + 2).bfloat16()
    assert kernels.checksum(x[1:-1]) == kernels.checksum(x[1:-1].clone()) != kernels.checksum(-x[1:-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "recipe"), [("images", Recipe()), ("text", LEARNED), ("text", Recipe(quant_delay=9))], ids=range(3)
)
def test_one_compiled_graph_per_mode_trains_as_eager_does(kind, recipe):
    make = text if kind == "text" else images
    eager = qatkit.prepare(TextNet() if kind == "text" else ConvNet(), make(), recipe)
    model = copy.deepcopy(eager)
    torch.compiler.reset()
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for _ in range(3):
        batch = make()
        assert_close(
            *(loss_of(each, batch).backward() or gradients(base) for each, base in ((compiled, model), (eager, eager))),
            rtol=1e-3,
            atol=1e-4,
        )
        assert_close(scales(model), scales(eager))
    with torch.no_grad():
        for _ in range(2):
            assert_close(loss_of(compiled.eval(), batch), loss_of(eager.eval(), batch))
    assert counter.frame_count == 2


def test_multihead_attention_compiles_with_its_projections_quantized():
    x = torch.randn(5, 2, 8)
    batch = {"query": x, "key": x + 1, "value": x - 1, "key_padding_mask": torch.arange(5).expand(2, 5) > 3}
    model = calibrated(nn.MultiheadAttention(8, 2), batch).eval()
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(**batch), model(**batch))


def test_a_deeply_nested_model_compiles():
    model, x, limit = nn.Linear(4, 4), torch.randn(2, 4), sys.getrecursionlimit()
    for _ in range(12):
        model = nn.Sequential(model)
    calibrated(model, x).eval()
    sys.setrecursionlimit(1000)
    try:
        assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))
    finally:
        sys.setrecursionlimit(limit)


@pytest.mark.parametrize("part", ["method", "wrapper", "function"])
def test_a_part_that_is_compiled_by_itself_keeps_its_quantizers(part):
    def forward(net, x):
        return net.head(net.join(net.blocks(x), net.side(x)))

    layers = {"blocks": nn.Sequential(Block()), "side": nn.Conv2d(8, 8, 1), "head": nn.Conv2d(8, 2, 1)}
    eager = calibrated(Net(forward, **layers, join=lambda a, b: (a + b).relu()), x := torch.randn(2, 8, 4, 4))
    model = copy.deepcopy(eager)
    torch.compiler.reset()
    if part == "method":
        model.blocks[0].compile(backend="eager")
    elif part == "wrapper":
        model.blocks[0] = torch.compile(model.blocks[0], backend="eager")
    else:
        model.join = torch.compile(model.join, backend="eager")
    for _ in range(3):
        with pytest.warns(qatkit.QuantizationWarning, match="compile the whole model"):
            ours = model(x)
        (ours + (theirs := eager(x))).sum().backward()
        assert torch.equal(ours, theirs)
