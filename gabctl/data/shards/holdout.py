"""Which rows are held out. A row's content decides, so equal rows share a side, and keep it as the corpus grows."""

from collections.abc import Iterator

import msgspec
import numpy as np

from gabctl.data.corpus.pipeline import TextBatch
from gabctl.data.shards.row_keys import row_keys
from gabctl.tokenizer import Vocabulary
from gabctl.tokenizer.texts import CLOSES, LONGEST_WHOLE, MARKED, Texts

_LOOK_AHEAD_BYTES = 64 << 20
_LARGEST_SHARE = 1 / 4
_TAIL_SHARE = 1 / 10


class HoldOut(msgspec.Struct):
    """Rows whose key is below `threshold` are held out, and so is the row with the key `chosen`."""

    threshold: int = 0
    chosen: int | None = None
    tail_only: bool = False  # only the end of the chosen row is held out

    def divide(self, rows: Texts, vocabulary: Vocabulary) -> tuple[Texts, Texts]:
        """The training rows and the held-out ones."""
        keys = row_keys(rows)
        held = keys < self.threshold
        if self.chosen is not None:
            held |= keys == self.chosen
        if not self.tail_only:
            return rows.take(~held), rows.take(held)
        cuts = rows.ends.copy()
        cuts[held] = [_tail_start(rows, row, vocabulary) for row in np.flatnonzero(held).tolist()]
        held = cuts < rows.ends
        heads = Texts(rows.text, rows.begins, cuts, np.where(held, rows.flags & ~np.uint8(CLOSES), rows.flags))
        return heads, Texts(rows.text, cuts, rows.ends, rows.flags).take(held)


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


def _replay(seen: list[TextBatch], rest: Iterator[TextBatch]) -> Iterator[TextBatch]:
    while seen:
        yield seen.pop(0)
    yield from rest
