"""Loads the folders of ``test_tasks.py`` as their users would. It runs where optimum-onnx and transformers 4 are."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from optimum import onnxruntime as optimum

TEXTS = ["the very good film", "dull"]
CLASSES = {
    "reranker": "SequenceClassification",
    "token-classifier": "TokenClassification",
    "question-answerer": "QuestionAnswering",
    "sequence-to-sequence-model": "Seq2SeqLM",
    "speech-recognizer": "SpeechSeq2Seq",
    "CTC-speech-recognizer": "CTC",
    "language-model": "CausalLM",
}


def embeds(folder):
    from sentence_transformers import SentenceTransformer

    model, session = (
        SentenceTransformer(str(folder), backend="onnx"),
        onnxruntime.InferenceSession(folder / "model.onnx"),
    )
    batch = model.tokenizer(TEXTS, padding=True, return_tensors="np")
    expected = session.run(["sentence_embedding"], {x.name: batch[x.name] for x in session.get_inputs()})[0]
    np.testing.assert_allclose(model.encode(TEXTS), expected, atol=1e-4)


def runs(folder):
    model = getattr(optimum, f"ORTModelFor{CLASSES[folder.name]}").from_pretrained(folder)
    if "speech" in folder.name:
        wave = np.random.default_rng(0).normal(0, 0.1, 8000)
        batch = transformers.AutoProcessor.from_pretrained(folder)(wave, sampling_rate=16000, return_tensors="pt")
    else:
        batch = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS[0], return_tensors="pt")
    if not hasattr(model, "generate"):
        assert model(**batch)[0].isfinite().all()
        return
    batch.pop("token_type_ids", None)
    options = {"min_new_tokens": 5, "max_new_tokens": 5, "do_sample": False, "return_dict_in_generate": True}
    found = model.generate(**batch, **options, output_logits=True)
    ids = found.sequences[:, :-1]
    given = {**batch, "decoder_input_ids": ids}
    whole = model(
        **given if model.config.is_encoder_decoder else {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    )
    steps = torch.stack(found.logits, 1)
    assert torch.dist(whole.logits[:, -5:], steps) < 0.05 * steps.norm(), folder.name


for folder in map(Path, sys.argv[1:]):
    (embeds if folder.name == "sentence-encoder" else runs)(folder)
