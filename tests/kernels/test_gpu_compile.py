"""Every kernel compiles for sm_90, with the arguments that the backend gives it. No GPU is needed."""

import re
import sys

import pytest
import torch

from qatkit.formats.types import NUMBER_TYPES
from qatkit.kernels import Grid
from qatkit.kernels.layout import find_layout
from qatkit.kernels.rows import RowTable
from qatkit.quantizers.gptq import Cholesky, FixedGrid, ScaleSearch, gptq

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from qatkit.kernels.gpu import backend as gpu  # noqa: E402
from qatkit.kernels.gpu import fallback, programs, rounding, rounding_programs, step_programs  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::qatkit.support.errors.QuantizationWarning")  # A fallback is a failure.

POINTERS = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.uint8: "*u8"}
POINTERS |= {torch.int16: "*i16", torch.int32: "*i32", torch.int64: "*i64"}
KERNELS = ("quantize", "dequantize", "masked", "gradients", "statistics", "accumulate")


class Compiler:
    """Stands in for a kernel, and compiles it with the specializations that a launch would make."""

    def __init__(self, kernel):
        self.kernel, self.ptx = kernel, None

    def __getitem__(self, grid):
        assert 0 < grid[0] < 2**31
        return self.compile

    def compile(self, *args, num_warps, enable_fp_fusion, **constants):
        signature, aligned = dict.fromkeys(self.kernel.arg_names, "constexpr"), {}

        def specialize(value, path, special):
            if isinstance(value, tuple):
                return tuple(specialize(part, (*path, index), special) for index, part in enumerate(value))
            if value is None or (special and type(value) is int and value == 1):
                constants[path] = value
                return "constexpr"
            if isinstance(value, float):
                return "fp32"
            pointer = isinstance(value, torch.Tensor)
            if special and (pointer or value % 16 == 0):
                aligned[path] = [["tt.divisibility", 16]]
            return POINTERS[value.dtype] if pointer else "i32" if value < 2**31 else "i64"

        for index, (parameter, value) in enumerate(zip(self.kernel.params, args, strict=False)):
            signature[parameter.name] = specialize(value, (index,), not parameter.do_not_specialize)
        source = ASTSource(self.kernel, signature, constants, aligned)
        options = {"num_warps": num_warps, "enable_fp_fusion": enable_fp_fusion}
        self.ptx = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options).asm["ptx"]


@pytest.fixture
def compilers(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(fallback, "_failed", False)
    found = {name: Compiler(getattr(programs, name)) for name in KERNELS}
    for name, compiler in found.items():
        monkeypatch.setattr(programs, name, compiler)
    return found


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


CASES = {
    "2^33 elements": (meta(2**33), Grid(meta(), meta(), 0, 255, clip=(0.0, 6.0))),
    "blocks": (
        meta(64, 8, 32, dtype=torch.bfloat16),
        Grid(meta(64, 8, 1), None, -448, 448, "even", "all", levels="e4m3"),
    ),
    "fp4": (meta(64, 8, 16), Grid(meta(64, 8, 1), None, -6, 6, levels="e2m1")),
    "table": (meta(64, 8, 32), Grid(meta(64, 8, 1), None, -127, 113, levels="iq4")),
    "3x3": (meta(4, 96, 9, dtype=torch.float16), Grid(meta(96, 1), None, -8, 7, "away", "unrounded")),
    "across": (meta(100, 96), Grid(meta(96), None, 0, 15, "up", "bounds", shift=meta(96), bounds=(meta(), meta()))),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_kernels_compile_to_exact_arithmetic(compilers, case):
    x, grid = CASES[case]
    result = gpu.quantize(x, grid, mask=True, codes=True, seen=meta(3))
    gpu.dequantize(result.codes, grid, x.dtype)
    gpu.masked(x, result.mask)
    gpu.gradients(x, x, grid)
    gpu.min_max(x, grid.scale.shape)
    for name, compiler in compilers.items():
        assert ".target sm_90" in compiler.ptx
        assert not re.search(r"\b(fma\.|div\.full|div\.approx|rcp\.|atom\.|red\.)", compiler.ptx), name
        assert ("div.rn." in compiler.ptx) == (name in ("quantize", "gradients"))
    if x.numel() > 2**31:
        assert "ld.global.v4" in compilers["quantize"].ptx


def test_the_kernels_of_a_step_compile_to_exact_arithmetic(compilers, monkeypatch):
    names = "quantize", "masked", "dequantize", "quantize_rows", "row_gradients", "advance"
    found = {name: Compiler(getattr(step_programs, name)) for name in names}
    for name, compiler in found.items():
        monkeypatch.setattr(step_programs, name, compiler)
    x, grid = CASES["2^33 elements"]
    loops, rows = gpu.per_tensor_loops(find_layout(x.shape, x.stride(), ()), x, grid), RowTable([meta(4, 9)], [(-8, 7)])
    _, bits, codes, residuals = loops.quantize(x, grid, False, meta(3), True, True, True)
    loops.from_residuals(x, bits, residuals, grid, False)
    loops.dequantize(codes, grid, torch.bfloat16)
    gpu.row_gradients(rows, *gpu.quantize_rows(rows, None))
    kept = meta(5, 2), meta(5), meta(5, dtype=torch.int32), meta(5, 2, dtype=torch.int64), meta(5, 1)
    assert gpu.advance(meta(5, 3), meta(5, 3), kept, (0.01, 4, 0, 255), True, False, meta(5, 7))
    for name, compiler in found.items():
        assert not re.search(r"\b(fma\.|div\.full|div\.approx|rcp\.)", compiler.ptx), name
        assert ("atom." in compiler.ptx) == (name == "quantize")
    assert "ld.global.v4" in found["quantize"].ptx


def factor(count, size):
    return Cholesky(meta(count, size, dtype=torch.int64), meta(count, size, size), meta(count, size), meta(count, 1, 1))


ROUNDINGS = {
    "q4_k": (ScaleSearch(meta(2, 48), meta(256, 8, 2)), factor(1, 256), factor(2, 128)),
    "q6_k": (ScaleSearch(meta(2, 32), meta(256, 16, 2)), factor(1, 256), None, meta(256, 256, dtype=torch.bool)),
    "iq4_nl": (ScaleSearch(meta(2, 32)), None),
    "mxfp4": (ScaleSearch(meta(2, 8)), None, factor(2, 128)),
    "int": (FixedGrid(meta(256, 256), meta(256, 1), meta()), factor(2, 256)),
}


@pytest.mark.slow
@pytest.mark.parametrize("type", ROUNDINGS)
def test_the_rounding_loop_compiles_to_exact_divisions_and_few_barriers(compilers, monkeypatch, type):
    compiler = Compiler(rounding_programs.round_tiles)
    monkeypatch.setattr(rounding_programs, "round_tiles", compiler)
    monkeypatch.setattr(sys.modules[gptq.__module__], "rounding_loop", lambda x: rounding.round_tiles)
    gptq(meta(256, 256), NUMBER_TYPES[type], *ROUNDINGS[type])
    assert not re.search(r"\b(div\.full|div\.approx|rcp\.approx|atom\.)", compiler.ptx)
    assert compiler.ptx.count("bar.sync") < 16  # A conversion of layouts in the loop over a block would add dozens.
