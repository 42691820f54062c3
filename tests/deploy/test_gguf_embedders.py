"""Embedders and rerankers as GGUF files, in llama-embedding against transformers."""

import json
import subprocess
import warnings

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import qatkit
from qatkit import QuantizationError
from qatkit.deploy.runtimes import llama_cpp
from qatkit.targets.gguf import pooling
from tests import language_models
from tests.deploy.test_gguf_tokenizers import word_piece, xlm_r
from tests.families import FAMILIES
from tests.language_models import needs_llama_cpp, tokenizers, transformers

gguf = pytest.importorskip("gguf")
pytestmark = [needs_llama_cpp, pytest.mark.filterwarnings("ignore:llama.cpp gives other token ids.*on Korean")]
slow = pytest.mark.slow
TEXTS = ["The keeper wrote down the weather.", "In winter the boat came once a month, with flour and oil."]


def with_end():
    """Like Qwen3-Embedding's, it appends a token that is not its eos_token."""
    tokenizer = language_models.tokenizer("qwen2")
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <s>", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=tokenizer.eos_token)


def roberta():
    backend = transformers.RobertaTokenizer().backend_tokenizer
    options = {"initial_alphabet": tokenizers.pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    backend.train_from_iterator(TEXTS, tokenizers.trainers.BpeTrainer(special_tokens=special, **options))
    model = json.loads(backend.to_str())["model"]
    return transformers.RobertaTokenizer(model["vocab"], [tuple(merge) for merge in model["merges"]])


TOKENIZERS = {"Bert": word_piece, "Roberta": roberta, "XLMRoberta": xlm_r}


def saved(folder, family, head="Model", *, dtype=torch.float32, **changes):
    """Return a model from a folder with its tokenizer."""
    tokenizer, kind = TOKENIZERS.get(family, with_end)(), getattr(transformers, family + head)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": len(tokenizer) + 3, "max_position_embeddings": 66, "initializer_range": 0.06}
    sizes |= {} if family in TOKENIZERS else {"num_key_value_heads": 2, "head_dim": 64}
    torch.manual_seed(0)
    model = kind(kind.config_class(**sizes | changes))
    for vector in (parameter for parameter in model.parameters() if parameter.dim() == 1):
        vector.data += 0.1 * torch.randn_like(vector)
    for part in (model.to(dtype), tokenizer):
        part.save_pretrained(folder)
    return kind.from_pretrained(folder), tokenizer


def list_modules(folder, *, dense=False, **settings):
    steps = {"": "Transformer", "1_Pooling": "Pooling"} | ({"2_Dense": "Dense"} if dense else {})
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in steps.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    for path, config in (("1_Pooling", settings), ("2_Dense", {"in_features": 256, "out_features": 8, "bias": False})):
        (folder / path).mkdir()
        (folder / path / "config.json").write_text(json.dumps(config))
    save_file({"linear.weight": torch.randn(8, 256) / 16}, folder / "2_Dense" / "model.safetensors")


def exported(model, tokenizer, recipe, path):
    example = tokenizer(TEXTS[0], return_tensors="pt")
    result = qatkit.export(qatkit.prepare(model, example, recipe), example, path)
    assert result.verified and result.snr > 25 and "predicts as the quantized model" in str(result)
    return result


@pytest.mark.parametrize(
    ("family", "mode", "recipe", "dtype"),
    [
        ("Bert", None, "q8_0", torch.float32),
        pytest.param("Bert", "cls", "q4_k_m", torch.bfloat16, marks=slow),
        pytest.param("Roberta", "mean", "f16", torch.float32, marks=slow),
        pytest.param("XLMRoberta", "cls", "q8_0", torch.float16, marks=slow),
        pytest.param("Qwen3", "lasttoken", "q8_0", torch.bfloat16, marks=slow),
        pytest.param("Qwen2", "lasttoken", "bf16", torch.float32, marks=slow),
        pytest.param("Llama", "mean", "q6_k", torch.float32, marks=slow),
        pytest.param("Mistral", "lasttoken", "q8_0", torch.float32, marks=slow),
    ],
)
def test_an_embedder_pools_as_its_folder_says(family, mode, recipe, dtype, tmp_path):
    model, tokenizer = saved(tmp_path, family, dtype=dtype)
    if mode:
        list_modules(tmp_path, pooling_mode=mode)
    with torch.no_grad():
        tokens = [model(**tokenizer(text, return_tensors="pt"))[0][0].float() for text in TEXTS]
    wanted = torch.stack([{"cls": x[0], "lasttoken": x[-1]}.get(mode, x.mean(0)) for x in tokens])
    path = exported(model, tokenizer, recipe, tmp_path / "x.gguf").path
    least = 0.97 if recipe == "q4_k_m" else 0.995
    assert F.cosine_similarity(llama_cpp.pooled(path, TEXTS, 64), wanted).min() > least
    assert not [key for key in gguf.GGUFReader(path).fields if "sampling" in key or "chat_template" in key]
    lines = (tmp_path / "x.gguf.Modelfile").read_text().splitlines()
    assert [line for line in lines if not line.startswith("#")] == ['FROM "./x.gguf"']


@pytest.mark.parametrize(
    ("family", "labels", "dtype"),
    [
        ("Bert", 1, torch.float32),
        pytest.param("Roberta", 3, torch.float32, marks=slow),
        pytest.param("XLMRoberta", 1, torch.bfloat16, marks=slow),
    ],
)
def test_a_reranker_scores_pairs_with_one_token_type(family, labels, dtype, tmp_path):
    model, tokenizer = saved(tmp_path, family, "ForSequenceClassification", num_labels=labels, dtype=dtype)
    with torch.no_grad():
        wanted = model(torch.tensor([tokenizer(*TEXTS).input_ids])).logits.float()
    with warnings.catch_warnings(record=True) as said:
        warnings.filterwarnings("always", "llama.cpp gives all tokens the first token type")
        path = exported(model, tokenizer, "q8_0", tmp_path / "x.gguf").path
    assert len(said) == (family == "Bert") and not (tmp_path / "x.gguf.Modelfile").exists()
    torch.testing.assert_close(llama_cpp.pooled(path, ["\t".join(TEXTS)], 64), wanted, atol=0.05, rtol=0)


@pytest.mark.parametrize("damaged", ["3.0 3.0 3.5\n4.0 4.5\n", "3.0 3.53.5\n4.0 4.5\n", "3.0 3."])
@pytest.mark.parametrize("before", [0, 1, 2])
def test_results_that_llama_embedding_damages_as_it_exits_are_asked_for_again(damaged, before, tmp_path, monkeypatch):
    runs = []

    def run(name, *arguments):
        lines = arguments[3].read_text().replace("a", "9").splitlines()
        rows = [f"{line}.0 {line}.5\n" for line in lines]
        runs.append("".join(rows if runs else [*rows[:before], damaged]))
        return subprocess.CompletedProcess([], 0, runs[-1])

    monkeypatch.setattr(llama_cpp, "_run", run)
    assert llama_cpp.pooled(tmp_path / "x.gguf", list("1234"), 8).tolist() == [[n, n + 0.5] for n in (1, 2, 3, 4)]
    assert len(runs) == 2


@slow
def test_a_file_with_another_pooling_fails(tmp_path, monkeypatch):
    monkeypatch.setitem(pooling._TYPES, "mean", 2)
    with pytest.raises(qatkit.VerificationError, match="squared distance"):
        exported(*saved(tmp_path, "Bert"), "q8_0", tmp_path / "x.gguf")


@pytest.mark.parametrize(
    ("kind", "changes", "modules", "said"),
    [
        (("Bert", "Model"), {"hidden_act": "relu"}, None, "hidden_act"),
        (("Bert", "Model"), {"position_embedding_type": "relative_key"}, None, "position_embedding_type"),
        (("Bert", "Model"), {}, {"pooling_mode": ["cls", "mean"]}, "cls and mean"),
        (("Bert", "Model"), {}, {"pooling_mode_max_tokens": True}, "pooling is max"),
        (("Bert", "Model"), {}, {"pooling_mode": "mean", "dense": True}, "Dense"),
        (("Bert", "Model"), {}, {"pooling_mode": "mean", "include_prompt": False}, "include_prompt"),
        (("Bert", "ForMaskedLM"), {}, None, "that head"),
        (("Qwen3", "ForSequenceClassification"), {}, None, "that head"),
        (("Olmo2", "Model"), {}, None, "as embedders"),
    ],
)
def test_what_llama_cpp_would_ignore_is_refused(kind, changes, modules, said, tmp_path):
    model, _ = saved(tmp_path, *kind, num_hidden_layers=1, **changes)
    if modules:
        list_modules(tmp_path, **modules)
    with pytest.raises(QuantizationError, match=said):
        qatkit.prepare(model, torch.ones(1, 4, dtype=torch.int64), "q8_0")


@slow
def test_the_family_with_byte_level_tokens(tmp_path):
    FAMILIES["bert"](tmp_path)
    model, tokenizer = (auto.from_pretrained(tmp_path) for auto in (transformers.AutoModel, transformers.AutoTokenizer))
    assert exported(model, tokenizer, "q4_k_m", tmp_path / "x.gguf").same_token_ids
