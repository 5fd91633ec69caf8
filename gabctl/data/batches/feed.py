"""Batches from shard folders: shuffled by a seed, mixed in given shares, and found from one number.

Each folder is cut into blocks of equal length, and every pass takes them in another order. The folders' blocks take
turns in one endless stream. Nothing is stored per block or carried between steps, so a position in that stream is all
the state there is, and a corpus of any size takes the same memory.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from hashlib import blake2b
from itertools import groupby
from typing import NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from gabctl.data.shards.folder import Split
from gabctl.model import Batch

_FEISTEL_ROUNDS = 6
_FEWEST_LOGITS = 128


def _hash(*numbers: int) -> int:
    return int.from_bytes(blake2b(repr(numbers).encode(), digest_size=8).digest(), "little")


def shuffled(index: int, count: int, key: int) -> int:
    """The item at `index` of a random order of `count`: a Feistel network, applied until it lands in range."""
    bits = ((count - 1).bit_length() + 1) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ (_hash(key, turn, right) & mask)
        if (index := left << bits | right) < count:
            return index


def evenly_spaced(count: int, most: int) -> list[int]:
    """All of `count` indices, or `most` of them, evenly spaced."""
    return [index * count // min(count, most) for index in range(min(count, most))]


class Row(NamedTuple):
    """A `Batch` in NumPy, of one row."""

    ids: np.ndarray
    targets: np.ndarray
    starts: np.ndarray | None = None
    real: np.ndarray | None = None
    shared: np.ndarray | None = None
    holes: np.ndarray | None = None
    replies: np.ndarray | None = None  # the number of each token's reply, where they are scored one by one


def stacked(rows: Sequence[Row]) -> Batch:
    ids, targets, starts, real, shared, holes = (
        None if column[0] is None else mx.array(np.stack(column))
        for column in zip(*(row[:-1] for row in rows), strict=True)
    )
    assert ids is not None and targets is not None
    scored = sum(int(np.count_nonzero(row.targets >= 0)) for row in rows)
    # A GPU compiles the step again for each bound, so there are few.
    most_scored = 0 if starts is None else min(1 << max(scored - 1, _FEWEST_LOGITS - 1).bit_length(), ids.size)
    return Batch(ids, targets, starts, real, shared, most_scored, holes)


def deal(rows: Sequence[Row], micro_tokens: int) -> list[list[Row]]:
    """Deal rows into groups of at most `micro_tokens`, or of one row. Neighbours, cut from one text, go apart."""

    def shape(row: Row) -> tuple[int, bool]:
        return len(row.ids), row.shared is None

    groups = []
    for (length, _), group in groupby(sorted(rows, key=shape), shape):
        alike = list(group)
        count = -(-len(alike) // max(1, micro_tokens // length))
        groups += [alike[first::count] for first in range(count)]
    return groups


def micro_batches(rows: Sequence[Row], micro_tokens: int) -> list[Batch]:
    return list(map(stacked, deal(rows, micro_tokens)))


class Blocks(Protocol):
    """A split as `count` rows of one length."""

    count: int
    tokens: int  # in one pass, padding included

    def block(self, index: int, key: int) -> Row:
        """`key` differs from pass to pass."""

    def sample(self, context: int, most_tokens: int) -> list[Row]:
        """Rows for measuring a loss, always the same ones."""


class TextBlocks:
    """The token stream as a ring, cut at other positions in every pass."""

    def __init__(self, split: Split, length: int) -> None:
        self._split, self._length = split, length
        self.tokens = max(split.tokens - 1, 0)  # the first is no one's target
        self.count = -(-self.tokens // length)

    def block(self, index: int, key: int) -> Row:
        start, missing, pieces = (key + index * self._length) % self.tokens, self._length, []
        while missing:
            pieces.append(self._split.read(start, missing + 1))
            start, missing = 0, missing - (len(pieces[-1]) - 1)
        return Row(np.concatenate([piece[:-1] for piece in pieces]), np.concatenate([piece[1:] for piece in pieces]))

    def sample(self, context: int, most_tokens: int) -> list[Row]:
        rows = []
        for window in evenly_spaced(-(-self.tokens // context), max(1, most_tokens // context)):
            ids = self._split.read(window * context, context + 1)
            padding = 0, context + 1 - len(ids)
            rows.append(Row(np.pad(ids[:-1], padding), np.pad(ids[1:], padding, constant_values=-1)))
        return rows


@dataclass(frozen=True)
class Dataset:
    """One shard folder of a mix."""

    name: str
    share: Fraction
    train: Blocks
    val: Blocks

    def held_out(self, context: int, most_tokens: int, micro_tokens: int) -> list[Batch]:
        return micro_batches(self.val.sample(context, most_tokens), micro_tokens)


class Feed:
    """The stream of blocks of `length` tokens. The datasets' shares add up to 1."""

    def __init__(self, datasets: Sequence[Dataset], length: int, seed: int) -> None:
        self.datasets, self._length, self._seed = datasets, length, seed
        self.tokens = sum(dataset.train.tokens for dataset in datasets)

    def block(self, index: int) -> Row:
        # Each dataset takes its share, evenly spaced, of the turns that those before it have left.
        left = Fraction(1)
        for number, dataset in enumerate(self.datasets):
            share = dataset.share / left
            taken = int(index * share)
            if int((index + 1) * share) > taken:
                epoch, turn = divmod(taken, dataset.train.count)
                key = _hash(self._seed, number, epoch)
                return dataset.train.block(shuffled(turn, dataset.train.count, key), key)
            index, left = index - taken, left - dataset.share
        raise AssertionError("the last dataset takes every turn that is left")

    def rows(self, position: int, count: int, context: int) -> Iterator[Row]:
        first, offset = divmod(position, self._length)
        blocks = [self.block(first + n) for n in range(-(-(offset + count * context) // self._length))]
        if context == self._length:  # then a block is a row, even one that a long conversation has stretched
            yield from blocks
            return
        columns = [np.concatenate(column) for column in zip(*blocks, strict=True) if column[0] is not None]
        for start in range(offset, offset + count * context, context):
            yield Row(*(column[start : start + context] for column in columns))

    def take(self, position: int, rows: int, context: int, micro_tokens: int) -> tuple[list[Batch], int]:
        """One step's micro-batches from this position in the stream, and the position after them."""
        position += -position % context  # so that rows do not straddle blocks after the context has grown
        return micro_batches(list(self.rows(position, rows, context)), micro_tokens), position + rows * context
