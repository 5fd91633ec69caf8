"""RoPE: rotating queries and keys by their position, on their way into attention and back."""

from functools import cache

import numpy as np

from gabctl.jit import inlined
from gabctl.ops.arguments import Rope
from gabctl.ops.cpu.attention.kv_cache import KVLayout, keys_and_values, span_of
from gabctl.ops.cpu.runtime.kernel import Kernel, Task
from gabctl.ops.cpu.simd.pointers import F32, F32Array, FloatArray, Floats
from gabctl.ops.cpu.simd.processor import LANES
from gabctl.ops.cpu.simd.vector import load, store, swap_pairs


@cache
def rope_table(rope: Rope, head_dim: int, positions: int) -> np.ndarray:
    """For each position, the cosines that multiply the channels, then the signed sines that multiply their partners."""
    angles = np.repeat(np.arange(positions)[:, None] / rope.periods(head_dim), 2, axis=1)
    return np.hstack([np.cos(angles), np.sin(angles) * np.resize([-1, 1], head_dim)]).astype(np.float32)


@inlined
def rotate(head: F32, out: Floats, rope: F32Array, position: int, scale: float, back: bool) -> None:
    """Rotate one head and scale it, or take a gradient `back` through that."""
    size = rope.columns // 2
    before, sign, after = (scale, -1, 1.0) if back else (1.0, 1, scale)
    for i in range(0, size, LANES):
        cos, sin = load(rope[position], i, size), load(rope[position] + size, i, size) * sign
        x = load(head, i, size) * before
        store((x * cos + swap_pairs(x) * sin) * after, out, i, size)


@Kernel
def rotate_and_store(
    task: Task, q: F32Array, k: F32Array, v: F32Array, rope: F32Array, scale: float, queries: FloatArray, kv: KVLayout
) -> None:
    """Put the rotated and scaled q in `queries`, and the rotated k and v in the cache."""
    size, splits = kv.head_dim, task.out_of // kv.spans.rows
    sequence, split = divmod(task.number, splits)
    first, count, past = span_of(kv, sequence)
    for token in range(count * split // splits, count * (split + 1) // splits):
        row, position = first + token, past + token
        for start in range(0, q.columns, size):
            rotate(q[row] + start, queries[row] + start, rope, position, scale, back=False)
        for head in range(kv.heads):
            keys, values = keys_and_values(kv, sequence, head)
            rotate(k[row] + head * size, keys[position], rope, position, 1.0, back=False)
            for i in range(0, size, LANES):
                store(load(v[row] + head * size, i, size), values[position], i, size)
