"""Rounding activations to integers, a group at a time."""

from functools import cache, reduce
from typing import Any

import numpy as np
from llvmlite import ir

from gabctl.ops.cpu.matmul.integer.tile import digits, group_words, largest_activation, per_word, short_steps
from gabctl.ops.cpu.matmul.integer.unpacking import code_order
from gabctl.ops.cpu.runtime.buffers import empty
from gabctl.ops.cpu.runtime.kernel import Kernel, Task, ceil_div, row_tasks, share
from gabctl.ops.cpu.simd.codegen import FLOAT, FLOATS, INT32, INT64, INTS, Code, primitive, suffix
from gabctl.ops.cpu.simd.pointers import F32Array, FloatArray
from gabctl.ops.cpu.simd.processor import LANES
from gabctl.ops.cpu.simd.vector import emit_load, rounded_bits, scale_and_inverse
from gabctl.ops.weights import GROUP


def _magnitude(code: Code, value: Any) -> Any:
    return code.llvm(f"llvm.fabs.{suffix(FLOATS)}", FLOATS, value)


def _short_sum_sizes(code: Code, values: list[Any], bits: int) -> list[Any]:
    """The sizes that the scale must allow for, besides the values' own, so that no 16-bit sum overflows.

    Codes are not negative, so a sum is at most the largest code times its activations of one sign. Real activations
    seldom come near that bound, so sums can run much longer than if every one of them were taken to be ±127.
    """
    steps, order = short_steps(bits), code_order(bits)
    # A sum takes two neighbours from each of its words. In the row, each bit of their index is one of these strides.
    strides = sorted((order[1 << bit] for bit in (0, *range(2, steps.bit_length() + 1))), reverse=True)

    def sums(vectors: list[Any]) -> list[Any]:
        held = dict(zip(range(0, GROUP, LANES), vectors, strict=True))
        for stride in strides:
            if stride >= LANES:
                held = {i: code.fadd(v, held[i + stride]) for i, v in held.items() if not i & stride}
            else:
                partners = [lane ^ stride for lane in range(LANES)]
                held = {i: code.fadd(v, code.shuffle(v, v, partners)) for i, v in held.items()}
        return list(held.values())

    allowed = 32767 // (2**bits - 1) - steps  # each of 2 × steps values may be rounded up by a half
    pairs = zip(sums([_magnitude(code, value) for value in values]), sums(values), strict=True)
    factor = FLOATS(largest_activation(bits) / allowed / 2)
    return [code.fmul(code.fadd(total, _magnitude(code, net)), factor) for total, net in pairs]


@primitive()
def _round_group(code: Code, x: Any, _bits: Any, out: Any, end: Any = None) -> None:
    bits = code.kinds[1].literal_value
    values = [emit_load(code, x, INT64(index), end) for index in range(0, GROUP, LANES)]
    bounded = values + (_short_sum_sizes(code, values, bits) if short_steps(bits) else [])
    sizes = reduce(code.larger, (code.bitcast(_magnitude(code, value), INTS) for value in bounded))
    size = code.splat(code.llvm(f"llvm.vector.reduce.smax.{suffix(INTS)}", INT32, sizes))
    scale, inverse = scale_and_inverse(code, size, largest_activation(bits))
    rounded = [rounded_bits(code, value, inverse) for value in values]
    parts = [[code.lshr(code.add(lanes, INTS(128)), INTS(8)) for lanes in rounded], rounded][-digits(bits) :]
    for index, part in enumerate(parts):
        integers = code.trunc(code.concatenate(part), ir.VectorType(ir.IntType(32 // per_word(bits)), GROUP))
        code.put(code.at(out, index * GROUP // 4), code.shuffle(integers, integers, list(code_order(bits))))
    total = code.llvm(f"llvm.vector.reduce.add.{suffix(INTS)}", INT32, reduce(code.add, rounded))
    total = code.ashr(code.shl(total, INT32(10)), INT32(10))  # the low 22 bits are the integers' own
    code.put(code.at(out, group_words(bits) - 2), code.extract_element(scale, INT32(0)))
    code.put(code.at(out, group_words(bits) - 1), code.sitofp(total, FLOAT))


@cache
def _kernel(bits: int) -> Kernel:
    words = group_words(bits)

    def round_activations(task: Task, x: FloatArray, out: F32Array) -> None:
        whole = x.columns // GROUP
        for row in share(task, x.rows):
            for group in range(whole):
                _round_group(x[row] + group * GROUP, bits, out[row] + group * words)
            if x.columns % GROUP:
                _round_group(x[row] + whole * GROUP, bits, out[row] + whole * words, x.columns % GROUP)

    return Kernel(round_activations)


def round_activations(x: np.ndarray, bits: int) -> np.ndarray:
    """The rows of x as words for the tile that multiplies weights of so many bits."""
    out = empty(len(x), ceil_div(x.shape[1], GROUP) * group_words(bits))
    _kernel(bits)(row_tasks(x), x=x, out=out)
    return out
