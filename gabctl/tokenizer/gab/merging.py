"""Applying a vocabulary's merges to one piece. Like `split`, this runs compiled or as it is."""

import random
from typing import Any, NamedTuple

import numpy as np

from gabctl.tokenizer.gab.splitting import unsigned

ID_BITS = 20
MOST_IDS = (1 << ID_BITS) - 1  # also the id that stands for no merge
LONGEST_PIECE = 24 << 20  # merging takes 24 bytes of memory for each of a piece's
_EMPTY = 1 << 62
_POSITION_BITS = 32
_NO_MERGE = MOST_IDS << _POSITION_BITS


class Merges(NamedTuple):
    """The tables that `merge` reads."""

    slots: Any  # a cuckoo hash table of (left, right, merged) in one integer, so that a lookup needs no branch
    mask: int
    salts: tuple[int, int]
    byte_ids: Any


def homes(merges: Merges, pair: Any) -> tuple[Any, Any]:
    """The two slots that a pair can be in. Only the products' lowest 64 bits count, so they may wrap around."""
    return pair * merges.salts[0] >> 36 & merges.mask, pair * merges.salts[1] >> 36 & merges.mask


def _settle(merges: Merges, entries: np.ndarray) -> bool:
    """Put all entries in at once; those that lose their slot try their other one. False if some go round in circles."""
    places = homes(merges, entries >> ID_BITS)[0]
    for _ in range(500):
        evicted = merges.slots[places]
        merges.slots[places] = entries
        entries = np.where(merges.slots[places] == entries, evicted, entries)
        entries, places = entries[entries != _EMPTY], places[entries != _EMPTY]
        if not len(entries):
            return True
        places ^= np.bitwise_xor(*homes(merges, entries >> ID_BITS))
    return False


def make_merges(pairs: np.ndarray, byte_ids: np.ndarray) -> Merges:
    distinct, firsts = np.unique(pairs[:, 0] << ID_BITS | pairs[:, 1], return_index=True)
    size, chance = 1 << (3 * len(distinct)).bit_length(), random.Random(0)
    while True:
        salts = chance.getrandbits(63) | 1, chance.getrandbits(63) | 1
        merges = Merges(np.full(size, _EMPTY, np.int64), size - 1, salts, byte_ids)
        if _settle(merges, distinct << ID_BITS | firsts + 256):
            return merges


def merged_id(merges: Merges, left: int, right: int) -> int:
    pair = left << ID_BITS | right
    first, second = homes(merges, pair)
    key = pair << ID_BITS
    found = min(merges.slots[unsigned(first)] ^ key, merges.slots[unsigned(second)] ^ key)
    return (found | -(found >> ID_BITS) >> ID_BITS + 23) & MOST_IDS  # as a `min`, this would be compiled to a branch


def enter(tree: Any, size: int, at: int, merged: int) -> None:
    """Record the merge that could happen at a position."""
    node = size + at
    best = merged << _POSITION_BITS | at
    tree[unsigned(node)] = best
    while node > 1:
        best = min(best, tree[unsigned(node ^ 1)])
        node >>= 1
        tree[unsigned(node)] = best


def merge(text: Any, begin: int, end: int, merges: Merges, ids: Any, spans: Any, tree: Any) -> int:
    """Put the ids of the piece `text[begin:end]` at the start of `ids`, and return their number.

    The earliest merge, leftmost first, wins a tournament in `tree`, so n bytes cost n log n.
    """
    size = end - begin
    for at in range(size):
        ids[at] = merges.byte_ids[text[unsigned(begin + at)]]
        spans[at] = 1  # a token's length in bytes is kept at its first and its last byte
    for at in range(size - 1):
        tree[unsigned(size + at)] = merged_id(merges, ids[at], ids[at + 1]) << _POSITION_BITS | at
    tree[unsigned(2 * size - 1)] = _NO_MERGE
    for node in range(size - 1, 0, -1):
        tree[node] = min(tree[2 * node], tree[2 * node + 1])
    while tree[1] < _NO_MERGE:
        merged, at = tree[1] >> _POSITION_BITS, tree[1] & (1 << _POSITION_BITS) - 1
        right = at + spans[unsigned(at)]
        after = right + spans[unsigned(right)]
        ids[unsigned(at)] = merged
        spans[unsigned(at)] = spans[unsigned(after - 1)] = after - at
        enter(tree, size, right, MOST_IDS)
        enter(tree, size, at, merged_id(merges, merged, ids[unsigned(after)]) if after < size else MOST_IDS)
        if at:
            left = at - spans[unsigned(at - 1)]
            enter(tree, size, left, merged_id(merges, ids[unsigned(left)], merged))
    count = at = 0
    while at < size:
        ids[unsigned(count)] = ids[unsigned(at)]
        count += 1
        at += spans[unsigned(at)]
    return count


def make_scratch(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `ids`, `spans` and `tree` of `merge`, for pieces of up to `size` bytes."""
    return np.empty(size, np.int32), np.empty(size, np.int32), np.empty(2 * size, np.int64)
