"""The part of a writer that is the same for every converter which takes such a program."""

from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.quiet import silenced
from qatkit.deploy.runtimes.runtime import KernelChoice, VendorRuntime, output_name
from qatkit.deploy.writers.program.coded import ConverterDialect
from qatkit.deploy.writers.program.markers import ProgramMarkers
from qatkit.deploy.writers.program.qdq_groups import Program, rebuilt
from qatkit.deploy.writers.program.recurrent import Loop, roll_up, scan
from qatkit.deploy.writers.writer import GraphWriter
from qatkit.deploy.writers.written import Tap, TappedFile, Written
from qatkit.support.errors import QuantizationError, explained


class ProgramWriter(GraphWriter):
    """A subclass defines ``convert`` and ``describe_inputs``. The converter comes with the ``vendor``'s runtime."""

    vendor: VendorRuntime
    dialect: ConverterDialect

    def convert(
        self, frozen: FrozenModel, module: fx.GraphModule, outputs: list[str], path: Path
    ) -> KernelChoice | None:
        """Write the file. Return what it computes in float, if the runtime can't tell that from the file."""
        raise NotImplementedError

    def describe_inputs(self, frozen: FrozenModel, written: Written) -> None:
        """Note in ``written`` how the file takes its inputs."""
        raise NotImplementedError

    def loop(self) -> Loop:
        """Return what a recurrent layer becomes."""
        return scan

    def lowering(self, frozen: FrozenModel) -> ProgramMarkers:
        self.vendor.require()
        if use := next((use for use in frozen.uses if use.hand_placed), None):
            raise QuantizationError(f"{use.name} is a hand-placed quantizer, and only files for ONNX can hold those")
        return ProgramMarkers(frozen)

    def activation_at(self, node: Any) -> int | None:
        is_marker = node.target is torch.ops.qatkit.marked.default and node.args[1] == "activation"
        return node.args[2] if is_marker else None

    def write_trace(
        self, frozen: FrozenModel, program: ExportedProgram, lowering: ProgramMarkers, path: Path
    ) -> Written:
        with silenced():  # Afterwards no op works in place.
            marked = program.run_decompositions({}).module(check_guards=False)
        roll_up(marked, lowering, self.loop(), self.dialect)

        def tapped_copy() -> TappedFile:
            tapped = rebuilt(marked, lowering, self.dialect, tapped=True)
            self._converted(frozen, tapped, copy := path.with_name(f"tapped.{path.name}"))
            return TappedFile(copy, {index: Tap(output_name(place)) for index, place in tapped.taps.items()})

        kernels = self._converted(frozen, rebuilt(marked, lowering, self.dialect, tapped=False), path)
        written = Written(
            [path],
            _input_shapes(frozen),
            output_keys=tuple(map(output_name, range(len(frozen.outputs)))),
            tapped=tapped_copy,
            shown_by=frozen.results(),
            kernels=kernels,
        )
        self.describe_inputs(frozen, written)
        return written

    def _converted(self, frozen: FrozenModel, program: Program, path: Path) -> KernelChoice | None:
        taps = sorted({place for place in program.taps.values() if place >= len(frozen.outputs)})
        outputs = [*frozen.outputs, *(f"qatkit_tap_{place}" for place in taps)]
        with explained(f"{self.vendor.name}'s converter failed on the model"), silenced():
            return self.convert(frozen, program.module, outputs, path)


def _input_shapes(frozen: FrozenModel) -> dict[str, tuple[int | str, ...]]:
    assert frozen.traced is not None
    dims = {axis: dim for axis, dim in frozen.offered_axes().items() if axis in frozen.traced.formulas}
    return {
        name: tuple(getattr(dims[i, a], "__name__", "any") if (i, a) in dims else n for a, n in enumerate(x.shape))
        for i, (name, x) in enumerate(frozen.inputs.items())
    }
