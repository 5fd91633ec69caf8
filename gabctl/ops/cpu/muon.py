"""Muon, in place. A few matrices at a time go through all the rounds, so that the work stays in the cache."""

import numpy as np

from gabctl.ops.arguments import Tree
from gabctl.ops.cpu.buffers import empty, empty_like, stride
from gabctl.ops.cpu.launch import Kernel, pieces, program, rows_per_part
from gabctl.ops.cpu.matrix import as_matrix
from gabctl.ops.cpu.primitives import F32, Bytes, Floats, address
from gabctl.ops.cpu.processor import LANES
from gabctl.ops.cpu.products import add_outer, multiply
from gabctl.ops.cpu.projection import operand_type
from gabctl.ops.cpu.rows import gather
from gabctl.ops.cpu.training import writable
from gabctl.ops.cpu.vector import load, store, within
from gabctl.ops.definitions.muon import ROUNDS, TINY, MuonStep

_TOGETHER = 1 << 20  # elements of a stack that go through the rounds together


@Kernel
def _remember(
    part: int, scratch: Bytes, total: F32, momentum: F32, ahead: F32, ahead_row: int, rows: int, columns: int,
    each: int, scale: float, beta: float,
) -> None:  # fmt: skip
    """Move the total into the momentum, and put Nesterov's look ahead in `ahead` unless that is null."""
    for row in range(part * each, min((part + 1) * each, rows)):
        start = row * columns
        for column in range(0, columns, LANES):
            gradient = load(total + start, column, columns) * scale
            mean = load(momentum + start, column, columns) * beta + gradient
            store(mean, momentum + start, column, columns)
            store(0, total + start, column, columns)
            if address(ahead):
                store(mean * beta + gradient, ahead + row * ahead_row, column, columns)


@Kernel
def _factor(
    part: int, scratch: Bytes, gram: F32, square: F32, row_size: int, out: Floats, out_row: int, side: int,
    first: int, a: float, b: float, c: float,
) -> None:  # fmt: skip
    """out = a + b gram + c square, for one matrix, scaled in the first round."""
    top, scale = part * side, 1.0
    if first:
        trace = TINY
        for row in range(side):
            trace += square[(top + row) * row_size + row]
        scale = trace**-0.25
    linear, quadratic = b * scale**2, c * scale**4
    for row in range(side):
        start = (top + row) * row_size
        for column in range(0, side, LANES):
            value = load(gram + start, column, side) * linear + load(square + start, column, side) * quadratic
            value = within(value + a, column, row, row + 1, value)
            store(value * scale, out + (top + row) * out_row, column, out_row)


@Kernel
def _move(
    part: int, scratch: Bytes, weight: F32, direction: F32, direction_row: int, rows: int, columns: int, each: int,
    decay: float, size: float,
) -> None:  # fmt: skip
    for row in range(part * each, min((part + 1) * each, rows)):
        values, change = weight + row * columns, direction + row * direction_row
        for column in range(0, columns, LANES):
            store(load(values, column, columns) * decay - load(change, column, columns) * size, values, column, columns)


def _stack(rows: np.ndarray, count: int) -> np.ndarray:
    return rows.reshape(count, -1, rows.shape[1])


def _take_gradient(total: np.ndarray, momentum: np.ndarray, step: MuonStep, ahead: np.ndarray | None = None) -> None:
    shape = total.size // total.shape[-1], total.shape[-1]
    each, ahead_row = rows_per_part(*shape), 0 if ahead is None else stride(ahead)
    _remember(
        pieces(shape[0], each), total, momentum, ahead, ahead_row, *shape, each, step.gradient_scale, step.momentum
    )


def _orthogonalize(x: np.ndarray, count: int, dtype: np.dtype) -> None:
    """x holds `count` matrices, one under another."""
    rows, columns = len(x) // count, x.shape[1]
    side, groups = min(rows, columns), np.arange(count + 1)
    rounded, factor = empty_like(x, dtype), empty(count * side, side, dtype)
    gram, square = empty(count * side, side), empty(count * side, side)
    matrices, factors = (as_matrix(_stack(operand, count)) for operand in (rounded, factor))
    for index, coefficients in enumerate(ROUNDS):
        gather(as_matrix(x), rounded)
        if rows == side:
            multiply(rounded, matrices, groups * side, gram, None)
        else:
            gather(as_matrix(x), gram, np.full(len(gram), -1, np.int32))  # clears it
            add_outer(rounded, rounded, groups * rows, _stack(gram, count))
        multiply(gather(as_matrix(gram), factor), factors.T, groups * side, square, None)
        _factor(count, gram, square, stride(gram), factor, stride(factor), side, index == 0, *coefficients)
        left, right = (factor, matrices) if rows == side else (rounded, factors)
        multiply(left, right.T, groups * rows, x, None)


def _update(weight: np.ndarray, total: np.ndarray, momentum: np.ndarray, step: MuonStep) -> None:
    count, rows, columns = weight.shape
    direction = empty(count * rows, columns)
    each, size = rows_per_part(*direction.shape), step.size * max(rows, columns) ** 0.5
    with program():
        _take_gradient(total, momentum, step, direction)
        _orthogonalize(direction, count, operand_type(step.precision, rows))
        _move(
            pieces(len(direction), each), weight, direction, stride(direction), *direction.shape, each, step.decay, size
        )


def muon(weights: Tree, totals: Tree, momenta: Tree, step: MuonStep) -> tuple[Tree, Tree, Tree]:
    values, sums, means = map(writable, (weights, totals, momenta))
    with program():
        for name in values.keys() - set(step.due):
            _take_gradient(sums[name], means[name], step)
    for name in step.due:
        rows, columns = values[name].shape[-2:]
        stacks = [tree[name].reshape(-1, rows, columns) for tree in (values, sums, means)]
        together = pieces(_TOGETHER, rows * columns)
        for first in range(0, len(stacks[0]), together):
            weight, total, momentum = (stack[first : first + together] for stack in stacks)
            _update(weight, total, momentum, step)
    return weights, totals, momenta
