"""Encoding long texts: the compiled rules, behind a cache of the pieces seen so far."""

import threading
from typing import Any

import numpy as np

from gabctl.errors import InputError
from gabctl.tokenizer.kernels import PIECES_AT_ONCE, inlined, kernel, load, low_bytes, mix, prefetch, store
from gabctl.tokenizer.merging import LONGEST_PIECE, Merges, make_scratch, merge
from gabctl.tokenizer.rows import CLOSES, MARKED, Rows
from gabctl.tokenizer.splitting import Rules, split, unsigned

# A cache entry is some words of text and as many words of ids. The last byte of each half is its length.
# Most pieces fit the narrow entries; long words and most Cyrillic ones need the wide. Entries come in pairs: a piece
# is put in the second, and changes places with the first when it is met again, so rare pieces evict only each other.
_NARROW_WORDS, _NARROW_ENTRIES = 2, 1 << 19
_WIDE_WORDS, _WIDE_ENTRIES = 6, 1 << 16


@inlined
def _key_word(text: Any, begin: int, size: int, word: int, words: int) -> int:
    key = load(text, begin + 8 * word) & low_bytes(size - 8 * word)
    return key | size << 56 if word == words - 1 else key


@inlined
def _first_entry(text: Any, begin: int, size: int, words: int, entries: int) -> int:
    """Where the pair of entries for this piece starts, or -1 if this cache cannot keep it."""
    if size >= 8 * words or begin + 8 * words > len(text):
        return -1
    state = 0
    for word in range(words):
        state = mix(state, _key_word(text, begin, size, word, words))
    return (state & entries - 2) * 2 * words


@inlined
def _holds(text: Any, begin: int, size: int, cache: Any, words: int, entry: int) -> bool:
    difference = 0
    for word in range(words):
        difference |= load(cache, entry + word) ^ _key_word(text, begin, size, word, words)
    return difference == 0


@inlined
def _recall(text: Any, begin: int, size: int, cache: Any, words: int, first: int, out: Any, at: int) -> int:
    """Copy the piece's ids to `out` and return their size in bytes: 0 if they do not fit here, -1 if unknown."""
    if first < 0:
        return 0
    if not _holds(text, begin, size, cache, words, first):
        second = first + 2 * words
        if not _holds(text, begin, size, cache, words, second):
            return -1
        for word in range(2 * words):
            demoted = load(cache, first + word)
            store(cache, first + word, load(cache, second + word))
            store(cache, second + word, demoted)
    for word in range(words):
        store(out, at + 8 * word, load(cache, first + words + word))
    return load(cache, first + 2 * words - 1) >> 56


@inlined
def _remember(text: Any, begin: int, size: int, cache: Any, words: int, first: int, out: Any, at: int, n: int) -> bool:
    """Keep the `n` bytes of ids at `out[at]` for this piece, or else that they do not fit. Returns whether they do."""
    if first < 0:
        return False
    for word in range(words):
        store(cache, first + 2 * words + word, _key_word(text, begin, size, word, words))
        store(cache, first + 3 * words + word, _key_word(out, at, n if n < 8 * words else 0, word, words))
    return n < 8 * words


@kernel
def _encode(
    text: Any,
    rows: Any,
    rules: Rules,
    merges: Merges,
    separator: int,
    caches: Any,
    scratch: Any,
    lists: Any,
    out: Any,
    width: int,
    offsets: Any,
) -> int:
    """Write ids of `width` bytes to `out`. Returns 0, or the size of a piece that is too long for `scratch`."""
    begins, ends, flags = rows
    narrow, wide = caches
    bounds, firsts = lists
    ids, spans, tree = scratch
    at = 0
    for row in range(len(ends)):
        done = begins[row]
        while done < ends[row]:
            pieces = split(text, done, ends[row], rules, flags[row] & MARKED != 0, bounds)
            done = bounds[pieces]
            # A rare piece's entry is far out in memory. Asking for all of them first overlaps the waits.
            for piece in range(pieces):
                size = bounds[unsigned(piece + 1)] - bounds[piece]
                firsts[piece] = _first_entry(text, bounds[piece], size, _NARROW_WORDS, _NARROW_ENTRIES)
                prefetch(narrow, firsts[piece])
            for piece in range(pieces):
                begin, near = bounds[piece], firsts[piece]
                size = bounds[unsigned(piece + 1)] - begin
                written = _recall(text, begin, size, narrow, _NARROW_WORDS, near, out, at)
                if written <= 0:
                    far = _first_entry(text, begin, size, _WIDE_WORDS, _WIDE_ENTRIES)
                    if written == 0:
                        written = _recall(text, begin, size, wide, _WIDE_WORDS, far, out, at)
                    if written <= 0:
                        written = 0
                        if size > len(ids):
                            return size
                        for index in range(merge(text, begin, begin + size, merges, ids, spans, tree)):
                            store(out, at + written, ids[index])
                            written += width
                        if not _remember(text, begin, size, narrow, _NARROW_WORDS, near, out, at, written):
                            _remember(text, begin, size, wide, _WIDE_WORDS, far, out, at, written)
                at += written
        if flags[row] & CLOSES and separator >= 0:
            store(out, at, separator)
            at += width
        offsets[row + 1] = at // width
    return 0


def _make_cache(words: int, entries: int) -> np.ndarray:
    """Zeros that start on a cache line."""
    memory = np.zeros(2 * words * entries + 8, np.int64)
    return memory[-memory.ctypes.data % 64 // 8 :][: 2 * words * entries]


class Encoder(threading.local):
    """Each thread that uses it gets caches of its own."""

    def __init__(self, rules: Rules, merges: Merges, dtype: np.dtype) -> None:
        self._tables = rules, merges
        self._dtype = dtype
        self._caches = _make_cache(_NARROW_WORDS, _NARROW_ENTRIES), _make_cache(_WIDE_WORDS, _WIDE_ENTRIES)

    def encode(self, rows: Rows, separator: int | None) -> tuple[np.ndarray, np.ndarray]:
        width = self._dtype.itemsize
        out = np.empty((rows.lengths.sum() + len(rows)) * width + 8 * _WIDE_WORDS, np.uint8)
        offsets = np.zeros(len(rows) + 1, np.int64)
        given = rows.array, (rows.begins, rows.ends, rows.flags), *self._tables, -1 if separator is None else separator
        lists = tuple(np.empty((2, PIECES_AT_ONCE), np.int64))
        room = 1 << 16
        while needed := _encode(*given, self._caches, make_scratch(room), lists, out, width, offsets):
            if needed > LONGEST_PIECE:
                raise InputError(f"a word is longer than the limit of {LONGEST_PIECE >> 20} MiB. Remove it.")
            room = 2 * needed if 2 * needed < LONGEST_PIECE else LONGEST_PIECE
        return out[: offsets[-1] * width].view(self._dtype).copy(), offsets
