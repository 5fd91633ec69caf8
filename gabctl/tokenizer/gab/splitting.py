"""Splitting UTF-8 into the pieces that merges never cross.

`split` is plain Python over arrays. `kernels` compiles it for long texts; short ones run it as it is, because
loading the compiler would take longer than the work.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gabctl.tokenizer.gab.letters import LETTERS

# The kinds of byte. A character's kind is on its first byte, and the rest are INNER.
LETTER, DIGIT, BLANK, SPACE, OTHER, SINGLE, INNER, _UNSURE = range(8)
WHITE_SPACE = b" \t\n\v\f\r"
_LONGEST_RUN = {DIGIT: 3, SPACE: 4, OTHER: 4}
# What the current piece could still take: nothing, letters, or more of a run of this kind and length.
_CLOSED, _WORD = (SINGLE, 0), (LETTER, 0)
_STATES = [_CLOSED, _WORD, *((kind, run) for kind, most in _LONGEST_RUN.items() for run in range(1, most))]
_STATE_BITS = 6


class Rules(NamedTuple):
    """The tables that `split` reads."""

    kinds: Any  # by a byte and the next above it, so that no branch asks how long a character is
    kinds_by_point: Any  # for the few that leave it _UNSURE
    steps: Any  # by a byte's kind and the next byte's
    opens_marker: Any  # by byte
    markers: Any  # their bytes, longest first
    marker_ends: Any


def _step(state: tuple[int, int], kind: int, following: int) -> tuple[tuple[int, int], bool]:
    """The state after a byte, and whether a piece starts at that byte."""
    if kind == INNER:
        return state, False
    if kind == LETTER:
        return _WORD, state != _WORD
    if kind == BLANK and following == LETTER:
        return _WORD, True
    if kind == SINGLE:
        return _CLOSED, True
    kind = SPACE if kind == BLANK else kind
    run = state[1] + 1 if state[0] == kind else 1
    return (_CLOSED if run == _LONGEST_RUN[kind] else (kind, run)), run == 1


@cache
def _tables() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    kinds = np.full(0x10000, OTHER, np.uint8)
    for letters in LETTERS:
        kinds[letters.start : letters.stop] = LETTER
    kinds[list(b"0123456789")] = DIGIT
    kinds[list(WHITE_SPACE)] = SPACE
    kinds[ord(" ")] = BLANK
    by_bytes = np.full((256, 256), SINGLE, np.uint8)
    by_bytes[:, :0x80], by_bytes[:, 0x80:0xC0] = kinds[:0x80], INNER
    by_bytes[0x80:0xC0, 0xC0:0xE0] = kinds[:0x800].reshape(32, 64).T
    blocks = kinds.reshape(16, 64, 64).T
    by_bytes[0x80:0xC0, 0xE0:0xF0] = np.where((blocks == blocks[0]).all(axis=0), blocks[0], _UNSURE)
    # One integer holds a step's outcome for every state, and a state is the shift that finds its own outcome. So
    # the chain from byte to byte is a shift and a mask, with no branch to mispredict.
    steps = np.zeros((8, 8), np.int64)
    for kind, following in np.ndindex(INNER + 1, INNER + 1):
        for index, state in enumerate(_STATES):
            after, starts = _step(state, kind, following)
            steps[kind, following] |= (_STATES.index(after) * _STATE_BITS + starts) << index * _STATE_BITS
    return by_bytes.ravel(), kinds, steps.ravel()


def make_rules(markers: Iterable[str] = ()) -> Rules:
    encoded = sorted((marker.encode() for marker in markers), key=len, reverse=True)
    opens_marker = np.zeros(256, np.uint8)
    opens_marker[[marker[0] for marker in encoded]] = 1
    marker_ends = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    return Rules(*_tables(), opens_marker, np.array(list(b"".join(encoded)), np.uint8), marker_ends)


def unsigned(index: int) -> int:
    """An index that is never negative. Compiled code then skips its check for one that counts from the end."""
    return index


def kind_at(text: Any, at: int, end: int, rules: Rules) -> int:
    if at + 1 >= end:
        return rules.kinds[text[unsigned(at)]] if at < end else SINGLE
    kind = rules.kinds[text[unsigned(at)] | text[unsigned(at + 1)] << 8]
    if kind == _UNSURE:
        point = (text[at] & 15) << 12 | (text[at + 1] & 63) << 6 | text[min(at + 2, end - 1)] & 63
        return rules.kinds_by_point[point]
    return kind


def marker_length(text: Any, at: int, end: int, rules: Rules) -> int:
    """The length of the longest marker that starts here, or 0."""
    for marker in range(len(rules.marker_ends) - 1):
        first = rules.marker_ends[marker]
        length = rules.marker_ends[marker + 1] - first
        if at + length <= end:
            same = 0
            while same < length and text[at + same] == rules.markers[first + same]:
                same += 1
            if same == length:
                return length
    return 0


def split(text: Any, begin: int, end: int, rules: Rules, marked: bool, bounds: Any) -> int:
    """Find as many pieces of `text[begin:end]` as `bounds` holds, and return their number.

    Piece i is `text[bounds[i]:bounds[i + 1]]`. Markers are text unless `marked`.
    """
    count = state = 0
    at = begin
    kind = kind_at(text, at, end, rules)
    while at < end:
        following = kind_at(text, at + 1, end, rules)
        step = rules.steps[unsigned(kind * 8 + following)] >> state
        bounds[unsigned(count)] = at
        state = step & 62
        starts = step & 1
        length = 0
        # A marker cuts a run of white space or of other characters short, but not a word or a number.
        if rules.opens_marker[text[unsigned(at)]] and marked and (starts or kind > DIGIT):
            length = marker_length(text, at, end, rules)
        if length:
            count += 1
            at += length
            state = 0
            kind = kind_at(text, at, end, rules)
        else:
            count += starts
            at += 1
            kind = following
        if count == len(bounds):
            return count - 1
    bounds[count] = end
    return count
