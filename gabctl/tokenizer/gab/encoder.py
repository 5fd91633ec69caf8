"""Encoding long texts: the compiled rules, behind caches of the pieces seen so far.

A batch of pieces is first looked up. The gaps that are left are then merged together, and spliced in.
"""

import threading
from typing import Any, NamedTuple

import numpy as np

from gabctl.errors import InputError
from gabctl.tokenizer.gab.caching import first_entry, make_cache, recall, remember
from gabctl.tokenizer.gab.kernels import PIECES_AT_ONCE, inlined, kernel, load, prefetch, store
from gabctl.tokenizer.gab.lanes import LANE_BYTES, LANES_AT_ONCE, Lanes, fill_lane, make_lanes, merge_lanes, write_lane
from gabctl.tokenizer.gab.merging import LONGEST_PIECE, Merges, make_scratch, merge
from gabctl.tokenizer.gab.splitting import Rules, split, unsigned
from gabctl.tokenizer.gab.whole_characters import find_whole_characters
from gabctl.tokenizer.texts import CLOSES, MARKED, Texts

# Most pieces fit the narrow cache's entries; long words and most Cyrillic ones need the wide one's.
_NARROW_WORDS, _NARROW_ENTRIES = 2, 1 << 19
_WIDE_WORDS, _WIDE_ENTRIES = 6, 1 << 16
_WIDE_BYTES = 8 * _WIDE_WORDS


class _Batch(NamedTuple):
    """Room for the pieces that are encoded together."""

    bounds: Any
    near: Any  # by piece, its entry in the narrow cache
    gaps: Any  # the pieces that were not there, each with these:
    positions: Any  # where in `known` its ids belong
    far: Any  # its entry in the wide cache, or -1
    sizes: Any  # the bytes of its ids in `found`, if the wide cache had them
    known: Any  # the ids from the narrow cache, back to back
    found: Any  # by gap, those from the wide cache


@inlined
def _recall_batch(text: Any, pieces: int, narrow: Any, batch: _Batch) -> int:
    """Fill `batch.known`, and return the number of gaps in it. One more position marks its end."""
    bounds, near = batch.bounds, batch.near
    # A rare piece's entry is far out in memory. Asking for all of them first overlaps the waits.
    for piece in range(pieces):
        size = bounds[unsigned(piece + 1)] - bounds[piece]
        near[piece] = first_entry(text, bounds[piece], size, _NARROW_WORDS, _NARROW_ENTRIES)
        prefetch(narrow, near[piece])
    gaps = at = 0
    for piece in range(pieces):
        size = bounds[unsigned(piece + 1)] - bounds[piece]
        written = recall(text, bounds[piece], size, narrow, _NARROW_WORDS, near[piece], batch.known, at)
        if written > 0:
            at += written
        else:
            batch.gaps[unsigned(gaps)], batch.positions[unsigned(gaps)] = piece, at
            batch.far[unsigned(gaps)] = written  # -1 keeps a piece that may fit the narrow cache out of the wide
            gaps += 1
    batch.positions[unsigned(gaps)] = at
    return gaps


@inlined
def _span(batch: _Batch, gap: int) -> tuple[int, int]:
    piece = batch.gaps[unsigned(gap)]
    return batch.bounds[unsigned(piece)], batch.bounds[unsigned(piece + 1)] - batch.bounds[unsigned(piece)]


@inlined
def _merge_gaps(text: Any, gaps: int, wide: Any, batch: _Batch, lanes: Lanes, merges: Merges, whole: Any) -> None:
    """Merge the gaps that are short enough for a lane, unless the wide cache has them."""
    for gap in range(gaps):
        begin, size = _span(batch, gap)
        if batch.far[gap] == 0:
            batch.far[gap] = first_entry(text, begin, size, _WIDE_WORDS, _WIDE_ENTRIES)
            for word in range(0, 4 * _WIDE_WORDS, 8):
                prefetch(wide, batch.far[gap] + word)
    filled = 0
    for gap in range(gaps):
        begin, size = _span(batch, gap)
        batch.sizes[gap] = recall(text, begin, size, wide, _WIDE_WORDS, batch.far[gap], batch.found, gap * _WIDE_BYTES)
        if batch.sizes[gap] <= 0 and size <= LANE_BYTES:
            fill_lane(lanes, filled, text, begin, size, merges, whole)
            filled += 1
            if filled % LANES_AT_ONCE == 0:
                merge_lanes(lanes, filled - LANES_AT_ONCE, filled, merges)
    merge_lanes(lanes, filled - filled % LANES_AT_ONCE, filled, merges)


@inlined
def _copy(source: Any, begin: int, end: int, out: Any, at: int) -> int:
    """Copy by the word, and return where the copy ends. A gap is seldom far, so the first words need no loop."""
    for word in range(4):
        store(out, at + 8 * word, load(source, begin + 8 * word))
    for offset in range(32, end - begin, 8):
        store(out, at + offset, load(source, begin + offset))
    return at + end - begin


@kernel
def _encode(
    text: Any, rows: Any, rules: Rules, merges: Merges, whole: Any, separator: int, caches: Any, batch: _Batch,
    lanes: Lanes, scratch: Any, out: Any, width: int, offsets: Any,
) -> int:  # fmt: skip
    """Write ids of `width` bytes to `out`. Returns 0, or the size of a piece that is too long for `scratch`."""
    begins, ends, flags = rows
    narrow, wide = caches
    ids, spans, tree = scratch
    at = 0
    for row in range(len(ends)):
        done = begins[row]
        while done < ends[row]:
            pieces = split(text, done, ends[row], rules, flags[row] & MARKED != 0, batch.bounds)
            done = batch.bounds[pieces]
            gaps = _recall_batch(text, pieces, narrow, batch)
            _merge_gaps(text, gaps, wide, batch, lanes, merges, whole)
            at = _copy(batch.known, 0, batch.positions[0], out, at)
            lane = 0
            for gap in range(gaps):
                written = batch.sizes[gap]
                if written > 0:
                    _copy(batch.found, gap * _WIDE_BYTES, gap * _WIDE_BYTES + written, out, at)
                else:
                    begin, size = _span(batch, gap)
                    near, far = batch.near[unsigned(batch.gaps[gap])], batch.far[gap]
                    if size <= LANE_BYTES:
                        written = write_lane(lanes, lane, out, at, width)
                        lane += 1
                    elif size > len(ids):
                        return size
                    else:
                        written = width * merge(text, begin, begin + size, merges, ids, spans, tree)
                        for index in range(written // width):
                            store(out, at + index * width, ids[index])
                    if far < 0:
                        remember(text, begin, size, narrow, _NARROW_WORDS, near, out, at, written)
                    else:
                        remember(text, begin, size, wide, _WIDE_WORDS, far, out, at, written)
                at = _copy(batch.known, batch.positions[gap], batch.positions[unsigned(gap + 1)], out, at + written)
        if flags[row] & CLOSES and separator >= 0:
            store(out, at, separator)
            at += width
        offsets[row + 1] = at // width
    return 0


class Encoder(threading.local):
    """Each thread that uses it gets caches of its own."""

    def __init__(self, rules: Rules, merges: Merges, pairs: np.ndarray, dtype: np.dtype) -> None:
        self._tables = rules, merges, find_whole_characters(pairs, merges)
        self._dtype = dtype
        self._caches = make_cache(_NARROW_WORDS, _NARROW_ENTRIES), make_cache(_WIDE_WORDS, _WIDE_ENTRIES)
        lists, ids = np.empty((6, PIECES_AT_ONCE), np.int64), np.empty((2, PIECES_AT_ONCE * _WIDE_BYTES), np.uint8)
        self._batch, self._lanes = _Batch(*lists, *ids), make_lanes()

    def encode(self, rows: Texts, separator: int | None) -> tuple[np.ndarray, np.ndarray]:
        width = self._dtype.itemsize
        out = np.empty((rows.lengths.sum() + len(rows)) * width + _WIDE_BYTES, np.uint8)
        offsets = np.zeros(len(rows) + 1, np.int64)
        given = rows.array, (rows.begins, rows.ends, rows.flags), *self._tables, -1 if separator is None else separator
        room = 1 << 16
        while needed := _encode(
            *given, self._caches, self._batch, self._lanes, make_scratch(room), out, width, offsets
        ):
            if needed > LONGEST_PIECE:
                raise InputError(f"a word is longer than the limit of {LONGEST_PIECE >> 20} MiB. Remove it.")
            room = 2 * needed if 2 * needed < LONGEST_PIECE else LONGEST_PIECE
        return out[: offsets[-1] * width].view(self._dtype).copy(), offsets
