"""Scoring targets a chunk at a time, so that the whole matrix of logits never exists. Unscored tokens cost nothing."""

from typing import Any

import mlx.core as mx
import numpy as np

from gabctl.ops.cpu.matmul.projection import Operand, Projection
from gabctl.ops.cpu.matmul.rows import gather
from gabctl.ops.cpu.matmul.tile import choose_tile
from gabctl.ops.cpu.runtime.autodiff import attach, checked_ids, memory_of, new_output, trace
from gabctl.ops.cpu.runtime.buffers import empty
from gabctl.ops.cpu.runtime.kernel import Kernel, Task, ceil_div, row_tasks, share
from gabctl.ops.cpu.simd.pointers import F32, I32, F32Array, FloatArray
from gabctl.ops.cpu.simd.processor import LANES
from gabctl.ops.cpu.simd.vector import exp, lane_max, lane_sum, load, maximum, splat, store, within
from gabctl.ops.weights import Precision, Weight, shape_of

_CHUNK = 512  # tokens: enough to pay for reading the output matrix again


@Kernel
def _log_softmax(
    task: Task, logits: F32Array, tokens: I32, targets: I32, logprobs: F32, dlogprobs: F32, dlogits: FloatArray
) -> None:
    """The log-probability of each row's target and, given its gradient, that of the logits. Row i is `tokens[i]`."""
    vocab = logits.columns
    whole = vocab // LANES * LANES
    for index in share(task, logits.rows):
        row, token = logits[index], tokens[index]
        peaks = within(load(row, whole, vocab), whole, 0, vocab, -np.inf)
        for column in range(0, whole, LANES):
            peaks = maximum(peaks, load(row, column))
        highest, chosen, sums = lane_max(peaks), row[targets[token]], splat(0)
        for column in range(0, vocab, LANES):
            value = exp(load(row, column) - highest)
            if column == whole:
                value = within(value, column, 0, vocab, 0)
            store(value, row, column)
            sums += value
        total = lane_sum(sums)
        logprobs[token] = (chosen - highest) - np.log(total)
        if dlogprobs:
            row[targets[token]] -= total
            factor = -dlogprobs[token] / total
            for column in range(0, vocab, LANES):
                store(load(row, column) * factor, dlogits[index], column)


@Kernel
def _sum(task: Task, values: F32, count: int, out: F32, scale: float) -> None:
    total = 0.0
    for index in range(count):
        total += values[index]
    out[0] = total * scale


def _score(
    x: np.ndarray, weight: Weight, targets: np.ndarray, precision: Precision, out: np.ndarray, dout: np.ndarray | None
) -> np.ndarray:
    """Put the log-probabilities in `out`. Given their gradient, add to the weight's and return the scored rows'."""
    scored, dim, vocab = np.flatnonzero(targets >= 0).astype(np.int32), x.shape[1], shape_of(weight)[0]
    size = ceil_div(len(scored), ceil_div(len(scored), _CHUNK)) if len(scored) else 1
    dtype = choose_tile(precision).dtype
    rows, logits, dscored = empty(size, dim, dtype), empty(size, vocab), empty(len(scored), dim)
    dlogits = logits if dtype == np.float32 or dout is None else empty(size, vocab, dtype)
    out[:] = 0
    for start in range(0, len(scored), size):
        tokens = scored[start : start + size]
        count = len(tokens)
        output = Projection(Operand(gather(x, rows[:count], tokens), precision), weight, out=logits[:count])
        _log_softmax(
            row_tasks(logits[:count]), logits=logits[:count], tokens=tokens, targets=targets, logprobs=out,
            dlogprobs=dout, dlogits=dlogits,
        )  # fmt: skip
        if dout is not None:
            output.backward(Operand(dlogits[:count], precision), dscored[start : start + count])
    return dscored


def _scatter(dscored: np.ndarray, targets: np.ndarray) -> mx.array:
    """The gradient of every token's row, from that of the scored ones."""
    dx, into = new_output(len(targets), dscored.shape[1])
    gather(dscored, into, np.where(targets >= 0, np.cumsum(targets >= 0) - 1, -1).astype(np.int32))
    return dx


def logprobs(x: mx.array, weight: Weight, targets: mx.array, precision: Precision) -> mx.array:
    """The backward pass computes the logits again."""
    ids = checked_ids(targets, shape_of(weight)[0])

    def forward(x: np.ndarray) -> Any:
        y, out = new_output(len(x))
        _score(x, weight, ids, precision, out, None)
        return [y], lambda dy: [_scatter(_score(x, weight, ids, precision, np.empty_like(out), memory_of(dy)), ids)]

    return attach(forward, x)[0]


def cross_entropy(x: mx.array, weight: Weight, targets: mx.array, scale: mx.array, precision: Precision) -> mx.array:
    """The gradient is taken while a chunk's logits exist, so the backward pass must confirm that it was wanted."""
    ids, factor, current = checked_ids(targets, shape_of(weight)[0]), -float(scale), trace.get()

    def forward(x: np.ndarray) -> Any:
        (loss, out), each = new_output(), np.empty(len(x), np.float32)
        dscored = _score(x, weight, ids, precision, each, np.full_like(each, factor) if current else None)
        _sum(1, values=each, count=len(x), out=out, scale=factor)
        if current:
            current.unconfirmed += 1

        def backward(dloss: mx.array) -> Any:
            if not current or float(dloss) != 1:
                raise RuntimeError("a factor on the cross-entropy belongs in its `scale`")
            current.unconfirmed -= 1
            return [_scatter(dscored, ids)]

        return [loss], backward

    return attach(forward, x)[0]
