"""Matrix products of a few rows, as in decoding. Memory sets their speed, so weights are read once and in order."""

from functools import cache, reduce
from itertools import product
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from gabctl import jit, threads
from gabctl.ops.cpu.matmul.loads import emit_read, read
from gabctl.ops.cpu.matmul.matrix import Matrix, MatrixTable, source_at
from gabctl.ops.cpu.runtime.kernel import Kernel, Task, ceil_div
from gabctl.ops.cpu.simd.codegen import FLOATS, INT64, Code, primitive
from gabctl.ops.cpu.simd.pointers import F32, I64, F32Array, prefetch
from gabctl.ops.cpu.simd.processor import LANES, LINE
from gabctl.ops.cpu.simd.vector import fma, lane_sum, load, splat, store
from gabctl.ops.weights import BITS, GROUP

_LEAD = 4096  # bytes by which fetching runs ahead; the hardware's own stops at every page


@primitive(lambda _, count, source, outputs, *rest: types.UniTuple(types.float32, count.literal_value * len(outputs)))
def _dots(code: Code, _kind: Any, _count: Any, source: Any, outputs: Any, x: Any, top: Any) -> Any:
    """The weights of some outputs times `count` rows of x, with two running sums each so that no addition waits."""
    kind, count = (argument.literal_value for argument in code.kinds[:2])
    group_bytes, outputs = GROUP * BITS[kind] // 8, cgutils.unpack_tuple(code, outputs)
    rows = [code.at(x.data, code.mul(x.stride, code.add(top, INT64(row)))) for row in range(count)]
    sums = [[[cgutils.alloca_once_value(code, FLOATS(0.0)) for _ in range(2)] for _ in outputs] for _ in rows]

    def add(which: int, k: Any, end: Any) -> None:
        weights = [emit_read(code, kind, source, output, k, end) for output in outputs]
        for row, row_sums in zip(rows, sums, strict=True):
            pointer = code.at(row, k)
            values = code.get(pointer, FLOATS) if end is None else code.get_some(pointer, FLOATS, code.sub(end, k))
            for vector, pair in zip(weights, row_sums, strict=True):
                code.store(fma(code, vector, values, code.load(pair[which])), pair[which])

    whole = code.udiv(x.columns, INT64(GROUP))
    starts = [code.add(source.values, code.mul(output, source.row_bytes)) for output in outputs]
    with cgutils.for_range(code, whole) as group:
        for line, start in product(range(0, group_bytes, LINE), starts):
            code.prefetch(code.add(start, code.add(code.mul(group.index, INT64(group_bytes)), INT64(_LEAD + line))), 3)
        for step in range(GROUP // LANES):
            add(step % 2, code.add(code.mul(group.index, INT64(GROUP)), INT64(step * LANES)), None)
    with cgutils.for_range_slice(code, code.mul(whole, INT64(GROUP)), x.columns, INT64(LANES)) as (k, _):
        add(0, k, x.columns)
    results = [lane_sum(code, reduce(code.fadd, map(code.load, pair))) for row_sums in sums for pair in row_sums]
    return cgutils.pack_array(code, results)


@jit.inlined
def _put(out: F32, addend: F32, index: int, apart: int, near: float, far: float) -> None:
    """Store two outputs that are `apart`, or only the near one if that is 0."""
    out[index] = addend[index] + near if addend else near
    if apart:
        out[index + apart] = addend[index + apart] + far if addend else far


@jit.inlined
def busy_group(task: Task, offsets: I64, groups: int, splits: int, outputs: int, step: int) -> tuple[int, int, int]:
    """A task's group and its range of outputs, in whole steps. It may be empty.

    Each group that has rows takes `splits` tasks. Which groups do, only the router knows.
    """
    wanted, split = divmod(task.number, splits)
    steps = ceil_div(outputs, step)
    for group in range(groups):
        wanted -= offsets[group + 1] > offsets[group]
        if wanted < 0:
            return group, steps * split // splits * step, min(steps * (split + 1) // splits * step, outputs)
    return 0, 0, 0


@cache
def _kernel(kind: str, transposed: bool) -> Kernel:
    group_bytes = GROUP * BITS[kind] // 8

    def gemv(
        task: Task, x: F32Array, b: MatrixTable, offsets: I64, groups: int, out: F32Array, addend: F32, splits: int
    ) -> None:
        group, first, last = busy_group(task, offsets, groups, splits, out.columns, LANES)
        if first >= last:
            return
        source, top, bottom = source_at(b, group), offsets[group], offsets[group + 1]

        if not transposed:  # each input adds its row of weights to the outputs
            for row in range(top, bottom):
                for column in range(first, last, LANES):
                    store(load(addend + row * out.stride, column, last) if addend else splat(0), out[row], column, last)
            for k in range(x.columns):
                for row in range(top, bottom):
                    y, factor = out[row], splat(x[row][k])
                    for column in range(first, last, LANES):
                        prefetch(source.values + (k + 4) * b.row_bytes + column * group_bytes // GROUP, 3)
                        store(load(y, column, last) + factor * read(kind, source, k, column, last), y, column, last)
            return

        # Both halves of the outputs are read side by side, since two streams get more from memory than one.
        half = (last - first + 1) // 2
        for line in range(0, _LEAD, LINE):
            prefetch(source.values + first * b.row_bytes + line, 3)
            prefetch(source.values + (first + half) * b.row_bytes + line, 3)
        for output in range(first, first + half):
            both = output, min(output + half, last - 1)
            # Rows go in twos, which share the work of restoring a weight: it takes nearly as long as reading it.
            for row in range(top, bottom, 2):
                index, apart = row * out.stride + output, half if output + half < last else 0
                if row + 1 < bottom:
                    near, far, next_near, next_far = _dots(kind, 2, source, both, x, row)
                    _put(out.data, addend, index + out.stride, apart, next_near, next_far)
                else:
                    near, far = _dots(kind, 1, source, both, x, row)
                _put(out.data, addend, index, apart, near, far)

    return Kernel(gemv)


def multiply_few(
    x: np.ndarray, b: Matrix, offsets: np.ndarray, out: np.ndarray, addend: np.ndarray | None, wait: bool = True
) -> None:
    """As `gemm.multiply`, for a float32 x."""
    groups = len(offsets) - 1
    busy = min(groups, len(x))
    splits = ceil_div(threads.count(), busy) if busy <= 2 else threads.count()
    gemv = _kernel(b.kind, b.transposed)
    gemv(busy * splits, x=x, b=b, offsets=offsets, groups=groups, out=out, addend=addend, splits=splits, wait=wait)
