"""``qatkit quantize`` and ``qatkit inspect`` with GGUF files."""

import json
import os
import signal
from pathlib import Path

import peft
import pytest
import torch
import transformers

from qatkit.deploy.runtimes import llama_cpp
from qatkit.deploy.writers.gguf import writer
from qatkit.jobs.loading import preprocessing
from qatkit.models.pretrained import edited
from qatkit.tuning import generation
from qatkit.tuning.hessian.language import LanguageHessians
from tests.families import FAMILIES
from tests.language_models import build
from tests.support import torchrun

QUANTIZE = ("quantize", "tiny", "-o", "tiny.gguf", "--steps", 1, "--eval-samples", 2, "--effort", "quick")


@pytest.fixture(autouse=True)
def _tiny(tmp_path, monkeypatch):
    model, tokenizer = build()
    for part in (model.to(torch.bfloat16), tokenizer):
        part.save_pretrained(tmp_path / "tiny")


def chats(count=40):
    turns = [
        [{"role": "user", "content": f"Is it {n}?"}, {"role": "assistant", "content": "It is."}] for n in range(count)
    ]
    Path("chats.jsonl").write_text("\n".join(json.dumps({"id": n, "messages": chat}) for n, chat in enumerate(turns)))
    return "chats.jsonl"


@pytest.mark.slow
def test_one_command_with_no_data_writes_one_file_once(command, monkeypatch):
    written, write = [], writer.GgufWriter.write
    monkeypatch.setattr(
        writer.GgufWriter, "write", lambda *given: written.append(given[1].model.dtype) or write(*given)
    )
    status, out, err = command(*QUANTIZE, "--recipe", "Q4_0")
    assert (status, written) == (0, [torch.bfloat16]), err
    assert sorted(os.listdir()) == ["tiny", "tiny.gguf", "tiny.gguf.Modelfile", "tiny.gguf.md"]
    assert "ollama create NAME -f tiny.gguf.Modelfile" in out
    assert all(word in out for word in ("KL", "Perplexity", "Tokens/s", "rounded", "tuned"))
    assert ("verified in llama.cpp" if llama_cpp.installed("perplexity") else "not run") in out
    assert "Rounding blocks: 2 of 2" in err
    status, found, _ = command("inspect", "tiny.gguf", "--json")
    assert (found["architecture"], found["recipe"], found["chat_template"]) == ("llama", "Q4_0", True)
    assert {type: total["tensors"] for type, total in found["types"].items()} == {"Q4_0": 14, "Q8_0": 1, "F32": 5}
    assert "blk.*.ffn_down.weight" in command("inspect", "tiny.gguf")[1]
    Path("cut.gguf").write_bytes(Path("tiny.gguf").read_bytes()[:-99])
    status, _, err = command("inspect", "cut.gguf")
    assert status == 1 and "cut short" in err


@pytest.mark.slow
def test_chats_go_through_the_template_and_give_a_report(command, monkeypatch):
    seen, as_text = [], preprocessing.LoadedModel.as_text
    monkeypatch.setattr(preprocessing.LoadedModel, "as_text", lambda *given: seen.append(as_text(*given)) or seen[-1])
    status, result, err = command(*QUANTIZE, "--data", chats(), "--report", "page.html", "--json")
    assert status == 0 and "warning" not in err, err
    assert "<|user|>user: Is it 7?</s><|user|>assistant: It is.</s>" in seen
    assert (result["target"], result["recipe"], result["samples"]) == ("llama.cpp", "q4_k_m", 2)
    scores = result["scores"]
    assert scores["float"]["divergence"] == 0 < scores["tuned"]["divergence"] < scores["rounded"]["divergence"]
    assert scores["tuned"]["size"] == Path("tiny.gguf").stat().st_size
    assert "down_proj" in Path(result["report"]).read_text(encoding="utf-8")


@pytest.mark.slow
def test_ctrl_c_and_resume_give_the_same_file(command, monkeypatch):
    assert command(*QUANTIZE, "--data", chats())[0] == 0
    whole, summing = Path("tiny.gguf").read_bytes(), LanguageHessians.of_next_block
    Path("tiny.gguf").unlink()
    with monkeypatch.context() as stopping:
        stopping.setattr(
            LanguageHessians, "of_next_block", lambda *given: os.kill(os.getpid(), signal.SIGINT) or summing(*given)
        )
        assert command(*QUANTIZE, "--data", chats())[0] == 130
    status, _, err = command(*QUANTIZE, "--data", chats(), "--resume")
    assert status == 0 and "Resuming" in err and Path("tiny.gguf").read_bytes() == whole


def test_a_run_without_data_resumes_only_on_the_same_text(command, monkeypatch):
    run, summing = (*QUANTIZE, "--max-length", 32), LanguageHessians.of_next_block
    monkeypatch.setattr(
        LanguageHessians, "of_next_block", lambda *given: os.kill(os.getpid(), signal.SIGINT) or summing(*given)
    )
    assert command(*run)[0] == 130
    status, _, err = command(*run, "--resume", "--eval-samples", 20)
    assert status == 1 and "another --eval or --eval-samples" in err


@pytest.mark.slow
def test_ranks_share_the_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = tmp_path / "tiny", "-o", tmp_path / "tiny.gguf", "--data", tmp_path / chats(), "--steps", 2, "--json"
    done = torchrun(2, "-m", "qatkit", "quantize", *given)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["ranks"] == 2 and result["scores"]["tuned"]["divergence"] < result["scores"]["rounded"]["divergence"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("-o", "x.gguf", "--recipe", "int8"), "such as q4_k_m"),
        (("-o", "x.onnx", "--data", "tiny", "--recipe", "q4_0"), "end --output in .gguf"),
        (("-o", "x.onnx", "--target", "llama.cpp"), "must end in .gguf"),
        (("-o", "x.onnx", "--recipe", "f16"), "end --output in .gguf"),
        (("-o", "x.onnx", "--template", "float.gguf"), "--template is for an --output that ends in .gguf"),
        (("-o", "x.gguf", "--template", "float.gguf"), "no file float.gguf"),
    ],
)
def test_options_that_do_not_go_together_are_named(command, arguments, said):
    status, _, err = command("quantize", "tiny", *arguments)
    assert status == 1 and said in err and os.listdir() == ["tiny"]


@pytest.mark.parametrize("recipe", ["f16", "bf16"])
def test_a_float_recipe_writes_no_text_and_tunes_nothing(command, monkeypatch, recipe):
    monkeypatch.setattr(generation, "generated", None)
    status, out, err = command("quantize", "tiny", "-o", "tiny.gguf", "--recipe", recipe)
    assert status == 0 and "nothing was tuned" in out and "warning" not in err, err
    assert set(command("inspect", "tiny.gguf", "--json")[1]["types"]) == {recipe.upper(), "F32"}


@pytest.mark.slow
def test_resume_notices_an_adapter_that_differs_in_one_token(command, monkeypatch):
    def train(value):
        config = peft.TrainableTokensConfig(token_indices=[99])
        model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("tiny"), config)
        next(parameter for parameter in model.parameters() if parameter.requires_grad).data.fill_(value)
        model.save_pretrained("adapter")

    run, summing = ("quantize", "adapter", *QUANTIZE[2:], "--data", chats()), LanguageHessians.of_next_block
    train(0.1)
    with monkeypatch.context() as stopping:
        stopping.setattr(
            LanguageHessians, "of_next_block", lambda *given: os.kill(os.getpid(), signal.SIGINT) or summing(*given)
        )
        assert command(*run)[0] == 130
    train(0.2)
    assert "another MODEL" in command(*run, "--resume")[2]
    train(0.1)
    status, _, err = command(*run, "--resume")
    assert status == 0, err


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "granite_moe_hybrid", "qwen3_5", "mamba2"])
def test_experts_and_hybrids_are_tuned_and_written(command, family):
    FAMILIES[family](family, dtype=torch.bfloat16)
    status, result, err = command("quantize", family, *QUANTIZE[2:], "--max-length", 32, "--json")
    assert status == 0 and result["verified"] == llama_cpp.installed("perplexity"), err


@pytest.mark.slow
def test_a_projector_is_listed_and_replaces_only_one_of_ours(command):
    FAMILIES["gemma3"]("gemma3", dtype=torch.bfloat16)
    run, projector = ("quantize", "gemma3", *QUANTIZE[2:], "--max-length", 32), Path("mmproj-tiny.gguf")
    projector.write_text("someone else's")
    status, _, err = command(*run)
    assert status == 1 and "qatkit did not write" in err and projector.read_text() == "someone else's"
    projector.unlink()
    status, out, err = command(*run)
    assert status == 0 and f"Wrote {projector}" in out, err
    assert command(*run, "--recipe", "bf16", "--json")[1]["projector"] == projector.name


@pytest.mark.slow
def test_a_template_serves_an_architecture_without_a_row(command, monkeypatch):
    """Without biases, Seed-OSS computes what Llama does, so Llama's file is its template."""
    assert command("quantize", "tiny", "-o", "float.gguf", "--recipe", "bf16")[0] == 0
    with edited(Path("tiny/config.json")) as config:
        config |= {"model_type": "seed_oss", "architectures": ["SeedOssForCausalLM"], "attention_bias": False}
    run, gathering = (*QUANTIZE, "--max-length", 32), LanguageHessians.of_next_block
    assert "--template" in command(*run)[2]
    assert "is the template" in command("quantize", "tiny", "-o", "float.gguf", "--template", "./float.gguf")[2]
    with monkeypatch.context() as stopping:
        stopping.setattr(
            LanguageHessians, "of_next_block", lambda *given: os.kill(os.getpid(), signal.SIGINT) or gathering(*given)
        )
        assert command(*run, "--template", "float.gguf")[0] == 130
    Path("other.gguf").write_bytes(Path("float.gguf").read_bytes().replace(b"<|user|>", b"<|resu|>"))
    assert "another --template" in command(*run, "--template", "other.gguf", "--resume")[2]
    status, result, err = command(*run, "--template", "float.gguf", "--resume", "--json")
    assert status == 0 and result["verified"] == llama_cpp.installed("perplexity"), err
    assert result["scores"]["tuned"]["size"] < Path("float.gguf").stat().st_size
