"""What ExecuTorch and LiteRT share: one extra installs both the vendor's converter and its runtime."""

import importlib.metadata
from collections.abc import Iterable

from torch import Tensor

from qatkit.deploy.runtimes.runtime import KernelChoice, Runtime, Tensors


class VendorRuntime(Runtime):
    """Its sessions name their outputs by ``output_name``.

    Attributes:
        distribution: whose version it has.
        layers: its names for the ops that have weights.
    """

    distribution: str
    layers: frozenset[str]

    def version(self) -> str:
        return f"{self.name} {importlib.metadata.version(self.distribution)}"

    def kernels_from(self, float_ops: dict[str, int]) -> KernelChoice:
        """The converters keep no names, so the layers in float can only be counted."""
        return KernelChoice(float_ops, unnamed_layers=sum(float_ops.get(op, 0) for op in self.layers))


def output_name(place: int) -> str:
    return f"output_{place}"


def by_place(outputs: Iterable[Tensor]) -> Tensors:
    return {output_name(place): y for place, y in enumerate(outputs)}
