"""Choosing the next token without sorting the vocabulary."""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from gabctl.jit import compiled
from gabctl.ops.definitions.sampling import GREEDY_BELOW, Draw
from gabctl.ops.weights import view

_ABOVE_ONE = 0x3F800001  # as a float32's bits, which for positive numbers sort as the numbers do


def sample(logits: mx.array, size: int, draws: Sequence[Draw]) -> mx.array:
    rows = view(logits)
    return mx.array([_choose(rows[row, :size], draw) for row, draw in enumerate(draws)], mx.int32)


def _choose(x: np.ndarray, draw: Draw) -> int:
    if draw.repeated is not None:
        x = x.copy()
        seen = x[draw.repeated]
        x[draw.repeated] = np.where(seen > 0, seen / draw.penalty, seen * draw.penalty)
    if draw.shifts is not None:
        x = x + draw.shifts
    likeliest = int(x.argmax())
    if not math.isfinite(x[likeliest]):
        return -1
    if draw.temperature < GREEDY_BELOW:
        return likeliest
    weights = x - x[likeliest]
    weights /= draw.temperature
    np.exp(weights, out=weights)
    return _pick(weights, weights.view(np.int32), draw.top_k, draw.top_p, draw.min_p, draw.uniform)


@compiled(fastmath=True)
def _at_least(weights: np.ndarray, bits: np.ndarray, size: int, floor: np.int32) -> tuple[np.int32, np.float32]:
    count, mass = np.int32(0), np.float32(0)
    for i in range(size):
        inside = bits[i] >= floor
        count = np.int32(count + inside)
        mass += weights[i] * np.float32(inside)
    return count, mass


@compiled
def _pick(weights: np.ndarray, bits: np.ndarray, top_k: int, top_p: float, min_p: float, uniform: float) -> int:
    """Bisect on a weight's bits for the least one that stays, packing the candidates together once they are few."""
    size = len(weights)
    ids = np.empty(size, np.int32)
    for i in range(size):
        ids[i] = i
    wanted = top_p * _at_least(weights, bits, size, np.int32(0))[1] if top_p < 1 else np.inf
    low, high = 0, _ABOVE_ONE if top_k < size or top_p < 1 else 1
    while high - low > 1:
        middle = (low + high) // 2
        count, mass = _at_least(weights, bits, size, np.int32(middle))
        if (count < top_k and mass < wanted) or count == 0:
            high = middle
            continue
        low = middle
        if count < size // 16:
            packed = 0
            for i in range(size):
                if bits[i] >= low:
                    ids[packed], bits[packed] = ids[i], bits[i]
                    packed += 1
            size = packed
    total = 0.0
    for i in range(size):
        if bits[i] < low or weights[i] < min_p:
            weights[i] = 0
        total += weights[i]
    running = 0.0
    for i in range(size):
        running += weights[i]
        if running > uniform * total:
            break
    return ids[i]
