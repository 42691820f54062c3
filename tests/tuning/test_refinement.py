import copy

import pytest
import torch
from torch import nn

import qatkit
from qatkit import Format, QuantizationError, Recipe
from qatkit.recording.inputs import as_inputs
from qatkit.run.engine import engine_of
from qatkit.tuning.layers import find_layers
from qatkit.tuning.rounding import adaround, stages
from qatkit.tuning.walker import Walker
from tests.support import ConvNet, TextNet, assert_same_state, images, snapshot, snr, text


def smooth(count=16):
    """Images whose neighbouring pixels are alike, as in photos. Better rounding has nothing to gain on white noise."""
    return nn.functional.interpolate(torch.randn(count, 3, 4, 4), 12, mode="bilinear") + 0.5


def correlated(count=256):
    mixing = torch.randn(6, 32, generator=torch.Generator().manual_seed(1))
    return torch.randn(count, 6) @ mixing + 0.1 * torch.randn(count, 32)


def gain(model, draw, recipe, **options):
    """Return by how many dB ``refine`` improves the model on data that it has not seen."""
    batches, unseen = [draw() for _ in range(6)], draw()
    expected = model.eval()(unseen)
    qatkit.calibrate(qatkit.prepare(model, unseen, recipe), batches)
    before = snr(expected, model(unseen))
    qatkit.refine(model, batches, **options)
    return snr(expected, model(unseen)) - before


@pytest.mark.parametrize(
    "weight",
    [
        Format(bits=4),
        Format(bits=3, range="learned"),
        Format(bits=4, granularity="tensor"),
        Format(bits=4, range="arq"),
        Format(bits=4, symmetric=False),
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_default_corrections_help_a_convolutional_network(weight):
    model = ConvNet()
    model.blocks[0].bn1.weight.data[:2] = torch.tensor([-0.8, 0.0])
    assert gain(model, smooth, Recipe(weight=weight, activation=None)) > 6


@pytest.mark.parametrize(
    "recipe",
    [
        "w4",
        Recipe(weight=Format(bits=4, range="learned")),
        Recipe(weight=Format(bits=3, block_size=12), activation=None),
        Recipe(weight=Format(type="e4m3"), activation=None),
    ],
)
def test_gptq_uses_the_correlation_of_inputs(recipe):
    assert gain(nn.Linear(32, 16), correlated, recipe, methods="gptq") > 5


def test_adaround_picks_a_neighbouring_level_and_lowers_the_error():
    model = nn.Linear(32, 16)
    weight = model.weight.detach().clone()
    assert gain(model, correlated, Recipe(weight=Format(bits=3), activation=None), methods=["adaround"]) > 2
    (quantizer,) = qatkit.quantizers(model).values()
    torch.testing.assert_close(quantizer.scale, weight.abs().amax(1) / 3)
    assert ((quantizer(model.weight) - weight).abs() < quantizer.scale[:, None] * 1.001).all()


@pytest.mark.parametrize("recipe", [Recipe(weight=Format(bits=4)), "fp8"])
@pytest.mark.parametrize("with_norm", [False, True])
def test_bias_correction_removes_the_mean_error_and_leaves_weights_alone(recipe, with_norm):
    model = nn.Sequential(nn.Linear(16, 8, bias=not with_norm), *[nn.BatchNorm1d(8)] * with_norm).eval()
    x = torch.randn(512, 16) + 3
    expected, weight = model(x), model[0].weight.detach().clone()
    qatkit.calibrate(qatkit.prepare(model, x, recipe), [x])
    before = (model(x) - expected).mean(0).abs().mean()
    qatkit.refine(model, [x], methods="bias")
    assert (model(x) - expected).mean(0).abs().mean() < before / 10
    assert torch.equal(model[0].weight, weight)


def test_batch_norm_statistics_become_those_of_the_quantized_model():
    model, batches = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)), [*torch.randn(3, 64, 8), torch.randn(1, 8)]
    qatkit.prepare(model, batches[0], Recipe(weight=Format(bits=2), activation=None, freeze_bn=0))
    qatkit.refine(model, batches, methods="batch_norm")
    with torch.no_grad():
        outputs = torch.stack([model[0](batch) for batch in batches[:3]])
    torch.testing.assert_close(model[1].running_mean, outputs.mean((0, 1)))
    torch.testing.assert_close(model[1].running_var, outputs.var(1).mean(0))
    assert model[1].momentum == 0.1 and model[1].training


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(4, 6, 4, padding="same", dilation=3), (2, 4, 15)),
        (nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 2), groups=2), (2, 4, 7, 6)),
        (nn.Conv2d(4, 4, 3, padding=1, groups=4, padding_mode="reflect"), (4, 5, 5)),
        (nn.Conv3d(2, 3, 2, padding="valid"), (1, 2, 3, 4, 3)),
    ],
    ids=repr,
)
@torch.no_grad()
def test_a_convolution_is_the_product_of_its_rows_and_matrices(layer, shape):
    x = torch.randn(shape)
    expected = (layer(x) if x.dim() == layer.weight.dim() else layer(x)[None]).movedim(1, -1).flatten(0, -2)
    engine = engine_of(qatkit.prepare(layer, x, Recipe(activation=None)).eval())
    walker, batches = Walker(engine, as_inputs(x)), [as_inputs(x)]
    ((found, rows),) = stages.with_rows(walker, walker, find_layers(engine, batches), batches)
    product = (rows.exact @ found.as_matrices(layer.weight).mT).transpose(0, 1).flatten(1)
    torch.testing.assert_close(product + layer.bias, expected)


@pytest.mark.slow
def test_all_methods_together_leave_a_model_that_exports(tmp_path, monkeypatch):
    monkeypatch.setattr(adaround, "ITERATIONS", 20)
    monkeypatch.setattr(stages, "_SAMPLE_BYTES", 1)
    model, batches = TextNet(), [text(8) for _ in range(4)]
    qatkit.prepare(model, batches[0], "w4a8")
    qatkit.refine(model, iter(batches), methods=["bias", "adaround", "batch_norm", "gptq", "equalization"])
    assert model.training and qatkit.export(model, batches[0], tmp_path / "model.onnx").verified


def test_a_failure_leaves_the_model_as_it_was():
    model = qatkit.prepare(ConvNet(), images(), "w4a4")
    qatkit.calibrate(model, [images()])
    before = snapshot(model)
    for batches, options, message in (
        ([images(), torch.randn(2, 5)], {"methods": ["equalization", "gptq"]}, "rejected batch 1"),
        ([images(), torch.randn(2, 5)], {}, "rejected batch 1"),
        ([], {}, "there were none"),
        ([images()], {"methods": ["gtpq"]}, "unknown method 'gtpq'"),
    ):
        with pytest.raises(QuantizationError, match=message):
            qatkit.refine(model, batches, **options)
        assert_same_state(model, before)
    with pytest.raises(QuantizationError, match="not prepared"):
        qatkit.refine(nn.Linear(2, 2), [images()])


def test_padding_has_no_say_in_the_corrections():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))

        def forward(self, x, attention_mask):
            return self.layers(x)

    model, x, mask = Masked(), torch.randn(16, 12, 8), (torch.arange(12) < 6).expand(16, -1).long()
    models = [copy.deepcopy(model) for _ in range(2)]
    for model, filler in zip(models, (0, 50), strict=True):
        batch = {"x": x.masked_fill(mask[..., None] == 0, filler), "attention_mask": mask}
        qatkit.refine(qatkit.prepare(model, batch), [batch], methods=("gptq", "bias"))
    assert all(map(torch.equal, *(model.parameters() for model in models)))


@torch.no_grad()
def test_a_head_that_is_tied_to_the_embedding_is_rounded_on_its_own_inputs():
    model, ids = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 32), nn.Linear(32, 50)), torch.randint(50, (8, 5))
    model[2].weight = model[0].weight
    expected, batches = model[1](model[0](ids)).flatten(0, 1), [as_inputs(ids)]
    engine = engine_of(
        qatkit.prepare(model, ids, Recipe(weight=Format(bits=4, range="learned"), activation=None)).eval()
    )
    walker = Walker(engine, batches[0])
    *_, (_, rows) = stages.with_rows(walker, walker, find_layers(engine, batches), batches)
    torch.testing.assert_close(rows.exact[0], expected)
    qatkit.refine(model, [ids])
