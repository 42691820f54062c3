"""What ExecuTorch and LiteRT share: one extra installs both the vendor's converter and its runtime."""

import importlib
import importlib.metadata
from collections.abc import Iterable

from torch import Tensor

from qatkit.deploy.quiet import silenced
from qatkit.deploy.runtimes.runtime import KernelChoice, Runtime, Tensors
from qatkit.support.errors import explained


class VendorRuntime(Runtime):
    """Its sessions name their outputs by ``output_name``.

    Attributes:
        extra: the one that installs it.
        modules: what has to import.
        distribution: whose version it has.
        layers: its names for the ops that have weights.
    """

    extra: str
    modules: tuple[str, ...]
    distribution: str
    layers: frozenset[str]

    def require(self) -> None:
        with explained(f"this needs {self.name}; run pip install 'qatkit[{self.extra}]'", (ImportError,)), silenced():
            for module in self.modules:
                importlib.import_module(module)

    def version(self) -> str:
        return f"{self.name} {importlib.metadata.version(self.distribution)}"

    def kernels_from(self, float_ops: dict[str, int]) -> KernelChoice:
        """The converters keep no names, so the layers in float can only be counted."""
        return KernelChoice(float_ops, unnamed_layers=sum(float_ops.get(op, 0) for op in self.layers))


def output_name(place: int) -> str:
    return f"output_{place}"


def by_place(outputs: Iterable[Tensor]) -> Tensors:
    return {output_name(place): y for place, y in enumerate(outputs)}
