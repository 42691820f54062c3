"""What a runtime needs from a plan: the formats that it runs, and a table of its ops."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from qatkit.formats.format import Format, Role, in_words, is_dynamic, resolve, rule_of, type_of
from qatkit.formats.ranges import SEARCHED
from qatkit.formats.types import GGML_TYPES
from qatkit.quantizers.gptq import FIXED_BLOCK
from qatkit.recording.calls import CELLS, REARRANGES, RECURRENT, SELECTS
from qatkit.recording.dataflow import Node
from qatkit.support.errors import QuantizationError
from qatkit.targets.decoders import Requirement

LayerFormat = Callable[[Node, Format, bool], Format | None]
"""Takes a layer, the format that was asked for, and whether that is the recipe's own and not a rule's. Returns the
format that the layer's weight gets, or None for float. Only the recipe's own format may be replaced by another type."""


class Op(NamedTuple):
    """How a runtime runs one kind of op on codes. An op that its table lacks runs in float, weights and all.

    Attributes:
        inputs: when the activations that it takes are quantized: ``"always"``; ``"if_quantized"``, when all of them
            are for other ops already; ``"between"``, likewise, but only if a layer comes after it;
            ``"if_fed"``, when one of them is, and then its constants are too; ``"shortcut"``, only the skip
            branch of a sum that fuses into a convolution.
        output: when its result is: ``"always"``, if its inputs are; ``"if_wanted"``, when every user of the result
            quantizes it alike. A ``"shared"`` result stays on the grid of its inputs, which all get one.
        fuses: what runs in the same kernel: a ``"batch_norm"`` after it, which is folded, and then a ``"relu"``.
        integer_bias: whether its bias is stored, and so trained, as int32 at input scale × weight scale.
        fixes: the range rule that the runtime imposes on its result.
        in_float: whether it computes in float all the same, and is quantized for the sake of the ops after it.
        takes: whether the integer kernel takes a call of these shapes and options.
    """

    inputs: Literal["never", "always", "if_quantized", "between", "if_fed", "shortcut"] = "never"
    output: Literal["never", "always", "if_wanted", "shared"] = "never"
    fuses: tuple[str, ...] = ()
    integer_bias: bool = False
    fixes: str | None = None
    in_float: bool = False
    takes: Callable[[Node], bool] = lambda node: True


WEIGHTS_ONLY = dict.fromkeys(("embedding", *RECURRENT, *CELLS), Op())
MOVES_VALUES = dict.fromkeys((*REARRANGES, *SELECTS, "pad", "interpolate"), Op(output="shared"))
INTEGER_LAYER = Op("always", "always", fuses=("batch_norm", "relu"), integer_bias=True)

_OWN_RANGE = Op("if_fed", "always")
NPU_OPS = {
    **dict.fromkeys(("conv", "conv_transpose", "linear", "matmul", "addmm"), INTEGER_LAYER),
    **dict.fromkeys(("add", "sub", "mul", "batch_norm"), _OWN_RANGE._replace(fuses=("relu",))),
    **dict.fromkeys(("relu", "hardswish", "leaky_relu", "gelu", "mean", "activation_product"), _OWN_RANGE),
    **dict.fromkeys(("sigmoid", "softmax"), _OWN_RANGE._replace(fixes="sigmoid")),
    "tanh": _OWN_RANGE._replace(fixes="tanh"),
    **MOVES_VALUES,
}
"""What the runtimes that are integer throughout have in common."""


def at_most_2d(convolution: Node) -> bool:
    return len(convolution.weights[0].shape) < 5


def over_an_image(node: Node) -> bool:
    """Whether a mean is over the two last axes of four."""
    axes = node.options.get("axes", (2, 3))
    return len(node.inputs[0].shape) == 4 and all(isinstance(a, int) for a in axes) and {a % 4 for a in axes} == {2, 3}


def only_int8(weight: Format | None, activation: Format | None) -> str | None:
    """The ``refusal`` of a runtime whose kernels take only integer inputs and symmetric integer weights."""
    if any(format and format.type != "int" for format in (weight, activation)):
        return "has no FP8; use the recipe 'int8'"
    if weight and not activation:
        return "has no kernels for weights alone; use the recipe 'int8', or weight=None for float"
    if weight and not weight.symmetric:
        return f"needs weights with a zero point of 0; {_make_symmetric(weight)}"
    if weight and rule_of(weight).full_range:
        return f"needs weights from -127 to 127; use another range than {weight.range!r}"
    return "has no kernels for weights in blocks; leave block_size out" if weight and weight.block_size else None


def only_8_or_16_bits(activation: Format | None) -> str | None:
    """A part of the ``refusal`` of a runtime that has kernels for activations of just these two widths."""
    if activation and activation.bits not in (8, 16):
        return f"can't run {activation.bits}-bit activations; use bits=8 or bits=16"
    return None


@dataclass(frozen=True, kw_only=True)
class Target:
    """A runtime.

    Attributes:
        ops: by the kind that a recording gives each op, or by the finer one of ``flow.table_kind``.
        decomposed: the kinds of op that it runs on codes only as several simpler ones, which training then runs too.
        all_integer: whether an op in float is costly or impossible there, so that ``prepare`` names each.
        static_shapes: whether its files take only the example's shapes.
        writer: the ``Writer`` of its files, or where that is, as ``"module:name"``, so that only an export imports it.
        runtime: likewise the ``Runtime`` that runs its files.
        suffix: that of its files, or "" if it takes a folder.
        types: the number types of the weights that it runs; None for all that fix no blocks.
        recipes: the named ones to suggest, the usual one first.
        architectures: for a runtime that builds models itself, the ``model_type`` of each text model that it has, with
            the requirements that a model must meet.
        takes_embedders: whether it also runs those without their head, for their embeddings or their scores.
        layer_formats: for a runtime that knows models by their architecture, returns the function that gives each of a
            model's layers its format. It raises for other models, before any work is done. llama.cpp's also takes
            a recipe's ``mix``, as ``variant``.
        keeps: the types of codes that its files hold as a checkpoint ships them.
        fuses: the names of the sibling layers that it joins into one matrix, and so needs in one format.
        expert_inputs: by the type of a stack's weights, the format to which it rounds the rows that experts multiply,
            with a scale for each. With any other type they stay in float.
        refusal: returns why it can't run a layer's weight and activation formats, beyond what the fields here say.
        warning: returns what ``prepare`` warns of for those formats, such as hardware that can't run them.
        named_block_size: the length of blocks in a named recipe, where its fast kernels need another than the recipe's.
        seven_bit_weights: whether 8-bit weights that meet quantized inputs get 7 bits. On x86 without VNNI,
            uint8 × int8 kernels add pairs of products in 16 bits, which wider weights overflow.
        paired_weights: whether they get ``range="paired"`` against that, where their scales follow their extremes.
        token_zero_points: whether a scale per token always comes with a zero point.
        signed: whether codes must be signed, with zero points of 0.
        weight_bits: the widths of weights that it runs.
        packed_bits: the widths up to 8 that its files store without padding, among which ``choose_bits`` chooses.
        scales_like_model: whether searched scales are stored in the model's own float type, and not always in 16 bits.
        activation_bits: the widths of activations that it runs.
        block_bits: the widths of weights in blocks that it runs.
        block_sizes: the lengths of blocks that it runs; None for any.
        whole_blocks: whether its kernel for blocks takes only whole ones, with ``short_scales`` and inputs per token.
            Any other layer then gets a scale per channel.
        symmetric_bits: the widths of activations that have no zero point there.
        blocks_with_activations: whether weights in blocks may meet quantized inputs.
        dynamic: whether an activation's scale may be computed at run time.
        mixes_types: whether one layer may have both FP8 and integer operands.
    """

    name: str
    ops: Mapping[str, Op]
    writer: Any
    runtime: Any = "qatkit.deploy.runtimes.ort:RUNTIME"
    decomposed: tuple[str, ...] = ()
    all_integer: bool = False
    static_shapes: bool = False
    token_zero_points: bool = False
    suffix: str = ".onnx"
    types: Collection[str] | None = None
    recipes: tuple[str, ...] = ("int8", "w8a8", "w4")
    architectures: Mapping[str, tuple[Requirement, ...]] = dataclasses.field(default_factory=dict)
    takes_embedders: bool = False
    layer_formats: Callable[..., LayerFormat] | None = None
    keeps: tuple[str, ...] = ()
    fuses: tuple[tuple[str, ...], ...] = ()
    expert_inputs: Mapping[str, Format] = dataclasses.field(default_factory=dict)
    refusal: Callable[[Format | None, Format | None], str | None] = lambda weight, activation: None
    warning: Callable[[Format | None, Format | None], str | None] = lambda weight, activation: None
    named_block_size: int | None = None
    seven_bit_weights: bool = False
    paired_weights: bool = False
    signed: bool = False
    weight_bits: range = range(2, 17)
    packed_bits: tuple[int, ...] = (4, 8)
    scales_like_model: bool = False
    activation_bits: range = range(2, 17)
    block_bits: range = range(2, 17)
    block_sizes: tuple[int, ...] | None = None
    whole_blocks: bool = False
    symmetric_bits: tuple[int, ...] = ()
    blocks_with_activations: bool = True
    dynamic: bool = True
    mixes_types: bool = True

    @property
    def is_for_language_models(self) -> bool:
        """Whether the runtime builds a model from its architecture and its weights, and takes no graph."""
        return self.layer_formats is not None

    @property
    def ggml(self) -> bool:
        return self.types is GGML_TYPES

    @property
    def has_folders(self) -> bool:
        """Whether a model of transformers can be written in optimum's layout."""
        return self.suffix == ".onnx" and not self.static_shapes

    def has_layer(self, node: Node) -> bool:
        return node.kind in self.ops and self.ops[node.kind].takes(node)

    def runs(self, weight: Format) -> bool:
        return type_of(weight).blocks is None if self.types is None else weight.type in self.types

    def formats(self, weight: Format | None, activation: Format | None, site: str) -> dict[Role, Format | None]:
        """Return a layer's formats with their defaults filled in, or raise if this runtime can't run them."""
        weight = weight and resolve(weight, "weight")
        if self.token_zero_points and activation and activation.granularity == "token" and activation.symmetric is None:
            activation = dataclasses.replace(activation, symmetric=activation.range == "abs_max")
        activation = activation and resolve(activation, "activation", symmetric_activations=self._is_signed(activation))
        if self.whole_blocks and weight and weight.block_size:
            weight = dataclasses.replace(weight, short_scales=True)
        reason = (
            (weight and self._refuse_weight(weight, activation))
            or (activation and self._refuse_activation(activation))
            or self.refusal(weight, activation)
        )
        if reason:
            raise QuantizationError(f"{site}: {self.name} {reason}")
        if self.seven_bit_weights and weight and activation and weight.bits == 8 and type_of(weight).is_integer:
            weight = dataclasses.replace(weight, bits=7)
        return {"weight": weight, "activation": activation}

    def nearest_weight(self, weight: Format) -> Format:
        """Return a weight's format with the symmetry and the length of blocks that this runtime needs."""
        if self.signed and self.runs(weight) and not resolve(weight, "weight").symmetric:
            rule = "learned" if rule_of(weight).symmetric is False else weight.range
            weight = dataclasses.replace(weight, symmetric=True, range=rule)
        if weight.block_size and self.named_block_size and weight.type == "int":
            weight = dataclasses.replace(weight, block_size=self.named_block_size)
        if (size := weight.block_size) and self.block_sizes and weight.type == "int":
            weight = dataclasses.replace(weight, block_size=min(self.block_sizes, key=lambda n: abs(n - size)))
        return weight

    def _is_signed(self, activation: Format) -> bool:
        return self.signed or activation.bits in self.symmetric_bits

    def _refuse_weight(self, weight: Format, activation: Format | None) -> str | None:
        alone = "activation=None to quantize the weights alone"
        if not self.runs(weight):
            home = "llama.cpp" if weight.type in GGML_TYPES else "vllm"
            advice = f"they are for target={home!r}, and here " * (type_of(weight).blocks is not None)
            return (
                f"can't run {weight.type} weights; {advice}use a recipe such as {' or '.join(map(repr, self.recipes))}"
            )
        if weight.range in SEARCHED and not self.is_for_language_models:
            return f"has no use for range={weight.range!r}, which is for the runtimes of language models; use 'learned'"
        if weight.bits not in self.weight_bits:
            return f"can't run {weight.bits}-bit weights; use {in_words(self.weight_bits)}, or weight=None for float"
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
            return f"can't run {weight.bits}-bit weights in blocks; use {in_words(self.block_bits)}, or no block_size"
        if self.block_sizes is not None and weight.block_size not in self.block_sizes:
            sizes = " or ".join(map(str, self.block_sizes))
            return f"can't run blocks of {weight.block_size} weights; use block_size={sizes}"
        if activation and not self.blocks_with_activations:
            return f"can't run weights in blocks on quantized inputs; use no block_size, or {alone}"
        return None

    def _refuse_activation(self, activation: Format) -> str | None:
        if activation.bits not in self.activation_bits:
            widths = in_words(self.activation_bits)
            return f"can't run {activation.bits}-bit activations; use {widths}, or activation=None for float"
        if self._is_signed(activation) and not activation.symmetric:
            return f"needs activations with a zero point of 0; {_make_symmetric(activation)}"
        if not self.dynamic and activation.granularity == "token":
            return "needs constant scales, and granularity='token' computes them at run time; use granularity='tensor'"
        if not self.dynamic and is_dynamic(activation):
            return f"needs constant scales, and range={activation.range!r} computes them at run time; use another range"
        return None


TARGETS: dict[str, Target] = {}
"""By name, the targets that have been registered."""


def searched(node: Node, format: Format, rule: str = "searched") -> Format:
    """Return a layer's format with searched scales, for a runtime that stores 16-bit scales and only whole blocks."""
    if type_of(format).blocks is None:
        if format.range not in (None, "learned", "searched", rule) or format.granularity == "tensor":
            raise QuantizationError(
                f"{node.name}: this target takes weights with range='searched', per channel or block; leave range "
                "and granularity out"
            )
        if format.symmetric is not False:
            format = dataclasses.replace(format, range="searched" if format.range == "searched" else rule)
    length, block = node.row_length, resolve(format, "weight").block_size or FIXED_BLOCK
    if length % block:
        raise QuantizationError(
            f"{node.name} has rows of {length} weights, and this target needs a multiple of {block}; use a "
            "block_size that divides them, or skip the layer"
        )
    return format


def _make_symmetric(format: Format) -> str:
    needs_offset = rule_of(format).symmetric is False
    return f"use another range than {format.range!r}" if needs_offset else "use symmetric=True"
