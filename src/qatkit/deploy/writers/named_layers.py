"""A frozen model's layers by the paths of their modules, for the weight writers."""

from typing import NamedTuple

from torch import Tensor

from qatkit.deploy.freeze.frozen import FrozenActivation, FrozenModel
from qatkit.deploy.writers.written import Tap
from qatkit.formats.tensor import QuantizedTensor
from qatkit.plan import module_of
from qatkit.recording.calls import STACK
from qatkit.support.errors import QuantizationError
from qatkit.targets.decoders import plain_path


class NamedLayer(NamedTuple):
    """A weight in float has a row for each output, and its module's path in the place of a ``site``."""

    site: str
    weight: QuantizedTensor | Tensor
    input: FrozenActivation | None = None


class NamedLayers:
    """Hands out each layer once, so that a file has all of the model's and no other.

    A quantized stack of experts goes by the path of its parameter, since one module has several.
    """

    def __init__(self, frozen: FrozenModel) -> None:
        self.frozen = frozen
        self.runtime, activations = frozen.target.name, {use.name: use for use in frozen.activations.values()}
        self.left = {plain_path(path): NamedLayer(path, weight) for path, weight in frozen.float_weights.items()}
        for layer in frozen.layers.values():
            path = plain_path(module_of(layer.name.rpartition(":")[0], ()))
            path = plain_path(layer.weight.name) if layer.site.kind == STACK else path
            source = next(iter(layer.site.inputs.values()), "")
            self.left[path] = NamedLayer(layer.name, layer.weight, activations.get(source))

    def take(self, path: str) -> NamedLayer:
        if path not in self.left:
            raise QuantizationError(f"the example never reached {path}, which {self.runtime} runs")
        return self.left.pop(path)

    def by_index(self, taps: dict[str, Tap]) -> dict[int, Tap]:
        """Return the taps of the quantized layers, which are given by site, under the indices of those layers."""
        return {index: taps[layer.name] for index, layer in self.frozen.layers.items() if layer.name in taps}

    def finish(self, within: tuple[str, ...] = ("",)) -> None:
        """Raise if a layer is left whose path starts with one of these."""
        if left := [path for path in self.left if f"{path}.".startswith(within)]:
            raise QuantizationError(f"{min(left)} is no layer of this architecture as {self.runtime} runs it")


def is_same_weight(a: QuantizedTensor | Tensor, b: QuantizedTensor | Tensor) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and (a is b or a.equal(b))
    return a.equals(b)  # Under an adapter that trains tokens, a tied weight has two quantizers.
