"""What each runtime needs from a plan and from a file."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from qatkit.checks import check_choice
from qatkit.errors import QuantizationError
from qatkit.formats.format import Format, Role, is_dynamic, resolve
from qatkit.formats.ranges import RANGE_RULES


@dataclass(frozen=True, kw_only=True)
class Target:
    """A runtime.

    Attributes:
        runtime: what runs a file to verify it. ``"reference"`` is ONNX Runtime with its graph optimizations off.
        saturates: whether weights beyond ±64 are stored as uint8. On x86 without VNNI, uint8 × int8 kernels add pairs
            of products in 16 bits, and ONNX Runtime's uint8 × uint8 kernels are exact.
        seven_bit_weights: whether 8-bit weights that meet quantized inputs get 7 bits, which can't saturate either.
        integer_outputs: whether convolutions and sums need quantized outputs to run as integers. If not, only the
            inputs of weighted ops and the skip branch of a residual are quantized.
        integer_bias: whether a bias is stored, and so trained, as int32 at input scale × weight scale.
        signed: whether codes must be signed, with zero points of 0.
        computes_on_codes: whether Clip and Gather may work on integer codes.
        unpacks: whether it folds a Cast of 4-bit codes to bytes, so that weights without blocks can be stored packed.
        weight_bits: the widths of weights that it runs.
        activation_bits: the widths of activations that it runs.
        block_bits: the widths of weights in blocks that it runs.
        block_sizes: the lengths of blocks that it runs; None for any.
        short_blocks: whether the last block of a row may be short. If not, the file holds smaller blocks that fit.
        blocks_with_activations: whether weights in blocks may meet quantized inputs.
        dynamic: whether an activation's scale may be computed at run time.
        mixes_types: whether one layer may have both FP8 and integer operands.
    """

    name: str
    runtime: Literal["onnxruntime", "openvino", "reference"] = "onnxruntime"
    saturates: bool = True
    seven_bit_weights: bool = False
    integer_outputs: bool = True
    integer_bias: bool = True
    signed: bool = False
    computes_on_codes: bool = True
    unpacks: bool = True
    weight_bits: range = range(2, 17)
    activation_bits: range = range(2, 17)
    block_bits: range = range(2, 17)
    block_sizes: tuple[int, ...] | None = None
    short_blocks: bool = True
    blocks_with_activations: bool = True
    dynamic: bool = True
    mixes_types: bool = True

    def formats(self, weight: Format | None, activation: Format | None, site: str) -> dict[Role, Format | None]:
        """Return a layer's formats with their defaults filled in, or raise if this runtime can't run them."""
        weight = weight and resolve(weight, "weight")
        activation = activation and resolve(activation, "activation", symmetric_activations=self.signed)
        refusal = (weight and self._refuse_weight(weight, activation)) or (
            activation and self._refuse_activation(activation)
        )
        if refusal:
            raise QuantizationError(f"{site}: {self.name} {refusal}")
        if self.seven_bit_weights and weight and activation and weight.bits == 8 and weight.type == "int":
            weight = dataclasses.replace(weight, bits=7)
        return {"weight": weight, "activation": activation}

    def nearest_weight(self, weight: Format) -> Format:
        """Return a weight's format with the symmetry and the length of blocks that this runtime needs."""
        if self.signed and not resolve(weight, "weight").symmetric:
            rule = "learned" if RANGE_RULES[weight.range or "minmax"].symmetric is False else weight.range
            weight = dataclasses.replace(weight, symmetric=True, range=rule)
        if (size := weight.block_size) and self.block_sizes:
            weight = dataclasses.replace(weight, block_size=min(self.block_sizes, key=lambda n: abs(n - size)))
        return weight

    def _refuse_weight(self, weight: Format, activation: Format | None) -> str | None:
        alone = "activation=None to quantize the weights alone"
        if weight.bits not in self.weight_bits:
            return f"can't run {weight.bits}-bit weights; use {_widths(self.weight_bits)}, or weight=None for float"
        if self.signed and not weight.symmetric:
            return f"needs weights with a zero point of 0; {_make_symmetric(weight)}"
        if activation and activation.type != weight.type and not self.mixes_types:
            return f"can't multiply {activation.type} inputs by {weight.type} weights; give both one type, or {alone}"
        per_tensor = activation and activation.granularity == "tensor"
        if per_tensor and not weight.symmetric and weight.granularity != "tensor":
            return (
                f"has no integer kernel for weights with a zero point per {weight.granularity}; "
                f"use symmetric=True, or {alone}"
            )
        if weight.granularity != "block":
            return None
        if weight.bits not in self.block_bits:
            return f"can't run {weight.bits}-bit weights in blocks; use {_widths(self.block_bits)}, or no block_size"
        if self.block_sizes is not None and weight.block_size not in self.block_sizes:
            sizes = " or ".join(map(str, self.block_sizes))
            return f"can't run blocks of {weight.block_size} weights; use block_size={sizes}"
        if activation and not self.blocks_with_activations:
            return f"can't run weights in blocks on quantized inputs; use no block_size, or {alone}"
        return None

    def _refuse_activation(self, activation: Format) -> str | None:
        if activation.bits not in self.activation_bits:
            widths = _widths(self.activation_bits)
            return f"can't run {activation.bits}-bit activations; use {widths}, or activation=None for float"
        if self.signed and not activation.symmetric:
            return f"needs activations with a zero point of 0; {_make_symmetric(activation)}"
        if not self.dynamic and activation.granularity == "token":
            return "needs constant scales, and granularity='token' computes them at run time; use granularity='tensor'"
        if not self.dynamic and is_dynamic(activation):
            return f"needs constant scales, and range={activation.range!r} computes them at run time; use another range"
        return None


def _widths(bits: range) -> str:
    return f"bits={bits[0]}" if len(bits) == 1 else f"bits from {bits[0]} to {bits[-1]}"


def _make_symmetric(format: Format) -> str:
    needs_offset = RANGE_RULES[format.range or ""].symmetric is False
    return f"use another range than {format.range!r}" if needs_offset else "use symmetric=True"


TARGETS = {
    target.name: target
    for target in (
        Target(name="onnxruntime"),
        Target(name="onnxruntime-7bit", seven_bit_weights=True),
        Target(
            name="openvino",
            runtime="openvino",
            saturates=False,
            seven_bit_weights=True,
            computes_on_codes=False,
            activation_bits=range(8, 9),  # It computes wider ones wrongly, and fails to compile some narrower ones.
            short_blocks=False,
        ),
        Target(
            name="tensorrt",
            runtime="reference",
            saturates=False,
            integer_outputs=False,
            integer_bias=False,
            signed=True,
            computes_on_codes=False,
            unpacks=False,
            weight_bits=range(2, 9),
            activation_bits=range(8, 9),
            block_bits=range(2, 5),
            block_sizes=(64, 128),
            blocks_with_activations=False,
            dynamic=False,
            mixes_types=False,
        ),
    )
}


def target_named(name: str) -> Target:
    check_choice("prepare", "target", name, TARGETS)
    return TARGETS[name]
