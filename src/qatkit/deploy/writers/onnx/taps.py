"""The copy of an ONNX file that also returns what its layers compute."""

from pathlib import Path

import onnx

from qatkit.deploy.writers.written import Tap, TappedFile


def tapped_copy(path: Path, taps: dict[int, Tap]) -> TappedFile:
    """Write it beside the file, whose external data it shares."""
    if not taps:
        return TappedFile(path, taps)
    graph = (model := onnx.load(path, format="protobuf", load_external_data=False)).graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.name == "accuracy_level":  # At level 1, MatMulNBits does not round its input.
            attribute.i = 1
    # QMoE rounds the inputs of 8-bit weights at every level, unless they might be replaced and so can't be packed.
    experts = {name for node in graph.node if node.op_type == "QMoE" for name in (node.input[2], node.input[5])}
    codes = (tensor for tensor in graph.initializer if tensor.name in experts)
    graph.input.extend(onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in codes)
    outputs = {output.name for output in graph.output}
    wanted = [tap.output for tap in taps.values()] + [tap.scale for tap in taps.values() if isinstance(tap.scale, str)]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(wanted) if name not in outputs)
    (copy := path.with_name(f"tapped.{path.name}")).write_bytes(model.SerializeToString())
    return TappedFile(copy, taps)
