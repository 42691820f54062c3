"""The table of language-model architectures."""

import pytest
import transformers

import qatkit
from qatkit.targets.architectures import ARCHITECTURES, GENAI, LLAMA_CPP, VLLM, classes_for
from tests.language_models import batches


def test_each_row_names_a_class_and_has_the_tensors_that_its_runtimes_need():
    assert set(ARCHITECTURES) <= set(dir(transformers))
    for name in {*classes_for(LLAMA_CPP), *classes_for(GENAI)}:
        assert ARCHITECTURES[name].name and ARCHITECTURES[name].outer and ARCHITECTURES[name].inner


def test_a_new_architecture_is_one_row(monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    model, batch = transformers.OlmoForCausalLM(transformers.OlmoConfig(**sizes, vocab_size=640)), batches(1)[0]
    with pytest.raises(qatkit.QuantizationError, match="can't write a OlmoForCausalLM for vllm"):
        qatkit.prepare(model, batch, target=VLLM)
    monkeypatch.setitem(ARCHITECTURES, "OlmoForCausalLM", ARCHITECTURES["Olmo2ForCausalLM"])
    names = qatkit.quantizers(qatkit.prepare(model, batch, target=VLLM))
    assert len(names) == 7 and all(name.startswith("model.layers.0.") for name in names)
