"""Cross-entropy a chunk of tokens at a time, so that the whole matrix of logits never exists."""

from typing import Any

import mlx.core as mx
import numpy as np

from gabctl.ops.cpu.autodiff import attach, checked_ids, fresh, memory, trace
from gabctl.ops.cpu.buffers import empty, stride
from gabctl.ops.cpu.launch import Kernel, pieces, rows_per_part
from gabctl.ops.cpu.matrix import as_matrix
from gabctl.ops.cpu.primitives import F32, I32, Bytes, Floats, address
from gabctl.ops.cpu.processor import LANES
from gabctl.ops.cpu.projection import Projection, operand_type
from gabctl.ops.cpu.rows import gather
from gabctl.ops.cpu.vector import exp, lane_max, lane_sum, load, maximum, splat, store, within
from gabctl.ops.weights import Precision, Weight, shape_of

_CHUNK = 512  # tokens: enough to pay for reading the output matrix again


@Kernel
def _softmax_loss(
    part: int, scratch: Bytes, logits: F32, row_size: int, rows: int, vocab: int, each: int, tokens: I32, targets: I32,
    losses: F32, gradient: Floats, gradient_row: int, factors: F32, scale: float,
) -> None:  # fmt: skip
    """Each row's loss and, unless `gradient_row` is 0, the gradient of its logits."""
    whole = vocab // LANES * LANES
    for index in range(part * each, min((part + 1) * each, rows)):
        row, target = logits + index * row_size, targets[tokens[index]]
        peaks = within(load(row, whole, vocab), whole, 0, vocab, -np.inf)
        for column in range(0, whole, LANES):
            peaks = maximum(peaks, load(row, column))
        highest, chosen, sums = lane_max(peaks), row[target], splat(0)
        for column in range(0, vocab, LANES):
            value = exp(load(row, column) - highest)
            if column == whole:
                value = within(value, column, 0, vocab, 0)
            store(value, row, column)
            sums += value
        total = lane_sum(sums)
        losses[tokens[index]] = -(np.log(total) + (highest - chosen))
        if gradient_row:
            row[target] -= total
            factor = scale * factors[tokens[index]] if address(factors) else scale
            for column in range(0, vocab, LANES):
                store(load(row, column) * (factor / total), gradient + index * gradient_row, column)


@Kernel
def _sum(part: int, scratch: Bytes, values: F32, count: int, out: F32, scale: float) -> None:
    total = 0.0
    for index in range(count):
        total += values[index]
    out[0] = total * scale


class _Scoring:
    def __init__(self, x: np.ndarray, weight: Weight, targets: mx.array, precision: Precision) -> None:
        self.x, self.weight, self.precision = x, weight, precision
        self.targets = checked_ids(targets, shape_of(weight)[0])
        self.scored = np.flatnonzero(self.targets >= 0).astype(np.int32)

    def run(self, out: np.ndarray, scale: float | None = None, factors: np.ndarray | None = None) -> None:
        scored, width, vocab = self.scored, self.x.shape[1], shape_of(self.weight)[0]
        size = pieces(len(scored), pieces(len(scored), _CHUNK)) if len(scored) else 1
        dtype = operand_type(self.precision, size)
        out[:] = 0
        rows, logits = empty(size, width, dtype), empty(size, vocab)
        gradient = logits if dtype == np.float32 or scale is None else empty(size, vocab, dtype)
        self.dscored = empty(len(scored), width)
        for start in range(0, len(scored), size):
            chunk = scored[start : start + size]
            count, each = len(chunk), rows_per_part(len(chunk), vocab)
            output = Projection(gather(as_matrix(self.x), rows[:count], chunk), self.weight, out=logits[:count])
            _softmax_loss(
                pieces(count, each),
                *(logits, stride(logits), count, vocab, each, chunk, self.targets, out),
                *(gradient, 0 if scale is None else stride(gradient), factors, scale or 0.0),
            )
            if scale is not None:
                output.backward(gradient[:count], self.dscored[start : start + count])

    def input_gradient(self) -> mx.array:
        dx, into = fresh(*self.x.shape)
        scored = self.targets >= 0
        gather(as_matrix(self.dscored), into, np.where(scored, np.cumsum(scored) - 1, -1).astype(np.int32))
        return dx


def logprobs(x: mx.array, weight: Weight, targets: mx.array, precision: Precision) -> mx.array:
    def forward(x: np.ndarray) -> Any:
        y, out = fresh(len(x))
        scoring = _Scoring(x, weight, targets, precision)
        scoring.run(out)

        def backward(dy: mx.array) -> Any:
            scoring.run(np.empty_like(out), -1.0, memory(dy))
            return [scoring.input_gradient()]

        return [y], backward

    return attach(forward, x)[0]


def cross_entropy(x: mx.array, weight: Weight, targets: mx.array, scale: mx.array, precision: Precision) -> mx.array:
    current = trace.get()

    def forward(x: np.ndarray) -> Any:
        (total, total_out), each = fresh(), np.empty(len(x), np.float32)
        scoring = _Scoring(x, weight, targets, precision)
        scoring.run(each, float(scale) if current else None)
        _sum(1, each, len(x), total_out, -float(scale))
        if current:
            current.unconfirmed += 1

        def backward(dtotal: mx.array) -> Any:
            if not current or float(dtotal) != 1:
                raise RuntimeError("a factor on the cross-entropy belongs in its `scale`")
            current.unconfirmed -= 1
            return [scoring.input_gradient()]

        return [total], backward

    return attach(forward, x)[0]
