"""The register tile at the heart of every matrix product, in float32 and in bf16."""

from functools import cache
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from gabctl import jit
from gabctl.ops.cpu.launch import Routine
from gabctl.ops.cpu.primitives import F32, FLOATS, I64, INT64, Code, Floats, address, item_size, primitive
from gabctl.ops.cpu.processor import COLUMNS, LANES, LINE, ROWS, STRIP, VECTORS
from gabctl.ops.cpu.vector import BFLOAT, fma

# While tiles compute, they fetch a region that will be needed next. These are the fields of its description.
NEXT_LINE, ROW_END, ROW_BYTES, ROW_STRIDE, LINES_LEFT, RATE, AHEAD_FIELDS = range(7)
BURST = 8  # words of depth between two rounds of fetching


def _multiply_add(code: Code, pair: int, total: Any, x: Any, y: Any) -> Any:
    if pair == 1:
        return fma(code, x, y, total)
    x, y = (code.bitcast(words, ir.VectorType(BFLOAT, 2 * LANES)) for words in (x, y))
    return code.llvm("llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, x, y)


def _fetch_ahead(code: Code, ahead: Any) -> None:
    def field(index: int) -> Any:
        return code.load(code.at(ahead, index))

    with code.if_then(code.icmp_signed(">", field(LINES_LEFT), INT64(0))):
        rate, line = field(RATE), field(NEXT_LINE)
        with cgutils.for_range(code, rate) as loop:
            code.prefetch(code.add(line, code.mul(loop.index, INT64(LINE))), 2)
        line = code.add(line, code.mul(rate, INT64(LINE)))
        wraps = code.icmp_signed(">=", line, field(ROW_END))
        end = code.select(wraps, code.add(field(ROW_END), field(ROW_STRIDE)), field(ROW_END))
        code.store(code.select(wraps, code.sub(end, field(ROW_BYTES)), line), code.at(ahead, NEXT_LINE))
        code.store(end, code.at(ahead, ROW_END))
        code.store(code.sub(field(LINES_LEFT), rate), code.at(ahead, LINES_LEFT))


@primitive()
def _tile(
    code: Code, _pair: Any, _height: Any, a: Any, a_row: Any, a_step: Any, panel: Any, words: Any,
    c: Any, addend: Any, c_row: Any, rows: Any, columns: Any, ahead: Any, next_a: Any,
) -> None:  # fmt: skip
    """c = addend + a @ panel for up to `height` rows, whose totals stay in registers through the whole depth."""
    pair, height = (kind.literal_value for kind in code.kinds[:2])
    last = code.sub(rows, INT64(1))
    # Rows past the end repeat the last one, and store the same values again.
    lines = [code.select(code.icmp_signed("<", INT64(row), rows), INT64(row), last) for row in range(height)]
    starts = [code.mul(line, a_row) for line in lines]
    offsets = [[code.add(code.mul(line, c_row), INT64(v * LANES)) for v in range(VECTORS)] for line in lines]
    totals = [[cgutils.alloca_once(code, FLOATS) for _ in range(VECTORS)] for _ in lines]
    cells = [cell for row in zip(totals, offsets, strict=True) for cell in zip(*row, range(VECTORS), strict=True)]
    for total, offset, _ in cells:
        code.store(FLOATS(0.0), total)
        code.prefetch(code.at(c, offset), 3)

    with cgutils.for_range_slice(code, INT64(0), words, INT64(BURST)) as (first, _):
        _fetch_ahead(code, ahead)
        for word in range(0, BURST * ROWS, LINE // 4):
            code.prefetch(code.at(next_a, code.add(code.mul(first, INT64(ROWS)), INT64(word))), 2)
        stop = code.add(first, INT64(BURST))
        stop = code.select(code.icmp_signed("<", stop, words), stop, words)
        with cgutils.for_range(code, stop, start=first) as loop:
            a_word, panel_row = (
                code.at(a, code.mul(loop.index, a_step)),
                code.at(panel, code.mul(loop.index, INT64(COLUMNS))),
            )
            ys = [code.get(code.at(panel_row, v * LANES), FLOATS) for v in range(VECTORS)]
            for start, row_totals in zip(starts, totals, strict=True):
                x = code.splat(code.load(code.at(a_word, start), align=1))
                for total, y in zip(row_totals, ys, strict=True):
                    code.store(_multiply_add(code, pair, code.load(total), x, y), total)

    def finish(get: Any, put: Any) -> None:
        with code.if_then(cgutils.is_not_null(code, addend)):
            for total, offset, v in cells:
                code.store(code.fadd(code.load(total), get(code.at(addend, offset), v)), total)
        for total, offset, v in cells:
            put(code.at(c, offset), code.load(total), v)

    with code.if_else(code.icmp_signed(">=", columns, INT64(COLUMNS)), likely=True) as (whole, partial):
        with whole:
            finish(lambda place, _: code.get(place, FLOATS), lambda place, value, _: code.put(place, value))
        with partial:
            masks = [code.below(code.sub(columns, INT64(v * LANES))) for v in range(VECTORS)]
            finish(
                lambda place, v: code.get_masked(place, FLOATS, masks[v]),
                lambda place, value, v: code.put_masked(place, value, masks[v]),
            )


@jit.compiled(no_cpython_wrapper=True, no_cfunc_wrapper=True)
def by_rows(a: Floats, stride: int) -> tuple[Floats, int, int, int]:
    """A row-major matrix as the `a` of a block product."""
    words = stride * item_size(a) // 4
    return a, STRIP * words, words, 1


@cache
def block_product(pair: int) -> Routine:
    """The routine for c = addend + a @ panels, which takes `a, rows, panels, words, columns, c, ahead`.

    `a` is a pointer and the words between its strips, between its rows and along its depth. `panels` is a pointer and
    their size. `c` is a pointer, the addend (which may be null, or c itself) and the distance between rows of both.
    """

    def block(
        a: F32, a_strip: int, a_row: int, a_step: int, rows: int, panels: F32, size: int, words: int, columns: int,
        c: F32, addend: F32, c_row: int, ahead: I64,
    ) -> None:  # fmt: skip
        for row in range(0, rows, ROWS):
            top, height = a + (row // STRIP * a_strip + row % STRIP * a_row), rows - row
            # Each tile fetches as much of a as it reads: its share of the next strip, or else the next tile's rows.
            later = a + ((row // STRIP + 1) * a_strip + row % STRIP * words) if a_step > 1 else top + ROWS * a_row
            panel = panels
            for column in range(0, columns, COLUMNS):
                offset, width = row * c_row + column, columns - column
                extra = addend + (offset if address(addend) else 0)
                if height > 4:
                    _tile(
                        pair,
                        ROWS,
                        top,
                        a_row,
                        a_step,
                        panel,
                        words,
                        c + offset,
                        extra,
                        c_row,
                        height,
                        width,
                        ahead,
                        later,
                    )
                elif height > 2:
                    _tile(
                        pair, 4, top, a_row, a_step, panel, words, c + offset, extra, c_row, height, width, ahead, later
                    )
                else:
                    _tile(
                        pair, 2, top, a_row, a_step, panel, words, c + offset, extra, c_row, height, width, ahead, later
                    )
                panel += size

    return Routine(block)
