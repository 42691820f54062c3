"""Layers and options beyond the usual ones: each is quantized, and its file is right beyond the example."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qatkit
from qatkit import QuantizationError, QuantizationWarning
from tests.support import Net, assert_ships, calibrated, images, output, run_file, snr


@pytest.mark.parametrize("library", ["torchvision.ops", "timm.layers"])
def test_a_frozen_batch_norm_is_folded(library, tmp_path):
    module = pytest.importorskip(library)
    norm = module.FrozenBatchNorm2d(8) if "vision" in library else module.norm_act.FrozenBatchNormAct2d(8)
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), norm, nn.ReLU(), nn.Conv2d(8, 8, 3)), images()
    sizes = torch.logspace(-1.5, 1, 8)  # Rounded before the norm, the small channels would vanish.
    model[0].weight.data *= sizes.view(8, 1, 1, 1)
    norm.running_var *= sizes.square()
    expected = output(model, x)
    assert snr(expected, output(calibrated(model, x), x)) > 30
    result = assert_ships(model, x, tmp_path)
    assert len(result.integer_layers) == 2 and not result.float_ops


@pytest.mark.parametrize("rule", ["minmax", "learned"])
def test_a_convolution_shared_by_two_batch_norms_suits_both(rule):
    norms = nn.ModuleList([nn.BatchNorm2d(8), nn.BatchNorm2d(8)])
    model = Net(lambda self, x: [norm(self.conv(x)) for norm in self.norms], conv=nn.Conv2d(3, 8, 3), norms=norms)
    norms[1].running_var.fill_(0.01)
    x, recipe = images(), qatkit.Recipe(weight=qatkit.Format(granularity="tensor", range=rule))
    expected = output(model, x)
    assert min(map(snr, expected, output(calibrated(model, x, recipe), x))) > 30


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("options", [{"mode": "sum"}, {"mode": "mean", "padding_idx": 3}, {"mode": "max"}], ids=str)
@pytest.mark.slow
def test_an_embedding_bag_is_stored_as_integers(options, ragged, tmp_path):
    def forward(self, ids):
        return self.bag(ids.flatten(), torch.tensor([0, 2, 2, 4])) if ragged else self.bag(ids)

    model, ids = Net(forward, bag=nn.EmbeddingBag(500, 32, **options)), torch.randint(10, (8, 5))
    expected = output(model, ids)
    assert 35 < snr(expected, output(calibrated(model, ids), ids)) < 80
    result = assert_ships(model, ids, tmp_path, torch.randint(500, (3, 7)))
    assert result.size < 0.5 * result.float_size


@pytest.mark.parametrize("granularity", ["channel", "tensor"])
def test_max_norm_holds_for_rows_outside_the_example(granularity, tmp_path):
    model = nn.Sequential(nn.Embedding(40, 16, max_norm=1.0))
    seen, unseen = torch.arange(40).view(2, 4, 5)
    expected = output(copy.deepcopy(model), unseen)
    calibrated(model, seen, qatkit.Recipe(weight=qatkit.Format(granularity=granularity)))
    found = run_file(qatkit.export(model, seen, tmp_path / "model.onnx").path, input=unseen)[0]
    assert snr(expected, found) > 35
    assert torch.equal(output(qatkit.convert(model, seen), unseen), found)


POOLS = [
    nn.AvgPool2d(2, ceil_mode=True),
    nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    nn.AvgPool2d(2, divisor_override=3),
    nn.MaxPool2d(3, 2, ceil_mode=True),
]


@pytest.mark.parametrize("pool", POOLS, ids=["ceil", "padded", "divisor", "max"])
@pytest.mark.slow
def test_a_window_over_the_edge_is_pooled_as_in_pytorch(pool, tmp_path):
    model, x = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), pool, nn.Conv2d(8, 8, 1)), torch.randn(4, 3, 7, 8)
    assert_ships(calibrated(model, x), x, tmp_path, x[:3].flip(2))


@pytest.mark.slow
def test_an_lstm_with_projections_is_right_at_other_lengths(tmp_path):
    lstm = nn.LSTM(8, 16, 2, proj_size=4, batch_first=True, bidirectional=True)
    model, x = Net(lambda self, x: self.lstm(x)[0], lstm=lstm), torch.randn(2, 5, 8)
    assert_ships(calibrated(model, x), x, tmp_path, torch.randn(3, 7, 8))


PRODUCTS = {
    "matmul": lambda self, x: self.stem(x) @ self.experts,
    "einsum": lambda self, x: torch.einsum("ti,eio->eto", self.stem(x), self.experts),
}


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_each_expert_of_a_stack_has_its_own_scales(product, tmp_path):
    weight = nn.Parameter(torch.randn(4, 64, 64) * torch.tensor([1, 1, 1, 0.01]).view(4, 1, 1))
    model, x = Net(product, stem=nn.Linear(8, 64), experts=weight), torch.randn(16, 8)
    expected = output(model, x)
    result = assert_ships(calibrated(model, x), x, tmp_path)
    assert result.size < 0.5 * result.float_size
    assert snr(expected[3], output(model, x)[3]) > 25


def test_a_tokens_result_does_not_depend_on_which_other_experts_run():
    def route(self, x):
        choice, y = (x[:, 0] > 0).long(), torch.zeros_like(x)
        for expert in choice.unique().tolist():
            y[choice == expert] = F.linear(x[choice == expert], self.experts[expert])
        return y

    model, x = Net(route, experts=nn.Parameter(torch.randn(2, 8, 8))), torch.randn(64, 8)
    second = x[:, 0] > 0
    x[second] *= 30
    assert snr(output(calibrated(model, x), x)[second], output(model, x[second])) > 80


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_the_experts_of_mixtral_are_quantized_and_train(implementation):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    config = transformers.MixtralConfig(**sizes, **heads, experts_implementation=implementation, use_cache=False)
    model, ids = transformers.MixtralForCausalLM(config), torch.randint(32, (4, 8))
    expected = output(model, ids).logits
    for name, quantizer in qatkit.quantizers(calibrated(model, ids, "w4")).items():
        quantizer.enabled = "experts" in name
    assert 15 < snr(expected, output(model, ids).logits) < 80
    model.train()(ids, labels=ids).loss.backward()
    assert model.model.layers[0].mlp.experts.down_proj.grad.any()


def test_an_expert_without_data_runs_and_is_named_by_export(tmp_path):
    def route(self, x):
        y = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows = torch.where((x[:, 0] > 0).long() == index)[0]
            y = y.index_add(0, rows, expert(x[rows]))
        return y

    model, x = Net(route, experts=nn.ModuleList(nn.Linear(8, 8) for _ in range(2))), -torch.rand(32, 8)
    expected = output(model, x)
    assert snr(expected, output(calibrated(model, x), x)) > 30
    with pytest.raises(QuantizationError, match=r"experts\.1.*no data"):
        qatkit.export(model, x, tmp_path / "model.onnx")


@pytest.mark.parametrize("trains", [False, True])
def test_padding_sets_no_range(trains):
    class Pooled(Net):
        def forward(self, input_ids, attention_mask):
            return (self.layers(input_ids) * attention_mask[..., None]).sum(1)

    model = Pooled(None, layers=nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4)))
    model.layers[0].weight.data[0] *= 50
    ids = F.pad(torch.randint(1, 20, (16, 6)), (0, 10))
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    expected = output(model, *batch.values())
    calibrated(model, batch)
    for _ in range(10 * trains):
        model.train()(**batch).sum().backward()
    assert snr(expected, output(model, *batch.values())) > 35


@pytest.mark.parametrize("form", ["tuple", "new_key", "misspelled_key"])
def test_a_batch_that_may_be_misread_is_warned_of(form):
    class Two(nn.Linear):
        def forward(self, audio, text, gain=1.0):
            return super().forward(audio * gain + text)

    given, gain = {"text": torch.randn(4, 8), "audio": torch.randn(4, 8)}, torch.tensor(100.0)
    example, batch, said = {
        "tuple": (given, tuple(given.values()), "order"),
        "new_key": (given, given | {"gain": gain}, "'gain' is not passed"),
        "misspelled_key": (given | {"gain": 1.0}, given | {"gains": gain}, "did you mean 'gain'"),
    }[form]
    with pytest.warns(QuantizationWarning, match=said):
        qatkit.calibrate(qatkit.prepare(Two(8, 4), example), [batch])


@pytest.mark.filterwarnings("error::qatkit.QuantizationWarning")
@pytest.mark.parametrize("product", [torch.inner, torch.linalg.matmul, lambda x, w: torch.mv(w, x[0]) * x])
def test_a_product_that_stays_in_float_is_named_until_its_module_is_skipped(product):
    def build():
        odd = Net(lambda m, x: product(x, m.weight), weight=nn.Parameter(torch.randn(8, 8)))
        return nn.Sequential(nn.Linear(8, 8), odd, odd)

    with pytest.warns(QuantizationWarning, match="these stay in float: 1:.*1@1:.*List them in skip"):
        qatkit.prepare(build(), torch.randn(2, 8))
    qatkit.prepare(build(), torch.randn(2, 8), skip="1")


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("fields", [{}, {"range": "learned"}, {"granularity": "tensor"}])
def test_a_sparse_table_gets_the_gradient_of_a_dense_one_and_keeps_it_sparse(kind, fields):
    recipe, ids = qatkit.Recipe(weight=qatkit.Format(bits=4, **fields), dampening=0.1), torch.randint(20, (4, 3))
    gradients = []
    for sparse in (False, True):
        torch.manual_seed(0)
        model = qatkit.prepare(nn.Sequential(kind(20, 8, sparse=sparse), nn.Linear(8, 2)), ids, recipe)
        model(ids).square().sum().backward()
        gradients.append(model[0].weight.grad)
    assert gradients[1].is_sparse
    torch.testing.assert_close(gradients[1].to_dense(), gradients[0])
