"""Merging many short pieces in step.

Merging one piece is a chain of table lookups and of branches that cannot be predicted. Here each piece has a lane, and
a round gives every lane one merge without a branch, so the processor works on many of them at once.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from gabctl.tokenizer.gab.kernels import PIECES_AT_ONCE, inlined, least, store
from gabctl.tokenizer.gab.merging import MOST_IDS, Merges, merged_id
from gabctl.tokenizer.gab.splitting import unsigned
from gabctl.tokenizer.gab.whole_characters import token_at

_PLACE_BITS = 5
_PLACES = 1 << _PLACE_BITS
_NO_MERGE = MOST_IDS << _PLACE_BITS
LANES_AT_ONCE = 64  # these stay in the first-level cache
LANE_BYTES = _PLACES - 2  # the places on either side hold an id that merges with nothing


class Lanes(NamedTuple):
    ids: Any  # by lane and place
    ranks: Any  # the merge that could happen at a place, above the place's number; a finished lane has none
    tokens: Any  # by lane, a bit for each place where a token starts
    turns: Any  # a round's lanes, each above its earliest rank


def make_lanes() -> Lanes:
    ids, ranks = np.full((2, PIECES_AT_ONCE * _PLACES), _NO_MERGE, np.int32)
    return Lanes(ids, ranks, *np.empty((2, PIECES_AT_ONCE), np.int64))


@inlined
def _rank(lanes: Lanes, merges: Merges, first: int, place: int, left: int, right: int) -> None:
    lanes.ranks[unsigned(first + place)] = merged_id(merges, left, right) << _PLACE_BITS | place


@inlined
def fill_lane(lanes: Lanes, lane: int, text: Any, begin: int, size: int, merges: Merges, whole: Any) -> None:
    first, at, place = lane * _PLACES, begin, 0
    lanes.ids[unsigned(first)] = before = MOST_IDS
    while at < begin + size:
        token, taken = token_at(text, begin, at, begin + size, merges, whole)
        lanes.ids[unsigned(first + place + 1)] = token
        _rank(lanes, merges, first, place, before, token)
        before, at, place = token, at + taken, place + 1
    lanes.ids[unsigned(first + place + 1)] = MOST_IDS
    lanes.tokens[unsigned(lane)] = (4 << place) - 1


@inlined
def _merge_once(lanes: Lanes, merges: Merges, turn: int) -> None:
    lane, merged, at = turn >> 32, turn >> _PLACE_BITS & MOST_IDS, turn & _PLACES - 1
    first, tokens = lane * _PLACES, lanes.tokens[unsigned(lane)]
    later = tokens & -2 << at
    right, after = trailing_zeros(later), trailing_zeros(later & later - 1)
    left = 63 - leading_zeros(tokens & (1 << at) - 1)
    lanes.tokens[unsigned(lane)] = tokens ^ 1 << right
    lanes.ids[unsigned(first + at)] = merged
    lanes.ranks[unsigned(first + right)] = _NO_MERGE
    _rank(lanes, merges, first, at, merged, lanes.ids[unsigned(first + after)])
    _rank(lanes, merges, first, left, lanes.ids[unsigned(first + left)], merged)


@inlined
def merge_lanes(lanes: Lanes, begin: int, end: int, merges: Merges) -> None:
    """Apply every merge in some lanes."""
    count = end - begin
    for index in range(count):
        lanes.turns[index] = begin + index << 32
    while count:
        unfinished = 0
        for index in range(count):
            lane = lanes.turns[unsigned(index)] >> 32
            earliest = least(lanes.ranks, lane * _PLACES, _PLACES)
            lanes.turns[unsigned(unfinished)] = lane << 32 | earliest
            unfinished += earliest < _NO_MERGE
        count = unfinished
        for index in range(count):
            _merge_once(lanes, merges, lanes.turns[unsigned(index)])


@inlined
def write_lane(lanes: Lanes, lane: int, out: Any, at: int, width: int) -> int:
    """Write a finished lane's ids to `out`, and return their size in bytes."""
    tokens, written = lanes.tokens[unsigned(lane)] - 1, 0
    while tokens & tokens - 1:
        store(out, at + written, lanes.ids[unsigned(lane * _PLACES + trailing_zeros(tokens))])
        written += width
        tokens &= tokens - 1
    return written
