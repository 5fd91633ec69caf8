"""Attention for one query a span. Packing would not pay, so the keys and then the values stream past once.

A task is one part of the positions of one KV head, for all the query heads that share it. Memory gives more to
several streams than to one, so the part's four quarters are read side by side, a quad of positions at a time.
A float32 cache is the reference, and sums its positions in one part and in order.
"""

from functools import cache
from itertools import batched, product
from typing import Any

import numpy as np
from numba.core import cgutils

from gabctl.jit import inlined
from gabctl.ops.cpu.attention.kv_cache import KVLayout, keys_and_values, room
from gabctl.ops.cpu.attention.products import padded
from gabctl.ops.cpu.runtime.buffers import empty
from gabctl.ops.cpu.runtime.kernel import Kernel, Task, ceil_div, row_tasks, share
from gabctl.ops.cpu.simd.codegen import FLOATS, INT64, Code, primitive
from gabctl.ops.cpu.simd.pointers import F32, F32Array, address, array_at, item_size, pointer, prefetch, window
from gabctl.ops.cpu.simd.processor import LANES, LINE, REGISTERS
from gabctl.ops.cpu.simd.vector import emit_load, exp, fma, lane_max, lane_sum, load, maximum, splat, store, within

_HEADS = REGISTERS // 5  # that work together, with four sums each
_BLOCK = 8  # quads: their values stay in the first-level cache until every head has used them
_SHORT = 256  # positions whose streams would end before they gathered speed, so that all are fetched at once
_LEAD = 1024  # bytes by which fetching runs ahead in each stream


def _quad(code: Code, rows: Any, quarter: Any, quad: Any) -> list[Any]:
    """Four rows: one from each quarter, or neighbours once the quarters are used up. The last row fills any gap."""
    spread, last = code.icmp_signed("<", quad, quarter), code.sub(rows.rows, INT64(1))
    first, apart = code.select(spread, quad, code.mul(quad, INT64(4))), code.select(spread, quarter, INT64(1))
    numbers = (code.smaller(code.add(first, code.mul(apart, INT64(index))), last) for index in range(4))
    return [code.at(rows.data, code.mul(number, rows.stride)) for number in numbers]


def _read(code: Code, row: Any, channel: int, size: int, fetch: bool) -> Any:
    item = code.kinds[0].dtype.bitwidth // 8
    if fetch and channel * item % LINE == 0:
        code.prefetch(code.at(row, channel + _LEAD // item), 3)
    return emit_load(code, row, INT64(channel), INT64(size))


@primitive()
def _score(code: Code, keys: Any, _size: Any, _group: Any, quarter: Any, quad: Any, queries: Any, scores: Any) -> None:
    """Each head's four scores for a quad."""
    size, group = (kind.literal_value for kind in code.kinds[1:3])
    rows = _quad(code, keys, quarter, quad)
    for heads in batched(range(group), _HEADS, strict=False):
        dots = {head: [FLOATS(0.0)] * 4 for head in heads}
        for channel, (index, row) in product(range(0, size, LANES), enumerate(rows)):
            key = _read(code, row, channel, size, fetch=0 in heads)
            for head in heads:
                query = code.get_some(code.at(queries, head * size + channel), FLOATS, INT64(size - channel))
                dots[head][index] = code.opaque(fma(code, key, query, dots[head][index]))
        for head in heads:
            sums = code.concatenate(dots[head])
            while half := sums.type.count // 8:
                halves = ([lane for lane in range(8 * half) if lane & half == side] for side in (0, half))
                sums = code.fadd(*(code.shuffle(sums, sums, lanes) for lanes in halves))
            start = code.add(code.mul(scores.stride, INT64(head)), code.mul(quad, INT64(4)))
            code.put(code.at(scores.data, start), sums)


@primitive()
def _mix(
    code: Code, values: Any, _size: Any, _group: Any, quarter: Any, first: Any, end: Any, weights: Any, out: Any
) -> None:
    """Add the weighted values of a range of quads to each head's row of `out`."""
    size, group = (kind.literal_value for kind in code.kinds[1:3])
    head_batches = batched(range(group), _HEADS, strict=False)
    for heads, channels in product(head_batches, batched(range(0, size, LANES), 4, strict=False)):
        places = {
            (head, channel): code.at(out.data, code.add(code.mul(out.stride, INT64(head)), INT64(channel)))
            for head, channel in product(heads, channels)
        }
        sums = {cell: cgutils.alloca_once(code, FLOATS) for cell in places}
        for cell, place in places.items():
            code.store(code.get(place, FLOATS), sums[cell])
        with cgutils.for_range(code, end, start=first) as loop:
            own = code.at(weights.data, code.mul(loop.index, INT64(4)))
            for index, row in enumerate(_quad(code, values, quarter, loop.index)):
                offsets = (code.add(code.mul(weights.stride, INT64(head)), INT64(index)) for head in heads)
                factors = [code.splat(code.load(code.at(own, offset))) for offset in offsets]
                for channel in channels:
                    value = _read(code, row, channel, size, fetch=0 in heads)
                    for head, factor in zip(heads, factors, strict=True):
                        total = fma(code, value, factor, code.load(sums[head, channel]))
                        code.store(code.opaque(total), sums[head, channel])
        for cell, place in places.items():
            code.put(place, code.load(sums[cell]))


@inlined
def _exponentiate(scores: F32, length: int) -> tuple[float, float]:
    """Turn scores into softmax's numerators. Returns the highest score and the denominator."""
    peaks, sums = splat(-np.inf), splat(0)
    for i in range(0, length, LANES):
        peaks = maximum(peaks, within(load(scores, i), i, 0, length, -np.inf))
    highest = lane_max(peaks)
    for i in range(0, length, LANES):
        weight = within(exp(load(scores, i) - highest), i, 0, length, 0)
        store(weight, scores, i)
        sums += weight
    return highest, lane_sum(sums)


@cache
def _attend_part(size: int, group: int) -> Kernel:
    wide = padded(size)

    def attend_part(task: Task, queries: F32Array, kv: KVLayout, parts: int, partial: F32Array) -> None:
        """`partial` has a row for each span, head and part: the weighted values, the highest score, the denominator."""
        piece, span = divmod(task.number, queries.rows)  # spans of one sequence follow each other, and share its keys
        kv_head, part = divmod(piece, parts)
        keys, values = keys_and_values(kv, span, kv_head)
        top = keys.rows * part // parts
        length = keys.rows * (part + 1) // parts - top
        keys, values = window(keys, top, length, 0, size), window(values, top, length, 0, size)
        quads, quarter = ceil_div(length, 4), length // 4 if parts > 1 else 0
        scores = array_at(pointer(task.scratch, np.float32), group, padded(length) + LANES)
        out = array_at(partial[(span * kv.heads + kv_head) * group * parts + part], group, size, parts * partial.stride)
        if length <= _SHORT:
            for offset in range(0, length * size * item_size(keys), LINE):
                prefetch(address(keys.data) + offset, 2)
                prefetch(address(values.data) + offset, 2)
        for quad in range(quads):
            _score(keys, size, group, quarter, quad, queries[span] + kv_head * group * size, scores)
        for head in range(group):
            out[head][wide], out[head][wide + 1] = _exponentiate(scores[head], length)
            for i in range(0, size, LANES):
                store(0, out[head], i)
        for quad in range(0, quads, _BLOCK):
            _mix(values, size, group, quarter, quad, min(quad + _BLOCK, quads), scores, out)

    return Kernel(attend_part)


@Kernel
def _join_parts(task: Task, partial: F32Array, parts: int, size: int, out: F32Array) -> None:
    wide, heads = padded(size), out.columns // size
    for index in share(task, out.rows * heads):
        rows, highest, denominator = window(partial, index * parts, parts, 0, size), np.float32(-np.inf), 0.0
        for part in range(parts):
            highest = max(highest, rows[part][wide])
        for part in range(parts):
            rows[part][wide] = np.exp(rows[part][wide] - highest)
            denominator += rows[part][wide] * rows[part][wide + 1]
        for i in range(0, size, LANES):
            total = splat(0)
            for part in range(parts):
                total += load(rows[part], i) * rows[part][wide]
            store(total * (1 / denominator), out[index // heads] + index % heads * size, i, size)


def attend_once(queries: np.ndarray, kv: KVLayout, out: np.ndarray) -> None:
    """out = softmax(queries @ keys.T) @ values, where each row has a span of its own."""
    size, parts = kv.head_dim, 1 if kv.element.dtype == np.float32 else 2
    heads = queries.shape[1] // size
    group, partial = heads // kv.heads, empty(len(queries) * heads * parts, padded(size) + 2)
    scratch = 4 * group * (padded(room(kv.spans)) + LANES)
    kernel = _attend_part(size, group)
    kernel(len(queries) * kv.heads * parts, queries=queries, kv=kv, parts=parts, partial=partial, scratch=scratch)
    _join_parts(row_tasks(out), partial=partial, parts=parts, size=size, out=out)
