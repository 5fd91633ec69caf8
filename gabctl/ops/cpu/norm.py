"""RMSNorm and LayerNorm, and scaling by a constant."""

from typing import Any

import mlx.core as mx
import numpy as np

from gabctl.ops.cpu.matmul.gemm import one_group
from gabctl.ops.cpu.matmul.matrix import Trained, as_vector
from gabctl.ops.cpu.matmul.rows import add_rows, gather
from gabctl.ops.cpu.runtime.autodiff import attach, memory_of, new_output
from gabctl.ops.cpu.runtime.buffers import empty
from gabctl.ops.cpu.runtime.kernel import Kernel, Task, ceil_div
from gabctl.ops.cpu.simd.pointers import F32, F32Array, FloatArray
from gabctl.ops.cpu.simd.processor import LANES
from gabctl.ops.cpu.simd.vector import lane_sum, load, splat, store, within
from gabctl.ops.weights import Weight, shape_of

_ROWS = 64  # in a task: fixed, so that sums come out the same for any number of threads


@Kernel
def _normalise(
    task: Task, x: F32Array, width: int, gain: F32, bias: F32, epsilon: float, out: F32Array, moments: F32Array
) -> None:
    """`moments` takes each run's mean and the inverse of its standard deviation, for the backward pass."""
    for row in range(task.number * _ROWS, min((task.number + 1) * _ROWS, x.rows)):
        for run in range(x.columns // width):
            values, result, total, squares = x[row] + run * width, out[row] + run * width, splat(0), splat(0)
            if bias:
                for i in range(0, width, LANES):
                    total += load(values, i, width)
            mean = lane_sum(total) / width
            for i in range(0, width, LANES):
                centred = within(load(values, i, width) - mean, i, 0, width, 0)
                squares += centred * centred
            inverse = 1 / np.sqrt(lane_sum(squares) / width + epsilon)
            moments[row][2 * run], moments[row][2 * run + 1] = mean, inverse
            for i in range(0, width, LANES):
                value = (load(values, i, width) - mean) * inverse * load(gain, i, width)
                store(value + load(bias, i, width) if bias else value, result, i, width)


@Kernel
def _normalise_back(
    task: Task, x: F32Array, gain: F32, centred: int, moments: F32Array, dy: FloatArray, dx: FloatArray,
    dgains: F32Array,
) -> None:  # fmt: skip
    """Each task sums the gain's gradient over its rows, in its own row of `dgains`."""
    width, dgain = dgains.columns, dgains[task.number]
    for i in range(0, width, LANES):
        store(0, dgain, i)
    for row in range(task.number * _ROWS, min((task.number + 1) * _ROWS, x.rows)):
        for run in range(x.columns // width):
            values, dresult = x[row] + run * width, dy[row] + run * width
            mean, inverse, along, total = moments[row][2 * run], moments[row][2 * run + 1], splat(0), splat(0)
            for i in range(0, width, LANES):
                unit, d = (load(values, i, width) - mean) * inverse, load(dresult, i, width)
                store(load(dgain, i) + d * unit, dgain, i)
                d *= load(gain, i, width)
                along, total = along + d * unit, total + d
            slope, shift = lane_sum(along) / width, centred * lane_sum(total) / width
            for i in range(0, width, LANES):
                unit = (load(values, i, width) - mean) * inverse
                d = load(dresult, i, width) * load(gain, i, width)
                store((d - unit * slope - shift) * inverse, dx[row] + run * width, i, width)


class Norm:
    """Normalises each run of x's channels that is as long as the gain: a whole row, or one attention head."""

    def __init__(self, x: np.ndarray, gain: Weight, bias: Weight | None, epsilon: float, out: np.ndarray) -> None:
        self.x, self.gain, self.bias = x, gain, bias
        self.tasks, self.width = ceil_div(len(x), _ROWS), shape_of(gain)[0]
        self.moments = np.empty((len(x), 2 * x.shape[1] // self.width), np.float32)
        _normalise(
            self.tasks, x=x, width=self.width, gain=as_vector(gain), bias=as_vector(bias), epsilon=epsilon, out=out,
            moments=self.moments,
        )  # fmt: skip

    def backward(self, dy: np.ndarray, dx: np.ndarray) -> None:
        """dx may be dy."""
        dgains = empty(self.tasks, self.width)
        if isinstance(self.bias, Trained):
            add_rows(dy, one_group(len(dy)), self.bias.gradient)
        _normalise_back(
            self.tasks, x=self.x, gain=as_vector(self.gain), centred=self.bias is not None, moments=self.moments,
            dy=dy, dx=dx, dgains=dgains,
        )  # fmt: skip
        if isinstance(self.gain, Trained):
            add_rows(dgains, one_group(self.tasks), self.gain.gradient)


def norm(x: mx.array, gain: Weight, bias: Weight | None, epsilon: float) -> mx.array:
    if shape_of(gain) != x.shape[1:]:
        raise ValueError(f"rows of {x.shape[1]} values cannot be normalised with a {shape_of(gain)} gain")

    def forward(x: np.ndarray) -> Any:
        y, out = new_output(*x.shape)
        normalised = Norm(x, gain, bias, epsilon, out)

        def backward(dy: mx.array) -> Any:
            dx, into = new_output(*x.shape)
            normalised.backward(memory_of(dy), into)
            return [dx]

        return [y], backward

    return attach(forward, x)[0]


def scale(x: mx.array, factor: float) -> mx.array:
    def scaled(x: np.ndarray) -> list[mx.array]:
        y, out = new_output(*x.shape)
        gather(x, out, factors=np.full(len(x), factor, np.float32))
        return [y]

    return attach(lambda x: (scaled(x), lambda dy: scaled(memory_of(dy))), x)[0]
