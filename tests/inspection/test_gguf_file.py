import json

import numpy as np
import pytest

gguf = pytest.importorskip("gguf")


@pytest.mark.parametrize("tokens", [0, 3, 5000])
def test_the_header_and_the_risks_of_a_gguf_file(tmp_path, run, tokens):
    writer = gguf.GGUFWriter(path := tmp_path / "model.gguf", "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([str(index) for index in range(tokens)])
    writer.add_tensor("blk.0.ffn_up.weight", np.zeros((2, 96), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    found = json.loads(run(path, "--json")[1])
    assert (found["recipe"], found["tokens"], found["types"]["F16"]["parameters"]) == ("Q4_K_M", tokens or None, 192)
    assert [risk["kind"] for risk in found["risks"]] == ["no_pre_tokenizer", "fallback_types"]
