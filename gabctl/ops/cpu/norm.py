"""RMSNorm and LayerNorm."""

from typing import Any

import mlx.core as mx
import numpy as np

from gabctl.ops.cpu.matmul.gemm import one_group
from gabctl.ops.cpu.matmul.matrix import Trained, as_vector
from gabctl.ops.cpu.matmul.rows import add_rows
from gabctl.ops.cpu.runtime.autodiff import attach, memory_of, new_output
from gabctl.ops.cpu.runtime.buffers import empty
from gabctl.ops.cpu.runtime.kernel import Kernel, Task, ceil_div
from gabctl.ops.cpu.simd.pointers import F32, F32Array
from gabctl.ops.cpu.simd.processor import LANES
from gabctl.ops.cpu.simd.vector import lane_sum, load, splat, store, within
from gabctl.ops.weights import Weight

_ROWS = 64  # in a task: fixed, so that sums come out the same for any number of threads


@Kernel
def _normalise(task: Task, x: F32Array, gain: F32, bias: F32, epsilon: float, out: F32Array, moments: F32) -> None:
    """`moments` takes each row's mean and the inverse of its standard deviation, for the backward pass."""
    width = x.columns
    for row in range(task.number * _ROWS, min((task.number + 1) * _ROWS, x.rows)):
        values, total, squares = x[row], splat(0), splat(0)
        if bias:
            for column in range(0, width, LANES):
                total += load(values, column, width)
        mean = lane_sum(total) / width
        for column in range(0, width, LANES):
            centred = within(load(values, column, width) - mean, column, 0, width, 0)
            squares += centred * centred
        scale = 1 / np.sqrt(lane_sum(squares) / width + epsilon)
        moments[2 * row], moments[2 * row + 1] = mean, scale
        for column in range(0, width, LANES):
            value = (load(values, column, width) - mean) * scale * load(gain, column, width)
            store(value + load(bias, column, width) if bias else value, out[row], column, width)


@Kernel
def _normalise_back(
    task: Task, x: F32Array, gain: F32, centred: int, moments: F32, dy: F32Array, dx: F32Array, dgains: F32Array
) -> None:
    """Each task sums the gain's gradient over its rows, in its own row of `dgains`."""
    width, dgain = x.columns, dgains[task.number]
    for column in range(0, width, LANES):
        store(0, dgain, column)
    for row in range(task.number * _ROWS, min((task.number + 1) * _ROWS, x.rows)):
        mean, scale, along, total = moments[2 * row], moments[2 * row + 1], splat(0), splat(0)
        for column in range(0, width, LANES):
            unit, d = (load(x[row], column, width) - mean) * scale, load(dy[row], column, width)
            store(load(dgain, column) + d * unit, dgain, column)
            d *= load(gain, column, width)
            along, total = along + d * unit, total + d
        slope, shift = lane_sum(along) / width, centred * lane_sum(total) / width
        for column in range(0, width, LANES):
            unit = (load(x[row], column, width) - mean) * scale
            d = load(dy[row], column, width) * load(gain, column, width)
            store((d - unit * slope - shift) * scale, dx[row], column, width)


def norm(x: mx.array, gain: Weight, bias: Weight | None, epsilon: float) -> mx.array:
    rows, width = x.shape
    tasks, gains = ceil_div(rows, _ROWS), as_vector(gain)

    def forward(x: np.ndarray) -> Any:
        y, out = new_output(rows, width)
        moments = np.empty((rows, 2), np.float32)
        _normalise(tasks, x=x, gain=gains, bias=as_vector(bias), epsilon=epsilon, out=out, moments=moments)

        def backward(cotangent: mx.array) -> Any:
            dx, into = new_output(rows, width)
            dy, dgains, centred = memory_of(cotangent), empty(tasks, width), bias is not None
            _normalise_back(tasks, x=x, gain=gains, centred=centred, moments=moments, dy=dy, dx=into, dgains=dgains)
            if isinstance(gain, Trained):
                add_rows(dgains, one_group(tasks), gain.gradient)
            if isinstance(bias, Trained):
                add_rows(dy, one_group(rows), bias.gradient)
            return [dx]

        return [y], backward

    return attach(forward, x)[0]
