"""The copy of an ONNX file that also returns what its layers compute."""

from pathlib import Path

import onnx

from qatkit.deploy.writers.written import Tap, TappedFile


def tapped_copy(path: Path, taps: dict[int, Tap]) -> TappedFile:
    """Write it beside the file, whose external data it shares."""
    if not taps:
        return TappedFile(path, taps)
    encoded, added = path.read_bytes(), onnx.ModelProto()
    graph = (model := onnx.load_model_from_string(encoded)).graph
    if levels := [field for node in graph.node for field in node.attribute if field.name == "accuracy_level"]:
        for level in levels:
            level.i = 1  # At level 1, MatMulNBits does not round its input.
        del encoded
        encoded = model.SerializeToString()
    # QMoE rounds the inputs of 8-bit weights at every level, unless they might be replaced and so can't be packed.
    experts = {name for node in graph.node if node.op_type == "QMoE" for name in (node.input[2], node.input[5])}
    codes = (tensor for tensor in graph.initializer if tensor.name in experts)
    added.graph.input.extend(onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in codes)
    outputs = {output.name for output in graph.output}
    wanted = [tap.output for tap in taps.values()] + [tap.scale for tap in taps.values() if isinstance(tap.scale, str)]
    added.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(wanted) if name not in outputs)
    with (copy := path.with_name(f"tapped.{path.name}")).open("wb") as file:
        file.writelines((encoded, added.SerializeToString()))  # Protobuf merges them, so no weight is encoded again.
    return TappedFile(copy, taps)
