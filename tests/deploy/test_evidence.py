"""What ``verified`` claims, and the models whose example alone would hide a fault."""

import math

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qatkit
from qatkit import QuantizationError, QuantizationWarning, VerificationError
from qatkit.deploy.freeze.variants import variants
from qatkit.deploy.runtimes import ort
from tests.support import assert_same_state, calibrated, run_file, snapshot, snr

pytestmark = pytest.mark.filterwarnings("error:.*fixed size:qatkit.QuantizationWarning")


class Net(nn.Module):
    """A linear layer ``fc`` and other parts, whose forward is ``function(self, x)``. Tensors become buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.fc = function, nn.Linear(8, 8)
        for name, part in parts.items():
            self.register_buffer(name, part) if isinstance(part, torch.Tensor) else setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def test_the_result_lists_its_evidence(path):
    layers = nn.Conv1d(4, 8, 3), nn.ELU(), nn.Conv1d(8, 8, 3), nn.Tanh(), nn.Conv1d(8, 8, 1)
    x = torch.randn(4, 4, 9)
    result = qatkit.export(calibrated(nn.Sequential(*layers), x, skip="4"), x, path)
    assert result.runtime == f"ONNX Runtime {onnxruntime.__version__}"
    assert (result.compared_layers, result.uncompared_layers) == (("0:conv#0", "2:conv#0"), ("4:conv#0",))
    shapes = [run["input"] for run in result.compared_shapes]
    assert shapes[:2] == [(4, 4, 9)] * 2 and {(1, 4, 9), (3, 4, 9), (4, 4, 10)} <= set(shapes)
    assert result.float_ops == {"Elu": 1}
    for words in (
        "2 of 3 layers",
        result.runtime,
        "[4, 4, 9] (2 inputs)",
        "later results: 4:conv#0",
        "in float between",
    ):
        assert words in str(result)
    assert "every layer" not in str(result)


@pytest.mark.parametrize(
    ("is_special", "batch", "shape"),
    [
        (lambda x: x.shape[0] == 1, 4, (4, "sequence", 8)),
        (lambda x: x.shape[0] == 1, 1, (1, "sequence", 8)),
        (lambda x: x.shape[1] % 2 == 0, 4, ("batch", 5, 8)),
        (lambda x: x.shape[1] > 300_000, 4, ("batch", 5, 8)),
        (lambda x: x.shape[1] > 8 and x.shape[1] > 20, 4, ("batch", 5, 8)),
    ],
    ids=["batch_of_one", "example_of_one", "parity", "far", "nested"],
)
def test_a_branch_on_a_size_fixes_that_axis_alone(path, is_special, batch, shape):
    x = torch.randn(batch, 5, 8)
    model = calibrated(Net(lambda self, x: -self.fc(x) if is_special(x) else self.fc(x)), x).eval()
    with pytest.warns(QuantizationWarning, match="axis . of x has a fixed size"):
        result = qatkit.export(model, x, path)
    assert result.inputs == {"x": shape} and len(result.fixed_axes) == 1 and "fixed     axis" in str(result)
    assert snr(model(x), run_file(path, x=x)[0]) > 80


def test_a_branch_on_two_sizes_being_equal_fixes_both(path):
    x = torch.randn(3, 3, 8)
    model = calibrated(Net(lambda self, x: self.fc(x) * (1 if x.shape[0] == x.shape[1] else 2)), x)
    with pytest.warns(QuantizationWarning, match="fixed size"):
        assert qatkit.export(model, x, path).inputs == {"x": (3, 3, 8)}


def test_sizes_that_the_model_or_the_user_rules_out_are_no_fault(path):
    def forward(self, x):
        y = self.fc(x + self.positions[:, : x.shape[1]].contiguous().mean(0)).unflatten(1, (-1, 2))
        return -y if x.shape[0] == 1 else y

    x, dim = torch.randn(4, 6, 8), torch.export.Dim
    model = calibrated(Net(forward, positions=torch.randn(4, 512, 8)), x)
    result = qatkit.export(model, x, path, dynamic_shapes=({0: dim("rows", min=2), 1: dim.AUTO},))
    assert result.inputs["x"][0] == "rows" and isinstance(result.inputs["x"][1], str) and not result.untried
    assert {"x": (4, 12, 8)} in result.compared_shapes


FIXES_THE_BATCH = {
    "one": (lambda self, x: -self.fc(x) if x.shape[0] == 1 else self.fc(x), "at size 1"),
    "many": (lambda self, x: -self.fc(x) if x.shape[0] > 9 else self.fc(x), "at size 10"),
    "len": (lambda self, x: self.fc(x).view(len(x), -1), r"len\(x\)"),
}


@pytest.mark.parametrize("dim", ["rows", torch.export.Dim.AUTO], ids=["named", "auto"])
@pytest.mark.parametrize("kind", FIXES_THE_BATCH)
def test_an_axis_that_the_user_made_dynamic_is_never_fixed(path, kind, dim):
    (forward, cause), x = FIXES_THE_BATCH[kind], torch.randn(4, 8)
    model = calibrated(Net(forward), x)
    with pytest.raises(QuantizationError, match=f"makes axis 0 of x dynamic, but .*{cause}"):
        qatkit.export(model, x, path, dynamic_shapes={"x": {-2: dim}})
    assert not list(path.parent.iterdir())
    if dim == "rows":  # As the error advises.
        narrowed = {} if kind == "len" else {0: torch.export.Dim("rows", min=2, max=9)}
        assert qatkit.export(model, x, path, dynamic_shapes=(narrowed,)).inputs["x"][0] == ("rows" if narrowed else 4)


def test_auto_leaves_an_axis_fixed_that_the_weights_decide_and_a_length_of_one_stays_dynamic(path):
    x, dim = torch.randn(1, 2, 3, 1, 8), torch.export.Dim
    shapes = ({0: dim.AUTO, 1: dim.STATIC, 2: 3, 3: "steps", 4: dim.AUTO},)
    result = qatkit.export(calibrated(Net(lambda self, x: self.fc(x)), x), x, path, dynamic_shapes=shapes)
    assert isinstance(result.inputs["x"][0], str) and result.inputs["x"][1:] == (2, 3, "steps", 8)


def test_a_batch_that_the_trace_took_for_a_constant_is_named(path):
    x = torch.randn(4, 8)
    with pytest.warns(QuantizationWarning, match=r"axis 0 of x has a fixed size.*len\(x\)"):
        assert list(qatkit.export(calibrated(Net(FIXES_THE_BATCH["len"][0]), x), x, path).fixed_axes) == ["axis 0 of x"]


def test_a_second_input_finds_a_value_that_the_trace_took_for_a_constant(path):
    x = torch.randn(4, 8)
    mean = x.mean().item()
    model = Net(lambda self, x: self.fc(x) * (mean if torch.compiler.is_exporting() else x.mean()))
    with pytest.raises(VerificationError, match="on a second input"):
        qatkit.export(calibrated(model, x), x, path)


def test_derived_inputs_stay_valid():
    mask = torch.tensor([[1, 1, 1, 0], [1, 1, 1, 1]])
    inputs = {"ids": torch.randint(5, 50, (2, 4)), "keep": mask, "offsets": torch.tensor([0, 2, 5])}
    other = next(variants(inputs, [(2, 8), (2, 8), (4,)]))
    assert inputs["ids"].min() <= other["ids"].min() and other["ids"].max() <= inputs["ids"].max()
    assert set(other["ids"].flatten().tolist()) - set(inputs["ids"].flatten().tolist())
    assert other["keep"].equal(mask.repeat_interleave(2, 1)) and other["offsets"].tolist() == [0, 0, 2, 5]


def remembering(self, x):
    y, self.last = self.fc(x + getattr(self, "last", 0)), x
    return y


@pytest.mark.parametrize(
    ("forward", "cause"),
    [(remembering, "earlier calls, through last"), (lambda self, x: F.dropout(self.fc(x)), "is random")],
    ids=["attribute", "random"],
)
def test_an_output_that_the_input_does_not_decide_is_refused(path, forward, cause):
    x = torch.randn(4, 8)
    model = calibrated(Net(forward), x)
    before = dict(vars(model))
    with pytest.raises(VerificationError, match=cause):
        qatkit.export(model, x, path)
    assert vars(model).keys() == before.keys() and vars(model).get("last") is before.get("last")


def test_buffers_that_forward_changes_become_inputs_and_outputs(path):
    def forward(self, x):
        self.table = torch.arange(8.0)  # A cache is no state.
        y = self.fc(x + self.total + self.table) * self.calls
        self.total = self.total / 2 + x.mean(0)
        self.calls.add_(1)
        return y

    x = torch.randn(4, 8)
    model = calibrated(Net(forward, total=torch.zeros(8), calls=torch.tensor(1), table=torch.arange(8.0)), x).eval()
    before = snapshot(model)
    result = qatkit.export(model, x, path)
    assert_same_state(model, before)
    assert result.state == {"total": "total_next", "calls": "calls_next"}
    total, calls = before["total"], before["calls"]
    for x in torch.randn(3, 2, 8):
        y, total, calls = run_file(path, x=x, total=total, calls=calls)
        assert snr(model(x), y) > 60


@pytest.mark.parametrize("side", [nn.Linear(8, 8), nn.GRUCell(8, 8)], ids=["linear", "cell"])
def test_a_weight_only_layer_is_compared_by_itself(path, side):
    def forward(self, x):
        return self.fc(x) + 1e-4 * self.side(-x if torch.compiler.is_exporting() else x)

    x = torch.randn(4, 8)
    with pytest.raises(VerificationError, match=r"side:\w+#0 is only"):
        qatkit.export(calibrated(Net(forward, side=side), x, "w4"), x, path)


@pytest.mark.parametrize(
    ("name", "value"),
    [("fc.bias", math.nan), ("fc.weight", math.inf), ("norm.running_mean", -math.inf), ("hidden", math.nan)],
)
def test_a_tensor_that_is_not_finite_never_verifies(path, name, value):
    x, hidden = torch.randn(4, 8), torch.tensor([0, -math.inf] * 4)
    model = Net(lambda self, x: (self.fc(self.norm(x)) + self.hidden).softmax(1), norm=nn.BatchNorm1d(8), hidden=hidden)
    calibrated(model, x, "w4")
    if name == "hidden":
        assert "every layer" in str(qatkit.export(model, x, path))
    model.state_dict()[name].view(-1)[0] = value
    with pytest.raises(VerificationError, match=f"{name} is not finite"):
        qatkit.export(model, x, path)


def test_a_full_disk_is_named(path, monkeypatch):
    graph = ort.optimized_graph
    monkeypatch.setattr(ort, "optimized_graph", lambda file, folder: graph(file, folder / "missing"))
    x = torch.randn(4, 8)
    with pytest.raises(QuantizationError, match=r"could not write.*disk space"):
        qatkit.export(calibrated(nn.Linear(8, 8), x), x, path)
    assert not list(path.parent.iterdir())


def test_running_out_of_memory_at_another_size_is_not_taken_for_a_rejection(path):
    def forward(self, x):
        if not torch.compiler.is_exporting() and len(x) != 4:
            raise MemoryError
        return self.fc(x)

    x = torch.randn(4, 8)
    with pytest.raises(MemoryError):
        qatkit.export(calibrated(Net(forward), x), x, path)
