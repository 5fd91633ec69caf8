"""Attention's forward kernels. A part is one head of one sequence, and never holds more than a few rows of scores.

A sequence is described by a span. Its keys and values lie at the span's address as [layer, side, head, place, size],
whether that is a cache or a temporary buffer, so training, prompts and decoding share these kernels.
"""

import numpy as np

from gabctl.ops.cpu.launch import Kernel
from gabctl.ops.cpu.primitives import F32, I32, I64, Bytes, Floats, address, call, item_size, pointer, prefetch
from gabctl.ops.cpu.processor import COLUMNS, LANES, LINE, ROWS
from gabctl.ops.cpu.tile import LINES_LEFT, by_rows
from gabctl.ops.cpu.vector import drop, exp, lane_max, lane_sum, load, maximum, splat, store, swap_pairs, within

# A span's fields: its first token, its new tokens, the tokens before them, its memory, and the places in that.
FIRST, COUNT, PAST, MEMORY, CAPACITY, SPAN = range(6)
_QUERIES = 4 * ROWS
_LEAD = 2048  # bytes of keys or values fetched ahead


def rounded(size: int) -> int:
    return -(-size // 64) * 64


@Kernel
def turn(
    part: int, scratch: Bytes, q: F32, k: F32, v: F32, in_row: int, queries: Floats, query_row: int, stored: Floats,
    spans: I64, layer: int, heads: int, size: int, angles: F32, splits: int,
) -> None:  # fmt: skip
    """Apply RoPE, scale the queries, and put the keys and values in their place. `stored` only gives their type."""
    span, split = spans + part // splits * SPAN, part % splits
    capacity, scale = span[CAPACITY], 1 / np.sqrt(size)
    keys = pointer(span[MEMORY], stored) + 2 * layer * heads * capacity * size
    for token in range(span[COUNT] * split // splits, span[COUNT] * (split + 1) // splits):
        row, place = span[FIRST] + token, span[PAST] + token
        for head in range(heads):
            start, key = row * in_row + head * size, keys + (head * capacity + place) * size
            for i in range(0, size, LANES):
                cos, sin = load(angles + 2 * place * size, i, size), load(angles + (2 * place + 1) * size, i, size)
                x, y = load(q + start, i, size), load(k + start, i, size)
                store((x * cos + swap_pairs(x) * sin) * scale, queries + (row * query_row + head * size), i, size)
                store(y * cos + swap_pairs(y) * sin, key, i, size)
                store(load(v + start, i, size), key + heads * capacity * size, i, size)


def attend_scratch(length: int, size: int) -> int:
    length, size = rounded(length) + 64, rounded(size)
    return LINE + 4 * (2 * length * size + _QUERIES * (2 * length + size + 1))


@Kernel
def attend(
    part: int, scratch: Bytes, block: int, pack_keys: int, pack_values: int, queries: Floats, query_row: int,
    out_address: int, spans: I64, layer: int, heads: int, size: int, stored_bytes: int, starts: I32, log_sums: F32,
    seed: int, threshold: int, kept: float,
) -> None:  # fmt: skip
    span, head = spans + part // heads * SPAN, part % heads
    first, count, past, pair = span[FIRST], span[COUNT], span[PAST], 4 // item_size(queries)
    length, key_bytes = past + count, size * stored_bytes
    keys = span[MEMORY] + (2 * layer * heads + head) * span[CAPACITY] * key_bytes
    padded, wide = (length + 63) // 64 * 64 + LANES, (size + 63) // 64 * 64

    ahead, key_panels = pointer(scratch, np.int64), pointer(scratch + LINE, np.float32)
    value_panels = key_panels + padded * wide
    scores = value_panels + padded * wide
    weights = pointer(scores + _QUERIES * padded, queries)
    mixed = scores + 2 * _QUERIES * padded
    totals = mixed + _QUERIES * wide
    key_size, value_size = wide // pair * COLUMNS, padded // pair * COLUMNS
    ahead[LINES_LEFT] = 0
    call(pack_keys, keys, 0, 0, key_bytes, 0, length, 0, size, key_panels, COLUMNS, key_size)
    values = keys + heads * span[CAPACITY] * key_bytes
    call(pack_values, values, 0, 0, key_bytes, 0, size, 0, length, value_panels, COLUMNS, value_size)

    for top in range(0, count, _QUERIES):
        rows, row = min(_QUERIES, count - top), first + top
        left, right = past + top, past + top + rows
        for i in range(rows):
            left = min(left, starts[row + i] if address(starts) else 0)
        left -= left % COLUMNS
        seen, q = right - left, queries + (row * query_row + head * size)
        panels, whole = key_panels + left // COLUMNS * key_size, (seen + COLUMNS - 1) // COLUMNS * COLUMNS
        call(block, by_rows(q, query_row), rows, (panels, key_size), size // pair, whole, (scores, 0, padded), ahead)
        for i in range(rows):
            line, end = scores + i * padded, past + top + i + 1 - left
            start = starts[row + i] - left if address(starts) else 0
            peaks, sums = splat(-np.inf), splat(0)
            for j in range(0, seen, LANES):
                peaks = maximum(peaks, within(load(line, j), j, start, end, -np.inf))
            highest = lane_max(peaks)
            for j in range(0, seen, LANES):
                weight = within(exp(load(line, j) - highest), j, start, end, 0)
                sums += weight
                if threshold:
                    weight = drop(weight, (part * count + top + i) * count + left + j, seed, threshold)
                store(weight, weights + i * padded, j)
            totals[i] = lane_sum(sums)
            if address(log_sums):
                log_sums[part * count + top + i] = highest + np.log(totals[i])
        panels, words = value_panels + left // pair * COLUMNS, (seen + pair - 1) // pair
        call(block, by_rows(weights, padded), rows, (panels, value_size), words, size, (mixed, 0, wide), ahead)
        for i in range(rows):
            out = pointer(out_address, queries) + ((row + i) * query_row + head * size)
            for j in range(0, size, LANES):
                store(load(mixed + i * wide, j) * (kept / totals[i]), out, j, size)


@Kernel
def attend_once(
    part: int, scratch: Bytes, queries: F32, out: F32, row_size: int, stored: Floats, spans: I64, layer: int,
    heads: int, size: int,
) -> None:  # fmt: skip
    """One query for each sequence. Packing would not pay, so the keys and then the values stream past once."""
    span, head = spans + part // heads * SPAN, part % heads
    length, scores, start = span[PAST] + 1, pointer(scratch, np.float32), span[FIRST] * row_size + head * size
    keys = pointer(span[MEMORY], stored) + (2 * layer * heads + head) * span[CAPACITY] * size
    values, q = keys + heads * span[CAPACITY] * size, queries + start
    highest = np.float32(-np.inf)
    for place in range(length):
        key, dot = keys + place * size, splat(0)
        for i in range(0, size, LANES):
            prefetch(address(key + i) + _LEAD, 3)
            dot += load(key, i, size) * load(q, i, size)
        scores[place] = lane_sum(dot)
        highest = max(highest, scores[place])
    sums = splat(0)
    for place in range(0, length, LANES):
        weight = within(exp(load(scores, place) - highest), place, 0, length, 0)
        store(weight, scores, place)
        sums += weight
    scale = 1 / lane_sum(sums)
    for i in range(0, size, 4 * LANES):
        a = b = c = d = splat(0)
        for place in range(length):
            value, share = values + place * size, splat(scores[place])
            for line in range(0, 4 * LANES * item_size(stored), LINE):
                prefetch(address(value + i) + line + _LEAD, 3)
            a += load(value, i, size) * share
            b += load(value, i + LANES, size) * share
            c += load(value, i + 2 * LANES, size) * share
            d += load(value, i + 3 * LANES, size) * share
        store(a * scale, out + start, i, size)
        store(b * scale, out + start, i + LANES, size)
        store(c * scale, out + start, i + 2 * LANES, size)
        store(d * scale, out + start, i + 3 * LANES, size)
