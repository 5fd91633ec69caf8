"""Whole documents and conversations from INPUT arguments, for scoring."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gabctl.data.corpus.records import Reading
from gabctl.data.corpus.sources import find_sources
from gabctl.data.corpus.thread_pool import ThreadPool
from gabctl.data.shards.folder import Document
from gabctl.tokenizer import Message, Vocabulary
from gabctl.tokenizer.texts import CLOSES

if TYPE_CHECKING:
    from gabctl.data.corpus.pipeline import Corpus


def _open_corpus(inputs: Sequence[str | Path], reading: Reading, vocabulary: Vocabulary | None) -> "Corpus":
    from gabctl.data.corpus.pipeline import Corpus  # it loads Numba, which this package's other users do without

    return Corpus(
        find_sources(inputs), reading, vocabulary, vocabulary.template if vocabulary and reading.chat else None
    )


def read_documents(
    inputs: Sequence[str | Path], vocabulary: Vocabulary, reading: Reading | None = None
) -> Iterator[Document]:
    """The ids of every document or conversation, with nothing added."""
    corpus = _open_corpus(inputs, reading or Reading(), vocabulary)
    sections: list[np.ndarray] = []
    with ThreadPool() as pool:
        for batch in corpus.batches(pool):
            ids, offsets, scored, _ = corpus.encode(batch.rows, vocabulary, separate=False)
            for begin, end, flags in zip(offsets[:-1], offsets[1:], batch.rows.flags, strict=True):
                sections.append(ids[begin:end])
                if flags & CLOSES:
                    whole, sections = np.concatenate(sections, dtype=np.int32), []
                    yield Document(whole, None if scored is None else scored[begin:end])
    if sections:  # the end of the last document was skipped as bad
        yield Document(np.concatenate(sections, dtype=np.int32), None)


def read_conversations(inputs: Sequence[str | Path], reading: Reading | None = None) -> Iterator[list[Message]]:
    """The messages of every conversation."""
    corpus = _open_corpus(inputs, replace(reading or Reading(), chat=True), None)
    with ThreadPool() as pool:
        for batch in corpus.batches(pool):
            yield from (list(chat.messages) for chat in (batch.rows.prepared if len(batch.rows) else ()))
