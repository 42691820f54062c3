"""The passes that turn quantized weights into stored codes. They go on with a copy of the user's model."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qatkit import kernels
from qatkit.compat.paddle.layers.absmax import RULES, AbsMaxQuantizer
from qatkit.compat.paddle.layers.threshold import Dequantizer, ThresholdQuantizer
from qatkit.compat.paddle.ops.arguments import check_bits
from qatkit.compat.paddle.ops.arithmetic import broadcast_threshold, top_code
from qatkit.passes.base import Pass
from qatkit.passes.graph import Graph
from qatkit.plan import Site
from qatkit.recording.calls import Call
from qatkit.recording.dataflow import Node, Value
from qatkit.recording.frames import lookup
from qatkit.run.attachment import PlannedForward
from qatkit.run.observing import Observe
from qatkit.run.simulation import SIMULATE
from qatkit.snapshots import device_of, evaluating
from qatkit.support.checks import check_bool, check_choice
from qatkit.support.errors import QuantizationError
from qatkit.support.torch_internals import tensor_tables

_TINY = 1e-8


class _Weight(NamedTuple):
    """A weight with an abs-max quantizer.

    Attributes:
        holder: the quantizer that a pass placed, or the path of one that was placed by hand.
        readers: the ops that take the weight through this quantizer.
    """

    holder: ThresholdQuantizer | str
    rule: AbsMaxQuantizer
    value: Value
    readers: list[Node]


def _weights(graph: Graph, round_type: int) -> list[_Weight]:
    found: dict[AbsMaxQuantizer, _Weight] = {}
    for node in graph.nodes:
        holder: Any
        if node.site.weights:
            holder, value = graph.engine.quantizers[node.site.weight], node.weights[0]
            rule = getattr(holder, "rule", None)
        elif node.kind == "fake_quantize" and not node.key and node.inputs[0].origin == "weight":
            holder, value, rule = node.module, node.inputs[0], lookup(graph.engine.root, node.module)
        else:
            continue
        if isinstance(rule, AbsMaxQuantizer) and rule.round_type == round_type and not rule.observe_only:
            found.setdefault(rule, _Weight(holder, rule, value, [])).readers.append(node)
    return list(found.values())


def _current_values(graph: Graph, weights: list[_Weight]) -> dict[nn.Module, Tensor]:
    """Run the example, and return the tensor that each quantizer gets: after parametrizations and preprocessing."""
    seen: dict[nn.Module, Tensor] = {}

    def note(site: Site, call: Call, grid: Any) -> None:
        if any(site.weights) and isinstance(quantizer := graph.engine.quantizers[site.weight], ThresholdQuantizer):
            weight = call.weights()[0]
            if quantizer.rounds:
                seen[quantizer.rule] = weight if quantizer.transform is None else quantizer.transform(weight, True)

    hooks = [w.rule.register_forward_pre_hook(lambda rule, args: seen.update({rule: args[0]})) for w in weights]
    model = graph.module()
    try:
        with evaluating(model), graph.engine.running(Observe(SIMULATE, on_site=note)):
            graph.example.copied().map(lambda tensor: tensor.to(device_of(model))).call(model)
    finally:
        for hook in hooks:
            hook.remove()
    return seen


def to_codes(weight: Tensor, threshold: Tensor, top: int, *, full_range: bool = False) -> Tensor:
    """Return ``weight`` in steps of ``threshold / top``, which broadcasts to it.

    The result is clipped to ±top and not rounded. With ``full_range`` it is rounded, and may reach ``-top - 1``.
    """
    threshold = torch.where(threshold == 0, _TINY, threshold)
    if full_range:
        return torch.round(weight / threshold * top).clamp(-top - 1, top)
    return weight.clamp(-threshold, threshold) / threshold * top


def bias_corrected(weight: Tensor, codes: Tensor, threshold: Tensor, top: int) -> Tensor:
    """Return unrounded codes whose values have the mean and the deviation of ``weight``, for each threshold."""
    values = kernels.divide(codes * threshold, top)
    shape = [1] * (weight.dim() - threshold.dim()) + list(threshold.shape)
    axes = [axis for axis, size in enumerate(shape) if size == 1]
    wanted, found = (tensor.std(axes, correction=0, keepdim=True) for tensor in (weight, values))
    gain = torch.where(found == 0, 1.0, wanted / (found + _TINY))
    return to_codes(gain * (values + (weight - values).mean(axes, keepdim=True)), threshold, top)


def _as_integers(codes: Tensor, bits: int) -> Tensor:
    top = top_code(bits)
    return codes.round().clamp(-top - 1, top).to(torch.int8 if bits <= 8 else torch.int16)


def _replace(root: nn.Module, old: Tensor, codes: Tensor) -> None:
    """Put ``codes`` wherever the model holds ``old``."""
    new = nn.Parameter(codes, requires_grad=False)
    for module in root.modules():
        for held in tensor_tables(module):
            held.update({name: new for name, tensor in held.items() if tensor is old})


class _Freezing(Pass):
    _round_type: int
    _needs: str

    def __init__(self, bias_correction: bool, *, as_integers: bool, holds_codes: bool = False) -> None:
        check_bool(self._name, "bias_correction", bias_correction)
        self._corrects, self._as_integers, self._holds_codes = bias_correction, as_integers, holds_codes

    def _run(self, graph: Graph) -> None:
        if not _weights(graph, self._round_type):
            raise QuantizationError(f"{self._name} found no weight to freeze; apply {self._needs} first")
        graph.leave_original()
        weights = _weights(graph, self._round_type)
        tensors = _current_values(graph, weights)
        frozen = [
            (weight, *self._codes(weight.rule, tensors[weight.rule])) for weight in weights if weight.rule in tensors
        ]
        for weight, codes, threshold in frozen:
            self._install(graph, weight, codes, threshold)

    @torch.no_grad()
    def _codes(self, rule: AbsMaxQuantizer, tensor: Tensor) -> tuple[Tensor, Tensor]:
        if not tensor.isfinite().all():
            raise QuantizationError(f"{self._name}: a weight holds NaN or infinity; training has diverged")
        top, wide = top_code(rule.bits), tensor.float()
        if self._holds_codes:
            if not rule.records or not torch.equal(wide, wide.round().clamp(-top - 1, top)):
                raise QuantizationError(f"{self._name}: round_type='adaround' needs weights that hold codes already")
            return tensor.detach(), rule.scale.clone()
        threshold = rule.threshold(wide)
        shaped = broadcast_threshold(threshold, wide, rule.axis)
        codes = to_codes(wide, shaped, top, full_range=rule.round_type == 0).round()
        if self._corrects:
            codes = bias_corrected(wide, codes, shaped, top).round()
        return _as_integers(codes, rule.bits) if self._as_integers else codes.to(tensor.dtype), threshold

    def _install(self, graph: Graph, weight: _Weight, codes: Tensor, threshold: Tensor) -> None:
        holder, rule, value, readers = weight
        root = graph.engine.root
        # The codes take the weight's own place, unless something else reads it or it is computed.
        in_place = value.producer is None and value.path is not None and set(value.consumers) <= set(readers)
        if in_place:
            _replace(root, lookup(root, value.path or ""), codes)
        frozen = Dequantizer(threshold, rule.bits, rule.axis, codes, value.path if in_place else None)
        if isinstance(holder, str):
            parent, _, name = holder.rpartition(".")
            frozen.forward = PlannedForward(frozen, holder, graph.engine)  # type: ignore[method-assign]
            setattr(lookup(root, parent), name, frozen)
            return
        holder.replace_rule(frozen)
        holder.preprocess = None
        holder.spelling = "dequantize_linear({})" if self._round_type == 0 else "fake_dequantize({})"
        sources = [graph.engine.quantizers[name] for node in readers for name in node.site.inputs.values()]
        has_codes = len(sources) == len(readers) and all(getattr(source, "has_threshold", False) for source in sources)
        holder.multiplies_codes = self._round_type == 1 and has_codes


class QuantizationFreezePass(_Freezing):
    """Turn the result of ``QuantizationTransformPass`` into integer arithmetic.

    Each weight becomes its codes, stored as floats. The op multiplies codes by codes, the sums are scaled, and the
    bias is added last. Widths and types are read from the quantizers, so the arguments that repeat them have no effect.

    Args:
        bias_correction: adjust the codes so that each channel keeps its mean and its deviation.
        round_type: ``"round"``, or ``"adaround"`` if the weights hold codes already, under the thresholds that their
            quantizers last saw.
    """

    _round_type, _needs = 1, "QuantizationTransformPass"

    def __init__(
        self,
        *,
        bias_correction: bool = False,
        weight_bits: int = 8,
        activation_bits: int = 8,
        round_type: str = "round",
        weight_quantize_type: str = "abs_max",
        quantizable_op_type: Iterable[str] | None = None,
    ) -> None:
        check_bits(self._name, "weight_bits", weight_bits)
        check_bits(self._name, "activation_bits", activation_bits)
        check_choice(self._name, "round_type", round_type, ("round", "adaround"))
        check_choice(self._name, "weight_quantize_type", weight_quantize_type, RULES)
        super().__init__(bias_correction, as_integers=False, holds_codes=round_type == "adaround")


class QuantWeightPass(_Freezing):
    """``dequantize_linear(quantize_linear(W)) → dequantize_linear(codes)``. Activations are untouched.

    Args:
        quant_bits: has no effect, since each quantizer knows its own width.
        save_int_weight: store the codes as int8, or int16 beyond 8 bits; otherwise as floats.
    """

    _round_type, _needs = 0, "QuantizationTransformPassV2 (without a recipe) or ReplaceFakeQuantDequantPass"

    def __init__(self, *, bias_correction: bool = False, quant_bits: int = 8, save_int_weight: bool = True) -> None:
        check_bits(self._name, "quant_bits", quant_bits)
        check_bool(self._name, "save_int_weight", save_int_weight)
        super().__init__(bias_correction, as_integers=save_int_weight)


class ConvertToInt8Pass(Pass):
    """Store frozen weights as int8, or int16 beyond 8 bits. ``quantizable_op_type`` has no effect."""

    def __init__(self, *, quantizable_op_type: Iterable[str] | None = None) -> None:
        pass

    def _run(self, graph: Graph) -> None:
        root = graph.engine.root
        frozen = [module for module in root.modules() if isinstance(module, Dequantizer)]
        if not frozen:
            raise QuantizationError(f"{self._name} found no frozen weight; apply QuantizationFreezePass first")
        for module in frozen:
            codes: Any = module.codes if module.weight_path is None else lookup(root, module.weight_path)
            _replace(root, codes, _as_integers(codes.detach().float(), module.bits))
