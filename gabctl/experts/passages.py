"""A sample of the user's text, in passages that a model reads one by one."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gabctl.data import Document, Reading, is_shard_folder, open_shards, read_documents
from gabctl.errors import InputError
from gabctl.formats import ModelFile
from gabctl.formats.reader import own_vocabulary
from gabctl.infer.scoring import with_start

_TEXT_LENGTH = 512  # tokens in a passage
_CONVERSATION_LENGTH = 2048  # longer, so that a reply keeps its question


class Sample(NamedTuple):
    passages: list[Document]  # in the order of the text
    tokens_left_out: int


def count_tokens(passages: Iterable[Document]) -> int:
    return sum(len(passage.ids) for passage in passages)


def cut(document: Document, length: int) -> Iterator[Document]:
    ids, scored = document
    for start in range(0, len(ids), length):
        span = slice(start, start + length)
        yield Document(ids[span].copy(), None if scored is None else scored[span].copy())


def sample_passages(inputs: Sequence[str], reading: Reading, model: ModelFile, tokens: int) -> Sample:
    """Passages from all over some files and shard folders, drawn until they have `tokens`, and alike on every call."""
    vocabulary, random, total = own_vocabulary(model), np.random.default_rng(0), 0

    def documents() -> Iterator[Document]:
        nonlocal total
        for shards in map(open_shards, filter(is_shard_folder, inputs)):
            shards.require_vocabulary(vocabulary, model.files[0])
            rows = len(shards.train)
            total += shards.train.tokens
            yield from (shards.train[row] for row in range(0, rows, max(rows // tokens, 1)))
        if files := [name for name in inputs if not is_shard_folder(name)]:
            for read in read_documents(files, vocabulary, reading):
                yield (document := with_start(vocabulary, read))
                total += len(document.ids)

    drawn: list[tuple[float, int, Document]] = []  # a heap of the highest random numbers so far
    held = number = 0
    for document in documents():
        longest = min(_TEXT_LENGTH, tokens) if document.scored is None else _CONVERSATION_LENGTH
        for passage in cut(document, min(longest, model.config.context)):
            heapq.heappush(drawn, (random.random(), number := number + 1, passage))
            held += len(passage.ids)
            while held - len(drawn[0][2].ids) >= tokens:
                held -= len(heapq.heappop(drawn)[2].ids)
    if not held:
        raise InputError(f"{inputs[0]} has no tokens to run the model on. Name other text.")
    return Sample([passage for _, _, passage in sorted(drawn, key=lambda entry: entry[1])], total - held)
