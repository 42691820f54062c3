"""A runtime that qatkit has never heard of is a table of ops, a writer, a runtime and one call that registers them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qatkit
from qatkit import targets
from qatkit.deploy.runtimes.runtime import KernelChoice, Runtime
from qatkit.deploy.writers.tracing import Lowering
from qatkit.deploy.writers.writer import GraphWriter
from qatkit.deploy.writers.written import Written
from qatkit.targets.target import MOVES_VALUES, Op, Target
from tests.support import calibrated, snr


class ToyWriter(GraphWriter):
    """Its file is a saved ``ExportedProgram``."""

    def write_trace(self, frozen, program, lowering, path):
        with path.open("wb") as file:
            torch.export.save(program, file)
        return Written([path], {name: tuple(x.shape) for name, x in frozen.inputs.items()})


class ToyRuntime(Runtime):
    name = "PyTorch"

    def load(self, path, *, float_inputs=False):
        return lambda inputs: {"output": run_toy(path, *inputs.values())[0]}

    def kernels(self, path, weights):
        return KernelChoice(float_ops={})


def run_toy(path, *inputs):
    with path.open("rb") as file:
        return torch.export.load(file).module()(*inputs)


OPS = {
    "conv": Op("always", "always", fuses=("batch_norm",), integer_bias=True),
    "linear": Op("always", "always", integer_bias=True),
    "sigmoid": Op("if_quantized", "always"),
    "mul": Op("if_quantized", "always"),
    "scaled_dot_product_attention": Op("always"),
    **MOVES_VALUES,
}


@pytest.fixture
def writer(monkeypatch):
    monkeypatch.setattr(targets, "TARGETS", dict(targets.TARGETS))
    writer = ToyWriter()
    targets.register(Target(name="toy", ops=OPS, writer=writer, runtime=ToyRuntime(), weight_bits=range(4, 9)))
    return writer


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.gate = nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8), nn.Conv1d(8, 8, 1)
        self.head = nn.Linear(8, 64)

    def forward(self, x, mask):
        x = self.norm(self.conv(x))
        x = (x * self.gate(x).sigmoid()).transpose(1, 2)
        return self.head(F.scaled_dot_product_attention(x, x, x * 2, attn_mask=mask))


def batch(count=4):
    return torch.randn(count, 3, 7), torch.tensor([0, 0, 0, 0, -1e9]).expand(count, 5, 5).clone()


def test_its_table_decides_the_placement(writer):
    model = calibrated(Gated(), batch(), target="toy")
    assert [name for name in qatkit.quantizers(model) if "weight" not in name] == [
        "conv:conv#0.input",
        "norm:batch_norm#0",
        "gate:conv#0",
        ":sigmoid#0",
        ":mul#0",
        ":scaled_dot_product_attention#0.input2",
        "head:linear#0.input",
        "head:linear#0",
    ]
    assert all(quantizer.scale.max() < 1 for quantizer in qatkit.quantizers(model).values())


@pytest.mark.slow
def test_it_trains_exports_and_verifies(writer, tmp_path):
    model = calibrated(Gated(), batch(), target="toy")
    model(*batch()).square().mean().backward()
    result = qatkit.export(model, batch(), tmp_path / "model.toy")
    assert (result.target, result.verified, len(result.integer_layers)) == ("toy", True, 3)
    other = batch(6)
    assert snr(model.eval()(*other), run_toy(result.path, *other)[0]) > 45
    assert snr(model(*other), qatkit.convert(model, other)(*other)) > 35


@pytest.mark.slow
def test_a_fault_of_its_writer_is_caught(writer, tmp_path):
    class Careless(Lowering):
        def weight(self, index):
            return super().weight(index).flip(0)

    writer.lowering = Careless
    with pytest.raises(qatkit.VerificationError):
        qatkit.export(calibrated(Gated(), batch(), target="toy"), batch(), tmp_path / "model.toy")
    assert not list(tmp_path.iterdir())


def test_what_it_lacks_is_refused_or_stays_in_float(writer):
    model, ids = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 2)), torch.arange(9)
    with pytest.raises(qatkit.QuantizationError, match="toy can't run 2-bit weights"):
        qatkit.prepare(model, ids, qatkit.Recipe(weight=qatkit.Format(bits=2)), target="toy")
    with pytest.warns(qatkit.QuantizationWarning, match="toy has no integer form of embedding"):
        qatkit.prepare(model, ids, target="toy")
    assert "0.weight" not in qatkit.quantizers(model)


def test_choose_bits_tries_its_widths(writer):
    rules = qatkit.choose_bits(qatkit.prepare(Gated(), batch(), target="toy"), [batch()], error=0.5)
    assert {rule.weight.bits for rule in rules} == {4}
