"""A corpus in any of its forms, as batches of rows."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from gabctl.data.corpus.blocks import BLOCK_BYTES, Block, Parsed
from gabctl.data.corpus.readers import read_blocks
from gabctl.data.corpus.records import Layout, Reading
from gabctl.data.corpus.sources import Source, Stream, Unreadable, open_source
from gabctl.data.corpus.tally import Tally
from gabctl.data.corpus.thread_pool import ThreadPool
from gabctl.errors import InputError
from gabctl.tokenizer import Vocabulary
from gabctl.tokenizer.texts import Texts

log = logging.getLogger(__name__)


class Cursor(NamedTuple):
    """How far reading has come: the sources before this one, and some of its blocks."""

    source: int = 0
    blocks: int = 0
    stored: int = 0  # the same, in bytes of all the files


@dataclass(frozen=True)
class TextBatch:
    rows: Texts
    tally: Tally
    cursor: Cursor  # after it
    layout: Layout  # of its last record

    @property
    def size(self) -> int:
        return len(self.rows.text)


class Encoded(NamedTuple):
    ids: np.ndarray
    offsets: np.ndarray
    scored: np.ndarray | None
    text_bytes: int


class Corpus:
    """The same sources always give the same batches, whatever the number of threads."""

    def __init__(
        self, sources: Sequence[Source], reading: Reading, vocabulary: Vocabulary | None, *, for_model: bool = True
    ) -> None:
        """Conversations are read for the vocabulary's template, unless it is not `for_model` but still to be learnt."""
        self.digests: dict[Source, bytes] = {}  # of the files that have been read from start to end
        self.sources, self.reading, self._vocabulary = sources, reading, vocabulary
        self._template = vocabulary.template if vocabulary and reading.chat and for_model else None
        self.tally = Tally()  # of the latest pass, so far
        self._warned = False

    @property
    def name(self) -> str:
        others = len(self.sources) - 1
        return self.sources[0].name + (f" and {others:,} more" if others else "")

    def _blocks(self, source: Source) -> Iterator[Block]:
        try:
            with open_source(source) as file:
                if not (stream := Stream(source, file)).is_blank:
                    yield from read_blocks(stream, self.reading, self._vocabulary)
                elif source.named:
                    raise Unreadable("the input is empty. Leave it out")
            if stream.position == source.size:
                self.digests[source] = stream.hash.digest()
        except Unreadable as error:
            # As a block, it is reported in its turn, after any fault that comes earlier in the file.
            fault = f"{error}{'' if source.named else ', leave the file out with --exclude'}"
            yield Block(partial(Parsed.reject, place=source.name, fault=fault), 0, source.size or 0)

    def _groups(self, start: Cursor) -> Iterator[tuple[list[Block], Cursor]]:
        """Blocks, with those of small files taken together."""
        group: list[Block] = []
        size = 0
        before = sum(source.size or 0 for source in self.sources[: start.source])
        for index, source in enumerate(self.sources[start.source :], start.source):
            for count, block in enumerate(self._blocks(source), 1):
                if (index, count) <= (start.source, start.blocks):
                    continue
                group.append(block)
                size += block.size
                cursor = Cursor(index, count, before + min(block.stored, source.size or block.stored))
                if size >= BLOCK_BYTES * 3 // 4:
                    yield group, cursor
                    group, size = [], 0
            before += source.size or 0
        if group:
            yield group, cursor

    def _parse(self, group: tuple[list[Block], Cursor]) -> TextBatch:
        parsed = Parsed(self.reading, self._vocabulary, self._template)
        for block in group[0]:
            block.parse(parsed)
        rows = parsed.rows()
        lacking = self._vocabulary.lacking(rows.text) if self._vocabulary else {}
        tally = Tally(len(rows.text), parsed.skipped, parsed.first_fault, dict(parsed.left_out), dict(lacking))
        return TextBatch(rows, tally, group[1], parsed.layout)

    def batches(self, pool: ThreadPool, start: Cursor | None = None) -> Iterator[TextBatch]:
        """Read from the beginning, or from the `cursor` of an earlier batch."""
        found, self.tally = start is not None, Tally()
        groups = self._groups(start or Cursor())
        for batch in pool.in_order(self._parse, groups, lambda group: sum(block.size for block in group[0])):
            if batch.tally.first_fault and not self._warned:
                self._warned = True
                log.warning(f"skipping bad input, first at {batch.tally.first_fault}")
            if not found and len(batch.rows) and (read := batch.layout.describe()):
                log.info(f"In {self.name}, {read}.")
            found = found or len(batch.rows) > 0
            self.tally += batch.tally
            yield batch
        if not found:
            raise InputError(f"{self.name}: {self.tally.why_empty()}, so there is nothing to read.")

    def encode(self, rows: Texts, *, separate: bool) -> Encoded:
        assert self._vocabulary
        try:
            if self._template:
                return Encoded(*self._template.encode_rows(rows), int(rows.lengths.sum()))
            ids, offsets = self._vocabulary.encode_rows(rows, separate=separate)
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None
        return Encoded(ids, offsets, None, int(rows.lengths.sum()))


def reporting(batches: Iterator[TextBatch], advance: Callable[[int], object], done: int = 0) -> Iterator[TextBatch]:
    """Pass batches on, telling `advance` how many stored bytes each one took."""
    for batch in batches:
        advance(max(batch.cursor.stored - done, 0))
        done = max(done, batch.cursor.stored)
        yield batch
