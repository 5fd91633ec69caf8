"""Counting what a vocabulary is learnt from, over a whole corpus or a sample of it."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from gabctl.data.corpus.pipeline import Corpus, reporting
from gabctl.data.corpus.thread_pool import ThreadPool
from gabctl.tokenizer import BytePairs
from gabctl.tokenizer.characters import Characters, code_points
from gabctl.tokenizer.gab.counting import PieceCounts
from gabctl.tokenizer.texts import Texts

_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass
class Sample:
    """The rows to learn from. With `max_bytes` the corpus is read twice, first to learn its size."""

    corpus: Corpus
    max_bytes: int | None = None
    advance: Callable[[int], object] = lambda stored_bytes: None
    text_bytes: int = 0

    def rows(self, pool: ThreadPool) -> Iterator[Texts]:
        share = 1.0
        if self.max_bytes:
            share = self.max_bytes / sum(batch.size for batch in reporting(self.corpus.batches(pool), self.advance))
        passed = 0
        for batch in reporting(self.corpus.batches(pool), self.advance):
            rows = batch.rows
            if self.max_bytes and share < 1:
                # Multiples of the golden ratio spread evenly over any stretch, and fall in with no period.
                rows = rows.take(np.arange(passed, passed + len(rows)) * _GOLDEN_RATIO % 1 < share)
                rows = rows.take(self.text_bytes + np.cumsum(rows.lengths) - rows.lengths < self.max_bytes)
            passed += len(batch.rows)
            self.text_bytes += int(rows.lengths.sum())
            yield rows


def count_pieces(sample: Sample, start: BytePairs) -> PieceCounts:
    by_thread: dict[int, PieceCounts] = {}

    def count(rows: Texts) -> None:
        by_thread.setdefault(threading.get_ident(), PieceCounts(start.rules)).add(rows)

    with ThreadPool() as pool:
        for _ in pool.in_order(count, sample.rows(pool), lambda rows: len(rows.text)):
            pass
    total = by_thread.popitem()[1]
    while by_thread:
        total.absorb(by_thread.popitem()[1])
    return total


def learn_characters(sample: Sample, size: int | None) -> Characters:
    """The corpus's characters, or its `size` commonest, in order. A newline is always one: it stands for the rest."""
    counts = np.zeros(0x110000, np.int64)
    with ThreadPool() as pool:
        for rows in sample.rows(pool):
            found = np.bincount(code_points(b"".join(rows).decode(errors="ignore")))  # ignoring chat's stand-ins
            counts[: len(found)] += found
    counts[ord("\n")] = counts.max() + 1
    commonest = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)][:size]
    return Characters([chr(point) for point in sorted(commonest.tolist())])
