"""The hidden layer of a feed-forward network: the projections into it and the activation, for each expert's rows."""

import math

import numpy as np

from gabctl.ops.arguments import FeedForwardWeights
from gabctl.ops.cpu.matmul.matrix import Trained, as_vector
from gabctl.ops.cpu.matmul.projection import Operand, Projection
from gabctl.ops.cpu.matmul.rows import add_rows
from gabctl.ops.cpu.runtime.autodiff import training
from gabctl.ops.cpu.runtime.buffers import empty_like
from gabctl.ops.cpu.runtime.kernel import Kernel, Task, row_tasks, share
from gabctl.ops.cpu.simd.pointers import F32, I64, F32Array, FloatArray
from gabctl.ops.cpu.simd.processor import LANES
from gabctl.ops.cpu.simd.vector import exp, load, minimum, normal_cdf, store

_DENSITY = 1 / math.sqrt(2 * math.pi)  # of the normal distribution at 0


@Kernel
def _activate(
    task: Task, up: F32Array, gate: F32Array, bias: F32, offsets: I64, groups: int,
    out: FloatArray, up_slope: FloatArray, gate_slope: FloatArray,
) -> None:  # fmt: skip
    """GELU, or SwiGLU with a gate. Training also keeps the derivatives, which makes the backward pass a product."""
    hidden, group = up.columns, 0
    for row in share(task, offsets[groups]):
        while row >= offsets[group + 1]:
            group += 1
        for column in range(0, hidden, LANES):
            x = load(up[row], column, hidden)
            if bias:
                x += load(bias + group * hidden, column, hidden)
            if gate:
                g = load(gate[row], column, hidden)
                sigmoid = 1 / (1 + exp(minimum(0 - g, 80)))
                store(x * g * sigmoid, out[row], column)
                if up_slope:
                    store(g * sigmoid, up_slope[row], column)
                    store(x * sigmoid * (1 + g * (1 - sigmoid)), gate_slope[row], column)
            else:
                bell = exp(x * x * -0.5)
                cdf = normal_cdf(x, bell)
                store(x * cdf, out[row], column)
                if up_slope:
                    store(cdf + x * bell * _DENSITY, up_slope[row], column)


@Kernel
def _multiply_in_place(task: Task, out: FloatArray, factors: F32Array) -> None:
    for row in share(task, out.rows):
        for column in range(0, out.columns, LANES):
            store(load(out[row], column) * load(factors[row], column, out.columns), out[row], column)


class Hidden:
    """The activated hidden layer of x's experts, in x's precision."""

    def __init__(self, x: Operand, weights: FeedForwardWeights, offsets: np.ndarray) -> None:
        self.offsets, self.bias, self.precision = offsets, weights.bias, x.precision
        self.inputs = [Projection(x, weights.up, offsets)]
        up, gate = self.inputs[0].take(), None
        if weights.gate is not None:
            self.inputs.append(Projection(x, weights.gate, offsets, wait=False))
            gate = self.inputs[1].take()
        self.values = empty_like(up, x.values.dtype)
        self.slopes = [empty_like(up, x.values.dtype) for _ in self.inputs if training()]
        up_slope, gate_slope, *_ = [*self.slopes, None, None]
        _activate(
            row_tasks(up), up=up, gate=gate, bias=as_vector(self.bias), offsets=offsets, groups=len(offsets) - 1,
            out=self.values, up_slope=up_slope, gate_slope=gate_slope,
        )  # fmt: skip

    def keep_input(self, x: np.ndarray | None) -> None:
        for projection in self.inputs:
            projection.keep_input(x)

    def backward(self, dvalues: np.ndarray, dx: np.ndarray) -> np.ndarray:
        for index, (projection, slope) in enumerate(zip(self.inputs, self.slopes, strict=True)):
            _multiply_in_place(row_tasks(slope), out=slope, factors=dvalues)
            if index == 0 and isinstance(self.bias, Trained):
                add_rows(slope, self.offsets, self.bias.gradient)
            projection.backward(Operand(slope, self.precision), dx, add=index > 0)
        return dx
