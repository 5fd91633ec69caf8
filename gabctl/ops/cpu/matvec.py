"""Matrix products of a few rows, as in decoding. Memory sets their speed, so weights are read once and in order."""

from functools import cache, reduce
from itertools import product
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from gabctl import jit, threads
from gabctl.ops.cpu.buffers import stride
from gabctl.ops.cpu.launch import Kernel, hold, pieces
from gabctl.ops.cpu.matrix import BITS, Matrix, emit_read, read
from gabctl.ops.cpu.primitives import F32, FLOATS, I64, INT64, Bytes, Code, address, prefetch, primitive
from gabctl.ops.cpu.processor import LANES, LINE
from gabctl.ops.cpu.vector import fma, lane_sum, load, splat, store
from gabctl.ops.weights import GROUP

_LEAD = 4096  # bytes by which fetching runs ahead; the hardware's own stops at every page


@primitive(lambda _, count, source, outputs, *rest: types.UniTuple(types.float32, count.literal_value * len(outputs)))
def _dots(code: Code, _kind: Any, _count: Any, source: Any, outputs: Any, x: Any, x_row: Any, inputs: Any) -> Any:
    """Some rows of weights times `count` rows of x, with two running sums each so that no addition waits."""
    kind, count = (argument.literal_value for argument in code.kinds[:2])
    group_bytes, outputs = GROUP * BITS[kind] // 8, cgutils.unpack_tuple(code, outputs)
    rows = [code.at(x, code.mul(x_row, INT64(row))) for row in range(count)]
    sums = [[[cgutils.alloca_once_value(code, FLOATS(0.0)) for _ in range(2)] for _ in outputs] for _ in rows]

    def add(lane: int, k: Any, end: Any) -> None:
        weights = [emit_read(code, kind, source, output, k, end) for output in outputs]
        for row, row_sums in zip(rows, sums, strict=True):
            place = code.at(row, k)
            values = code.get(place, FLOATS) if end is None else code.get_some(place, FLOATS, code.sub(end, k))
            for vector, totals in zip(weights, row_sums, strict=True):
                code.store(fma(code, vector, values, code.load(totals[lane])), totals[lane])

    whole = code.udiv(inputs, INT64(GROUP))
    starts = [code.add(code.extract_value(source, 0), code.mul(row, code.extract_value(source, 3))) for row in outputs]
    with cgutils.for_range(code, whole) as group:
        for line, start in product(range(0, group_bytes, LINE), starts):
            code.prefetch(code.add(start, code.add(code.mul(group.index, INT64(group_bytes)), INT64(_LEAD + line))), 3)
        for step in range(GROUP // LANES):
            add(step % 2, code.add(code.mul(group.index, INT64(GROUP)), INT64(step * LANES)), None)
    with cgutils.for_range_slice(code, code.mul(whole, INT64(GROUP)), inputs, INT64(LANES)) as (k, _):
        add(0, k, inputs)
    results = [lane_sum(code, reduce(code.fadd, map(code.load, totals))) for row_sums in sums for totals in row_sums]
    return cgutils.pack_array(code, results)


@jit.compiled(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)
def _put(out: F32, addend: F32, place: int, apart: int, near: float, far: float) -> None:
    """Store two outputs that are `apart`, or only the near one if that is 0."""
    out[place] = addend[place] + near if address(addend) else near
    if apart:
        out[place + apart] = addend[place + apart] + far if address(addend) else far


@cache
def _kernel(kind: str, flipped: bool) -> Kernel:
    group_bytes = GROUP * BITS[kind] // 8

    def matvec(
        part: int, scratch: Bytes, x: F32, x_row: int, table: I64, weight_row: int, offsets: I64, groups: int,
        out: F32, addend: F32, out_row: int, outputs: int, inputs: int, splits: int,
    ) -> None:  # fmt: skip
        # Parts are counted over the groups that have rows, which only the router knows.
        wanted, split = divmod(part, splits)
        for group in range(groups):
            wanted -= offsets[group + 1] > offsets[group]
            if wanted < 0:
                break
        if wanted >= 0:
            return
        source = table[3 * group], table[3 * group + 1], table[3 * group + 2], weight_row
        top, bottom = offsets[group], offsets[group + 1]
        vectors = (outputs + LANES - 1) // LANES
        first, last = vectors * split // splits * LANES, min(vectors * (split + 1) // splits * LANES, outputs)

        if flipped:
            for row in range(top, bottom):
                for column in range(first, last, LANES):
                    start = load(addend + row * out_row, column, last) if address(addend) else splat(0)
                    store(start, out + row * out_row, column, last)
            for k in range(inputs):
                for row in range(top, bottom):
                    y, factor = out + row * out_row, splat(x[row * x_row + k])
                    for column in range(first, last, LANES):
                        prefetch(source[0] + (k + 4) * weight_row + column * group_bytes // GROUP, 3)
                        store(load(y, column, last) + factor * read(kind, source, k, column, last), y, column, last)
            return

        # Both halves of the outputs are read side by side, since two streams get more from memory than one.
        half = (last - first + 1) // 2
        for line in range(0, _LEAD, LINE):
            prefetch(source[0] + first * weight_row + line, 3)
            prefetch(source[0] + (first + half) * weight_row + line, 3)
        for output in range(first, first + half):
            both = output, min(output + half, last - 1)
            if group_bytes <= GROUP:  # quantised: the scales and the biases are further streams
                for one in both:
                    for line in range(0, 2 * weight_row // group_bytes, LINE):
                        prefetch(source[1] + 2 * (one * weight_row + 2 * _LEAD) // group_bytes + line, 3)
                        prefetch(source[2] + 2 * (one * weight_row + 2 * _LEAD) // group_bytes + line, 3)
            # Rows go in twos, which share the work of restoring a weight: it takes nearly as long as reading it.
            for row in range(top, bottom, 2):
                xs, place, apart = x + row * x_row, row * out_row + output, half if output + half < last else 0
                if row + 1 < bottom:
                    near, far, next_near, next_far = _dots(kind, 2, source, both, xs, x_row, inputs)
                    _put(out, addend, place + out_row, apart, next_near, next_far)
                else:
                    near, far = _dots(kind, 1, source, both, xs, x_row, inputs)
                _put(out, addend, place, apart, near, far)

    return Kernel(matvec)


def multiply_few(
    x: np.ndarray, weight: Matrix, offsets: np.ndarray, out: np.ndarray, addend: np.ndarray | None, wait: bool = True
) -> None:
    """As `products.multiply`, for a float32 x."""
    groups = len(offsets) - 1
    busy = min(groups, len(x))
    splits = pieces(threads.count(), busy) if busy <= 2 else threads.count()
    hold(weight)
    _kernel(weight.kind, weight.flipped)(
        busy * splits,
        *(x, stride(x), weight.table, weight.stride, offsets, groups),
        *(out, addend, stride(out), weight.rows, weight.columns, splits),
        wait=wait,
    )
