"""Experts: up, an activation, and down, on rows that are grouped by expert. A dense layer is one group."""

import math

import numpy as np

from gabctl.ops.arguments import FeedForwardWeights
from gabctl.ops.cpu.autodiff import training
from gabctl.ops.cpu.buffers import empty_like, stride
from gabctl.ops.cpu.launch import Kernel, hold, pieces, rows_per_part
from gabctl.ops.cpu.matrix import Trained, as_vector
from gabctl.ops.cpu.primitives import F32, I64, Bytes, Floats, address, pointer
from gabctl.ops.cpu.processor import LANES
from gabctl.ops.cpu.projection import Projection
from gabctl.ops.cpu.rows import add_rows
from gabctl.ops.cpu.vector import exp, load, minimum, normal_cdf, store

_DENSITY = 1 / math.sqrt(2 * math.pi)


@Kernel
def _activate(
    part: int, scratch: Bytes, up: F32, gate: F32, in_row: int, bias: F32, offsets: I64, groups: int,
    out: Floats, up_slope_at: int, gate_slope_at: int, out_row: int, hidden: int, each: int,
) -> None:  # fmt: skip
    """GELU, or SwiGLU with a gate. Training also keeps the slopes, which makes the backward pass a product."""
    up_slope, gate_slope, group = pointer(up_slope_at, out), pointer(gate_slope_at, out), 0
    for row in range(part * each, min((part + 1) * each, offsets[groups])):
        while row >= offsets[group + 1]:
            group += 1
        for column in range(0, hidden, LANES):
            x, place = load(up + row * in_row, column, hidden), row * out_row + column
            if address(gate):
                g = load(gate + row * in_row, column, hidden)
                sigmoid = 1 / (1 + exp(minimum(0 - g, 80)))
                store(x * g * sigmoid, out, place)
                if up_slope_at:
                    store(g * sigmoid, up_slope, place)
                    store(x * sigmoid * (1 + g * (1 - sigmoid)), gate_slope, place)
            else:
                x += load(bias + group * hidden, column, hidden)
                bell = exp(x * x * -0.5)
                cdf = normal_cdf(x, bell)
                store(x * cdf, out, place)
                if up_slope_at:
                    store(cdf + x * bell * _DENSITY, up_slope, place)


@Kernel
def _times(
    part: int, scratch: Bytes, slope: Floats, slope_row: int, d: F32, d_row: int, rows: int, hidden: int, each: int
) -> None:
    for row in range(part * each, min((part + 1) * each, rows)):
        for column in range(0, hidden, LANES):
            place = row * slope_row + column
            store(load(slope, place) * load(d + row * d_row, column, hidden), slope, place)


class Hidden:
    """The activated hidden layer of x's experts, in x's precision."""

    def __init__(self, x: np.ndarray, weights: FeedForwardWeights, offsets: np.ndarray) -> None:
        self.offsets, self.bias = offsets, weights.bias
        self.inputs = [Projection(x, weights.up, offsets)]
        if weights.gate is not None:
            self.inputs.append(Projection(x, weights.gate, offsets, wait=False))
        up, gate, *_ = [*(projection.take() for projection in self.inputs), None]
        assert up is not None
        self.values = empty_like(up, x.dtype)
        self.slopes = [empty_like(up, x.dtype) for _ in self.inputs if training()]
        up_slope, gate_slope, *_ = [*(slope.ctypes.data for slope in self.slopes), 0, 0]
        self.each = rows_per_part(*up.shape)
        hold(self.slopes)
        _activate(
            pieces(len(x), self.each),
            *(up, gate, stride(up), as_vector(self.bias), offsets, len(offsets) - 1),
            *(self.values, up_slope, gate_slope, stride(self.values), up.shape[1], self.each),
        )

    def backward(self, d: np.ndarray, dx: np.ndarray | None = None) -> np.ndarray:
        for index, (projection, slope) in enumerate(zip(self.inputs, self.slopes, strict=True)):
            _times(pieces(len(d), self.each), slope, stride(slope), d, stride(d), *d.shape, self.each)
            if index == 0 and isinstance(self.bias, Trained):
                add_rows(slope, self.offsets, self.bias.total)
            dx = projection.backward(slope, dx, add=index > 0)
        assert dx is not None
        return dx
