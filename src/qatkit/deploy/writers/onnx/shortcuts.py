"""Two shortcuts through PyTorch's ONNX exporter.

It is spared its second trace, which only decomposes, where a graph has no op that needs decomposing. And its optimizer
tries each rule only on the op that the rule starts from.
"""

import copy
import functools
import operator
from contextlib import AbstractContextManager
from typing import Any

import torch
from onnxscript import rewriter
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from qatkit.support.overriding import overridden

aten = torch.ops.aten

# The exporter has an ONNX form for these as they are. None works in place.
_HAS_ONNX_FORM = frozenset({
    "add.Tensor", "sub.Tensor", "mul.Tensor", "div.Tensor", "neg.default", "pow.Tensor_Scalar", "rsqrt.default",
    "sin.default", "cos.default", "tanh.default", "sigmoid.default", "silu.default", "gelu.default", "relu.default",
    "clamp_min.default", "mean.dim", "amax.default", "softmax.int", "layer_norm.default", "matmul.default",
    "linear.default", "embedding.default", "le.Tensor", "ge.Tensor", "ge.Scalar", "gt.Scalar", "where.Scalar",
    "where.self", "arange.default", "arange.start", "new_ones.default", "index.Tensor", "gather.default", "cat.default",
    "slice.Tensor", "select.int", "view.default", "reshape.default", "expand.default", "unsqueeze.default",
    "transpose.int", "permute.default", "t.default", "alias.default", "clone.default", "sym_size.int",
    "_assert_tensor_metadata.default",
})  # fmt: skip
_MARKERS = "onnx_symbolic._symbolic.default"
_RULES = "_DEFAULT_REWRITE_RULES"
_SIZES = (operator.add, operator.sub, operator.mul, operator.floordiv)


def _form(node: Any) -> tuple[Any, Any, Any] | None:
    """Return a node's op and arguments as the exporter takes them, or None if it has to be decomposed."""
    name, x = str(node.target).removeprefix("aten."), node.args[0] if node.args else None
    if name in _HAS_ONNX_FORM or name == _MARKERS or node.target in _SIZES:
        return node.target, node.args, node.kwargs
    if name.startswith("to.") and (dtype := node.meta["val"].dtype) != x.meta["val"].dtype:  # type: ignore[union-attr]
        return getattr(aten, "_to_copy").default, (x,), {"dtype": dtype}  # noqa: B009
    if (
        name.startswith("to.")
        or name == "contiguous.default"
        or (name == "dropout.default" and node.args[2:] == (False,))
    ):
        return aten.alias.default, (x,), {}
    if name == "mT.default":
        return aten.transpose.int, (x, -2, -1), {}
    return (aten.bitwise_and.Tensor, node.args, {}) if name == "__and__.Tensor" else None


def _is_constant_symbol(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and is_concrete_int(size)


class _Decomposed(ExportedProgram):
    def run_decompositions(self, *_: Any, **__: Any) -> ExportedProgram:
        return self


def without_decomposing(program: ExportedProgram) -> ExportedProgram:
    """Return a copy that the exporter takes as it is, or else the program itself."""
    if not all(_form(node) for node in program.graph.nodes if node.op == "call_function"):
        return program
    graph = copy.deepcopy(program.graph)
    for node in graph.nodes:
        if node.op == "call_function" and (form := _form(node)):
            node.target, node.args, node.kwargs = form
        # A size that tracing found to be constant is still a symbol, which the exporter would write as an unknown.
        if isinstance(x := node.meta.get("val"), torch.Tensor) and any(map(_is_constant_symbol, x.shape)):
            node.meta["val"] = x.new_empty([int(size) if is_concrete_int(size) else size for size in x.shape])
    parts = program.graph_signature, program.state_dict, program.range_constraints, program.module_call_graph
    return _Decomposed(program.graph_module, graph, *parts, constants=program.constants)


@functools.cache
def _indexed_rules() -> tuple[Any, ...]:
    """A rule with several results is left out. It searches the whole graph from each node, and only merges slices."""
    patterns = ((rule, vars(rule)["_target_pattern"]) for rule in getattr(rewriter, _RULES))
    return tuple(
        _only_on(rule, pattern.output_node.op_identifier())
        for rule, pattern in patterns
        if pattern.has_single_output_node
    )


def _only_on(rule: Any, op: tuple[str, str, str] | None) -> Any:
    def try_rewrite(model: Any, graph: Any, node: Any, **options: Any) -> Any:
        return rule.try_rewrite(model, graph, node, **options) if op is None or node.op_type == op[1] else None

    quick = copy.copy(rule)
    quick.try_rewrite = try_rewrite
    return quick


def indexed_rules() -> AbstractContextManager[Any]:
    """Otherwise a third of a language model's export goes into trying rules. No parameter chooses them."""
    return overridden(rewriter, _RULES, _indexed_rules())
