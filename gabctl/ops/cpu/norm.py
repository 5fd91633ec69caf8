"""RMSNorm and LayerNorm."""

from typing import Any

import mlx.core as mx
import numpy as np

from gabctl.ops.cpu.autodiff import attach, fresh, memory
from gabctl.ops.cpu.buffers import empty, stride
from gabctl.ops.cpu.launch import Kernel, pieces
from gabctl.ops.cpu.matrix import Trained, as_vector
from gabctl.ops.cpu.primitives import F32, Bytes, address
from gabctl.ops.cpu.processor import LANES
from gabctl.ops.cpu.products import one_group
from gabctl.ops.cpu.rows import add_rows
from gabctl.ops.cpu.vector import lane_sum, load, splat, store, within
from gabctl.ops.weights import Weight

_EACH = 64  # rows in a part: fixed, so that sums come out the same for any number of threads


@Kernel
def _normalise(
    part: int,
    scratch: Bytes,
    x: F32,
    gain: F32,
    bias: F32,
    out: F32,
    moments: F32,
    rows: int,
    width: int,
    epsilon: float,
) -> None:
    for row in range(part * _EACH, min((part + 1) * _EACH, rows)):
        values, total, squares = x + row * width, splat(0), splat(0)
        if address(bias):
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
            store(value + load(bias, column, width) if address(bias) else value, out + row * width, column, width)


@Kernel
def _normalise_back(
    part: int, scratch: Bytes, x: F32, gain: F32, centred: int, moments: F32, dy: F32, dx: F32, partial: F32,
    partial_row: int, rows: int, width: int,
) -> None:  # fmt: skip
    dgain = partial + part * partial_row
    for column in range(0, width, LANES):
        store(0, dgain, column)
    for row in range(part * _EACH, min((part + 1) * _EACH, rows)):
        start, mean, scale = row * width, moments[2 * row], moments[2 * row + 1]
        along, total = splat(0), splat(0)
        for column in range(0, width, LANES):
            unit, d = (load(x + start, column, width) - mean) * scale, load(dy + start, column, width)
            store(load(dgain, column) + d * unit, dgain, column)
            d *= load(gain, column, width)
            along, total = along + d * unit, total + d
        slope, shift = lane_sum(along) / width, centred * lane_sum(total) / width
        for column in range(0, width, LANES):
            unit = (load(x + start, column, width) - mean) * scale
            d = load(dy + start, column, width) * load(gain, column, width)
            store((d - unit * slope - shift) * scale, dx + start, column, width)


def norm(x: mx.array, gain: Weight, bias: Weight | None, epsilon: float) -> mx.array:
    rows, width = x.shape
    parts = pieces(rows, _EACH)

    def forward(x: np.ndarray) -> Any:
        y, out = fresh(rows, width)
        moments = np.empty((rows, 2), np.float32)
        _normalise(parts, x, as_vector(gain), as_vector(bias), out, moments, rows, width, epsilon)

        def backward(cotangent: mx.array) -> Any:
            dx, into = fresh(rows, width)
            dy, partial = memory(cotangent), empty(parts, width)
            centred = bias is not None
            _normalise_back(
                parts, x, as_vector(gain), centred, moments, dy, into, partial, stride(partial), rows, width
            )
            if isinstance(gain, Trained):
                add_rows(partial, one_group(parts), gain.total)
            if isinstance(bias, Trained):
                add_rows(dy, one_group(rows), bias.total)
            return [dx]

        return [y], backward

    return attach(forward, x)[0]
