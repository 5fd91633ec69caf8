"""Whole conversations packed into rows, with no attention between them."""

from bisect import bisect_left, insort

import numpy as np

from gabctl.data.batches.feed import Row, evenly_spaced
from gabctl.data.shards.folder import Split

_OPEN_ROWS = 64  # how many rows wait for a conversation that fits them; more saves little padding
_LENGTH_STEP = 128  # a GPU's fused attention wants multiples of it
_SAMPLED = 2048
_LITTLE_PADDING = 0.1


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


def _rounded_up(size: int, step: int) -> int:
    return -(-size // step) * step


def row_length(split: Split, context: int) -> int:
    """A short length of row, so that a small set still makes many steps, which most conversations fill well."""
    lengths = split.lengths()
    if not len(lengths):
        return min(_LENGTH_STEP, context)
    sizes = np.maximum(lengths[evenly_spaced(len(lengths), _SAMPLED)] - 1, 1)
    shortest = _rounded_up(int(np.quantile(sizes, 0.95)), _LENGTH_STEP)

    def padding(length: int) -> float:
        fitting = sizes[sizes <= length]
        return max(1 - fitting.sum() / (length * (_pack(fitting, length).max() + 1)), _LITTLE_PADDING)

    step = _rounded_up(shortest // 8, _LENGTH_STEP)
    return min(range(shortest, min(4 * shortest, context) + 1, step), key=padding, default=context)


class ChatBlocks:
    """Rows of `length` tokens. A conversation that is longer gets a longer row of its own, up to `context`.

    One that is longer still is `cut` after the last reply that fits, or `skipped` if none does.
    """

    def __init__(self, split: Split, length: int, seed: int, context: int | None = None) -> None:
        self._split, self._length, self._context = split, length, context or length
        self._lengths = lengths = split.lengths()
        # A conversation's last id is only a target, so it takes no position in the row.
        long = np.flatnonzero(lengths > self._context + 1)
        for index in long.tolist():
            lengths[index] = _fitting_length(self._read(index)[1], self._context + 1)
        self.cut = int(np.count_nonzero(lengths[long]))
        self.skipped = len(long) - self.cut
        self.longest = self._row_length(int(lengths.max(initial=1)) - 1)

        order = np.random.default_rng(seed).permutation(np.flatnonzero(lengths > 1))
        rows = _pack(np.minimum(lengths[order] - 1, length), length)
        self._members = order[np.argsort(rows, kind="stable")]
        self._bounds = np.concatenate([[0], np.cumsum(np.bincount(rows))])
        self.examples, self.count = len(order), len(self._bounds) - 1
        self.tokens = self.count * length

    def _row_length(self, size: int) -> int:
        """There are four lengths to each doubling, since a GPU compiles the step again for each."""
        if size <= self._length:
            return self._length
        return min(_rounded_up(size, max(_LENGTH_STEP, (1 << size.bit_length()) // 8)), self._context)

    def _read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        ids, scored = self._split[index]
        assert scored is not None
        return ids, scored

    def block(self, index: int, key: int = 0) -> Row:
        members = self._members[self._bounds[index] : self._bounds[index + 1]].tolist()
        length = self._row_length(int(self._lengths[members[0]]) - 1)
        ids, targets, starts = np.zeros((3, length), np.int32)
        end = 0
        for member in members:
            own, scored = (column[: self._lengths[member]] for column in self._read(member))
            start, end = end, end + len(own) - 1
            ids[start:end], targets[start:end], starts[start:end] = own[:-1], np.where(scored[1:], own[1:], -1), start
        targets[end:], starts[end:] = -1, end
        return Row(ids, targets, starts, np.arange(length) < end)

    def sample(self, context: int, most_tokens: int) -> list[Row]:
        return [self.block(index) for index in evenly_spaced(self.count, max(1, most_tokens // self._length))]
