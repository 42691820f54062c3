"""A vector of 8 floats, or 16 with AVX-512, as a Numba type, with the operators that the loops need.

LLVM's auto-vectorizer gives up on bit masks, on min/max that skip NaN and on sums that keep their order. Explicit
vectors get all three, and lower to whatever SIMD the CPU has. Only the order of a sum depends on their width.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import config, from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

_FEATURES = config.CPU_FEATURES if config.CPU_FEATURES is not None else binding.get_host_cpu_features().flatten()
WIDTH = 16 if "+avx512bw" in _FEATURES and not config.CPU_NAME else 8
WORD = np.dtype(f"u{WIDTH // 8}").type  # It holds one bit for each lane.
_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_BITS = ir.VectorType(ir.IntType(1), WIDTH)
_INTS = ir.VectorType(ir.IntType(32), WIDTH)
_SHORTS = ir.VectorType(ir.IntType(16), WIDTH)
_HALVES = ir.VectorType(ir.HalfType(), WIDTH)
_BYTES = ir.VectorType(ir.IntType(8), WIDTH)

# NumPy has no bfloat16 and Numba no float16 on the CPU, so the two travel as uint16 and int16.
_SHORT_INTEGER = "integer"
_STORED = {types.float32: _FLOATS, types.uint16: _SHORTS, types.int16: _SHORTS, types.uint8: _BYTES}


class _Vector(types.Type):
    def __init__(self, name: str) -> None:
        super().__init__(name=name)


Lanes = _Vector("qatkit.Lanes")
Flags = _Vector("qatkit.Flags")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, _FLOATS if vector == Lanes else _BITS)


def _constant(vector: ir.VectorType, value: float) -> ir.Constant:
    return ir.Constant(vector, [value] * WIDTH)


def _broadcast(builder: Any, scalar: Any) -> Any:
    vector = ir.VectorType(scalar.type, WIDTH)
    first = builder.insert_element(ir.Constant(vector, None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.Constant(_INTS, None))


def _llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), args)


def _primitive(result: Any, emit: Callable[..., Any]) -> Any:
    """Make a Numba function of ``emit(builder, *values)``, which takes one to three values."""

    def typed(*arg_types: Any) -> Any:
        return result(*arg_types), lambda context, builder, signature, args: emit(builder, *args)

    by_count = (lambda _, a: typed(a), lambda _, a, b: typed(a, b), lambda _, a, b, c: typed(a, b, c))
    return intrinsic(by_count[emit.__code__.co_argcount - 2])


def _operator(symbol: Any, operand: Any, result: Any, emit: Callable[..., Any]) -> None:
    function = _primitive(result, emit)

    @overload(symbol, jit_options={"forceinline": True})
    def _(a: Any, b: Any) -> Any:
        if a == operand and b == operand:

            def apply(a: Any, b: Any) -> Any:
                return function(a, b)

            return apply
        return None


_operator(operator.add, Lanes, Lanes, lambda builder, a, b: builder.fadd(a, b))
_operator(operator.sub, Lanes, Lanes, lambda builder, a, b: builder.fsub(a, b))
_operator(operator.mul, Lanes, Lanes, lambda builder, a, b: builder.fmul(a, b))
_operator(operator.truediv, Lanes, Lanes, lambda builder, a, b: builder.fdiv(a, b))
_operator(operator.lt, Lanes, Flags, lambda builder, a, b: builder.fcmp_ordered("<", a, b))
_operator(operator.gt, Lanes, Flags, lambda builder, a, b: builder.fcmp_ordered(">", a, b))
_operator(operator.le, Lanes, Flags, lambda builder, a, b: builder.fcmp_ordered("<=", a, b))
_operator(operator.ge, Lanes, Flags, lambda builder, a, b: builder.fcmp_ordered(">=", a, b))
_operator(operator.eq, Lanes, Flags, lambda builder, a, b: builder.fcmp_ordered("==", a, b))
_operator(operator.and_, Flags, Flags, lambda builder, a, b: builder.and_(a, b))


def _splat(builder: Any, value: Any) -> Any:
    return _broadcast(builder, value if value.type == ir.FloatType() else builder.fptrunc(value, ir.FloatType()))


def _reduce(combine: Callable[..., Any]) -> Any:
    """Make a function that folds the lanes pairwise, in a fixed order."""

    def emit(builder: Any, v: Any) -> Any:
        for half in (8, 4, 2, 1)[WIDTH == 8 :]:
            partner = ir.Constant(_INTS, [(lane + half) % WIDTH for lane in range(WIDTH)])
            v = combine(builder, v, builder.shuffle_vector(v, v, partner))
        return builder.extract_element(v, ir.IntType(32)(0))

    return _primitive(types.float32, emit)


def _lesser(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _greater(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _leading_power(builder: Any, v: Any) -> Any:
    return builder.bitcast(builder.and_(builder.bitcast(v, _INTS), _constant(_INTS, 0x7F800000)), _FLOATS)


def _first(builder: Any, count: Any) -> Any:
    counts = _broadcast(builder, builder.trunc(count, ir.IntType(32)))
    return builder.icmp_signed("<", ir.Constant(_INTS, list(range(WIDTH))), counts)


def _unpack(builder: Any, word: Any) -> Any:
    if WIDTH == 16:  # A mask register.
        return builder.bitcast(word, _BITS)
    bits = ir.Constant(_INTS, [1 << lane for lane in range(WIDTH)])
    return builder.icmp_unsigned(
        "==", builder.and_(_broadcast(builder, builder.zext(word, ir.IntType(32))), bits), bits
    )


splat = _primitive(Lanes, _splat)
first = _primitive(Flags, _first)
where = _primitive(Lanes, lambda builder, flags, a, b: builder.select(flags, a, b))
# Both give their second argument when either is NaN, as the x86 instructions do.
lesser = _primitive(Lanes, _lesser)
greater = _primitive(Lanes, _greater)
is_nan = _primitive(Flags, lambda builder, v: builder.fcmp_unordered("uno", v, v))
rint = _primitive(Lanes, lambda builder, v: _llvm(builder, f"rint.v{WIDTH}f32", _FLOATS, v))
floor = _primitive(Lanes, lambda builder, v: _llvm(builder, f"floor.v{WIDTH}f32", _FLOATS, v))
trunc = _primitive(Lanes, lambda builder, v: _llvm(builder, f"trunc.v{WIDTH}f32", _FLOATS, v))
copysign = _primitive(Lanes, lambda builder, a, b: _llvm(builder, f"copysign.v{WIDTH}f32", _FLOATS, a, b))
# It rounds once or twice, whichever is faster on this CPU.
multiply_add = _primitive(Lanes, lambda builder, a, b, c: _llvm(builder, f"fmuladd.v{WIDTH}f32", _FLOATS, a, b, c))
leading_power = _primitive(Lanes, _leading_power)
pack = _primitive(from_dtype(np.dtype(WORD)), lambda builder, flags: builder.bitcast(flags, ir.IntType(WIDTH)))
unpack = _primitive(Flags, _unpack)
total = _reduce(lambda builder, a, b: builder.fadd(a, b))
least = _reduce(_lesser)
greatest = _reduce(_greater)


def _to_floats(builder: Any, raw: Any, dtype: Any) -> Any:
    if dtype == _SHORT_INTEGER:
        return builder.sitofp(raw, _FLOATS)
    if dtype == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(raw, _INTS), _constant(_INTS, 16)), _FLOATS)
    if dtype == types.int16:
        return builder.fpext(builder.bitcast(raw, _HALVES), _FLOATS)
    return builder.uitofp(raw, _FLOATS) if dtype == types.uint8 else raw


def _from_floats(builder: Any, v: Any, dtype: Any, exact: bool = False) -> Any:
    if dtype == _SHORT_INTEGER:
        return builder.trunc(builder.fptosi(v, _INTS), _SHORTS)
    if dtype == types.uint16 and exact:
        return builder.trunc(builder.lshr(builder.bitcast(v, _INTS), _constant(_INTS, 16)), _SHORTS)
    if dtype == types.uint16:
        # Ties to even. Every NaN that gets here is quiet and came from bfloat16 or from arithmetic, so its low bits
        # are zero and the carry can't turn it into a number.
        bits = builder.bitcast(v, _INTS)
        odd = builder.and_(builder.lshr(bits, _constant(_INTS, 16)), _constant(_INTS, 1))
        rounded = builder.add(bits, builder.add(odd, _constant(_INTS, 0x7FFF)))
        return builder.trunc(builder.lshr(rounded, _constant(_INTS, 16)), _SHORTS)
    if dtype == types.int16:
        return builder.bitcast(builder.fptrunc(v, _HALVES), _SHORTS)
    if dtype == types.uint8:
        return builder.trunc(builder.fptosi(_greater(builder, v, _constant(_FLOATS, 0.0)), _INTS), _BYTES)
    return v


def _access(context: Any, builder: Any, array_type: Any, array: Any, start: Any, count: Any) -> tuple[Any, Any, str]:
    """Return the address of ``array[start]``, whether the vector is full, and the name suffix of a masked access."""
    fields = context.make_array(array_type)(context, builder, array)
    if context.enable_boundscheck:
        for index in (start, builder.add(start, builder.sub(count, count.type(1)))):
            cgutils.do_boundscheck(context, builder, index, fields.nitems)
    vector = _STORED[array_type.dtype]
    address = builder.bitcast(builder.gep(fields.data, [start]), vector.as_pointer())
    return address, builder.icmp_signed("==", count, count.type(WIDTH)), f"v{WIDTH}{vector.element.intrinsic_name}.p0"


def _load(array: Any, kind: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, full, suffix = _access(context, builder, array, *args)
        vector = _STORED[array.dtype]
        raw = cgutils.alloca_once(builder, vector)
        with builder.if_else(full, likely=True) as (whole, part):
            with whole:
                builder.store(builder.load(address, align=1, typ=vector), raw)
            with part:
                rest = ir.IntType(32)(1), _first(builder, args[2]), ir.Constant(vector, None)
                builder.store(_llvm(builder, f"masked.load.{suffix}", vector, address, *rest), raw)
        return _to_floats(builder, builder.load(raw), kind)

    return Lanes(array, types.int64, types.int64), emit


@intrinsic
def load(_: Any, array: Any, start: Any, count: Any) -> Any:
    """Read ``count`` elements from ``start`` as floats. The other lanes are zero and their memory is not touched."""
    return _load(array, array.dtype)


@intrinsic
def load_integers(_: Any, array: Any, start: Any, count: Any) -> Any:
    """Likewise from an int16 array that holds what its type says."""
    return _load(array, _SHORT_INTEGER)


def _store(exact: bool, kind: Any = None) -> Any:
    @intrinsic
    def store(_: Any, array: Any, start: Any, count: Any, values: Any) -> Any:
        """Write the first ``count`` lanes from ``start``, in the array's type."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            address, full, suffix = _access(context, builder, array, *args[:3])
            raw = _from_floats(builder, args[3], kind or array.dtype, exact)
            with builder.if_else(full, likely=True) as (whole, part):
                with whole:
                    builder.store(raw, address, align=1)
                with part:
                    flags = _first(builder, args[2])
                    _llvm(builder, f"masked.store.{suffix}", ir.VoidType(), raw, address, ir.IntType(32)(1), flags)
            return context.get_dummy_value()

        return types.void(array, types.int64, types.int64, Lanes), emit

    return store


store = _store(exact=False)
store_integers = _store(exact=True, kind=_SHORT_INTEGER)
store_exact = _store(exact=True)  # For values that the array's type holds as they are, which need no rounding.


@intrinsic
def stream(_: Any, array: Any, start: Any, values: Any) -> Any:
    """Write a full, aligned vector past the caches, which spares reading the memory that it overwrites."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _access(context, builder, array, args[0], args[1], args[1].type(WIDTH))[0]
        written = builder.store(
            _from_floats(builder, args[2], array.dtype), address, align=array.dtype.bitwidth * WIDTH // 8
        )
        written.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
        return context.get_dummy_value()

    return types.void(array, types.int64, Lanes), emit


@intrinsic
def view(_: Any, address: Any, size: Any, dtype: Any) -> Any:
    """Return ``size`` elements at an integer address as an array that owns nothing."""
    array_type = types.Array(dtype.instance_type, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        slot = cgutils.alloca_once(builder, context.get_value_type(array_type), zfill=True)
        array = context.make_array(array_type)(context, builder, ref=slot)
        itemsize = ir.IntType(64)(array_type.dtype.bitwidth // 8)
        data = builder.inttoptr(args[0], array.data.type)
        context.populate_array(array, data=data, shape=[args[1]], strides=[itemsize], itemsize=itemsize, meminfo=None)
        return builder.load(slot)

    return array_type(types.int64, types.int64, dtype), emit


@intrinsic
def record(_: Any, pointer: Any, dtype: Any) -> Any:
    """Return the memory at ``pointer`` as a record of a structured ``dtype``."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(dtype.dtype))

    return dtype.dtype(pointer, dtype), emit


@intrinsic
def next_ticket(_: Any, counter: Any) -> Any:
    """Atomically add one to the 64-bit integer at ``counter`` and return its old value."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(args[0], ir.IntType(64).as_pointer())
        return builder.atomic_rmw("add", address, ir.IntType(64)(1), "monotonic")

    return types.int64(counter), emit
