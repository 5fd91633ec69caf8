"""Muon, in place. A few matrices at a time go through all the rounds, so that the work stays in the cache."""

import numpy as np

from gabctl.ops.arguments import Tree
from gabctl.ops.cpu.matmul.gemm import add_outer, multiply
from gabctl.ops.cpu.matmul.matrix import as_matrix
from gabctl.ops.cpu.matmul.rows import gather
from gabctl.ops.cpu.matmul.tile import choose_tile
from gabctl.ops.cpu.runtime.buffers import empty, empty_like
from gabctl.ops.cpu.runtime.kernel import Kernel, Task, ceil_div, row_tasks, share
from gabctl.ops.cpu.runtime.program import program
from gabctl.ops.cpu.simd.pointers import F32Array, FloatArray
from gabctl.ops.cpu.simd.processor import LANES
from gabctl.ops.cpu.simd.vector import load, store, within
from gabctl.ops.cpu.training import writable
from gabctl.ops.definitions.muon import ROUNDS, TINY, MuonStep

_TOGETHER = 1 << 20  # elements of a stack that go through the rounds together


@Kernel
def _momentum(task: Task, gradient: F32Array, momentum: F32Array, ahead: F32Array, scale: float, beta: float) -> None:
    """Move the gradient into the momentum, and put Nesterov's look ahead in `ahead` unless that is null."""
    columns = gradient.columns
    for row in share(task, gradient.rows):
        for column in range(0, columns, LANES):
            scaled = load(gradient[row], column, columns) * scale
            mean = load(momentum[row], column, columns) * beta + scaled
            store(mean, momentum[row], column, columns)
            store(0, gradient[row], column, columns)
            if ahead:
                store(mean * beta + scaled, ahead[row], column, columns)


@Kernel
def _polynomial(
    task: Task, gram: F32Array, square: F32Array, out: FloatArray, first: int, a: float, b: float, c: float
) -> None:
    """out = a + b gram + c square, for one matrix, scaled in the first round."""
    side, scale = gram.columns, 1.0
    top = task.number * side
    if first:
        trace = TINY
        for row in range(side):
            trace += square[top + row][row]
        scale = trace**-0.25
    linear, quadratic = b * scale**2, c * scale**4
    for row in range(side):
        for column in range(0, side, LANES):
            value = load(gram[top + row], column, side) * linear + load(square[top + row], column, side) * quadratic
            store(within(value + a, column, row, row + 1, value) * scale, out[top + row], column, out.stride)


@Kernel
def _move(task: Task, weight: F32Array, direction: F32Array, decay: float, size: float) -> None:
    columns = weight.columns
    for row in share(task, weight.rows):
        for column in range(0, columns, LANES):
            moved = load(weight[row], column, columns) * decay - load(direction[row], column, columns) * size
            store(moved, weight[row], column, columns)


def _take_gradient(gradient: np.ndarray, momentum: np.ndarray, step: MuonStep, ahead: np.ndarray | None = None) -> None:
    tasks, scale = row_tasks(gradient), step.gradient_scale
    _momentum(tasks, gradient=gradient, momentum=momentum, ahead=ahead, scale=scale, beta=step.momentum)


def _orthogonalize(x: np.ndarray, count: int, dtype: np.dtype) -> None:
    """x holds `count` matrices, one under another."""
    rows, columns = len(x) // count, x.shape[1]
    side, groups = min(rows, columns), np.arange(count + 1)
    rounded, factor = empty_like(x, dtype), empty(count * side, side, dtype)
    gram, square = empty(count * side, side), empty(count * side, side)
    matrices, factors = (as_matrix(stack.reshape(count, -1, stack.shape[1])) for stack in (rounded, factor))
    for index, (a, b, c) in enumerate(ROUNDS):
        gather(x, rounded)
        if rows == side:
            multiply(rounded, matrices.T, groups * side, gram, None)
        else:
            gather(x, gram, np.full(len(gram), -1, np.int32))  # clears it
            add_outer(rounded, rounded, groups * rows, gram)
        multiply(gather(gram, factor), factors, groups * side, square, None)
        _polynomial(count, gram=gram, square=square, out=factor, first=index == 0, a=a, b=b, c=c)
        left, right = (factor, matrices) if rows == side else (rounded, factors)
        multiply(left, right, groups * rows, x, None)


def muon(weights: Tree, gradients: Tree, momenta: Tree, step: MuonStep) -> tuple[Tree, Tree, Tree]:
    # Each stack of matrices as one array of all their rows.
    trees = [
        {name: stack.reshape(-1, stack.shape[-1]) for name, stack in writable(tree).items()}
        for tree in (weights, gradients, momenta)
    ]
    with program():
        for name in weights.keys() - set(step.due):
            _take_gradient(trees[1][name], trees[2][name], step)
    for name in step.due:
        rows, columns = weights[name].shape[-2:]
        together, size = ceil_div(_TOGETHER, rows * columns) * rows, step.size * max(rows, columns) ** 0.5
        for top in range(0, len(trees[0][name]), together):
            weight, gradient, momentum = (tree[name][top : top + together] for tree in trees)
            direction = empty_like(weight, np.float32)
            with program():
                _take_gradient(gradient, momentum, step, direction)
                _orthogonalize(direction, len(weight) // rows, choose_tile(step.precision).dtype)
                _move(row_tasks(weight), weight=weight, direction=direction, decay=step.decay, size=size)
    return weights, gradients, momenta
