"""The integer register tile, and the instructions that each processor has for it.

As in `matmul.tile`, a step broadcasts a 32-bit word of activations and multiplies it into vectors of words, one lane
for each output. Everything is chosen by the `bits` of a weight.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils

from gabctl.ops.cpu.matmul.tile import COLUMNS
from gabctl.ops.cpu.simd.codegen import FLOAT, FLOATS, INT8, INT16, INT32, INT64, INTS, Code
from gabctl.ops.cpu.simd.processor import AVX2, AVX512, HAS_SDOT, HAS_VNNI, LANES, REGISTERS
from gabctl.ops.cpu.simd.vector import fma
from gabctl.ops.weights import GROUP

WIDE = 16  # the `bits` of float weights that are rounded to half a word
LARGEST_WIDE = 4095  # of those
# Without VNNI, x86 sums products of bytes in 16 bits. Each half of a word then has its own sum and multiplier.
SHORT_SUMS = AVX2 and not HAS_VNNI
LARGEST_MULTIPLIER = 8191 if SHORT_SUMS else 1024  # with which a group's sum just fits 32 bits
BYTES, SHORTS = ir.VectorType(INT8, 4 * LANES), ir.VectorType(INT16, 2 * LANES)


def per_word(bits: int) -> int:
    """Four bytes, or two 16-bit values."""
    return 4 if bits <= 8 and (AVX2 or HAS_SDOT) else 2


def run_words(bits: int) -> int:
    """A group's words are summed a run at a time. Short runs keep 16-bit sums small, and an outlier's harm local."""
    if per_word(bits) == 2:
        return GROUP // 2
    return ({6: 8, 8: 4} if SHORT_SUMS else {8: 8}).get(bits, 16)


def multipliers(bits: int) -> int:
    """Bytes are too coarse to share a row's scale, so each run has a word with a whole number that multiplies it."""
    return GROUP // 4 // run_words(bits) if per_word(bits) == 4 else 0


def group_words(bits: int) -> int:
    """A group of activations is its integers, its multipliers, then as floats its row's scale and its own sum."""
    return GROUP // per_word(bits) + multipliers(bits) + 2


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
    """A vector of dot products over one run, in the best instructions that there are."""

    def __init__(self, code: Code, bits: int) -> None:
        self.code, self.kind = code, BYTES if per_word(bits) == 4 else SHORTS
        self.sums = SHORTS(0) if SHORT_SUMS and self.kind is BYTES else INTS(0)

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
            self.sums = code.opaque(code.add(self.sums, code.llvm(name, SHORTS, *operands)))

    def times(self, multiplier: Any) -> Any:
        if self.sums.type == SHORTS:
            return _multiply_pairs(self.code, self.sums, multiplier)
        return self.code.mul(self.sums, multiplier) if self.kind is BYTES else self.sums


def emit_tile(
    code: Code, bits: int, height: int, vectors: int, x: Any, words: Callable[[Any], Iterable[list[Any]]], sides: Any,
    out: Any, addend: Any,
) -> None:  # fmt: skip
    """out = addend + x @ weights, for `height` rows and `vectors` vectors of `out`, or as much as it has.

    `words(group)` gives the weights: `vectors` vectors for each word of depth.
    `sides` holds each group's scales and then its biases, COLUMNS floats of each.
    """
    last, count, size = code.sub(out.rows, INT64(1)), GROUP // per_word(bits), group_words(bits)
    # Rows past the end repeat the last one, and store the same values again.
    rows = [code.smaller(INT64(row), last) if row else INT64(0) for row in range(height)]
    starts = [code.at(x.data, code.mul(row, x.stride)) for row in rows]
    cells = list(product(range(height), range(vectors)))
    variable = code.in_memory if len(cells) > REGISTERS // 4 else partial(cgutils.alloca_once, code)
    sums, earlier_runs = ({cell: variable(kind) for cell in cells} for kind in (FLOATS, INTS))

    def place(base: Any, row: int, vector: int) -> Any:
        return code.at(base, code.add(code.mul(rows[row], out.stride), INT64(vector * LANES)))

    def broadcast(start: Any, word: int, kind: Any = INT32) -> Any:
        return code.splat(code.get(code.at(start, word), kind))

    def end_run(run: int, row: int, dots: list[_Dot], group: Any, scales: Any) -> None:
        multiplier, totals = broadcast(group, count + run), []
        for vector, dot in enumerate(dots):
            total = dot.times(multiplier)
            totals.append(code.opaque(code.add(total, code.load(earlier_runs[row, vector])) if run else total))
        x_sum = broadcast(group, size - 1, FLOAT)
        for vector, total in enumerate(totals):
            if run + 1 < multipliers(bits):
                code.store(total, earlier_runs[row, vector])
                continue
            scale, bias = (code.get(code.at(scales, side + vector * LANES), FLOATS) for side in (0, COLUMNS))
            value = code.load(sums[row, vector])
            value = fma(
                code, code.sitofp(total, FLOATS), scale, value if bits == WIDE else fma(code, bias, x_sum, value)
            )
            code.store(code.opaque(value), sums[row, vector])

    for cell in cells:
        code.store(FLOATS(0.0), sums[cell])
        code.prefetch(place(out.data, *cell), 3)
    with cgutils.for_range(code, code.udiv(x.columns, INT64(size))) as loop:
        groups = [code.at(start, code.mul(loop.index, INT64(size))) for start in starts]
        scales = code.at(sides, code.mul(loop.index, INT64(2 * COLUMNS)))
        for word, weights in enumerate(words(loop.index)):
            run, step = divmod(word, run_words(bits))
            if not step:
                dots = [[_Dot(code, bits) for _ in range(vectors)] for _ in range(height)]
            for row, group in enumerate(groups):
                activations = broadcast(group, word)
                for dot, vector in zip(dots[row], weights, strict=True):
                    dot.add(vector, activations)
                if step == run_words(bits) - 1:
                    end_run(run, row, dots[row], group, scales)

    def finish(get: Callable[..., Any], put: Callable[..., None]) -> None:
        for row, vector in cells:
            code.store(
                code.fmul(code.load(sums[row, vector]), broadcast(starts[row], size - 2, FLOAT)), sums[row, vector]
            )
        with code.if_then(cgutils.is_not_null(code, addend)):
            for cell in cells:
                code.store(code.fadd(code.load(sums[cell]), get(place(addend, *cell), cell[1])), sums[cell])
        for cell in cells:
            put(place(out.data, *cell), code.load(sums[cell]), cell[1])

    code.within_columns(out.columns, vectors, finish)
