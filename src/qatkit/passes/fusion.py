"""The steps of ``prepare`` that let a runtime fuse quantizers with the ops around them, as passes."""

from qatkit.passes.base import Pass
from qatkit.passes.graph import Graph
from qatkit.passes.placement import Placement
from qatkit.recording.dataflow import Node


class FoldBatchNormPass(Pass):
    """``batch_norm(op(x, W)) → op(x, W′) + b′`` in the deployed model. Training still runs the batch norm."""

    def _visit(self, graph: Graph, node: Node) -> None:
        if all(graph.engine.quantizers[name].takes_folds for name in node.site.weights if name):
            Placement(graph).fold(node)


class QuantizeConvolutionOutputsPass(Pass):
    """``conv → [batch norm] → [ReLU] → quantize``, for targets whose integer convolutions need integer outputs.

    Matrix products have integer kernels with float outputs, which are more accurate, so theirs stay in float.
    """

    def _visit(self, graph: Graph, node: Node) -> None:
        Placement(graph).quantize_result(node)


class HoistQuantizersPass(Pass):
    """Move a quantizer from the ops that use a tensor up to the op that makes it, where the two then fuse.

    That is a ReLU, or a concatenation or an average of quantized tensors. It takes every user to want the same format,
    so a concatenation that the model returns keeps each part on its own grid.
    """

    def _visit(self, graph: Graph, node: Node) -> None:
        Placement(graph).hoist(node)
