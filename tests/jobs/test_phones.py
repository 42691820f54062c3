"""The command's files for phones, and its words for speed."""

from pathlib import Path

import pytest

import qatkit
from qatkit.jobs.scoring import speed
from qatkit.jobs.scoring.scorer import Score
from tests.jobs import samples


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


def test_text_is_refused_for_a_phone_before_any_work(command, tmp_path):
    samples.text_classifier(tmp_path / "bert")
    Path("train.txt").write_text("\n".join(samples.sentences()))
    status, _, err = command("quantize", "bert", "--data", "train.txt", "-o", "out.tflite")
    assert status == 1 and "takes inputs of one size" in err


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
    scores = {"float": Score(size=4, latency_ms=2.0), "trained": Score(size=1, latency_ms=3.8)}
    assert "1.9x slower" in (said := speed.why_slower(result, scores)) and advice in said
    assert speed.why_slower(result, scores | {"trained": Score(size=1, latency_ms=1.5)}) is None
