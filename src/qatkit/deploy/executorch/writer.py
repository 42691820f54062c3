"""A ``.pte`` file for XNNPACK, made by ExecuTorch's own partitioner and run by its runtime."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from qatkit.deploy.frozen import FrozenModel
from qatkit.deploy.program.coded import Dialect
from qatkit.deploy.program.writer import ProgramWriter, Session

_MOVES = ("view", "permute", "squeeze", "unsqueeze", "slice", "select", "split", "expand", "clone", "_clone", "alias")


class ExecuTorchWriter(ProgramWriter):
    name, extra, distribution = "ExecuTorch", "executorch", "executorch"
    modules = ("executorch.runtime", "executorch.backends.xnnpack.partition.xnnpack_partitioner")
    dialect = Dialect(
        float_moves=frozenset({"pad", "constant_pad_nd", "upsample_nearest2d"}),
        substitutes=frozenset({"mean", "adaptive_avg_pool2d"}),
    )
    layers = frozenset({"convolution", "linear", "addmm", "mm"})
    resizes = True

    def convert(self, frozen: FrozenModel, module: fx.GraphModule, outputs: list[str], path: Path) -> dict[str, int]:
        from executorch import exir
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        inputs = tuple(x.contiguous() for x in frozen.inputs.values())
        program = torch.export.export(module, inputs, dynamic_shapes=tuple(frozen.dynamic_axes()))
        edge = exir.to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
        in_float = _in_float(edge.exported_program().graph_module)
        with path.open("wb") as file:
            edge.to_executorch().write_to_file(file)
        return dict(in_float)

    def load(self, path: Path) -> Session:
        from executorch.runtime import Runtime

        program = Runtime.get().load_program(path)
        method = program.load_method("forward")

        def run(tensors: dict[str, Tensor], program: Any = program) -> list[Tensor]:
            return [y.clone() for y in method.execute([x.contiguous() for x in tensors.values()])]

        return run


def _in_float(module: fx.GraphModule, delegated: bool = False) -> Counter[str]:
    """Count the ops that compute in float: all outside XNNPACK, and those inside that stand between no DQ and Q."""
    found: Counter[str] = Counter()
    for node in module.graph.nodes:
        name = _name(node)
        if node.op == "get_attr" and (part := getattr(getattr(module, node.target), "original_module", None)):
            found += _in_float(part.graph_module, delegated=True)
        is_op = node.op == "call_function" and "aten" in str(node.target) and not name.startswith(_MOVES)
        if is_op and any(y.is_floating_point() for y in _results(node)) and not (delegated and _is_unit(node)):
            found[name] += 1
    return found


def _name(node: fx.Node) -> str:
    return (
        getattr(node.target, "__name__", "").removeprefix("aten.").removeprefix("quantized_decomposed.").split(".")[0]
    )


def _results(node: fx.Node) -> list[Tensor]:
    value = node.meta.get("val")
    return [y for y in (value if isinstance(value, tuple | list) else [value]) if isinstance(y, Tensor)]


def _is_unit(node: fx.Node) -> bool:
    if not node.all_input_nodes:
        return False
    source, name = node.all_input_nodes[0], _name(node)
    if name in ("relu", "hardtanh") and _name(source) in ("convolution", "linear", "addmm", "add"):
        return _is_unit(source)
    if _name(source) == "dequantize_per_token":
        return True
    ends = [
        end for user in node.users for end in (user.users if _name(user) in ("relu", "hardtanh", "getitem") else [user])
    ]
    has_kernel = name in _INTEGER
    return (
        has_kernel and _name(source).startswith("dequantize") and all(_name(end).startswith("quantize") for end in ends)
    )


_INTEGER = frozenset(
    {
        "convolution",
        "linear",
        "addmm",
        "mm",
        "add",
        "sub",
        "mul",
        "cat",
        "relu",
        "hardtanh",
        "clamp",
        "max_pool2d",
        "mean",
    }
)

WRITER = ExecuTorchWriter()
