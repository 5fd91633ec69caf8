"""Learning merges from the counts of a corpus's pieces."""

import heapq
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from gabctl.errors import InputError
from gabctl.tokenizer.gab.counting import PieceCounts
from gabctl.tokenizer.gab.kernels import inlined, kernel
from gabctl.tokenizer.gab.merging import ID_BITS, MOST_IDS
from gabctl.tokenizer.gab.vocabulary import BytePairs
from gabctl.tokenizer.markers import ASSISTANT, END, END_OF_TEXT, END_THINK, THINK, USER
from gabctl.tokenizer.parsing import LONGEST_MARKER, MOST_MARKERS
from gabctl.tokenizer.texts import to_utf8

USUAL_MARKERS = (USER, ASSISTANT, END, END_OF_TEXT, THINK, END_THINK, "<|pad|>")
_NONE = -1


def reserve(extra: Iterable[str] = ()) -> BytePairs:
    """The vocabulary that training starts from: the bytes, the usual markers, and then `extra` ones."""
    markers = list(dict.fromkeys([*USUAL_MARKERS, *extra]))
    if len(markers) > MOST_MARKERS:
        raise InputError(f"a vocabulary holds at most {MOST_MARKERS:,} markers. Reserve fewer.")
    pairs: list[tuple[int, int]] = []
    for name in markers:
        if not 0 < len(name) <= LONGEST_MARKER:
            raise InputError(f"cannot reserve {name!r}: a marker has 1 to {LONGEST_MARKER} characters.")
        token, *rest = BytePairs((), pairs).encode_piece(to_utf8(name))
        for right in rest:
            pairs.append((token, right))
            token = 255 + len(pairs)
    vocabulary = BytePairs(markers, pairs)
    for name in markers:
        if vocabulary.marker(name) is None:
            raise InputError(f"cannot reserve {name!r}: its merges do not make it one id. Use a form like <|name|>.")
        if len(vocabulary.pieces(name.encode(), plain=True)) == 1:
            raise InputError(f"cannot reserve {name!r}: plain text would turn into it too. Use a form like <|name|>.")
    return vocabulary


def checked_size(size: int | None, start: BytePairs) -> int:
    if size is None:
        raise InputError("the size of the vocabulary is missing. Give it, as in --vocab-size 20000.")
    if not start.size <= size <= MOST_IDS:
        raise InputError(
            f"--vocab-size is {size:,}, but must be from {start.size:,} (the bytes and the markers) to {MOST_IDS:,}."
        )
    return size


class _Corpus(NamedTuple):
    """Every distinct piece, a position to a byte, with a gap before and after each."""

    tokens: Any  # an id is kept at its first and its last byte; _NONE in a gap
    pairs: Any  # the number of the pair that starts here, or _NONE
    pieces: Any  # the piece that this position belongs to
    weights: Any  # by piece: how often it occurs
    lengths: Any  # by id: its bytes


# The columns of the table of pairs. A pair's places are `places[begin:end]`, from left to right.
_KEY, _COUNT, _BEGIN, _END = range(4)


@inlined
def _slot(left: int, right: int, newest: int) -> int:
    """Where a new pair's number is looked up. It is of two bytes at the start, and holds the newest id after that."""
    if newest < 256:
        return left * 256 + right
    return 2 * left if right == newest else 2 * right + 1


@kernel
def _enter_pairs(corpus: _Corpus, changed: Any, newest: int, slots: Any, table: Any, known: int, places: Any) -> int:
    """Number, count and index the pairs that start at the `changed` positions. Returns how many pairs are known.

    Every occurrence of a pair appears in the round that makes its newer id, so its places never need to grow.
    """
    first = known
    for at in changed:
        left = corpus.tokens[at]
        right = corpus.tokens[at + corpus.lengths[left]]
        if right == _NONE:
            continue
        slot = _slot(left, right, newest)
        if slots[slot] < first:
            slots[slot] = known
            table[known, _KEY] = left << ID_BITS | right
            table[known, _COUNT] = table[known, _END] = 0
            known += 1
        pair = slots[slot]
        corpus.pairs[at] = pair
        table[pair, _COUNT] += corpus.weights[corpus.pieces[at]]
        table[pair, _END] += 1
    used = table[first - 1, _END] if first else 0
    for pair in range(first, known):
        size = table[pair, _END]
        table[pair, _BEGIN] = table[pair, _END] = used
        used += size
    for at in changed:
        pair = corpus.pairs[at]
        if pair != _NONE:
            places[table[pair, _END]] = at
            table[pair, _END] += 1
    return known


@inlined
def _drop_pair(corpus: _Corpus, table: Any, at: int, weight: int) -> None:
    if corpus.pairs[at] != _NONE:
        table[corpus.pairs[at], _COUNT] -= weight
        corpus.pairs[at] = _NONE


@kernel
def _merge_pair(corpus: _Corpus, table: Any, pair: int, places: Any, merged: int, changed: Any) -> int:
    """Replace a pair by `merged`. Lists the positions where new pairs may start, and returns their number."""
    count = 0
    for index in range(table[pair, _BEGIN], table[pair, _END]):
        at = places[index]
        if corpus.pairs[at] != pair:
            continue
        weight = corpus.weights[corpus.pieces[at]]
        if corpus.tokens[at - 1] != _NONE:
            before = at - corpus.lengths[corpus.tokens[at - 1]]
            _drop_pair(corpus, table, before, weight)
            if count == 0 or changed[count - 1] != before:
                changed[count] = before
                count += 1
        _drop_pair(corpus, table, at, weight)
        _drop_pair(corpus, table, at + corpus.lengths[corpus.tokens[at]], weight)
        corpus.tokens[at] = corpus.tokens[at + corpus.lengths[merged] - 1] = merged
        changed[count] = at
        count += 1
    return count


class _Pairs:
    """The corpus's adjacent pairs and their counts, kept up to date as merges are made."""

    def __init__(self, pieces: PieceCounts, size: int) -> None:
        tokens = np.insert(pieces.text.astype(np.int32), pieces.ends, _NONE)
        owners = np.cumsum(tokens == _NONE, dtype=np.int32) - 1
        self._corpus = _Corpus(tokens, np.full_like(tokens, _NONE), owners, pieces.counts, np.ones(size, np.int64))
        self._places = np.empty(3 * len(tokens), np.int32)  # each merge uses up a position and adds two places
        self._slots = np.full(max(1 << 16, 2 * size), _NONE, np.int64)
        self._table = np.empty((0, 4), np.int64)
        self._known = 0
        self._changed = np.flatnonzero(tokens != _NONE).astype(np.int32)
        # Counts only fall, so the heap needs only the pairs at or above a floor, which drops when it runs empty.
        self._heap: list[tuple[int, int, int]] = []
        self._floor = 1 << 62
        self._enter(len(self._changed), 255)

    def _enter(self, changed: int, newest: int) -> None:
        first = self._known
        if (needed := first + len(self._slots)) > len(self._table):
            table, self._table = self._table, np.empty((2 * needed, 4), np.int64)
            self._table[:first] = table[:first]
        self._known = _enter_pairs(
            self._corpus, self._changed[:changed], newest, self._slots, self._table, first, self._places
        )
        self._offer(first)

    def _offer(self, first: int) -> None:
        for pair in (self._table[first : self._known, _COUNT] >= self._floor).nonzero()[0].tolist():
            self._push(first + pair)

    def _push(self, pair: int) -> None:
        heapq.heappush(self._heap, (-self._table.item(pair, _COUNT), self._table.item(pair, _KEY), pair))

    def commonest(self) -> tuple[int, int, int] | None:
        """The most frequent pair's ids and number, the smallest of equals; None when no pair occurs twice."""
        while self._heap or self._floor > 2:
            if not self._heap:
                self._floor = max(int(self._table[: self._known, _COUNT].max(initial=0)) // 2, 2)
                self._offer(0)
                continue
            listed, key, pair = heapq.heappop(self._heap)
            count = self._table.item(pair, _COUNT)
            if count == -listed:
                return key >> ID_BITS, key & MOST_IDS, pair
            if count >= self._floor:
                self._push(pair)
        return None

    def find(self, left: int, right: int) -> int | None:
        found = np.flatnonzero(self._table[: self._known, _KEY] == left << ID_BITS | right)
        return int(found[0]) if len(found) else None

    def merge(self, left: int, right: int, pair: int | None, merged: int) -> None:
        lengths = self._corpus.lengths
        lengths[merged] = lengths[left] + lengths[right]
        if pair is not None:
            self._enter(_merge_pair(self._corpus, self._table, pair, self._places, merged, self._changed), merged)


def learn_merges(
    pieces: PieceCounts, start: BytePairs, size: int, advance: Callable[[int], object] = lambda merges: None
) -> BytePairs:
    """Extend `start` to `size` ids, or until no pair occurs twice."""
    pairs = _Pairs(pieces, size)
    merges = list(start.pairs)
    for merged, (left, right) in enumerate(merges, 256):
        pairs.merge(left, right, pairs.find(left, right), merged)
    while 256 + len(merges) < size and (best := pairs.commonest()):
        pairs.merge(*best, 256 + len(merges))
        merges.append(best[:2])
        advance(1)
    return BytePairs(start.reserved, merges)
