"""RoPE: rotating queries and keys by their position, on their way into attention and back."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gabctl.jit import inlined
from gabctl.ops.arguments import Rope
from gabctl.ops.cpu.attention.kv_cache import KVLayout, keys_and_values, span_of
from gabctl.ops.cpu.attention.packed_rows import PackedRows, rope_position
from gabctl.ops.cpu.runtime.kernel import Kernel, Task
from gabctl.ops.cpu.simd.pointers import F32, F32Array, FloatArray, Floats
from gabctl.ops.cpu.simd.processor import LANES
from gabctl.ops.cpu.simd.vector import load, store, swap_pairs


class RopeTable(NamedTuple):
    angles: F32Array  # for each position, the cosines for the channels, then the signed sines for their partners
    interleaved: int


@lru_cache(maxsize=4)
def rope_table(rope: Rope, head_dim: int, positions: int) -> RopeTable:
    angles = np.arange(positions)[:, None] / rope.periods(head_dim)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    pairs = (np.stack(pair, axis=2 if rope.interleaved else 1) for pair in ((cos, cos), (-sin, sin)))
    return RopeTable(np.hstack([pair.reshape(positions, head_dim) for pair in pairs]), rope.interleaved)


@inlined
def rotate(head: F32, out: Floats, rope: RopeTable, position: int, scale: float, back: bool) -> None:
    """Rotate one head and scale it, or take a gradient `back` through that."""
    size = rope.angles.columns // 2
    before, sign, after = (scale, -1, 1.0) if back else (1.0, 1, scale)
    run = size if rope.interleaved else size // 2  # channels whose partners lie in the same order
    for half in range(1 if rope.interleaved else 2):
        start = half * run
        cos, sin = rope.angles[position] + start, rope.angles[position] + (size + start)
        for i in range(0, run, LANES):
            x = load(head + start, i, run) * before
            partner = swap_pairs(x) if rope.interleaved else load(head + (run - start), i, run) * before
            store((x * load(cos, i, run) + partner * (load(sin, i, run) * sign)) * after, out + start, i, run)


@Kernel
def rotate_and_store(
    task: Task, q: F32Array, k: F32Array, v: F32Array, rope: RopeTable, scale: float, queries: FloatArray,
    kv: KVLayout, packed: PackedRows,
) -> None:  # fmt: skip
    """Put the rotated and scaled q in `queries`, and the rotated k and v in the cache."""
    size, splits = kv.head_dim, task.out_of // kv.spans.rows
    sequence, split = divmod(task.number, splits)
    first, count, past = span_of(kv, sequence)
    for token in range(count * split // splits, count * (split + 1) // splits):
        row, index = first + token, past + token
        position = rope_position(packed, row, index)
        for start in range(0, q.columns, size):
            rotate(q[row] + start, queries[row] + start, rope, position, scale, back=False)
        for head in range(kv.heads):
            keys, values = keys_and_values(kv, sequence, head)
            rotate(k[row] + head * size, keys[index], rope, position, 1.0, back=False)
            for i in range(0, size, LANES):
                store(load(v[row] + head * size, i, size), values[index], i, size)
