"""Attention's backward kernel. It computes the scores again, a block at a time, from the saved log-sums."""

import numpy as np

from gabctl import jit
from gabctl.ops.cpu.heads import rounded
from gabctl.ops.cpu.launch import Kernel
from gabctl.ops.cpu.primitives import F32, I32, Bytes, Floats, address, call, item_size, pointer
from gabctl.ops.cpu.processor import COLUMNS, LANES, LINE, STRIP
from gabctl.ops.cpu.tile import LINES_LEFT, by_rows
from gabctl.ops.cpu.vector import drop, exp, lane_sum, load, splat, store, swap_pairs, within

_QUERIES = 64
_KEYS = 192  # whole panels and whole strips
_BLOCK = _QUERIES * _KEYS


def attend_back_scratch(length: int, size: int) -> int:
    return LINE + 4 * (rounded(size) * (5 * rounded(length) + 4 * _QUERIES) + 5 * _BLOCK + _QUERIES)


@jit.compiled(no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _turn_back(gradient: F32, angles: F32, out: Floats, size: int, scale: float) -> None:
    for i in range(0, size, LANES):
        d = load(gradient, i, size) * scale
        store(d * load(angles, i, size) - swap_pairs(d) * load(angles + size, i, size), out, i, size)


@Kernel
def attend_back(
    part: int, scratch: Bytes, block: int, pack_columns: int, pack_rows: int, queries: Floats, row_size: int,
    mixed_address: int, stored_address: int, dmixed: F32, dmixed_row: int, dq_address: int, dk_address: int,
    dv_address: int, length: int, heads: int, size: int, starts: I32, log_sums: F32, angles: F32,
    seed: int, threshold: int, kept: float,
) -> None:  # fmt: skip
    sequence, head = divmod(part, heads)
    item = item_size(queries)
    pair, key_bytes, origin = 4 // item, size * item, sequence * length * row_size + head * size
    keys = stored_address + (2 * sequence * heads + head) * length * key_bytes
    values = keys + heads * length * key_bytes
    padded, wide = (length + 63) // 64 * 64, (size + 63) // 64 * 64

    # For the whole head: keys and values packed for scoring, keys packed for mixing, and their gradients.
    ahead, key_columns = pointer(scratch, np.int64), pointer(scratch + LINE, np.float32)
    whole = padded * wide
    value_columns, key_rows = key_columns + whole, key_columns + 2 * whole
    dk, dv = key_columns + 3 * whole, key_columns + 4 * whole
    # For a block of queries: the output's gradient, that and the queries packed, and the queries' gradient.
    some, dq = _QUERIES * wide, dv + whole
    dout, dout_rows, query_rows = pointer(dq + some, queries), dq + 2 * some, dq + 3 * some
    # For a block of scores: they and their gradient, both again in the working precision, and one of those transposed.
    scores = dq + 4 * some
    dweights, strips, dots = scores + _BLOCK, scores + 4 * _BLOCK, scores + 5 * _BLOCK
    weights, dscores = pointer(scores + 2 * _BLOCK, queries), pointer(scores + 3 * _BLOCK, queries)
    column_size, row_panel, block_panel = wide // pair * COLUMNS, padded // pair * COLUMNS, _QUERIES // pair * COLUMNS
    strip_size = _QUERIES // pair * STRIP
    transposed = strips, strip_size, 1, STRIP

    ahead[LINES_LEFT] = 0
    call(pack_columns, keys, 0, 0, key_bytes, 0, length, 0, size, key_columns, COLUMNS, column_size)
    call(pack_columns, values, 0, 0, key_bytes, 0, length, 0, size, value_columns, COLUMNS, column_size)
    call(pack_rows, keys, 0, 0, key_bytes, 0, size, 0, length, key_rows, COLUMNS, row_panel)
    for i in range(0, 2 * whole, LANES):
        store(0, dk, i)

    for top in range(0, length, _QUERIES):
        rows, row, q = min(_QUERIES, length - top), sequence * length + top, queries + (origin + top * row_size)
        lowest, depth = top, (rows + pair - 1) // pair
        for i in range(rows):
            lowest = min(lowest, starts[row + i] if address(starts) else 0)
            dot = splat(0)
            for j in range(0, size, LANES):
                d = load(dmixed + ((row + i) * dmixed_row + head * size), j, size)
                dot += d * load(pointer(mixed_address, queries) + (origin + (top + i) * row_size), j, size)
                store(d, dout + i * wide, j)
                store(0, dq + i * wide, j)
            dots[i] = lane_sum(dot)
        call(pack_rows, address(dout), 0, 0, wide * item, 0, size, 0, rows, dout_rows, COLUMNS, block_panel)
        call(pack_rows, address(q), 0, 0, row_size * item, 0, size, 0, rows, query_rows, COLUMNS, block_panel)

        for left in range(lowest - lowest % COLUMNS, top + rows, _KEYS):
            seen, skip = min(_KEYS, top + rows - left), left // COLUMNS * column_size
            shape = column_size, size // pair, seen
            call(block, by_rows(q, row_size), rows, key_columns + skip, shape, (scores, 0, _KEYS), ahead)
            call(block, by_rows(dout, wide), rows, value_columns + skip, shape, (dweights, 0, _KEYS), ahead)
            for i in range(rows):
                start, end = (starts[row + i] if address(starts) else 0) - left, top + i + 1 - left
                log_sum, mean, line = log_sums[part * length + top + i], dots[i], i * _KEYS
                for j in range(0, seen, LANES):
                    weight, d = exp(load(scores, line + j) - log_sum), load(dweights, line + j)
                    used = weight
                    if threshold:
                        factor = drop(splat(kept), (part * length + top + i) * length + left + j, seed, threshold)
                        used, d = weight * factor, d * factor
                    store(within(used, j, start, end, 0), weights, line + j)
                    store(within(weight * (d - mean), j, start, end, 0), dscores, line + j)
            panels, words = key_rows + left // pair * COLUMNS, (seen + pair - 1) // pair
            call(block, by_rows(dscores, _KEYS), rows, (panels, row_panel), words, size, (dq, dq, wide), ahead)
            for source, panels, side in (weights, dout_rows, dv), (dscores, query_rows, dk):
                total = side + left * wide
                call(pack_rows, address(source), 0, 0, _KEYS * item, 0, seen, 0, rows, strips, STRIP, strip_size)
                call(block, transposed, seen, (panels, block_panel), depth, size, (total, total, wide), ahead)

        for i in range(rows):
            out = pointer(dq_address, queries) + (origin + (top + i) * row_size)
            _turn_back(dq + i * wide, angles + 2 * (top + i) * size, out, size, 1 / np.sqrt(size))

    for place in range(length):
        offset = origin + place * row_size
        _turn_back(dk + place * wide, angles + 2 * place * size, pointer(dk_address, queries) + offset, size, 1.0)
        for j in range(0, size, LANES):
            store(load(dv + place * wide, j), pointer(dv_address, queries) + offset, j, size)
