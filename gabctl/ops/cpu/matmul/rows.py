"""What goes around a product, a row at a time: look-ups, casts, biases, dropout, and sums for gradients."""

from functools import cache

import numpy as np

from gabctl.ops.arguments import Dropout
from gabctl.ops.cpu.matmul.loads import read
from gabctl.ops.cpu.matmul.matrix import MatrixTable, as_matrix, source_at
from gabctl.ops.cpu.runtime.kernel import Kernel, Task, ceil_div, row_tasks, share
from gabctl.ops.cpu.simd.pointers import F32, I32, I64, F32Array, FloatArray
from gabctl.ops.cpu.simd.processor import LANES
from gabctl.ops.cpu.simd.vector import DropoutMask, drop, load, splat, store

_SUMMED_COLUMNS = 256


def mask_of(dropout: Dropout | None) -> DropoutMask:
    if dropout is None:
        return DropoutMask(0, 0, 1.0)
    return DropoutMask(int(dropout.seed), dropout.threshold, 1 / (1 - dropout.rate))


@cache
def _gather(kind: str) -> Kernel:
    def gather(task: Task, matrix: MatrixTable, index: I32, factors: F32, out: FloatArray, mask: DropoutMask) -> None:
        source = source_at(matrix, 0)
        for row in share(task, out.rows):
            origin = index[row] if index else row
            factor = splat(factors[row] if factors else mask.scale)
            for column in range(0, out.columns, LANES):
                value = read(kind, source, origin, column, out.columns) * factor if origin >= 0 else splat(0)
                if mask.threshold:
                    value = drop(value, row * out.columns + column, mask)
                store(value, out[row], column, out.stride)

    return Kernel(gather)


def gather(
    source: object,
    out: np.ndarray,
    index: np.ndarray | None = None,
    factors: np.ndarray | None = None,
    dropout: Dropout | None = None,
) -> np.ndarray:
    """out = source[index] × factors, in out's precision, with zeros for a negative index and after a row's end."""
    matrix = as_matrix(source)
    _gather(matrix.kind)(row_tasks(out), matrix=matrix, index=index, factors=factors, out=out, mask=mask_of(dropout))
    return out


@Kernel
def _finish(task: Task, out: F32Array, bias: F32, mask: DropoutMask, residual: F32Array) -> None:
    width = out.columns
    for row in share(task, out.rows):
        for column in range(0, width, LANES):
            value = load(out[row], column, width)
            if bias:
                value += load(bias, column, width)
            if residual:
                value = drop(value, row * width + column, mask) * mask.scale + load(residual[row], column, width)
            store(value, out[row], column, width)


def finish(
    out: np.ndarray, bias: np.ndarray | None = None, dropout: Dropout | None = None, residual: np.ndarray | None = None
) -> None:
    """out += bias, and then with a residual, out = residual + dropout(out)."""
    _finish(row_tasks(out), out=out, bias=bias, mask=mask_of(dropout), residual=residual)


@Kernel
def _add_rows(task: Task, source: FloatArray, offsets: I64, index: I32, out: F32) -> None:
    columns = source.columns
    group, piece = divmod(task.number, ceil_div(columns, _SUMMED_COLUMNS))
    for row in range(offsets[group], offsets[group + 1]):
        target = index[row] if index else group
        if target < 0:
            continue
        sums = out + target * columns
        for column in range(piece * _SUMMED_COLUMNS, min((piece + 1) * _SUMMED_COLUMNS, columns), LANES):
            store(load(sums, column, columns) + load(source[row], column, columns), sums, column, columns)


def add_rows(source: np.ndarray, offsets: np.ndarray, out: np.ndarray, index: np.ndarray | None = None) -> None:
    """Add each row to its group's row of `out`, or to the one that `index` names. Tasks own columns, so none race."""
    tasks = (len(offsets) - 1) * ceil_div(source.shape[1], _SUMMED_COLUMNS)
    _add_rows(tasks, source=source, offsets=offsets, index=index, out=out)
