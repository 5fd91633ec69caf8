"""Placing weights, looking up their rows and multiplying by them."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from gabctl.ops.cpu.matmul.gemm import add_outer, multiply, one_group
from gabctl.ops.cpu.matmul.matrix import Matrix, Trained, as_matrix
from gabctl.ops.cpu.matmul.projection import Operand, Projection
from gabctl.ops.cpu.matmul.rows import add_rows, gather
from gabctl.ops.cpu.runtime.autodiff import attach, checked_ids, memory_of, new_output
from gabctl.ops.cpu.runtime.buffers import empty
from gabctl.ops.cpu.runtime.program import program
from gabctl.ops.weights import Adapted, Precision, Stored, Weight, shape_of, to_float32


def place(weight: Stored) -> np.ndarray | Matrix:
    part = weight[0] if isinstance(weight, tuple) else weight
    return to_float32(weight) if len(part.shape) == 1 else as_matrix(weight)


def _look_up(table: Weight, index: np.ndarray, out: np.ndarray) -> Callable[[np.ndarray], None]:
    """Put a table's rows in `out`, and return what takes their gradient."""
    group = one_group(len(index))
    if not isinstance(table, Adapted):
        if as_matrix(table).transposed:
            raise ValueError("an embedding must be stored row by row")
        gather(table, out, index)
        return lambda dy: add_rows(dy, group, table.gradient, index) if isinstance(table, Trained) else None

    coefficients, reduce = empty(len(index), shape_of(table.expand)[1]), as_matrix(table.reduce)
    base_back, expand_back = _look_up(table.base, index, out), _look_up(table.expand, index, coefficients)
    multiply(coefficients, reduce, group, out, out)

    def backward(dy: np.ndarray) -> None:
        base_back(dy)
        expand_back(Projection(Operand(dy, "f32"), reduce).take())
        if isinstance(table.reduce, Trained):
            add_outer(coefficients, dy, group, table.reduce.gradient)

    return backward


def embed(table: Weight, ids: mx.array) -> mx.array:
    vocab, dim = shape_of(table)
    index = checked_ids(ids, vocab)

    def forward() -> Any:
        y, out = new_output(len(index), dim)
        take_gradient = _look_up(table, index, out)

        def backward(dy: mx.array) -> Any:
            take_gradient(memory_of(dy))
            return []

        return [y], backward

    return attach(forward)[0]


def linear(x: mx.array, weight: Weight, precision: Precision) -> mx.array:
    def forward(x: np.ndarray) -> Any:
        y, out = new_output(len(x), shape_of(weight)[0])
        projection = Projection(Operand(x, precision), weight, out=out)

        def backward(dy: mx.array) -> Any:
            dx, into = new_output(*x.shape)
            projection.backward(Operand(memory_of(dy), precision), into)
            return [dx]

        return [y], backward

    return attach(forward, x)[0]


def matmul(a: mx.array, b: mx.array, precision: Precision, *, flip_a: bool = False, flip_b: bool = False) -> mx.array:
    left, right = (memory_of(m).reshape(-1, *m.shape[-2:]) for m in (a, b))
    groups, height, width = left.shape
    rows, columns = width if flip_a else height, right.shape[1 if flip_b else 2]
    product, out = new_output(*a.shape[:-2], rows, columns)
    offsets = np.arange(groups + 1) * height
    with program():
        x = Operand(left.reshape(-1, width), precision).values
        if flip_a:
            out[...] = 0
            right = np.ascontiguousarray(right.swapaxes(1, 2)) if flip_b else right
            add_outer(x, right.reshape(-1, columns), offsets, out)
        else:
            multiply(x, as_matrix(right).T if flip_b else as_matrix(right), offsets, out.reshape(-1, columns), None)
    return product
