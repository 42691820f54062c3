"""Tiny models and data, saved as a user would have them."""

import json
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from qatkit.jobs import loading
from qatkit.jobs.dataset import read_dataset
from qatkit.jobs.options import Options
from qatkit.jobs.settings import settings_for

WORDS = ["good", "bad", "fine", "dull", "film", "plot", "the", "very"]
BERT = {"vocab_size": 13, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}

COLOURS = ("quantize", "net.py:build", "--data", "photos", "-o", "out.onnx", "--batch-size", 4)
NETWORK = """
import os, signal, torch, numpy
from torch import nn

def transform(image):
    return torch.from_numpy(numpy.array(image.resize((8, 8)))).permute(2, 0, 1) / 255

class Network(nn.Sequential):
    classes = ["red", "green", "blue"]
    steps = 0

    def forward(self, x):
        if torch.is_grad_enabled() and self[0].weight.requires_grad:
            Network.steps += 1
            if str(Network.steps) == os.environ.get("STOP_AT") and os.environ.get("RANK", "1") == "1":
                os.kill(os.getpid(), signal.SIGINT)
        return super().forward(x) * 0.1 + 5 * x.mean((2, 3))

def build():
    print("building")
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(128, 3)
    return Network(*layers), transform
"""


def settled(model, data, output="out.onnx", **options):
    """Return the model and the data as the command has them before it prepares the model."""
    settings = settings_for(Options(model=model, output=output, data=Path(data), steps=0, **options))
    loaded = loading.load(settings, torch.float32)
    loaded.model.eval()
    return loaded, read_dataset(loaded, settings.for_task(loaded.task), SimpleNamespace(rank=0, ranks=1))


def left_behind():
    return {path.name for path in Path().iterdir()} - {"net.py", "photos", "__pycache__"}


def photos(folder, count=20, classes=("Blue", "green", "red")):
    rng = np.random.default_rng(0)
    for name in classes:
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = rng.integers(0, 100, (20, 24, 3), dtype=np.uint8)
            pixels[..., ["red", "green", "blue"].index(name.lower())] += 150
            Image.fromarray(pixels).save(folder / name / f"{index}.png")
    return folder


def sentences(count=60):
    chance = random.Random(0)
    return [" ".join(chance.choices(WORDS, k=chance.randint(4, 9))) for _ in range(count)]


def with_tokenizer(model, folder):
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    model.eval().save_pretrained(folder)
    return model


def text_classifier(folder):
    config = transformers.BertConfig(**BERT, id2label={0: "NEGATIVE", 1: "POSITIVE"}, initializer_range=0.3)
    return with_tokenizer(transformers.BertForSequenceClassification(config), folder)


def language_model(folder):
    config = transformers.GPT2Config(vocab_size=13, n_embd=32, n_layer=1, n_head=2, n_positions=32)
    return with_tokenizer(transformers.GPT2LMHeadModel(config), folder)


def sentence_encoder(folder):
    """Return the transformer, and the weight of the layer after its first token."""
    model, weight = with_tokenizer(transformers.BertModel(transformers.BertConfig(**BERT)), folder), torch.randn(8, 32)
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
    dense = {"in_features": 32, "out_features": 8, "bias": False, "activation_function": "torch.nn.Identity"}
    for name, content in {
        "modules.json": [
            {"name": k, "path": path, "type": f"sentence_transformers.models.{k}"} for path, k in kinds.items()
        ],
        "1_Pooling/config.json": {
            "word_embedding_dimension": 32,
            "pooling_mode_cls_token": True,
            "pooling_mode_mean_tokens": False,
        },
        "2_Dense/config.json": dense,
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    save_file({"linear.weight": weight}, folder / "2_Dense/model.safetensors")
    return model, weight


def with_head(folder, head, **settings):
    config = transformers.BertConfig(**BERT, initializer_range=0.3, **settings)
    return with_tokenizer(getattr(transformers, f"BertFor{head}")(config), folder)


def t5(folder):
    sizes = {"vocab_size": 13, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=3)
    return with_tokenizer(transformers.T5ForConditionalGeneration(config), folder)


def whisper(folder):
    """It hears one second."""
    sides = {
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
    }
    ids = {
        "pad_token_id": 0,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "decoder_start_token_id": 1,
        "begin_suppress_tokens": None,
    }
    config = transformers.WhisperConfig(
        **sides,
        **ids,
        vocab_size=10,
        d_model=32,
        num_mel_bins=16,
        max_source_positions=50,
        max_target_positions=12,
        init_std=0.3,
    )
    vocabulary = {
        word: index for index, word in enumerate(["<|endoftext|>", "<|startoftranscript|>", *(f"Ġ{w}" for w in WORDS)])
    }
    extractor = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1)
    transformers.WhisperProcessor(
        extractor, transformers.WhisperTokenizer(vocab=vocabulary, merges=[])
    ).save_pretrained(folder)
    (model := transformers.WhisperForConditionalGeneration(config).eval()).save_pretrained(folder)
    return model


def wav2vec2(folder, head="CTC", **settings):
    convolutions = {"conv_dim": (16, 16), "conv_stride": (10, 8), "conv_kernel": (10, 8), "num_conv_pos_embeddings": 8}
    model = getattr(transformers, f"Wav2Vec2For{head}")(
        transformers.Wav2Vec2Config(**BERT, **convolutions, num_conv_pos_embedding_groups=2, **settings)
    )
    model.eval().save_pretrained(folder)
    (folder / "vocab.json").write_text(
        json.dumps({s: i for i, s in enumerate(["<pad>", "<s>", "</s>", "<unk>", *"|abdefgil"])})
    )
    tokenizer = transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json")
    transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer).save_pretrained(folder)


def recordings(folder, count=12):
    import soundfile

    folder.mkdir()
    rng, texts = np.random.default_rng(0), sentences(count)
    for index in range(count):
        soundfile.write(folder / f"{index}.wav", rng.normal(0, 0.1, (4000 + 300 * index, 1 + index % 2)), 8000)
    (folder / "metadata.csv").write_text(
        "file_name,transcription\n" + "".join(f"{i}.wav,{t}\n" for i, t in enumerate(texts))
    )
    return folder
