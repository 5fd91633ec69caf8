"""Moving and adding whole rows: look-ups, casts, dispatch to experts and back, and sums for biases' gradients."""

from functools import cache

import numpy as np

from gabctl.ops.arguments import Dropout
from gabctl.ops.cpu.buffers import stride
from gabctl.ops.cpu.launch import Kernel, hold, pieces, rows_per_part
from gabctl.ops.cpu.matrix import Matrix, read
from gabctl.ops.cpu.primitives import F32, I32, I64, Bytes, Floats, address
from gabctl.ops.cpu.processor import LANES
from gabctl.ops.cpu.vector import drop, load, splat, store

_SUMMED_COLUMNS = 256


def dropout_words(dropout: Dropout | None) -> tuple[int, int, float]:
    """What kernels take: the seed, the threshold (0 for none) and the factor on what is kept."""
    return (int(dropout.seed), dropout.threshold, 1 / (1 - dropout.rate)) if dropout else (0, 0, 1.0)


@cache
def _gather(kind: str) -> Kernel:
    def gather(
        part: int, scratch: Bytes, table: I64, source_row: int, index: I32, factors: F32, out: Floats, out_row: int,
        rows: int, columns: int, each: int, seed: int, threshold: int, kept: float,
    ) -> None:  # fmt: skip
        source = table[0], table[1], table[2], source_row
        for row in range(part * each, min((part + 1) * each, rows)):
            origin = index[row] if address(index) else row
            factor = splat(factors[row] if address(factors) else kept)
            for column in range(0, columns, LANES):
                value = read(kind, source, origin, column, columns) * factor if origin >= 0 else splat(0)
                if threshold:
                    value = drop(value, row * columns + column, seed, threshold)
                store(value, out + row * out_row, column, out_row)

    return Kernel(gather)


def gather(
    source: Matrix,
    out: np.ndarray,
    index: np.ndarray | None = None,
    factors: np.ndarray | None = None,
    dropout: Dropout | None = None,
) -> np.ndarray:
    """out = source[index] × factors, in out's precision, with zeros for a negative index and after a row's end."""
    each = rows_per_part(*out.shape)
    hold(source)
    _gather(source.kind)(
        pieces(len(out), each),
        *(source.table, source.stride, index, factors, out, stride(out), *out.shape, each, *dropout_words(dropout)),
    )
    return out


@Kernel
def _combine(
    part: int, scratch: Bytes, source: F32, source_row: int, slots: I32, shares: F32, choices: int, addend: F32,
    out: F32, rows: int, columns: int, each: int,
) -> None:  # fmt: skip
    for row in range(part * each, min((part + 1) * each, rows)):
        for column in range(0, columns, LANES):
            total = load(addend + row * columns, column, columns)
            for choice in range(row * choices, (row + 1) * choices):
                if slots[choice] >= 0:
                    value = load(source + slots[choice] * source_row, column, columns)
                    total += value * shares[choice] if address(shares) else value
            store(total, out + row * columns, column, columns)


def combine(
    source: np.ndarray, slots: np.ndarray, shares: np.ndarray | None, addend: np.ndarray, out: np.ndarray
) -> None:
    """out[t] = addend[t] + Σ shares[t, j] × source[slots[t, j]], leaving out negative slots."""
    each = rows_per_part(*out.shape)
    _combine(
        pieces(len(out), each), source, stride(source), slots, shares, slots.shape[1], addend, out, *out.shape, each
    )


@Kernel
def _finish(
    part: int, scratch: Bytes, out: F32, bias: F32, residual: F32, rows: int, columns: int, each: int,
    seed: int, threshold: int, kept: float,
) -> None:  # fmt: skip
    for row in range(part * each, min((part + 1) * each, rows)):
        start = row * columns
        for column in range(0, columns, LANES):
            value = load(out + start, column, columns)
            if address(bias):
                value += load(bias, column, columns)
            value = drop(value, start + column, seed, threshold) * kept
            store(value + load(residual + start, column, columns), out + start, column, columns)


def finish(out: np.ndarray, bias: np.ndarray | None, dropout: Dropout | None, residual: np.ndarray) -> None:
    """out = residual + dropout(out + bias)."""
    each = rows_per_part(*out.shape)
    _finish(pieces(len(out), each), out, bias, residual, *out.shape, each, *dropout_words(dropout))


@Kernel
def _add_rows(
    part: int, scratch: Bytes, source: Floats, source_row: int, offsets: I64, index: I32, total: F32, columns: int
) -> None:
    group, piece = divmod(part, (columns + _SUMMED_COLUMNS - 1) // _SUMMED_COLUMNS)
    first = piece * _SUMMED_COLUMNS
    for row in range(offsets[group], offsets[group + 1]):
        target = index[row] if address(index) else group
        if target < 0:
            continue
        out = total + target * columns
        for column in range(first, min(first + _SUMMED_COLUMNS, columns), LANES):
            store(load(out, column, columns) + load(source + row * source_row, column, columns), out, column, columns)


def add_rows(source: np.ndarray, offsets: np.ndarray, total: np.ndarray, index: np.ndarray | None = None) -> None:
    """Add each row to its group's row of `total`, or to the one that `index` names. Parts own columns, so none race."""
    columns = source.shape[1]
    _add_rows(
        (len(offsets) - 1) * pieces(columns, _SUMMED_COLUMNS), source, stride(source), offsets, index, total, columns
    )
