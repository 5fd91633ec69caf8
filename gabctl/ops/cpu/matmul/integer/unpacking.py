"""Turning stored weights into the tile's words, which have a lane for each output.

Codes are read 16 bytes from each row at a time and transposed in registers. They come out in whichever order is
cheapest, and the activations are put in the same one.
"""

import math
from collections.abc import Iterator
from functools import cache, partial, reduce
from itertools import chain, pairwise, product
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from gabctl.ops.cpu.matmul.integer.tile import BYTES, LARGEST_WIDE, WIDE, per_word, zero_code
from gabctl.ops.cpu.matmul.tile import COLUMNS
from gabctl.ops.cpu.simd.codegen import FLOATS, INT16, INT32, INT64, INTS, Code, primitive
from gabctl.ops.cpu.simd.processor import LANES
from gabctl.ops.cpu.simd.vector import bound, fma, magnitude_bits, rounded_bits, scale_and_inverse
from gabctl.ops.weights import GROUP

_SIDES_LEAD = 128  # bytes by which fetching runs ahead of each row's scales and biases


def _layout(bits: int) -> tuple[int, list[tuple[int, int]]]:
    """A load is cut into eight runs of codes, 16 bits each. Returns the codes in a run, and the runs in each word.

    With 5 or 6 bits a run starts inside a byte. Runs that are four apart start at the same bit, so they share a word.
    """
    pairs = [(word, word + 4) if bits in (5, 6) else (2 * word, 2 * word + 1) for word in range(4)]
    return {4: 4, WIDE: 1}.get(bits, 2), pairs


def _picks(bits: int) -> list[range]:
    """For each of the tile's words that a loaded word becomes, the codes that it takes from both runs."""
    length, _ = _layout(bits)
    words = 2 * length // per_word(bits)
    return [range(word, length, words) for word in range(words)]


@cache
def code_order(bits: int) -> tuple[int, ...]:
    """The order in which the tile meets the weights of a group."""
    length, pairs = _layout(bits)
    order = [run * length + index for pair in pairs for pick in _picks(bits) for run in pair for index in pick]
    return tuple(first + index for first in range(0, GROUP, len(order)) for index in order)


class LaneRows(NamedTuple):
    """The rows of a matrix that go to the lanes of a vector: from `first`, so far `apart`, but none after `last`."""

    first: int
    apart: int
    last: int


def row_offsets(code: Code, lanes: Any, row_bytes: Any) -> list[Any]:
    rows = (code.add(lanes.first, code.mul(lanes.apart, INT64(lane))) for lane in range(LANES))
    return [code.mul(code.smaller(row, lanes.last), row_bytes) for row in rows]


def _load_transposed(code: Code, address: Any, rows: list[Any], octets: list[int]) -> list[Any]:
    """Load 16 bytes from each row and rearrange them as `octets`. Vector i of the result has word i of every row."""
    vectors = []
    for first in range(4):
        pieces = [code.get(code.bytes_at(address, row), ir.VectorType(INT32, 4)) for row in rows[first::4]]
        vector = code.bitcast(code.concatenate(pieces), BYTES)
        lanes = [start + octet for start in range(0, 4 * LANES, 16) for octet in octets]
        vectors.append(code.opaque(code.bitcast(code.shuffle(vector, vector, lanes), INTS)))

    def mix(x: Any, y: Any, pattern: list[int]) -> list[Any]:
        """The same pattern in each 128 bits, for their low halves and their high ones, is one instruction each."""
        lanes = ([start + half + lane for start in range(0, LANES, 4) for lane in pattern] for half in (0, 2))
        return [code.opaque(code.shuffle(x, y, half)) for half in lanes]

    upper, lower = (mix(x, y, [0, LANES, 1, LANES + 1]) for x, y in (vectors[:2], vectors[2:]))
    return [word for x, y in zip(upper, lower, strict=True) for word in mix(x, y, [0, 1, LANES, LANES + 1])]


def code_words(code: Code, bits: int, source: Any, rows: list[Any], group: Any) -> Iterator[Any]:
    """One group of the rows at these offsets, as the tile's words."""
    (length, pairs), size = _layout(bits), GROUP * bits // 8

    def load(first: int) -> list[Any]:
        start = min(first, size - 16)  # so that no load leaves the group
        octets = [first - start + run * length * bits // 8 + i for pair in pairs for run in pair for i in range(2)]
        address = code.add(source.values, code.add(code.mul(group, INT64(size)), INT64(start)))
        return _load_transposed(code, address, rows, octets)

    # Each load is transposed while the one before it is multiplied, or the processor would wait for it.
    for loaded, _ in pairwise(chain(map(load, range(0, size, length * bits)), [[]])):
        for word, (run, _) in zip(loaded, pairs, strict=True):
            for pick in _picks(bits):
                parts = []
                for byte, index in enumerate(pick):
                    shift = run * length * bits % 8 + index * bits - 8 * byte
                    moved = code.lshr(word, INTS(shift)) if shift >= 0 else code.shl(word, INTS(-shift))
                    parts.append(code.and_(moved, INTS((2**bits - 1 << 8 * byte) * 0x10001)))
                yield code.xor(reduce(code.or_, parts), INTS(zero_code(bits) * 0x01010101))


@primitive()
def unpack_codes(code: Code, _bits: Any, source: Any, lanes: Any, groups: Any, panel: Any) -> None:
    """Put some `LaneRows` in LANES columns of a panel, `[depth in words][COLUMNS]`."""
    bits, rows = code.kinds[0].literal_value, row_offsets(code, lanes, source.row_bytes)
    with cgutils.for_range(code, groups) as loop:
        out = code.at(panel, code.mul(loop.index, INT64(GROUP // per_word(bits) * COLUMNS)))
        for index, word in enumerate(code_words(code, bits, source, rows, loop.index)):
            code.put(code.at(out, index * COLUMNS), word)


@primitive()
def unpack_sides(code: Code, _bits: Any, source: Any, lanes: Any, groups: Any, sides: Any) -> None:
    """Put the scales and biases of some `LaneRows` in LANES columns of `sides`, `[group][2][COLUMNS]`."""
    bits = code.kinds[0].literal_value
    rows = row_offsets(code, lanes, code.udiv(source.row_bytes, INT64(GROUP * bits // 16)))

    def put(group: Any, *halves: Any) -> None:
        scale, bias = (code.bitcast(code.and_(side, INTS(0xFFFF0000)), FLOATS) for side in halves)
        out = code.at(sides, code.mul(group, INT64(2 * COLUMNS)))
        code.put(out, scale)
        code.put(code.at(out, COLUMNS), fma(code, scale, float(zero_code(bits)), bias) if zero_code(bits) else bias)

    for row, side in product(rows, (source.scales, source.biases)):
        code.prefetch(code.add(code.add(side, row), INT64(_SIDES_LEAD)), 3)

    def addresses(group: Any) -> list[Any]:
        return [code.add(side, code.add(group, group)) for side in (source.scales, source.biases)]

    with code.if_else(code.icmp_signed(">=", groups, INT64(8)), likely=True) as (eight_at_a_time, one_at_a_time):
        with eight_at_a_time, cgutils.for_range_slice(code, INT64(0), groups, INT64(8)) as (index, _):
            first = code.smaller(index, code.sub(groups, INT64(8)))
            loaded = (_load_transposed(code, address, rows, list(range(16))) for address in addresses(first))
            for word, both in enumerate(zip(*loaded, strict=True)):
                put(code.add(first, INT64(2 * word)), *(code.shl(side, INTS(16)) for side in both))
                put(code.add(first, INT64(2 * word + 1)), *both)
        with one_at_a_time, cgutils.for_range(code, groups) as loop:
            one = ir.VectorType(INT16, 1)
            halves = [[code.get(code.bytes_at(side, row), one) for row in rows] for side in addresses(loop.index)]
            put(loop.index, *(code.shl(code.zext(code.concatenate(side), INTS), INTS(16)) for side in halves))


@primitive()
def round_weights(code: Code, _bits: Any, floats: Any, panel: Any, sides: Any) -> None:
    """Round one group in LANES columns of a float32 panel, each column against its own scale.

    WIDE weights are signed. Bytes count up from a bias, as a file's codes do.
    """
    bits = code.kinds[0].literal_value
    each, count = per_word(bits), INT64(GROUP // per_word(bits))
    size, low, high = (
        cgutils.alloca_once_value(code, first) for first in (INTS(0), FLOATS(math.inf), FLOATS(-math.inf))
    )

    def values(word: Any) -> list[Any]:
        first = code.at(floats, code.mul(word, INT64(each * COLUMNS)))
        return [code.get(code.at(first, index * COLUMNS), FLOATS) for index in range(each)]

    with cgutils.for_range(code, count) as loop:
        loaded = values(loop.index)
        code.store(code.larger(code.load(size), reduce(code.larger, (magnitude_bits(code, v) for v in loaded))), size)
        for extreme, comparison in (low, "<"), (high, ">"):
            code.store(reduce(partial(bound, code, comparison), [*loaded, code.load(extreme)]), extreme)
    if bits == WIDE:
        start, (scale, inverse) = FLOATS(0.0), scale_and_inverse(code, code.load(size), LARGEST_WIDE)
    else:
        start = fma(code, code.bitcast(code.load(size), FLOATS), 0.0, code.load(low))  # NaN if any value is
        scale, inverse = scale_and_inverse(code, magnitude_bits(code, code.fsub(code.load(high), start)), 2**bits - 1)
    code.put(sides, scale)
    code.put(code.at(sides, COLUMNS), start)
    with cgutils.for_range(code, count) as loop:
        parts = [rounded_bits(code, code.fsub(value, start), inverse) for value in values(loop.index)]
        parts = [code.shl(code.and_(p, INTS(2**bits - 1)), INTS(index * bits)) for index, p in enumerate(parts)]
        code.put(code.at(panel, code.mul(loop.index, INT64(COLUMNS))), reduce(code.or_, parts))
