"""Starting a piece's merges from whole characters, which is most of the work in Chinese or Russian text.

A character's bytes are sure to become its token, unless an earlier merge joins some of them to a neighbour.
"""

from typing import Any, NamedTuple

import numpy as np

from gabctl.tokenizer.gab.kernels import inlined, kernel
from gabctl.tokenizer.gab.merging import MOST_IDS, Merges, merged_id
from gabctl.tokenizer.gab.splitting import unsigned


class WholeCharacters(NamedTuple):
    ids: Any  # by code point, or MOST_IDS for a character that is not one token
    threats: Any  # by the two bytes at an edge, the earliest merge across it that takes only part of a character


@kernel
def _fill(pairs: Any, merges: Merges, firsts: Any, lasts: Any, sizes: Any, whole: WholeCharacters) -> None:
    for merged in range(256, len(sizes)):
        left, right = pairs[merged - 256, 0], pairs[merged - 256, 1]
        firsts[merged], lasts[merged], sizes[merged] = firsts[left], lasts[right], sizes[left] + sizes[right]
        if firsts[left] >> 6 == 2 or sizes[right] < 1 + (firsts[right] >= 0xC0) + (firsts[right] >= 0xE0):
            edge = lasts[left] << 8 | firsts[right]
            whole.threats[edge] = min(whole.threats[edge], merged)
    for point in range(0x80, 0x800):
        whole.ids[point] = merged_id(merges, 0xC0 | point >> 6, 0x80 | point & 63)
    for point in range(0x800, 0x10000):
        first, second, third = 0xE0 | point >> 12, 0x80 | point >> 6 & 63, 0x80 | point & 63
        head, tail = merged_id(merges, first, second), merged_id(merges, second, third)
        whole.ids[point] = merged_id(merges, head, third) if head <= tail else merged_id(merges, first, tail)


def find_whole_characters(pairs: np.ndarray, merges: Merges) -> WholeCharacters:
    whole = WholeCharacters(*np.full((2, 1 << 16), MOST_IDS, np.int32))
    ids = np.arange(256 + len(pairs))
    _fill(pairs, merges, ids, ids.copy(), np.ones_like(ids), whole)
    return whole


@inlined
def token_at(text: Any, begin: int, at: int, end: int, merges: Merges, whole: WholeCharacters) -> tuple[int, int]:
    """The id that merging may start from at this place of the piece `text[begin:end]`, and its size in bytes."""
    byte = text[unsigned(at)]
    size = 2 + (byte >= 0xE0)
    if 0xC0 <= byte < 0xF0 and at + size <= end:
        second, last = text[unsigned(at + 1)], text[unsigned(at + size - 1)]
        point = (byte & 31) << 6 | second & 63
        token = whole.ids[unsigned(point << 6 | last & 63 if size == 3 else point)]
        before = whole.threats[unsigned(text[unsigned(at - 1)] << 8 | byte)] if at > begin else MOST_IDS
        after = whole.threats[unsigned(last << 8 | text[unsigned(at + size)])] if at + size < end else MOST_IDS
        if token < min(before, after):
            return token, size
    return merges.byte_ids[byte], 1
