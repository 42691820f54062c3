"""Models of transformers in optimum's layout, and attention on ONNX Runtime's fused op."""

import onnx
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import qatkit
from qatkit.deploy.freeze import layouts
from qatkit.deploy.runtimes.ort import optimized_graph
from qatkit.jobs.scoring import sessions
from qatkit.jobs.tasks import decoding
from tests.jobs import samples

NAMES = layouts.ENCODER, layouts.DECODER, layouts.WITH_PAST


def padded():
    mask = torch.ones(3, 7, dtype=torch.long)
    mask[0, 4:] = 0
    return {"input_ids": torch.randint(5, 13, (3, 7)), "attention_mask": mask}


def bart(folder):
    sides = {
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
    }
    config = transformers.BartConfig(
        **sides, vocab_size=13, d_model=64, max_position_embeddings=32, init_std=0.3, forced_eos_token_id=None
    )
    return samples.with_tokenizer(transformers.BartForConditionalGeneration(config), folder)


@pytest.mark.parametrize(("make", "recipe"), [(samples.whisper, "int8"), (bart, "w4")])
@pytest.mark.filterwarnings("ignore:this is a language model")
@pytest.mark.slow
def test_an_encoder_decoder_writes_with_a_cache_what_the_model_does(make, recipe, tmp_path):
    model = type(make(tmp_path / "float")).from_pretrained(tmp_path / "float")
    source = {"input_features": torch.randn(3, 16, 100)} if make is samples.whisper else padded()
    batch = source | {"decoder_input_ids": torch.randint(2, 10, (3, 6))}
    qatkit.calibrate(qatkit.prepare(model, batch, recipe), [batch])
    result = qatkit.export(model, batch, out := tmp_path / "out")
    assert (
        result.verified and not result.fixed_axes and result.size == sum(f.stat().st_size for f in out.glob("*.onnx*"))
    )
    assert {*NAMES, layouts.SHARED_DATA, "config.json", "generation_config.json", "tokenizer.json"} <= {
        f.name for f in out.iterdir()
    }
    graphs = [onnx.load(out / name, load_external_data=False).graph for name in NAMES]
    places = [
        {tensor.external_data[1].value for tensor in graph.initializer if tensor.external_data} for graph in graphs
    ]
    assert places[2] and places[2] <= places[1]
    assert [x.name for x in graphs[2].output] == ["logits", "present.0.decoder.key", "present.0.decoder.value"]
    found = decoding.greedy(
        {name: sessions.open_session(out / name, "onnxruntime") for name in NAMES}, model, source, 8
    )
    logits = model(**source, decoder_input_ids=found[:, :-1]).logits
    chosen = logits.gather(2, found[:, 1:, None])[..., 0]
    is_written = (found[:, 1:] == model.config.eos_token_id).cumsum(1) == 0
    assert is_written.any() and (logits.amax(2) - chosen)[is_written].max() < 0.1 * logits.std()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.slow
def test_an_encoder_reaches_the_fused_kernels(attention, tmp_path):
    config = transformers.BertConfig(**samples.BERT | {"num_hidden_layers": 2}, attn_implementation=attention)
    model, batch = transformers.BertForTokenClassification(config).eval(), padded()
    qatkit.calibrate(qatkit.prepare(model, batch), [batch])
    with pytest.warns(qatkit.QuantizationWarning, match="gets no tokenizer"):
        result = qatkit.export(model, batch["input_ids"], f"{tmp_path}/out/")
    assert list(result.inputs) == ["input_ids", "attention_mask", "token_type_ids"]
    assert result.verified and not result.float_layers and (tmp_path / "out/config.json").exists()
    ops = [node.op_type for node in optimized_graph(tmp_path / "out/model.onnx", tmp_path).node]
    assert [ops.count(op) for op in ("MultiHeadAttention", "Gelu", "LayerNormalization", "MatMulIntegerToFloat")] == [
        2,
        2,
        5,
        13,
    ]
    assert not {"Softmax", "MatMul", "Transpose", "Erf", "ReduceMean"} & set(ops)


class Attends(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.first, self.last, self.attend = nn.Linear(16, 48), nn.Linear(16, 4), attend

    def forward(self, x, mask):
        q, k, v = self.first(x).unflatten(-1, (3, 4, 4)).permute(2, 0, 3, 1, 4)
        return self.last(self.attend(q, k, v, mask[:, None, None].bool()).transpose(1, 2).flatten(2))


SDPA = F.scaled_dot_product_attention
FORMS = {
    "no key left": (lambda q, k, v, m: SDPA(q, k, v, m), True),
    "infinite bias": (lambda q, k, v, m: SDPA(q, k, v, torch.where(m, q[..., :1], -torch.inf), scale=0.3), True),
    "causal and grouped": (lambda q, k, v, m: SDPA(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True), True),
    "divided": (lambda q, k, v, m: (~m * -1e4 + q @ k.mT / 2).softmax(-1) @ v, True),
    "scaled after its bias": (lambda q, k, v, m: ((q @ k.mT + m) * 3).softmax(-1) @ v, False),
    "one shared key": (lambda q, k, v, m: SDPA(q, k[:, :1], v[:, :1]), False),
    "over queries": (lambda q, k, v, m: (q @ k.mT).softmax(2) @ v, False),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_attention_is_fused_only_where_that_computes_the_same(form, tmp_path):
    model, example = Attends(FORMS[form][0]), (torch.randn(3, 7, 16), padded()["attention_mask"])
    example[1][1] = 0
    qatkit.calibrate(qatkit.prepare(model, example), [example])
    result = qatkit.export(model, example, tmp_path / "model.onnx")
    assert result.verified and not result.fixed_axes and ("MultiHeadAttention" in result.float_ops) == FORMS[form][1]
