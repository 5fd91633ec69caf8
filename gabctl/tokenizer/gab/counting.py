"""Counting a corpus's distinct pieces, which is all that training needs of it."""

from typing import Any

import numpy as np

from gabctl.errors import InputError
from gabctl.tokenizer.gab.kernels import PIECES_AT_ONCE, digest, inlined, kernel, word_at
from gabctl.tokenizer.gab.splitting import Rules, split, unsigned
from gabctl.tokenizer.texts import MARKED, Texts

_MOST_BYTES = 1 << 30  # with a gap after each piece, training's positions then fit 32 bits
_NUMBER = (1 << 32) - 1


@inlined
def _same(text: Any, begin: int, other: Any, other_begin: int, size: int) -> bool:
    for at in range(0, size, 8):
        if word_at(text, begin + at, begin + size) != word_at(other, other_begin + at, other_begin + size):
            return False
    return True


@kernel
def _count(text: Any, rows: Any, weights: Any, rules: Rules, bounds: Any, table: Any, distinct: int) -> int:
    """Add each row's pieces to a table that has room for them, and return how many distinct ones it now holds.

    A slot holds the top half of a piece's hash and its number, counting from 1.
    """
    begins, ends, flags = rows
    slots, kept, kept_ends, counts = table
    for row in range(len(ends)):
        done = begins[row]
        while done < ends[row]:
            pieces = split(text, done, ends[row], rules, flags[row] & MARKED != 0, bounds)
            done = bounds[pieces]
            for piece in range(pieces):
                begin = bounds[unsigned(piece)]
                size = bounds[unsigned(piece + 1)] - begin
                key = digest(text, begin, begin + size)
                slot = key & len(slots) - 1
                while slots[unsigned(slot)]:
                    number = (slots[unsigned(slot)] & _NUMBER) - 1
                    if (slots[unsigned(slot)] ^ key) >> 32 == 0:
                        first = kept_ends[unsigned(number)]
                        if kept_ends[unsigned(number + 1)] - first == size and _same(text, begin, kept, first, size):
                            counts[unsigned(number)] += weights[row]
                            break
                    slot = slot + 1 & len(slots) - 1
                else:
                    for at in range(size):
                        kept[kept_ends[distinct] + at] = text[begin + at]
                    kept_ends[distinct + 1] = kept_ends[distinct] + size
                    counts[distinct] = weights[row]
                    distinct += 1
                    slots[slot] = key & ~_NUMBER | distinct
    return distinct


class PieceCounts:
    """How often each piece occurs: `text[ends[i]:ends[i + 1]]` does `counts[i]` times. For one thread at a time."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._allocate(0, 0)

    def _allocate(self, pieces: int, size: int) -> None:
        self._distinct = 0
        self._slots = np.zeros(1 << (pieces * 3 // 2).bit_length(), np.int64)
        self._text = np.empty(size, np.uint8)
        self._ends = np.zeros(pieces + 1, np.int64)
        self._counts = np.empty(pieces, np.int64)

    @property
    def ends(self) -> np.ndarray:
        return self._ends[: self._distinct + 1]

    @property
    def text(self) -> np.ndarray:
        return self._text[: self.ends[-1]]

    @property
    def counts(self) -> np.ndarray:
        return self._counts[: self._distinct]

    def _as_rows(self) -> tuple[Texts, np.ndarray]:
        """A piece splits into itself, so counts can be added to a table as weighted rows."""
        flags = np.full(self._distinct, MARKED, np.uint8)
        return Texts(self.text.tobytes(), self.ends[:-1], self.ends[1:], flags), self.counts

    def _add(self, rows: Texts, weights: np.ndarray, most_pieces: int) -> None:
        pieces, size = self._distinct + most_pieces, len(self.text) + int(rows.lengths.sum())
        if pieces > len(self._counts) or size > len(self._text):
            before = self._as_rows()
            self._allocate(2 * pieces, 4 * size)
            self._add(*before, len(before[0]))
        spans, table = (rows.begins, rows.ends, rows.flags), (self._slots, self._text, self._ends, self._counts)
        bounds = np.empty(PIECES_AT_ONCE, np.int64)
        self._distinct = _count(rows.array, spans, weights, self._rules, bounds, table, self._distinct)
        if len(self.text) > _MOST_BYTES:
            raise InputError(f"the corpus has over {_MOST_BYTES >> 30} GiB of distinct pieces. Pass --max-bytes.")

    def add(self, rows: Texts) -> None:
        self._add(rows, np.ones(len(rows), np.int64), int(rows.lengths.sum()))

    def absorb(self, other: PieceCounts) -> None:
        self._add(*other._as_rows(), other._distinct)
