"""Rows that hold several conversations: which keys each token sees, and its position."""

from typing import Any, NamedTuple

import numpy as np

from gabctl.jit import inlined
from gabctl.ops.arguments import Rows, Sequences
from gabctl.ops.cpu.runtime.autodiff import memory_of
from gabctl.ops.cpu.simd.pointers import I32
from gabctl.ops.cpu.simd.vector import within


class PackedRows(NamedTuple):
    """As in `Rows`, for each token of the batch. Any may be null."""

    starts: I32
    shared: I32
    holes: I32


def packed_rows(sequences: Sequences) -> PackedRows:
    arrays = (sequences.starts, sequences.shared, sequences.holes) if isinstance(sequences, Rows) else (None,) * 3
    return PackedRows(*(None if array is None else memory_of(array).astype(np.int32, copy=False) for array in arrays))


@inlined
def _hole(packed: PackedRows, token: int) -> tuple[int, int]:
    return packed.holes[2 * token] if packed.holes else 0, packed.holes[2 * token + 1] if packed.holes else 0


@inlined
def rope_position(packed: PackedRows, token: int, index: int) -> int:
    """The position of the batch's `token`, which is at `index` in its row."""
    opens, closes = _hole(packed, token)
    return (packed.shared[token] + index - packed.starts[token] if packed.shared else index) - (closes - opens)


@inlined
def visible_keys(packed: PackedRows, token: int, index: int, left: int) -> tuple[int, int, int, int, int]:
    """The token sees the keys below the first number and those from the second to the third, counted from `left`.

    The last two bound a hole in the latter.
    """
    shared, start = packed.shared[token] if packed.shared else 0, packed.starts[token] if packed.starts else 0
    opens, closes = _hole(packed, token)
    return shared - left, start - left, index + 1 - left, opens - left, closes - left


@inlined
def first_key(packed: PackedRows, token: int) -> int:
    shared, start, _, _, _ = visible_keys(packed, token, 0, 0)
    return 0 if shared else start


@inlined
def masked(scores: Any, key: int, visible: tuple[int, int, int, int, int], other: float) -> Any:
    """A vector for the keys from `key` on, with `other` in the lanes that are not among the `visible_keys`."""
    shared, start, end, opens, closes = visible
    if key < closes:
        scores = within(scores, key, 0, opens, within(scores, key, closes, end, other))
    if key < shared:
        return within(scores, key, start, end, within(scores, key, 0, shared, other))
    return within(scores, key, start, end, other)
