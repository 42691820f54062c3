"""Paddle's op types, as the kinds of recorded ops."""

import difflib
from collections.abc import Iterable
from typing import Any

from qatkit.passes.base import as_strings
from qatkit.recording.calls import ARITHMETIC
from qatkit.recording.dataflow import Node
from qatkit.support.errors import QuantizationError


def _table(*rows: tuple[str, str]) -> dict[str, frozenset[str]]:
    return {name: frozenset(kinds.split()) for names, kinds in rows for name in names.split()}


_PRODUCTS = ("mul matmul matmul_v2", "linear matmul addmm")
WEIGHT_TYPES = _table(("conv2d depthwise_conv2d", "conv"), ("conv2d_transpose", "conv_transpose"), _PRODUCTS)

# "add:1" is an add with one tensor and a number; "interpolate:nearest" one with that mode.
_SAME_NAME = (
    "square abs cumsum relu leaky_relu prelu tanh sigmoid gelu softplus softmax dropout batch_norm layer_norm "
    "instance_norm group_norm logical_and logical_not where stack meshgrid gru lstm roi_align"
)
ACTIVATION_TYPES = _table(
    _PRODUCTS,
    *((name, name) for name in _SAME_NAME.split()),
    *((f"elementwise_{name}", f"{name}:2") for name in ("add", "sub", "mul", "pow")),
    ("pool2d", "max_pool avg_pool"),
    ("scale", "add:1 sub:1 mul:1 div:1"),
    ("pow", "pow:1"),
    ("clip", "clamp clamp_min clamp_max"),
    ("relu6", "relu6 hardtanh"),
    ("swish", "silu"),
    ("hard_swish", "hardswish"),
    ("hard_sigmoid", "hardsigmoid"),
    ("mean reduce_mean", "mean"),
    ("reduce_sum", "sum"),
    ("reduce_max", "amax max"),
    ("norm p_norm", "norm linalg_norm linalg_vector_norm normalize"),
    ("argmax arg_max", "argmax"),
    ("top_k_v2", "topk"),
    ("equal", "eq"),
    ("not_equal", "ne not_equal"),
    ("greater_than", "gt greater"),
    ("greater_equal", "ge greater_equal"),
    ("less_than", "lt less"),
    ("less_equal", "le less_equal"),
    ("concat", "cat"),
    ("split", "split split_with_sizes chunk"),
    ("reshape reshape2 flatten flatten2 flatten_contiguous_range", "view reshape flatten"),
    ("transpose transpose2", "permute transpose t T mT"),
    ("squeeze squeeze2", "squeeze"),
    ("unsqueeze2", "unsqueeze"),
    ("shuffle_channel", "channel_shuffle"),
    ("slice strided_slice crop", "getitem select narrow"),
    ("gather", "index_select"),
    ("expand_v2", "expand"),
    ("tile", "repeat tile"),
    ("pad2d pad3d", "pad constant_pad_nd"),
    ("assign", "clone"),
    ("cast", "to type float double half bfloat16 type_as"),
    ("nearest_interp nearest_interp_v2", "interpolate:nearest interpolate:nearest-exact"),
    ("bilinear_interp bilinear_interp_v2", "interpolate:bilinear"),
    ("trilinear_interp", "interpolate:trilinear"),
    ("lookup_table lookup_table_v2", "embedding"),
    ("fill_constant", "full"),
    ("fill_any_like", "full_like"),
    ("fill_constant_batch_size_like", "new_full"),
    ("grid_sampler", "grid_sample grid_sampler"),
    ("box_coder", ""),
)
ALL_TYPES = WEIGHT_TYPES | ACTIVATION_TYPES

_EVERY_OPERAND = ARITHMETIC | {
    "matmul", "cat", "stack", "meshgrid", "where", "prelu", "embedding", "grid_sample", "grid_sampler", "roi_align",
    "logical_and", "eq", "ne", "gt", "ge", "lt", "le", "not_equal", "greater", "greater_equal", "less", "less_equal",
}  # fmt: skip


def kinds_of(owner: str, types: Any, table: dict[str, frozenset[str]]) -> frozenset[str]:
    """Return the kinds that a ``quantizable_op_type`` argument selects."""
    names = as_strings(owner, "quantizable_op_type", types)
    for name in names:
        if name not in table:
            closest = difflib.get_close_matches(name, table, n=1, cutoff=0)[0]
            raise QuantizationError(
                f"{owner} does not support {name!r} in quantizable_op_type; the closest is {closest!r}"
            )
    return frozenset().union(*(table[name] for name in names))


def is_among(node: Node, kinds: Iterable[str]) -> bool:
    if node.kind in ARITHMETIC:
        return f"{node.kind}:{len(node.inputs)}" in kinds
    return (f"interpolate:{node.options['mode']}" if node.kind == "interpolate" else node.kind) in kinds


def data_inputs(node: Node) -> list[int]:
    """Return the indices of the operands that an op computes on, as against its settings, biases and statistics."""
    if node.kind in _EVERY_OPERAND:
        return list(range(len(node.inputs)))
    if node.kind in ("linear", "addmm"):
        return [node.data, node.data + 1][: len(node.inputs)]
    weights = [index for index, value in enumerate(node.inputs) if value in node.weights]
    return [0, *weights][: len(node.inputs)]
