"""``qatkit quantize`` with each kind of model that gets served, into a folder."""

import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from qatkit.jobs.reading import columns, tags
from qatkit.jobs.reading.lines import TextFile
from qatkit.jobs.reading.media import sounds
from qatkit.jobs.reading.samples import Sample
from qatkit.jobs.tasks import TASKS, measures
from qatkit.tuning.training.effort import EFFORTS
from tests.jobs import samples
from tests.language_models import build

OPTIMUM = os.environ.get("QATKIT_OPTIMUM_PYTHON")
TEXTS, TAGS = samples.sentences(30), {0: "O", 1: "B-X", 2: "I-X"}


def lines(rows):
    Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "data.jsonl"


def tiny_llama(folder):
    for part in build():
        part.save_pretrained(folder)


# Each kind's model, data, default recipe and score.
KINDS = {
    "sentence encoder": (samples.sentence_encoder, lambda: lines(TEXTS), "int8", "cosine"),
    "reranker": (
        lambda folder: samples.with_head(folder, "SequenceClassification", num_labels=1),
        lambda: lines(
            {"Query": TEXTS[i // 3], "passage": text, "label": int(i % 3 == 0)} for i, text in enumerate(TEXTS)
        ),
        "int8",
        "ndcg",
    ),
    "token classifier": (
        lambda folder: samples.with_head(folder, "TokenClassification", id2label=TAGS),
        lambda: lines({"tokens": t.split(), "ner_tags": [TAGS[len(w) % 3] for w in t.split()]} for t in TEXTS),
        "int8",
        "f1",
    ),
    "question answerer": (
        lambda folder: samples.with_head(folder, "QuestionAnswering"),
        lambda: lines({"question": "the plot", "context": t, "answers": {"text": t.split()[:2]}} for t in TEXTS),
        "int8",
        "f1",
    ),
    "sequence-to-sequence model": (
        samples.t5,
        lambda: lines({"source": t, "target": t} for t in TEXTS),
        "w8a8",
        "bleu",
    ),
    "speech recognizer": (samples.whisper, lambda: samples.recordings(Path("data")), "w8a8", "wer"),
    "CTC speech recognizer": (samples.wav2vec2, lambda: samples.recordings(Path("data")), "w8a8", "wer"),
    "language model": (tiny_llama, lambda: lines(TEXTS), "w4", "divergence"),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Collects the folders, and has optimum load them all at the end, in its own environment."""
    yield (folder := tmp_path_factory.mktemp("served"))
    if OPTIMUM and any(folder.iterdir()):
        script = Path(__file__).with_name("in_optimum.py")
        done = subprocess.run([OPTIMUM, script, *folder.iterdir()], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_each_kind_gets_a_folder_a_recipe_and_its_score(kind, command, written):
    make, data, recipe, score = KINDS[kind]
    make(Path("float"))
    out, steps = written / kind.replace(" ", "-"), int(kind in ("sentence encoder", "language model"))
    status, result, err = command("quantize", "float", "--data", data(), "-o", out, "--steps", steps, "--json")
    assert status == 0 and f"Without --recipe, this {kind} gets {recipe}" in err, err
    assert (result["kind"], result["recipe"], result["verified"]) == (kind, recipe, True)
    assert all(row[score] is not None for row in result["scores"].values())
    assert result["scores"]["float"].get("agreement") in (None, 1)
    assert (out / "config.json").exists() and not any(path.name.startswith(".") for path in written.iterdir())


def test_an_encoder_decoder_needs_a_folder(command):
    samples.t5(Path("float"))
    assert "give a folder" in command("quantize", "float", "--data", lines(TEXTS), "-o", "t5.onnx")[2]


@pytest.mark.slow
def test_a_language_model_needs_no_data_whatever_the_target(command, monkeypatch):
    tiny_llama(Path("float"))
    monkeypatch.setitem(EFFORTS, "standard", EFFORTS["standard"]._replace(tokens=2048))
    for recipe in ("nvfp4", "fp8"):  # The second replaces the first.
        status, out, err = command(
            "quantize", "float", "-o", "out", "--recipe", recipe, "--steps", 1, "--eval-samples", 2
        )
        assert status == 0 and "vllm itself was not run" in out, err
    status, _, err = command("quantize", "float", "-o", "float")
    assert status == 1 and "did not write" in err
    status, result, err = command("quantize", "float", "-o", "out.onnx", "--steps", 0, "--eval-samples", 2, "--json")
    assert (status, result["recipe"]) == (0, "w8a8"), err


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "-DOCSTART- -X- O\n\nAda NNP B-PER\nsaw VBD O\n\n\nOslo\tB-LOC\n"),
        ("a.jsonl", '{"Tokens": ["Ada", "saw"], "tags": ["B-PER", "O"]}\n{"Tokens": ["Oslo"], "tags": ["B-LOC"]}'),
        ("a.csv", "Title\n\nwords;NER tags\n['Ada', 'saw'];['B-PER' 'O']\nOslo;B-LOC\n"),
        ("a.tsv", "text\tlabels\nAda saw\tB-PER O\nOslo\tB-LOC\n"),
    ],
)
def test_tags_in_any_form(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    task = TASKS["token classifier"]
    found = tags.read(
        TextFile(tmp_path / name, None), columns.ColumnNames((), None, task.text_columns, task.label_columns), tokens=9
    )
    assert [sample[:2] for sample in found] == [(("Ada saw",), "B-PER O"), (("Oslo",), "B-LOC")]


def test_transcripts_in_any_form_and_a_damaged_recording(tmp_path):
    folder = samples.recordings(tmp_path / "data", 4)
    (folder / "metadata.csv").write_text("Path;Sentence\nclips/0.wav;a, b\n")
    (folder / "1.txt").write_text("c\nd\n")
    (folder / "x.trans.txt").write_text("2 E F\n")
    (folder / "3.wav").write_text("no sound")
    (folder / "4.m4a").touch()
    with pytest.warns(UserWarning, match=r"1 recording \(.*4\.m4a\): convert \.m4a to WAV"):
        listed = list(sounds.read(folder, columns.ColumnNames(), None))
    with pytest.warns(UserWarning, match=r"3\.wav, which is no readable recording"):
        found = sounds.readable(listed, 16000)
    assert [sample.label for sample in found] == ["a, b", "c d", "E F"]
    assert sounds.load(folder / "1.wav", 16000).shape == (8600,)


@pytest.mark.slow
def test_the_scores_are_the_usual_ones():
    def score(measure, found, labels, group=""):
        loaded = SimpleNamespace(model=SimpleNamespace(config=SimpleNamespace(id2label=TAGS)))
        return measure.score(found, found, [Sample((), label, "", group) for label in labels], loaded)

    assert score(measures.TRANSCRIPTS, ["The cat, sat", "on"], ["the cat sat down", "in"])["wer"] == 2 / 5
    assert score(measures.ANSWERS, ["the red fox"], ["a dog\nFox."])["f1"] == pytest.approx(2 / 3)
    assert score(measures.ENTITIES, [["B-X", "I-X", "O", "I-X", "B-X"]], ["1 2 0 1 2"])["f1"] == 2 / 5
    assert score(measures.RANKS, [0.9, 0.8, 0.1], ["0", "1", "0"], "q")["ndcg"] == pytest.approx(0.6309, abs=1e-4)
    assert score(measures.TEXTS, ["a b c d e"], ["a b c d e"])["bleu"] == pytest.approx(100)
    assert score(measures.TEXTS, ["a x c"], ["a b c d"])["rouge_l"] == pytest.approx(4 / 7)
