"""A step that is decided once follows whatever changes afterwards, and gives the plain path's results."""

import copy
import gc
import itertools

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import qatkit
from qatkit import Format, Recipe
from qatkit.kernels.cpu import backend as cpu
from qatkit.run import simulation
from qatkit.run.engine import engine_of
from tests.run.test_shortcuts import saved_bytes
from tests.support import ConvNet, Net, calibrated, images

LEARNED = Recipe(weight=Format(range="learned"), activation=Format(range="learned"))


def step(model, x):
    model.zero_grad()
    (y := model(x)).float().square().mean().backward()
    return y.detach(), {name: p.grad for name, p in model.named_parameters()}


def in_forward(change):
    return lambda model: model.head.register_forward_pre_hook(lambda module, args: change(module))


def quantizer(name, **settings):
    return lambda model: vars(qatkit.quantizers(model)[name]).update(settings)


CHANGES = {
    "new memory": lambda model: setattr(model.head.weight, "data", 2 * model.head.weight.data),
    "new parameter": lambda model: setattr(model.head, "weight", nn.Parameter(2 * model.head.weight)),
    "no bias": lambda model: setattr(model.head, "bias", None),
    "channels last": lambda model: model.to(memory_format=torch.channels_last),
    "frozen weight": lambda model: model.blocks[0].requires_grad_(False),
    "frozen norm": lambda model: model.stem[1].eval(),
    "write in forward": in_forward(lambda head: head.weight.data.mul_(0.5) is None or None),
    "weight set in forward": in_forward(lambda head: setattr(head.weight, "data", head.weight.detach() / 2)),
    "bias set in forward": in_forward(lambda head: setattr(head.bias, "data", head.bias.detach() / 2)),
    "numpy in forward": in_forward(lambda head: head.weight.detach().numpy().fill(head.weight[0, 0].item() / 2)),
    "weight off": quantizer("head.weight", enabled=False),
    "activation off": quantizer("stem.2:hardtanh#0", enabled=False),
    "frozen range": quantizer("stem.2:hardtanh#0", frozen=True),
    "calibration": lambda model: qatkit.calibrate(model, [torch.ones(2, 3, 12, 12)]),
    "float64": lambda model: model.double(),
}


@pytest.mark.parametrize("recipe", [Recipe(), LEARNED], ids=["int8", "learned"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_is_followed(change, recipe, monkeypatch):
    def steps(model):
        for _ in range(3):
            step(model, x)
        CHANGES[change](model)
        return [copy.deepcopy(step(model, x.to(model.head.weight.dtype))) for _ in range(3)]

    model = calibrated(ConvNet(), x := images(2), recipe)
    plain, found = copy.deepcopy(model), steps(model)
    monkeypatch.setattr(simulation, "_start_fast_step", lambda run: None)
    assert_close(found, steps(plain))


@pytest.mark.parametrize("recipe", [Recipe(freeze_bn=0), LEARNED], ids=["int8", "learned"])
def test_any_kinds_of_parameter_may_be_frozen(recipe):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 4)
    model = calibrated(nn.Sequential(*layers), x := torch.randn(4, 3, 4, 4), recipe)
    wanted = step(copy.deepcopy(model), x)[1]
    kinds = "0.weight", "4.weight", "bias", "weight._learned", "#0._learned|input._learned"
    for size in range(1, len(kinds)):
        for trained in itertools.combinations(kinds, size):
            endings, part = tuple("|".join(trained).split("|")), copy.deepcopy(model)
            names = [n for n, p in part.named_parameters() if p.requires_grad_(n.endswith(endings)).requires_grad]
            for _ in range(3 * bool(names)):
                found = step(part, x)[1]
                assert_close({n: g for n, g in found.items() if g is not None}, {n: wanted[n] for n in names})


def lsq(x, step, low, high):
    """The learned step of the paper, for autograd to differentiate."""
    v = x / step
    codes = v.detach().round().clamp(low, high)
    return step * torch.where(codes == v.detach().round(), v + (codes - v).detach(), codes)


@pytest.mark.parametrize("rows", [8, 64])
@pytest.mark.parametrize("fused", [True, False])
def test_second_derivatives_are_those_of_the_straight_through_estimator(rows, fused):
    four = Format(bits=4, range="learned", symmetric=True)
    x = torch.randn(rows, 64, requires_grad=True)
    model = calibrated(nn.Linear(64, 4, bias=False), x.detach(), Recipe(weight=four, activation=four))
    inputs, weights = sorted(qatkit.quantizers(model).values(), key=lambda q: q.role)
    leaves = x, *model.parameters()
    direction = [torch.randn_like(leaf) for leaf in leaves]

    def second(y):
        slopes = torch.autograd.grad(y.square().mean(), leaves, create_graph=True)
        return torch.autograd.grad(slopes, leaves, direction)

    with qatkit.kernels.fused_kernels(fused):
        found = [second(model(x)) for _ in range(3)]
    steps = inputs.scale * inputs.learned.exp(), weights.scale[:, None] * weights.learned.exp()
    wanted = second(lsq(x, steps[0], -8, 7) @ lsq(model.weight, steps[1], -8, 7).T)
    assert_close(found, [wanted] * 3, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "recipe", ["int8", "w4", Recipe(activation=Format(bits=4, range="learned_offset"))], ids=range(3)
)
def test_every_way_to_differentiate_gives_the_same(recipe):
    x = torch.randn(4, 32)
    model = calibrated(nn.Sequential(nn.Linear(32, 8), nn.Tanh(), nn.Linear(8, 1)), x / 2, recipe).eval()

    def loss(x, parameters=None):
        return torch.func.functional_call(model, parameters or {}, x).square().sum()

    by_func = torch.func.grad(loss, 1)(x, dict(model.named_parameters()))
    assert_close([*by_func.values()], torch.autograd.grad(loss(x), [*model.parameters()]), rtol=1e-3, atol=1e-5)
    wanted = torch.autograd.functional.hessian(loss, x)
    assert_close(torch.autograd.functional.hessian(loss, x, vectorize=True), wanted)
    assert_close(torch.func.hessian(loss)(x), wanted)
    with forward_ad.dual_level(), torch.no_grad():
        tangent = forward_ad.unpack_dual(loss(forward_ad.make_dual(x, x))).tangent
    assert_close(tangent, (torch.autograd.functional.jacobian(loss, x) * x).sum())


def test_all_weights_take_one_call_and_a_step_leaves_no_garbage(monkeypatch):
    model, calls, original = calibrated(ConvNet(), x := images()), [], cpu.quantize_rows
    monkeypatch.setattr(
        cpu, "quantize_rows", lambda rows, scales: calls.append(len(rows.weights)) or original(rows, scales)
    )
    step(model, x), step(model, x), calls.clear()
    while gc.collect():  # What earlier tests left can take several rounds.
        pass
    step(model, x)
    assert calls == [6] and not gc.collect()


def test_a_weight_that_changes_before_backward_is_an_error(monkeypatch):
    monkeypatch.setattr("qatkit.run.fast_path.weights._FEW_WEIGHTS", 0)
    model = calibrated(nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)), x := torch.randn(4, 256))
    for _ in range(3):
        loss = model(x).sum()
        with torch.no_grad():
            model[1].weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_layer_that_does_not_run_gets_no_gradient():
    def forward(net, x):
        return net.first(x) if net.short else net.second(net.first(x))

    model = calibrated(
        Net(forward, first=nn.Linear(8, 8), second=nn.Linear(8, 8), short=False), x := torch.randn(4, 8), LEARNED
    )
    step(model, x), step(model, x)
    model.short = True
    assert {name for name, g in step(model, x)[1].items() if g is None} == {
        name for name, _ in model.named_parameters() if "second" in name
    }


def test_ranges_lie_in_flat_buffers_and_are_stored_as_before(tmp_path):
    model = calibrated(ConvNet(), x := images())
    before = {name: (tensor.shape, tensor.dtype) for name, tensor in model.state_dict().items()}
    step(model, x)
    addresses = [q.range().ends.data_ptr() for q in engine_of(model).activations()]
    assert addresses == list(range(addresses[0], addresses[-1] + 1, 8))
    assert {name: (tensor.shape, tensor.dtype) for name, tensor in model.state_dict().items()} == before
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    safetensors.torch.load_model(other := calibrated(ConvNet(), x), tmp_path / "model.safetensors")
    assert_close(step(other, x), step(model, x), rtol=0, atol=0)


def test_learned_steps_save_less_than_float_and_keep_their_gradients():
    original, x = ConvNet(), torch.randn(8, 3, 32, 32)
    model = calibrated(copy.deepcopy(original), x, LEARNED)
    exact = copy.deepcopy(model)
    assert saved_bytes(model, x) < 1.05 * saved_bytes(original, x)
    with qatkit.kernels.fused_kernels(False):
        exact(x).square().sum().backward()
    ours, theirs = (torch.cat([q.learned.grad for q in engine_of(each).activations()]) for each in (model, exact))
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()
