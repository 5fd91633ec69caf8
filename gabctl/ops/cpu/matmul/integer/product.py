"""Integer products for any number of rows: cutting them into tasks and blocks, and choosing their bits."""

from typing import NamedTuple

import numpy as np

from gabctl import threads
from gabctl.jit import inlined
from gabctl.ops.cpu.matmul.gemv import busy_group
from gabctl.ops.cpu.matmul.integer.activations import round_columns
from gabctl.ops.cpu.matmul.integer.routines import STREAMED_ROWS, Ahead, streamer, sweeper, unpacker
from gabctl.ops.cpu.matmul.integer.tile import WIDE, group_words, per_word
from gabctl.ops.cpu.matmul.matrix import Matrix, MatrixTable, Source, as_matrix, source_at
from gabctl.ops.cpu.matmul.packing import Region, packer
from gabctl.ops.cpu.matmul.tile import COLUMNS, F32_TILE, ROWS
from gabctl.ops.cpu.runtime.autodiff import decoding
from gabctl.ops.cpu.runtime.kernel import Kernel, Task, ceil_div
from gabctl.ops.cpu.simd.pointers import F32, I64, F32Array, array_at, call, pointer, window
from gabctl.ops.cpu.simd.processor import AVX2, HAS_BF16, LINE
from gabctl.ops.weights import GROUP

_BLOCK_WORDS = 24 * 1024  # of panels: with the next block's source, this fits a second-level cache
# Deep blocks read stored rows of outputs from end to end. Across rows of inputs, wide blocks read longer pieces.
_DEEPEST, _DEEPEST_ACROSS = 4096, 768
_WIDEST = 128  # columns in a block
_SWEPT_ROWS = 8 * ROWS  # that meet all of a block's panels before the next rows do
_TASK_ROWS = 128  # at least, where rows are shared out: each task unpacks the weights again
_SMALLEST = 128  # outputs and inputs of a float matrix, below which rounding it does not pay


class _Plan(NamedTuple):
    """The addresses of the routines, and the sizes that go with their bits."""

    unpack: int
    pack: int
    sweep: int
    group_words: int
    panel_words: int  # for each group
    deepest: int  # groups in a block


def _has_codes(b: Matrix) -> bool:
    """Whether its stored codes can be multiplied. On the way back their groups run across the depth."""
    return b.bits <= 8 and b.transposed


def _plan(bits: int, b: Matrix, depth: int) -> tuple[_Plan, int]:
    """With the scratch memory that it needs."""
    from_floats = not _has_codes(b)
    deepest = ceil_div(depth, ceil_div(depth, _DEEPEST if b.transposed else _DEEPEST_ACROSS) * GROUP)
    pack = packer(b.kind, b.transposed, F32_TILE).address() if from_floats else 0
    words = GROUP // per_word(bits) * COLUMNS
    unpack, sweep = unpacker(bits, from_floats).address(), sweeper(bits).address()
    plan = _Plan(unpack, pack, sweep, group_words(bits), words, deepest)
    return plan, 4 * (GROUP * _WIDEST + max(_BLOCK_WORDS, deepest * (words + 2 * COLUMNS)))


@inlined
def _panel_ahead(b: MatrixTable, source: Source, block: Region, column: int, wanted: bool) -> Ahead:
    """The weights of the panel at `column`, at the depth of a block."""
    if b.transposed:
        return Ahead(source.values + column * b.row_bytes, LINE, wanted * COLUMNS * b.row_bytes // LINE)
    return Ahead(source.values + block.start * b.row_bytes + column * b.bits // 8, b.row_bytes, wanted * block.depth)


@inlined
def _multiply(
    task: Task, plan: _Plan, x: F32Array, b: MatrixTable, source: Source, region: Region, out: F32Array, addend: F32
) -> None:
    """out = addend + x @ b[region]."""
    spare, words = pointer(task.scratch, np.float32), plan.deepest * plan.panel_words
    panels = array_at(spare + GROUP * _WIDEST, 0, words, words + plan.deepest * 2 * COLUMNS)
    # Few rows leave each panel in the nearest cache, and little to read before their work can start.
    width = min(max(_BLOCK_WORDS // panels.stride, 1) * COLUMNS, _WIDEST) if out.rows > _SWEPT_ROWS else COLUMNS
    height = ceil_div(out.rows, ceil_div(out.rows, _SWEPT_ROWS) * ROWS) * ROWS
    for k in range(0, region.depth, plan.deepest * GROUP):
        start, deep = region.start + k, min(plan.deepest * GROUP, region.depth - k)
        for left in range(0, out.columns, width):
            block = Region(start, deep, region.left + left, min(width, out.columns - left))
            call(plan.unpack, plan.pack, source, block, panels, spare)
            for top in range(0, out.rows, height):
                rows = window(x, top, 0, k // GROUP * plan.group_words, ceil_div(deep, GROUP) * plan.group_words)
                for column in range(left, left + block.columns, COLUMNS):
                    part = window(out, top, min(height, out.rows - top), column, min(COLUMNS, out.columns - column))
                    panel, before = panels[(column - left) // COLUMNS], top * out.stride + column if addend else 0
                    ahead = _panel_ahead(b, source, block, region.left + column + width, top + height >= out.rows)
                    call(plan.sweep, rows, panel, panel + words, part, addend + before, ahead)
        addend = out.data


@Kernel
def _integer_product(
    task: Task, stream: int, plan: _Plan, x: F32Array, b: MatrixTable, depth: int, offsets: I64, groups: int,
    grouped_depth: int, out: F32Array, addend: F32, row_tasks: int, column_tasks: int,
) -> None:  # fmt: skip
    """The offsets cut the rows, with a b for each group, or else the depth, with an `out` for each."""
    number, piece = divmod(task.number, row_tasks)
    group, first, last = busy_group(number, offsets, groups, column_tasks, out.columns, COLUMNS)
    start, count = offsets[group], offsets[group + 1] - offsets[group]
    if grouped_depth:
        source, region, top = source_at(b, 0), Region(start, count, first, last - first), group * x.rows
        x = window(x, 0, x.rows, (start // GROUP + group) * plan.group_words, 0)
    else:
        source, region, top = source_at(b, group), Region(0, depth, first, last - first), start
        x = window(x, start, count, 0, x.columns)
    share = ceil_div(x.rows, row_tasks * ROWS) * ROWS
    top, height = top + piece * share, min(share, x.rows - piece * share)
    if first >= last or height <= 0:
        return
    rows, part = window(x, piece * share, height, 0, x.columns), window(out, top, height, first, last - first)
    before = addend + (top * out.stride + first if addend else 0)
    if stream and height <= STREAMED_ROWS:
        call(stream, rows, source, first, plan.deepest, part, before, pointer(task.scratch, np.float32))
    else:
        _multiply(task, plan, rows, b, source, region, part, before)


def _queue(
    x: np.ndarray, bits: int, b: Matrix, offsets: np.ndarray, out: np.ndarray, addend: np.ndarray | None, *,
    grouped_depth: bool = False, wait: bool = True,
) -> None:  # fmt: skip
    groups = len(offsets) - 1
    busy = groups if grouped_depth else min(groups, len(x))
    rows = len(out) // busy
    # Nothing fetches a task's first weights ahead, and one with few columns would read many rows for little work.
    wanted = ceil_div(threads.count() * (1 if rows <= _SWEPT_ROWS else 4), busy)
    column_tasks = min(wanted, ceil_div(b.columns, _WIDEST if rows >= 2 * _TASK_ROWS else COLUMNS))
    row_tasks = max(min(ceil_div(wanted, column_tasks), rows // _TASK_ROWS), 1)
    plan, scratch = _plan(bits, b, min(b.rows, _DEEPEST_ACROSS) if grouped_depth else b.rows)
    _integer_product(
        busy * row_tasks * column_tasks, scratch=scratch, wait=wait,
        stream=0 if plan.pack else streamer(bits).address(),
        plan=plan, x=x, b=b, depth=b.rows, offsets=offsets, groups=groups, grouped_depth=grouped_depth, out=out,
        addend=addend, row_tasks=row_tasks, column_tasks=column_tasks,
    )  # fmt: skip


def integer_bits(b: Matrix, *, gradient: bool) -> int | None:
    """The bits in which b is multiplied under bf16 precision, or None where a float product is the faster.

    Floats are rounded to bytes only for a gradient, where that is far less than the noise of a batch.
    """
    if _has_codes(b):
        return b.bits
    if AVX2 and not HAS_BF16 and not decoding() and min(b.rows, b.columns) >= _SMALLEST:
        return 8 if gradient else WIDE
    return None


def multiply_integers(
    x: np.ndarray, bits: int, b: Matrix, offsets: np.ndarray, out: np.ndarray, addend: np.ndarray | None, wait: bool
) -> None:
    """As `gemm.multiply`, for an x from `round_activations`."""
    _queue(x, bits, b, offsets, out, addend, wait=wait)


def add_integer_outer(left: np.ndarray, bits: int, right: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    """As `gemm.add_outer`."""
    out = out.reshape(-1, right.shape[1])
    _queue(round_columns(left, bits, offsets), bits, as_matrix(right), offsets, out, out, grouped_depth=True)
