"""The ops that have weights, and which input holds what."""

from typing import Literal, NamedTuple

Family = Literal["conv", "product", "lookup", "recurrent"]
GridPositions = tuple[int | None, int | None]  # Where the scale and the zero point are.


class Positions(NamedTuple):
    """Input positions for one weight of an op. An op with a ``weight_grid`` takes codes, not floats."""

    family: Family
    weight: int = 1
    input: int | None = 0
    bias: int | None = None
    weight_grid: GridPositions | None = None
    input_grid: GridPositions | None = None
    output_grid: GridPositions | None = None
    quantizes_input: bool = False


_MATMUL = (Positions("product"), Positions("product", weight=0, input=1))
_QLINEAR = Positions("product", weight=3, weight_grid=(4, 5), input_grid=(1, 2), output_grid=(6, 7))
_INTEGER = Positions("product", weight_grid=(None, 3), input_grid=(None, 2))

OPERATORS: dict[str, tuple[Positions, ...]] = {
    **dict.fromkeys(("Conv", "FusedConv", "NhwcFusedConv", "ConvTranspose"), (Positions("conv", bias=2),)),
    **dict.fromkeys(("MatMul", "FusedMatMul", "Einsum"), _MATMUL),
    **dict.fromkeys(("Gemm", "FusedGemm"), tuple(where._replace(bias=2) for where in _MATMUL)),
    "Attention": (Positions("product"),),
    "Gather": (Positions("lookup", weight=0, input=None),),
    "EmbedLayerNormalization": tuple(Positions("lookup", weight=index, input=None) for index in (2, 3, 4)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (Positions("recurrent", weight=1), Positions("recurrent", weight=2))),
    **dict.fromkeys(("QLinearConv", "QLinearConvTranspose"), (_QLINEAR._replace(family="conv", bias=8),)),
    "QLinearMatMul": (_QLINEAR, _QLINEAR._replace(weight=0, input=3, weight_grid=(1, 2), input_grid=(4, 5))),
    "QGemm": (_QLINEAR._replace(bias=6, output_grid=(7, 8)),),
    "ConvInteger": (_INTEGER._replace(family="conv"),),
    "MatMulInteger": (_INTEGER, _INTEGER._replace(weight=0, input=1, weight_grid=(None, 2), input_grid=(None, 3))),
    "MatMulIntegerToFloat": (Positions("product", weight_grid=(3, 5), input_grid=(2, 4)),),
    "DynamicQuantizeMatMul": (Positions("product", weight_grid=(2, 3), quantizes_input=True),),
    "QAttention": (Positions("product", weight_grid=(4, 7), input_grid=(3, 6)),),
    "MatMulNBits": (Positions("product", weight_grid=(2, 3)),),
    "MatMulBnb4": (Positions("product", weight_grid=(2, None)),),
    "GatherBlockQuantized": (Positions("lookup", weight=0, input=None, weight_grid=(2, 3)),),
    "QEmbedLayerNormalization": tuple(
        Positions("lookup", weight=2 + table, input=None, weight_grid=(8 + table, 13 + table)) for table in range(3)
    ),
    "DynamicQuantizeLSTM": (
        Positions("recurrent", weight=1, weight_grid=(8, 9), quantizes_input=True),
        Positions("recurrent", weight=2, weight_grid=(10, 11), quantizes_input=True),
    ),
}

PACKED = frozenset({"MatMulNBits", "MatMulBnb4", "GatherBlockQuantized"})
TAKING_CODES = ("QLinear", "QGemm")  # Prefixes of the ops in which a scale and a zero point follow each operand.
RAW_SUMS = frozenset({"ConvInteger", "MatMulInteger"})
