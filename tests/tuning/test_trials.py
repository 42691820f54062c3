"""Scales, orders and rotations that leave a language model's float function alone, and stay only where they help."""

import copy
import itertools
import shutil

import pytest
import safetensors.torch
import torch

import qatkit
from qatkit.run.engine import engine_of
from qatkit.support.collectives import from_all_ranks
from qatkit.support.store import Store
from qatkit.targets import TARGETS
from qatkit.tuning.rounding import judge, trials
from qatkit.tuning.rounding.blockwise import Sharing
from qatkit.tuning.smoothing import places
from qatkit.tuning.smoothing.factors import Step, change_in, changed, state_of
from qatkit.tuning.training.on_disk import DiskOptions
from qatkit.tuning.training.trainer import Trainer
from tests.devices import FIRST, Devices
from tests.families import FAMILIES
from tests.language_models import batches, build, needs_llama_cpp
from tests.support import assert_same_state, snapshot, torchrun

LAYER = "model.layers.0."
OUTPUT, DOWN = f"{LAYER}self_attn.o_proj.weight", f"{LAYER}mlp.down_proj.weight"
ALL = {"values", "order", "stream"}


@pytest.fixture(autouse=True)
def _on_little_text(monkeypatch):
    monkeypatch.setattr(trials, "FEWEST_TOKENS", 0)
    monkeypatch.setattr(trials, "_FEWEST_PER_CHANNEL", 0)


@pytest.fixture
def forced(monkeypatch):
    monkeypatch.setattr(judge.Verdict, "wins", True)


def tuned(model, recipe="q4_0", data=None, **options):
    """Tune the model, which keeps the result in any case, and return the float weights that were rounded."""
    data, scores = data or batches(3), itertools.count()
    tuning = Trainer(qatkit.prepare(model, data[0], recipe, **options), data, steps=0, evaluate=lambda _: next(scores))
    tuning.run()
    return tuning.candidate.rounding.source


def kinds_in(source):
    """Name the changes other than scales. The stream's rotation shows in the embedding."""
    steps = change_in(source.state())
    rotated = {step.name: step.how.shape[1] for step in steps if step.how.dtype == torch.bool}
    stream = {step.how.shape[1] for step in steps if "embed" in step.name}
    found = {
        "order": any(step.how.dtype == torch.int64 for step in steps),
        "stream": bool(stream),
        "values": bool(rotated) and any(s.how.dtype == torch.bool and s.how.shape[1] not in stream for s in steps),
    }
    return {kind for kind, is_there in found.items() if is_there}


@torch.no_grad()
def logits(model):
    ids = torch.randint(20, 600, (4, 48), generator=torch.Generator().manual_seed(1))
    return model(input_ids=ids, use_cache=False).logits.float()


def divergence(model, exact):
    ours, theirs = (logits(each).log_softmax(-1) for each in (model, exact))
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


@torch.no_grad()
def assert_same_function(exact, source, tolerance=1e-4):
    other, source.read = copy.deepcopy(exact), exact.get_parameter  # The tuned model has been written to.
    for name in source.by_tensor:
        other.get_parameter(name).copy_(source(name))
    assert (logits(other) - logits(exact)).norm() < tolerance * logits(exact).norm()


@pytest.mark.parametrize("size", [1, 8, 7, 192])
def test_a_rotation_keeps_lengths_and_spreads_each_channel(size):
    how = torch.tensor([[True], [False]]).expand(2, size)
    matrix = changed(torch.eye(2 * size), 1, [how])
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(2 * size))
    assert matrix[:size].abs().max() <= 1.001 * (2 / size) ** 0.5 and matrix[size:, size:].equal(torch.eye(size))


def test_steps_keep_their_order_in_a_file():
    change = [Step("a/b", 1, torch.full((2,), float(n))) for n in range(12)]
    found = change_in(safetensors.torch.load(safetensors.torch.save(state_of(change))))
    assert [(name, axis, how[0]) for name, axis, how in found] == [("a/b", 1, n) for n in range(12)]


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("llama", {"values", "order"}),  # Its head is tied.
        ("llama_biases", ALL),
        ("phi3", ALL),
        ("gpt2", {"values", "order"}),
    ],
)
@needs_llama_cpp
def test_forced_changes_leave_the_function_and_reach_the_file(name, kinds, forced, tmp_path):
    model, tokenizer = build(name, num_hidden_layers=1)
    exact, data = copy.deepcopy(model), batches(3)
    source = tuned(model, "q8_0", data)
    assert kinds_in(source) == kinds
    assert_same_function(exact, source)
    assert divergence(model, exact) < 1e-3
    assert not any(exact.get_parameter(n).equal(model.get_parameter(n)) for n in source.by_tensor)
    assert qatkit.export(model, data[0], tmp_path / "model.gguf", tokenizer=tokenizer).verified


FOUND = {
    "values order stream": ("llama", "mistral", "ministral3", "phi3"),
    "values": ("qwen3_moe", "mixtral", "gpt_oss", "granite_moe"),
    "order": ("qwen3_next", "qwen3_5_text", "qwen3_5", "gemma4_text", "gemma4"),
    "stream": ("mamba2",),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "bert"])
def test_each_family_computes_the_same_with_all_changes_forced(name, forced, tmp_path, monkeypatch):
    anything = {"layer_formats": lambda root, **_: lambda node, format, _: format, "name": "anything"}
    monkeypatch.setitem(TARGETS, "anything", type(TARGETS["llama.cpp"])(**vars(TARGETS["llama.cpp"]) | anything))
    exact = FAMILIES[name](tmp_path)
    source = tuned(copy.deepcopy(exact), "q8_0", batches(2, rows=1), target="anything")
    assert_same_function(exact, source)
    assert kinds_in(source) == set(next((kinds for kinds, own in FOUND.items() if name in own), "values order").split())


def test_residual_multipliers_and_a_float_embedding_follow_in_16_bits(forced, tmp_path):
    exact = FAMILIES["granite"](tmp_path, num_hidden_layers=1, tie_word_embeddings=False, dtype=torch.bfloat16)
    model = copy.deepcopy(exact)
    source = tuned(model, "w8a8", target="vllm")
    assert kinds_in(source) == ALL and model.model.norm.weight.eq(1).all()
    assert_same_function(exact.float(), source, tolerance=2**-7)
    assert divergence(model.float(), exact) < 0.02


@pytest.mark.parametrize("obstacle", ["frozen", "pruned", "skipped", "idle", "drafts", "no gain"])
@torch.no_grad()
def test_the_stream_is_left_alone_if_anything_could_not_follow(obstacle, forced):
    model, data = build("llama3", num_hidden_layers=1)[0], batches(2)
    if obstacle == "idle":
        model.model.projector = torch.nn.Linear(8, 64)
    model.config.num_nextn_predict_layers = int(obstacle == "drafts")
    model.model.norm.weight[0] *= obstacle != "no gain"
    model.get_parameter(DOWN).requires_grad_(obstacle != "frozen")
    qatkit.prepare(model, data[0], "q4_0", skip=["*down_proj"] * (obstacle == "skipped"))
    tuning = Trainer(model, data, steps=0)
    if obstacle == "pruned":
        tuning.candidate.pruned[model.get_parameter(DOWN)] = torch.rand(64, 128) < 0.1
    tuning.run()
    assert kinds_in(tuning.candidate.rounding.source) == {"values"} | (
        {"order"} if obstacle in ("idle", "drafts", "no gain") else set()
    )


def test_a_false_place_fails_the_float_run(forced, monkeypatch):
    for method in ("ordered", "rotated"):
        whole = getattr(places.Place, method)
        monkeypatch.setattr(places.Place, method, lambda self, how, whole=whole: whole(self, how)[:-1])
    exact = build("llama3", num_hidden_layers=1)[0]
    source = tuned(copy.deepcopy(exact))
    assert not kinds_in(source)
    assert_same_function(exact, source)


@torch.no_grad()
def test_values_that_are_clamped_are_not_rotated_though_the_clamp_is_idle(forced):
    model = build(num_hidden_layers=1)[0]
    model.model.layers[0].self_attn.v_proj.register_forward_hook(lambda layer, x, y: y.clamp(-100, 100))
    with engine_of(qatkit.prepare(model, batches(1)[0], "q4_0")).running(None):
        found = places.Places(model, {p: name for name, p in model.named_parameters()})
    assert {place.kind for place in found.local} == {"pair", "neurons"}


def _spikes(weight):
    """A few large weights in each row set the scales of their blocks."""
    weight.mul_(1 + 12 * (torch.rand_like(weight) < 1 / 32))


def _on_the_grid(weight):
    """Such weights are rounded without any error, unless they change."""
    levels = torch.randint(-7, 8, weight.shape)
    levels[:, ::32] = -8
    weight.copy_(levels / 32)


def _loud_neurons(model):
    """One in each block of the weights that read them."""
    model.get_parameter(DOWN)[:, ::32] *= 30
    model.get_parameter(DOWN.replace("down", "gate_up"))[128::32] *= 2.5


@pytest.mark.parametrize(
    ("kind", "layers", "plant"),
    [
        ("values", "*o_proj", lambda model: _spikes(model.get_parameter(OUTPUT))),
        ("order", "*down_proj", _loud_neurons),
        ("stream", "*", lambda model: [_spikes(p) for p in model.parameters() if p.dim() == 2]),
    ],
    ids=["values", "order", "stream"],
)
def test_a_change_that_helps_is_kept(kind, layers, plant, monkeypatch):
    exact, data = build("phi3", num_hidden_layers=1)[0], batches(6, rows=8)
    with torch.no_grad():
        plant(exact)
    model, without = copy.deepcopy(exact), copy.deepcopy(exact)
    rules = [qatkit.Rule(layers, weight=qatkit.Format(type="q4_0"))]
    assert kind in kinds_in(tuned(model, "q8_0", data, rules=rules))
    monkeypatch.setattr(trials, "FEWEST_TOKENS", 10**6)
    assert not kinds_in(tuned(without, "q8_0", data, rules=rules))
    assert divergence(model, exact) < 0.9 * divergence(without, exact)


def test_changes_that_hurt_are_dropped_and_so_is_smoothing():
    model = build("llama3", num_hidden_layers=1)[0]
    with torch.no_grad():
        for weight in (p for p in model.parameters() if p.dim() == 2):
            _on_the_grid(weight)
    source = tuned(model, data=batches(4, rows=8), rules=[qatkit.Rule("*", weight=qatkit.Format(type="q4_0"))])
    assert source.by_tensor and OUTPUT not in source.by_tensor and "lm_head.weight" not in source.by_tensor
    for step in change_in(source.state()):
        torch.testing.assert_close(step.how, torch.ones(len(step.how)))


def test_an_outlier_before_an_untied_head_is_smoothed():
    model = build("llama3", num_hidden_layers=1)[0]
    with torch.no_grad():
        model.model.norm.weight[::32] *= 64
        model.lm_head.weight[:, ::32] /= 64
    model.model.embed_tokens.requires_grad_(False)  # This rules out a rotation.
    before = model.model.norm.weight[0].item()
    tuned(model, data=batches(4, rows=8))
    assert model.model.norm.weight[0] < before / 4


@pytest.mark.slow
def test_a_run_resumes_to_the_same_bits_wherever_it_was_killed(forced, tmp_path, monkeypatch):
    data, put, folders = batches(3), Store.put, []

    def tuning(folder):
        model = qatkit.prepare(build("llama_biases")[0], data[0], "q4_0")
        return Trainer(model, data, steps=0, on_disk=DiskOptions(store=Store(folder)))

    def put_and_copy(store, name, tensors):
        put(store, name, tensors)
        if store.folder == tmp_path / "whole" and name.startswith(("changes", "gradients")):
            folders.append(shutil.copytree(store.folder, tmp_path / str(len(folders))))

    monkeypatch.setattr(Store, "put", put_and_copy)
    (whole := tuning(tmp_path / "whole")).run()
    assert len(folders) == 7  # The stream, each block and the head; and the gradients before and after each block.
    for folder in (*folders, tmp_path / "whole"):
        (resumed := tuning(folder)).run()
        assert_same_state(resumed.engine.root, snapshot(whole.engine.root))


def test_a_later_recipe_takes_the_changes_of_the_first(forced, monkeypatch):
    exact, data, options = build("llama3", num_hidden_layers=1)[0], batches(3), DiskOptions(store=Store())
    first, second = (qatkit.prepare(copy.deepcopy(exact), data[0], recipe) for recipe in ("q4_0", "q8_0"))
    sources = []
    for model in (first, second):
        sharing = options._replace(store=Store(), sharing=Sharing(options.store))
        (tuning := Trainer(model, data, steps=0, on_disk=sharing)).run()
        sources.append(tuning.candidate.rounding.source.state())
        monkeypatch.setattr(judge.Verdict, "wins", False)
    torch.testing.assert_close(*sources, rtol=0, atol=0)
    assert divergence(second, exact) < 1e-3


def test_the_trials_run_on_another_device(forced, monkeypatch):
    tensor, data = torch.tensor, batches(2)
    monkeypatch.setattr(torch, "tensor", lambda data, device="cpu", **options: tensor(data, **options).to(device))
    exact = build("llama_biases", num_hidden_layers=1)[0]
    model = qatkit.prepare(copy.deepcopy(exact), data[0], "q8_0")
    qatkit.quantizers(model)
    with Devices():
        (tuning := Trainer(model, data, steps=0, on_disk=DiskOptions(FIRST))).run()
        assert kinds_in(tuning.candidate.rounding.source) == ALL
    assert tuning.candidate.losses["rounded"] < 1e-3


def _as_one_of_two_ranks():
    torch.distributed.init_process_group("gloo")
    trials.FEWEST_TOKENS, trials._FEWEST_PER_CHANNEL, judge.Verdict.wins = 0, 0, True
    exact = build("llama_biases")[0]
    torch.manual_seed(torch.distributed.get_rank())
    source = tuned(model := copy.deepcopy(exact), "q8_0")
    torch.testing.assert_close(*from_all_ranks(source.state()), rtol=0, atol=0)
    assert kinds_in(source) == ALL and divergence(model, exact) < 1e-3


@pytest.mark.slow
def test_ranks_divide_the_trials_and_end_with_the_same_changes():
    done = torchrun(2, "-m", "tests.tuning.test_trials")
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    _as_one_of_two_ranks()
