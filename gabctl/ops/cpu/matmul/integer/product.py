"""Multiplying rounded activations by weights, for any number of rows.

A few rows meet the codes in registers, as they stream in from memory. For more, a panel of outputs is unpacked once
and every row sweeps over it. Either way the tiles fetch the weights that come next.
"""

from functools import cache
from itertools import chain, tee
from typing import Any, NamedTuple

import numpy as np
from numba.core import cgutils

from gabctl import threads
from gabctl.ops.cpu.matmul.gemv import busy_group
from gabctl.ops.cpu.matmul.integer.tile import FROM_FLOATS, digits, emit_tile, group_words, per_word
from gabctl.ops.cpu.matmul.integer.unpacking import (
    LaneRows,
    code_words,
    round_weights,
    row_offsets,
    unpack_codes,
    unpack_sides,
)
from gabctl.ops.cpu.matmul.matrix import Matrix, MatrixTable, Source, source_at
from gabctl.ops.cpu.matmul.packing import Panels, Region, packer
from gabctl.ops.cpu.matmul.tile import COLUMNS, F32_TILE, ROWS, VECTORS
from gabctl.ops.cpu.runtime.autodiff import decoding
from gabctl.ops.cpu.runtime.kernel import Kernel, Routine, Task, ceil_div
from gabctl.ops.cpu.simd.codegen import INT64, INTS, Code, primitive
from gabctl.ops.cpu.simd.pointers import F32, I64, F32Array, array_at, call, pointer, window
from gabctl.ops.cpu.simd.processor import AVX2, HAS_BF16, LANES, LINE
from gabctl.ops.cpu.simd.vector import store
from gabctl.ops.weights import GROUP

_STREAMED_ROWS = 4
_BLOCK_ROWS = 512  # that sweep one panel: their activations must stay in a cache for the next
_LEAD = 512  # bytes by which fetching runs ahead in each stream
_SMALLEST = 128  # outputs and inputs of a float matrix, below which rounding it does not pay


class Ahead(NamedTuple):
    """Memory to fetch for later: so many cache lines, which lie `stride` bytes apart."""

    start: int
    stride: int
    lines: int


@primitive()
def _tile_in_place(
    code: Code, _bits: Any, _height: Any, x: Any, source: Any, lanes: Any, sides: Any, sums: Any
) -> None:
    bits, height = (kind.literal_value for kind in code.kinds[:2])
    rows = row_offsets(code, lanes, source.row_bytes)

    def words(group: Any) -> Any:
        start = code.add(source.values, code.mul(group, INT64(GROUP * bits // 8)))
        for row in rows:
            code.prefetch(code.at(code.bytes_at(start, row), _LEAD), 3)
        return ([word] for word in chain(*tee(code_words(code, bits, source, rows, group), digits(bits))))

    emit_tile(code, bits, height, 1, x, words, sides, sums, sums.data)


@primitive()
def _tile(
    code: Code, _bits: Any, _height: Any, x: Any, panel: Any, sides: Any, out: Any, addend: Any, ahead: Any
) -> None:
    bits, height = (kind.literal_value for kind in code.kinds[:2])
    size = GROUP // per_word(bits) * COLUMNS

    def words(group: Any) -> Any:
        with cgutils.for_range(code, ahead.lines) as loop:  # so many with each group
            line = code.add(code.mul(group, ahead.lines), loop.index)
            code.prefetch(code.add(ahead.start, code.mul(line, ahead.stride)), 2)
        start = code.at(panel, code.mul(group, INT64(size)))
        return (
            [code.get(code.at(start, i + v * LANES), INTS) for v in range(VECTORS)]
            for i in [*range(0, size, COLUMNS)] * digits(bits)
        )

    emit_tile(code, bits, height, VECTORS, x, words, sides, out, addend)


@cache
def _streamer(bits: int) -> Routine:
    """The routine for out = addend + x @ codes.T, where `out` has a few rows and starts at output `first`.

    Each lane works through its own share of the outputs, since a core gets more from memory in several streams.
    """
    words = group_words(bits)

    def stream(x: F32Array, source: Source, first: int, out: F32Array, addend: F32, sides: F32, spare: F32) -> None:
        apart, sums = ceil_div(out.columns, LANES), array_at(spare, out.rows, LANES)
        apart += apart * source.row_bytes % 2048 == 0  # or the streams would crowd into one set of the cache
        for step in range(apart):
            lanes, used = LaneRows(first + step, apart, first + out.columns - 1), ceil_div(out.columns - step, apart)
            for row in range(out.rows):
                for lane in range(used):
                    sums[row][lane] = addend[row * out.stride + step + lane * apart] if addend else np.float32(0)
            unpack_sides(bits, source, lanes, x.columns // words, sides)
            if out.rows == 1:
                _tile_in_place(bits, 1, x, source, lanes, sides, sums)
            elif out.rows == 2:
                _tile_in_place(bits, 2, x, source, lanes, sides, sums)
            else:
                _tile_in_place(bits, _STREAMED_ROWS, x, source, lanes, sides, sums)
            for row in range(out.rows):
                for lane in range(used):
                    out[row][step + lane * apart] = sums[row][lane]

    return Routine(stream)


@cache
def _unpacker(bits: int) -> Routine:
    """The routine that fills a panel and its sides. Floats first go through the routine `pack`, into `spare`."""
    group_bytes = GROUP * bits // 8

    def unpack(pack: int, source: Source, region: Region, panel: F32, sides: F32, spare: F32) -> None:
        first, groups = region.start // GROUP, ceil_div(region.depth, GROUP)
        source = Source(
            source.values + first * group_bytes, source.scales + 2 * first, source.biases + 2 * first, source.row_bytes
        )
        for column in range(0, region.columns, LANES):
            lanes = LaneRows(region.left + column, 1, region.left + region.columns - 1)
            unpack_sides(bits, source, lanes, groups, sides + column)
            unpack_codes(bits, source, lanes, groups, panel + column)

    def round_floats(pack: int, source: Source, region: Region, panel: F32, sides: F32, spare: F32) -> None:
        for k in range(0, region.depth, GROUP):
            depth = min(GROUP, region.depth - k)
            call(pack, source, Region(region.start + k, depth, region.left, region.columns), Panels(spare, COLUMNS, 0))
            for index in range(depth * COLUMNS, GROUP * COLUMNS, LANES):
                store(0, spare, index)
            for column in range(0, COLUMNS, LANES):
                round_weights(spare + column, panel + (k // 2 * COLUMNS + column), sides + column)
            sides += 2 * COLUMNS

    return Routine(round_floats if bits == FROM_FLOATS else unpack)


@cache
def _sweeper(bits: int) -> Routine:
    """The routine for out = addend + x @ panel. Its tiles share the fetching of all of `ahead`'s lines."""
    words = group_words(bits)

    def sweep(x: F32Array, panel: F32, sides: F32, out: F32Array, addend: F32, ahead: Ahead) -> None:
        groups, fetched = x.columns // words, 0
        rate = ceil_div(ahead.lines, ceil_div(out.rows, ROWS) * groups)
        for row in range(0, out.rows, ROWS):
            rows, part = window(x, row, 0, 0, x.columns), window(out, row, out.rows - row, 0, out.columns)
            before = addend + (row * out.stride if addend else 0)
            share = Ahead(ahead.start + fetched * ahead.stride, ahead.stride, rate if fetched < ahead.lines else 0)
            fetched += rate * groups
            if part.rows > 4:
                _tile(bits, ROWS, rows, panel, sides, part, before, share)
            elif part.rows > 2:
                _tile(bits, 4, rows, panel, sides, part, before, share)
            else:
                _tile(bits, 2, rows, panel, sides, part, before, share)

    return Routine(sweep)


@Kernel
def _integer_product(
    task: Task, stream: int, unpack: int, pack: int, sweep: int, x: F32Array, b: MatrixTable, depth: int,
    block_depth: int, offsets: I64, groups: int, out: F32Array, addend: F32, splits: int,
) -> None:  # fmt: skip
    group, first, last = busy_group(task, offsets, groups, splits, out.columns, COLUMNS)
    if first >= last:
        return
    source, top, bottom = source_at(b, group), offsets[group], offsets[group + 1]
    spare, words = pointer(task.scratch, np.float32), x.columns // ceil_div(depth, GROUP)
    sides = spare + GROUP * COLUMNS
    if stream and bottom - top <= _STREAMED_ROWS:
        before = addend + (top * out.stride + first if addend else 0)
        rows, part = window(x, top, 0, 0, x.columns), window(out, top, bottom - top, first, last - first)
        call(stream, rows, source, first, part, before, sides, spare)
        return

    panel = sides + 2 * COLUMNS * (block_depth // GROUP)
    for row in range(top, bottom, _BLOCK_ROWS):
        for k in range(0, depth, block_depth):
            deep, earlier = min(block_depth, depth - k), out.data if k else addend
            rows = window(x, row, 0, k // GROUP * words, ceil_div(deep, GROUP) * words)
            for column in range(first, last, COLUMNS):
                part = window(out, row, min(_BLOCK_ROWS, bottom - row), column, min(COLUMNS, last - column))
                call(unpack, pack, source, Region(k, deep, column, part.columns), panel, sides, spare)
                if b.transposed:
                    ahead = Ahead(source.values + (column + COLUMNS) * b.row_bytes, LINE, COLUMNS * b.row_bytes // LINE)
                else:
                    ahead = Ahead(source.values + k * b.row_bytes + column * b.bits // 8 + LINE, b.row_bytes, deep)
                call(sweep, rows, panel, sides, part, earlier + (row * out.stride + column if earlier else 0), ahead)


def integer_bits(b: Matrix) -> int | None:
    """The bits in which b is multiplied under bf16 precision, or None where a float product is the faster."""
    if b.bits <= 8 and b.transposed:
        return b.bits
    return FROM_FLOATS if AVX2 and not HAS_BF16 and not decoding() and min(b.rows, b.columns) >= _SMALLEST else None


def multiply_integers(
    x: np.ndarray, bits: int, b: Matrix, offsets: np.ndarray, out: np.ndarray, addend: np.ndarray | None, wait: bool
) -> None:
    """As `gemm.multiply`, for an x from `round_activations`."""
    groups, from_floats = len(offsets) - 1, bits == FROM_FLOATS
    busy = min(groups, len(x))
    splits = ceil_div(threads.count() * (1 if len(x) <= _STREAMED_ROWS * busy else 4), busy)
    # Deep blocks read rows of outputs from end to end. Rows of inputs must stay cached from one panel to the next.
    deepest = 4096 if b.transposed else 768
    block_depth = ceil_div(b.rows, ceil_div(b.rows, deepest) * GROUP) * GROUP
    _integer_product(
        busy * splits, scratch=4 * COLUMNS * (GROUP + b.rows // 16 + 2 + block_depth // 2), wait=wait,
        stream=0 if from_floats else _streamer(bits).address(), unpack=_unpacker(bits).address(),
        pack=packer(b.kind, b.transposed, F32_TILE).address() if from_floats else 0, sweep=_sweeper(bits).address(),
        x=x, b=b, depth=b.rows, block_depth=block_depth, offsets=offsets, groups=groups, out=out, addend=addend,
        splits=splits,
    )  # fmt: skip
