"""Multiplying by a packed block, one register tile after another, while the next block is fetched from memory."""

from functools import cache
from typing import Any, NamedTuple

from numba.core import cgutils

from gabctl.jit import inlined
from gabctl.ops.cpu.matmul.packing import Panels
from gabctl.ops.cpu.matmul.tile import COLUMNS, ROWS, STRIP, TILES, VECTORS, Tile
from gabctl.ops.cpu.runtime.kernel import Routine
from gabctl.ops.cpu.simd.codegen import FLOATS, INT64, Code, primitive
from gabctl.ops.cpu.simd.pointers import F32, I64, F32Array, Words, window
from gabctl.ops.cpu.simd.processor import LANES, LINE

# The fields of `ahead`, an int64 array that describes the memory to fetch and how far the fetching has got.
NEXT_LINE, ROW_END, ROW_BYTES, ROW_STRIDE, LINES_LEFT, RATE = range(6)
BURST = 8  # words of depth between two rounds of fetching
_TALL = 2 * ROWS


class Strips(NamedTuple):
    """A product's left operand, cut into strips of STRIP rows. The strides count words."""

    data: Words
    strip_stride: int
    row_stride: int
    depth_stride: int


@inlined
def row_major(data: Words, row_stride: int) -> Strips:
    return Strips(data, STRIP * row_stride, row_stride, 1)


@inlined
def strips_from(a: Strips, row: int, word: int) -> Strips:
    offset = row // STRIP * a.strip_stride + row % STRIP * a.row_stride + word * a.depth_stride
    return Strips(a.data + offset, a.strip_stride, a.row_stride, a.depth_stride)


@inlined
def _next_rows(a: Strips, row: int, height: int, words: int) -> Words:
    """Each tile fetches as much of a as it reads: its share of the next strip, or else the next tile's rows."""
    if a.depth_stride > 1:
        return a.data + ((row // STRIP + 1) * a.strip_stride + row % STRIP * words)
    return a.data + (row + height) * a.row_stride


def _fetch_ahead(code: Code, ahead: Any) -> None:
    def field(index: int) -> Any:
        return code.load(code.at(ahead, index))

    with (
        code.if_then(cgutils.is_not_null(code, ahead)),
        code.if_then(code.icmp_signed(">", field(LINES_LEFT), INT64(0))),
    ):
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
    code: Code, _name: Any, _height: Any, _vectors: Any, a: Any, panel: Any, words: Any, c: Any, addend: Any,
    ahead: Any, next_a: Any,
) -> None:  # fmt: skip
    """c = addend + a @ panel, for the first `height` rows and `vectors` vectors of c, or as much as it has."""
    name, height, vectors = (kind.literal_value for kind in code.kinds[:3])
    reach = max(height, ROWS)  # words of the next tile's rows that are fetched for each word of depth
    last = code.sub(c.rows, INT64(1))
    # Rows past the end repeat the last one, and store the same values again.
    rows = [code.select(code.icmp_signed("<", INT64(row), c.rows), INT64(row), last) for row in range(height)]
    starts = [code.mul(row, a.row_stride) for row in rows]
    offsets = [[code.add(code.mul(row, c.stride), INT64(v * LANES)) for v in range(vectors)] for row in rows]
    sums = [[cgutils.alloca_once(code, FLOATS) for _ in range(vectors)] for _ in rows]
    cells = [cell for row in zip(sums, offsets, strict=True) for cell in zip(*row, range(vectors), strict=True)]
    for cell, offset, _ in cells:
        code.store(FLOATS(0.0), cell)
        code.prefetch(code.at(c.data, offset), 3)

    with cgutils.for_range_slice(code, INT64(0), words, INT64(BURST)) as (first, _):
        _fetch_ahead(code, ahead)
        for word in range(0, BURST * reach, LINE // 4):
            code.prefetch(code.at(next_a, code.add(code.mul(first, INT64(reach)), INT64(word))), 2)
        stop = code.add(first, INT64(BURST))
        stop = code.select(code.icmp_signed("<", stop, words), stop, words)
        with cgutils.for_range(code, stop, start=first) as loop:
            a_word = code.at(a.data, code.mul(loop.index, a.depth_stride))
            panel_row = code.at(panel, code.mul(loop.index, INT64(COLUMNS)))
            ys = [code.get(code.at(panel_row, v * LANES), FLOATS) for v in range(vectors)]
            for start, row_sums in zip(starts, sums, strict=True):
                x = code.splat(code.load(code.at(a_word, start), align=1))
                for cell, y in zip(row_sums, ys, strict=True):
                    code.store(TILES[name].multiply_add(code, x, y, code.load(cell)), cell)

    def finish(get: Any, put: Any) -> None:
        with code.if_then(cgutils.is_not_null(code, addend)):
            for cell, offset, v in cells:
                code.store(code.fadd(code.load(cell), get(code.at(addend, offset), v)), cell)
        for cell, offset, v in cells:
            put(code.at(c.data, offset), code.load(cell), v)

    code.within_columns(c.columns, vectors, finish)


@cache
def block_product(tile: Tile) -> Routine:
    """The routine for c = addend + a @ b, `words` deep. `addend` has c's stride, and may be c; it and `ahead`, null."""
    name = tile.name

    def multiply_block(a: Strips, b: Panels, words: int, c: F32Array, addend: F32, ahead: I64) -> None:
        if c.columns <= LANES:  # as for an adapter's rank: a tile that is one vector wide, and taller
            for row in range(0, c.rows, _TALL):
                top, out = strips_from(a, row, 0), window(c, row, c.rows - row, 0, c.columns)
                extra = addend + (row * c.stride if addend else 0)
                _tile(name, _TALL, 1, top, b.data, words, out, extra, ahead, _next_rows(a, row, _TALL, words))
            return
        for row in range(0, c.rows, ROWS):
            top, panel, later = strips_from(a, row, 0), b.data, _next_rows(a, row, ROWS, words)
            for column in range(0, c.columns, COLUMNS):
                out = window(c, row, c.rows - row, column, c.columns - column)
                extra = addend + (row * c.stride + column if addend else 0)
                if out.rows > 4:
                    _tile(name, ROWS, VECTORS, top, panel, words, out, extra, ahead, later)
                elif out.rows > 2:
                    _tile(name, 4, VECTORS, top, panel, words, out, extra, ahead, later)
                else:
                    _tile(name, 2, VECTORS, top, panel, words, out, extra, ahead, later)
                panel += b.stride

    return Routine(multiply_block)
