"""Attention for many queries. A task is one head of one sequence, and holds only a few rows of scores at a time."""

import numpy as np

from gabctl.ops.cpu.attention.kv_cache import KVLayout, keys_and_values, span_of
from gabctl.ops.cpu.attention.packed_rows import PackedRows, first_key, masked, visible_keys
from gabctl.ops.cpu.attention.products import Routines, multiply, pack, pack_transposed, padded
from gabctl.ops.cpu.matmul.tile import COLUMNS, ROWS
from gabctl.ops.cpu.runtime.kernel import Kernel, Task, ceil_div
from gabctl.ops.cpu.simd.pointers import F32, FloatArray, array_at, pointer, window
from gabctl.ops.cpu.simd.processor import LANES
from gabctl.ops.cpu.simd.vector import DropoutMask, drop, exp, lane_max, lane_sum, load, maximum, splat, store

_QUERIES = 4 * ROWS


def attend_scratch(length: int, head_dim: int) -> int:
    length, head_dim = padded(length) + LANES, padded(head_dim)
    return 4 * (2 * length * head_dim + _QUERIES * (2 * length + head_dim + 1))


@Kernel
def attend(
    task: Task, routines: Routines, queries: FloatArray, kv: KVLayout, packed: PackedRows, mask: DropoutMask,
    out: FloatArray, log_sums: F32,
) -> None:  # fmt: skip
    """out = softmax(queries @ keys.T) @ values. `log_sums` takes each softmax's log denominator, for training."""
    size, heads = kv.head_dim, queries.columns // kv.head_dim
    sequence, head = divmod(task.number, heads)
    first, count, past = span_of(kv, sequence)
    keys, values = keys_and_values(kv, sequence, head * kv.heads // heads)

    free, packed_words = pointer(task.scratch, np.float32), padded(keys.rows) * padded(size)
    key_panels, value_panels = pack_transposed(routines, keys, free), pack(routines, values, free + packed_words)
    scores = array_at(free + 2 * packed_words, _QUERIES, padded(keys.rows) + LANES)
    weights = array_at(pointer(scores[_QUERIES], queries), _QUERIES, scores.columns)
    mixed = array_at(scores[2 * _QUERIES], _QUERIES, padded(size))
    denominators = mixed[_QUERIES]

    for top in range(0, count, _QUERIES):
        # These queries see the keys from `left`, a panel's edge, to the last query's own.
        rows, row, left = min(_QUERIES, count - top), first + top, past + top
        for i in range(rows):
            left = min(left, first_key(packed, row + i))
        left -= left % COLUMNS
        seen, q = past + top + rows - left, window(queries, row, rows, head * size, size)
        multiply(routines, q, key_panels, 0, left, window(scores, 0, rows, 0, ceil_div(seen, COLUMNS) * COLUMNS), False)
        for i in range(rows):
            query = task.number * count + top + i
            visible = visible_keys(packed, row + i, past + top + i, left)
            peaks, sums = splat(-np.inf), splat(0)
            for j in range(0, seen, LANES):
                peaks = maximum(peaks, masked(load(scores[i], j), j, visible, -np.inf))
            highest = lane_max(peaks)
            for j in range(0, seen, LANES):
                weight = masked(exp(load(scores[i], j) - highest), j, visible, 0)
                sums += weight
                store(drop(weight, query * count + left + j, mask) if mask.threshold else weight, weights[i], j)
            denominators[i] = lane_sum(sums)
            if log_sums:
                log_sums[query] = highest + np.log(denominators[i])
        used, result = window(weights, 0, rows, 0, seen), window(mixed, 0, rows, 0, size)
        multiply(routines, used, value_panels, left, 0, result, False)
        for i in range(rows):
            for j in range(0, size, LANES):
                store(load(mixed[i], j) * (mask.scale / denominators[i]), out[row + i] + head * size, j, size)
