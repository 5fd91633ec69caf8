"""Choosing each token's experts, sorting the assignments by expert, and the router's losses and gradient."""

import mlx.core as mx
import numpy as np

from gabctl.ops.arguments import Routing, expert_capacity
from gabctl.ops.cpu.autodiff import fresh, memory
from gabctl.ops.cpu.buffers import stride
from gabctl.ops.cpu.launch import Kernel, pieces, rows_per_part
from gabctl.ops.cpu.primitives import F32, I32, I64, Bytes, address, pointer
from gabctl.ops.cpu.processor import LANES
from gabctl.ops.cpu.vector import exp, lane_sum, load, splat, store, within

_EACH = 128


@Kernel
def _choose(
    part: int, scratch: Bytes, logits: F32, row_size: int, tokens: int, count: int, choices: int,
    experts: I32, shares: F32, log_sums: F32,
) -> None:  # fmt: skip
    """Pick the likeliest experts, the lower number in a tie, and turn the logits into probabilities."""
    for token in range(part * _EACH, min((part + 1) * _EACH, tokens)):
        row, chosen = logits + token * row_size, experts + token * choices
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
            shares[token * choices + choice] = row[chosen[choice]] / picked
        for expert in range(0, count, LANES):
            store(load(row, expert) / total, row, expert)
        log_sums[token] = highest + np.log(total)


@Kernel
def _dispatch(
    part: int, scratch: Bytes, experts: I32, shares: F32, real: Bytes, tokens: int, count: int, choices: int,
    capacity: int, offsets: I64, slots: I32, slot_tokens: I32, slot_shares: F32, wanted: I64,
) -> None:  # fmt: skip
    """Give each assignment a slot among its expert's rows, or -1 if it is padding or does not fit."""
    free = pointer(scratch, np.int64)
    for expert in range(count):
        wanted[expert] = 0
    for assignment in range(tokens * choices):
        wanted[experts[assignment]] += not address(real) or real[assignment // choices] != 0
        slot_tokens[assignment] = slots[assignment] = -1
    offsets[0] = 0
    for expert in range(count):
        free[expert], offsets[expert + 1] = offsets[expert], offsets[expert] + min(wanted[expert], capacity)
    # First choices go in before second ones, so a full expert drops the weaker assignments.
    for choice in range(choices):
        for token in range(tokens):
            assignment = token * choices + choice
            expert = experts[assignment]
            if (not address(real) or real[token]) and free[expert] < offsets[expert + 1]:
                slots[assignment] = slot = free[expert]
                slot_tokens[slot], slot_shares[slot] = token, shares[assignment]
                free[expert] += 1


@Kernel
def _measure(
    part: int, scratch: Bytes, probabilities: F32, row_size: int, log_sums: F32, real: Bytes, wanted: I64, tokens: int,
    count: int, choices: int, total: int, balance: F32, z: F32, shares: F32,
) -> None:  # fmt: skip
    for expert in range(count):
        shares[expert] = wanted[expert] / (choices * total)
    pressure = squares = 0.0
    for token in range(tokens):
        if not address(real) or real[token]:
            squares += log_sums[token] * log_sums[token]
            for expert in range(count):
                pressure += shares[expert] * probabilities[token * row_size + expert]
    balance[0], z[0] = count * pressure / total, squares / total


@Kernel
def _route_back(
    part: int, scratch: Bytes, dy: F32, width: int, outputs: F32, output_row: int, experts: I32, shares: F32,
    slots: I32, choices: int, probabilities: F32, row_size: int, log_sums: F32, real: Bytes, loads: F32, count: int,
    tokens: int, each: int, balance: float, z: float,
) -> None:  # fmt: skip
    """Turn the probabilities into the logits' gradient. `balance` and `z` are those losses' weights for one token."""
    dshares = pointer(scratch, np.float32)
    for token in range(part * each, min((part + 1) * each, tokens)):
        row, first = probabilities + token * row_size, token * choices
        pressure = splat(0)
        for expert in range(0, count, LANES):
            pressure += load(row, expert) * load(loads, expert, count)
        counted = not address(real) or real[token] != 0
        shift = 2 * z * log_sums[token] - balance * lane_sum(pressure)
        for expert in range(0, count, LANES):
            store(
                load(row, expert) * (load(loads, expert, count) * balance + shift) if counted else splat(0), row, expert
            )
        mean = np.float32(0)
        for choice in range(choices):
            dot, slot = splat(0), slots[first + choice]
            for column in range(0, width if slot >= 0 else 0, LANES):
                dot += load(dy + token * width, column, width) * load(outputs + slot * output_row, column, width)
            dshares[choice] = lane_sum(dot)
            mean += dshares[choice] * shares[first + choice]
        for choice in range(choices):
            row[experts[first + choice]] += shares[first + choice] * (dshares[choice] - mean)


class Routes:
    """Where each token goes. An assignment's slot is its row among the rows sorted by expert."""

    def __init__(self, logits: np.ndarray, choices: int, routing: Routing | None) -> None:
        tokens, count = logits.shape
        self.probabilities, self.log_sums = logits, np.empty(tokens, np.float32)
        self.experts, self.slots = np.empty((2, tokens, choices), np.int32)
        self.shares = np.empty((tokens, choices), np.float32)
        self.slot_tokens, self.slot_shares = (
            np.empty(tokens * choices, np.int32),
            np.zeros(tokens * choices, np.float32),
        )
        self.offsets, wanted = np.empty(count + 1, np.int64), np.empty(count, np.int64)
        self.real = None if routing is None or routing.real is None else memory(routing.real).view(np.uint8)
        self.total = tokens if self.real is None else max(int(self.real.sum()), 1)
        capacity = tokens
        if routing and routing.capacity_factor:
            capacity = expert_capacity(routing.capacity_factor, choices * self.total, count)

        shape = tokens, count, choices
        _choose(pieces(tokens, _EACH), logits, stride(logits), *shape, self.experts, self.shares, self.log_sums)
        sorted_rows = self.offsets, self.slots, self.slot_tokens, self.slot_shares
        _dispatch(1, self.experts, self.shares, self.real, *shape, capacity, *sorted_rows, wanted, scratch=8 * count)
        self.stats: tuple[mx.array, ...] = ()
        self.loads = np.zeros(count, np.float32)
        if routing:
            self.stats = fresh()[0], fresh()[0], fresh(count)[0]
            balance, z, self.loads = map(np.asarray, self.stats)
            _measure(
                1, logits, stride(logits), self.log_sums, self.real, wanted, *shape, self.total, balance, z, self.loads
            )

    def backward(self, dy: np.ndarray, outputs: np.ndarray, dbalance: float = 0.0, dz: float = 0.0) -> np.ndarray:
        """The logits' gradient, from those of the mixture's output and of the two losses."""
        tokens, count = self.probabilities.shape
        choices, each = self.slots.shape[1], rows_per_part(*dy.shape)
        _route_back(
            pieces(tokens, each),
            *(dy, dy.shape[1], outputs, stride(outputs), self.experts, self.shares, self.slots, choices),
            *(
                self.probabilities,
                stride(self.probabilities),
                self.log_sums,
                self.real,
                self.loads,
                count,
                tokens,
                each,
            ),
            *(dbalance * count / self.total, dz / self.total),
            scratch=4 * choices,
        )
        return self.probabilities
