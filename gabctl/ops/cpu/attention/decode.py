"""Attention for one query a sequence. Packing would not pay, so the keys and then the values stream past once.

A task is one KV head. All the query heads that share it use a block of positions before the next block is read.
"""

from functools import cache

import numpy as np

from gabctl.jit import inlined
from gabctl.ops.cpu.attention.kv_cache import KVLayout, keys_and_values
from gabctl.ops.cpu.attention.products import padded
from gabctl.ops.cpu.runtime.kernel import Kernel, Task
from gabctl.ops.cpu.simd.pointers import F32, F32Array, Floats, address, array_at, item_size, pointer, prefetch
from gabctl.ops.cpu.simd.processor import LANES, LINE
from gabctl.ops.cpu.simd.vector import exp, lane_max, lane_sum, load, maximum, splat, store, within

_BLOCK = 32  # positions: they stay in the first-level cache from one head to the next
_LEAD = 4096  # bytes of keys or values fetched ahead


@inlined
def _fetch_ahead(row: Floats, size: int) -> None:
    for line in range(0, size * item_size(row), LINE):
        prefetch(address(row) + line + _LEAD, 3)


@inlined
def _exponentiate(scores: F32, length: int) -> float:
    """Turn scores into softmax's numerators, and return its denominator."""
    peaks, sums = splat(-np.inf), splat(0)
    for i in range(0, length, LANES):
        peaks = maximum(peaks, within(load(scores, i), i, 0, length, -np.inf))
    highest = lane_max(peaks)
    for i in range(0, length, LANES):
        weight = within(exp(load(scores, i) - highest), i, 0, length, 0)
        store(weight, scores, i)
        sums += weight
    return lane_sum(sums)


def attend_once_scratch(length: int, group: int) -> int:
    return 4 * group * (padded(length) + LANES + 1)


@cache
def attend_once(size: int) -> Kernel:
    """The kernel for one head size, over which its loops are unrolled."""

    def attend_once(task: Task, queries: F32Array, kv: KVLayout, out: F32Array) -> None:
        (sequence, kv_head), group = divmod(task.number, kv.heads), queries.columns // size // kv.heads
        keys, values = keys_and_values(kv, sequence, kv_head)
        q = array_at(queries[sequence] + kv_head * group * size, group, size)
        mixed = array_at(out[sequence] + kv_head * group * size, group, size)
        scores = array_at(pointer(task.scratch, np.float32), group, padded(keys.rows) + LANES)
        denominators = scores[group]

        for top in range(0, keys.rows, _BLOCK):
            for head in range(group):
                for position in range(top, min(top + _BLOCK, keys.rows)):
                    _fetch_ahead(keys[position], size)
                    dot = splat(0)
                    for i in range(0, size, LANES):
                        dot += load(keys[position], i, size) * load(q[head], i, size)
                    scores[head][position] = lane_sum(dot)
        for head in range(group):
            denominators[head] = _exponentiate(scores[head], keys.rows)
            for i in range(0, size, LANES):
                store(0, mixed[head], i, size)

        for top in range(0, values.rows, _BLOCK):
            for head in range(group):
                sums, end = mixed[head], min(top + _BLOCK, values.rows)
                scale = 1 / denominators[head] if end == values.rows else 1.0
                for i in range(0, size, 4 * LANES):
                    a, b = load(sums, i, size), load(sums, i + LANES, size)
                    c, d = load(sums, i + 2 * LANES, size), load(sums, i + 3 * LANES, size)
                    for position in range(top, end):
                        value, weight = values[position], splat(scores[head][position])
                        _fetch_ahead(value + i, 4 * LANES)
                        a += load(value, i, size) * weight
                        b += load(value, i + LANES, size) * weight
                        c += load(value, i + 2 * LANES, size) * weight
                        d += load(value, i + 3 * LANES, size) * weight
                    store(a * scale, sums, i, size)
                    store(b * scale, sums, i + LANES, size)
                    store(c * scale, sums, i + 2 * LANES, size)
                    store(d * scale, sums, i + 3 * LANES, size)

    return Kernel(attend_once)
