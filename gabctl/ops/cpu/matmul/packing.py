"""Copying a block of a matrix into the panels that a tile streams through.

Packing is where every stored precision and orientation becomes one layout, so the tile knows of no other.
"""

from functools import cache
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from gabctl.ops.cpu.matmul.loads import emit_raw, emit_read
from gabctl.ops.cpu.matmul.matrix import Source
from gabctl.ops.cpu.matmul.tile import TILES, Tile
from gabctl.ops.cpu.runtime.kernel import Routine, ceil_div
from gabctl.ops.cpu.simd.codegen import FLOATS, INT64, VECTOR, Code, primitive
from gabctl.ops.cpu.simd.pointers import F32, prefetch
from gabctl.ops.cpu.simd.processor import LANES
from gabctl.ops.cpu.simd.vector import splat, store
from gabctl.ops.weights import BITS

_LEAD = 16  # rows by which fetching runs ahead: the hardware does not follow short pieces of them


class Panels(NamedTuple):
    """A packed matrix. Each panel holds `width` of its columns, as `[depth in words][width]`."""

    data: F32
    width: int
    stride: int  # words from one panel to the next


class Region(NamedTuple):
    """A block of a product's right operand `[depth, columns]`, whichever way round that is stored."""

    start: int
    depth: int
    left: int
    columns: int


@primitive(VECTOR)
def _words_along(code: Code, _kind: Any, _tile: Any, source: Any, row: Any, column: Any, end: Any = None) -> Any:
    """A vector of words, each made of neighbours in one row."""
    kind, tile = code.kinds[0].literal_value, TILES[code.kinds[1].literal_value]
    if kind == tile.name:
        return code.bitcast(emit_raw(code, BITS[kind], tile.per_word * LANES, source, row, column, end), FLOATS)
    columns = (code.add(column, INT64(vector * LANES)) for vector in range(tile.per_word))
    return code.bitcast(tile.narrow(code, *(emit_read(code, kind, source, row, at, end) for at in columns)), FLOATS)


@primitive(VECTOR)
def _words_across(code: Code, _kind: Any, _tile: Any, source: Any, row: Any, rows: Any, column: Any, end: Any) -> Any:
    """A vector of words, each made of neighbours in one column. Only `rows` rows are left; the rest count as zero."""
    kind, tile = code.kinds[0].literal_value, TILES[code.kinds[1].literal_value]
    vectors = [emit_read(code, kind, source, row, column, end)]
    for below in map(INT64, range(1, tile.per_word)):
        vector = cgutils.alloca_once_value(code, FLOATS(0.0))
        with code.if_then(code.icmp_signed("<", below, rows), likely=True):
            code.store(emit_read(code, kind, source, code.add(row, below), column, end), vector)
        vectors.append(code.load(vector))
    count = tile.per_word * LANES
    values = code.bitcast(tile.narrow(code, *vectors), ir.VectorType(ir.IntType(BITS[tile.name]), count))
    order = [index // tile.per_word + index % tile.per_word * LANES for index in range(count)]
    return code.bitcast(code.shuffle(values, values, order), FLOATS)


@primitive()
def _transpose(code: Code, square: Any, stride: Any) -> None:
    """Transpose LANES × LANES words in place, by swapping ever smaller blocks."""
    pointers = [code.at(square, code.mul(stride, INT64(row))) for row in range(LANES)]
    rows = [code.get(pointer, FLOATS) for pointer in pointers]
    for size in (2**bit for bit in range(LANES.bit_length() - 1)):
        upper = [lane - size + LANES if lane & size else lane for lane in range(LANES)]
        lower = [lane + LANES if lane & size else lane + size for lane in range(LANES)]
        for row in (row for row in range(LANES) if not row & size):
            pair = rows[row], rows[row + size]
            rows[row], rows[row + size] = code.shuffle(*pair, upper), code.shuffle(*pair, lower)
    for pointer, row in zip(pointers, rows, strict=True):
        code.put(pointer, row)


@cache
def packer(kind: str, transposed: bool, tile: Tile) -> Routine:
    """The routine that packs a region of a source into whole panels, with zeros past the region's edge.

    A `transposed` source is stored as `[columns, depth]`, and may be packed up to LANES words deeper than needed.
    """
    name, per_word, bits = tile.name, tile.per_word, BITS[kind]

    def pack(source: Source, region: Region, panels: Panels) -> None:
        end = region.left + region.columns
        for word in range(ceil_div(region.depth, per_word)):
            row, rows = region.start + word * per_word, region.depth - word * per_word
            out = panels.data + word * panels.width
            for first in range(region.left, end, panels.width):
                for offset in range(0, panels.width, LANES):
                    column = first + offset
                    prefetch(source.values + (row + _LEAD) * source.row_bytes + column * bits // 8, 3)
                    words = _words_across(kind, name, source, row, rows, column, end) if column < end else splat(0)
                    store(words, out, offset)
                out += panels.stride

    def pack_transposed(source: Source, region: Region, panels: Panels) -> None:
        end, width = region.start + region.depth, panels.width
        for first in range(0, ceil_div(region.columns, width) * width, LANES):
            out = panels.data + (first // width * panels.stride + first % width)
            top, count = region.left + first, min(region.columns - first, LANES)
            for k in range(region.start, end, LANES * per_word):
                if count == LANES and k + LANES * per_word <= end:
                    for row in range(LANES):
                        prefetch(source.values + (top + row + _LEAD) * source.row_bytes + k * bits // 8, 3)
                        store(_words_along(kind, name, source, top + row, k), out, row * width)
                else:
                    for row in range(LANES):
                        words = _words_along(kind, name, source, top + row, k, end) if row < count else splat(0)
                        store(words, out, row * width)
                _transpose(out, width)
                out += LANES * width

    return Routine(pack_transposed if transposed else pack)
