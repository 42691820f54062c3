import json
import math
import re
import shutil
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from qatkit import QuantizationWarning
from qatkit.deploy.verify import layers, verifier
from qatkit.jobs.loading import function, hub
from qatkit.jobs.options import Options
from qatkit.jobs.scoring import sessions
from tests.jobs import samples
from tests.jobs.samples import COLOURS, left_behind
from tests.support import run_file, snr


def changed(arguments, option, *value):
    at = arguments.index(option) if option in arguments else len(arguments)
    return (*arguments[:at], option, *value, *arguments[at + 2 :])


@pytest.mark.slow
def test_a_function_and_a_folder_give_a_file_a_page_and_a_table(command, colours):
    Path("photos/red/broken.JPG").write_bytes(b"no photo")
    status, out, err = command(*COLOURS, "--steps", 3, "--report", "page.html")
    assert status == 0
    assert left_behind() == {"out.onnx", "page.html"}
    rows = [[cell.strip() for cell in line.split("│")[1:-1]] for line in out.splitlines() if "│" in line]
    assert re.fullmatch(r"\d+\.\dx (faster|slower)|as fast", rows.pop()[-1])
    assert [row[:3] for row in rows] == [[name, "100.00%", "100.0%"] for name in ("float", "calibrated", "trained")]
    assert rows[2][3].startswith(f"{Path('out.onnx').stat().st_size / 1e3:.1f} kB")
    assert "12 samples held out" in out
    assert [line for line in err.splitlines() if "warning" in line] == [
        line for line in err.splitlines() if "broken.JPG" in line
    ]
    assert "broken.JPG" in err


@pytest.mark.slow
def test_a_text_classifier_is_scored_on_labels_as_words(command, tmp_path):
    model, texts = samples.text_classifier(tmp_path / "bert"), samples.sentences()
    tokens = transformers.AutoTokenizer.from_pretrained("bert")(texts, padding=True, return_tensors="pt")
    predicted = model(**tokens).logits.argmax(1)
    predicted[:15] = 1 - predicted[:15]
    rows = [f"{text};{['neg', 'Positive'][label]}" for text, label in zip(texts, predicted, strict=True)]
    Path("eval.csv").write_text("\r\n".join(["My reviews", "Review;Class", *rows]), encoding="utf-16")
    Path("train.txt").write_text("\n".join(texts))
    status, result, _ = command(
        "quantize", "bert", "--data", "train.txt", "--eval", "eval.csv", "--steps", 0, "-o", "out.onnx", "--json"
    )
    assert (status, result["verified"], result["kind"], result["samples"]) == (0, True, "text classifier", 60)
    assert list(result["scores"]) == ["float", "calibrated"]
    assert result["scores"]["float"]["accuracy"] == 0.75
    logits = run_file("out.onnx", **tokens)[0]
    assert result["scores"]["calibrated"]["accuracy"] == pytest.approx((logits.argmax(1) == predicted).sum() / 60)
    assert result["scores"]["calibrated"]["size"] == Path("out.onnx").stat().st_size


@pytest.mark.slow
def test_a_language_model_is_scored_by_its_perplexity_without_padding(command, tmp_path):
    model, texts = samples.language_model(tmp_path / "gpt"), samples.sentences(12)
    Path("text.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    data = ("--data", "text.jsonl", "--eval", "text.jsonl")
    status, result, _ = command("quantize", "gpt", *data, "--recipe", "w4", "--steps", 0, "-o", "out.onnx", "--json")
    rows = [transformers.AutoTokenizer.from_pretrained("gpt")(text, return_tensors="pt").input_ids for text in texts]
    losses = torch.cat([F.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="none") for ids in rows])
    assert (status, result["kind"]) == (0, "language model")
    assert result["scores"]["float"]["perplexity"] == pytest.approx(math.exp(losses.mean().item()), rel=1e-4)


@pytest.mark.slow
def test_a_sentence_encoder_keeps_its_own_pooling(command, tmp_path):
    (model, weight), texts = samples.sentence_encoder(tmp_path / "encoder"), samples.sentences()
    Path("text.txt").write_text("\n".join(texts))
    status, result, err = command("quantize", "encoder", "--data", "text.txt", "--steps", 0, "-o", "out.onnx", "--json")
    tokens = transformers.AutoTokenizer.from_pretrained("encoder")(texts, padding=True, return_tensors="pt")
    assert (status, result["float_layers"]) == (0, {})
    assert "warning" not in err
    assert snr(F.normalize(model(**tokens)[0][:, 0] @ weight.T), run_file("out.onnx", **tokens)[0]) > 25
    assert 0.99 < result["scores"]["calibrated"]["cosine"] < 1


@pytest.mark.slow
@pytest.mark.parametrize(("size", "batch", "rows"), [("len(x)", 16, 8), ("1", 1, 1)])
def test_a_model_that_fixes_its_batch_size_is_scored_on_all_samples(command, colours, size, batch, rows):
    fixing = f"(super().forward(x) * 0.1 + 5 * x.mean((2, 3))).view({size}, 3)"
    Path("net.py").write_text(samples.NETWORK.replace("super().forward(x) * 0.1 + 5 * x.mean((2, 3))", fixing))
    given = "--data", "photos", "-o", "my net.onnx", "--batch-size", batch, "--steps", 2, "--json"
    status, result, err = command("quantize", "net.py:build", *given)
    assert (status, result["samples"], result["inputs"]["x"][0]) == (0, 12, rows), err
    assert [scores["accuracy"] for scores in result["scores"].values()] == [1, 1, 1]
    assert ("has a fixed size in my net.onnx, since" in err) == (rows > 1) and ".qatkit" not in err


def test_image_models_in_folders_bring_their_preprocessing(tmp_path):
    image = Image.new("RGB", (50, 40), (255, 0, 0))
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(**sizes, image_size=16, patch_size=8, id2label={0: "cat", 1: "dog, hound"})
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(tmp_path / "vit")
    vit = hub.Repository(str(tmp_path / "vit")).load()
    assert vit.encode([image])["pixel_values"].mean((2, 3)).tolist() == [[1, -1, -1]]
    assert "hound" in vit.classes[1]

    model = timm.create_model("test_resnet")
    timm.models._hub.save_for_hf(model, tmp_path / "timm", safe_serialization=True)
    resnet = hub.Repository(str(tmp_path / "timm")).load()
    x = resnet.encode([image])
    assert x.shape[1:] == model.pretrained_cfg["input_size"]
    assert torch.equal(resnet.model.eval()(x), model.eval()(x))
    assert {"tench", "n01440764"} <= set(resnet.classes[0])


@pytest.mark.parametrize(("size", "shape", "red"), [((20, 30), (30, 20), 1), ((300, 200), (224, 224), 0.515 / 0.229)])
def test_a_bare_model_gets_the_usual_preprocessing_with_a_warning(tmp_path, size, shape, red):
    (tmp_path / "bare.py").write_text("import torch\ndef build(): return torch.nn.Conv2d(3, 2, 1)")
    image = Image.new("RGB", size, "red")
    image.save(tmp_path / "a.png")
    with pytest.warns(QuantizationWarning, match="no preprocessing"):
        x = function.load(tmp_path / "bare.py", "build", Options(model="", output="", data=tmp_path)).encode([image])
    assert x.shape == (1, 3, *shape)
    assert x[0, 0].mean().item() == pytest.approx(red, rel=1e-4)


@pytest.mark.slow
def test_ctrl_c_keeps_a_checkpoint_and_resuming_gives_the_same_file(command, colours, monkeypatch):
    run = (*COLOURS, "--recipe", "w4a4", "--steps", 12)
    assert command(*run)[0] == 0
    unbroken = Path("out.onnx").read_bytes()
    Path("out.onnx").write_text("old")
    monkeypatch.setenv("STOP_AT", "5")
    status, _, err = command(*run)
    assert (status, left_behind()) == (130, {"out.onnx", "out.checkpoint.safetensors"})
    assert "--resume" in err.splitlines()[-1]
    assert Path("out.onnx").read_text() == "old"

    monkeypatch.delenv("STOP_AT")
    assert "pass --resume" in command(*run)[2]
    assert "--steps 12, not 13" in command(*run, "--resume", "--steps", 13)[2]
    assert "another --data" in command(*changed(run, "--data", "photos/red"), "--resume")[2]
    status, _, err = command(*run, "--resume")
    assert (status, left_behind()) == (0, {"out.onnx"})
    assert "Resuming after step 5 of 12" in err
    assert Path("out.onnx").read_bytes() == unbroken


@pytest.mark.slow
def test_a_checkpoint_of_format_1_resumes(command, colours):
    """The file is what the test above leaves after its interrupt. Never write it again."""
    shutil.copy(Path(__file__).with_name("run-v1.safetensors"), "out.checkpoint.safetensors")
    status, result, err = command(*COLOURS, "--recipe", "w4a4", "--steps", 12, "--resume", "--json")
    assert (status, result["scores"]["trained"]["accuracy"]) == (0, 1)
    assert "Resuming after step 5 of 12" in err


def test_ctrl_c_before_training_can_be_resumed_too(command, colours, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(sessions, "export_float", interrupt)
    assert command(*COLOURS)[0] == 130
    status, _, err = command(*COLOURS, "--resume")
    assert status == 130
    assert "error" not in err


def test_a_failed_verification_exits_with_an_error_and_writes_nothing(command, colours, monkeypatch):
    real, fault = verifier.verify, layers.Fault("0:conv#0", "differs")
    monkeypatch.setattr(verifier, "verify", lambda *given: real(*given)._replace(fault=fault))
    status, result, err = command(*COLOURS, "--steps", 0, "--json")
    assert (status, result["verified"], left_behind()) == (1, False, set())
    assert err.splitlines()[-1].startswith("error: verification failed at 0:conv#0")


def test_a_models_own_code_runs_only_when_asked(command, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    Path("custom").mkdir()
    Path("custom/config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    Path("custom/own.py").write_text("open('ran', 'w').close()")
    Path("text.txt").write_text("good film")
    run = ("quantize", "custom", "--data", "text.txt", "-o", "out.onnx")
    assert "--trust-remote-code" in command(*run)[2]
    assert not Path("ran").exists()
    command(*run, "--trust-remote-code")
    assert Path("ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("--data", "nowhere"), "no file or folder nowhere"),
        (("--data", "empty"), "holds no readable image"),
        (("-o", "no/out.onnx"), "does not exist"),
        (("--report", "net.py"), "must end in .html"),
        (("-o", "photos/red/0.png"), "must end in .onnx"),
        (("--recipe", "int7"), "none of int8"),
        (("--recipe", "net.py"), "not valid TOML"),
        (("--target", "tpu"), "none of onnxruntime"),
        (("--device", "tpu"), "none of cpu"),
        (("--device", "cuda:99"), "--device cuda:99"),
        (("--steps", "-1"), "--steps"),
        (("--stesp", "1"), "--stesp"),
        (("--resume",), "no checkpoint"),
        (("--output", "second.onnx"), "given 2 times"),
        (("--data=photos",), "given 2 times"),
        (("--recipe=w4a8", "--recipe=int8"), "given 2 times"),
        (("--revision", "v2"), "--revision is for a name on the hub"),
        (("net.py",), "net.py:build"),
        (("net.py:make",), "no function 'make'"),
        (("bad.py:build",), "bad.py, line 2: ZeroDivisionError"),
        (("bad.py:number",), "must return a torch.nn.Module"),
        (("bad.py:narrow",), "rejected a batch of shape"),
        (("./missing",), "no folder"),
        (("empty",), "no config.json"),
    ],
)
def test_a_mistake_is_one_line(command, colours, change, message):
    Path("empty").mkdir()
    Path("bad.py").write_text(
        "import torch\ndef build(): 1 / 0\ndef number(): return 3\n"
        "def narrow(): return torch.nn.Linear(3, 3), lambda image: torch.ones(4)"
    )
    before, is_option = left_behind(), change[0].startswith("-")
    status, out, err = command(*changed(COLOURS, *change)) if is_option else command("quantize", *change, *COLOURS[2:])
    (line,) = (line for line in err.splitlines() if line != "building")
    assert (status > 0, out, left_behind()) == (True, "", before)
    assert line.startswith("error: ")
    assert message in line
