"""Tuning knows no architecture: experts, state-space layers, vision towers and embedders take the same path."""

import copy
import gc
import itertools
import sys
import weakref

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers.models.llama.modeling_llama import LlamaMLP

import qatkit
from qatkit.recording.inputs import Inputs
from qatkit.run.engine import engine_of
from qatkit.targets import TARGETS
from qatkit.tuning import experts
from qatkit.tuning.experts import ExpertRows
from qatkit.tuning.logits import why_not_blockwise
from qatkit.tuning.smoothing.equalization import smoothing_factors
from qatkit.tuning.training.trainer import Trainer
from qatkit.tuning.walker import Walker
from tests.families import FAMILIES
from tests.language_models import tokenizer

QUICK = ("granite_moe", "mamba2", "qwen3_5")
each_decoder = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in FAMILIES if name != "bert"]
)


@pytest.fixture
def prepare(monkeypatch):
    """Prepare any model for a runtime that takes all of them, and quantizes every layer that it can."""
    anything = {"layer_formats": lambda root, **_: lambda node, format, _: format, "name": "anything"}
    monkeypatch.setitem(TARGETS, "anything", type(TARGETS["llama.cpp"])(**vars(TARGETS["llama.cpp"]) | anything))
    return lambda model, **more: qatkit.prepare(model, batches(1)[0], "q4_0", target="anything", **more)


def batches(count, rows=4):
    """Rows of a few different tokens, so that the inputs of layers are as correlated as in a trained model."""
    return [{"input_ids": torch.randint(20, 36, (rows, 32))} for _ in range(count)]


@torch.no_grad()
def divergence(model, exact, data):
    """The median is taken, since a near tie between two experts may flip."""
    ids = torch.cat([batch["input_ids"] for batch in data])
    ours, theirs = (each(input_ids=ids, use_cache=False).logits.log_softmax(-1) for each in (model, exact))
    return float((theirs.exp() * (theirs - ours)).sum(-1).median())


@each_decoder
@pytest.mark.slow
def test_each_family_writes_text_and_is_tuned_block_by_block(name, prepare, tmp_path):
    exact = FAMILIES[name](tmp_path)
    model, unseen = prepare(copy.deepcopy(exact)), batches(4)
    assert why_not_blockwise(engine_of(model)) is None
    assert not [path for path in qatkit.quantizers(model) if "router" in path or "mlp.gate." in path or "vis" in path]
    assert len(qatkit.generate_batches(model, tokenizer("smollm"), tokens=16, length=8)) == 1
    plain = divergence(model, exact, unseen)
    with torch.no_grad():
        walker, rows = Walker(engine_of(model)), Inputs((), unseen[0])
        smoothed = smoothing_factors(walker, [rows], set(walker.weights.parameters))
        hidden = [walker.run(rows, source) for source in (smoothed, walker.weights.original)]
    assert (hidden[0] - hidden[1]).norm() < 1e-3 * hidden[1].norm()
    tuning = Trainer(model, batches(4, rows=8), steps=1)
    tuning.run()
    assert tuning.candidate.best.stage != "start" and divergence(model, exact, unseen) < 0.9 * plain


@pytest.mark.parametrize("family", ["Bloom", "Falcon"])
def test_blocks_that_return_tuples_are_tuned(family, prepare):
    sizes = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    kind = getattr(transformers, f"{family}ForCausalLM")
    tuning = Trainer(prepare(kind(kind.config_class(**sizes)).eval()), batches(4, rows=8), steps=1)
    tuning.run()
    assert tuning.candidate.losses["rounded"] < 0.9 * tuning.candidate.losses["start"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{"num_kv_shared_layers": 2}, {"attention_k_eq_v": True, "num_global_key_value_heads": 1}], ids=str
)
def test_a_model_whose_layers_differ_in_their_sizes_is_tuned(changes, prepare, tmp_path):
    kinds = ["sliding_attention"] * 2 + ["full_attention", "sliding_attention", "full_attention"]
    exact = FAMILIES["gemma4"](tmp_path, num_hidden_layers=len(kinds), layer_types=kinds, **changes)
    model, unseen = prepare(copy.deepcopy(exact)), batches(2)
    assert qatkit.generate_batches(model, tokenizer("smollm"), tokens=16, length=8)
    plain = divergence(model, exact, unseen)
    qatkit.refine(model, batches(2, rows=8))
    assert divergence(model, exact, unseen) < 0.9 * plain


@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        ("mixtral", "eager"),
        *(pytest.param(name, "batched_mm", marks=pytest.mark.slow) for name in ("gpt_oss", "mixtral")),
        ("gpt_oss", "grouped_mm"),
    ],
)
def test_experts_are_tuned_however_the_model_picks_them(name, implementation, prepare, tmp_path):
    exact, data = FAMILIES[name](tmp_path, num_hidden_layers=1, layer_types=["full_attention"]), batches(3)
    exact.set_experts_implementation(implementation)
    only_experts = [qatkit.Rule(pattern, weight=None) for pattern in ("*_proj", "*embed_tokens", "lm_head")]
    only_experts += [qatkit.Rule("*.experts", weight=qatkit.Format(type="q4_0"))]
    model, unseen = prepare(copy.deepcopy(exact), rules=only_experts), batches(4)
    assert len(qatkit.quantizers(model)) == 2
    plain = divergence(model, exact, unseen)
    qatkit.refine(model, data)
    assert divergence(model, exact, unseen) < 0.4 * plain


def test_tuning_frees_each_blocks_activations_without_the_garbage_collector(prepare, tmp_path):
    model, results, alive = prepare(FAMILIES["granite_moe"](tmp_path)), [], []

    def note(layer, inputs, result):
        alive.append(sum(each() is not None for each in results))
        results.append(weakref.ref(result))

    model.model.layers[1].self_attn.o_proj.register_forward_hook(note)
    gc.disable()
    try:
        qatkit.finetune(model, batches(5), steps=2)
    finally:
        gc.enable()
    assert len(alive) > 10 and max(alive) <= 1


class ListedExperts(torch.nn.Module):
    """Experts as modules in a list, as most models with code of their own have them. The last gets no token."""

    def __init__(self, config, count=4):
        super().__init__()
        self.gate = torch.nn.Linear(config.hidden_size, count - 1)
        self.experts = torch.nn.ModuleList(LlamaMLP(config) for _ in range(count))

    def forward(self, x):
        rows = x.flatten(0, 1)
        shares, picks = self.gate(rows).softmax(1).topk(2)
        result = torch.zeros_like(rows)
        for index in picks.unique().tolist():
            some, place = torch.where(picks == index)
            result = result.index_add(0, some, self.experts[index](rows[some]) * shares[some, place, None])
        return result.view_as(x)


def test_listed_experts_are_tuned_and_one_without_tokens_is_rounded_plainly(prepare, tmp_path):
    exact, unseen = FAMILIES["llama"](tmp_path, num_hidden_layers=1), batches(4)
    exact.model.layers[0].mlp = ListedExperts(exact.config)
    model, name = prepare(copy.deepcopy(exact)), "model.layers.0.mlp.experts.{}.up_proj.weight"

    def errors():
        quantizers, found, wanted = qatkit.quantizers(model), model.state_dict(), exact.state_dict()
        return [(quantizers[n](found[n]) - wanted[n]).norm() for n in map(name.format, (0, 3))]

    plain, before = divergence(model, exact, unseen), errors()
    qatkit.refine(model, batches(4))
    assert divergence(model, exact, unseen) < 0.5 * plain
    assert errors()[0] > 1.02 * before[0] and errors()[1] <= 1.001 * before[1]


@pytest.mark.parametrize("family", ["granite_moe", pytest.param("llama", marks=pytest.mark.slow)])
def test_experts_with_little_data_are_no_worse_on_other_tokens_than_plain_rounding(family, prepare, tmp_path):
    sizes = {"vocab_size": 2000, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1}
    exact = FAMILIES[family](tmp_path, num_local_experts=32, num_experts_per_tok=4, tie_word_embeddings=False, **sizes)
    if family == "llama":
        exact.model.layers[0].mlp = ListedExperts(exact.config, 32)
    model = prepare(copy.deepcopy(exact), skip=["*attn", "*embed_tokens", "lm_head"])
    *data, unseen = ({"input_ids": torch.randint(20, 2000, (rows, 32))} for rows in (4, 4, 32))
    plain, scores = divergence(model, exact, [unseen]), itertools.count()
    qatkit.finetune(model, data, steps=0, evaluate=lambda _: next(scores))  # So that the result is kept in any case.
    assert plain != divergence(model, exact, [unseen]) < 1.03 * plain


def test_the_rows_of_experts_take_bounded_memory_and_a_rare_one_still_gets_its_own(monkeypatch):
    monkeypatch.setattr(experts, "MOST_BYTES", 1)
    gathered = ExpertRows(2, 8, "cpu", 1000)
    for _ in range(10):
        gathered.add(torch.zeros(50, 8), torch.ones(50, dtype=torch.int64))
        gathered.add(torch.randn(50, 8), (torch.arange(50) == 0).long())
    assert [sum(map(len, own)) for own in gathered._rows] == [49, 10]


@pytest.mark.parametrize("adapters_first", [False, True])
def test_lora_on_stacks_is_quantized_and_tuned_as_the_merged_weights(adapters_first, prepare, tmp_path):
    peft, data = pytest.importorskip("peft"), batches(2)
    base, stacks = FAMILIES["mixtral"](tmp_path, num_hidden_layers=1), ["experts.gate_up_proj", "experts.down_proj"]

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(lora_alpha=1, target_modules=[], target_parameters=stacks, init_lora_weights=False)
        return peft.get_peft_model(model, config).eval()

    exact = adapted(copy.deepcopy(base)).merge_and_unload()
    model = prepare(adapted(base)) if adapters_first else adapted(prepare(base))
    logits = model(**data[0]).logits
    torch.testing.assert_close(logits, prepare(copy.deepcopy(exact))(**data[0]).logits)
    logits.sum().backward()
    assert all(p.grad.any() for name, p in model.named_parameters() if ".lora_" in name)
    plain = divergence(model, exact, data)
    qatkit.refine(model, data)
    assert divergence(model, exact, data) < 0.6 * plain


@pytest.mark.parametrize("skip", [(), pytest.param("*embed_tokens_per_layer", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_tuning_never_holds_gemma_4s_table_for_the_layers_in_float32(skip, prepare, tmp_path, monkeypatch):
    exact = FAMILIES["gemma4_text"](tmp_path, vocab_size_per_layer_input=1500, dtype=torch.bfloat16)
    model, data, found = prepare(copy.deepcopy(exact), skip=skip), batches(2), []
    plain, shape = divergence(model, exact, data), model.model.embed_tokens_per_layer.weight.shape
    monkeypatch.setattr(sys.modules["qatkit.quantizers.scale_search"], "_CHUNK", 1 << 19)
    monkeypatch.setattr("qatkit.tuning.training.on_disk._WRITTEN_ROWS", 400)

    class Noting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape == shape and result.dtype == torch.float32:
                found.append(func)
            return result

    with Noting():
        qatkit.finetune(model, data, steps=1)
    assert not found and divergence(model, exact, data) < 0.9 * plain


@pytest.mark.slow
def test_report_and_choose_bits_take_a_hybrid_with_experts(tmp_path):
    FAMILIES["granite_moe_hybrid"](tmp_path)
    model, data = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), batches(2)
    prepared = qatkit.prepare(copy.deepcopy(model), data[0], "q4_0")
    assert any("experts" in layer.name for layer in qatkit.report(prepared, data).layers)
    rules = qatkit.choose_bits(prepared, data, size=2_200_000)
    result = qatkit.export(qatkit.prepare(model, data[0], "q4_0", rules=rules), data[0], tmp_path / "model.gguf")
    assert 2_000_000 < result.size <= 2_200_000


@pytest.mark.parametrize("rows", [0, 1, 3, 20])
@pytest.mark.parametrize("same_inputs", [False, True])
def test_an_expert_with_few_rows_gets_about_the_prior(rows, same_inputs):
    sizes = torch.logspace(-1, 1, 128) if same_inputs else torch.ones(128)
    gathered = ExpertRows(2, 128, "cpu", 4020)
    gathered.add(torch.randn(4000 + rows, 128) * sizes, (torch.arange(4000 + rows) >= 4000).long())
    common, rare = (h / h.trace() / (sizes * sizes[:, None]) for h in gathered.hessians(same_inputs=same_inputs))
    assert (rare - common).norm() < 0.4 * common.norm()


def test_an_expert_with_many_rows_keeps_its_own_correlations():
    gathered, mixing = ExpertRows(1, 32, "cpu", 2000), torch.randn(4, 32)
    gathered.add(torch.randn(2000, 4) @ mixing, None)
    wanted = mixing.T @ mixing
    found = next(gathered.hessians(same_inputs=False))
    assert (found / found.norm() - wanted / wanted.norm()).norm() < 0.1


@pytest.mark.parametrize("kind", ["BertModel", "BertForSequenceClassification", "Qwen3Model"])
@pytest.mark.slow
def test_an_embedder_is_tuned_on_its_hidden_states(kind, prepare, tmp_path):
    FAMILIES["qwen3" if "Qwen" in kind else "bert"](tmp_path)
    exact, unseen = getattr(transformers, kind).from_pretrained(tmp_path).eval(), batches(1, rows=8)[0]
    model = prepare(copy.deepcopy(exact))

    def error():
        return float((model.base_model(**unseen)[0] - exact.base_model(**unseen)[0]).detach().norm())

    plain = error()
    qatkit.finetune(model, batches(4, rows=8), steps=2)
    assert error() < 0.9 * plain
