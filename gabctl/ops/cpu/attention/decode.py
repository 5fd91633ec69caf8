"""Attention for one query a sequence. Packing would not pay, so the keys and then the values stream past once."""

import numpy as np

from gabctl.ops.cpu.attention.kv_cache import KVLayout, keys_and_values
from gabctl.ops.cpu.runtime.kernel import Kernel, Task
from gabctl.ops.cpu.simd.pointers import F32Array, address, item_size, pointer, prefetch
from gabctl.ops.cpu.simd.processor import LANES, LINE
from gabctl.ops.cpu.simd.vector import exp, lane_sum, load, splat, store, within

_LEAD = 2048  # bytes of keys or values fetched ahead


@Kernel
def attend_once(task: Task, queries: F32Array, kv: KVLayout, out: F32Array) -> None:
    size, scores = kv.head_dim, pointer(task.scratch, np.float32)
    sequence, head = divmod(task.number, kv.heads)
    keys, values = keys_and_values(kv, sequence, head)
    q, mixed, highest = queries[sequence] + head * size, out[sequence] + head * size, np.float32(-np.inf)
    for position in range(keys.rows):
        dot = splat(0)
        for i in range(0, size, LANES):
            prefetch(address(keys[position] + i) + _LEAD, 3)
            dot += load(keys[position], i, size) * load(q, i, size)
        scores[position] = lane_sum(dot)
        highest = max(highest, scores[position])
    sums = splat(0)
    for position in range(0, keys.rows, LANES):
        weight = within(exp(load(scores, position) - highest), position, 0, keys.rows, 0)
        store(weight, scores, position)
        sums += weight
    scale = 1 / lane_sum(sums)
    for i in range(0, size, 4 * LANES):
        a = b = c = d = splat(0)
        for position in range(values.rows):
            value, weight = values[position], splat(scores[position])
            for line in range(0, 4 * LANES * item_size(values), LINE):
                prefetch(address(value + i) + line + _LEAD, 3)
            a += load(value, i, size) * weight
            b += load(value, i + LANES, size) * weight
            c += load(value, i + 2 * LANES, size) * weight
            d += load(value, i + 3 * LANES, size) * weight
        store(a * scale, mixed, i, size)
        store(b * scale, mixed, i + LANES, size)
        store(c * scale, mixed, i + 2 * LANES, size)
        store(d * scale, mixed, i + 3 * LANES, size)
