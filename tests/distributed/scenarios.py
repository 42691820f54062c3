"""What each rank runs under torchrun. It notes each scenario's outcome, for ``test_ranks`` to read."""

import contextlib
import copy
import json
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import qatkit
from qatkit import Format, Recipe
from qatkit.support.sharding import whole
from qatkit.tuning.calibration import METHODS
from tests.support import ConvNet, images, run_file, scales, snr

SCENARIOS = {}
BLOCKS = Recipe(weight=Format(bits=4, block_size=16, symmetric=False), activation=None)
TOKENS = Recipe(activation=Format(granularity="token"))


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.up, self.down, self.head = (
            nn.Embedding(20, 16),
            nn.Linear(16, 40),
            nn.Linear(40, 16),
            nn.Linear(16, 3),
        )

    def forward(self, ids):
        x = self.embed(ids)
        return self.head(x + self.down(torch.relu(self.up(x))))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(8, 4) for _ in range(2))

    def forward(self, x, chosen=(0, 1)):
        return sum(self.experts[index](x) for index in chosen)


@contextlib.contextmanager
def alone():
    """Act as one process."""
    with mock.patch.object(dist, "is_initialized", lambda: False):
        yield


@contextlib.contextmanager
def counting_collectives():
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as counter:
        yield counter


def shares(draw):
    """Return all ranks' data together, and this rank's part of it."""
    parts = [draw(rank) for rank in range(dist.get_world_size())]
    return torch.cat(parts), parts[dist.get_rank()]


def ids(_=None):
    return torch.randint(20, (4, 6))


def prepared(kind, example, recipe):
    """Return a prepared model and its twin, calibrated alike."""
    model = qatkit.prepare(kind(), example, recipe)
    with alone():
        qatkit.calibrate(model, [example])
    return model, copy.deepcopy(model)


def step(model, x, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.05, foreach=False)
    model(x).float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def assert_alike(values):
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, values)
    assert_close(values, gathered[0], rtol=0, atol=0)


def full_state(model):
    return {key: whole(tensor) for key, tensor in model.state_dict().items()}


def sharded(model, **options):
    mesh = options.pop("mesh", None) or init_device_mesh("cpu", (dist.get_world_size(),))
    for child in model.children():
        if isinstance(child, nn.Linear | nn.Conv2d | nn.BatchNorm2d):
            fully_shard(child, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def split(model, mesh=None, *, local=True):
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate()),
        "up": ColwiseParallel(use_local_output=local),
        "down": RowwiseParallel(),
    }
    return parallelize_module(model, mesh or init_device_mesh("cpu", (dist.get_world_size(),)), plan)


@scenario
def calibration_equals_one_process(_):
    everything, own = shares(lambda rank: images() * (1 + rank))
    model = qatkit.prepare(ConvNet(), own)
    for method in METHODS:
        qatkit.calibrate(model, [own], method=method)
        found = scales(model)
        with alone():
            qatkit.calibrate(model, everything.split(4), method=method)
        assert_close(found, scales(model), rtol=0, atol=0)


@scenario
def ranks_keep_the_calibrated_ranges_and_follow_growth_alike(_):
    batches = [shares(lambda rank: torch.randn(64, 8) ** 3)[1] for _ in range(6)]
    model = qatkit.prepare(nn.Linear(8, 4), batches[0], Recipe(activation=Format(bits=4, decay=0.5)))
    qatkit.calibrate(model, batches)
    (quantizer,) = (q for q in qatkit.quantizers(model).values() if q.role == "activation")
    before, wrapped = quantizer.scale, DistributedDataParallel(model)
    for gain, least, most in ((1, 1, 1), (10, 7, 25)):
        for x in batches:
            wrapped(gain * x).sum().backward()
        assert least <= quantizer.scale / before <= most
        assert_alike(model.state_dict())


@scenario
def ddp_trains_as_one_process_with_one_collective_per_step(_):
    for recipe in ("int8", "w4a4"):
        model, twin = prepared(Mlp, ids(), recipe)
        wrapped = DistributedDataParallel(model)
        for _ in range(3):
            everything, own = shares(ids)
            with counting_collectives() as counter:
                step(wrapped, own)
            assert counter.call_count == 1
            with alone():
                step(twin, everything)
        assert_alike(scales(model))
        assert_close(model.state_dict(), twin.state_dict())


@scenario
def an_expert_that_one_rank_never_runs(_):
    for recipe in ("int8", "w4a4"):
        model = qatkit.prepare(
            Experts(), torch.randn(2, 8), recipe, rules=[qatkit.Rule("*", weight=Format(bits=4, range="learned"))]
        )
        wrapped, chosen = DistributedDataParallel(model, find_unused_parameters=True), (min(dist.get_rank(), 1),)
        for _ in range(3):
            x = shares(lambda rank: torch.randn(8, 8) * (1 + rank))[1]
            wrapped(x, chosen).square().mean().backward()
            assert_alike(scales(model))
        with qatkit.disabled(model):
            expected = model(x)
        assert snr(expected, model.eval()(x)) > 10
        qatkit.calibrate(model, [x] * bool(dist.get_rank()))
        assert_alike(scales(model))


@scenario
def fsdp_trains_as_one_process(_):
    for recipe in ("int8", "w4a4", BLOCKS):
        model, twin = prepared(Mlp, ids(), recipe)
        sharded(model)
        for _ in range(3):
            everything, own = shares(ids)
            step(model, own)
            with alone():
                step(twin, everything)
        assert_close(full_state(model), twin.state_dict())
        assert_close(scales(model), scales(twin))


@scenario
def fsdp_takes_a_sequential_model_with_batch_norm_in_bfloat16(_):
    def kind():
        return nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1)
        )

    model = qatkit.prepare(kind(), images(), "w4a4")
    for name in ("running_mean", "running_var"):  # FSDP casts no buffers, and the CPU's batch norm needs one type.
        setattr(model[1], name, getattr(model[1], name).bfloat16())
    sharded(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    own = shares(lambda rank: images() * (1 + rank))[1]
    qatkit.calibrate(model, [own])
    with torch.no_grad():
        assert model.eval()(own).isfinite().all()
    before = scales(model.train())
    for _ in range(2):
        step(model, own)
    assert_alike(scales(model))
    assert all(scale.dtype == torch.float32 and not scale.equal(before[name]) for name, scale in scales(model).items())


@scenario
def tensor_parallelism_trains_as_one_process(_):
    learned_weights = Recipe(weight=Format(bits=4, range="learned"))
    for recipe, local in (("int8", True), (learned_weights, True), ("w4a4", False), (BLOCKS, True), (TOKENS, True)):
        x = ids()
        # In float32, the order in which ranks add up could tip a value over a tie.
        model, twin = prepared(lambda: Mlp().double(), x, recipe)
        split(model, local=local)
        qatkit.calibrate(model, [x])
        assert_close(scales(model), scales(twin))
        for _ in range(3):
            x = ids()
            with counting_collectives() as counter:
                step(model, x)
            with alone():
                step(twin, x)
        assert recipe != "int8" or counter.call_count == 2  # The weights' extremes, and the activations'.
        assert_close(full_state(model), twin.state_dict())


@scenario
def tensor_parallelism_within_fsdp_keeps_learned_steps_alike(_):
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("data", "tensor"))
    for recipe in ("int8", "w4a4"):
        model, twin = prepared(Mlp, ids(), recipe)
        sharded(split(model, mesh["tensor"]), mesh=mesh["data"])
        x = ids()
        with alone():
            expected = twin(x)
        assert_close(model(x), expected)
        for _ in range(2):
            step(model, [ids(), ids()][mesh["data"].get_local_rank()])
        assert_alike(scales(model))


@scenario
def finetuning_keeps_the_ranks_alike(_):
    for wrap in (DistributedDataParallel, sharded):
        model, unseen = Mlp().eval(), ids()
        expected, own = model(unseen), [shares(ids)[1] for _ in range(6)]
        wrapped = wrap(qatkit.prepare(model, unseen, "w4a4"))
        qatkit.calibrate(wrapped, own)
        with torch.no_grad():
            before = snr(expected, model(unseen))
            qatkit.finetune(wrapped, own, steps=16)
            assert snr(expected, model(unseen)) > before
        assert_alike(full_state(model))


@scenario
def a_sharded_run_resumes_on_another_number_of_ranks(folder):
    """The first run saves. The second resumes, in both ways, and exports."""
    model = sharded(qatkit.prepare(Mlp(), x := ids(), "w4a4"))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    if not (folder / "model.safetensors").exists():
        for _ in range(2):
            step(model, shares(ids)[1], optimizer)
        dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder / "dcp")
        qatkit.save(model, folder / "model.safetensors")
        assert_close(qatkit.load(Mlp(), folder / "model.safetensors").state_dict(), full_state(model), rtol=0, atol=0)
        return
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder / "dcp")
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    other = sharded(qatkit.load(Mlp(), folder / "model.safetensors"))
    assert_close(full_state(model), full_state(other), rtol=0, atol=0)
    step(model, shares(ids)[1], optimizer)
    assert all(int(entry["step"]) == 3 for entry in optimizer.state.values())
    path = qatkit.export(model, x, folder / "model.onnx").path
    assert snr(model.eval()(x), run_file(path, ids=x)[0]) > 40


def main(folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=timedelta(seconds=90))
    outcomes = {}
    for name, function in SCENARIOS.items():
        torch.manual_seed(0)
        try:
            function(folder)
            outcomes[name] = "passed"
        except Exception:
            outcomes[name] = traceback.format_exc()
        (folder / f"{dist.get_world_size()}-{dist.get_rank()}.json").write_text(json.dumps(outcomes))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
