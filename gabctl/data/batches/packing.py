"""Whole conversations packed into rows, with no attention between them."""

from bisect import bisect_left, insort

import numpy as np

from gabctl.data.batches.feed import Row, evenly_spaced
from gabctl.data.shards.folder import Split

_OPEN_ROWS = 64  # how many rows wait for a conversation that fits them; more saves little padding


def _fitting_length(scored: np.ndarray, most: int) -> int:
    """The ids up to the end of the last reply that lies within the first `most`; 0 if none does."""
    ends = np.flatnonzero(scored[:most] & ~scored[1 : most + 1])
    return int(ends[-1]) + 1 if ends.size else 0


def _pack(sizes: np.ndarray, length: int) -> np.ndarray:
    """The row of each item: the fullest open one that has room for it."""
    rows, open_rows, count = np.empty(len(sizes), np.int32), list[tuple[int, int]](), 0
    for item, size in enumerate(sizes.tolist()):
        fullest = bisect_left(open_rows, (size, 0))
        if fullest < len(open_rows):
            room, row = open_rows.pop(fullest)
        else:
            room, row, count = length, count, count + 1
            del open_rows[: len(open_rows) // _OPEN_ROWS]
        rows[item] = row
        insort(open_rows, (room - size, row))
    return rows


class ChatBlocks:
    """A conversation longer than a row is `cut` after the last reply that fits, or `skipped` if none does."""

    def __init__(self, split: Split, length: int, seed: int) -> None:
        self._split, self._length = split, length
        self._lengths = lengths = split.lengths()
        # A conversation's last id is only a target, so it takes no position in the row.
        long = np.flatnonzero(lengths > length + 1)
        for index in long.tolist():
            lengths[index] = _fitting_length(self._read(index)[1], length + 1)
        self.cut = int(np.count_nonzero(lengths[long]))
        self.skipped = len(long) - self.cut

        order = np.random.default_rng(seed).permutation(np.flatnonzero(lengths > 1))
        rows = _pack(lengths[order] - 1, length)
        self._members = order[np.argsort(rows, kind="stable")]
        self._bounds = np.concatenate([[0], np.cumsum(np.bincount(rows))])
        self.count = len(self._bounds) - 1
        self.tokens = self.count * length

    def _read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        ids, scored = self._split[index]
        assert scored is not None
        return ids, scored

    def block(self, index: int, key: int = 0) -> Row:
        ids, targets, starts = np.zeros((3, self._length), np.int32)
        end = 0
        for member in self._members[self._bounds[index] : self._bounds[index + 1]].tolist():
            own, scored = (column[: self._lengths[member]] for column in self._read(member))
            start, end = end, end + len(own) - 1
            ids[start:end], targets[start:end], starts[start:end] = own[:-1], np.where(scored[1:], own[1:], -1), start
        targets[end:], starts[end:] = -1, end
        return Row(ids, targets, starts, np.arange(self._length) < end)

    def sample(self, context: int, most_tokens: int) -> list[Row]:
        return [self.block(index) for index in evenly_spaced(self.count, max(1, most_tokens // self._length))]
