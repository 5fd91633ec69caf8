"""Encoding long texts: the compiled rules, behind a cache of the pieces seen so far."""

import threading
from typing import Any

import numpy as np

from gabctl.errors import InputError
from gabctl.tokenizer.kernels import PIECES_AT_ONCE, inlined, kernel, load, low_bytes, mix, store
from gabctl.tokenizer.merging import LONGEST_PIECE, Merges, make_scratch, merge
from gabctl.tokenizer.rows import CLOSES, MARKED, Rows
from gabctl.tokenizer.splitting import Rules, split, unsigned

# A cache entry is some words of text and as many words of ids. The last byte of each half is its length.
# Most pieces fit the narrow entries, two to a cache line; long words and most Cyrillic ones need the wide.
_NARROW_WORDS, _NARROW_ENTRIES = 2, 1 << 19
_WIDE_WORDS, _WIDE_ENTRIES = 8, 1 << 17


@inlined
def _key_word(text: Any, begin: int, size: int, word: int, words: int) -> int:
    key = load(text, begin + 8 * word) & low_bytes(size - 8 * word)
    return key | size << 56 if word == words - 1 else key


@inlined
def _entry(text: Any, begin: int, size: int, cache: Any, words: int) -> int:
    """Where the cache keeps this piece, or -1 if it cannot."""
    if size >= 8 * words or begin + 8 * words > len(text):
        return -1
    state = 0
    for word in range(words):
        state = mix(state, _key_word(text, begin, size, word, words))
    return state * 2 * words & len(cache) - 1


@inlined
def _recall(text: Any, begin: int, size: int, cache: Any, words: int, entry: int, out: Any, at: int) -> int:
    """Copy the piece's ids to `out` and return their size in bytes, or 0 if the entry holds another piece."""
    if entry < 0:
        return 0
    difference = 0
    for word in range(words):
        difference |= load(cache, entry + word) ^ _key_word(text, begin, size, word, words)
    if difference:
        return 0
    for word in range(words):
        store(out, at + 8 * word, load(cache, entry + words + word))
    return load(cache, entry + 2 * words - 1) >> 56


@inlined
def _remember(text: Any, begin: int, size: int, cache: Any, words: int, entry: int, out: Any, at: int, n: int) -> bool:
    """Keep the `n` bytes of ids at `out[at]` for this piece, if they fit."""
    if entry < 0 or n >= 8 * words:
        return False
    for word in range(words):
        store(cache, entry + word, _key_word(text, begin, size, word, words))
        store(cache, entry + words + word, _key_word(out, at, n, word, words))
    return True


@kernel
def _encode(
    text: Any,
    rows: Any,
    rules: Rules,
    merges: Merges,
    separator: int,
    caches: Any,
    scratch: Any,
    bounds: Any,
    out: Any,
    width: int,
    offsets: Any,
) -> int:
    """Write ids of `width` bytes to `out`. Returns 0, or the size of a piece that is too long for `scratch`."""
    begins, ends, flags = rows
    narrow, wide = caches
    ids, spans, tree = scratch
    at = 0
    for row in range(len(ends)):
        done = begins[row]
        while done < ends[row]:
            pieces = split(text, done, ends[row], rules, flags[row] & MARKED != 0, bounds)
            done = bounds[pieces]
            for piece in range(pieces):
                begin = bounds[unsigned(piece)]
                size = bounds[unsigned(piece + 1)] - begin
                near = _entry(text, begin, size, narrow, _NARROW_WORDS)
                written = _recall(text, begin, size, narrow, _NARROW_WORDS, near, out, at)
                if not written:
                    far = _entry(text, begin, size, wide, _WIDE_WORDS)
                    written = _recall(text, begin, size, wide, _WIDE_WORDS, far, out, at)
                    if not written:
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
        bounds = np.empty(PIECES_AT_ONCE, np.int64)
        room = 1 << 16
        while needed := _encode(*given, self._caches, make_scratch(room), bounds, out, width, offsets):
            if needed > LONGEST_PIECE:
                raise InputError(f"a word is longer than the limit of {LONGEST_PIECE >> 20} MiB. Remove it.")
            room = 2 * needed if 2 * needed < LONGEST_PIECE else LONGEST_PIECE
        return out[: offsets[-1] * width].view(self._dtype).copy(), offsets
