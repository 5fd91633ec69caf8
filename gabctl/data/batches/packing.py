"""Whole conversations packed into rows, with no attention between them."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from gabctl.data.batches.feed import Row, evenly_spaced
from gabctl.data.batches.prefixes import Prefix, common_prefixes, match_prefixes
from gabctl.data.shards.folder import Document

_OPEN_ROWS = 64  # how many rows wait for a conversation that fits them; more saves little padding
_LENGTH_STEP = 128  # a GPU's fused attention wants multiples of it
_SAMPLED = 2048
_LITTLE_WASTE = 0.1  # the share of a row that is padding or prefix


class Conversations(Protocol):
    """Such as a split of a shard folder."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Document: ...

    def __iter__(self) -> Iterator[Document]: ...

    def lengths(self) -> np.ndarray: ...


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


class Profile(NamedTuple):
    """What a sample of a split's conversations says about packing them."""

    prefixes: Sequence[Prefix]
    shared: np.ndarray  # the positions that each sampled conversation's prefix takes
    own: np.ndarray  # and those that it takes itself
    tokens: int  # the whole split's own positions, estimated

    @classmethod
    def of(cls, split: Conversations, *, share_prefixes: bool) -> Profile:
        sample = [split[index] for index in evenly_spaced(len(split), _SAMPLED)]
        if not sample:
            return cls([], np.zeros(1, int), np.ones(1, int), 0)
        prefixes = common_prefixes(sample) if share_prefixes else []
        numbers, lengths = match_prefixes(sample, prefixes)
        shared = np.array([*map(len, prefixes), 0])[numbers]
        own = np.maximum(lengths - shared - 1, 1)
        return cls(prefixes, shared, own, int(own.mean() * len(split)))

    def tokens_for(self, conversations: int) -> int:
        """The length of a row that would hold so many."""
        return int(self.shared.mean() + conversations * self.own.mean())

    def row_length(self, context: int, suited: int, step: int = 0) -> int:
        """The shortest that most conversations fill well, but no longer than `suited` unless they are.

        If it can, it divides a `step` of so many tokens.
        """
        unit = _LENGTH_STEP if suited > 2 * _LENGTH_STEP else _LENGTH_STEP // 2
        shortest = _rounded_up(int(np.quantile(self.shared + self.own, 0.95)), unit)

        def waste(length: int) -> float:
            fits = self.shared + self.own <= length
            rows = sum(
                _pack(self.own[fits & (self.shared == size)], length - size).max() + 1
                for size in set(self.shared[fits].tolist())
            )
            return max(1 - self.own[fits].sum() / (length * rows), _LITTLE_WASTE)

        longest = min(4 * shortest, max(suited + _LENGTH_STEP // 2 - 1, shortest), context)
        lengths = range(shortest, longest + 1, _rounded_up(shortest // 8, unit))
        return min(lengths, key=lambda length: (step % length > 0, waste(length)), default=context)


class ChatBlocks:
    """Rows of `length` tokens. A conversation that is longer gets a longer row of its own, up to `context`.

    One that is longer still is `cut` after the last reply that fits, or `skipped` if none does. Conversations that open
    with the same one of `prefixes` go into rows that hold it once, at their start.
    """

    def __init__(
        self, split: Conversations, length: int, seed: int, context: int | None = None, prefixes: Sequence[Prefix] = ()
    ) -> None:
        self._split, self._length, self._context = split, length, context or length
        numbers, lengths = match_prefixes(split, prefixes) if prefixes else (np.full(len(split), -1), split.lengths())
        self._prefixes, self._prefix_numbers, self._lengths = [*prefixes, ()], numbers, lengths
        # A conversation's last id is only a target, so it takes no position in the row.
        long = np.flatnonzero(lengths > self._context + 1)
        for index in long.tolist():
            lengths[index] = _fitting_length(self._read(index)[1], self._context + 1)
        self.cut = int(np.count_nonzero(lengths[long]))
        self.skipped = len(long) - self.cut
        self.longest = self._row_length(int(lengths.max(initial=1)) - 1)

        order = np.random.default_rng(seed).permutation(np.flatnonzero(lengths > 1))
        rows = np.full(len(order), -1)
        for number, prefix in enumerate([(), *prefixes], -1):
            alike, room = numbers[order] == number, max(length - len(prefix), 1)
            sizes = np.minimum(lengths[order[alike]] - len(prefix) - 1, room)
            rows[alike] = rows.max(initial=-1) + 1 + _pack(sizes, room)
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

    def contents(self, index: int) -> tuple[list[int], Prefix]:
        """The conversations in a row, and the prefix that they follow."""
        members = self._members[self._bounds[index] : self._bounds[index + 1]].tolist()
        return members, self._prefixes[self._prefix_numbers[members[0]]]

    def block(self, index: int, key: int = 0) -> Row:
        members, prefix = self.contents(index)
        length = self._row_length(int(self._lengths[members[0]]) - 1)
        ids, starts, shared = np.zeros((3, length), np.int32)
        targets, end = np.full(length, -1, np.int32), len(prefix)
        ids[:end] = prefix
        for member in members:
            own, scored = (column[len(prefix) : self._lengths[member]] for column in self._read(member))
            start, end = end, end + len(own) - 1
            ids[start:end], targets[start:end], starts[start:end] = own[:-1], np.where(scored[1:], own[1:], -1), start
        starts[end:], shared[len(prefix) : end] = end, len(prefix)
        return Row(ids, targets, starts, np.arange(length) < end, shared if prefix else None)

    def sample(self, context: int, most_tokens: int) -> list[Row]:
        return [self.block(index) for index in evenly_spaced(self.count, max(1, most_tokens // self._length))]
