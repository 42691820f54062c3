"""A ``.tflite`` file."""

from dataclasses import replace
from pathlib import Path

from torch import fx

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.runtimes.litert import RUNTIME, details_of, signature_inputs
from qatkit.deploy.writers.litert.converting import DIALECT, converted
from qatkit.deploy.writers.program.recurrent import Loop
from qatkit.deploy.writers.program.writer import ProgramWriter
from qatkit.deploy.writers.written import Written
from qatkit.formats.format import Format
from qatkit.recording.calls import Call, op_name

_CLAMPS = {"clamp": (None, None), "hardtanh": (-1, 1)}
_ABOVE_ONE = 1 + 2**-23


class LiteRTWriter(ProgramWriter):
    vendor, dialect = RUNTIME, DIALECT
    transposes_bytes = True

    def convert(self, frozen: FrozenModel, module: fx.GraphModule, outputs: list[str], path: Path) -> None:
        from qatkit.deploy.runtimes.tflite_file import TfliteFile
        from qatkit.deploy.writers.litert import edges, loops

        file = TfliteFile(converted(frozen, module, outputs))
        edges.simplify_inputs(file, frozen.inputs)
        loops.write_loops(file)
        path.write_bytes(file.packed())

    def loop(self) -> Loop:
        from qatkit.deploy.writers.litert import loops

        return loops.loop

    def describe_inputs(self, frozen: FrozenModel, written: Written) -> None:
        from qatkit.deploy.runtimes.tflite_file import TfliteFile

        file = TfliteFile(written.files[-1].read_bytes())
        for name, index in signature_inputs(file).items():
            written.types[name], (scale, zero) = file.type(index), details_of(file, index)["quantization"]
            if scale:
                written.scales[name] = scale, zero


class MicroWriter(LiteRTWriter):
    def convert(self, frozen: FrozenModel, module: fx.GraphModule, outputs: list[str], path: Path) -> None:
        """A clamp that ends at exactly 1 would become an op of its own, which TFLite Micro lacks."""
        for node in module.graph.nodes:
            if defaults := _CLAMPS.get(op_name(node) or node.target):
                call = Call(node.target, "clamp", node.args, node.kwargs)
                low, high = call.option(1, "min_val", defaults[0]), call.option(2, "max_val", defaults[1])
                if high == 1:
                    node.args, node.kwargs = (node.args[0], low, _ABOVE_ONE), {}
        module.recompile()
        super().convert(frozen, module, outputs, path)

    def weight_bytes(self, kind: str, count: int, scales: int, format: Format) -> int:
        """TFLite Micro takes 4 bits only in convolutions."""
        return super().weight_bytes(kind, count, scales, format if kind.startswith("conv") else replace(format, bits=8))


WRITER, MICRO = LiteRTWriter(), MicroWriter()
