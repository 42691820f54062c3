"""The text that a language model writes for its own tuning."""

import copy

import pytest
import torch

import qatkit
from qatkit import QuantizationError
from qatkit.models.pretrained import cache_keyword
from qatkit.support import scratch
from qatkit.tuning import generation
from qatkit.tuning.generation import cache, placement, weights
from tests.devices import CPU, FIRST, Devices, Remote
from tests.families import FAMILIES
from tests.language_models import always_says, batches, build, tokenizer
from tests.support import assert_same_state, snapshot


class Crossings(Devices):
    """Counts the bytes that go from the CPU to a device."""

    sent = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if isinstance(result, Remote) and func in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default):
            source = args[func is torch.ops.aten.copy_.default]
            self.sent += 0 if isinstance(source, Remote) else source.nbytes
        return result


@pytest.fixture(autouse=True)
def _without_kernels_for_16_bits(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    tensor = torch.tensor
    monkeypatch.setattr(torch, "tensor", lambda data, device=CPU, **options: tensor(data, **options).to(device))


def rows(made):
    return [row for batch in made for row in batch["input_ids"].tolist()]


@torch.no_grad()
def stepped(model, plan, ids):
    """Return the last logits, from one token at a time."""
    states = {cache_keyword(model): cache.new_cache(model.config, ids.shape[1])}
    with placement.placed(model, plan):
        return [model(input_ids=x.to(plan.device), use_cache=True, **states).logits for x in ids.split(1, 1)][-1].cpu()


def error(found, wanted):
    return float(((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median())


def test_the_text_is_the_float_models_and_repeats_by_seed():
    model, words = build()
    exact = copy.deepcopy(model.bfloat16()).float()
    qatkit.prepare(model, batches(1)[0], "q4_0")
    state, before = torch.get_rng_state(), snapshot(model)
    made = rows(qatkit.generate_batches(model.train(), words, tokens=200))
    assert model.training and torch.equal(state, torch.get_rng_state())
    assert_same_state(model, before)
    assert 200 <= sum(map(len, made)) < 250 and words.decode(made[1]).startswith("<|user|>user:")
    assert rows(qatkit.generate_batches(exact, words, tokens=200)) == made
    assert rows(qatkit.generate_batches(exact, words, tokens=200, seed=1)) != made


@pytest.mark.parametrize("tokens", [1, 4096, 9216, 18_432, 65_536])
def test_long_rows_are_neither_held_out_nor_last(tokens):
    shapes = generation.batch_shapes(build(max_position_embeddings=4096)[0], tokens)
    sizes = [count * length for count, length in shapes]
    assert sum(sizes[:-1]) < tokens <= sum(sizes) and max(sizes[::9] + sizes[-6:]) <= 512
    assert (0.2 < sizes.count(2048) * 2048 / tokens < 0.4) == (tokens > 8000)


def test_shapes_keep_to_the_length_and_to_the_models_limit():
    model = build(max_position_embeddings=1000)[0]
    assert set(generation.batch_shapes(model, 20_000)) == {(1, 512), (1, 1000)}
    assert generation.batch_shapes(model, 1000, 300) == [(2, 300)] * 2
    assert generation.batch_shapes(model, 1, 5000) == [(2, 1000)]


def test_the_effort_sets_the_tokens_and_bad_arguments_are_refused(monkeypatch):
    model, words = build()
    for options, message in [({"effort": "x"}, "effort"), ({"tokens": 0}, "tokens"), ({"length": 1}, "length")]:
        with pytest.raises(QuantizationError, match=message):
            qatkit.generate_batches(model, words, **options)
    with pytest.raises(QuantizationError, match="causal language model"):
        qatkit.generate_batches(torch.nn.Linear(2, 2), words)
    monkeypatch.setattr(generation, "generated", lambda model, words, tokens, *_: tokens)
    assert qatkit.generate_batches(model, words, effort="quick") < qatkit.generate_batches(model, words)


def test_passages_are_packed_into_chats_and_documents_in_rounds(monkeypatch):
    monkeypatch.setattr(placement, "_PASSAGES", (64,))
    monkeypatch.setattr(placement, "_FEW_ROWS", 5)
    monkeypatch.setattr(placement, "_MANY_ROWS", 5)
    model, words = build(num_hidden_layers=1)
    made = rows(qatkit.generate_batches(model, words, tokens=600, length=127))
    assert list(map(len, made)) == [127] * 6
    for index, row in enumerate(made):
        if index % 4 == 1:
            assert words.decode(row[64:]).startswith("</s><|user|>user:") and words.bos_token_id not in row
        else:
            assert row[0] == row[64] == words.bos_token_id


def test_a_passage_that_ends_starts_anew():
    model, words = build(tie_word_embeddings=False, num_hidden_layers=1)
    document, chat = rows(qatkit.generate_batches(always_says(model, words.eos_token_id), words, tokens=1, length=100))
    assert document.count(words.bos_token_id) > 2 and words.eos_token_id not in document
    assert words.decode(chat).count("<|user|>user:") > 1 and "</s></s>" not in words.decode(chat)


def test_nan_is_an_error_that_leaves_the_model_as_it_was():
    model, words = build()
    model.bfloat16().model.norm.weight.data[0] = torch.nan
    parameters = list(map(id, model.parameters()))
    with pytest.raises(QuantizationError, match="NaN"):
        qatkit.generate_batches(model, words, tokens=1)
    assert list(map(id, model.parameters())) == parameters


@pytest.mark.parametrize("bits", [8, 4])
def test_rounding_is_to_the_nearest_level_tile_by_tile(bits, monkeypatch):
    monkeypatch.setattr(weights, "DEVICE_TILE", 3000)
    stack = torch.randn(3, 20, 64).index_fill(1, torch.tensor([0]), 0)
    rounded = weights.PackedWeight.of(stack, bits, CPU)
    errors = (rounded.floats() - stack).abs().view(3, 20, 2, 32) / rounded.scales.abs().clamp_min(1e-9)
    assert rounded.values.nbytes == stack.numel() * bits // 8 and errors.max() <= 1 and errors.mean() < 0.27
    assert torch.equal(rounded[1].floats(), rounded.floats()[1])


@pytest.mark.parametrize(
    ("share", "bits", "spills", "most_error"),
    [(2, set(), False, 1e-4), (0.6, {8}, False, 0.03), (0.28, {4}, False, 0.5), (0.14, {4}, True, 0.5)],
)
@pytest.mark.slow
def test_each_weight_crosses_once_at_most(share, bits, spills, most_error, monkeypatch):
    model, words = build(width=256, tie_word_embeddings=False)
    size, ids = sum(weight.nbytes for weight in placement.layer_weights(model)), batches(1, 2, 3)[0]["input_ids"]
    monkeypatch.setattr(placement, "free_bytes", lambda device: share * size)
    monkeypatch.setattr(placement, "DEVICE_TILE", 1024)
    plan, wanted = placement.plan_for(model, [5, 5], FIRST), model(input_ids=ids).logits[:, -1:].detach()
    assert set(plan.bits.values()) == bits and bool(plan.on_cpu) == spills and plan.rows == 2
    with Crossings() as crossings:
        generation.generated(model, words, 1, 0, FIRST, 5)
    there = size - sum(weight.nbytes for weight in plan.on_cpu)
    assert there <= crossings.sent < there + 0.08 * size
    with Devices():
        assert error(stepped(model, plan, ids), wanted) < most_error
        assert generation.estimate(model, 1, FIRST, 5).disk == 0
    assert all(type(parameter) is torch.nn.Parameter and parameter.is_cpu for parameter in model.parameters())


def test_a_cache_that_does_not_fit_takes_rounds_and_a_full_device_is_left_alone(monkeypatch):
    model = build()[0]
    monkeypatch.setattr(placement, "free_bytes", lambda device: 12_000_000)
    plan = placement.plan_for(model, [512] * 128, FIRST)
    needed = plan.rows * cache.cache_size(model.config).bytes_for(plan.passage, torch.float32)
    assert not plan.bits and plan.count * plan.passage == 65_536 and 6e6 < needed < 11e6
    monkeypatch.setattr(placement, "free_bytes", lambda device: 1000)
    assert placement.plan_for(model, [512], FIRST).device == CPU


_USUAL = ("qwen3_next", "gemma4")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in _USUAL else pytest.mark.slow) for name in FAMILIES if name != "bert"],
)
def test_each_family_computes_the_same_wherever_its_weights_are(name, tmp_path):
    model, ids = FAMILIES[name](tmp_path, dtype=torch.bfloat16), torch.randint(20, 600, (5, 2))
    exact = copy.deepcopy(model).float()
    wanted = exact(input_ids=ids, use_cache=False).logits[:, -1:].detach()
    assert error(stepped(model, placement.plan_for(model, [4], CPU), ids), wanted) < 1e-3
    matrices = [w for w in placement.layer_weights(exact) if placement.is_matrix(w) and w.shape[-1] % 32 == 0]
    plan = placement.Placement(FIRST, torch.float32, True, dict.fromkeys(matrices[::2], 8), frozenset(matrices[1::2]))
    with Devices():
        assert error(stepped(exact, plan, ids), wanted) < 0.1
    assert generation.estimate(model, 100, CPU).seconds > 0


@pytest.mark.parametrize("name", ["gemma2", "qwen3_5_text"])
@torch.no_grad()
def test_the_cache_is_on_disk_and_as_large_as_estimated(name, tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "SMALLEST", 1)
    model, ids = FAMILIES[name](tmp_path, sliding_window=3), torch.randint(20, 600, (2, 6))
    states = cache.new_cache(model.config, 6)
    for x in ids.split(1, 1):
        logits = model(input_ids=x, use_cache=True, **{cache_keyword(model): states}).logits
    assert error(logits, model(input_ids=ids).logits[:, -1:]) < 1e-4
    held = [x for layer in states.layers for x in getattr(layer, "room", None) or layer.recurrent_states.values()]
    assert all(map(scratch.is_mapped, held))
    assert 1 <= generation.estimate(model, 1, CPU, 6).disk / sum(x.nbytes for x in held) < (1.01, 4)[name != "gemma2"]


@pytest.mark.parametrize("use_dora", [False, True])
def test_a_model_of_16_bits_writes_with_its_adapters(use_dora):
    peft, (model, words) = pytest.importorskip("peft"), build(num_hidden_layers=1)
    plain = rows(qatkit.generate_batches(model.bfloat16(), words, tokens=1, length=32))
    config = peft.LoraConfig(r=16, target_modules=["v_proj"], init_lora_weights=False, use_dora=use_dora)
    assert rows(qatkit.generate_batches(peft.get_peft_model(model, config), words, tokens=1, length=32)) != plain


def test_a_tokenizer_without_a_template_gives_documents():
    model, words = build(num_hidden_layers=1)[0], copy.deepcopy(tokenizer())
    words.chat_template = None
    assert [row[0] for row in rows(qatkit.generate_batches(model, words, tokens=1))] == [words.bos_token_id] * 2
