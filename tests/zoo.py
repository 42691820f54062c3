"""Unedited architectures, each as a function from a size to a model and a maker of inputs.

``full=False`` gives a tiny configuration for the tests; ``full=True`` the usual one, for the benchmark. Weights are
random. The maker takes a batch size and a sequence length.
"""

import timm
import torch
import torchvision
import transformers as hf
from timm.models import convnext, densenet, resnet, swin_transformer, vision_transformer
from torch import nn
from torch.nn.utils import parametrizations

ZOO = {}


def entry(build):
    ZOO[build.__name__] = build
    return build


def pictures(side, channels=3):
    return lambda batch, length: torch.randn(batch, channels, side, side)


def tokens(**constants):
    def make(batch, length):
        mask = torch.ones(batch, length, dtype=torch.long)
        mask[0, -2:] = 0
        return {"input_ids": torch.randint(3, 90, (batch, length)), "attention_mask": mask, **constants}

    return make


def from_timm(name, tiny, side=32):
    def build(full):
        return (timm.create_model(name), pictures(224)) if full else (tiny(), pictures(side))

    ZOO[name] = build


def mobile(name):
    """Keep the stem, the head and the first three stages, with a head that fits them."""

    def build():
        model = timm.create_model(name, num_classes=10)
        model.blocks = model.blocks[:3]
        width = model.blocks(torch.zeros(2, model.conv_stem.out_channels, 8, 8)).shape[1]
        model.conv_head = nn.Conv2d(width, model.conv_head.out_channels, 1)
        return model

    return build


from_timm("resnet50", lambda: resnet.ResNet(resnet.Bottleneck, (1, 1, 1, 1), 10, channels=(8, 8, 16, 16)))
from_timm("mobilenetv3_large_100", mobile("mobilenetv3_large_100"))
from_timm("efficientnet_b0", mobile("efficientnet_b0"))
from_timm("densenet121", lambda: densenet.DenseNet(8, (2, 2), 10))
from_timm(
    "convnext_tiny", lambda: convnext.ConvNeXt(3, 10, depths=(1, 1, 1, 1), dims=(8, 8, 16, 16), drop_path_rate=0.2)
)
from_timm(
    "vit_base_patch16_224", lambda: vision_transformer.VisionTransformer(32, 8, embed_dim=32, depth=1, num_heads=2)
)
from_timm(
    "swin_tiny_patch4_window7_224",
    lambda: swin_transformer.SwinTransformer(32, embed_dim=16, depths=(2, 1), num_heads=(2, 2), window_size=4),
)


@entry
def mobilenet_v2(full):
    stages = None if full else [[1, 8, 1, 1], [4, 16, 2, 2]]
    return torchvision.models.MobileNetV2(inverted_residual_setting=stages), pictures(224 if full else 32)


class UNet(nn.Module):
    def __init__(self, width):
        super().__init__()

        def stage(inputs, outputs):
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(True))

        self.down = nn.ModuleList([stage(3, width), stage(width, 2 * width), stage(2 * width, 4 * width)])
        self.up = nn.ModuleList(
            nn.Sequential(nn.ConvTranspose2d(2 * n * width, n * width, 2, 2, groups=n), nn.BatchNorm2d(n * width))
            for n in (2, 1)
        )
        self.merge = nn.ModuleList([stage(4 * width, 2 * width), stage(2 * width, width)])
        self.head = nn.Conv2d(width, 3, 1)

    def forward(self, image):
        skips = []
        for stage in self.down:
            skips.append(stage(nn.functional.max_pool2d(skips[-1], 2) if skips else image))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], dim=1))
        return self.head(x)


@entry
def unet(full):
    return UNet(64 if full else 8), pictures(128 if full else 16)


@entry
def conv1d(full):
    width = 256 if full else 8
    layers = nn.Conv1d(4, width, 5, padding="same"), nn.BatchNorm1d(width), nn.ReLU(), nn.MaxPool1d(2)
    rest = nn.Conv1d(width, width, 3, padding=1, padding_mode="reflect"), nn.GELU(), nn.AdaptiveAvgPool1d(1)
    model = nn.Sequential(*layers, *rest, nn.Flatten(), nn.Linear(width, 10))
    return model, lambda batch, length: torch.randn(batch, 4, 2 * length)


@entry
def conv3d(full):
    layers = nn.Conv3d(3, 8, 3), nn.BatchNorm3d(8), nn.ReLU(), nn.Conv3d(8, 8, 3, groups=2), nn.AdaptiveAvgPool3d(1)
    model = torchvision.models.video.r3d_18() if full else nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 10))
    return model, lambda batch, length: torch.randn(batch, 3, 8, *(56, 56) if full else (8, 8))


@entry
def sequential(full):
    width = 1024 if full else 16
    layers = nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(), nn.Linear(width, 10)
    return nn.Sequential(*layers), lambda batch, length: torch.randn(batch, width)


@entry
def lstm(full):
    width = 512 if full else 16
    model = nn.LSTM(width, width, 2, batch_first=True, bidirectional=True)
    return model, lambda batch, length: torch.randn(batch, length, width)


@entry
def gru(full):
    width = 512 if full else 16
    return nn.GRU(width, width, 2), lambda batch, length: torch.randn(length, batch, width)


@entry
def transformer_encoder(full):
    width, depth = (512, 6) if full else (16, 2)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True), depth)
    for matrix in (parameter for parameter in model.parameters() if parameter.dim() > 1):
        nn.init.xavier_uniform_(matrix)  # The layers start as copies of one, which a file would store once.

    def make(batch, length):
        padding = tokens()(batch, length)["attention_mask"] == 0
        return {"src": torch.randn(batch, length, width), "src_key_padding_mask": padding}

    return model, make


SMALL = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@entry
def bert(full):
    config = hf.BertConfig() if full else hf.BertConfig(**SMALL, intermediate_size=64)
    return hf.BertForMaskedLM(config), tokens()


@entry
def gpt2(full):
    config = hf.GPT2Config() if full else hf.GPT2Config(**SMALL, bos_token_id=1, eos_token_id=2)
    return hf.GPT2LMHeadModel(config), tokens()


@entry
def llama(full):
    usual = {"vocab_size": 49152, "hidden_size": 576, "num_hidden_layers": 30, "num_attention_heads": 9}
    sizes = usual | {"intermediate_size": 1536, "num_key_value_heads": 3} if full else SMALL | {"intermediate_size": 64}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, tie_word_embeddings=full)), tokens(use_cache=False)


@entry
def t5(full):
    sizes = {} if full else {"vocab_size": 100, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}

    def make(batch, length):
        return tokens(use_cache=False)(batch, length) | {"decoder_input_ids": torch.randint(90, (batch, length - 2))}

    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, decoder_start_token_id=0)), make


@entry
def whisper(full):
    sizes = {
        f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in (("layers", 1), ("ffn_dim", 48))
    }
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    tiny = sizes | ids | {"vocab_size": 100, "d_model": 24, "max_source_positions": 10, "begin_suppress_tokens": None}
    config = hf.WhisperConfig(**{} if full else tiny)

    def make(batch, length):
        features = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
        return {"input_features": features, "decoder_input_ids": torch.randint(2, 90, (batch, length))}

    return hf.WhisperForConditionalGeneration(config), make


def xlnet():
    """Its attention multiplies weights with einsum, and it subtracts an integer mask from a float."""
    config = hf.XLNetConfig(vocab_size=100, d_model=32, n_layer=1, n_head=2, d_inner=32)
    return hf.XLNetModel(config), tokens(use_mems=False)


class Siamese(nn.Module):
    """One tower called twice, with a dict in and a dict out."""

    def __init__(self, width):
        super().__init__()
        self.tower = nn.Sequential(nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, width, 3))
        self.score = nn.Linear(2 * width, 4)

    def forward(self, pair):
        left, right = (self.tower(pair[side]).mean((2, 3)) for side in ("left", "right"))
        return {"score": self.score(torch.cat([left, right], 1)), "features": (left, right)}


@entry
def called_twice_with_dicts(full):
    def make(batch, length):
        return ({"left": torch.randn(batch, 3, 12, 12), "right": 10 * torch.randn(batch, 3, 12, 12)},)

    return Siamese(256 if full else 8), make


@entry
def parametrized(full):
    width = 256 if full else 8
    convolutions = parametrizations.weight_norm(nn.Conv2d(3, width, 3)), nn.ReLU(), nn.Conv2d(width, width, 3)
    parametrizations.spectral_norm(convolutions[2])
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), parametrizations.orthogonal(nn.Linear(width, width))
    return nn.Sequential(*convolutions, *head), pictures(12)
