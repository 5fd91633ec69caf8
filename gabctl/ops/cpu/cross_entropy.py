"""Scoring targets a chunk at a time, so that the whole matrix of logits never exists. Unscored tokens cost nothing."""

from typing import Any

import mlx.core as mx
import numpy as np

from gabctl.jit import inlined
from gabctl.ops.cpu.matmul.projection import Operand, Projection
from gabctl.ops.cpu.matmul.rows import gather
from gabctl.ops.cpu.matmul.tile import choose_tile
from gabctl.ops.cpu.runtime.autodiff import attach, checked_ids, memory_of, new_output, trace
from gabctl.ops.cpu.runtime.buffers import empty
from gabctl.ops.cpu.runtime.kernel import Kernel, Task, ceil_div, row_tasks, share
from gabctl.ops.cpu.simd.pointers import F32, I32, F32Array, FloatArray
from gabctl.ops.cpu.simd.processor import LANES
from gabctl.ops.cpu.simd.vector import exp, lane_max, lane_sum, load, maximum, splat, store, within
from gabctl.ops.definitions.cross_entropy import Teacher
from gabctl.ops.weights import Precision, Weight, shape_of

_CHUNK = 512  # tokens: enough to pay for reading the output matrix again


@inlined
def _highest(row: F32, count: int) -> float:
    whole = count // LANES * LANES
    peaks = within(load(row, whole, count), whole, 0, count, -np.inf)
    for column in range(0, whole, LANES):
        peaks = maximum(peaks, load(row, column))
    return lane_max(peaks)


@Kernel
def _soften(task: Task, taught: F32Array, logits: F32Array, tokens: I32, targets: I32, gaps: F32) -> None:
    """Turn the teacher's logits into probabilities. A row's KL divergence is its cross-entropy plus its gap."""
    vocab = min(taught.columns, logits.columns)
    for index in share(task, logits.rows):
        theirs, ours, token = taught[index], logits[index], tokens[index]
        highest, chosen, sums, weighted = _highest(theirs, vocab), ours[targets[token]], splat(0), splat(0)
        for column in range(0, vocab, LANES):
            logit = load(theirs, column, vocab) - highest
            value = within(exp(logit), column, 0, vocab, 0)
            store(value, theirs, column)
            sums += value
            weighted += value * (logit - (load(ours, column, vocab) - chosen))
        total = lane_sum(sums)
        gaps[token] = lane_sum(weighted) / total - np.log(total)
        for column in range(0, vocab, LANES):
            store(load(theirs, column) * (1 / total), theirs, column)


@Kernel
def _log_softmax(
    task: Task, logits: F32Array, tokens: I32, targets: I32, logprobs: F32, dlogprobs: F32, dlogits: FloatArray,
    taught: F32Array, taught_share: float,
) -> None:  # fmt: skip
    """The log-probability of each row's target and, given its gradient, that of the logits. Row i is `tokens[i]`.

    For the gradient, a share of the target is spread over the probabilities in `taught`.
    """
    vocab = logits.columns
    whole = vocab // LANES * LANES
    for index in share(task, logits.rows):
        row, token = logits[index], tokens[index]
        highest, chosen, sums = _highest(row, vocab), row[targets[token]], splat(0)
        for column in range(0, vocab, LANES):
            value = exp(load(row, column) - highest)
            if column == whole:
                value = within(value, column, 0, vocab, 0)
            store(value, row, column)
            sums += value
        total = lane_sum(sums)
        logprobs[token] = (chosen - highest) - np.log(total)
        if dlogprobs:
            spread = total * np.float32(taught_share)
            row[targets[token]] -= total - spread
            for column in range(0, min(taught.columns, vocab) if taught_share else 0, LANES):
                store(load(row, column) - load(taught[index], column) * spread, row, column)
            factor = -dlogprobs[token] / total
            for column in range(0, vocab, LANES):
                store(load(row, column) * factor, dlogits[index], column)


@Kernel
def _sum(task: Task, values: F32, gaps: F32, gap_share: float, count: int, out: F32, scale: float) -> None:
    total = 0.0
    for index in range(count):
        total += values[index] - gap_share * gaps[index]
    out[0] = total * scale


def _score(
    x: np.ndarray,
    weight: Weight,
    targets: np.ndarray,
    precision: Precision,
    out: np.ndarray,
    dout: np.ndarray | None,
    teacher: Teacher | None = None,
    gaps: np.ndarray | None = None,
) -> np.ndarray:
    """Put the log-probabilities in `out`. Given their gradient, add to the weight's and return the scored rows'."""
    scored, dim, vocab = np.flatnonzero(targets >= 0).astype(np.int32), x.shape[1], shape_of(weight)[0]
    size = ceil_div(len(scored), ceil_div(len(scored), _CHUNK // 2 if teacher else _CHUNK)) if len(scored) else 1
    dtype = choose_tile(precision).dtype
    rows, logits, dscored = empty(size, dim, dtype), empty(size, vocab), empty(len(scored), dim)
    dlogits = logits if dtype == np.float32 or dout is None else empty(size, vocab, dtype)
    taught = empty(size, shape_of(teacher.weight)[0]) if teacher else logits
    out[:] = 0
    for start in range(0, len(scored), size):
        tokens = scored[start : start + size]
        count = len(tokens)
        output = Projection(Operand(gather(x, rows[:count], tokens), precision), weight, out=logits[:count])
        if teacher:
            states = memory_of(teacher.states)
            states = gather(states, empty(count, states.shape[1], choose_tile(teacher.precision).dtype), tokens)
            Projection(Operand(states, teacher.precision), teacher.weight, out=taught[:count])
            _soften(
                row_tasks(logits[:count]),
                taught=taught,
                logits=logits[:count],
                tokens=tokens,
                targets=targets,
                gaps=gaps,
            )
        _log_softmax(
            row_tasks(logits[:count]), logits=logits[:count], tokens=tokens, targets=targets, logprobs=out,
            dlogprobs=dout, dlogits=dlogits, taught=taught, taught_share=teacher.share if teacher else 0.0,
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


def _term(
    x: mx.array, weight: Weight, targets: mx.array, scale: mx.array, precision: Precision, teacher: Teacher | None
) -> tuple[mx.array, np.ndarray, np.ndarray]:
    """The loss, and each token's log-probability and gap.

    The gradient is taken while a chunk's logits exist, so the backward pass must confirm that it was wanted.
    """
    ids, factor, current = checked_ids(targets, shape_of(weight)[0]), -float(scale), trace.get()
    each, gaps = np.zeros((2, len(x)), np.float32)

    def forward(x: np.ndarray) -> Any:
        (loss, out), deach = new_output(), np.full_like(each, factor) if current else None
        dscored = _score(x, weight, ids, precision, each, deach, teacher, gaps)
        _sum(
            1, values=each, gaps=gaps, gap_share=teacher.share if teacher else 0.0, count=len(x), out=out, scale=factor
        )
        if current:
            current.unconfirmed += 1

        def backward(dloss: mx.array) -> Any:
            if not current or float(dloss) != 1:
                raise RuntimeError("a factor on the cross-entropy belongs in its `scale`")
            current.unconfirmed -= 1
            return [_scatter(dscored, ids)]

        return [loss], backward

    return attach(forward, x)[0], each, gaps


def cross_entropy(x: mx.array, weight: Weight, targets: mx.array, scale: mx.array, precision: Precision) -> mx.array:
    return _term(x, weight, targets, scale, precision, None)[0]


def distillation(
    x: mx.array, weight: Weight, targets: mx.array, scale: mx.array, precision: Precision, teacher: Teacher
) -> tuple[mx.array, mx.array, mx.array]:
    loss, each, gaps = _term(x, weight, targets, scale, precision, teacher)
    hard, kl = (mx.array(float(scale) * float(values.sum(dtype=np.float64))) for values in (-each, gaps - each))
    return loss, hard, kl
