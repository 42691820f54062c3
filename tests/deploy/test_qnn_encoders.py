"""Text encoders in Qualcomm's emulator."""

import pytest
import torch
import transformers
from torch import nn

import qatkit
from qatkit.deploy.runtimes import qnn
from tests.support import Net, snr

pytestmark = [pytest.mark.phones, pytest.mark.filterwarnings("ignore::qatkit.QuantizationWarning")]


def padded(rows):
    ids = torch.randint(3, 3000, (rows, 16))  # The compiler has a fault at just this length.
    ids[:, 12:] = 1
    return {"input_ids": ids, "attention_mask": (ids != 1).long()}


@pytest.mark.parametrize("family", ["Bert", "MPNet"])
def test_an_encoder_runs_whole_on_the_npu_with_integer_tables(family, tmp_path):
    pytest.importorskip("onnxruntime_qnn")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(**sizes, vocab_size=3000, max_position_embeddings=20)
    model = getattr(transformers, f"{family}Model")(config, add_pooling_layer=False).eval()
    example = padded(1)
    with torch.no_grad():
        wanted = model(**example)[0]
    qatkit.calibrate(qatkit.prepare(model, example, target="qnn"), [padded(16), example])
    result = qatkit.export(model, example, tmp_path / "model.onnx")
    assert result.verified and not result.float_layers and result.size < 0.45 * result.float_size
    assert snr(wanted, next(iter(qnn.RUNTIME.load(result.path)(example).values()))) > 25


def test_an_op_that_the_npu_lacks_is_named(tmp_path):
    pytest.importorskip("onnxruntime_qnn")
    model = Net(lambda net, x: net.layer(x.erf()), layer=nn.Linear(8, 8))
    qatkit.calibrate(qatkit.prepare(model, x := torch.randn(1, 8), target="qnn"), [x])
    with pytest.raises(qatkit.QuantizationError, match=r"no form on the NPU .*1 Erf"):
        qatkit.export(model, x, tmp_path / "model.onnx")
