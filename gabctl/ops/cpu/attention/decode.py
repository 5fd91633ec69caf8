"""Attention for one query a span. Packing would not pay, so the keys and then the values stream past once.

A task is one part of the positions of one KV head, for all the query heads that share it. Memory gives more to
several streams than to one, so the part's four quarters are read side by side, a quad of positions at a time.
A float32 cache is the reference, and sums its positions in one part and in order.
"""

from functools import cache, reduce
from itertools import batched, product
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from gabctl.jit import inlined
from gabctl.ops.cpu.attention.kv_cache import KVLayout, keys_and_values, room
from gabctl.ops.cpu.attention.products import padded
from gabctl.ops.cpu.runtime.buffers import empty
from gabctl.ops.cpu.runtime.kernel import Kernel, Task, ceil_div, row_tasks, share
from gabctl.ops.cpu.simd.codegen import FLOAT, FLOATS, INT64, INTS, Code, primitive
from gabctl.ops.cpu.simd.pointers import F32, F32Array, address, array_at, item_size, pointer, prefetch, window
from gabctl.ops.cpu.simd.processor import LANES, LINE, REGISTERS
from gabctl.ops.cpu.simd.vector import exp, fma, lane_max, lane_sum, load, maximum, splat, store, within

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


def _step(code: Code) -> int:
    """The channels in one load. Widening bf16 is cheapest if it parts the even channels from the odd ones."""
    return LANES * 32 // code.kinds[0].dtype.bitwidth


def _places(code: Code, size: int) -> range:
    """Where each vector of a head starts, once it is in the order of `_read`."""
    return range(0, ceil_div(size, _step(code)) * _step(code), LANES)


def _read(code: Code, row: Any, place: int, size: int, fetch: bool) -> Any:
    item, channel = code.kinds[0].dtype.bitwidth // 8, place - place % _step(code)
    if fetch and place * item % LINE == 0:
        code.prefetch(code.at(row, place + _LEAD // item), 3)
    words = code.get_some(code.at(row, channel), INTS, INT64((size - channel) * item // 4))
    if item == 2:
        words = code.shl(words, INTS(16)) if place == channel else code.and_(words, INTS(0xFFFF0000))
    return code.bitcast(words, FLOATS)


@primitive()
def _reorder(code: Code, _cache: Any, _size: Any, _back: Any, source: Any, out: Any) -> None:
    """Copy a head into the order of `_read`, with zeros to fill its last load, or back."""
    (size, back), step = (kind.literal_value for kind in code.kinds[1:3]), _step(code)
    order = sorted(range(step), key=lambda channel: channel % (step // LANES))
    for first in range(0, size, step):
        values = code.get_some(
            code.at(source, first), ir.VectorType(FLOAT, step), INT64(step if back else size - first)
        )
        code.put(code.at(out, first), code.shuffle(values, values, [*map(order.index, range(step))] if back else order))


def _four_sums(code: Code, vectors: list[Any]) -> Any:
    """The sum of each vector. Shuffles within 128 bits are the cheapest, but float32 adds distant lanes first."""
    if _step(code) > LANES:
        while len(vectors) > 1:
            sides = [
                [start + lane for start in range(0, LANES, 4) for lane in (i, i + 2, i + LANES, i + LANES + 2)]
                for i in (0, 1)
            ]
            pairs = batched(vectors, 2, strict=True)
            vectors = [code.fadd(*(code.opaque(code.shuffle(*pair, lanes)) for lanes in sides)) for pair in pairs]
        return reduce(code.fadd, (code.shuffle(vectors[0], vectors[0], [*range(i, i + 4)]) for i in range(0, LANES, 4)))
    sums = code.concatenate(vectors)
    while half := sums.type.count // 8:
        halves = ([lane for lane in range(8 * half) if lane & half == side] for side in (0, half))
        sums = code.fadd(*(code.shuffle(sums, sums, lanes) for lanes in halves))
    return sums


@primitive()
def _score(code: Code, keys: Any, _size: Any, _group: Any, quarter: Any, quad: Any, queries: Any, scores: Any) -> None:
    """Each head's four scores for a quad."""
    size, group = (kind.literal_value for kind in code.kinds[1:3])
    rows = _quad(code, keys, quarter, quad)
    for heads in batched(range(group), _HEADS, strict=False):
        dots = {head: [FLOATS(0.0)] * 4 for head in heads}
        for place in _places(code, size):
            own = {head: code.get(code.at(queries, head * padded(size) + place), FLOATS) for head in heads}
            for index, row in enumerate(rows):
                key = _read(code, row, place, size, fetch=0 in heads)
                for head in heads:
                    dots[head][index] = code.opaque(fma(code, key, own[head], dots[head][index]))
        for head in heads:
            start = code.add(code.mul(scores.stride, INT64(head)), code.mul(quad, INT64(4)))
            code.put(code.at(scores.data, start), _four_sums(code, dots[head]))


@primitive()
def _mix(
    code: Code, values: Any, _size: Any, _group: Any, quarter: Any, first: Any, end: Any, weights: Any, out: Any
) -> None:
    """Add the weighted values of a range of quads to each head's row of `out`."""
    size, group = (kind.literal_value for kind in code.kinds[1:3])
    head_batches = batched(range(group), _HEADS, strict=False)
    for heads, channels in product(head_batches, batched(_places(code, size), 4, strict=False)):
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
        own = array_at(pointer(task.scratch, np.float32), group, wide)
        scores = array_at(own[group], group, padded(length) + LANES)
        out = array_at(partial[(span * kv.heads + kv_head) * group * parts + part], group, size, parts * partial.stride)
        if length <= _SHORT:
            for offset in range(0, length * size * item_size(keys), LINE):
                prefetch(address(keys.data) + offset, 2)
                prefetch(address(values.data) + offset, 2)
        for head in range(group):
            _reorder(keys, size, False, queries[span] + (kv_head * group + head) * size, own[head])
        for quad in range(quads):
            _score(keys, size, group, quarter, quad, own.data, scores)
        for head in range(group):
            out[head][wide], out[head][wide + 1] = _exponentiate(scores[head], length)
            for i in range(0, wide, LANES):
                store(0, out[head], i)
        for quad in range(0, quads, _BLOCK):
            _mix(values, size, group, quarter, quad, min(quad + _BLOCK, quads), scores, out)
        for head in range(group):
            _reorder(keys, size, True, out[head], out[head])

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
    scratch = 4 * group * (padded(size) + padded(room(kv.spans)) + LANES)
    kernel = _attend_part(size, group)
    kernel(len(queries) * kv.heads * parts, queries=queries, kv=kv, parts=parts, partial=partial, scratch=scratch)
    _join_parts(row_tasks(out), partial=partial, parts=parts, size=size, out=out)
