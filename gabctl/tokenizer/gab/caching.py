"""A cache from pieces to their ids.

An entry is some words of text and as many words of ids. The last byte of each half is its length. Entries come in
pairs: once the first is taken, a piece is put in the second, and changes places with the first when it is met again.
So rare pieces evict only each other.
"""

from typing import Any

import numpy as np

from gabctl.tokenizer.gab.kernels import inlined, load, low_bytes, mix, store


def make_cache(words: int, entries: int) -> np.ndarray:
    """Zeros that start on a cache line."""
    memory = np.zeros(2 * words * entries + 8, np.int64)
    return memory[-memory.ctypes.data % 64 // 8 :][: 2 * words * entries]


@inlined
def _key_word(text: Any, begin: int, size: int, word: int, words: int) -> int:
    key = load(text, begin + 8 * word) & low_bytes(size - 8 * word)
    return key | size << 56 if word == words - 1 else key


@inlined
def first_entry(text: Any, begin: int, size: int, words: int, entries: int) -> int:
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
def recall(text: Any, begin: int, size: int, cache: Any, words: int, first: int, out: Any, at: int) -> int:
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
def remember(text: Any, begin: int, size: int, cache: Any, words: int, first: int, out: Any, at: int, n: int) -> None:
    """Keep the `n` bytes of ids at `out[at]` for this piece, or else that they do not fit."""
    if first < 0:
        return
    entry = first + 2 * words * (load(cache, first + words - 1) != 0)
    for word in range(words):
        store(cache, entry + word, _key_word(text, begin, size, word, words))
        store(cache, entry + words + word, _key_word(out, at, n if n < 8 * words else 0, word, words))
