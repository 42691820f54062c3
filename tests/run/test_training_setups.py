"""Mixed precision, copies, workers and threads."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import qatkit
from tests.support import ConvNet, TextNet, assert_same_state, calibrated, images, scales, snapshot, snr, text

RECIPES = pytest.mark.parametrize("recipe", ["int8", "w4a4"])


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@RECIPES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("how", ["autocast", "cast"])
@pytest.mark.slow
def test_scales_and_their_gradients_stay_float32(recipe, dtype, how):
    model, x = ConvNet(), images()
    qatkit.prepare(model, x, recipe)
    if how == "cast":
        model, x = model.to(dtype), x.to(dtype)
    with torch.autocast("cpu", dtype, enabled=how == "autocast"):
        qatkit.calibrate(model, [x])
        y = model(x)
    y.float().square().mean().backward()
    assert y.dtype == dtype and all(gradient.isfinite().all() for gradient in gradients(model).values())
    kept = [*scales(model).values(), *gradients(model.qatkit).values()]
    assert {tensor.dtype for tensor in kept} == {torch.float32}
    with torch.no_grad(), torch.autocast("cpu", dtype, enabled=how == "autocast"):
        found = model.eval()(x)
    assert snr(model.float()(x.float()), found) > 15


@RECIPES
def test_an_overflow_reaches_the_grad_scaler(recipe):
    batch = text()
    model = calibrated(TextNet(), batch, recipe)
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), 0.01),
        torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2**-24),
    )
    for overflows in (True, False):
        before = model.q.weight.clone()
        with torch.autocast("cpu", torch.float16):
            loss = model(**batch)["logits"].float().square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(model.q.weight, before) == overflows and scaler.get_scale() == 64


@pytest.mark.parametrize("recipe", ["w4a4", "w4"])
def test_accumulated_gradients_are_those_of_the_whole_batch(recipe):
    batch = text(6)
    model = calibrated(TextNet(), batch, recipe)
    whole, twice = copy.deepcopy(model), copy.deepcopy(model)
    parts = [{key: value[rows] for key, value in batch.items()} for rows in (slice(5), slice(5, 6))]
    for part in parts:
        model(**part)["logits"].square().sum().backward()
    whole(**batch)["logits"].square().sum().backward()
    sum(twice(**part)["logits"].square().sum() for part in parts).backward()
    assert_close(gradients(model), gradients(whole), atol=1e-4, rtol=1e-4)
    assert_close(gradients(twice), gradients(whole), atol=1e-4, rtol=1e-4)


@RECIPES
def test_inference_mode_first_does_not_keep_a_model_from_training(recipe):
    model, x = qatkit.prepare(ConvNet(), images(), recipe), images()
    with torch.inference_mode():
        qatkit.calibrate(model, [x])
        inferred = model.eval()(x)
    assert torch.equal(model(x), inferred)
    model.train()(x).sum().backward()
    assert all(gradient is not None for gradient in gradients(model).values())


@RECIPES
def test_channels_last_stays_and_gives_the_same_results(recipe):
    x = images()
    model = calibrated(ConvNet(), x, recipe).eval()
    last = copy.deepcopy(model).to(memory_format=torch.channels_last)
    features = last.stem(x.contiguous(memory_format=torch.channels_last))
    assert features.is_contiguous(memory_format=torch.channels_last) and snr(model.stem(x), features) > 35


@RECIPES
@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_ema_copy_made_before_any_data_follows_the_model(recipe, use_buffers):
    model, x = qatkit.prepare(ConvNet(), images(), recipe), images()
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=use_buffers)
    for _ in range(12):
        model(x).sum().backward()
        ema.update_parameters(model)
    before = snapshot(model)
    assert snr(model.eval()(x), ema.eval()(x)) > 15
    ema.train()(x * 9).sum().backward()
    assert_same_state(model, before)


class Features(torch.utils.data.Dataset):
    def __init__(self, model, x):
        self.model, self.x = model, x

    def __len__(self):
        return 1

    @torch.no_grad()
    def __getitem__(self, index):
        return self.model(self.x)


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.slow
def test_workers_run_the_model_after_the_kernels_have_run(start, threads):
    threads(2)
    x = torch.randn(512, 256)
    model = calibrated(nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 2)), x, "w4a4").eval()
    expected = model(x)
    (found,) = DataLoader(Features(model, x), None, num_workers=1, multiprocessing_context=start, timeout=200)
    assert snr(expected, found) > 40


@RECIPES
def test_threads_share_one_model_in_eval(recipe):
    model, batches = calibrated(ConvNet(), images(), recipe).eval(), [images() for _ in range(24)]
    run = torch.no_grad()(model)
    expected = [run(x) for x in batches]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(run, batches)), expected, rtol=0, atol=0)


@RECIPES
@pytest.mark.parametrize("when", ["first", "between steps", "between forwards"])
def test_a_failed_forward_leaves_no_trace_in_the_ranges(recipe, when):
    model, batches = qatkit.prepare(TextNet(), text(), recipe), [text() for _ in range(3)]
    twin = copy.deepcopy(model)

    def fail(each, now):
        if each is model and now == when:
            hooks = [
                model.embed.register_forward_hook(lambda *call: call[2] * 100),
                model.head.register_forward_hook(lambda *_: math.sqrt(-1)),
            ]
            with pytest.raises(ValueError, match=r"domain|nonnegative"):
                model(**batches[0])
            for hook in hooks:
                hook.remove()

    for each in (model, twin):
        fail(each, "first")
        each(**batches[0])["logits"].sum().backward()
        fail(each, "between steps")
        loss = each(**batches[1])["logits"].sum()
        fail(each, "between forwards")
        (loss + each(**batches[2])["logits"].sum()).backward()
    assert_same_state(model, twin.state_dict())
