"""The part of a writer that is the same for every converter which takes such a program."""

from dataclasses import replace
from pathlib import Path

from torch import fx
from torch.export import ExportedProgram

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.quiet import silenced
from qatkit.deploy.runtimes.runtime import VendorRuntime, output_name
from qatkit.deploy.writers.program.coded import ConverterDialect
from qatkit.deploy.writers.program.markers import ProgramMarkers
from qatkit.deploy.writers.program.qdq_groups import rebuilt
from qatkit.deploy.writers.program.recurrent import Loop, roll_up, scan
from qatkit.deploy.writers.writer import GraphWriter
from qatkit.deploy.writers.written import Tap, TappedFile, Written
from qatkit.formats.format import Format
from qatkit.recording.calls import ROLES
from qatkit.support.errors import QuantizationError, explained


class ProgramWriter(GraphWriter):
    """A subclass defines ``convert`` and ``packs``. The converter comes with the ``vendor``'s runtime."""

    vendor: VendorRuntime
    dialect: ConverterDialect

    def convert(self, frozen: FrozenModel, module: fx.GraphModule, outputs: list[str], path: Path) -> Written:
        """Write the file. Say how it takes its inputs, and what it computes in float if its runtime can't tell."""
        raise NotImplementedError

    def packs(self, kind: str, format: Format) -> bool:
        """Whether a layer of this kind may have two codes in a byte."""
        raise NotImplementedError

    def weight_bytes(self, kind: str, count: int, scales: int, format: Format) -> int:
        """A code takes a byte or half of one. A recurrent layer's always takes a byte."""
        is_packed = format.bits <= 4 and kind in ROLES and self.packs(kind, format)
        return super().weight_bytes(kind, count, scales, replace(format, bits=4 if is_packed else 8))

    def loop(self) -> Loop:
        """Return what a recurrent layer becomes."""
        return scan

    def lowering(self, frozen: FrozenModel) -> ProgramMarkers:
        self.vendor.require()
        if use := next((use for use in frozen.uses if use.hand_placed), None):
            raise QuantizationError(f"{use.name} is a hand-placed quantizer, and only files for ONNX can hold those")
        return ProgramMarkers(frozen)

    def write_trace(
        self, frozen: FrozenModel, program: ExportedProgram, lowering: ProgramMarkers, path: Path
    ) -> Written:
        with silenced():  # Afterwards no op works in place.
            marked = program.run_decompositions({}).module(check_guards=False)
        roll_up(marked, lowering, self.loop(), self.dialect)

        def write(file: Path, *, tapped: bool) -> tuple[Written, dict[int, int]]:
            module, taps = rebuilt(marked, lowering, self.dialect, tapped=tapped)
            further = sorted({place for place in taps.values() if place >= len(frozen.outputs)})
            outputs = [*frozen.outputs, *(f"qatkit_tap_{place}" for place in further)]
            with explained(f"{self.vendor.name}'s converter failed on the model"), silenced():
                return self.convert(frozen, module, outputs, file), taps

        def tapped_copy() -> TappedFile:
            _, taps = write(copy := path.with_name(f"tapped.{path.name}"), tapped=True)
            return TappedFile(copy, {index: Tap(output_name(place)) for index, place in taps.items()})

        written, _ = write(path, tapped=False)
        keys = tuple(map(output_name, range(len(frozen.outputs))))
        return replace(written, output_keys=keys, tapped=tapped_copy, shown_by=frozen.results())


def input_shapes(frozen: FrozenModel) -> dict[str, tuple[int | str, ...]]:
    assert frozen.traced is not None
    dims = {axis: dim for axis, dim in frozen.offered_axes().items() if axis in frozen.traced.formulas}
    return {
        name: tuple(getattr(dims[i, a], "__name__", "any") if (i, a) in dims else n for a, n in enumerate(x.shape))
        for i, (name, x) in enumerate(frozen.inputs.items())
    }
