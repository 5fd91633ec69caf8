"""Choosing the next token from logits."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from gabctl.ops.backend import operation

GREEDY_BELOW = 1e-6  # dividing by a smaller temperature could overflow


class Draw(NamedTuple):
    """One choice. Its random number comes from the host, so every device makes the same one."""

    temperature: float
    top_k: int  # at least 1
    top_p: float
    min_p: float
    uniform: float  # in [0, 1)
    repeated: np.ndarray | None = None  # distinct ids whose logits are divided by `penalty`, or multiplied if negative
    penalty: float = 1.0
    shifts: np.ndarray | None = None  # float32 [size], added after the penalty


@operation
def sample(logits: mx.array, size: int, draws: Sequence[Draw]) -> mx.array:
    """An int32 id below `size` for each row of logits, or -1 for a row whose largest is not finite.

    Top-k, top-p and min-p are each measured on the whole distribution, and the strictest sets the least probability
    that stays. Top-p keeps the token that crosses it. The uniform number then picks among those left, in id order.
    """
    x = logits[:, :size]
    if any(draw.repeated is not None or draw.shifts is not None for draw in draws):
        x = mx.stack([_adjust(x[row], draw) for row, draw in enumerate(draws)])
    largest = x.max(axis=-1, keepdims=True)
    ids = x.argmax(axis=-1, keepdims=True)
    if any(draw.temperature >= GREEDY_BELOW for draw in draws):
        temperature, top_k, top_p, min_p, uniform = mx.array(np.array([d[:5] for d in draws], np.float32).T[..., None])
        weights = mx.exp((x - largest) / mx.maximum(temperature, GREEDY_BELOW))
        ranked = -mx.sort(-weights, axis=-1)
        mass = ranked.cumsum(axis=-1)
        by_mass = mx.where(top_p < 1, (mass < top_p * mass[:, -1:]).sum(axis=-1, keepdims=True), size - 1)
        last = mx.minimum(by_mass, top_k - 1).astype(mx.int32)
        kept = mx.where(weights >= mx.maximum(mx.take_along_axis(ranked, last, axis=-1), min_p), weights, 0)
        running = kept.cumsum(axis=-1)
        # A parallel sum may round unevenly, so a dropped id is ruled out by name. The likeliest takes any remainder.
        reached = (running > uniform * running[:, -1:]) & (kept > 0)
        drawn = reached.any(axis=-1, keepdims=True) & (temperature >= GREEDY_BELOW)
        ids = mx.where(drawn, reached.argmax(axis=-1, keepdims=True), ids)
    return mx.where(mx.isfinite(largest), ids.astype(mx.int32), -1)[:, 0]


def _adjust(row: mx.array, draw: Draw) -> mx.array:
    if draw.repeated is not None:
        places = mx.array(draw.repeated)
        seen = row[places]
        row[places] = mx.where(seen > 0, seen / draw.penalty, seen * draw.penalty)
    return row if draw.shifts is None else row + mx.array(draw.shifts)
