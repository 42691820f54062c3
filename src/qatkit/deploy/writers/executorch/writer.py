"""A ``.pte`` file for XNNPACK, made by ExecuTorch's own partitioner."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from qatkit.deploy.freeze.frozen import AxisError, FrozenModel, is_channels_last
from qatkit.deploy.runtimes.executorch import CHANNELS_LAST, RUNTIME, memory_format
from qatkit.deploy.writers.executorch.sharing import without_copies
from qatkit.deploy.writers.program.coded import ConverterDialect, laid_out
from qatkit.deploy.writers.program.markers import ProgramMarkers
from qatkit.deploy.writers.program.writer import ProgramWriter, input_shapes
from qatkit.deploy.writers.written import Written
from qatkit.formats.format import Format
from qatkit.recording.calls import tensors_in

_MOVES = ("view", "permute", "squeeze", "unsqueeze", "slice", "select", "split", "expand", "clone", "_clone", "alias")
_INTEGER = frozenset({
    "convolution", "linear", "addmm", "mm", "add", "sub", "mul", "cat", "relu", "hardtanh", "clamp", "max_pool2d",
    "mean",
})  # fmt: skip


class ExecuTorchWriter(ProgramWriter):
    vendor = RUNTIME
    dialect = ConverterDialect(
        float_moves=frozenset({"pad", "constant_pad_nd", "upsample_nearest2d"}),
        substitutes=frozenset({"mean", "adaptive_avg_pool2d"}),
    )
    resizes = True

    def packs(self, kind: str, format: Format) -> bool:
        """XNNPACK takes 4 bits only in a matrix that has more than one scale."""
        return not kind.startswith("conv") and format.granularity != "tensor"

    def lowering(self, frozen: FrozenModel) -> ProgramMarkers:
        for axis, dim in frozen.offered_axes().items():
            if not isinstance(getattr(dim, "max", None), int):
                raise AxisError(
                    f"dynamic_shapes gives {frozen.axis_name(axis)} no upper bound, and ExecuTorch plans its memory "
                    "for the greatest size; give it one, as in torch.export.Dim('batch', max=8)"
                )
        return super().lowering(frozen)

    def convert(self, frozen: FrozenModel, module: fx.GraphModule, outputs: list[str], path: Path) -> Written:
        from executorch import exir
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        assert frozen.traced is not None
        # The runtime reads an input as it lies in memory, unchecked.
        last = [index for index, x in enumerate(frozen.inputs.values()) if is_channels_last(x)]
        traced = frozen.traced.program.example_inputs[0]  # A dynamic 1 is a 2 in these.
        inputs = tuple(laid_out(x, memory_format(index in last)) for index, x in enumerate(traced))
        fed_back = [outputs.index(y) for x, y in frozen.state.items() if list(frozen.inputs).index(x) in last]
        axes = (tuple(frozen.dynamic_axes()),)
        _flip_bytes(module, inputs)
        program = torch.export.export(_Reordered(module, last, fed_back), inputs, dynamic_shapes=axes)
        methods = {CHANNELS_LAST: last} if last else None
        edge = exir.to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()], constant_methods=methods)
        in_float = _in_float(edge.exported_program().graph_module)
        path.write_bytes(without_copies(edge.to_executorch().buffer))
        written = Written([path], input_shapes(frozen), kernels=self.vendor.kernels_from(dict(in_float)))
        for index, (name, x) in enumerate(frozen.inputs.items()):
            if x.dim() > 1:
                written.forms[name] = "channels last in memory" if index in last else "contiguous"
            if index not in last and not x.is_contiguous():
                written.warnings.append(
                    f"ExecuTorch takes only tensors that are contiguous, or channels last with four axes, and the "
                    f"example's {name} is neither; pass the file {name}.contiguous()"
                )
        return written


def _flip_bytes(module: fx.GraphModule, inputs: tuple[Tensor, ...]) -> None:
    """Make int8 codes of bytes by flipping their top bit, where the graph would cast them and quantize the floats."""
    graph, tracer = module.graph, fx.proxy.GraphAppendingTracer(module.graph)
    sources = [node for node, x in zip(graph.nodes, inputs, strict=False) if x.dtype == torch.uint8]
    for node in [node for node in graph.nodes if _name(node) == "quantize_per_tensor"]:
        cast: Any = node.args[0]
        if _name(cast) == "_to_copy" and cast.args[0] in sources and node.args[1:3] == (1.0, -128):
            with graph.inserting_before(node):
                signed: Any = fx.Proxy(cast.args[0], tracer).to(torch.int8)
                node.replace_all_uses_with((signed ^ -128).node)
    graph.eliminate_dead_code()
    module.recompile()


class _Reordered(nn.Module):
    """Runs a graph of contiguous tensors, of whose inputs and outputs some are to be channels last."""

    def __init__(self, module: fx.GraphModule, inputs: list[int], outputs: list[int]) -> None:
        super().__init__()
        self.module, self.inputs, self.outputs = module, inputs, outputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = self.module(*(x.contiguous() if i in self.inputs else x for i, x in enumerate(tensors)))
        return tuple(
            y.clone(memory_format=memory_format(True)) if i in self.outputs else y for i, y in enumerate(results)
        )


def _in_float(module: fx.GraphModule, delegated: bool = False) -> Counter[str]:
    """Count the ops that compute in float: all outside XNNPACK, and those inside that stand between no DQ and Q."""
    found: Counter[str] = Counter()
    for node in module.graph.nodes:
        name = _name(node)
        if node.op == "get_attr" and (part := getattr(getattr(module, node.target), "original_module", None)):
            found += _in_float(part.graph_module, delegated=True)
        is_op = node.op == "call_function" and "aten" in str(node.target) and not name.startswith(_MOVES)
        gives_floats = any(y.is_floating_point() for y in tensors_in(node.meta.get("val")))
        if is_op and gives_floats and not (delegated and _is_integer(node)):
            found[name] += 1
    return found


def _name(node: fx.Node) -> str:
    """ExecuTorch's own forms of the ops have their namespace in their name."""
    name = getattr(node.target, "__name__", "")
    return name.removeprefix("aten.").removeprefix("quantized_decomposed.").partition(".")[0]


def _is_integer(node: fx.Node) -> bool:
    if not node.all_input_nodes:
        return False
    source, name = node.all_input_nodes[0], _name(node)
    if name in ("relu", "hardtanh") and _name(source) in ("convolution", "linear", "addmm", "add"):
        return _is_integer(source)
    if _name(source) == "dequantize_per_token":
        return True
    ends = [
        end for user in node.users for end in (user.users if _name(user) in ("relu", "hardtanh", "getitem") else [user])
    ]
    takes_codes = name in _INTEGER and _name(source).startswith("dequantize")
    return takes_codes and all(_name(end).startswith("quantize") for end in ends)


WRITER = ExecuTorchWriter()
