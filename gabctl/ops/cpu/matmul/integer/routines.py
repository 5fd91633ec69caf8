"""The routines that an integer product is made of.

A few rows meet the codes in registers, as they stream in from memory. For more, a panel of outputs is unpacked once
and every row sweeps over it. Either way the tiles fetch the weights that come next.
"""

from functools import cache
from typing import Any, NamedTuple

from numba.core import cgutils

from gabctl.jit import inlined
from gabctl.ops.cpu.matmul.integer.tile import emit_tile, group_words, per_word
from gabctl.ops.cpu.matmul.integer.unpacking import (
    LaneRows,
    code_words,
    round_weights,
    row_offsets,
    unpack_codes,
    unpack_sides,
)
from gabctl.ops.cpu.matmul.matrix import Source
from gabctl.ops.cpu.matmul.packing import Panels, Region
from gabctl.ops.cpu.matmul.tile import COLUMNS, ROWS, VECTORS
from gabctl.ops.cpu.runtime.kernel import Routine, ceil_div
from gabctl.ops.cpu.simd.codegen import INT64, INTS, Code, primitive
from gabctl.ops.cpu.simd.pointers import F32, F32Array, array_at, call, prefetch, window
from gabctl.ops.cpu.simd.processor import LANES, LINE
from gabctl.ops.cpu.simd.vector import store
from gabctl.ops.weights import GROUP

STREAMED_ROWS = 4
_LEAD = 512  # bytes by which fetching runs ahead in each stream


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
        return ([word] for word in code_words(code, bits, source, rows, group))

    emit_tile(code, bits, height, 1, x, words, sides, sums, sums.data.type(None))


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
            [code.get(code.at(start, i + v * LANES), INTS) for v in range(VECTORS)] for i in range(0, size, COLUMNS)
        )

    emit_tile(code, bits, height, VECTORS, x, words, sides, out, addend)


@inlined
def _from_group(source: Source, bits: int, first: int) -> Source:
    sides = 2 * first
    return Source(
        source.values + first * GROUP * bits // 8, source.scales + sides, source.biases + sides, source.row_bytes
    )


@cache
def streamer(bits: int) -> Routine:
    """The routine for out = addend + x @ codes.T, where `out` has a few rows and starts at output `first`.

    Each lane works through its own share of the outputs, since a core gets more from memory in several streams.
    The depth is cut into blocks of `deepest` groups only so that the sums are those of the panels.
    """
    words = group_words(bits)

    def stream(x: F32Array, source: Source, first: int, deepest: int, out: F32Array, addend: F32, spare: F32) -> None:
        apart, sums, groups = ceil_div(out.columns, LANES), array_at(spare, out.rows, LANES), x.columns // words
        apart += apart * source.row_bytes % 2048 == 0  # or the streams would crowd into one set of the cache
        sides, used = spare + STREAMED_ROWS * LANES, LANES
        for offset in range(0, _LEAD, LINE):
            for lane in range(LANES):
                prefetch(source.values + (first + lane * apart) * source.row_bytes + offset, 3)
        for step in range(apart):
            lanes, before, group = LaneRows(first + step, apart, first + out.columns - 1), addend, 0
            while step + (used - 1) * apart >= out.columns:
                used -= 1
            while group < groups:
                block, deep = _from_group(source, bits, group), min(deepest, groups - group)
                rows = window(x, 0, 0, group * words, deep * words)
                unpack_sides(bits, block, lanes, deep, sides)
                if out.rows == 1:
                    _tile_in_place(bits, 1, rows, block, lanes, sides, sums)
                elif out.rows == 2:
                    _tile_in_place(bits, 2, rows, block, lanes, sides, sums)
                else:
                    _tile_in_place(bits, STREAMED_ROWS, rows, block, lanes, sides, sums)
                for row in range(out.rows):
                    for lane in range(LANES):
                        index = row * out.stride + step + lane * apart
                        if lane < used:
                            out.data[index] = sums[row][lane] + before[index] if before else sums[row][lane]
                before, group = out.data, group + deep

    return Routine(stream)


@cache
def unpacker(bits: int, from_floats: bool) -> Routine:
    """The routine that fills a row of `panels` for each COLUMNS of a region: their words, and then their sides.

    Floats first go through the routine `pack`, into `spare`.
    """
    size = GROUP // per_word(bits) * COLUMNS

    def unpack(pack: int, source: Source, region: Region, panels: F32Array, spare: F32) -> None:
        source, groups = _from_group(source, bits, region.start // GROUP), ceil_div(region.depth, GROUP)
        for column in range(0, region.columns, LANES):
            lanes = LaneRows(region.left + column, 1, region.left + region.columns - 1)
            panel = panels[column // COLUMNS] + column % COLUMNS
            unpack_sides(bits, source, lanes, groups, panel + panels.columns)
            unpack_codes(bits, source, lanes, groups, panel)

    def round_floats(pack: int, source: Source, region: Region, panels: F32Array, spare: F32) -> None:
        for group in range(ceil_div(region.depth, GROUP)):
            depth = min(GROUP, region.depth - group * GROUP)
            part = Region(region.start + group * GROUP, depth, region.left, region.columns)
            call(pack, source, part, Panels(spare, COLUMNS, GROUP * COLUMNS))
            for number in range(ceil_div(region.columns, COLUMNS)):
                floats, sides = (
                    spare + number * GROUP * COLUMNS,
                    panels[number] + (panels.columns + 2 * COLUMNS * group),
                )
                for index in range(depth * COLUMNS, GROUP * COLUMNS, LANES):
                    store(0, floats, index)
                for column in range(0, COLUMNS, LANES):
                    round_weights(bits, floats + column, panels[number] + (group * size + column), sides + column)

    return Routine(round_floats if from_floats else unpack)


@cache
def sweeper(bits: int) -> Routine:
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
