"""Choosing the next token without sorting the vocabulary."""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from gabctl.jit import compiled
from gabctl.ops.cpu.simd.pointers import pointer
from gabctl.ops.cpu.simd.processor import LANES
from gabctl.ops.cpu.simd.vector import exp, lane_max, load, maximum, store, within
from gabctl.ops.definitions.sampling import GREEDY_BELOW, Draw
from gabctl.ops.weights import view

_ABOVE_ONE = 0x3F800001  # as a float32's bits, which for positive numbers sort as the numbers do
_LEAST = 1e-34  # `exp` gives a little less than this, and not 0, for an id whose logit is -∞
_FEW = 32  # a pass that packs costs as much as several that count, so it waits for this small a share


def sample(logits: mx.array, size: int, draws: Sequence[Draw]) -> mx.array:
    rows = view(logits)
    return mx.array([_choose(np.ascontiguousarray(rows[row, :size]), draw) for row, draw in enumerate(draws)], mx.int32)


def _choose(x: np.ndarray, draw: Draw) -> int:
    if draw.repeated is not None:
        x = x.copy()
        seen = x[draw.repeated]
        x[draw.repeated] = np.where(seen > 0, seen / draw.penalty, seen * draw.penalty)
    if draw.shifts is not None:
        x = x + draw.shifts
    if draw.temperature >= GREEDY_BELOW:
        return _pick(x, *draw[:5])
    likeliest = int(x.argmax())
    return likeliest if math.isfinite(x[likeliest]) else -1


@compiled
def _weigh(x: np.ndarray, temperature: float) -> np.ndarray:
    """Each token's probability over the likeliest one's."""
    size, weights = len(x), np.empty(len(x), np.float32)
    source, target = pointer(np.int64(x.ctypes.data), np.float32), pointer(np.int64(weights.ctypes.data), np.float32)
    whole = size // LANES * LANES
    peaks = within(load(source, whole, size), whole, 0, size, -np.inf)
    for i in range(0, whole, LANES):
        peaks = maximum(peaks, load(source, i))
    highest, factor = lane_max(peaks), np.float32(1 / temperature)
    for i in range(0, whole, LANES):
        store(exp((load(source, i) - highest) * factor), target, i)
    store(exp((load(source, whole, size) - highest) * factor), target, whole, size)
    return weights


@compiled(fastmath={"reassoc"})
def _at_least(weights: np.ndarray, floor: np.float32) -> tuple[np.int32, np.float32]:
    """How many weights reach the floor, and their sum."""
    count, mass = np.int32(0), np.float32(0)
    for i in range(len(weights)):
        inside = weights[i] >= floor
        count = np.int32(count + inside)
        mass += weights[i] * np.float32(inside)
    return count, mass


@compiled
def _ids_reaching(weights: np.ndarray, floor: np.float32, count: int) -> np.ndarray:
    """The ids of the `count` weights that reach the floor. Most vectors hold none."""
    ids, found, source = np.empty(count, np.int32), 0, pointer(np.int64(weights.ctypes.data), np.float32)
    for start in range(0, len(weights), LANES):
        if lane_max(load(source, start, len(weights))) >= floor:
            for i in range(start, min(start + LANES, len(weights))):
                if weights[i] >= floor:
                    ids[found] = i
                    found += 1
    return ids


@compiled
def _pick(x: np.ndarray, temperature: float, top_k: int, top_p: float, min_p: float, uniform: float) -> int:
    """Bisect on a weight's bits for the least one that stays, packing the candidates together once they are few."""
    weights, ids = _weigh(x, temperature), np.empty(0, np.int32)
    whole = _at_least(weights, np.float32(0))[1]
    if not whole >= 1:
        return -1
    wanted = top_p * whole if top_p < 1 else np.inf
    low, high, floor = 0, _ABOVE_ONE if top_k < len(x) or top_p < 1 else 1, np.float32(0)
    while high - low > 1:
        middle = (low + high) // 2
        trial = np.int32(middle).view(np.float32)
        count, mass = _at_least(weights, trial)
        if count < top_k and mass < wanted:
            high = middle
            continue
        low, floor = middle, trial
        if not len(ids) and count < len(x) // _FEW:
            ids = _ids_reaching(weights, floor, count)
            weights = weights[ids]
    floor = max(floor, np.float32(max(min_p, _LEAST)))
    total = running = 0.0
    for i in range(len(weights)):
        total += weights[i] * (weights[i] >= floor)
    for i in range(len(weights)):
        running += weights[i] * (weights[i] >= floor)
        if running > uniform * total:
            break
    return ids[i] if len(ids) else i
