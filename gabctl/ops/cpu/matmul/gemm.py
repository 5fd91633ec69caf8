"""Matrix products of many rows. `offsets` cuts the rows into groups, one for each expert; a dense layer is one group.

A task packs a block of the right operand into its core's second-level cache and sweeps all of its rows over it, so
each weight is read from memory once, and the next block arrives while this one is multiplied.
"""

from functools import cache

import numpy as np

from gabctl import jit, threads
from gabctl.ops.cpu.matmul import block
from gabctl.ops.cpu.matmul.block import BURST, Strips, block_product, row_major, strips_from
from gabctl.ops.cpu.matmul.matrix import Matrix, MatrixTable, Source, as_matrix, source_at, source_of
from gabctl.ops.cpu.matmul.packing import Panels, Region, packer
from gabctl.ops.cpu.matmul.tile import COLUMNS, ROWS, STRIP, Tile, tile_of
from gabctl.ops.cpu.runtime.buffers import empty
from gabctl.ops.cpu.runtime.kernel import Kernel, Task, ceil_div
from gabctl.ops.cpu.simd.pointers import F32, I64, F32Array, FloatArray, call, pointer, prefetch, window
from gabctl.ops.cpu.simd.processor import LINE
from gabctl.ops.weights import GROUP

_BLOCK_WORDS = 48 * 1024  # of panels: with the next block's source, this fits a second-level cache
_DEEPEST = 512  # words
_FASTEST_FETCH = 12  # cache lines in a burst; memory gives no more
_STRIP_DEPTH = 32  # rows that are transposed into strips at a time


@cache
def one_group(rows: int) -> np.ndarray:
    return np.array([0, rows], np.int64)


@jit.inlined
def _look_ahead(ahead: I64, b: MatrixTable, source: Source, region: Region, bursts: int) -> None:
    """Have the tiles fetch a region of the right operand over their next bursts."""
    top, rows, left, columns = region
    if b.transposed:
        left, columns, top, rows = region
    start, size = source.values + top * b.row_bytes + left * b.bits // 8, columns * b.bits // 8
    ahead[block.NEXT_LINE], ahead[block.ROW_END] = start, start + size
    ahead[block.ROW_BYTES], ahead[block.ROW_STRIDE] = size, b.row_bytes
    lines = ceil_div(size, LINE)
    rate = min(rows * lines // bursts + 1, _FASTEST_FETCH)
    ahead[block.RATE], ahead[block.LINES_LEFT] = rate, rows * ceil_div(lines, rate) * rate
    if b.bits <= 8:  # quantised: its scales and biases are few enough to ask for at once
        side_row = 2 * b.row_bytes * 8 // (GROUP * b.bits)
        for offset in range(top * side_row, (top + rows) * side_row, LINE):
            prefetch(source.scales + offset, 2)
            prefetch(source.biases + offset, 2)


@Kernel
def _gemm(
    task: Task, multiply_block: int, pack: int, per_word: int, a: Strips, b: MatrixTable, depth: int, c: F32Array,
    addend: F32, offsets: I64, groups: int, grouped_depth: int, column_tasks: int,
) -> None:  # fmt: skip
    """c = addend + a @ b. The offsets cut the rows, with a b for each group, or else the depth, with a c for each."""
    row_tasks = task.out_of // groups // column_tasks
    group, piece = divmod(task.number, row_tasks * column_tasks)
    first, count = offsets[group], offsets[group + 1] - offsets[group]
    if grouped_depth:
        rows, skipped, source = c.rows // groups, (first // per_word + group) * a.depth_stride, source_at(b, 0)
        c_top, start, depth = group * rows, first, count
    else:
        rows, skipped, source = count, first * a.row_stride, source_at(b, group)
        c_top, start = first, 0
    a = Strips(a.data + skipped, a.strip_stride, a.row_stride, a.depth_stride)

    # This task's rectangle of the group's result, in whole strips and panels.
    strips, panels = ceil_div(rows, STRIP), ceil_div(c.columns, COLUMNS)
    down, across = divmod(piece, column_tasks)
    top, left = strips * down // row_tasks * STRIP, panels * across // column_tasks * COLUMNS
    height = min(strips * (down + 1) // row_tasks * STRIP, rows) - top
    right = min(panels * (across + 1) // column_tasks * COLUMNS, c.columns)
    if height <= 0 or depth == 0:
        return

    block_depth = ceil_div(ceil_div(depth, ceil_div(depth, _DEEPEST * per_word)), 64) * 64
    ahead = pointer(task.scratch, np.int64)
    packed = Panels(pointer(task.scratch + LINE, np.float32), COLUMNS, block_depth // per_word * COLUMNS)
    # Few rows are cheap to sweep again, and a narrow block leaves less that must be read before work can start.
    block_width = max(_BLOCK_WORDS // packed.stride, 1) * COLUMNS if height > STRIP else COLUMNS
    for column in range(left, right, block_width):
        out = window(c, c_top + top, height, column, min(block_width, right - column))
        before = addend + ((c_top + top) * c.stride + column if addend else 0)
        for k in range(0, depth, block_depth):
            region = Region(start + k, min(block_depth, depth - k), column, out.columns)
            call(pack, source, region, packed)
            words = ceil_div(region.depth, per_word)
            next_k, next_column = (k + block_depth, column) if k + block_depth < depth else (0, column + block_width)
            next_width = max(min(block_width, right - next_column), 0)
            following = Region(start + next_k, min(block_depth, depth - next_k), next_column, next_width)
            bursts = ceil_div(height, ROWS) * ceil_div(out.columns, COLUMNS) * ceil_div(words, BURST)
            _look_ahead(ahead, b, source, following, bursts)
            call(multiply_block, strips_from(a, top, k // per_word), packed, words, out, before, ahead)
            before = out.data


def _queue(
    tile: Tile, a: Strips, b: Matrix, offsets: np.ndarray, c: np.ndarray, addend: np.ndarray | None, *,
    grouped_depth: bool = False, wait: bool = True,
) -> None:  # fmt: skip
    groups = len(offsets) - 1
    wanted = ceil_div(threads.count() * (2 if groups == 1 else 8), groups)
    # Cutting a group's rows repeats the packing, so its columns are cut first.
    column_tasks = max(min(wanted, b.columns // (2 * COLUMNS)), 1)
    row_tasks = max(min(ceil_div(wanted, column_tasks), len(c) // groups // (2 * STRIP)), 1)
    _gemm(
        groups * row_tasks * column_tasks, scratch=LINE + 4 * 2 * _BLOCK_WORDS, wait=wait,
        multiply_block=block_product(tile).address(), pack=packer(b.kind, b.transposed, tile).address(),
        per_word=tile.per_word, a=a, b=b, depth=b.rows, c=c, addend=addend,
        offsets=offsets, groups=groups, grouped_depth=grouped_depth, column_tasks=column_tasks,
    )  # fmt: skip


def multiply(
    x: np.ndarray, b: Matrix, offsets: np.ndarray, out: np.ndarray, addend: np.ndarray | None, wait: bool = True
) -> None:
    """out = addend + x @ b, in x's precision. `addend` has the layout of `out`, and may be it."""
    _queue(tile_of(x), row_major(x, x.strides[0] // 4), b, offsets, out, addend, wait=wait)


@Kernel
def _to_strips(task: Task, pack: int, per_word: int, x: FloatArray, offsets: I64, groups: int, out: F32Array) -> None:
    """Transpose x into strips, one in each row of `out`. Each group starts on a word of its own."""
    group_tasks = task.out_of // groups
    group, piece = divmod(task.number, group_tasks)
    first, count = offsets[group], offsets[group + 1] - offsets[group]
    for row in range(piece * _STRIP_DEPTH, count, group_tasks * _STRIP_DEPTH):
        strips = Panels(out.data + (first // per_word + group + row // per_word) * STRIP, STRIP, out.stride)
        call(pack, source_of(x), Region(first + row, min(_STRIP_DEPTH, count - row), 0, x.columns), strips)


def add_outer(left: np.ndarray, right: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    """out[group] += left[its rows].T @ right[its rows], in left's precision: the gradient of a weight."""
    tile, groups = tile_of(left), len(offsets) - 1
    strips = empty(ceil_div(left.shape[1], STRIP), (len(left) // tile.per_word + groups + 1) * STRIP)
    tasks, pack = groups * ceil_div(4 * threads.count(), groups), packer(tile.name, False, tile).address()
    _to_strips(tasks, pack=pack, per_word=tile.per_word, x=left, offsets=offsets, groups=groups, out=strips)
    out = out.reshape(-1, right.shape[1])
    _queue(
        tile, Strips(strips, strips.strides[0] // 4, 1, STRIP), as_matrix(right), offsets, out, out, grouped_depth=True
    )
