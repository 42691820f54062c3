"""The part of a writer that is the same for every converter which takes such a program."""

import importlib
import importlib.metadata
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, fx

from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.deploy.writers.program.coded import Dialect
from qatkit.deploy.writers.program.markers import Markers, marked_graph
from qatkit.deploy.writers.program.units import Program, rebuilt
from qatkit.deploy.writers.tracing import quietly
from qatkit.deploy.writers.writer import Outputs, Writer, Written
from qatkit.support.errors import QuantizationError, explained

Session = Callable[[dict[str, Tensor]], list[Tensor]]


@dataclass
class ProgramFile(Written):
    """``tapped`` returns the graph with every activation among its outputs. ``in_float`` counts ops by name."""

    tapped: Callable[[], Program] = field(kw_only=True)
    in_float: dict[str, int] = field(kw_only=True)


class ProgramWriter(Writer):
    """A subclass defines ``convert``, ``describe_inputs`` and ``load``.

    Attributes:
        name: the runtime's.
        extra: the one that installs it.
        modules: what has to import.
        distribution: whose version the runtime has.
        layers: the runtime's names for ops with weights.
    """

    name: str
    extra: str
    modules: tuple[str, ...]
    distribution: str
    dialect: Dialect
    layers: frozenset[str]

    def convert(self, frozen: FrozenModel, module: fx.GraphModule, outputs: list[str], path: Path) -> dict[str, int]:
        """Write the file, and count its ops in float."""
        raise NotImplementedError

    def describe_inputs(self, frozen: FrozenModel, written: Written) -> None:
        """Note in ``written`` how the file takes its inputs."""
        raise NotImplementedError

    def load(self, path: Path) -> Session:
        """Return the function from a file's inputs to its outputs, in the model's order and types."""
        raise NotImplementedError

    def require_runtime(self) -> None:
        with explained(f"this needs {self.name}; run pip install 'qatkit[{self.extra}]'", (ImportError,)), quietly():
            for module in self.modules:
                importlib.import_module(module)

    def runtime_name(self) -> str:
        return f"{self.name} {importlib.metadata.version(self.distribution)}"

    def write(self, frozen: FrozenModel, path: Path) -> ProgramFile:
        self.require_runtime()
        if use := next((use for use in frozen.uses if use.hand_placed), None):
            raise QuantizationError(f"{use.name} is a hand-placed quantizer, and only files for ONNX can hold those")
        markers = Markers(frozen)
        marked = marked_graph(frozen, markers)

        def program(tapped: bool = True) -> Program:
            return rebuilt(marked, markers, self.dialect, tapped=tapped)

        in_float = self._converted(frozen, program(tapped=False), path)
        assert frozen.traced is not None
        dims = {axis: dim for axis, dim in frozen.offered_axes().items() if axis in frozen.traced.formulas}
        shapes = {
            name: tuple(getattr(dims[i, a], "__name__", "any") if (i, a) in dims else n for a, n in enumerate(x.shape))
            for i, (name, x) in enumerate(frozen.inputs.items())
        }
        written = ProgramFile([path], shapes, shown_by=frozen.results(), tapped=program, in_float=in_float)
        self.describe_inputs(frozen, written)
        return written

    def _converted(self, frozen: FrozenModel, program: Program, path: Path) -> dict[str, int]:
        with explained(f"{self.name}'s converter failed on the model"), quietly():
            return self.convert(frozen, program.module, _names(frozen, program), path)

    def runner(self, frozen: FrozenModel, written: ProgramFile) -> Callable[[dict[str, Tensor]], Outputs]:
        path, program = written.files[-1], written.tapped()
        self._converted(frozen, program, copy := path.with_name(f"tapped.{path.name}"))
        with explained(f"{self.name} could not load the exported model"):
            plain, tapped = self.load(path), self.load(copy)

        def run(inputs: dict[str, Tensor]) -> Outputs:
            with explained(f"{self.name} could not run the exported model"):
                runs = plain(inputs), tapped(inputs)
            shipped, probed = (dict(zip(frozen.outputs, found, strict=False)) for found in runs)
            return Outputs(shipped, probed, {index: runs[1][place] for index, place in program.taps.items()})

        return run

    def first_output(self, path: Path) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
        def run(feeds: dict[str, np.ndarray]) -> np.ndarray:
            return session({name: torch.from_numpy(x) for name, x in feeds.items()})[0].numpy()

        session = self.load(path)
        return run

    def float_kernels(self, frozen: FrozenModel, written: ProgramFile) -> dict[int, str | None]:
        """The converters keep no names, so a layer in float is told by elimination, where that is possible."""
        extra = sum(written.in_float.get(op, 0) for op in self.layers) - len(frozen.float_layers)
        doubt = f"{self.name} runs some layers in float, and this may be one"
        open_ended = [i for i, layer in frozen.layers.items() if not (layer.site.result or frozen.takes_tokens(i))]
        return {
            index: doubt if extra > 0 and index in (open_ended or frozen.layers) else None for index in frozen.layers
        }

    def float_ops(self, written: ProgramFile) -> dict[str, int]:
        return written.in_float


def _names(frozen: FrozenModel, program: Program) -> list[str]:
    taps = sorted({place for place in program.taps.values() if place >= len(frozen.outputs)})
    return [*frozen.outputs, *(f"qatkit_tap_{place}" for place in taps)]
