"""How a GPU keeps cached keys and values: sequences that decode together are the rows of one array.

A decode step is then the same few operations for any number of sequences, and has fixed shapes, so it can be compiled.
"""

from collections.abc import Sequence
from statistics import mode
from typing import NamedTuple
from weakref import WeakSet

import mlx.core as mx

from gabctl.ops.arguments import Cache

# By layer, its keys and its values, each `[sequences, kv_heads, positions, head_dim]`.
type Layers = list[list[mx.array]]


def _rounded(positions: int) -> int:
    """Up to a multiple of 256, or of about a quarter if that is more, so that a GPU meets few distinct shapes."""
    return positions + -positions % max(256, 1 << positions.bit_length() >> 3)


def _resized(array: mx.array, positions: int) -> mx.array:
    missing = positions - array.shape[2]
    return mx.pad(array, [(0, 0), (0, 0), (0, missing), (0, 0)]) if missing > 0 else array[:, :, :positions]


class Row(NamedTuple):
    """What `Cache.memory` holds."""

    stack: Stack
    number: int


class Stack:
    def __init__(self, caches: Sequence[Cache], dtype: mx.Dtype) -> None:
        """Copy what these caches hold, and become their memory. Spare rows leave few sizes to compile for."""
        self.used, self.members = len(caches), WeakSet(caches)
        self.rows = self.used + -self.used % max(1, 1 << (self.used - 1).bit_length() >> 2)
        first, positions = caches[0], _rounded(max(cache.length for cache in caches) + 1)
        held = {row: cache.memory for row, cache in enumerate(caches) if cache.memory}
        # Most were together before, and are gathered at once. Only the others cost operations of their own.
        common = mode(stack for stack, _ in held.values()) if held else None
        kept = {row: number for row, (stack, number) in held.items() if stack is common}
        numbers = mx.array([kept.get(row, 0) for row in range(self.rows)])

        def gathered(layer: int, side: int) -> mx.array:
            if common is None:
                return mx.zeros((self.rows, first.kv_heads, positions, first.head_dim), dtype)
            array = _resized(common.layers[layer][side], positions)[numbers]
            for row, (stack, number) in held.items():
                if stack is not common:
                    array[row : row + 1] = _resized(stack.layers[layer][side][number : number + 1], positions)
            return array

        self.layers: Layers = [[gathered(layer, side) for side in range(2)] for layer in range(first.layers)]
        for row, cache in enumerate(caches):
            cache.memory = Row(self, row)

    def reserve(self, positions: int) -> None:
        if positions > self.layers[0][0].shape[2]:
            self.layers = [[_resized(side, _rounded(positions)) for side in sides] for sides in self.layers]


def stack_of(caches: Sequence[Cache], dtype: mx.Dtype) -> Stack:
    """The stack of exactly these caches in this order. It is made anew only when a sequence has joined or left."""
    first = caches[0].memory and caches[0].memory.stack
    if first and [cache.memory for cache in caches] == [(first, row) for row in range(first.used)]:
        return first
    left_behind = {other for cache in caches if cache.memory for other in cache.memory.stack.members} - set(caches)
    # Each gets arrays of its own, now, or an idle sequence would keep a whole old stack alive.
    mx.async_eval([Stack([cache], dtype).layers for cache in left_behind])
    return Stack(caches, dtype)
