"""A ``.tflite`` file."""

from pathlib import Path

from torch import fx

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.runtimes.litert import RUNTIME, details_of, signature_inputs
from qatkit.deploy.writers.litert.builder import LiteRTBuilder
from qatkit.deploy.writers.program.coded import ConverterDialect
from qatkit.deploy.writers.program.recurrent import Loop
from qatkit.deploy.writers.program.substitutes import SUBSTITUTES
from qatkit.deploy.writers.program.writer import ProgramWriter, input_shapes
from qatkit.deploy.writers.written import Written
from qatkit.formats.format import Format
from qatkit.recording.calls import Call, op_name

_TAKE_GRIDS = frozenset({
    "cat", "stack", "maximum", "minimum", "max", "min", "where", "clamp", "hardtanh", "pad", "constant_pad_nd",
    "avg_pool2d", "adaptive_avg_pool2d", "upsample_bilinear2d", "sigmoid", "tanh", "softmax", "log_softmax", "silu",
})  # fmt: skip
_CLAMPS = {"clamp": (None, None), "hardtanh": (-1, 1)}
_ABOVE_ONE = 1 + 2**-23


class LiteRTWriter(ProgramWriter):
    """It imports the converter only to write, so that a file's size can be estimated without it."""

    vendor = RUNTIME
    dialect = ConverterDialect(
        float_constants=True, substitutes=frozenset(SUBSTITUTES), eager=_TAKE_GRIDS, builder=LiteRTBuilder
    )
    transposes_bytes = True

    def packs(self, kind: str, format: Format) -> bool:
        return True

    def convert(self, frozen: FrozenModel, module: fx.GraphModule, outputs: list[str], path: Path) -> Written:
        from qatkit.deploy.writers.litert.converting import converted

        file, written = converted(frozen, module, outputs), Written([path], input_shapes(frozen))
        path.write_bytes(file.packed())
        for name, index in signature_inputs(file).items():
            written.types[name], (scale, zero) = file.type(index), details_of(file, index)["quantization"]
            if scale:
                written.scales[name] = scale, zero
        return written

    def loop(self) -> Loop:
        from qatkit.deploy.writers.litert import loops

        return loops.loop


class MicroWriter(LiteRTWriter):
    def packs(self, kind: str, format: Format) -> bool:
        return kind.startswith("conv")

    def convert(self, frozen: FrozenModel, module: fx.GraphModule, outputs: list[str], path: Path) -> Written:
        """A clamp that ends at exactly 1 would become an op of its own, which TFLite Micro lacks."""
        for node in module.graph.nodes:
            if defaults := _CLAMPS.get(op_name(node) or node.target):
                call = Call(node.target, "clamp", node.args, node.kwargs)
                low, high = call.option(1, "min_val", defaults[0]), call.option(2, "max_val", defaults[1])
                if high == 1:
                    node.args, node.kwargs = (node.args[0], low, _ABOVE_ONE), {}
        module.recompile()
        return super().convert(frozen, module, outputs, path)


WRITER, MICRO = LiteRTWriter(), MicroWriter()
