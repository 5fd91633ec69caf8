"""Cross-entropy a chunk of tokens at a time, so that the whole matrix of logits never exists."""

from typing import Any

import mlx.core as mx
import numpy as np

from gabctl.ops.cpu.autodiff import attach, checked_ids, fresh, training
from gabctl.ops.cpu.buffers import empty, stride
from gabctl.ops.cpu.launch import Kernel, pieces, rows_per_part
from gabctl.ops.cpu.matrix import as_matrix
from gabctl.ops.cpu.primitives import F32, I32, Bytes, Floats
from gabctl.ops.cpu.processor import LANES
from gabctl.ops.cpu.projection import Projection, operand_type
from gabctl.ops.cpu.rows import gather
from gabctl.ops.cpu.vector import exp, lane_max, lane_sum, load, maximum, splat, store, within
from gabctl.ops.weights import Precision, Weight, shape_of

_CHUNK = 512  # tokens: enough to pay for reading the output matrix again


@Kernel
def _softmax_loss(
    part: int, scratch: Bytes, logits: F32, row_size: int, rows: int, vocab: int, each: int, tokens: I32, targets: I32,
    losses: F32, gradient: Floats, gradient_row: int, scale: float,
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
        losses[tokens[index]] = np.log(total) + (highest - chosen)
        if gradient_row:
            row[target] -= total
            for column in range(0, vocab, LANES):
                store(load(row, column) * (scale / total), gradient + index * gradient_row, column)


@Kernel
def _sum(part: int, scratch: Bytes, values: F32, count: int, out: F32, scale: float) -> None:
    total = 0.0
    for index in range(count):
        total += values[index]
    out[0] = total * scale


def cross_entropy(
    x: mx.array, weight: Weight, targets: mx.array, scale: mx.array, precision: Precision
) -> tuple[mx.array, mx.array]:
    (tokens, width), vocab = x.shape, shape_of(weight)[0]
    wanted = checked_ids(targets, vocab)
    scored = np.flatnonzero(wanted >= 0).astype(np.int32)
    size = pieces(len(scored), pieces(len(scored), _CHUNK)) if len(scored) else 1
    dtype, factor = operand_type(precision, size), float(scale)

    def forward(x: np.ndarray) -> Any:
        (total, total_out), (losses, losses_out) = fresh(), fresh(tokens)
        losses_out[:] = 0
        rows, logits = empty(size, width, dtype), empty(size, vocab)
        gradient = logits if dtype == np.float32 else empty(size, vocab, dtype)
        dscored = empty(len(scored), width)
        # The gradient is taken now, while a chunk's logits exist. That is why the loss may not be scaled afterwards.
        for start in range(0, len(scored), size):
            chunk = scored[start : start + size]
            count, each = len(chunk), rows_per_part(len(chunk), vocab)
            output = Projection(gather(as_matrix(x), rows[:count], chunk), weight, out=logits[:count])
            _softmax_loss(
                pieces(count, each),
                *(logits, stride(logits), count, vocab, each, chunk, wanted, losses_out),
                *(gradient, stride(gradient) if training() else 0, factor),
            )
            if training():
                output.backward(gradient[:count], dscored[start : start + count])
        _sum(1, losses_out, tokens, total_out, factor)

        def backward(dtotal: mx.array, _: mx.array) -> Any:
            if float(dtotal) != 1:
                raise RuntimeError("a factor on the cross-entropy belongs in its `scale`")
            dx, into = fresh(tokens, width)
            gather(as_matrix(dscored), into, np.where(wanted >= 0, np.cumsum(wanted >= 0) - 1, -1).astype(np.int32))
            return [dx]

        return [total, losses], backward

    total, losses = attach(forward, x)
    return total, mx.stop_gradient(losses)
