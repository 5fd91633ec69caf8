"""Where keys and values lie. Training keeps them as a cache does, so that it shares the kernels of inference."""

import math
import mmap
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gabctl.jit import inlined
from gabctl.ops.arguments import Cache, Continuations
from gabctl.ops.cpu.matmul.tile import TILES
from gabctl.ops.cpu.runtime.buffers import empty
from gabctl.ops.cpu.simd.pointers import FloatArray, Floats, I64Array, array_at, pointer


class KVLayout(NamedTuple):
    """One layer of a batch of sequences. Each one's memory is `[layer, keys or values, head, position, head_dim]`."""

    # A row for each sequence: its first token in the batch, its new tokens, the tokens before them,
    # the address of its memory, and the positions that there is room for.
    spans: I64Array
    element: Floats  # only its type is read
    layer: int
    heads: int
    head_dim: int


@inlined
def span_of(kv: KVLayout, sequence: int) -> tuple[int, int, int]:
    """A sequence's first token in the batch, its new tokens, and the tokens before them."""
    span = kv.spans[sequence]
    return span[0], span[1], span[2]


@inlined
def keys_and_values(kv: KVLayout, sequence: int, head: int) -> tuple[FloatArray, FloatArray]:
    """Both are `[position, head_dim]`, up to the sequence's last new token."""
    span = kv.spans[sequence]
    length, head_size = span[1] + span[2], span[4] * kv.head_dim
    keys = pointer(span[3], kv.element) + (2 * kv.layer * kv.heads + head) * head_size
    return array_at(keys, length, kv.head_dim), array_at(keys + kv.heads * head_size, length, kv.head_dim)


def temporary_layout(rows: int, length: int, heads: int, head_dim: int, dtype: np.dtype) -> KVLayout:
    """For rows of equal length that no cache keeps."""
    memory = empty(rows, 2 * heads * length * head_dim, dtype)
    spans = [(row * length, length, 0, memory[row].ctypes.data, length) for row in range(rows)]
    return KVLayout(np.array(spans), memory, 0, heads, head_dim)


def _memory(cache: Cache) -> np.ndarray:
    if cache.memory is None:
        shape, dtype = (cache.layers, 2, cache.kv_heads, cache.capacity, cache.head_dim), TILES[cache.precision].dtype
        # Mapped in small pages, so that a short sequence takes only the memory that it fills.
        cache.memory = np.ndarray(shape, dtype, mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE))
    return cache.memory


def cached_spans(sequences: Continuations) -> np.ndarray:
    spans, first = [], 0
    for cache, count in zip(sequences.caches, sequences.counts, strict=True):
        memory = _memory(cache)
        spans.append((first, count, cache.length, memory.ctypes.data, memory.shape[3]))
        first += count
    return np.array(spans)


def cached_layout(cache: Cache, spans: np.ndarray, layer: int) -> KVLayout:
    """For caches like this one."""
    return KVLayout(spans, np.empty(0, cache.memory.dtype), layer, cache.kv_heads, cache.head_dim)


def room(spans: np.ndarray) -> int:
    """The most positions that any of the sequences has room for."""
    return int(spans[:, 4].max())


def copy_cache(cache: Cache, length: int) -> Cache:
    copied = replace(cache, length=length, memory=None)
    _memory(copied)[:, :, :, :length] = _memory(cache)[:, :, :, :length]
    return copied
