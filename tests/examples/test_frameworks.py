"""The examples for other libraries' training loops, on tiny models."""

import copy
import runpy
import sys
from pathlib import Path

import onnx
import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

import qatkit
from tests.support import assert_same_state, run_file, snr, torchrun

EXAMPLES = Path(__file__).parents[2] / "examples"
WORDS = ["pad", "good", "bad", "film", "a", "very"]


@pytest.fixture
def example(monkeypatch, tmp_path):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name))

    monkeypatch.chdir(tmp_path)
    return run


def stored(model, folder):
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "pad"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    names = ["input_ids", "attention_mask"]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="pad", model_input_names=names
    ).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_trainer_resumes_bit_for_bit_and_survives_save_pretrained(example, tmp_path):
    config = transformers.DistilBertConfig(vocab_size=6, dim=16, hidden_dim=32, n_layers=1, n_heads=2)
    folder = stored(transformers.DistilBertForSequenceClassification(config), tmp_path / "tiny")
    rows = [f"a {'very ' * (i % 3)}{WORDS[1 + i % 2]} film\t{i % 2}" for i in range(32)]
    (tmp_path / "train.tsv").write_text("\n".join(["sentence\tlabel", *rows]))
    arguments = "--model", folder, "--data", "train.tsv", "--steps", 4
    straight = example("hf_trainer.py", *arguments)
    resumed = example("hf_trainer.py", *arguments, "--output", "again", "--resume", "run/checkpoint-2")
    assert straight["model"].qatkit.steps == 4
    assert_same_state(resumed["model"], straight["model"].state_dict())
    assert_same_state(straight["reloaded"], straight["model"].state_dict())


def test_lightning_trains_and_restores(example):
    names = example("lightning_module.py", "--epochs", 2)
    assert_same_state(names["restored"], names["module"].state_dict())
    assert (run_file("run/model.onnx", input=names["x"])[0].argmax(1) == names["labels"]).float().mean() > 0.9


@pytest.mark.filterwarnings("error::qatkit.QuantizationWarning")
@pytest.mark.slow
def test_lora_exports_merged_weights(example, tmp_path):
    config = transformers.GPT2Config(vocab_size=6, n_embd=32, n_layer=1, n_head=2, n_positions=16)
    folder = stored(transformers.GPT2LMHeadModel(config), tmp_path / "tiny")
    (tmp_path / "text.txt").write_text("a very good film " * 40)
    names = example("lora.py", "--model", folder, "--data", "text.txt", "--length", 8, "--steps", 20)
    model, ids = names["model"].eval(), names["rows"][:3]
    assert not any("lora_" in tensor.name for tensor in onnx.load("model.onnx").graph.initializer)
    found = run_file("model.onnx", input_ids=ids)[0]
    with model.disable_adapter():
        without = model(input_ids=ids).logits
    assert snr(without, found) < 20 and snr(model(input_ids=ids).logits, found) > 35


@pytest.mark.filterwarnings("error::qatkit.QuantizationWarning")
@pytest.mark.parametrize("recipe", ["int8", "w4"])
@pytest.mark.parametrize("first", ["peft", "prepare"])
def test_lora_computes_what_the_merged_model_does(first, recipe):
    model, x = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)), torch.randn(8, 32)
    merged, config = copy.deepcopy(model), peft.LoraConfig(r=2, target_modules=["0", "2"], init_lora_weights=False)
    if first == "prepare":
        qatkit.prepare(model, x, recipe)
    adapted = peft.get_peft_model(model, config).eval()
    if first == "peft":
        plain = adapted(x)
        with qatkit.disabled(qatkit.prepare(adapted, x, recipe)):
            assert torch.equal(adapted(x), plain)
    for index in (0, 2):
        merged[index].weight.data += model[index].get_delta_weight("default").detach()
    for each in (adapted, qatkit.prepare(merged, x, recipe).eval()):
        qatkit.calibrate(each, [x])
    torch.testing.assert_close(adapted(x), merged(x))
    adapted(x).sum().backward()
    assert model[0].lora_A["default"].weight.grad.any() and model[0].base_layer.weight.grad is None


@pytest.mark.slow
def test_the_distributed_example_trains_and_exports(tmp_path):
    finished = torchrun(2, EXAMPLES / "distributed.py", "--steps", 30, "--output", tmp_path)
    assert finished.returncode == 0, finished.stderr
    x = torch.randn(200, 32)
    assert (run_file(tmp_path / "model.onnx", x=x)[0].argmax(1) == (x[:, 0] > x[:, 1])).float().mean() > 0.85
