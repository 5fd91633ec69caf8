"""Choosing each token's experts, sorting the assignments by expert and back, and the router's losses and gradient."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from gabctl.jit import inlined
from gabctl.ops.arguments import Routing, expert_capacity
from gabctl.ops.cpu.runtime.autodiff import memory_of, new_output
from gabctl.ops.cpu.runtime.kernel import Kernel, Task, ceil_div, row_tasks, share
from gabctl.ops.cpu.simd.pointers import F32, I32, I64, Bytes, F32Array, FloatArray, Floats, I32Array, pointer
from gabctl.ops.cpu.simd.processor import LANES
from gabctl.ops.cpu.simd.vector import exp, lane_sum, load, splat, store, within


class Assignments(NamedTuple):
    """What the router decides for each token."""

    probabilities: F32Array  # [tokens, experts]; the logits at first, and their gradient in the end
    log_sums: F32  # [tokens]: the log of the softmax's denominator
    real: Bytes  # [tokens]: 0 for padding; null if there is none
    experts: I32Array  # [tokens, choices], the likeliest first
    shares: F32Array  # [tokens, choices]: what each expert's output is multiplied by
    sorted_rows: I32Array  # [tokens, choices]: the row among those sorted by expert; -1 for padding, or if dropped
    normalize: int  # whether a token's shares sum to 1


@inlined
def _is_real(routes: Assignments, token: int) -> bool:
    return routes.real[token] != 0 if routes.real else True


@inlined
def _dot(x: Floats, y: Floats, count: int) -> float:
    sums = splat(0)
    for i in range(0, count, LANES):
        sums += load(x, i, count) * load(y, i, count)
    return lane_sum(sums)


@Kernel
def _choose(task: Task, routes: Assignments) -> None:
    """Pick the likeliest experts, the lower number in a tie, and turn the logits into probabilities."""
    count, choices = routes.probabilities.columns, routes.experts.columns
    for token in share(task, routes.experts.rows):
        row, chosen = routes.probabilities[token], routes.experts[token]
        for choice in range(choices):
            best = -1
            for expert in range(count):
                if best < 0 or row[expert] > row[best]:
                    free = True
                    for earlier in range(choice):
                        free &= chosen[earlier] != expert
                    best = expert if free else best
            chosen[choice] = best
        highest, sums = row[chosen[0]], splat(0)
        for expert in range(0, count, LANES):
            value = within(exp(load(row, expert, count) - highest), expert, 0, count, 0)
            store(value, row, expert)
            sums += value
        total, picked = lane_sum(sums), np.float32(0)
        for choice in range(choices):
            picked += row[chosen[choice]]
        for choice in range(choices):
            routes.shares[token][choice] = row[chosen[choice]] / (picked if routes.normalize else total)
        for expert in range(0, count, LANES):
            store(load(row, expert) / total, row, expert)
        routes.log_sums[token] = highest + np.log(total)


@Kernel
def _sort(
    task: Task, routes: Assignments, capacity: int, wanted: I64, offsets: I64, row_tokens: I32, row_shares: F32
) -> None:
    """Count the assignments that each expert is `wanted` for, and give a row to those that fit."""
    count, tokens, choices = routes.probabilities.columns, routes.experts.rows, routes.experts.columns
    for expert in range(count):
        wanted[expert] = 0
    for token in range(tokens):
        for choice in range(choices):
            wanted[routes.experts[token][choice]] += _is_real(routes, token)
            row_tokens[token * choices + choice] = routes.sorted_rows[token][choice] = -1
    offsets[0], free = 0, pointer(task.scratch, np.int64)
    for expert in range(count):
        free[expert], offsets[expert + 1] = offsets[expert], offsets[expert] + min(wanted[expert], capacity)
    # First choices go in before second ones, so a full expert drops the weaker assignments.
    for choice in range(choices):
        for token in range(tokens):
            expert = routes.experts[token][choice]
            if _is_real(routes, token) and free[expert] < offsets[expert + 1]:
                routes.sorted_rows[token][choice] = row = free[expert]
                row_tokens[row], row_shares[row] = token, routes.shares[token][choice]
                free[expert] += 1


@Kernel
def _combine(task: Task, routes: Assignments, rows: F32Array, weighted: int, addend: F32Array, out: F32Array) -> None:
    for token in share(task, out.rows):
        for column in range(0, out.columns, LANES):
            total = load(addend[token], column, out.columns)
            for choice in range(routes.experts.columns):
                row = routes.sorted_rows[token][choice]
                if row >= 0:
                    value = load(rows[row], column, out.columns)
                    total += value * routes.shares[token][choice] if weighted else value
            store(total, out[token], column, out.columns)


@Kernel
def _measure(task: Task, routes: Assignments, wanted: I64, real_tokens: int, balance: F32, z: F32, loads: F32) -> None:
    count = routes.probabilities.columns
    for expert in range(count):
        loads[expert] = wanted[expert] / (routes.experts.columns * real_tokens)
    imbalance = squares = 0.0
    for token in range(routes.experts.rows):
        if _is_real(routes, token):
            squares += routes.log_sums[token] * routes.log_sums[token]
            for expert in range(count):
                imbalance += loads[expert] * routes.probabilities[token][expert]
    balance[0], z[0] = count * imbalance / real_tokens, squares / real_tokens


@Kernel
def _share_gradients(
    task: Task, routes: Assignments, values: FloatArray, gradient: F32Array, is_sorted: int, dshares: F32Array
) -> None:
    for token in share(task, dshares.rows):
        for choice in range(dshares.columns):
            row, factor = routes.sorted_rows[token][choice], routes.shares[token][choice]
            dot = _dot(gradient[row if is_sorted else token], values[row], values.columns if row >= 0 else 0)
            dshares[token][choice] = dot / factor if is_sorted and factor else dot


@Kernel
def _route_back(task: Task, routes: Assignments, dshares: F32Array, loads: F32, balance: float, z: float) -> None:
    """Turn the probabilities into the logits' gradient. `balance` and `z` are those losses' weights for one token."""
    count, choices = routes.probabilities.columns, routes.experts.columns
    for token in share(task, dshares.rows):
        row, shares = routes.probabilities[token], routes.shares[token]
        shift, mean = 2 * z * routes.log_sums[token] - balance * _dot(row, loads, count), np.float32(0)
        for choice in range(choices):
            mean += dshares[token][choice] * shares[choice]
        if not routes.normalize:  # the softmax's gradient takes the mean from every expert, not only the chosen
            shift, mean = shift - mean, np.float32(0)
        for expert in range(0, count, LANES):
            gradient = load(row, expert) * (load(loads, expert, count) * balance + shift)
            store(gradient if _is_real(routes, token) else splat(0), row, expert)
        for choice in range(choices):
            row[routes.experts[token][choice]] += shares[choice] * (dshares[token][choice] - mean)


class Router:
    """Gives each assignment of a token to an expert a row. `offsets` cuts those rows into one group per expert."""

    def __init__(self, logits: np.ndarray, choices: int, normalize: bool, routing: Routing | None) -> None:
        tokens, count = logits.shape
        real = None if routing is None or routing.real is None else (memory_of(routing.real) != 0).view(np.uint8)
        experts, sorted_rows = np.empty((2, tokens, choices), np.int32)
        log_sums, shares = np.empty(tokens, np.float32), np.empty((tokens, choices), np.float32)
        self.routes = routes = Assignments(logits, log_sums, real, experts, shares, sorted_rows, normalize)
        self.row_tokens, self.row_shares = np.empty(tokens * choices, np.int32), np.zeros(tokens * choices, np.float32)
        self.offsets, wanted = np.empty(count + 1, np.int64), np.empty(count, np.int64)
        self.real_tokens = tokens if real is None else max(int(real.sum()), 1)
        capacity = tokens
        if routing and routing.capacity_factor:
            capacity = expert_capacity(routing.capacity_factor, choices * self.real_tokens, count)

        _choose(ceil_div(tokens, 128), routes=routes)
        _sort(
            1, routes=routes, capacity=capacity, wanted=wanted, offsets=self.offsets, row_tokens=self.row_tokens,
            row_shares=self.row_shares, scratch=8 * count,
        )  # fmt: skip
        self.stats: tuple[mx.array, ...] = ()
        self.loads = np.zeros(count, np.float32)
        if routing:
            self.stats = new_output()[0], new_output()[0], new_output(count)[0]
            balance, z, self.loads = map(np.asarray, self.stats)
            _measure(
                1, routes=routes, wanted=wanted, real_tokens=self.real_tokens, balance=balance, z=z, loads=self.loads
            )

    def combine(self, rows: np.ndarray, addend: np.ndarray, out: np.ndarray, *, weighted: bool) -> None:
        """out = addend + the sum of each token's rows, perhaps weighted by their shares."""
        _combine(row_tasks(out), routes=self.routes, rows=rows, weighted=weighted, addend=addend, out=out)

    def share_gradients(self, values: np.ndarray, gradient: np.ndarray, *, is_sorted: bool) -> np.ndarray:
        """From sorted rows that the mixture's output is linear in, and a gradient.

        That is the output's, if the rows are the experts' outputs. Otherwise it `is_sorted`: it is the rows' own, and
        has the shares as a factor.
        """
        tasks, routes, dshares = row_tasks(gradient), self.routes, np.empty_like(self.routes.shares)
        _share_gradients(tasks, routes=routes, values=values, gradient=gradient, is_sorted=is_sorted, dshares=dshares)
        return dshares

    def backward(self, dshares: np.ndarray, dbalance: float = 0.0, dz: float = 0.0) -> np.ndarray:
        """The logits' gradient, from those of the shares and of the two losses."""
        balance, z = dbalance * len(self.loads) / self.real_tokens, dz / self.real_tokens
        logits = self.routes.probabilities
        _route_back(row_tasks(logits), routes=self.routes, dshares=dshares, loads=self.loads, balance=balance, z=z)
        return logits
