"""Attention's backward kernel. It computes the scores again, a block at a time, from the saved log-sums."""

from typing import NamedTuple

import numpy as np

from gabctl.jit import inlined
from gabctl.ops.cpu.attention.kv_cache import KVLayout, keys_and_values, span_of
from gabctl.ops.cpu.attention.packed_rows import PackedRows, first_key, masked, rope_position, visible_keys
from gabctl.ops.cpu.attention.products import Routines, multiply, pack, pack_transposed, padded
from gabctl.ops.cpu.attention.rope import RopeTable, rotate
from gabctl.ops.cpu.matmul.block import Strips
from gabctl.ops.cpu.matmul.matrix import source_of
from gabctl.ops.cpu.matmul.packing import Panels, Region
from gabctl.ops.cpu.matmul.tile import COLUMNS, STRIP
from gabctl.ops.cpu.runtime.kernel import Kernel, Task, ceil_div
from gabctl.ops.cpu.simd.pointers import F32, F32Array, FloatArray, array_at, call, pointer, window
from gabctl.ops.cpu.simd.processor import LANES
from gabctl.ops.cpu.simd.vector import DropoutMask, drop, exp, lane_sum, load, splat, store

_QUERIES = 64
_KEYS = 192  # whole panels and whole strips


class Gradients(NamedTuple):
    """Those of q, k and v as they were before RoPE."""

    q: FloatArray
    k: FloatArray
    v: FloatArray


def attend_back_scratch(length: int, head_dim: int) -> int:
    return 4 * (padded(head_dim) * (5 * padded(length) + 4 * _QUERIES) + (5 * _KEYS + 1) * _QUERIES)


@inlined
def _add_transposed(routines: Routines, a: FloatArray, b: Panels, out: F32Array, memory: F32) -> None:
    """out += a.T @ b, for a block of scores a, which is transposed in `memory`."""
    stride = _QUERIES // routines.per_word * STRIP
    call(routines.pack, source_of(a), Region(0, a.rows, 0, a.columns), Panels(memory, STRIP, stride))
    words = ceil_div(a.rows, routines.per_word)
    call(routines.multiply_block, Strips(memory, stride, 1, STRIP), b, words, out, out.data, 0)


@Kernel
def attend_back(
    task: Task, routines: Routines, queries: FloatArray, kv: KVLayout, packed: PackedRows, mask: DropoutMask,
    out: FloatArray, log_sums: F32, dout: F32Array, rope: RopeTable, scale: float, gradients: Gradients,
) -> None:  # fmt: skip
    """From the gradient of `attend`'s output, those of its inputs. A task is one KV head of one sequence."""
    size, wide = kv.head_dim, padded(kv.head_dim)
    (sequence, kv_head), group = divmod(task.number, kv.heads), queries.columns // size // kv.heads
    first, length, _ = span_of(kv, sequence)
    keys, values = keys_and_values(kv, sequence, kv_head)

    # Scratch for the whole head: the gradients of its keys and values, and both packed.
    dk = array_at(pointer(task.scratch, np.float32), padded(length), wide)
    dv = array_at(dk[dk.rows], dk.rows, wide)
    keys_t, values_t = pack_transposed(routines, keys, dv[dk.rows]), pack_transposed(routines, values, dv[2 * dk.rows])
    key_panels = pack(routines, keys, dv[3 * dk.rows])
    # For a block of queries: their gradient, the output's in the working precision, and room to pack that and them.
    dq = array_at(dv[4 * dk.rows], _QUERIES, wide)
    dmixed = array_at(pointer(dq[_QUERIES], queries), _QUERIES, wide)
    # For a block of scores: they and the weights' gradient, then in the working precision the weights and the scores'.
    scores = array_at(dq[4 * _QUERIES], _QUERIES, _KEYS)
    dweights = array_at(scores[_QUERIES], _QUERIES, _KEYS)
    weights = array_at(pointer(scores[2 * _QUERIES], queries), _QUERIES, _KEYS)
    dscores = array_at(pointer(scores[3 * _QUERIES], queries), _QUERIES, _KEYS)
    strips, means = scores[4 * _QUERIES], scores[5 * _QUERIES]
    for i in range(0, 2 * dk.rows * wide, LANES):
        store(0, dk.data, i)

    blocks = ceil_div(length, _QUERIES)
    for block in range(group * blocks):  # of queries, from each head that shares these keys
        member, top = block // blocks, block % blocks * _QUERIES
        head = kv_head * group + member
        rows, row, lowest = min(_QUERIES, length - top), first + top, top
        for i in range(rows):
            lowest, dot = min(lowest, first_key(packed, row + i)), splat(0)
            for j in range(0, size, LANES):
                store(load(dout[row + i] + head * size, j, size), dmixed[i], j)
                dot += load(dmixed[i], j) * load(out[row + i] + head * size, j, size)  # rounded, as the products get it
                store(0, dq[i], j)
            means[i] = lane_sum(dot)  # of the weights' gradient under the weights, which softmax subtracts
        q, dm = window(queries, row, rows, head * size, size), window(dmixed, 0, rows, 0, size)
        query_panels, dmixed_panels = pack(routines, q, dq[2 * _QUERIES]), pack(routines, dm, dq[3 * _QUERIES])

        for left in range(lowest - lowest % COLUMNS, top + rows, _KEYS):
            seen = min(_KEYS, top + rows - left)
            multiply(routines, q, keys_t, 0, left, window(scores, 0, rows, 0, seen), False)
            multiply(routines, dm, values_t, 0, left, window(dweights, 0, rows, 0, seen), False)
            for i in range(rows):
                query = (task.number * group + member) * length + top + i
                visible = visible_keys(packed, row + i, top + i, left)
                log_sum, mean = log_sums[query], means[i]
                for j in range(0, seen, LANES):
                    weight, d = exp(load(scores[i], j) - log_sum), load(dweights[i], j)
                    used = weight
                    if mask.threshold:
                        factor = drop(splat(mask.scale), query * length + left + j, mask)
                        used, d = weight * factor, d * factor
                    store(masked(used, j, visible, 0), weights[i], j)
                    store(masked(weight * (d - mean), j, visible, 0), dscores[i], j)
            w, ds = window(weights, 0, rows, 0, seen), window(dscores, 0, rows, 0, seen)
            multiply(routines, ds, key_panels, left, 0, window(dq, 0, rows, 0, size), True)
            _add_transposed(routines, w, dmixed_panels, window(dv, left, seen, 0, size), strips)
            _add_transposed(routines, ds, query_panels, window(dk, left, seen, 0, size), strips)

        for i in range(rows):
            position = rope_position(packed, row + i, top + i)
            rotate(dq[i], gradients.q[row + i] + head * size, rope, position, scale, back=True)

    for index in range(length):
        position = rope_position(packed, first + index, index)
        rotate(dk[index], gradients.k[first + index] + kv_head * size, rope, position, 1.0, back=True)
        for j in range(0, size, LANES):
            store(load(dv[index], j), gradients.v[first + index] + kv_head * size, j, size)
