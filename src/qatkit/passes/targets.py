"""What each runtime needs from a plan and from a file."""

from dataclasses import dataclass

from qatkit.errors import QuantizationError
from qatkit.quantizers.format import Format, Role, check_choice, resolve


@dataclass(frozen=True, kw_only=True)
class Target:
    """A runtime.

    Attributes:
        saturates: whether its uint8 × int8 kernels add pairs of products in 16 bits, as on x86 without VNNI. Weights
            beyond ±64 are then stored as uint8, whose kernels are exact.
        integer_outputs: whether convolutions and sums need quantized outputs to run as integers. If not, only the
            inputs of weighted ops and the skip branch of a residual are quantized.
        integer_bias: whether a bias is stored, and so trained, as int32 at input scale × weight scale.
    """

    name: str
    saturates: bool = True
    integer_outputs: bool = True
    integer_bias: bool = True

    def formats(self, weight: Format | None, activation: Format | None, site: str) -> dict[Role, Format | None]:
        """Return a layer's formats with their defaults filled in, or raise if this runtime can't run them."""
        weight = weight and resolve(weight, "weight")
        activation = activation and resolve(activation, "activation")
        if weight and activation and not weight.symmetric and weight.granularity != "tensor":
            raise QuantizationError(
                f"{site}: {self.name} has no integer kernel for weights with a zero point per {weight.granularity}; "
                "use symmetric=True, or activation=None to quantize the weights alone"
            )
        return {"weight": weight, "activation": activation}


TARGETS = {target.name: target for target in (Target(name="onnxruntime"),)}


def target_named(name: str) -> Target:
    check_choice("prepare", "target", name, TARGETS)
    return TARGETS[name]
