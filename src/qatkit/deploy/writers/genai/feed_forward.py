"""A block's feed-forward network: a dense one, or a mixture of experts on ONNX Runtime's QMoE."""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from qatkit.deploy.writers.genai.graph import HIDDEN, DecoderGraph
from qatkit.deploy.writers.genai.layers import INT8_INPUTS
from qatkit.support.errors import QuantizationError
from qatkit.targets.genai import GENAI


def feed_forward(graph: DecoderGraph, at: str, x: ir.Value) -> ir.Value:
    terms = [_dense(graph, at, x, kind) for kind in ("", "_shexp") if graph.has(f"{at}ffn_down{kind}")]
    if graph.has(gate := f"{at}ffn_gate_inp_shexp"):
        terms = [graph.emit("Mul", gate, *terms, graph.emit("Sigmoid", gate, graph.linear(x, gate)))]
    if graph.has(f"{at}ffn_down_exps"):
        terms.append(_mixture(graph, at, x))
    return terms[0] if len(terms) == 1 else graph.emit("Add", f"{at}ffn_sum", *terms)


def _dense(graph: DecoderGraph, at: str, x: ir.Value, kind: str) -> ir.Value:
    """``kind`` ends the names of its layers. A first layer that is twice as wide as the last holds the gates too."""
    up: ir.Value | None
    if graph.has(f"{at}ffn_gate{kind}"):
        gate, up = graph.linear(x, f"{at}ffn_gate{kind}"), graph.linear(x, f"{at}ffn_up{kind}")
    else:
        first = f"{at}ffn_up{kind}" if graph.has(f"{at}ffn_up{kind}") else f"{at}ffn_gate_up{kind}"
        gate, up = graph.linear(x, first), None
        if graph.module(first).weight.numel() == 2 * graph.module(f"{at}ffn_down{kind}").weight.numel():
            gate, up = graph.emit_many(2, "Split", f"{at}halves", gate, axis=-1, num_outputs=2)
    x = graph.activate(at, gate, graph.decoder.activation)
    return graph.linear(x if up is None else graph.emit("Mul", f"{at}gated", x, up), f"{at}ffn_down{kind}")


def _mixture(graph: DecoderGraph, at: str, x: ir.Value) -> ir.Value:
    """The op weighs the experts with the highest logits by the softmax of those. Other routers are brought to that."""
    name, emit = f"{at}ffn_gate_inp", graph.emit
    router, logits = graph.module(name), graph.linear(x, name)
    has_sigmoid = graph.has(f"{at}exp_probs_b.bias")
    logits = _sigmoid_choices(graph, name, router, logits) if has_sigmoid else logits
    rows = emit("Reshape", name, logits, graph.numbers([-1, len(router.weight)]))
    y = _experts(graph, at, x, rows, router.top_k)
    if not getattr(router, "norm_topk_prob", True):
        weights = emit("Exp" if has_sigmoid else "Softmax", name, logits)
        share = emit("ReduceSum", name, _top(graph, name, weights, router.top_k)[0], graph.numbers([-1]))
        y = emit("Mul", f"{at}experts", y, share)
    return graph.times(f"{at}experts", y, getattr(router, "routed_scaling_factor", 1))


def _top(graph: DecoderGraph, name: str, x: ir.Value, count: int) -> Any:
    return graph.emit_many(2, "TopK", name, x, graph.numbers([count]), axis=-1)


def _only(graph: DecoderGraph, name: str, x: ir.Value, indices: ir.Value) -> ir.Value:
    """Hide all but these entries of the last axis."""
    hidden = graph.emit("Expand", name, graph.numbers(HIDDEN, np.float32), graph.emit("Shape", name, x))
    kept = graph.emit("GatherElements", name, x, indices, axis=-1)
    return graph.emit("ScatterElements", name, hidden, indices, kept, axis=-1)


def _sigmoid_choices(graph: DecoderGraph, name: str, router: Any, logits: ir.Value) -> ir.Value:
    """Return the logarithms of the chosen experts' scores. A bias, and the best groups, count only for the choice."""
    emit, bias = graph.emit, graph.floats(f"{name}.bias", router.e_score_correction_bias.float())
    scores = emit("Add", name, emit("Sigmoid", name, logits), bias)
    if router.topk_group < router.num_group:
        groups = graph.by_head(name, scores, len(router.weight) // router.num_group)
        merits = emit("ReduceSum", name, _top(graph, name, groups, 2)[0], graph.numbers([-1]), keepdims=0)
        merits = _only(graph, name, merits, _top(graph, name, merits, router.topk_group)[1])
        is_out = emit("Equal", name, graph.by_head(name, merits, 1), graph.numbers(HIDDEN, np.float32))
        scores = graph.flat(name, emit("Where", name, is_out, graph.numbers(HIDDEN, np.float32), groups))
    logs = emit("Neg", name, emit("Softplus", name, emit("Neg", name, logits)))
    return _only(graph, name, logs, _top(graph, name, scores, router.top_k)[1])


def _experts(graph: DecoderGraph, at: str, x: ir.Value, logits: ir.Value, chosen: int) -> ir.Value:
    names = f"{at}ffn_gate_up_exps", f"{at}ffn_down_exps"
    module, path = graph.parent(names[0]), graph.paths[names[0]].rpartition(".")[0]
    graph.layers.left.pop(path, None)  # In float, a loop over the experts looks like a layer.
    stacks: list[Any] = [
        graph.layers.take(p).weight if (p := graph.paths[n]) in graph.layers.left else None for n in names
    ]
    if len({None if stack is None else (stack.bits, stack.groups.block) for stack in stacks}) > 1:
        raise QuantizationError(f"{path}: {GENAI} needs one format for all the weights of a block's experts")
    inputs: list[ir.Value | None] = []
    for name, stack in zip(names, stacks, strict=True):
        weight = graph.tensor(name).mT if getattr(module, "is_transposed", False) else graph.tensor(name)
        rows = _rows(graph, weight, has_gates=name == names[0])
        if stack is None:
            inputs.append(graph.floats(f"{name}.weight", weight.flatten(0, 1)[rows]))
        else:
            inputs += graph.stored(name, [stack], stacked=rows)
        bias = graph.tensor(f"{name}.bias").flatten()[rows] if graph.has(f"{name}.bias") else None
        inputs.append(None if bias is None else graph.floats(f"{name}.bias", bias))
    settings = {"k": chosen, "normalize_routing_weights": 1, "activation_type": "swiglu", "swiglu_fusion": 1}
    if hasattr(module, "limit"):  # gpt-oss clamps both halves, and adds 1 to the one that is gated.
        settings |= {
            "activation_alpha": float(module.alpha),
            "activation_beta": 1.0,
            "swiglu_limit": float(module.limit),
        }
    else:
        settings |= {"activation_alpha": 1.0, "activation_beta": 0.0}
    if (stack := stacks[0]) is not None:
        settings |= {"expert_weight_bits": stack.bits, "block_size": stack.groups.block, "accuracy_level": INT8_INPUTS}
    return graph.emit("ort.MoE" if stack is None else "ort.QMoE", f"{at}experts", x, logits, *inputs, **settings)


def _rows(graph: DecoderGraph, stack: Tensor, *, has_gates: bool) -> Tensor:
    """Return the indices of each expert's rows in the op's order, in which gates and what they gate take turns."""
    rows = torch.arange(stack.shape[:2].numel(), device=stack.device).view(stack.shape[:2])
    if has_gates and not graph.model.architecture.interleaves_experts:
        return rows.unflatten(1, (2, -1)).mT.flatten(1)
    return rows
