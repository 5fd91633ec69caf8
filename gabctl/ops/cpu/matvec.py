"""Matrix products of a few rows, as in decoding. Memory sets their speed, so weights are read once and in order."""

from functools import cache

import numpy as np

from gabctl import threads
from gabctl.ops.cpu.buffers import stride
from gabctl.ops.cpu.launch import Kernel, hold, pieces
from gabctl.ops.cpu.matrix import BITS, Matrix, read
from gabctl.ops.cpu.primitives import F32, I64, Bytes, address, prefetch
from gabctl.ops.cpu.processor import LANES, LINE
from gabctl.ops.cpu.vector import lane_sum, load, splat, store
from gabctl.ops.weights import GROUP

_LEAD = 4096  # bytes by which fetching runs ahead; the hardware's own stops at every page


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

        whole = inputs // GROUP
        for output in range(first, last):
            for row in range(top, bottom):
                xs, ahead = x + row * x_row, source[0] + output * weight_row + _LEAD
                a = b = c = d = splat(0)
                for block in range(whole):
                    for line in range(0, group_bytes, LINE):
                        prefetch(ahead + block * group_bytes + line, 3)
                    for offset in range(0, GROUP, 4 * LANES):
                        k = block * GROUP + offset
                        a += read(kind, source, output, k) * load(xs, k)
                        b += read(kind, source, output, k + LANES) * load(xs, k + LANES)
                        c += read(kind, source, output, k + 2 * LANES) * load(xs, k + 2 * LANES)
                        d += read(kind, source, output, k + 3 * LANES) * load(xs, k + 3 * LANES)
                for k in range(whole * GROUP, inputs, LANES):
                    a += read(kind, source, output, k, inputs) * load(xs, k, inputs)
                total, place = lane_sum((a + b) + (c + d)), row * out_row + output
                out[place] = addend[place] + total if address(addend) else total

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
