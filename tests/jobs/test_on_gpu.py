"""The command on a language model with a GPU: what crosses to a stand-in for one, and the result on a real one."""

import pytest
import torch

from benchmarks.counting import count
from qatkit.jobs.options import Options
from tests.language_models import build

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def saved(folder, width):
    model, tokenizer = build("llama3", width)
    for part in (model.bfloat16(), tokenizer):
        part.save_pretrained(folder)
    return model


@pytest.mark.slow
def test_a_block_crosses_once_for_each_pass_and_the_products_are_the_devices(tmp_path):
    watched = saved(tmp_path / "tiny", 64).model.layers[1].mlp.up_proj.weight.detach()
    for rows in (4, 12):
        given = {"recipe": "q4_0", "steps": 0, "max_length": 16, "eval_samples": rows // 2}
        counts = count(
            Options(model=str(tmp_path / "tiny"), output=tmp_path / f"{rows}.gguf", **given), 16 * rows, watched
        )
        crossings = {phase: own["crossed"] for phase, own in counts.items() if own["crossed"]}
        assert crossings == {
            "text": 1,
            "search": 1,
            "scoring": 2,
            "validation": 2,
            "smoothing": 2,
            "forward": 1,
            "backward": 1,
            "rounding": 1,
        }
        work = [own for phase, own in counts.items() if phase not in ("loading", "estimate")]
        on_device = sum(own[kind] for own in work for kind in ("fp32", "tf32", "bf16"))
        assert sum(own["cpu products"] for own in work if own is not counts["export"]) < 0.01 * on_device
        assert counts["rounding"]["loop"] and not counts["rounding"]["tf32"] and counts["backward"]["tf32"]


@pytest.mark.cuda
@needs_gpu
@pytest.mark.parametrize("output", [("-o", "tiny.gguf", "--recipe", "q4_k_m"), ("-o", "folder", "--target", "vllm")])
def test_the_command_runs_on_a_gpu(command, tmp_path, output):
    saved(tmp_path / "tiny", 256)
    status, result, err = command("quantize", "tiny", *output, "--device", "cuda", "--steps", 2, "--json")
    assert status == 0 and "on the GPU" in err, err
    assert result["device"] == "cuda:0" and result["verified"]
    assert result["scores"]["tuned"]["divergence"] < result["scores"]["rounded"]["divergence"]
