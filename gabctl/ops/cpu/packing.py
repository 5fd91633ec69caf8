"""Copying a block of a matrix into the panels that a tile streams through.

A panel is `[depth in words][width]`. A word is one float32, or two bf16 that are neighbours in depth. Packing is
where every stored precision and orientation becomes this one layout, so the tile knows of no other.
"""

from functools import cache
from typing import Any

from gabctl.ops.cpu.launch import Routine
from gabctl.ops.cpu.matrix import interleave, read, read_pairs
from gabctl.ops.cpu.primitives import F32, FLOATS, INT64, Code, primitive
from gabctl.ops.cpu.processor import LANES
from gabctl.ops.cpu.vector import splat, store


@primitive()
def _transpose(code: Code, square: Any, stride: Any) -> None:
    """Transpose LANES × LANES words in place, by swapping ever smaller blocks."""
    places = [code.at(square, code.mul(stride, INT64(row))) for row in range(LANES)]
    rows = [code.get(place, FLOATS) for place in places]
    for size in (2**bit for bit in range(LANES.bit_length() - 1)):
        upper = [lane - size + LANES if lane & size else lane for lane in range(LANES)]
        lower = [lane + LANES if lane & size else lane + size for lane in range(LANES)]
        for row in (row for row in range(LANES) if not row & size):
            pair = rows[row], rows[row + size]
            rows[row], rows[row + size] = code.pick(*pair, upper), code.pick(*pair, lower)
    for place, row in zip(places, rows, strict=True):
        code.put(place, row)


@cache
def packer(kind: str, depth_in_rows: bool, pair: int) -> Routine:
    """The routine that packs `lanes` × `depth` of a source, from (`lane`, `start`), with `pair` values to a word.

    It fills whole panels, `size` words apart, with zeros past the source's edge. Where depth runs along the source's
    rows, it may write up to LANES words deeper than needed.
    """

    def from_rows(
        values: int, scales: int, biases: int, stride: int, lane: int, lanes: int, start: int, depth: int,
        panels: F32, width: int, size: int,
    ) -> None:  # fmt: skip
        source, end = (values, scales, biases, stride), lane + lanes
        for word in range((depth + pair - 1) // pair):
            row, out = start + word * pair, panels + word * width
            paired = word * pair + 1 < depth
            for first in range(lane, end, width):
                for offset in range(0, width, LANES):
                    column, vector = first + offset, splat(0)
                    if column < end:
                        vector = read(kind, source, row, column, end)
                        if pair == 2:
                            below = read(kind, source, row + 1, column, end) if paired else splat(0)
                            vector = interleave(vector, below)
                    store(vector, out, offset)
                out += size

    def from_columns(
        values: int, scales: int, biases: int, stride: int, lane: int, lanes: int, start: int, depth: int,
        panels: F32, width: int, size: int,
    ) -> None:  # fmt: skip
        source, end = (values, scales, biases, stride), start + depth
        for first in range(0, (lanes + width - 1) // width * width, LANES):
            out = panels + (first // width * size + first % width)
            top, count = lane + first, min(lanes - first, LANES)
            for column in range(start, end, LANES * pair):
                if count == LANES and column + LANES * pair <= end:
                    for row in range(LANES):
                        if pair == 2:
                            store(read_pairs(kind, source, top + row, column), out, row * width)
                        else:
                            store(read(kind, source, top + row, column), out, row * width)
                else:
                    for row in range(LANES):
                        vector = splat(0)
                        if row < count and pair == 2:
                            vector = read_pairs(kind, source, top + row, column, end)
                        elif row < count:
                            vector = read(kind, source, top + row, column, end)
                        store(vector, out, row * width)
                _transpose(out, width)
                out += LANES * width

    return Routine(from_rows if depth_in_rows else from_columns)
