"""Matrix products of a few rows, as in decoding. Memory sets their speed, so weights are read once.

A core gets half as much again from several streams as from one, so distant outputs are computed side by side.
"""

from functools import cache, reduce
from itertools import product
from typing import Any

import numpy as np
from numba.core import cgutils

from gabctl import jit, threads
from gabctl.ops.cpu.matmul.loads import emit_read, read
from gabctl.ops.cpu.matmul.matrix import Matrix, MatrixTable, source_at
from gabctl.ops.cpu.runtime.autodiff import decoding
from gabctl.ops.cpu.runtime.kernel import Kernel, Task, ceil_div
from gabctl.ops.cpu.simd.codegen import FLOATS, INT64, Code, primitive
from gabctl.ops.cpu.simd.pointers import F32, I64, F32Array, prefetch, window
from gabctl.ops.cpu.simd.processor import LANES, LINE, REGISTERS
from gabctl.ops.cpu.simd.vector import fma, lane_sum, load, splat, store
from gabctl.ops.weights import BITS, GROUP

_LEAD = 1024  # bytes by which fetching runs ahead in each stream; the hardware's own stops at every page
_ALONE = 4  # outputs that are computed together for a single row


@primitive()
def _dots(
    code: Code, _kind: Any, _chains: Any, _count: Any, _streams: Any, source: Any, first: Any, apart: Any, x: Any,
    top: Any, out: Any, addend: Any,
) -> None:  # fmt: skip
    """`count` rows from `top` of `streams` outputs from `first`, which lie `apart`, if `out` has so many columns.

    Each is the total of `chains` running sums.
    """
    kind, chains, count, streams = (argument.literal_value for argument in code.kinds[:4])
    wanted = [code.add(first, code.mul(apart, INT64(stream))) for stream in range(streams)]
    outputs = [code.smaller(output, code.sub(out.columns, INT64(1))) for output in wanted]
    group_bytes, numbers = GROUP * BITS[kind] // 8, [code.add(top, INT64(row)) for row in range(count)]
    rows = [code.at(x.data, code.mul(x.stride, number)) for number in numbers]
    sums = [[[cgutils.alloca_once_value(code, FLOATS(0.0)) for _ in range(chains)] for _ in outputs] for _ in rows]

    def add(which: int, k: Any, end: Any) -> None:
        weights = [emit_read(code, kind, source, output, k, end) for output in outputs]
        for row, row_sums in zip(rows, sums, strict=True):
            pointer = code.at(row, k)
            values = code.get(pointer, FLOATS) if end is None else code.get_some(pointer, FLOATS, code.sub(end, k))
            for vector, pair in zip(weights, row_sums, strict=True):
                code.store(code.opaque(fma(code, vector, values, code.load(pair[which]))), pair[which])

    whole = code.udiv(x.columns, INT64(GROUP))
    starts = [code.add(source.values, code.mul(output, source.row_bytes)) for output in outputs]
    with cgutils.for_range(code, whole) as group:
        for line, start in product(range(0, group_bytes, LINE), starts):
            code.prefetch(code.add(start, code.add(code.mul(group.index, INT64(group_bytes)), INT64(_LEAD + line))), 3)
        for step in range(GROUP // LANES):
            add(step % chains, code.add(code.mul(group.index, INT64(GROUP)), INT64(step * LANES)), None)
    with cgutils.for_range_slice(code, code.mul(whole, INT64(GROUP)), x.columns, INT64(LANES)) as (k, _):
        add(0, k, x.columns)
    for number, row_sums in zip(numbers, sums, strict=True):
        for output, pair in zip(wanted, row_sums, strict=True):
            total = lane_sum(code, reduce(code.fadd, map(code.load, pair)))
            index = code.add(code.mul(number, out.stride), output)
            with (
                code.if_then(code.icmp_signed("<", output, out.columns), likely=True),
                code.if_else(cgutils.is_not_null(code, addend)) as (added, alone),
            ):
                with added:
                    code.store(code.fadd(code.load(code.at(addend, index)), total), code.at(out.data, index))
                with alone:
                    code.store(total, code.at(out.data, index))


@jit.inlined
def busy_group(task: int, offsets: I64, groups: int, splits: int, outputs: int, step: int) -> tuple[int, int, int]:
    """A task's group and its range of outputs, in whole steps. It may be empty.

    Each group that has rows takes `splits` tasks. Which groups do, only the router knows.
    """
    wanted, split = divmod(task, splits)
    steps = ceil_div(outputs, step)
    for group in range(groups):
        wanted -= offsets[group + 1] > offsets[group]
        if wanted < 0:
            return group, steps * split // splits * step, min(steps * (split + 1) // splits * step, outputs)
    return 0, 0, 0


@cache
def _kernel(kind: str, transposed: bool, chains: int) -> Kernel:
    tall, shared = (4, REGISTERS // 5) if chains == 1 else (3, REGISTERS // 8)  # rows and outputs in a tile
    group_bytes = GROUP * BITS[kind] // 8

    def gemv(
        task: Task, x: F32Array, b: MatrixTable, offsets: I64, groups: int, out: F32Array, addend: F32, splits: int
    ) -> None:
        group, first, last = busy_group(task.number, offsets, groups, splits, out.columns, LANES)
        if first >= last:
            return
        source, top, bottom = source_at(b, group), offsets[group], offsets[group + 1]

        if not transposed:  # each input adds its row of weights to the outputs
            for row in range(top, bottom):
                for column in range(first, last, LANES):
                    store(load(addend + row * out.stride, column, last) if addend else splat(0), out[row], column, last)
            whole = x.columns // 4 * 4
            for k in range(0, whole, 4):
                for row in range(top, bottom):
                    y, factors = out[row], x[row] + k
                    x0, x1, x2, x3 = splat(factors[0]), splat(factors[1]), splat(factors[2]), splat(factors[3])
                    for column in range(first, last, LANES):
                        for below in range(4, 8):
                            prefetch(source.values + (k + below) * b.row_bytes + column * group_bytes // GROUP, 3)
                        total = load(y, column, last) + x0 * read(kind, source, k, column, last)
                        total += x1 * read(kind, source, k + 1, column, last)
                        total += x2 * read(kind, source, k + 2, column, last)
                        store(total + x3 * read(kind, source, k + 3, column, last), y, column, last)
            for k in range(whole, x.columns):
                for row in range(top, bottom):
                    y, factor = out[row], splat(x[row][k])
                    for column in range(first, last, LANES):
                        store(load(y, column, last) + factor * read(kind, source, k, column, last), y, column, last)
            return

        mine = window(out, 0, 0, 0, last)
        if bottom - top == 1:
            apart = ceil_div(last - first, _ALONE)
            for output in range(first, first + apart):
                _dots(kind, chains, 1, _ALONE, source, output, apart, x, top, mine, addend)
            return
        apart = ceil_div(last - first, shared)
        for output in range(first, first + apart):
            for row in range(top, bottom, tall):  # rows share the work of reading a weight and widening it
                if row + tall <= bottom:
                    _dots(kind, chains, tall, shared, source, output, apart, x, row, mine, addend)
                    continue
                if row + 2 <= bottom:
                    _dots(kind, chains, 2, shared, source, output, apart, x, row, mine, addend)
                if (bottom - row) % 2:
                    _dots(kind, chains, 1, shared, source, output, apart, x, bottom - 1, mine, addend)

    return Kernel(gemv)


def multiply_few(
    x: np.ndarray, b: Matrix, offsets: np.ndarray, out: np.ndarray, addend: np.ndarray | None, wait: bool = True
) -> None:
    """As `gemm.multiply`, for a float32 x."""
    groups = len(offsets) - 1
    busy = min(groups, len(x))
    splits = ceil_div(threads.count(), busy) if busy <= 2 else threads.count()
    # One running sum leaves registers for a larger tile. Float32 keeps two, on which its exact results depend.
    gemv = _kernel(b.kind, b.transposed, 1 if decoding() and b.kind != "f32" else 2)
    gemv(busy * splits, x=x, b=b, offsets=offsets, groups=groups, out=out, addend=addend, splits=splits, wait=wait)
