"""A repeated block is traced once, and only where that gives the file that tracing each of them would."""

from collections import Counter

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qatkit
from qatkit import Format, Recipe, Rule
from qatkit.deploy.writers.onnx import writer
from qatkit.jobs.scoring.sessions import export_float
from qatkit.support.errors import QuantizationWarning
from tests.support import calibrated, output, run_file, snr

WIDTH, DEPTH = 4, 4


class Block(nn.Module):
    def __init__(self, depth, then):
        super().__init__()
        self.depth, self.then, self.layer = depth, then, nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.then(self, x, self.layer(x))


class Stack(nn.Module):
    def __init__(self, then=lambda block, x, y: x + y.tanh(), last=lambda stack, x: x):
        super().__init__()
        self.blocks, self.last = nn.ModuleList(Block(depth, then) for depth in range(DEPTH)), last

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.last(self, x)


@pytest.fixture
def repeats(monkeypatch):
    """For each trace that is translated, how many of its blocks were not traced."""
    found, to_onnx = [], writer.to_onnx

    def counting(frozen, program):
        markers = (node for node in program.graph.nodes if "Repeat" in node.args)
        found.append(sum(any(result.users for result in node.users) for node in markers))
        return to_onnx(frozen, program)

    monkeypatch.setattr(writer, "to_onnx", counting)
    return found


def assert_right_in_float(model, path):
    """Nothing verifies this file, and it is tried at another size than the example's."""
    export_float(model, torch.randn(3, WIDTH), path)
    x = torch.randn(5, WIDTH)
    torch.testing.assert_close(run_file(path, x=x)[0], output(model, x.clone()))


def assert_as_if_each_were_traced(model, example, folder, monkeypatch):
    once = qatkit.export(model, example, folder / "once.onnx")
    monkeypatch.setattr(writer, "tracing_repeats_once", lambda frozen: None)
    each = qatkit.export(model, example, folder / "each.onnx", verify=False)
    onnx.checker.check_model(once.path, full_check=True)
    graphs = [onnx.load(result.path).graph for result in (once, each)]
    ours, theirs = (Counter(node.op_type for node in graph.node) for graph in graphs)
    assert once.verified and not set(once.uncompared_layers) - set(once.float_layers)
    assert (ours, once.inputs) == (theirs, each.inputs)
    ours, theirs = ({tensor.name for tensor in graph.initializer if "." in tensor.name} for graph in graphs)
    assert ours == theirs
    feeds = example if isinstance(example, dict) else {next(iter(once.inputs)): example}
    torch.testing.assert_close(run_file(once.path, **feeds), run_file(each.path, **feeds), rtol=0, atol=0)


@pytest.mark.parametrize("recipe", ["int8", "w4"])
def test_a_repeated_block_is_traced_once(recipe, repeats, tmp_path, monkeypatch):
    x = torch.randn(6, WIDTH)
    assert_as_if_each_were_traced(calibrated(Stack(), x, recipe), x, tmp_path, monkeypatch)
    assert repeats[0] >= DEPTH - 2  # With static ranges, the last block's result has no quantizer.
    assert repeats[1:] == [0]


def test_blocks_keep_their_own_formats(repeats, tmp_path):
    x, rules = torch.randn(6, WIDTH), [Rule("blocks.1", weight=None), Rule("blocks.2", weight=Format(bits=2))]
    model = calibrated(Stack(), x, Recipe(activation=None, rules=rules))
    result = qatkit.export(model, x, tmp_path / "model.onnx", verify=False)
    assert snr(output(model, x), run_file(result.path, x=x)[0]) > 40 and repeats == [2]


# What a block does after its layer, and how many blocks then need no trace.
BLOCKS = {
    "the same": (lambda block, x, y: x + y * y.shape[0], 3),
    "a scale by depth": (lambda block, x, y: x + y / (block.depth + 1), 0),
    "two kinds in turn": (lambda block, x, y: y.sin() if block.depth % 2 else y.cos(), 2),
    "other operands": (lambda block, x, y: y - x if block.depth else x - y, 2),
    "another result": (lambda block, x, y: (y.sin(), y.cos())[block.depth == 2], 2),
    "one more op": (lambda block, x, y: y.tanh() if block.depth == 1 else y, 2),
    "a size for an equal number": (lambda block, x, y: y * (y.shape[0] if block.depth else 3), 2),
    "a constant by depth": (lambda block, x, y: y * torch.tensor([1.0, 2, 3, block.depth]), 0),
    "a write to its own tensor": (lambda block, x, y: y.add_(x).relu_(), 3),
    "a write to its input": (lambda block, x, y: y + x.mul_(2), 0),
    "a result in another layout": (lambda block, x, y: (y.t().contiguous() * 2).t(), 0),
}


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.slow
def test_only_blocks_that_make_the_same_calls_are_merged(name, repeats, tmp_path):
    then, expected = BLOCKS[name]
    assert_right_in_float(Stack(then), tmp_path / "model.onnx")
    assert repeats == [expected]


def test_tied_weights_and_hooks_stay_with_their_blocks(repeats, tmp_path):
    model = Stack()
    model.blocks[2].layer.weight = model.blocks[0].layer.weight
    model.blocks[1].layer.register_forward_hook(lambda layer, args, y: 2 * y)
    model.blocks[3].register_forward_hook(lambda block, args, y: y + 1)
    assert_right_in_float(model, tmp_path / "model.onnx")
    assert repeats == [2]


def test_a_number_that_comes_in_a_tensor_is_not_shared(tmp_path):
    class Rolling(Stack):
        def forward(self, x):
            for block in self.blocks:
                shifts.append(torch.tensor(block.depth))
                x = block(x)
            return x

    shifts = []
    assert_right_in_float(Rolling(lambda block, x, y: y.roll(shifts.pop(), 1)), tmp_path / "model.onnx")


def test_a_tensor_that_leaves_a_block_by_another_way_has_each_block_traced(repeats, tmp_path):
    kept = {}
    model = Stack(lambda block, x, y: kept.update({block.depth: y}) or x + y, lambda stack, x: x * kept[2])
    assert_right_in_float(model, tmp_path / "model.onnx")
    assert repeats == [0]


def test_a_branch_that_only_a_later_block_has_is_found(repeats, tmp_path):
    x = torch.randn(3, WIDTH)
    model = calibrated(Stack(lambda block, x, y: -y if block.depth == 2 and x.shape[0] > 20 else y), x, "w4")
    with pytest.warns(QuantizationWarning, match="at size 21"):
        assert qatkit.export(model, x, tmp_path / "model.onnx").inputs == {"x": (3, WIDTH)}
    assert repeats[0] == DEPTH - 1


def test_a_block_with_a_loop_in_the_file_has_each_block_traced(repeats, tmp_path):
    def bags(block, x, y):
        return y + F.embedding_bag(torch.arange(2), block.layer.weight, torch.arange(1))

    assert_right_in_float(Stack(bags), tmp_path / "model.onnx")
    assert repeats[-1] == 0


def test_batch_norms_are_folded_into_each_copy(repeats, tmp_path):
    model = nn.Sequential(*(nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.Tanh()) for _ in range(DEPTH)))
    model(x := torch.randn(3, 2, 4, 4))
    (path,) = export_float(model, x, tmp_path / "model.onnx")
    assert [node.op_type for node in onnx.load(path).graph.node] == ["Conv", "Tanh"] * DEPTH
    torch.testing.assert_close(run_file(path, input=x)[0], output(model, x))
    assert repeats == [DEPTH - 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "recipe", "options"),
    [
        ("Llama", "w4", {"num_key_value_heads": 1}),
        ("Gemma2", "w8a8", {"num_key_value_heads": 1, "head_dim": 16, "sliding_window": 3, "use_cache": False}),
        ("Bert", "int8", {}),
    ],
)
def test_a_transformer_gets_the_same_file(family, recipe, options, repeats, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(num_hidden_layers=DEPTH, **sizes, **options)
    example = {"input_ids": torch.randint(64, (2, 7)), "attention_mask": torch.ones(2, 7, dtype=torch.long)}
    model = calibrated(transformers.AutoModel.from_config(config), example, recipe)
    assert_as_if_each_were_traced(model, example, tmp_path, monkeypatch)
    assert repeats[0] >= DEPTH - 2
