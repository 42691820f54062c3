"""Each call gets its own quantizer, and no other, however the model is run."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import qatkit
from qatkit import Format, QuantizationWarning, Recipe
from tests.support import Block, ConvNet, Net, calibrated, images, scales, snr


def test_ops_that_the_example_did_not_run_get_no_quantizer():
    class Noisy(Block):
        def forward(self, x):
            out = self.conv1(x)
            if self.training:
                self.extra = self.relu((x + 1000) + (x + 1000))
            return self.relu(out + x)

    model = nn.Sequential(nn.Conv2d(3, 8, 1), Noisy())
    calibrated(model, images(), skip=["*.conv2"])
    before = scales(model)
    model(images()).sum().backward()
    assert model[1].extra.min() > 1900
    assert_close(scales(model), before, rtol=0.1, atol=0)


def test_a_module_called_twice_shares_its_weight_and_has_a_range_per_use():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(8, 8, bias=False)

        def forward(self, x):
            return self.fc(x * 1000), self.fc(x)

    original, x = Twice(), torch.randn(16, 8)
    model = calibrated(copy.deepcopy(original), x).eval()
    assert list(qatkit.quantizers(model)) == ["fc:linear#0.input", "fc.weight", "fc@1:linear#0.input"]
    assert all(snr(a, b) > 35 for a, b in zip(original(x), model(x), strict=True))


def test_weights_tell_the_branches_of_an_if_apart():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4, 4))

        def forward(self, x):
            return F.linear(x, self.a) if x.sum() > 0 else F.linear(x, self.b)

    x = torch.rand(3, 4)
    with pytest.warns(QuantizationWarning, match="never reached"):
        model = calibrated(Branches(), x)
    with pytest.warns(QuantizationWarning, match="runs in float"):
        assert torch.equal(model(-100 * x), F.linear(-100 * x, model.b))


def test_work_in_place_is_written_back():
    class Discards(Block):
        def forward(self, x):
            out = self.conv1(x)
            out.add_(x)
            self.relu(out)
            return out

    model = calibrated(nn.Sequential(nn.Conv2d(3, 8, 1), Discards()), images(), skip=["*.conv2"]).eval()
    codes = model(images()) / qatkit.quantizers(model)["1.relu:relu#0"].scale
    assert_close(codes, codes.round().clamp(0, 255), atol=1e-3, rtol=0)


def test_calling_forward_or_a_part_directly_still_quantizes():
    model, x = calibrated(ConvNet(), images()).eval(), images()
    assert torch.equal(model.forward(x), model(x))
    inside = []
    model.stem.register_forward_hook(lambda module, args, result: inside.append(result.clone()))
    model(x)
    assert torch.equal(model.stem(x), inside[0])


def test_an_interrupt_leaves_nothing_behind():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, x = calibrated(ConvNet(), images()).eval(), images()
    expected = model(x)
    with model.blocks[1].bn1.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(x)
    assert not _get_current_function_mode_stack()
    assert torch.equal(model(x), expected)


class Checkpointed(Block):
    """Checkpoints the second half of its own forward, where neither the ReLU nor the sum is a module of its own."""

    reentrant = None

    def forward(self, x):
        def rest(out, x):
            return self.relu(self.bn2(self.conv2(F.relu(out))) + x)

        out = self.bn1(self.conv1(self.relu(x + x)))
        return rest(out, x) if self.reentrant is None else checkpoint(rest, out, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["function", "sequential", "model"])
@pytest.mark.parametrize("recipe", [Recipe(), Recipe(activation=Format(range="learned"))], ids=["fixed", "learned"])
def test_checkpointing_keeps_gradients_and_ranges(reentrant, where, recipe):
    plain = qatkit.prepare(ConvNet(Checkpointed), images(), recipe)
    model, run = copy.deepcopy(plain), None
    if where == "function":
        for block in model.blocks:
            block.reentrant = reentrant
    elif where == "sequential":
        model.stem.forward.replaced = lambda x: checkpoint_sequential(model.stem, 2, x, use_reentrant=reentrant)
    else:

        def run(x):
            return checkpoint(model, x, use_reentrant=reentrant)

    for step in range(3):
        batches = [(images() * (1 + step + i)).requires_grad_() for i in range(2)]
        for call in (plain, run or model):
            sum(call(x).square().sum() for x in batches).backward()
        assert_close(*({name: p.grad for name, p in each.named_parameters()} for each in (model, plain)))
        assert_close(scales(model), scales(plain))


def test_a_part_that_compiles_itself_is_named_and_the_advice_works():
    def forward(net, x):
        y = net.layer(x)
        if net.compiles:
            return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (y,))
        return torch.where(x.sum() > 0, y.sin(), y.cos())

    model, x = Net(forward, layer=nn.Linear(8, 8), compiles=True), torch.randn(4, 8)
    with pytest.raises(qatkit.QuantizationError, match=r"^a part of the model compiles itself"):
        qatkit.prepare(model, x)
    model.compiles = False
    assert qatkit.quantizers(qatkit.prepare(model, x))
