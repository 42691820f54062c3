"""The projector file, whose image features in llama.cpp are those of transformers."""

import json
import os
import re

import pytest
import torch

import qatkit
from qatkit import QuantizationError, QuantizationWarning
from qatkit.deploy.runtimes import llama_cpp
from tests import families
from tests.language_models import VOCABULARY, tokenizer, transformers, whole_log, with_marks

gguf, Image = pytest.importorskip("gguf"), pytest.importorskip("PIL.Image")
pytestmark = pytest.mark.filterwarnings("error::qatkit.QuantizationWarning", "ignore:.*never reached it")
needs_mtmd = pytest.mark.skipif(not llama_cpp.installed("mtmd-cli"), reason="llama.cpp is not on PATH")
EXAMPLE = torch.arange(20, 52).view(2, 16)
MEAN, DEVIATION = [0.4, 0.5, 0.6], [0.3, 0.25, 0.2]
SIGLIP = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
SIGLIP |= {"image_size": 56, "patch_size": 7}
QWEN = {"hidden_size": 32, "intermediate_size": 48, "depth": 3, "num_heads": 2, "num_position_embeddings": 64}
QWEN |= {"patch_size": 7, "out_hidden_size": families.HIDDEN, "deepstack_visual_indexes": [1]}
LLAMA = {"model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 128}
LLAMA |= {"num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
SMOLVLM_MARKS = ("<fake_token_around_image>", "<global-img>", "<row_1_col_1>", "\n\n")


def saved(family, folder, **changes):
    """Return a model from its folder. ``changes`` are to the config of its vision tower."""
    torch.manual_seed(0)
    if family in families.FAMILIES:
        settings = families.FAMILIES[family](folder).config.to_dict()
    else:
        settings = {"text_config": dict(LLAMA), "pad_token_id": 0, "image_token_id": 5, "model_type": family}
        with_marks(tokenizer("smollm"), *SMOLVLM_MARKS)[0].save_pretrained(folder)
    settings["vision_config"] = (QWEN if "qwen" in family else SIGLIP) | changes
    if family == "qwen3_5":
        del settings["vision_config"]["deepstack_visual_indexes"]
    model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(**settings))
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * (0.2 if parameter.dim() == 1 else parameter[0].numel() ** -0.5)
    model.save_pretrained(folder)
    images = {"image_mean": MEAN, "image_std": DEVIATION, "do_image_splitting": False}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    return transformers.AutoModelForImageTextToText.from_pretrained(folder)


def exported(model, folder):
    return qatkit.export(qatkit.prepare(model, EXAMPLE, "q8_0"), EXAMPLE, folder / "model.gguf", verify=False)


@torch.no_grad()
def features(model, photo):
    """Return a row for each token of the image, with those for the deeper blocks after its own."""
    if "qwen" in model.config.model_type:
        processor = transformers.Qwen2VLImageProcessor(patch_size=7, do_resize=False)
        inputs = processor(photo, image_mean=MEAN, image_std=DEVIATION, return_tensors="pt")
        found = model.model.visual(inputs.pixel_values, inputs.image_grid_thw)
        return torch.cat([found.pooler_output, *(found.get("deepstack_features") or ())], -1)
    pixels = torch.tensor([*photo.tobytes()]).view(56, 56, 3) / 255
    pixels = ((pixels - torch.tensor(MEAN)) / torch.tensor(DEVIATION)).permute(2, 0, 1)[None]
    pixels = pixels if model.config.model_type == "gemma3" else pixels[None]
    return model.model.get_image_features(pixels).pooler_output[0]


def assert_same_features(model, result):
    """llama.cpp prints both ends of the first row, and figures of all rows."""
    photo = Image.frombytes("RGB", (56, 56), bytes(torch.randint(256, (56 * 56 * 3,)).tolist()))
    photo.save(path := result.path.with_name("photo.png"))
    command = [
        "llama-mtmd-cli",
        "-m",
        result.path,
        "--mmproj",
        result.projector,
        "--image",
        path,
        "-p",
        "The",
        "--jinja",
    ]
    command += ["-n", "1", "-t", "1", "-c", "512", "--no-warmup", "--verbose"]
    done = whole_log(command, "END MTMD_DEBUG_EMBEDDINGS", env=os.environ | {"MTMD_DEBUG_EMBEDDINGS": "1"})
    shown = (done.stdout + done.stderr).partition("END MTMD_DEBUG_EMBEDDINGS")[0].partition("Shape: ")[2]
    found = torch.tensor([float(number) for number in re.findall(r"-?\d+\.\d{6}\b", shown)])
    rows = features(model, photo)
    figures = torch.stack([rows.mean(), rows.std(correction=0), rows.min(), rows.max()])
    assert shown.startswith(f"[{rows.shape[1]}, {rows.shape[0]}]")
    expected = torch.cat([rows[0, :16], rows[0, -16:], figures])
    torch.testing.assert_close(found[:36], expected, rtol=0, atol=0.01 * float(rows.std()))


@needs_mtmd
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("idefics3", {}),
        pytest.param("smolvlm", {"intermediate_size": 32}, marks=pytest.mark.slow),
        *(pytest.param(family, {}, marks=pytest.mark.slow) for family in ("gemma3", "qwen3_vl", "qwen3_5")),
    ],
)
def test_llama_cpp_sees_what_the_model_sees(family, changes, tmp_path):
    result = exported(model := saved(family, tmp_path / "tiny", **changes), tmp_path)
    assert result.projector == tmp_path / "mmproj-model.gguf" and str(result.projector) in str(result)
    assert result.size == result.path.stat().st_size and result.projector_size == result.projector.stat().st_size
    assert_same_features(model, result)


@needs_mtmd
@pytest.mark.slow
def test_adapters_of_the_tower_are_in_the_file(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["connector"], init_lora_weights=False)
    model = peft.get_peft_model(saved("idefics3", tmp_path / "tiny"), config).eval()
    model.get_base_model().model.connector.modules_to_save.default.modality_projection.proj.weight.data *= -2
    assert_same_features(model.get_base_model(), exported(model, tmp_path))


def test_a_folder_without_a_processor_gets_the_defaults_and_a_broken_one_is_named(tmp_path):
    model, processor = saved("idefics3", tmp_path / "tiny").bfloat16(), tmp_path / "tiny/preprocessor_config.json"
    processor.write_text("{")
    with pytest.raises(QuantizationError, match="image processor"):
        exported(model, tmp_path)
    assert not [*tmp_path.glob("*.gguf")]
    processor.unlink()
    fields = gguf.GGUFReader(qatkit.export(model, EXAMPLE, tmp_path / "model.gguf", verify=False).projector).fields
    assert fields["clip.vision.image_std"].contents() == [0.5] * 3
    assert fields["clip.vision.preproc_image_size"].contents() == 4 * 56


@pytest.mark.parametrize(
    ("family", "said"),
    [("idefics3", "hidden_act = relu"), pytest.param("llava", "not for llava", marks=pytest.mark.slow)],
)
def test_a_tower_that_llama_cpp_would_get_wrong_is_left_out(family, said, tmp_path):
    model = saved(family, tmp_path / "tiny", hidden_act="relu")
    with pytest.warns(QuantizationWarning, match=f"only the text tower.*{said}"):
        assert exported(model, tmp_path).projector is None
    assert [path.name for path in tmp_path.glob("*.gguf")] == ["model.gguf"]
