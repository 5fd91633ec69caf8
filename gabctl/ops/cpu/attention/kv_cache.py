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

_FIRST_ROOM = 2048  # positions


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


def _reserve(cache: Cache, positions: int) -> np.ndarray:
    """A cache's memory, with room for so many positions. It doubles as needed, whatever the model's context."""
    old = cache.memory
    if old is None or old.shape[3] < positions:
        room = max(min(_FIRST_ROOM, cache.capacity), 1 << (positions - 1).bit_length())
        shape, dtype = (cache.layers, 2, cache.kv_heads, room, cache.head_dim), TILES[cache.precision].dtype
        # Mapped in small pages, so that a short sequence takes only the memory that it fills.
        cache.memory = np.ndarray(shape, dtype, mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE))
        if old is not None:
            cache.memory[:, :, :, : cache.length] = old[:, :, :, : cache.length]
    return cache.memory


def cached_spans(sequences: Continuations) -> np.ndarray:
    """`KVLayout.spans`, after making room for the new tokens."""
    spans, first = [], 0
    for cache, count in zip(sequences.caches, sequences.counts, strict=True):
        memory = _reserve(cache, cache.length + count)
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
    _reserve(copied, length)[:, :, :, :length] = _reserve(cache, length)[:, :, :, :length]
    return copied
