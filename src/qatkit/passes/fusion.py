"""The passes that let a runtime fuse a recipe's quantizers with the ops around them."""

from qatkit.passes import flow
from qatkit.passes.base import Pass
from qatkit.passes.graph import Graph
from qatkit.passes.placement import format_of, fused_end, is_dynamic, is_integer_layer, quantize_output
from qatkit.plan import Fold
from qatkit.recording.dataflow import Node
from qatkit.targets import target_named


def _has_integer_outputs(graph: Graph) -> bool:
    return target_named(graph._engine.plan.target).integer_outputs


class FoldBatchNormPass(Pass):
    """``batch_norm(op(x, W)) → op(x, W′) + b′`` in the deployed model. Training still runs the batch norm."""

    def _visit(self, graph: Graph, node: Node) -> None:
        if node.kind not in ("conv", "conv_transpose", "linear") or not any(node.site.weights):
            return
        output, norm = node.outputs[0], node.outputs[0].only_consumer
        channels_second = len(output.shape) == len(node.weights[0].shape) and node.options.get("groups", 1) == 1
        if norm is None or "tensors" not in norm.options or norm.inputs[0] is not output or not channels_second:
            return
        quantizer = graph._engine.quantizers[node.site.weight]
        if quantizer._opaque or quantizer.format.granularity == "block" or norm.site.inputs:
            return
        if node.bias is None or (node.bias.origin != "activation" and len(node.bias.shape) == 1):
            mean, variance, gamma, beta = norm.options["tensors"]
            node.site.fold = Fold(norm.module, mean, variance, gamma, beta, norm.options["eps"])
            norm.site.folded = True


class QuantizeConvolutionOutputsPass(Pass):
    """``conv → [batch norm] → [ReLU] → quantize``, for targets whose integer convolutions need integer outputs.

    Matrix products have integer kernels with float outputs, which are more accurate, so theirs stay in float.
    """

    def _visit(self, graph: Graph, node: Node) -> None:
        if (
            node.kind == "conv"
            and not node.site.result
            and is_integer_layer(graph, node)
            and _has_integer_outputs(graph)
        ):
            node.site.result = quantize_output(graph, fused_end(node), format_of(graph, node.site.inputs[node.data]))


class HoistQuantizersPass(Pass):
    """Move a quantizer from the ops that use a tensor up to the op that makes it, where the two then fuse.

    That is a ReLU, or a concatenation or an average of quantized tensors. It takes every user to want the same format,
    so a concatenation that the model returns keeps each part on its own grid.
    """

    def _visit(self, graph: Graph, node: Node) -> None:
        if node.site.output is not None or len(node.outputs) != 1 or not node.outputs[0].is_float_activation:
            return
        merges = node.kind in ("cat", "avg_pool") and all(flow.source_quantizer(value) for value in node.inputs)
        if not (merges or flow.is_rectifier(node)) or not _has_integer_outputs(graph):
            return
        users = list(flow.uses(node.outputs[0], through_selections=False))
        names = [user and user[0].site.inputs.get(user[1]) for user in users]
        formats = {format_of(graph, name) for name in names if name}
        if all(name and not is_dynamic(graph, name) for name in names) and len(formats) == 1:
            quantize_output(graph, node, formats.pop())
