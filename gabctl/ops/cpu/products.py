"""Matrix products of many rows, where each group of rows may have its own matrix.

A part packs a block of the right-hand matrix into its core's second-level cache and sweeps all of its rows over it,
so each weight is read from memory once, and the next block arrives while this one is multiplied.
"""

from functools import cache

import numpy as np

from gabctl import jit, threads
from gabctl.ops.cpu.buffers import empty, stride
from gabctl.ops.cpu.launch import Kernel, hold, pieces
from gabctl.ops.cpu.matrix import BITS, Matrix, as_matrix
from gabctl.ops.cpu.packing import packer
from gabctl.ops.cpu.primitives import F32, I64, Bytes, address, call, pointer, prefetch
from gabctl.ops.cpu.processor import COLUMNS, LINE, ROWS, STRIP
from gabctl.ops.cpu.tile import BURST, LINES_LEFT, NEXT_LINE, RATE, ROW_BYTES, ROW_END, ROW_STRIDE, block_product
from gabctl.ops.weights import GROUP

_BLOCK_WORDS = 48 * 1024  # of panels: with the next block's source, this fits a second-level cache
_DEEPEST = 512  # words
_FASTEST_FETCH = 12  # lines in a burst; memory gives no more
_SCRATCH = LINE + 4 * 2 * _BLOCK_WORDS
_STRIP_DEPTH = 32  # rows that one part turns into strips


@cache
def one_group(rows: int) -> np.ndarray:
    return np.array([0, rows], np.int64)


@jit.compiled(no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _look_ahead(
    ahead: I64,
    source: tuple[int, int, int, int],
    bits: int,
    rows: tuple[int, int],
    places: tuple[int, int],
    bursts: int,
) -> None:
    """Have the tiles fetch some rows and places of a source, each given as (first, count), over their next bursts."""
    values, scales, biases, row_bytes = source
    ahead[NEXT_LINE] = values + rows[0] * row_bytes + places[0] * bits // 8
    ahead[ROW_BYTES], ahead[ROW_STRIDE] = places[1] * bits // 8, row_bytes
    ahead[ROW_END] = ahead[NEXT_LINE] + ahead[ROW_BYTES]
    lines = (ahead[ROW_BYTES] + LINE - 1) // LINE
    rate = min(rows[1] * lines // bursts + 1, _FASTEST_FETCH)
    ahead[RATE], ahead[LINES_LEFT] = rate, rows[1] * ((lines + rate - 1) // rate) * rate
    if bits <= 8:  # quantised: its scales and biases are few enough to ask for at once
        side_row = 2 * row_bytes * 8 // (GROUP * bits)
        for offset in range(rows[0] * side_row, (rows[0] + rows[1]) * side_row, LINE):
            prefetch(scales + offset, 2)
            prefetch(biases + offset, 2)


@Kernel
def _multiply(
    part: int, scratch: Bytes, block: int, pack: int, pair: int, a_address: int, a_strip: int, a_row: int, a_step: int,
    b_table: I64, b_stride: int, b_bits: int, depth_in_rows: int, c_table: I64, addend: F32, c_row: int,
    offsets: I64, grouped_depth: int, rows: int, columns: int, depth: int, row_parts: int, column_parts: int,
) -> None:  # fmt: skip
    """c = addend + a @ b. The offsets cut either the rows, with a b for each group, or the depth, with a c for each."""
    group, piece = divmod(part, row_parts * column_parts)
    first, count = offsets[group], offsets[group + 1] - offsets[group]
    a, start = pointer(a_address, np.float32), 0
    if grouped_depth:
        a += (first // pair + group) * a_step
        c = extra = pointer(c_table[3 * group], np.float32)
        source, start, depth = b_table, first, count
    else:
        a += first * a_row
        c, extra = pointer(c_table[0], np.float32) + first * c_row, addend + (first * c_row if address(addend) else 0)
        source, rows = b_table + 3 * group, count
    strips, panels = (rows + STRIP - 1) // STRIP, (columns + COLUMNS - 1) // COLUMNS
    down, across = divmod(piece, column_parts)
    top, left = strips * down // row_parts * STRIP, panels * across // column_parts * COLUMNS
    height = min(strips * (down + 1) // row_parts * STRIP, rows) - top
    right = min(panels * (across + 1) // column_parts * COLUMNS, columns)
    if height <= 0 or depth == 0:
        return

    layers = (depth + _DEEPEST * pair - 1) // (_DEEPEST * pair)
    deep = ((depth + layers - 1) // layers + 63) // 64 * 64
    size = deep // pair * COLUMNS
    # Few rows are cheap to sweep again, and a narrow block leaves less that must be read before work can start.
    wide = max(_BLOCK_WORDS // size, 1) * COLUMNS if height > STRIP else COLUMNS
    b = source[0], source[1], source[2], b_stride
    ahead, packed = pointer(scratch, np.int64), pointer(scratch + LINE, np.float32)
    for column in range(left, right, wide):
        width, offset = min(wide, right - column), top * c_row + column
        before = extra + (offset if address(extra) else 0)
        for k in range(0, depth, deep):
            length = min(deep, depth - k)
            words = (length + pair - 1) // pair
            call(pack, b, column, width, start + k, length, packed, COLUMNS, size)
            next_column, next_k = (column, k + deep) if k + deep < depth else (column + wide, 0)
            lanes = next_column, max(min(wide, right - next_column), 0)
            depths = start + next_k, min(deep, depth - next_k)
            bursts = (height + ROWS - 1) // ROWS * ((width + COLUMNS - 1) // COLUMNS) * ((words + BURST - 1) // BURST)
            _look_ahead(
                ahead, b, b_bits, depths if depth_in_rows else lanes, lanes if depth_in_rows else depths, bursts
            )
            a_block = a + (top // STRIP * a_strip + k // pair * a_step), a_strip, a_row, a_step
            call(block, a_block, height, (packed, size), words, width, (c + offset, before, c_row), ahead)
            before = c + offset


def _split(groups: int, rows: int, columns: int) -> tuple[int, int]:
    """Into how many parts each group's rows and columns are cut. Cutting rows repeats the packing, so it comes last."""
    wanted = pieces(threads.count() * (2 if groups == 1 else 8), groups)
    column_parts = max(min(wanted, columns // (2 * COLUMNS)), 1)
    return max(min(pieces(wanted, column_parts), rows // (2 * STRIP)), 1), column_parts


def multiply(
    x: np.ndarray, weight: Matrix, offsets: np.ndarray, out: np.ndarray, addend: np.ndarray | None, wait: bool = True
) -> None:
    """out = addend + x @ weight.T, in x's precision. `addend` has the layout of `out`, and may be it."""
    pair, groups = 4 // x.itemsize, len(offsets) - 1
    a_row = stride(x) // pair
    row_parts, column_parts = _split(groups, len(x) // groups, weight.rows)
    hold(x, weight, out)
    _multiply(
        groups * row_parts * column_parts,
        *(block_product(pair).address(), packer(weight.kind, weight.flipped, pair).address(), pair),
        *(x.ctypes.data, STRIP * a_row, a_row, 1),
        *(weight.table, weight.stride, BITS[weight.kind], weight.flipped),
        *(np.array([out.ctypes.data]), addend, stride(out)),
        *(offsets, False, 0, weight.rows, weight.columns, row_parts, column_parts),
        scratch=_SCRATCH,
        wait=wait,
    )


@Kernel
def _to_strips(
    part: int, scratch: Bytes, pack: int, pair: int, source: int, source_stride: int, columns: int, offsets: I64,
    group_parts: int, strips: F32, size: int,
) -> None:  # fmt: skip
    """Transpose a matrix into strips. Each group starts on a word of its own."""
    group, piece = divmod(part, group_parts)
    first, count = offsets[group], offsets[group + 1] - offsets[group]
    for row in range(piece * _STRIP_DEPTH, count, group_parts * _STRIP_DEPTH):
        out = strips + (first // pair + group + row // pair) * STRIP
        depth = min(_STRIP_DEPTH, count - row)
        call(pack, (source, 0, 0, source_stride), 0, columns, first + row, depth, out, STRIP, size)


def add_outer(left: np.ndarray, right: np.ndarray, offsets: np.ndarray, total: np.ndarray) -> None:
    """total[group] += left[its rows].T @ right[its rows], in left's precision: the gradient of a weight."""
    pair, groups = 4 // left.itemsize, len(offsets) - 1
    a, b, c = as_matrix(left), as_matrix(right), as_matrix(total)
    strips = empty(pieces(a.columns, STRIP), (a.rows // pair + groups + 1) * STRIP)
    group_parts = pieces(4 * threads.count(), groups)
    hold(left, right, total, strips)
    _to_strips(
        groups * group_parts,
        *(packer(a.kind, True, pair).address(), pair, left.ctypes.data, a.stride, a.columns),
        *(offsets, group_parts, strips, stride(strips)),
    )
    row_parts, column_parts = _split(groups, c.rows, c.columns)
    _multiply(
        groups * row_parts * column_parts,
        *(block_product(pair).address(), packer(b.kind, True, pair).address(), pair),
        *(strips.ctypes.data, stride(strips), 1, STRIP),
        *(b.table, b.stride, BITS[b.kind], True),
        *(c.table, None, c.stride // 4),
        *(offsets, True, c.rows, c.columns, 0, row_parts, column_parts),
        scratch=_SCRATCH,
    )
