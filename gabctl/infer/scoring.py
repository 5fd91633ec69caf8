"""A model's loss on documents."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from gabctl import ops
from gabctl.data import Document, Shards
from gabctl.errors import InputError
from gabctl.infer.estimates import Ratio
from gabctl.model import Batch, Transformer
from gabctl.tokenizer import Vocabulary

# Neighbouring tokens are not independent, so errors are taken over passages. In bytes, those are alike for all models.
PASSAGE_BYTES = 1024
PASSAGES = 1 << 16  # in a longer text, later passages join the first ones
BATCH_TOKENS = 4096


class Score(NamedTuple):
    loss: Ratio
    bits_per_byte: Ratio


class _Window(NamedTuple):
    ids: np.ndarray
    targets: np.ndarray  # -1 where nothing is scored
    passages: np.ndarray  # of each target


def held_out(shards: Shards) -> Iterable[Document]:
    """A shard folder's held-out split, as training reads it: conversations one by one, text as one stream."""
    return shards.val if shards.chat else [Document(shards.val.read(0, shards.val.tokens), None)]


def token_sizes(vocabulary: Vocabulary, *, markers: bool) -> np.ndarray:
    """The bytes of text that each id stands for. `markers` says whether they were in the text, rather than added."""
    sizes = np.array([len(token) for token in vocabulary.tokens])
    if not markers:
        sizes[list(vocabulary.markers.values())] = 0
    return sizes


def score_documents(
    transformer: Transformer,
    documents: Iterable[Document],
    sizes: np.ndarray,
    *,
    stride: int | None = None,
    batch_tokens: int = BATCH_TOKENS,
    advance: Callable[[float], None] = lambda tokens: None,
) -> Score:
    """Score each token after a document's first once, in windows of the context that move on by `stride`."""
    context = transformer.config.context
    if stride is not None and not 0 < stride <= context:
        raise InputError(f"--stride must be between 1 and the model's context of {context:,}, not {stride:,}.")
    sums = np.zeros((3, PASSAGES))  # nats, tokens and bytes, by passage
    windows = _windows(documents, sizes, context, stride or context)
    for rows in _packed(windows, context, max(batch_tokens // context, 1)):
        batch, passages = _lay_out(rows)
        targets = ops.view(batch.targets)
        scored = targets >= 0
        losses, units = ops.view(transformer.token_losses(batch))[scored], passages[scored]
        for total, amounts in zip(sums, (losses, 1, sizes[targets[scored]]), strict=True):
            np.add.at(total, units, np.asarray(amounts, np.float64))
        advance(len(units))
    nats, tokens, size = sums
    return Score(Ratio(nats, tokens), Ratio(nats / math.log(2), size))


def _windows(documents: Iterable[Document], sizes: np.ndarray, context: int, stride: int) -> Iterator[_Window]:
    offset = 0  # bytes before the next token to score
    for ids, scored in documents:
        offset += sizes[ids[:1]].sum()
        start, done = 0, 1
        while done < len(ids):
            end = min(start + context + 1, len(ids))
            fresh = slice(done - start - 1, None)
            targets, passages = np.full(end - start - 1, -1, np.int32), np.zeros(end - start - 1, np.int64)
            targets[fresh] = ids[done:end] if scored is None else np.where(scored[done:end], ids[done:end], -1)
            lengths = sizes[ids[done:end]]
            passages[fresh] = (offset + lengths.cumsum() - lengths) // PASSAGE_BYTES % PASSAGES
            if targets.max() >= 0:
                yield _Window(ids[start : end - 1], targets, passages)
            start, done, offset = start + stride, end, offset + lengths.sum()


def _packed(windows: Iterable[_Window], context: int, count: int) -> Iterator[list[list[_Window]]]:
    """Batches of up to `count` rows. A short window shares the first row that has room for it."""
    rows: list[list[_Window]] = []
    room: list[int] = []
    for window in windows:
        row = next((row for row, left in enumerate(room) if left >= len(window.ids)), len(rows))
        if row == count:
            yield rows
            rows, room, row = [], [], 0
        if row == len(rows):
            rows.append([])
            room.append(context)
        rows[row].append(window)
        room[row] -= len(window.ids)
    if rows:
        yield rows


def _lay_out(rows: list[list[_Window]]) -> tuple[Batch, np.ndarray]:
    shape = len(rows), max(sum(len(window.ids) for window in row) for row in rows)
    ids, starts, targets = np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.full(shape, -1, np.int32)
    passages = np.zeros(shape, np.int64)
    for index, row in enumerate(rows):
        start = 0
        for window in row:
            span = index, slice(start, start + len(window.ids))
            ids[span], targets[span], passages[span] = window
            starts[index, start:] = start
            start += len(window.ids)
    return Batch(mx.array(ids), mx.array(targets), mx.array(starts) if starts.any() else None), passages
