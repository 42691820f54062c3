import copy
import inspect

import pytest
import torch
from torch import nn

import qatkit
from qatkit import Format, QuantizationError, QuantizationWarning, Recipe, Rule
from tests.support import ConvNet, TextNet, assert_same_state, calibrated, images, snapshot, snr, text


def test_the_model_stays_the_users():
    model = ConvNet()
    model.blocks[0].bn1.eval()
    before, names, x = snapshot(model), [name for name, _ in model.named_parameters()], images()
    random_state, signature = torch.get_rng_state(), inspect.signature(model.forward)
    assert qatkit.prepare(model, x) is model
    assert type(model) is ConvNet
    assert [name for name, _ in model.named_parameters()] == names
    assert all(torch.equal(model.state_dict()[key], value) for key, value in before.items())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert inspect.signature(model.forward) == signature
    assert model.training and not model.blocks[0].bn1.training
    assert model.predict(x).shape == (4,)


def test_a_cell_that_runs_in_two_formats_has_a_quantizer_for_each_weight():
    class Unrolled(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = nn.GRUCell(4, 8), nn.Linear(8, 2)

        def forward(self, x):
            return self.head(self.cell(x, self.cell(x)))

    x = torch.randn(5, 4)
    model = calibrated(Unrolled(), x, "w4a8").eval()  # The first call is an edge, and keeps 8 bits.
    widths = sorted(q.format.bits for name, q in qatkit.quantizers(model).items() if name.startswith("cell"))
    assert widths == [4, 4, 8, 8]
    assert snr(model(x), qatkit.convert(model, x)(x)) > 30


def test_a_sequential_keeps_its_layers():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    layers = list(model)
    calibrated(model, torch.randn(5, 4))
    assert list(model) == layers


@pytest.mark.parametrize("training", [False, True])
def test_disabled_gives_the_float_results_bit_for_bit(training):
    original, x = ConvNet().train(training), images()
    model = calibrated(copy.deepcopy(original), x)
    with qatkit.disabled(model):
        assert torch.equal(model(x), original(x))
    expected, found = original.eval()(x), model.eval()(x)
    assert 20 < snr(expected, found) < 70


def test_quantizers_go_where_the_runtime_fuses_them():
    names = list(qatkit.quantizers(qatkit.prepare(ConvNet(), images())))
    assert names[:3] == ["stem.0:conv#0.input", "stem.0.weight", "stem.2:hardtanh#0"]
    assert names[3:8] == [
        "blocks.0.conv1.weight",
        "blocks.0.relu:relu#0",
        "blocks.0.conv2.weight",
        "blocks.0.bn2:batch_norm#0",
        "blocks.0.relu@1:relu#0",
    ]
    assert names[13:] == [":avg_pool#0", "head.weight"]


def test_masks_epsilons_and_the_residual_stream_stay_float():
    model = calibrated(TextNet(), text())
    inputs = [name for name in qatkit.quantizers(model) if not name.endswith(".weight")]
    assert inputs == ["q:linear#0.input", "head:linear#0.input"]


def test_skip_and_rules_choose_formats_and_the_last_rule_wins():
    rules = [Rule("blocks.*", weight=Format(bits=4)), Rule("blocks.1.conv2", weight=Format(bits=6))]
    found = qatkit.quantizers(qatkit.prepare(ConvNet(), images(), skip=["stem", "head"], rules=rules))
    assert {name: quantizer.format.bits for name, quantizer in found.items() if name.endswith("weight")} == {
        "blocks.0.conv1.weight": 4,
        "blocks.0.conv2.weight": 4,
        "blocks.1.conv1.weight": 4,
        "blocks.1.conv2.weight": 6,
    }
    assert not any(name.startswith(("stem", "head")) for name in found)


def test_a_layer_that_the_example_misses_is_reported():
    model = ConvNet()
    model.spare = nn.Linear(3, 3)
    with pytest.warns(QuantizationWarning, match=r"spare\.weight \(the example never reached it\)"):
        qatkit.prepare(model, images())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"recipe": "int9"}, "unknown recipe 'int9'; choose from 'int8'"),
        ({"target": "abacus"}, "unknown target"),
        ({"skip": ["haed"]}, "matches no module; the closest path is 'head'"),
        ({"rules": [Rule("*.cnov1", weight=None)]}, "matches no module"),
        ({"rules": ["head"]}, "Rule objects"),
        ({"skip": "*"}, "nothing to quantize"),
        ({"example_inputs": torch.randn(2, 5)}, "rejected example_inputs"),
        ({"example_inputs": "a photo"}, "must be a tensor"),
        ({"recipe": Recipe(weight=Format(symmetric=False))}, "no integer kernel"),
    ],
)
def test_bad_input_leaves_the_model_as_it_was(arguments, message):
    model = ConvNet()
    before, attributes = snapshot(model), [set(vars(module)) for module in model.modules()]
    with pytest.raises(QuantizationError, match=message):
        qatkit.prepare(model, **{"example_inputs": images()} | arguments)
    assert_same_state(model, before)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert model.training


def test_preparing_twice_is_refused():
    model = qatkit.prepare(nn.Sequential(ConvNet()), images())
    for part in (model, model[0].stem, nn.Sequential(model)):
        with pytest.raises(QuantizationError, match="prepared already"):
            qatkit.prepare(part, images())


@pytest.mark.parametrize(
    "make",
    [
        lambda: Format(bits=1),
        lambda: Format(bits=8.0),
        lambda: Format(granularity="row"),
        lambda: Format(granularity="block"),
        lambda: Format(granularity="tensor", block_size=32),
        lambda: Format(range="guess"),
        lambda: Format(decay=2),
        lambda: Rule("fc", weight=4),
        lambda: Recipe(activation=Format(granularity="channel")),
        lambda: Recipe(quant_delay=-1),
    ],
)
def test_bad_settings_are_refused_when_they_are_made(make):
    with pytest.raises(QuantizationError):
        make()
