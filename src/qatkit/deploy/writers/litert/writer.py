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
    def weight_bytes(self, kind: str, count: int, scales: int, format: Format) -> int:
        """TFLite Micro takes 4 bits only in convolutions."""
        return super().weight_bytes(kind, count, scales, format if kind.startswith("conv") else replace(format, bits=8))


WRITER, MICRO = LiteRTWriter(), MicroWriter()
