"""Rounding activations to integers, a row at a time. A group is one long vector here, which LLVM cuts to size."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from gabctl.ops.cpu.matmul.integer.tile import (
    LARGEST_MULTIPLIER,
    LARGEST_WIDE,
    SHORT_SUMS,
    group_words,
    multipliers,
    per_word,
    run_words,
)
from gabctl.ops.cpu.matmul.integer.unpacking import code_order
from gabctl.ops.cpu.matmul.matrix import source_of
from gabctl.ops.cpu.matmul.packing import Panels, Region, packer
from gabctl.ops.cpu.matmul.tile import F32_TILE
from gabctl.ops.cpu.runtime.buffers import empty
from gabctl.ops.cpu.runtime.kernel import Kernel, Task, ceil_div, row_tasks, share
from gabctl.ops.cpu.simd.codegen import FLOAT, INT16, INT32, INT64, Code, primitive, suffix
from gabctl.ops.cpu.simd.pointers import I64, F32Array, FloatArray, array_at, call, pointer
from gabctl.ops.cpu.simd.processor import LANES
from gabctl.ops.cpu.simd.vector import elementwise, emit_load, magnitude_bits, rounded_bits, scale_and_inverse
from gabctl.ops.weights import GROUP, dtype_of

_TURNED = 32  # columns that a task transposes and rounds


def _strides(bits: int) -> list[int]:
    """Two activations of a group share a sum if their indices differ by only these, the largest first."""
    if per_word(bits) == 2:
        return [stride for stride in (32, 16, 8, 4, 2, 1) if stride >= LANES]
    places = (1 << bit for bit in range((4 * run_words(bits)).bit_length() - 1))
    return sorted((code_order(bits)[place] for place in places if place != 2 or not SHORT_SUMS), reverse=True)


def _fold(code: Code, combine: Callable[[Any, Any], Any], values: Any, bits: int) -> Any:
    """Combine the lanes that share a sum."""
    for stride in _strides(bits):
        halves = ([lane for lane in range(values.type.count) if lane & stride == side] for side in (0, stride))
        values = combine(*(code.shuffle(values, values, lanes) for lanes in halves))
    return values


def _largest(bits: int) -> int:
    return 127 if per_word(bits) == 4 else 32767


def _sizes(code: Code, x: Any, bits: int) -> Any:
    """For each sum, what a scale must bring down to the largest integer so that nothing overflows.

    Codes are not negative, so a 16-bit sum is at most the largest code times its activations of one sign. Real
    activations seldom come near that bound, so sums can run much longer than if every one were taken to be ±127.
    """
    peaks = _fold(code, code.larger, magnitude_bits(code, x), bits)
    total = _fold(code, code.fadd, elementwise(code, "fabs", x), bits)
    if per_word(bits) == 2:
        allowed = (2**31 // LARGEST_WIDE - GROUP) / LANES  # each lane's share of a 32-bit sum
    elif SHORT_SUMS:
        total = code.fadd(total, elementwise(code, "fabs", _fold(code, code.fadd, x, bits)))  # twice the larger side
        allowed = 2 * (32767 // (2**bits - 1) - run_words(bits))  # each value may be rounded up by a half
    else:
        return peaks
    sizes = magnitude_bits(code, code.fmul(total, total.type(_largest(bits) / allowed)))
    return sizes if SHORT_SUMS and bits == 8 else code.larger(sizes, peaks)  # there the sum's bound is the stricter


def _round_group(code: Code, values: Any, bits: int, sizes: Any, inverse: Any, out: Any) -> None:
    factors, shared = sizes.type(1), sum(_strides(bits))
    if multipliers(bits):
        needed = code.fmul(code.bitcast(sizes, inverse.type), code.fmul(inverse, inverse.type(1 / _largest(bits))))
        factors = code.larger(code.fptosi(code.fadd(needed, needed.type(0.9999)), sizes.type), factors)  # rounded up
        inverse = code.fdiv(inverse, code.sitofp(factors, inverse.type))
        halves = ir.VectorType(INT16, sizes.type.count)
        code.put(code.at(out, GROUP // 4), code.trunc(factors, halves) if SHORT_SUMS else factors)
    firsts = [index for index in range(GROUP) if not index & shared]
    inverses = code.shuffle(inverse, inverse, [firsts.index(index & ~shared) for index in range(GROUP)])
    rounded = rounded_bits(code, values, inverses)
    integers = code.trunc(rounded, ir.VectorType(ir.IntType(32 // per_word(bits)), GROUP))
    code.put(out, code.shuffle(integers, integers, list(code_order(bits))))
    totals = _fold(code, code.add, rounded, bits)
    totals = code.ashr(code.shl(totals, sizes.type(10)), sizes.type(10))  # the low 22 bits are the integers' own
    total = code.llvm(f"llvm.vector.reduce.add.{suffix(sizes.type)}", INT32, code.mul(totals, factors))
    code.put(code.at(out, group_words(bits) - 1), code.sitofp(total, FLOAT))


@primitive()
def _round_row(code: Code, x: Any, columns: Any, _bits: Any, out: Any) -> None:
    """The first pass finds the row's scale, and leaves each group's sizes where its integers will go."""
    bits = code.kinds[2].literal_value
    kind = ir.VectorType(INT32, GROUP >> len(_strides(bits)))
    highest, whole = cgutils.alloca_once_value(code, kind(0)), code.udiv(columns, INT64(GROUP))

    def each_group(work: Callable[[Any, Any], None]) -> None:
        def visit(group: Any, end: Any) -> None:
            start = code.at(x, code.mul(group, INT64(GROUP)))
            values = code.concatenate([emit_load(code, start, INT64(i), end) for i in range(0, GROUP, LANES)])
            work(values, code.at(out, code.mul(group, INT64(group_words(bits)))))

        with cgutils.for_range(code, whole) as loop:
            visit(loop.index, None)
        with code.if_then(cgutils.is_not_null(code, rest := code.urem(columns, INT64(GROUP)))):
            visit(whole, rest)

    def measure(values: Any, place: Any) -> None:
        code.put(place, sizes := _sizes(code, values, bits))
        code.store(code.larger(code.load(highest), sizes), highest)

    def write(values: Any, place: Any) -> None:
        _round_group(code, values, bits, code.get(place, kind), inverse, place)
        code.put(code.at(place, group_words(bits) - 2), code.extract_element(scale, INT32(0)))

    each_group(measure)
    size = code.splat(code.llvm(f"llvm.vector.reduce.smax.{suffix(kind)}", INT32, code.load(highest)), kind.count)
    scale, inverse = scale_and_inverse(code, size, _largest(bits) * (LARGEST_MULTIPLIER if multipliers(bits) else 1))
    each_group(write)


@cache
def _kernel(bits: int) -> Kernel:
    def round_activations(task: Task, x: FloatArray, out: F32Array) -> None:
        for row in share(task, x.rows):
            _round_row(x[row], x.columns, bits, out[row])

    return Kernel(round_activations)


def round_activations(x: np.ndarray, bits: int) -> np.ndarray:
    """The rows of x as words for the tile that multiplies weights of so many bits."""
    out = empty(len(x), ceil_div(x.shape[1], GROUP) * group_words(bits))
    _kernel(bits)(row_tasks(x), x=x, out=out)
    return out


@cache
def _column_kernel(bits: int) -> Kernel:
    words = group_words(bits)

    def round_columns(task: Task, pack: int, x: FloatArray, offsets: I64, out: F32Array) -> None:
        group, piece = divmod(task.number, ceil_div(x.columns, _TURNED))
        start, count, left = offsets[group], offsets[group + 1] - offsets[group], piece * _TURNED
        width = ceil_div(count, 2 * LANES) * 2 * LANES + LANES  # an odd number of vectors spreads over the cache
        turned = array_at(pointer(task.scratch, np.float32), min(_TURNED, x.columns - left), width)
        call(pack, source_of(x), Region(left, turned.rows, start, count), Panels(turned.data, width, 0))
        for row in range(turned.rows):
            _round_row(turned[row], count, bits, out[left + row] + (start // GROUP + group) * words)

    return Kernel(round_columns)


def round_columns(x: np.ndarray, bits: int, offsets: np.ndarray) -> np.ndarray:
    """As `round_activations` of x.T, for each range of x's rows. Range i goes to group `offsets[i] // GROUP + i`."""
    ranges, pack = len(offsets) - 1, packer(dtype_of(x), True, F32_TILE).address()
    out = empty(x.shape[1], (len(x) // GROUP + ranges) * group_words(bits))
    tasks, scratch = ranges * ceil_div(x.shape[1], _TURNED), 4 * _TURNED * (len(x) + 3 * LANES)
    _column_kernel(bits)(tasks, pack=pack, x=x, offsets=offsets, out=out, scratch=scratch)
    return out
