"""Describing a matrix to the kernels where it lies, in whichever layout and precision it is stored."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from gabctl.jit import inlined
from gabctl.ops.cpu.simd.pointers import FloatArray, I64Array, address, item_size
from gabctl.ops.weights import BITS, Quantized, dtype_of, shape_of, to_float32, view


@dataclass(frozen=True, eq=False)
class Trained:
    """A weight being trained. The backward pass adds to its gradient in place."""

    values: np.ndarray
    gradient: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


@dataclass(eq=False, slots=True)
class Matrix:
    """One matrix, or several alike: one for each expert."""

    table: np.ndarray  # int64: for each matrix, the address of its values, and of any scales and biases
    kind: str  # as `dtype_of` names it
    rows: int
    columns: int
    row_bytes: int  # between the rows in memory
    transposed: bool  # the rows in memory are this matrix's columns
    owner: Any  # the stored weight, whose memory the table points to

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.owner)

    @property
    def bits(self) -> int:
        return BITS[self.kind]

    @property
    def T(self) -> Matrix:
        return Matrix(self.table, self.kind, self.columns, self.rows, self.row_bytes, not self.transposed, self.owner)


class MatrixTable(NamedTuple):
    """What a kernel sees of a `Matrix`."""

    table: I64Array
    row_bytes: int
    bits: int
    transposed: int


class Source(NamedTuple):
    """One matrix in memory, as `loads` reads it. The first three are addresses."""

    values: int
    scales: int
    biases: int
    row_bytes: int


@inlined
def source_at(matrices: MatrixTable, index: int) -> Source:
    entry, quantised = matrices.table[index], matrices.table.columns > 1
    return Source(entry[0], entry[1] if quantised else 0, entry[2] if quantised else 0, matrices.row_bytes)


@inlined
def source_of(array: FloatArray) -> Source:
    return Source(address(array.data), 0, 0, array.stride * item_size(array))


def _stored(weight: Any) -> Any:
    """The stored form of a weight, which may also be in training or in MLX."""
    if isinstance(weight, Trained):
        return weight.values
    if not isinstance(weight, mx.array):
        return weight
    return np.ascontiguousarray(view(weight))


def as_vector(weight: Any) -> np.ndarray | None:
    """A gain, a bias or a stack of biases, which the kernels want as plain float32."""
    if weight is None:
        return None
    return np.ascontiguousarray(to_float32(weight.owner if isinstance(weight, Matrix) else _stored(weight)))


def as_matrix(weight: Any) -> Matrix:
    if isinstance(weight, Matrix):
        return weight
    stored = _stored(weight)
    parts = stored if isinstance(stored, tuple) else (stored,)
    arrays = [(p.codes, p.scales, p.biases) if isinstance(p, Quantized) else (p,) for p in parts]
    first = arrays[0][0]
    transposed = first.strides[-1] != first.itemsize and first.shape[-1] > 1  # an axis of one may have any stride
    if transposed and first.strides[-2] != first.itemsize and first.shape[-2] > 1:
        raise ValueError("a stored matrix must be row-major or the transpose of that")
    table = np.array([[array.ctypes.data for array in part] for part in arrays])
    if first.ndim == 3:
        table = table + np.arange(len(first))[:, None] * [array.strides[0] for array in arrays[0]]
    rows, columns = parts[0].shape[-2:]
    return Matrix(table, dtype_of(stored), rows, columns, first.strides[-1 if transposed else -2], transposed, stored)
