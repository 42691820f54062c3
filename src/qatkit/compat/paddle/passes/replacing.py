"""The passes that change the format of the quantizers that are there."""

from qatkit.compat.paddle.layers.absmax import AbsMaxQuantizer
from qatkit.compat.paddle.layers.threshold import FUSED, OBSERVER, QDQ, ThresholdQuantizer
from qatkit.compat.paddle.ops.arguments import check_bits
from qatkit.passes.base import Pass
from qatkit.passes.graph import Graph
from qatkit.recording.dataflow import Node
from qatkit.recording.frames import lookup
from qatkit.support.errors import warn


def _placed_by_passes(graph: Graph) -> list[ThresholdQuantizer]:
    return [quantizer for quantizer in graph.engine.quantizers.values() if isinstance(quantizer, ThresholdQuantizer)]


class TransformForMobilePass(Pass):
    """Rename ``fake_quantize`` and ``fake_dequantize`` to ``quantize`` and ``dequantize``. No number changes."""

    def _run(self, graph: Graph) -> None:
        for quantizer in _placed_by_passes(graph):
            if quantizer.spelling != FUSED:
                quantizer.spelling = quantizer.spelling.replace("fake_", "")


class ReplaceFakeQuantDequantPass(Pass):
    """Turn hand-placed and fused fake quantizers, and observers too, into quantize and dequantize pairs.

    Thresholds are kept, but ties now go to even and the lowest code comes into use, so results can change; a warning
    says how. A quantizer or observer that reads an observer's result is bypassed. The graph goes on with a copy.

    Args:
        quant_bits: the width of the observers, which have none of their own.
    """

    def __init__(self, *, quant_bits: int = 8) -> None:
        check_bits(self._name, "quant_bits", quant_bits)
        self._bits = quant_bits

    def _run(self, graph: Graph) -> None:
        graph.leave_original()
        layers = [node for node in graph.nodes if node.kind in ("fake_quantize", "observer") and not node.key]
        # A frozen weight keeps its node, but has no rule left to change.
        layers = [node for node in layers if isinstance(lookup(graph.engine.root, node.module), AbsMaxQuantizer)]
        bypassed = {node.module for node in layers} - {node.module for node in layers if not _reads_observer(node)}
        rules: list[AbsMaxQuantizer] = []
        for node in layers:
            rule = lookup(graph.engine.root, node.module)
            if node.module in bypassed:
                rule.observe_only, node.attributes["format"] = True, "bypassed"
            else:
                node.attributes["format"] = "quantize_linear, dequantize_linear"
                rules.append(rule)
        dropped = self._drop_readers_of_observers(graph)
        for quantizer in _placed_by_passes(graph):
            if quantizer.spelling in (FUSED, OBSERVER) and quantizer.name not in dropped:
                rules.append(quantizer.rule)
                quantizer.spelling = QDQ
        observers = sum(rule.observe_only for rule in set(rules))
        for rule in rules:
            rule.bits, rule.round_type, rule.observe_only = self._bits if rule.observe_only else rule.bits, 0, False
        for quantizer in _placed_by_passes(graph):
            quantizer.follow_rule()
        if rules:
            warn(
                f"{len(set(rules))} quantizers now round ties to even and use the lowest code; {observers} of them "
                f"were observers; {len(bypassed | dropped)} that followed an observer are bypassed, and their "
                "thresholds unused"
            )

    @staticmethod
    def _drop_readers_of_observers(graph: Graph) -> set[str]:
        fused = {quantizer.name for quantizer in _placed_by_passes(graph) if quantizer.spelling == FUSED}
        dropped = set()
        for node in graph.nodes:
            for index, name in list(node.site.inputs.items()):
                maker = node.inputs[index].producer
                if name in fused and maker is not None and (maker.kind == "observer" or maker.site.observers):
                    dropped.add(node.site.inputs.pop(index))
        return dropped


def _reads_observer(node: Node) -> bool:
    maker = node.inputs[0].producer
    return maker is not None and maker.kind == "observer"
