"""Documents of any length as batches of windows, in which every token after a document's first is scored once."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from gabctl.data import Continuation, Document
from gabctl.model import Batch

# Neighbouring tokens are not independent, so errors are taken over passages. In bytes, those are alike for all models.
PASSAGE_BYTES = 1024
PASSAGES = 1 << 16  # in a longer text, later passages join the first ones


class _Window(NamedTuple):
    ids: np.ndarray
    targets: np.ndarray  # -1 where nothing is scored
    passages: np.ndarray  # of each target


def batches(
    documents: Iterable[Document], sizes: np.ndarray, length: int, stride: int, batch_tokens: int
) -> Iterator[tuple[Batch, np.ndarray]]:
    """Batches, each with the passage of every target. `sizes` has the bytes of each id."""
    return map(_lay_out, _packed(_windows(documents, sizes, length, stride), length, max(batch_tokens // length, 1)))


def _windows(documents: Iterable[Document], sizes: np.ndarray, length: int, stride: int) -> Iterator[_Window]:
    ids = wanted = np.empty(0, np.int32)  # from the next window's start on
    done = offset = 0  # how many of those are dealt with, and the bytes before the next one
    for section, following in pairwise(chain(documents, [None])):
        assert section is not None
        if not isinstance(section, Continuation):
            ids, wanted, done, offset = ids[:0], wanted[:0], 1, offset + sizes[section.ids[:1]].sum()
        ids = np.append(ids, section.ids)
        wanted = np.append(wanted, section.ids if section.scored is None else np.where(section.scored, section.ids, -1))
        while len(ids) > (length if isinstance(following, Continuation) else done):
            end = min(length + 1, len(ids))
            targets, passages = np.full(end - 1, -1, np.int32), np.zeros(end - 1, np.int64)
            lengths = sizes[ids[done:end]]
            targets[done - 1 :] = wanted[done:end]
            passages[done - 1 :] = (offset + lengths.cumsum() - lengths) // PASSAGE_BYTES % PASSAGES
            if targets.max() >= 0:
                yield _Window(ids[: end - 1], targets, passages)
            ids, wanted, done, offset = ids[stride:], wanted[stride:], max(end - stride, 1), offset + lengths.sum()


def _packed(windows: Iterable[_Window], length: int, count: int) -> Iterator[list[list[_Window]]]:
    """Batches of up to `count` rows. A short window shares the first row that has room for it."""
    rows: list[list[_Window]] = []
    room: list[int] = []
    for window in windows:
        row = next((row for row, left in enumerate(room) if left >= len(window.ids)), len(rows))
        if row == count:
            yield rows
            rows, room, row = [], [], 0
        if row == len(rows):
            rows.append([])
            room.append(length)
        rows[row].append(window)
        room[row] -= len(window.ids)
    if rows:
        yield rows


def _lay_out(rows: list[list[_Window]]) -> tuple[Batch, np.ndarray]:
    shape = len(rows), max(sum(len(window.ids) for window in row) for row in rows)
    ids, starts, targets = np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.full(shape, -1, np.int32)
    passages = np.zeros(shape, np.int64)
    for index, row in enumerate(rows):
        start = 0
        for window in row:
            span = index, slice(start, start + len(window.ids))
            ids[span], targets[span], passages[span] = window
            starts[index, start:] = start
            start += len(window.ids)
    return Batch(mx.array(ids), mx.array(targets), mx.array(starts) if starts.any() else None), passages
