"""The command's files for phones, and its words for speed."""

from pathlib import Path

import pytest
import transformers

import qatkit
from qatkit.jobs.options import Options
from qatkit.jobs.scoring import speed
from qatkit.recording.inputs import as_inputs
from tests.jobs import samples

OWN_SPOTTER = """
from torch import nn

def build():
    model = nn.Sequential(nn.Conv1d(1, 4, 9, 8), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(4, 2))
    model.sampling_rate, model.classes = 8000, ["yes", "no"]
    return model, lambda wave: wave[None]
"""


@pytest.mark.phones
@pytest.mark.parametrize(
    ("package", "target", "arguments"),
    [
        ("executorch.runtime", "executorch", ["-o", "out.pte"]),
        ("litert_torch", "litert", ["-o", "out.tflite"]),
        ("onnxruntime_qnn", "qnn", ["-o", "out.onnx", "--target", "qnn"]),
    ],
)
def test_the_suffix_picks_a_phones_runtime(package, target, arguments, command, colours):
    pytest.importorskip(package)
    status, result, _ = command("quantize", "net.py:build", "--data", "photos", "--steps", 2, *arguments, "--json")
    assert (status, result["verified"], result["target"]) == (0, True, target)
    assert [score["accuracy"] for score in result["scores"].values()] == [1, 1, 1]
    assert samples.left_behind() == {arguments[1]}


@pytest.fixture
def texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.txt").write_text("\n".join(samples.sentences()))


@pytest.fixture
def keywords(tmp_path, monkeypatch):
    """Recordings of 0.5 to 1.1 seconds, in a folder for each class."""
    monkeypatch.chdir(tmp_path)
    for word, count in (("yes", 17), ("no", 6)):
        (tmp_path / "words").mkdir(exist_ok=True)
        (samples.recordings(tmp_path / "words" / word, count) / "metadata.csv").unlink()


def keyword_spotter(folder):
    samples.wav2vec2(folder, "SequenceClassification", id2label={0: "yes", 1: "no"}, classifier_proj_size=8)


def spectrogram_transformer(folder):
    sizes = {"num_mel_bins": 32, "max_length": 128}
    config = transformers.ASTConfig(**samples.BERT, **sizes, id2label={0: "yes", 1: "no"})
    transformers.ASTForAudioClassification(config).save_pretrained(folder)
    transformers.ASTFeatureExtractor(**sizes).save_pretrained(folder)


def shapes_in(dataset):
    batches = (dataset.example, *dataset.scoring, *dataset.training)
    return {x.shape[1:] for batch in batches for x in as_inputs(batch).tensors()}


@pytest.mark.parametrize("make", [samples.language_model, samples.t5])
def test_a_model_that_generates_is_refused_for_a_phone_before_its_weights_are_read(make, command, texts):
    make(Path("float"))
    Path("float/model.safetensors").unlink()
    status, _, err = command("quantize", "float", "--data", "train.txt", "-o", "out.tflite")
    assert status == 1 and "takes inputs of one size" in err


def test_every_text_is_padded_to_one_length_and_those_that_are_cut_are_counted(texts):
    samples.text_classifier(Path("bert"))
    _, dataset = samples.settled("bert", "train.txt", "out.tflite")
    assert shapes_in(dataset) == {(128,)} and len(dataset.example["input_ids"]) == 1
    long = sum(len(text.split()) + 2 > 8 for text in samples.sentences())
    with pytest.warns(qatkit.QuantizationWarning, match=f"{long} of 60 samples are cut to 8 tokens"):
        assert shapes_in(samples.settled("bert", "train.txt", "out.tflite", max_length=8)[1]) == {(8,)}
    with pytest.raises(qatkit.QuantizationError, match="at most 512 tokens"):
        samples.settled("bert", "train.txt", "out.tflite", max_length=600)


def test_every_recording_is_padded_to_one_length_and_those_that_are_cut_are_counted(keywords):
    keyword_spotter(Path("float"))
    loaded, dataset = samples.settled("float", "words", "out.tflite")
    assert (loaded.task.name, loaded.outputs) == ("audio classifier", {"yes": 0, "no": 1})
    assert shapes_in(dataset) == {(32000,)}
    with pytest.warns(qatkit.QuantizationWarning, match="3 of 23 recordings, .* are cut to 1 s"):
        _, dataset = samples.settled("float", "words", "out.tflite", max_length=16000)
    assert shapes_in(dataset) == {(16000,)} and all(sample.label for sample in dataset.training.samples)
    with pytest.raises(qatkit.QuantizationError, match="samples, 16,000 a second"):
        samples.settled("float", "words", "out.tflite", max_length=10)


def test_a_spectrogram_has_its_own_length_and_classes_may_be_in_a_table(keywords):
    spectrogram_transformer(Path("float"))
    Path("words/meta.csv").write_text("filename,fold,category\n" + "".join(f"yes/{i}.wav,1,no\n" for i in range(17)))
    loaded, dataset = samples.settled("float", "words", "out.tflite")
    assert (loaded.task.name, loaded.outputs, shapes_in(dataset)) == ("audio classifier", {"no": 1}, {(128, 32)})


def test_a_functions_own_model_takes_recordings(keywords):
    Path("net.py").write_text(OWN_SPOTTER)
    loaded, dataset = samples.settled("net.py:build", "words")
    assert (loaded.task.name, shapes_in(dataset)) == ("audio classifier", {(1, 16000)})


@pytest.mark.phones
@pytest.mark.parametrize(
    ("package", "output", "model", "data", "length", "score"),
    [
        ("litert_torch", "out.tflite", "encoder", "train.txt", 12, "cosine"),
        ("executorch.runtime", "out.pte", "net.py:build", "words", 1600, "agreement"),
    ],
)
def test_text_and_audio_go_to_a_phone(package, output, model, data, length, score, command, texts, keywords):
    pytest.importorskip(package)
    samples.sentence_encoder(Path("encoder"))
    Path("net.py").write_text(OWN_SPOTTER)
    arguments = ("--data", data, "--max-length", length, "--steps", 0, "-o", output, "--json")
    status, result, err = command("quantize", model, *arguments)
    assert (status, result["verified"]) == (0, True), err
    assert result["scores"]["calibrated"][score] is not None and result["scores"]["calibrated"]["snr"] > 10


@pytest.mark.parametrize(("ours", "words"), [(1.0, "1.3x faster"), (2.47, "1.9x slower"), (1.32, "as fast")])
def test_a_speed_is_said_in_words(ours, words):
    assert speed.ratio_in_words(ours, 1.3, "faster", "slower", "as fast") == words


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({}, "gain too little on layers of these shapes"),
        ({"float_ops": {"Mish": 7}}, "around 7 Mish"),
        ({"float_layers": {"a": "no kernel", "b": "no kernel"}}, "2 layers compute in float (no kernel)"),
        ({"target": "qnn"}, "time it there"),
        ({"target": "litert"}, "Arm CPUs"),
    ],
)
def test_a_slower_file_gets_a_cause_and_a_remedy(fields, advice):
    usual = {"path": Path("a"), "size": 1, "float_size": 4, "inputs": {}, "outputs": (), "float_layers": {}}
    result = qatkit.ExportResult(**usual | fields, integer_layers=("c",))
    scores = {"float": {"latency_ms": 2.0}, "trained": {"latency_ms": 3.8}}
    assert "1.9x slower" in (said := speed.why_slower(result, scores)) and advice in said
    assert speed.why_slower(result, scores | {"trained": {"latency_ms": 1.5}}) is None
    assert "int8" not in speed.why_slower(result, scores, advises_int8=False)


@pytest.mark.parametrize(
    ("given", "activations", "is_advised"),
    [
        ({"recipe": "w4"}, [], True),
        ({"size": "1MB"}, ["int8"], True),
        ({"max_loss": 1}, ["int8"], True),
        ({"max_loss": 1}, ["int16"], False),
        ({"recipe": "INT8"}, ["int8"], False),
        ({}, ["int16"], False),
    ],
)
def test_int8_is_not_advised_where_it_was_taken_or_passed_over(given, activations, is_advised):
    assert speed.may_take_int8(Options(model="", output="", **given), {"activations": activations}) == is_advised
