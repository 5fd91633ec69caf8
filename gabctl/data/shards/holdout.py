"""Which rows are held out. A row's content decides, so equal rows share a side, and keep it as the corpus grows."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from gabctl.data.corpus.pipeline import TextBatch
from gabctl.tokenizer import Vocabulary
from gabctl.tokenizer.gab.kernels import digest, kernel
from gabctl.tokenizer.gab.sections import is_space
from gabctl.tokenizer.texts import CLOSES, CONTINUES, LONGEST_WHOLE, MARKED, Texts, to_utf8

USUAL_FRACTION = 0.01
# That fraction of a small set of conversations is too few to judge a model by, so more are held out by default.
_ENOUGH_CONVERSATIONS, _LARGEST_FRACTION = 200, 0.1
_LOOK_AHEAD_BYTES = 64 << 20
_LARGEST_SHARE = 1 / 4
_TAIL_SHARE = 1 / 10


@kernel
def _hash_rows(text: Any, begins: Any, ends: Any, keys: Any) -> None:
    for row in range(len(keys)):
        begin, end = begins[row], ends[row]
        while begin < end and is_space(text[begin]):
            begin += 1
        while begin < end and is_space(text[end - 1]):
            end -= 1
        keys[row] = digest(text, begin, end)


def row_keys(rows: Texts) -> np.ndarray:
    """A hash of each row, without the white space around it."""
    keys = np.empty(len(rows), np.int64)
    _hash_rows(rows.array, rows.begins, rows.ends, keys)
    return keys.view(np.uint64)


class HoldOut(msgspec.Struct):
    """Rows whose key is below `threshold` are held out, and so is the row with the key `chosen`."""

    threshold: int = 0
    chosen: int | None = None
    tail_only: bool = False  # only the end of the chosen row is held out

    def divide(self, rows: Texts, vocabulary: Vocabulary) -> tuple[Texts, Texts, np.ndarray]:
        """The training rows, the held-out ones, and which of `rows` those came from."""
        keys = row_keys(rows)
        held = keys < self.threshold
        if self.chosen is not None:
            held |= keys == self.chosen
        if not self.tail_only:
            return rows.take(~held), rows.take(held), held
        cuts = rows.ends.copy()
        cuts[held] = [_tail_start(rows, row, vocabulary) for row in np.flatnonzero(held).tolist()]
        held = cuts < rows.ends
        heads = Texts(rows.text, rows.begins, cuts, np.where(held, rows.flags & ~np.uint8(CLOSES), rows.flags))
        return heads, Texts(rows.text, cuts, rows.ends, rows.flags | CONTINUES).take(held), held


def _tail_start(rows: Texts, row: int, vocabulary: Vocabulary) -> int:
    """Where the last tenth or so of a row begins, between two pieces; the row's end if it is a single piece."""
    begin, end = int(rows.begins[row]), int(rows.ends[row])
    if end - begin > LONGEST_WHOLE:
        return end
    pieces = vocabulary.pieces(rows.text[begin:end], plain=not rows.flags[row] & MARKED)
    return end - sum(map(len, pieces[max(int(len(pieces) * (1 - _TAIL_SHARE)), 1) :]))


def choose_hold_out(batches: Iterator[TextBatch], fraction: float, chat: bool) -> tuple[HoldOut, Iterator[TextBatch]]:
    """Hold out about `fraction` of the rows. Returns the batches again, since it reads until both sides have a row.

    A corpus so small that one side stays empty gives up the row that a larger fraction would take first.
    """
    threshold = int(fraction * 2**64)
    if not threshold:
        return HoldOut(), batches
    seen: list[TextBatch] = []
    keys = np.empty(0, np.uint64)
    for batch in batches:
        seen.append(batch)
        keys = np.concatenate([keys, row_keys(batch.rows)])
        if len(keys) and keys.min() < threshold <= keys.max():
            return HoldOut(threshold), _replay(seen, batches)
        if len(keys) and sum(earlier.size for earlier in seen) > _LOOK_AHEAD_BYTES:
            return HoldOut(threshold, int(keys.min())), _replay(seen, batches)
    lengths = np.concatenate([batch.rows.lengths for batch in seen])
    share = lengths[keys == keys.min()].sum() / lengths.sum()
    if chat and share == 1:
        return HoldOut(), iter(seen)
    return HoldOut(0, int(keys.min()), not chat and bool(share > max(_LARGEST_SHARE, fraction))), iter(seen)


def choose_for_conversations(
    batches: Iterator[TextBatch], stored_bytes: int | None
) -> tuple[HoldOut, Iterator[TextBatch]]:
    """Hold out a tenth of the conversations, but only as many as are enough, unless the usual fraction is more."""
    seen: list[TextBatch] = []
    rows = size = 0
    fraction = USUAL_FRACTION
    for batch in batches:
        seen.append(batch)
        rows, size = rows + len(batch.rows), size + batch.size
        if rows * USUAL_FRACTION >= _ENOUGH_CONVERSATIONS:
            break
        if size > _LOOK_AHEAD_BYTES:  # long conversations; the files' size says how many there are
            expected = rows * max((stored_bytes or 0) / max(batch.cursor.stored, 1), 1)
            fraction = min(max(_ENOUGH_CONVERSATIONS / expected, USUAL_FRACTION), _LARGEST_FRACTION)
            break
    else:
        keys = np.unique(np.concatenate([row_keys(batch.rows) for batch in seen]))
        if count := min(int(len(keys) * _LARGEST_FRACTION), _ENOUGH_CONVERSATIONS):
            return HoldOut(int(keys[count])), iter(seen)
    return choose_hold_out(_replay(seen, batches), fraction, chat=True)


def held_out_prompts(prompts: Sequence[str], fraction: float | None) -> np.ndarray:
    """Which of these examples to hold out: a `fraction` of the different prompts, or as many as for conversations."""
    keys = np.array([xxh3_64_intdigest(to_utf8(prompt)) for prompt in prompts], np.uint64)
    different = np.unique(keys)
    if fraction is None:
        fraction = min(max(_ENOUGH_CONVERSATIONS / len(different), USUAL_FRACTION), _LARGEST_FRACTION)
    return keys < different[min(math.ceil(fraction * len(different)), len(different) - 1)]


def _replay(seen: list[TextBatch], rest: Iterator[TextBatch]) -> Iterator[TextBatch]:
    while seen:
        yield seen.pop(0)
    yield from rest
