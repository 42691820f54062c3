"""A language model is exported and verified in pieces, and nothing in memory grows with one that is mapped."""

import copy
import io
import json
import subprocess

import pytest
import torch

import qatkit
from qatkit import QuantizationError, VerificationError
from qatkit.deploy import exporting
from qatkit.deploy.costs import export_costs
from qatkit.deploy.freeze.freezing import freeze
from qatkit.deploy.runtimes import llama_cpp
from qatkit.deploy.verify import language
from qatkit.formats import pieces
from qatkit.quantizers.block_quantizer import BlockQuantizer
from qatkit.support import scratch
from tests import devices
from tests.language_models import build

IDS = torch.arange(20, 28)[None]
needs_llama_cpp = pytest.mark.skipif(not llama_cpp.installed("perplexity", "tokenize"), reason="needs llama.cpp")


@pytest.fixture
def small(monkeypatch):
    """Make a tiny model's weights several pieces each, and large enough for the disk."""
    monkeypatch.setattr(pieces, "PIECE", 3000)
    monkeypatch.setattr(scratch, "SMALLEST", 64)


def prepared(recipe="q4_1", target="llama.cpp", *, mapped=True):
    model, tokenizer = build()
    for parameter in model.parameters() if mapped else ():
        parameter.data = scratch.copy(parameter)
    return qatkit.prepare(model, IDS, recipe, target=target), tokenizer


def states(model):
    quantizers = [q for q in qatkit.quantizers(model).values() if isinstance(q, BlockQuantizer)]
    return [tensor for q in quantizers for tensor in (q._units, q._learned)]


@pytest.mark.parametrize("mapped", [False, True])
def test_scales_lie_on_the_disk_if_their_weights_do(small, mapped):
    assert {scratch.is_mapped(tensor) for tensor in states(prepared(mapped=mapped)[0])} == {mapped}


def test_scales_on_the_disk_train_and_are_saved_and_copied(small):
    model, _ = prepared()
    model.train()(IDS, labels=IDS).loss.backward()
    torch.optim.SGD(states(model)[1::2], lr=1.0).step()
    assert all(map(scratch.is_mapped, states(model))) and any(learned.any() for learned in states(model)[1::2])
    torch.save(model.to(torch.float32).eval().state_dict(), file := io.BytesIO())
    loaded, _ = prepared()
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    with torch.no_grad():
        assert all(other(IDS).logits.equal(model(IDS).logits) for other in (loaded, copy.deepcopy(model)))


def test_a_frozen_language_model_holds_no_codes_and_gives_those_that_it_trained_with(small):
    model, _ = prepared()
    with freeze(model, IDS) as frozen:
        for layer in frozen.layers.values():
            weight, stored = layer.weight, model.get_parameter(layer.weight.name)
            assert weight.codes.is_meta and len(found := [rows.dequantize() for rows in weight.pieces()]) > 0
            assert torch.cat(found).equal(frozen.engine.quantizers[weight.name](stored))
        torch.testing.assert_close(frozen.outputs["logits"], model(IDS).logits)


@pytest.mark.parametrize(
    ("target", "recipe", "name"),
    [
        ("llama.cpp", "q4_1", "model.gguf"),
        pytest.param("vllm", "w4", "folder", marks=pytest.mark.slow),
        pytest.param("mlx", "w4", "folder", marks=pytest.mark.slow),
        pytest.param("onnxruntime-genai", "w4", "folder", marks=pytest.mark.slow),
    ],
)
def test_pieces_and_the_disk_change_no_byte(tmp_path, request, target, recipe, name):
    def written(folder, **options):
        model, tokenizer = prepared(recipe, target, mapped=options["verify"])
        folder.mkdir()
        result = qatkit.export(model, IDS, folder / name, tokenizer=tokenizer, **options)
        files = {file.name: file.read_bytes() for file in folder.rglob("model*") if file.suffix != ".Modelfile"}
        return files, result, export_costs(model)

    whole, *_ = written(tmp_path / "whole", verify=False)
    request.getfixturevalue("small")
    in_pieces, result, costs = written(tmp_path / "pieces", verify=True)
    assert in_pieces == whole and (result.verified or result.read_back)
    assert 0.6 * result.size < costs.size <= result.size <= costs.disk  # Its header is large beside so tiny a model.


@pytest.mark.parametrize("change", [lambda parts: parts[:-1], lambda parts: [*parts, parts[-1]]])
def test_a_tensor_that_reads_back_with_a_piece_less_or_more_is_a_fault(small, tmp_path, monkeypatch, change):
    decoded, (model, tokenizer) = llama_cpp._decoded, prepared()
    monkeypatch.setattr(llama_cpp, "_decoded", lambda tensor: change(list(decoded(tensor))))
    with pytest.raises(VerificationError, match="reads back with other values"):
        qatkit.export(model, IDS, tmp_path / "model.gguf", tokenizer=tokenizer)


def test_a_job_writes_no_weight_that_is_not_finite(small, tmp_path):
    model, tokenizer = prepared()
    model.model.layers[1].mlp.down_proj.weight.data[-1, -1] = torch.inf
    with exporting.in_job(devices.CPU), pytest.raises(QuantizationError, match=r"down_proj\.weight is not finite"):
        qatkit.export(model, IDS, tmp_path / "model.gguf", tokenizer=tokenizer)
    assert not list(tmp_path.iterdir())


@needs_llama_cpp
def test_one_run_on_a_device_gives_the_references_of_two_on_the_cpu(tmp_path, monkeypatch):
    together, compared = language.LanguageRun._references, []

    def references(run, predictions, roundings, pooling):
        with devices.Devices():
            found = together(run, predictions, roundings, pooling)
        run.frozen.device = None
        compared.extend(zip(found, (together(run, predictions, [r], pooling)[0] for r in roundings), strict=True))
        return found

    monkeypatch.setattr(language.LanguageRun, "_references", references)
    model, tokenizer = prepared()
    with exporting.in_job(devices.FIRST):
        result = qatkit.export(model, IDS, tmp_path / "model.gguf", tokenizer=tokenizer)
    assert result.verified and result.quality is None and not compared[0][0].equal(compared[1][0])
    torch.testing.assert_close(*compared[0])
    assert (compared[1][0] - compared[1][1]).abs().mean() < 0.1 * (compared[1][0] - compared[0][0]).abs().mean()


@pytest.mark.parametrize(("speed", "tokens"), [(0.1, [4]), (20.0, [4, 40]), (500.0, [4, 192])])
def test_a_slow_model_is_timed_on_fewer_tokens(tmp_path, monkeypatch, speed, tokens):
    counts = []

    def run(name, *arguments):
        options = dict(zip(arguments[::2], arguments[1::2], strict=True))
        counts.append(options["-n"] * options["-r"])
        return subprocess.CompletedProcess(name, 0, json.dumps([{"avg_ts": speed}]))

    monkeypatch.setattr(llama_cpp, "_run", run)
    monkeypatch.setattr(llama_cpp, "installed", lambda *_: True)
    assert llama_cpp.RUNTIME.tokens_per_second(tmp_path, 64) == speed and counts == tokens
