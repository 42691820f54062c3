"""The recipe that ``prepare`` picks by itself."""

import copy

import pytest
import torch
import transformers
from torch import nn

import qatkit
from qatkit.run.engine import engine_of
from tests.support import ConvNet

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "vocab_size": 300,
}
IDS = {"input_ids": torch.arange(32).view(2, 16), "use_cache": False}


class OwnLanguageModel(nn.Module):
    """It has nothing of transformers."""

    def __init__(self, outputs=300):
        super().__init__()
        self.tokens, self.mixed, self.head = nn.Embedding(300, 16), nn.Linear(16, 16), nn.Linear(16, outputs)

    def forward(self, ids):
        x = self.mixed(self.tokens(ids))
        return self.head((x @ x.mT).softmax(-1) @ x)


def llama(kind="LlamaForCausalLM"):
    return getattr(transformers, kind)(transformers.LlamaConfig(**SIZES, pad_token_id=0))


def whisper_encoder():
    sizes = {"d_model": 24, "encoder_layers": 1, "encoder_ffn_dim": 8, "num_mel_bins": 8, "max_source_positions": 10}
    return transformers.models.whisper.modeling_whisper.WhisperEncoder(transformers.WhisperConfig(**sizes))


def chosen(model):
    return engine_of(model).plan.request["recipe"]


@pytest.mark.parametrize(
    ("build", "example", "recipe"),
    [
        (llama, IDS, "w8a8"),
        (lambda: llama("LlamaModel"), IDS, "w8a8"),
        (lambda: llama("LlamaForSequenceClassification"), IDS, "w8a8"),
        (OwnLanguageModel, IDS["input_ids"], "w8a8"),
        (whisper_encoder, torch.ones(2, 8, 20), "w8a8"),
        (lambda: OwnLanguageModel(outputs=2), IDS["input_ids"], "int8"),
        (lambda: transformers.BertModel(transformers.BertConfig(**SIZES)), IDS["input_ids"], "int8"),
        (lambda: nn.Conv1d(1, 4, 3), torch.ones(2, 1, 20), "int8"),
    ],
)
@pytest.mark.filterwarnings("error::qatkit.QuantizationWarning")
def test_the_recipe_follows_from_the_model(build, example, recipe):
    assert chosen(qatkit.prepare(build(), example)) == recipe


@pytest.mark.parametrize(
    ("target", "recipe"),
    [
        ("llama.cpp", "q4_k_m"),
        ("onnxruntime-genai", "w4"),
        ("vllm", "w4"),
        ("openvino", "w8a8"),
        ("executorch", "w8a8"),
        ("qnn", "w8a16"),
        ("tensorrt", "fp8"),
    ],
)
@pytest.mark.filterwarnings("ignore:these", "error:this is a language model")
def test_the_recipe_follows_from_the_target_and_equals_the_named_one(target, recipe):
    model = llama()
    named = qatkit.prepare(copy.deepcopy(model), IDS, recipe, target=target)
    assert chosen(qatkit.prepare(model, IDS, target=target)) == recipe
    assert str(qatkit.quantizers(model)) == str(qatkit.quantizers(named))


def vit():
    return transformers.ViTModel(transformers.ViTConfig(**SIZES, image_size=16, patch_size=4))


@pytest.mark.parametrize(("target", "recipe"), [("litert", "w8a8"), ("executorch", "w8a8"), ("qnn", "w8a16")])
@pytest.mark.filterwarnings("ignore:these ops run in float on qnn", "error:these ops run in float on (litert|exec)")
def test_on_a_phone_every_transformer_gets_room_for_outliers(target, recipe):
    bert = transformers.BertModel(transformers.BertConfig(**SIZES))
    assert chosen(qatkit.prepare(bert, IDS["input_ids"], target=target)) == recipe
    assert chosen(qatkit.prepare(vit(), torch.ones(1, 3, 16, 16), target=target)) == recipe
    assert chosen(qatkit.prepare(ConvNet(), torch.ones(1, 3, 16, 16), target=target)) == "int8"


def test_a_vision_transformer_gets_a_zero_point_per_token_and_its_patches_in_float():
    found = qatkit.quantizers(model := qatkit.prepare(vit(), x := torch.ones(1, 3, 16, 16))).values()
    assert chosen(model) == "w8a8"
    assert {(q.format.granularity, q.format.symmetric) for q in found if q.role == "activation"} == {("token", False)}
    assert [q.role for q in found if "patch_embeddings" in q.name] == ["weight"]
    assert chosen(qatkit.prepare(vit(), x, target="tensorrt")) == "int8"


@pytest.mark.slow
def test_the_backbone_of_a_detector_with_queries_gets_its_inputs_in_float():
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    model = transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=backbone, **sizes)).eval()
    found = qatkit.quantizers(qatkit.prepare(model, torch.ones(1, 3, 16, 16))).values()
    assert {q.format.granularity for q in found if q.role == "activation"} == {"token"}
    assert any("backbone" in q.name for q in found)


def test_the_convolutions_on_a_waveform_get_their_inputs_in_float():
    convolutions = {"conv_dim": (16, 16), "conv_stride": (10, 8), "conv_kernel": (10, 8)}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**SIZES, **convolutions, mask_time_prob=0))
    found = qatkit.quantizers(qatkit.prepare(model, torch.randn(2, 800))).values()
    assert {q.format.granularity for q in found if q.role == "activation"} == {"token"}
    assert any("conv_layers.0" in q.name and q.role == "weight" for q in found)


@pytest.mark.filterwarnings("ignore:these")
def test_the_warning_of_static_scales_names_a_recipe_that_the_target_takes():
    with pytest.warns(qatkit.QuantizationWarning, match="language model.*'w8a16'"):
        qatkit.prepare(llama(), IDS, "int8", target="qnn")
