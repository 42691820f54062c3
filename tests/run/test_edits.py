"""What users do to a model after ``prepare``: each change is followed, or the next call names it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import qatkit
from qatkit import QuantizationError, QuantizationWarning
from tests.support import ConvNet, Net, assert_ships, calibrated, images, output, snr

pytestmark = pytest.mark.filterwarnings("error::qatkit.QuantizationWarning")


def mlp():
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))


def test_sync_batch_norm_changes_nothing(tmp_path):
    x = images()
    model = calibrated(ConvNet(), x)
    before, model = output(model, x), nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert torch.equal(output(model, x), before)
    assert len(assert_ships(model, x, tmp_path).integer_layers) == 6


def test_a_layer_that_is_swapped_for_its_like_stays_quantized():
    x = torch.randn(16, 8)
    model = calibrated(mlp(), x)
    before, state = output(model, x), {"weight": model[2].weight, "bias": model[2].bias}
    model[2] = nn.Linear(32, 4)
    model[2].load_state_dict(state)
    assert torch.equal(output(model, x), before)


def test_fusing_by_hand_is_refused_with_the_norms_name():
    x = images()
    model = calibrated(ConvNet(), x).eval()
    model.stem[0], model.stem[1] = nn.utils.fuse_conv_bn_eval(model.stem[0], model.stem[1]), nn.Identity()
    with pytest.raises(QuantizationError, match=r"batch norm stem\.1.*export folds it"):
        model(x)


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda model: model.__setitem__(1, nn.Tanh()), "1 was replaced after prepare, a ReLU by a Tanh"),
        (lambda model: model.append(nn.Tanh()), "3 was added after prepare"),
        (lambda model: model[0].register_forward_hook(lambda _, args, y: 2 * y), "hook .* changes what 0"),
    ],
    ids=["replaced", "added", "hook"],
)
def test_a_change_that_spoils_ranges_is_named_once(edit, said):
    x = torch.randn(16, 8)
    model = calibrated(mlp(), x)
    edit(model)
    with pytest.warns(QuantizationWarning, match=said):
        output(model, x)
    output(model, x)


def test_a_late_hook_that_only_looks_is_no_change():
    x, seen = torch.randn(16, 8), []
    model = calibrated(mlp(), x)
    before = output(model, x)
    model[0].register_forward_hook(lambda _, args, y: seen.append(y))
    assert torch.equal(output(model, x), before) and len(seen) == 1


COMPUTED = {
    "prune": (lambda layer: prune.l1_unstructured(layer, "weight", 0.5), prune.remove),
    "weight_norm": (parametrizations.weight_norm, parametrize.remove_parametrizations),
}


@pytest.mark.parametrize("early", [True, False], ids=["before_prepare", "after_prepare"])
@pytest.mark.parametrize(("apply", "remove"), COMPUTED.values(), ids=COMPUTED)
@pytest.mark.slow
def test_a_weight_stays_quantized_as_it_becomes_computed_or_plain(apply, remove, early, tmp_path):
    model, x = mlp(), torch.randn(16, 8)
    if early:
        apply(model[2])
    calibrated(model, x)
    if not early:
        apply(model[2])
    before = output(model, x)
    assert len(assert_ships(model, x, tmp_path).integer_layers) == 2
    remove(model[2], "weight")
    assert torch.equal(output(model, x), before)
    assert len(assert_ships(model, x, tmp_path).integer_layers) == 2


@pytest.mark.parametrize("recipe", ["int8", "w4a8"])
def test_fewer_channels_work_unless_steps_were_learned_for_them(recipe):
    x = torch.randn(16, 8)
    first, _, last = model = calibrated(mlp(), x, recipe)
    first.weight, first.bias = nn.Parameter(first.weight[:16].clone()), nn.Parameter(first.bias[:16].clone())
    last.weight = nn.Parameter(last.weight[:, :16].clone())
    with qatkit.disabled(model):
        expected = output(model, x)
    if recipe == "int8":
        assert snr(expected, output(model, x)) > 25
    else:
        with pytest.raises(QuantizationError, match=r"0\.weight has changed since prepare"):
            model(x)


@pytest.mark.slow
def test_a_cast_shows_in_the_first_parameter_and_trains():
    model, x = nn.Sequential(nn.Flatten(), *mlp()), torch.randn(8, 2, 4)
    expected = output(calibrated(model, x, "w4a8"), x)
    assert next(model.bfloat16().parameters()).dtype == torch.bfloat16
    assert snr(expected, output(model, x.bfloat16())) > 25
    model.train()(x.bfloat16()).sum().backward()
    assert all(q.scale.dtype == torch.float32 for q in qatkit.quantizers(model).values())


def test_an_average_of_the_floats_alone_follows_the_zero_points():
    x = torch.rand(64, 8)
    model = calibrated(mlp(), x)
    average, x = copy.deepcopy(model), 2 * x - 1
    for _ in range(60):
        model.train()(x).sum().backward()
        for ours, theirs in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
            if ours.is_floating_point():
                ours.lerp_(theirs, 0.5)
    assert snr(output(model, x), output(average, x)) > 30


@pytest.mark.parametrize("training", [False, True])
def test_other_methods_run_as_they_do_within_forward(training):
    class Autoencoder(Net):
        def encode(self, x):
            return F.relu(self.middle(F.relu(self.down(x))))

        def decode(self, z):
            return F.relu(self.up(z))

    layers = {"down": nn.Conv2d(3, 8, 3), "middle": nn.Conv2d(8, 8, 1), "up": nn.Conv2d(8, 8, 1)}
    x = images()
    model = calibrated(Autoencoder(lambda self, x: self.decode(self.encode(x)), **layers), x, "w4a4").train(training)
    for each in (model, copy.deepcopy(model)):
        assert torch.equal(each.decode(each.encode(x)), model(x))


def test_an_op_of_training_alone_takes_no_other_ops_range():
    def forward(self, x):
        hidden = self.first(x)
        if self.training:
            self.penalty = F.relu(100 * hidden).mean()
        return self.second(F.relu(hidden))

    x = torch.randn(32, 8)
    model = calibrated(Net(forward, first=nn.Linear(8, 16), second=nn.Linear(16, 4)), x)
    before = output(model, x)
    for _ in range(10):
        model.train()(x).sum().backward()
    assert snr(before, output(model, x)) > 30
    assert model.penalty.item() == pytest.approx(F.relu(100 * model.first(x)).mean().item(), rel=0.05)


def test_a_graph_module_is_warned_of():
    with pytest.warns(QuantizationWarning, match="GraphModule"):
        qatkit.prepare(torch.fx.symbolic_trace(mlp()), torch.randn(4, 8))


def test_a_cuda_graph_is_refused_only_while_steps_have_to_be_counted(monkeypatch):
    x = torch.randn(4, 8)
    model = calibrated(mlp(), x, qatkit.Recipe(quant_delay=1)).train()
    with monkeypatch.context() as capture, pytest.raises(QuantizationError, match="CUDA graph"):
        capture.setattr(torch.cuda, "is_initialized", lambda: True)
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        model(x)
    model(x).sum().backward()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    model(x)


def test_a_folded_norm_follows_its_eps(tmp_path):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1)), images()
    early = copy.deepcopy(model)
    early[1].eps = 0.5
    calibrated(early, x), qatkit.prepare(model, x)
    model[1].eps = 0.5
    qatkit.calibrate(model, [x])
    assert torch.equal(model.eval()(x), early.eval()(x))
    assert qatkit.export(model, x, tmp_path / "model.onnx").verified
    torch.testing.assert_close(qatkit.convert(model, x)(x), qatkit.convert(early, x)(x))
