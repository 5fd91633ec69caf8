"""Vectors of LANES float32 values: memory access, reductions and the elementary functions.

Loads and stores take `(pointer, index, end)` and touch nothing from `end` on, so loops need no scalar tail.
"""

import math
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from gabctl.ops.cpu.simd.codegen import FLOAT, FLOATS, INT16, INT32, INT64, INTS, VECTOR, Code, primitive, suffix
from gabctl.ops.cpu.simd.processor import HAS_BF16, LANES

HALVES = ir.VectorType(INT16, LANES)
_ROUNDER = 1.5 * 2**23  # adding it rounds a float32 to an integer, which lands in the low bits


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


BFLOAT = _BFloat()


def widen(code: Code, halves: Any) -> Any:
    return code.bitcast(code.shl(code.zext(halves, INTS), INTS(16)), FLOATS)


def narrow(code: Code, values: Any) -> Any:
    """float32 to the nearest bf16."""
    if HAS_BF16:
        return code.bitcast(
            code.llvm("llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFLOAT, LANES), values), HALVES
        )
    bits = code.bitcast(values, INTS)
    to_even = code.add(code.and_(code.lshr(bits, INTS(16)), INTS(1)), INTS(0x7FFF))
    return code.trunc(code.lshr(code.add(bits, to_even), INTS(16)), HALVES)


def _get(code: Code, pointer: Any, kind: Any, index: Any, end: Any) -> Any:
    start = code.at(pointer, index)
    return code.get(start, kind) if end is None else code.get_some(start, kind, code.sub(end, index))


def emit_load(code: Code, pointer: Any, index: Any, end: Any) -> Any:
    if code.kinds[0].dtype == types.float32:
        return _get(code, pointer, FLOATS, index, end)
    return widen(code, _get(code, pointer, HALVES, index, end))


@primitive(VECTOR)
def load(code: Code, pointer: Any, index: Any, end: Any = None) -> Any:
    """From float32 or bf16. Lanes from `end` on are zero."""
    return emit_load(code, pointer, index, end)


@primitive()
def store(code: Code, value: Any, pointer: Any, index: Any, end: Any = None) -> None:
    value = code.vector(value)
    if code.kinds[1].dtype != types.float32:
        value = narrow(code, value)
    if end is None:
        code.put(code.at(pointer, index), value)
    else:
        code.put_some(code.at(pointer, index), value, code.sub(end, index))


@primitive(VECTOR)
def splat(code: Code, value: Any) -> Any:
    """Broadcast a number to every lane."""
    return code.vector(value)


@primitive(VECTOR)
def within(code: Code, value: Any, index: Any, start: Any, end: Any, other: Any) -> Any:
    """`value` in the lanes whose number, counted from `index`, is in `range(start, end)`; elsewhere `other`."""
    result = cgutils.alloca_once(code, FLOATS)
    code.store(value, result)
    start, end = code.sub(start, index), code.sub(end, index)
    edge = code.or_(code.icmp_signed(">", start, INT64(0)), code.icmp_signed("<", end, INT64(LANES)))
    with code.if_then(edge, likely=False):
        code.store(
            code.select(code.and_(code.below(end), code.not_(code.below(start))), value, code.vector(other)), result
        )
    return code.load(result)


def bound(code: Code, comparison: str, value: Any, limit: Any) -> Any:
    limit = code.vector(limit)
    return code.select(code.fcmp_ordered(comparison, limit, value), limit, value)


@primitive(VECTOR)
def maximum(code: Code, value: Any, limit: Any) -> Any:
    return bound(code, ">", value, limit)


@primitive(VECTOR)
def minimum(code: Code, value: Any, limit: Any) -> Any:
    return bound(code, "<", value, limit)


def elementwise(code: Code, name: str, *values: Any) -> Any:
    return code.llvm(f"llvm.{name}.{suffix(values[0].type)}", values[0].type, *values)


@primitive(VECTOR)
def sqrt(code: Code, value: Any) -> Any:
    return elementwise(code, "sqrt", value)


@primitive(VECTOR)
def nearest(code: Code, value: Any) -> Any:
    """The nearest integer, for values up to 2²²."""
    return code.fsub(code.fadd(value, FLOATS(_ROUNDER)), FLOATS(_ROUNDER))


@primitive(types.float32)
def lane_sum(code: Code, value: Any) -> Any:
    return code.llvm(f"llvm.vector.reduce.fadd.{suffix(FLOATS)}", FLOAT, FLOAT(-0.0), value, flags=("reassoc",))


@primitive(types.float32)
def lane_max(code: Code, value: Any) -> Any:
    return code.llvm(f"llvm.vector.reduce.fmax.{suffix(FLOATS)}", FLOAT, value, flags=("nnan",))


@primitive(VECTOR)
def swap_pairs(code: Code, value: Any) -> Any:
    return code.shuffle(value, value, [lane ^ 1 for lane in range(LANES)])


def fma(code: Code, a: Any, b: Any, c: Any) -> Any:
    return elementwise(code, "fmuladd", a, *(a.type(v) if isinstance(v, float) else v for v in (b, c)))


def magnitude_bits(code: Code, values: Any) -> Any:
    """Magnitudes as integers, which sort as they do, with NaN the greatest."""
    return code.bitcast(elementwise(code, "fabs", values), ir.VectorType(INT32, values.type.count))


def scale_and_inverse(code: Code, size: Any, largest: int) -> tuple[Any, Any]:
    """For rounding values up to `size` to integers up to `largest`.

    The size comes as `magnitude_bits`, so a value that is not finite spoils the scale.
    """
    floats = ir.VectorType(FLOAT, size.type.count)
    size = code.bitcast(code.larger(size, code.bitcast(floats(2.0**-60), size.type)), floats)
    return code.fmul(size, floats(1 / largest)), code.fdiv(floats(float(largest)), size)


def rounded_bits(code: Code, value: Any, factor: Any) -> Any:
    """Lanes whose low 22 bits are the integer nearest to the product."""
    return code.bitcast(fma(code, value, factor, _ROUNDER), ir.VectorType(INT32, value.type.count))


def _polynomial(code: Code, x: Any, coefficients: list[float]) -> Any:
    """The highest power comes first."""
    value = FLOATS(coefficients[0])
    for coefficient in coefficients[1:]:
        value = fma(code, value, x, coefficient)
    return value


_LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact


def _exp(code: Code, x: Any) -> Any:
    x = bound(code, ">", x, FLOATS(-80.0))
    shifted = fma(code, x, 1 / math.log(2), _ROUNDER + 127)
    exponent = code.fsub(shifted, FLOATS(_ROUNDER + 127))
    rest = fma(code, exponent, _LN2_HIGH - math.log(2), fma(code, exponent, -_LN2_HIGH, x))
    power = code.bitcast(code.shl(code.bitcast(shifted, INTS), INTS(23)), FLOATS)
    return code.fmul(_polynomial(code, rest, [1 / math.factorial(n) for n in range(6, -1, -1)]), power)


@primitive(VECTOR)
def exp(code: Code, x: Any) -> Any:
    """Good to 2 parts in 10⁷ for x up to 87. Below -80 it stays at e⁻⁸⁰, clear of slow subnormal numbers."""
    return _exp(code, x)


@primitive(VECTOR)
def normal_cdf(code: Code, x: Any, bell: Any) -> Any:
    """Φ(x) given `bell` = exp(-x²/2), to 10⁻⁷, by Abramowitz and Stegun's formula 7.1.26 for erfc."""
    t = code.fdiv(FLOATS(1.0), fma(code, elementwise(code, "fabs", x), 0.3275911 / math.sqrt(2), 1.0))
    series = [1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592]
    tail = code.fmul(_polynomial(code, t, [term / 2 for term in series]), code.fmul(t, bell))
    return code.select(code.fcmp_ordered("<", x, FLOATS(0.0)), tail, code.fsub(FLOATS(1.0), tail))


class DropoutMask(NamedTuple):
    seed: int
    threshold: int  # 0 drops nothing
    scale: float  # for the elements that are kept


@primitive(VECTOR)
def drop(code: Code, value: Any, index: Any, mask: Any) -> Any:
    """Zero the lanes that dropout removes, as the elements from `index` on. The caller scales the rest."""
    index, seed, threshold = (code.splat(code.trunc(number, INT32)) for number in (index, mask.seed, mask.threshold))
    bits = code.add(code.mul(code.add(index, INTS(list(range(LANES)))), INTS(0x9E3779B9)), seed)
    bits = code.mul(code.xor(bits, code.lshr(bits, INTS(16))), INTS(0x85EBCA6B))
    bits = code.mul(code.xor(bits, code.lshr(bits, INTS(13))), INTS(0xC2B2AE35))
    return code.select(code.icmp_unsigned(">=", code.lshr(bits, INTS(8)), threshold), value, FLOATS(0.0))
