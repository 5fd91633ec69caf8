"""The integer register tile, and the instructions that each processor has for it.

As in `matmul.tile`, a step broadcasts a 32-bit word of activations and multiplies it into vectors of words, one lane
for each output. Everything is chosen by the `bits` of a weight.
"""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils

from gabctl.ops.cpu.matmul.tile import COLUMNS
from gabctl.ops.cpu.simd.codegen import FLOATS, INT8, INT16, INT32, INT64, INTS, Code
from gabctl.ops.cpu.simd.processor import AVX2, AVX512, HAS_SDOT, HAS_VNNI, LANES
from gabctl.ops.cpu.simd.vector import fma
from gabctl.ops.weights import GROUP

FROM_FLOATS = 16  # the `bits` of weights that are rounded from floats as they are packed
LARGEST_WEIGHT = 4095  # of those. With the largest activation, a group's sum just fits 32 bits
BYTES, SHORTS = ir.VectorType(INT8, 4 * LANES), ir.VectorType(INT16, 2 * LANES)


def per_word(bits: int) -> int:
    """Four bytes, or two 16-bit values. Without VNNI, x86's products of bytes saturate on 8-bit codes."""
    return 4 if bits <= (8 if HAS_VNNI or HAS_SDOT else 6 if AVX2 else 0) else 2


def largest_activation(bits: int) -> int:
    """Rounded to a byte, activations with outliers would cost four times what 8-bit weights do."""
    return 127 if per_word(bits) == 4 and bits < 8 else 8191


def digits(bits: int) -> int:
    """A tile of bytes multiplies larger activations as two digits in base 256, the higher first."""
    return 2 if per_word(bits) == 4 and largest_activation(bits) > 127 else 1


def short_steps(bits: int) -> int:
    """For how many words of depth the products of bytes are summed in 16 bits, as x86 must without VNNI; or 0.

    The activations' scale is chosen so that no such sum can overflow.
    """
    return {4: 16, 5: 16, 6: 8}.get(bits, 0) if AVX2 and not HAS_VNNI else 0


def group_words(bits: int) -> int:
    """A group of activations is its integers, then as floats their scale and their sum."""
    return digits(bits) * GROUP // per_word(bits) + 2


def zero_code(bits: int) -> int:
    """What is taken from every code. Arm multiplies only signed bytes by signed bytes."""
    return 128 if HAS_SDOT and bits == 8 else 0


def _multiply_pairs(code: Code, x: Any, y: Any) -> Any:
    """Multiply 16-bit values, and add the two products in each word."""
    x, y = code.bitcast(x, SHORTS), code.bitcast(y, SHORTS)
    if AVX2:
        return code.llvm("llvm.x86.avx512.pmaddw.d.512" if AVX512 else "llvm.x86.avx2.pmadd.wd", INTS, x, y)
    products = code.mul(*(code.sext(side, ir.VectorType(INT32, 2 * LANES)) for side in (x, y)))
    return code.add(*(code.shuffle(products, products, list(range(first, 2 * LANES, 2))) for first in range(2)))


class _Dot:
    """A vector of dot products, in the best instructions that there are."""

    def __init__(self, code: Code, bits: int) -> None:
        self.code, self.kind = code, BYTES if per_word(bits) == 4 else SHORTS
        self.sums, self.short_sums, self.steps = INTS(0), SHORTS(0), 0
        self.short_steps = short_steps(bits)

    def add(self, weights: Any, activations: Any) -> None:
        code = self.code
        operands = code.bitcast(weights, self.kind), code.bitcast(activations, self.kind)
        if HAS_VNNI:
            # As assembly, or LLVM would split the 16-bit form in two, for a latency that a tile's many sums hide.
            name = ("" if AVX512 else "{vex} ") + ("vpdpbusd" if self.kind is BYTES else "vpdpwssd")
            binding.initialize_native_asmparser()  # without which LLVM aborts
            signature = ir.FunctionType(INTS, [INTS, self.kind, self.kind])
            self.sums = code.asm(signature, f"{name} $3, $2, $0", "=v,0,v,v", [self.sums, *operands], side_effect=True)
        elif self.kind is SHORTS:
            self.sums = code.opaque(code.add(self.sums, _multiply_pairs(code, *operands)))
        elif HAS_SDOT:
            self.sums = code.llvm("llvm.aarch64.neon.sdot.v4i32.v16i8", INTS, self.sums, *operands)
        else:
            name = "llvm.x86.avx512.pmaddubs.w.512" if AVX512 else "llvm.x86.avx2.pmadd.ub.sw"
            self.short_sums = code.opaque(code.add(self.short_sums, code.llvm(name, SHORTS, *operands)))
            self.steps += 1
            if self.steps % self.short_steps == 0:
                self.sums = code.opaque(code.add(self.sums, _multiply_pairs(code, self.short_sums, SHORTS(1))))
                self.short_sums = SHORTS(0)


def emit_tile(
    code: Code, bits: int, height: int, vectors: int, x: Any, words: Callable[[Any], Iterable[list[Any]]], sides: Any,
    out: Any, addend: Any,
) -> None:  # fmt: skip
    """out = addend + x @ weights, for `height` rows and `vectors` vectors of `out`, or as much as it has.

    `words(group)` gives the weights: `vectors` vectors for each word of depth, all over again for a second digit.
    `sides` holds each group's scales and then its biases, COLUMNS floats of each.
    """
    last = code.sub(out.rows, INT64(1))
    # Rows past the end repeat the last one, and store the same values again.
    rows = [code.smaller(INT64(row), last) if row else INT64(0) for row in range(height)]
    starts = [code.at(x.data, code.mul(row, x.stride)) for row in rows]
    cells = [(row, vector) for row in range(height) for vector in range(vectors)]
    sums = {cell: cgutils.alloca_once(code, FLOATS) for cell in cells}

    def place(base: Any, row: int, vector: int) -> Any:
        return code.at(base, code.add(code.mul(rows[row], out.stride), INT64(vector * LANES)))

    room = [code.sub(out.columns, INT64(vector * LANES)) for vector in range(vectors)]
    for cell in cells:
        code.store(FLOATS(0.0), sums[cell])
        code.prefetch(place(out.data, *cell), 3)
    with code.if_then(cgutils.is_not_null(code, addend)):
        for cell in cells:
            code.store(code.get_some(place(addend, *cell), FLOATS, room[cell[1]]), sums[cell])

    with cgutils.for_range(code, code.udiv(x.columns, INT64(group_words(bits)))) as loop:
        groups = [code.at(start, code.mul(loop.index, INT64(group_words(bits)))) for start in starts]
        dots = {cell: _Dot(code, bits) for cell in cells}
        for word, weights in enumerate(words(loop.index)):
            if word == GROUP // per_word(bits):
                for dot in dots.values():
                    dot.sums = code.shl(dot.sums, INTS(8))
            for row, group in enumerate(groups):
                activations = code.splat(code.get(code.at(group, word), INT32))
                for vector in range(vectors):
                    dots[row, vector].add(weights[vector], activations)
        scales = code.at(sides, code.mul(loop.index, INT64(2 * COLUMNS)))
        for row, vector in cells:
            x_scale, x_sum = (code.splat(code.load(code.at(groups[row], group_words(bits) - n))) for n in (2, 1))
            scale, bias = (code.get(code.at(scales, side + vector * LANES), FLOATS) for side in (0, COLUMNS))
            exact = code.sitofp(dots[row, vector].sums, FLOATS)
            value = code.fmul(exact, scale) if bits == FROM_FLOATS else fma(code, exact, scale, code.fmul(bias, x_sum))
            code.store(fma(code, value, x_scale, code.load(sums[row, vector])), sums[row, vector])

    for cell in cells:
        code.put_some(place(out.data, *cell), code.load(sums[cell]), room[cell[1]])
