"""Documents and conversations from INPUT arguments, for scoring."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gabctl.data.corpus.inputs import find_inputs
from gabctl.data.corpus.pipeline import Corpus
from gabctl.data.corpus.records import Pair, Reading, read_alike
from gabctl.data.corpus.thread_pool import ThreadPool
from gabctl.data.shards.folder import Continuation, Document
from gabctl.errors import InputError
from gabctl.tokenizer import Chat, Vocabulary
from gabctl.tokenizer.texts import CONTINUES

log = logging.getLogger(__name__)

_BYTES_AHEAD = 2 << 20  # a model reads slowly


def read_documents(
    inputs: Sequence[str | Path],
    vocabulary: Vocabulary,
    reading: Reading | None = None,
    *,
    lacking: Counter[str] | None = None,
) -> Iterator[Document]:
    """The ids of every document or conversation, with nothing added. A long document goes on in `Continuation`s.

    `lacking` gains the characters that the vocabulary cannot write.
    """
    reading = reading or Reading()
    corpus = Corpus(find_inputs((), reading, inputs).val_sources, reading, vocabulary)
    with ThreadPool(_BYTES_AHEAD) as pool:
        for batch in corpus.batches(pool):
            ids, offsets, scored, _ = corpus.encode(batch.rows, separate=False)
            for begin, end, flags in zip(offsets[:-1], offsets[1:], batch.rows.flags, strict=True):
                kind = Continuation if flags & CONTINUES else Document
                yield kind(ids[begin:end].astype(np.int32), None if scored is None else scored[begin:end])
    corpus.tally.require_meaning(corpus.name)
    corpus.tally.warn()
    if lacking is not None:
        lacking.update(corpus.tally.lacking)


def _prepared(inputs: Sequence[str | Path], reading: Reading, vocabulary: Vocabulary | None = None) -> Iterator[Any]:
    """Of a data set with several splits, only `reading.training` takes the training split."""
    found = find_inputs(inputs, reading).sources if reading.training else find_inputs((), reading, inputs).val_sources
    corpus = Corpus(found, reading, vocabulary, for_model=False)
    with ThreadPool() as pool:
        for batch in corpus.batches(pool):
            yield from batch.rows.prepared if len(batch.rows) else ()
    corpus.tally.require_meaning(corpus.name)
    corpus.tally.warn()


def read_conversations(inputs: Sequence[str | Path], reading: Reading | None = None) -> Iterator[Chat]:
    return _prepared(inputs, replace(reading or Reading(), chat=True))


def read_pairs(inputs: Sequence[str | Path], vocabulary: Vocabulary, reading: Reading) -> list[Pair]:
    pairs = list(_prepared(inputs, replace(reading, chat=True, pairs=True), vocabulary))
    if any(isinstance(read, Chat) for read in pairs):
        raise InputError('running text holds no pairs. Use records with "prompt", "chosen" and "rejected".')
    pairs = read_alike(pairs)
    if plain := sum(pair.plain for pair in pairs):
        log.info(f"{plain:,} of {len(pairs):,} pairs are read as running text, with no chat template added.")
    return pairs


def read_records(inputs: Sequence[str | Path], reading: Reading) -> Iterator[tuple[Chat, dict[str, Any]]]:
    """Each question with all the fields of its record. A list of messages comes whole, with any reply that ends it."""
    for read in _prepared(inputs, replace(reading, chat=True, replies=False, whole=True)):
        yield (read, {}) if isinstance(read, Chat) else read  # running text has no fields
