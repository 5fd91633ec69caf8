"""Choosing the next token without sorting the vocabulary."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from gabctl.jit import compiled, inlined
from gabctl.ops.cpu.runtime.kernel import Kernel, Task
from gabctl.ops.cpu.runtime.program import program
from gabctl.ops.cpu.simd.pointers import F32, I32, pointer
from gabctl.ops.cpu.simd.processor import LANES
from gabctl.ops.cpu.simd.vector import exp, lane_max, load, maximum, splat, store, within
from gabctl.ops.definitions.sampling import GREEDY_BELOW, Draw
from gabctl.ops.weights import view

_ABOVE_ONE = 0x3F800001  # as a float32's bits, which for positive numbers sort as the numbers do
_LEAST = 1e-34  # `exp` gives a little less than this, and not 0, for an id whose logit is -∞
_FEW = 32  # a pass that packs costs as much as several that count, so it waits for this small a share


def sample(logits: mx.array, size: int, draws: Sequence[Draw]) -> mx.array:
    rows, chosen = view(logits), np.empty(len(draws), np.int32)
    with program():
        for row, draw in enumerate(draws):
            x = np.ascontiguousarray(rows[row, :size])
            if draw.repeated is not None:
                x = x.copy()
                seen = x[draw.repeated]
                x[draw.repeated] = np.where(seen > 0, seen / draw.penalty, seen * draw.penalty)
            if draw.temperature >= GREEDY_BELOW:
                _pick(1, x=x, shifts=draw.shifts, size=size, draw=draw, out=chosen[row:], scratch=8 * size, wait=False)
                continue
            x = x if draw.shifts is None else x + draw.shifts
            likeliest = x.argmax()
            chosen[row] = likeliest if math.isfinite(x[likeliest]) else -1
    return mx.array(chosen)


class _Cuts(NamedTuple):
    """The numbers of a `Draw`."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    uniform: float


@inlined
def _weigh(x: F32, shifts: F32, size: int, temperature: float, out: F32) -> None:
    """Each token's probability over the likeliest one's."""
    peaks = splat(-np.inf)
    for i in range(0, size, LANES):
        value = load(x, i, size) + load(shifts, i, size) if shifts else load(x, i, size)
        store(value, out, i, size)
        peaks = maximum(peaks, within(value, i, 0, size, -np.inf))
    highest, factor = lane_max(peaks), np.float32(1 / temperature)
    for i in range(0, size, LANES):
        store(exp((load(out, i, size) - highest) * factor), out, i, size)


@compiled(fastmath={"reassoc"}, _nrt=False)
def _at_least(weights: F32, size: int, floor: np.float32) -> tuple[np.int32, np.float32]:
    """How many weights reach the floor, and their sum."""
    count, mass = np.int32(0), np.float32(0)
    for i in range(size):
        inside = weights[i] >= floor
        count = np.int32(count + inside)
        mass += weights[i] * np.float32(inside)
    return count, mass


@inlined
def _keep_reaching(weights: F32, size: int, floor: np.float32, ids: I32) -> None:
    """Move the weights that reach the floor to the front, and note their ids. Most vectors hold none."""
    found = 0
    for start in range(0, size, LANES):
        if lane_max(load(weights, start, size)) >= floor:
            for i in range(start, min(start + LANES, size)):
                if weights[i] >= floor:
                    ids[found], weights[found] = i, weights[i]
                    found += 1


@Kernel
def _pick(task: Task, x: F32, shifts: F32, size: int, draw: _Cuts, out: I32) -> None:
    """Bisect on a weight's bits for the least one that stays, packing the candidates together once they are few."""
    weights, ids, left = pointer(task.scratch, np.float32), pointer(task.scratch, np.int32) + size, size
    _weigh(x, shifts, size, draw.temperature, weights)
    whole = _at_least(weights, size, np.float32(0))[1]
    if not whole >= 1:
        out[0] = -1
        return
    wanted = draw.top_p * whole if draw.top_p < 1 else np.inf
    low, high, floor = 0, _ABOVE_ONE if draw.top_k < size or draw.top_p < 1 else 1, np.float32(0)
    while high - low > 1:
        middle = (low + high) // 2
        trial = np.int32(middle).view(np.float32)
        count, mass = _at_least(weights, left, trial)
        if count < draw.top_k and mass < wanted:
            high = middle
            continue
        low, floor = middle, trial
        if left == size and count < size // _FEW:
            _keep_reaching(weights, size, floor, ids)
            left = count
    floor = max(floor, np.float32(max(draw.min_p, _LEAST)))
    total = running = 0.0
    for i in range(left):
        total += weights[i] * (weights[i] >= floor)
    for i in range(left):
        running += weights[i] * (weights[i] >= floor)
        if running > draw.uniform * total:
            break
    out[0] = ids[i] if left < size else i
