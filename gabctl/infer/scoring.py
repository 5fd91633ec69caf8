"""A model's loss on documents, and how far its predictions are from another model's."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from gabctl import ops
from gabctl.data import Continuation, Document, Shards
from gabctl.errors import InputError
from gabctl.infer.estimates import Ratio
from gabctl.infer.logprobs import log_softmax
from gabctl.infer.windows import PASSAGES, batches
from gabctl.model import Batch, Transformer
from gabctl.tokenizer import Vocabulary

LONGEST_DEFAULT_WINDOW = 4096  # attention's cost grows with the window, and the loss hardly moves beyond this
BATCH_TOKENS = 4096
_SECTION_TOKENS = 1 << 16
_LOGITS_ROWS = 128  # enough to multiply at full speed; 78 MB for a vocabulary of 152,000
_LOGITS_IN_CACHE = 1 << 16

Advance = Callable[[float], None]


class Score(NamedTuple):
    loss: Ratio
    bits_per_byte: Ratio

    def charged(self, lacking: Counter[str]) -> Score:
        """With the cost of spelling out the characters that the vocabulary lacks, at 8 bits a byte."""
        size = sum(len(character.encode()) * count for character, count in lacking.items())
        tokens = self.loss.counts
        share = tokens / max(tokens.sum(), 1)
        nats = self.loss.amounts + share * size * math.log(256)
        return _score(nats, tokens, self.bits_per_byte.counts + share * (size - lacking.total()))


class Comparison(NamedTuple):
    first: Score
    second: Score
    kl: Ratio  # KL(first ‖ second), in nats a token
    top_agreement: Ratio


def _score(nats: np.ndarray, tokens: np.ndarray, size: np.ndarray) -> Score:
    return Score(Ratio(nats, tokens), Ratio(nats / math.log(2), size))


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def held_out(shards: Shards) -> Iterator[Document]:
    """A shard folder's held-out split, as training reads it: conversations one by one, text as one stream."""
    if shards.chat:
        yield from shards.val
        return
    for start in range(0, shards.val.tokens, _SECTION_TOKENS):
        yield (Continuation if start else Document)(shards.val.read(start, _SECTION_TOKENS), None)


def with_start(vocabulary: Vocabulary, document: Document) -> Document:
    """A text's ids behind those that the model expects a document to start with."""
    if isinstance(document, Continuation) or document.scored is not None or not vocabulary.start_ids:
        return document
    return Document(np.array(vocabulary.with_start(document.ids.tolist()), np.int32), None)


def token_sizes(vocabulary: Vocabulary, *, markers: bool) -> np.ndarray:
    """The bytes of text that each id stands for. `markers` says whether they were in the text, rather than added."""
    sizes = np.array([len(token) for token in vocabulary.tokens])
    sizes[list(vocabulary.start_ids if markers else vocabulary.markers.values())] = 0
    return sizes


def window_for(context: int, window: int | None = None, stride: int | None = None) -> int:
    """The most tokens that a model sees at once while it is scored."""
    if window is not None and not 0 < window <= context:
        raise InputError(f"--window must be between 1 and the model's context of {context:,}, not {window:,}.")
    if stride is not None and not 0 < stride <= (window or context):
        raise InputError(f"--stride must be between 1 and the window of {window or context:,}, not {stride:,}.")
    return window or min(context, max(LONGEST_DEFAULT_WINDOW, stride or 0))


def score_documents(
    transformer: Transformer,
    documents: Iterable[Document],
    sizes: np.ndarray,
    *,
    window: int | None = None,
    stride: int | None = None,
    batch_tokens: int = BATCH_TOKENS,
    advance: Advance = lambda tokens: None,
) -> Score:
    """Score each token after a document's first once, in windows that move on by `stride`."""
    window = window_for(transformer.config.context, window, stride)

    def measure(batch: Batch, scored: np.ndarray) -> list[np.ndarray]:
        return [ops.view(transformer.token_losses(batch))[scored]]

    laid_out = batches(documents, sizes, window, stride or window, batch_tokens)
    tokens, size, nats = _sums(laid_out, sizes, measure, 1, advance)
    return _score(nats, tokens, size)


def compare_documents(
    first: Transformer,
    second: Transformer,
    documents: Iterable[Document],
    sizes: np.ndarray,
    *,
    window: int | None = None,
    stride: int | None = None,
    advance: Advance = lambda tokens: None,
) -> Comparison:
    """Score two models of one vocabulary on the same windows. Logits exist for only a few tokens at a time."""
    window = window_for(min(first.config.context, second.config.context), window, stride)

    def measure(batch: Batch, scored: np.ndarray) -> np.ndarray:
        states = [ops.view(model.hidden(batch))[scored.ravel()] for model in (first, second)]
        targets, found = ops.view(batch.targets)[scored], []
        for rows in _slices(len(targets), _LOGITS_ROWS):
            a, b = (
                ops.view(model.unembed(mx.array(h[rows]))) for model, h in zip((first, second), states, strict=True)
            )
            few = _slices(len(a), max(_LOGITS_IN_CACHE // a.shape[1], 1))
            found += [_compare(a[part], b[part], targets[rows][part]) for part in few]
        return np.concatenate(found, axis=1)

    laid_out = batches(documents, sizes, window, stride or window, BATCH_TOKENS)
    tokens, size, first_nats, second_nats, kl, same = _sums(laid_out, sizes, measure, 4, advance)
    scores = _score(first_nats, tokens, size), _score(second_nats, tokens, size)
    return Comparison(*scores, Ratio(kl, tokens), Ratio(same, tokens))


def _slices(count: int, step: int) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, count, step))


@np.errstate(invalid="ignore")  # a damaged model's result is NaN, and is reported as such
def _compare(first: np.ndarray, second: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """From two models' logits: each one's loss, the KL divergence, and whether their likeliest tokens agree."""
    a, b = log_softmax(first), log_softmax(second)
    losses = [-logprobs[np.arange(len(targets)), targets] for logprobs in (a, b)]
    if a.shape != b.shape:  # one embedding has more spare rows than the other
        a, b = (log_softmax(logprobs[:, : min(a.shape[1], b.shape[1])]) for logprobs in (a, b))
    return np.stack([*losses, (np.exp(a) * (a - b)).sum(axis=1), a.argmax(axis=1) == b.argmax(axis=1)])


def _sums(
    laid_out: Iterable[tuple[Batch, np.ndarray]],
    sizes: np.ndarray,
    measure: Callable[[Batch, np.ndarray], Sequence[np.ndarray] | np.ndarray],
    count: int,
    advance: Advance,
) -> np.ndarray:
    """By passage: the scored tokens, their bytes, and the sums of the `count` values that `measure` gives for each."""
    sums = np.zeros((2 + count, PASSAGES))
    for batch, passages in laid_out:
        targets = ops.view(batch.targets)
        scored = targets >= 0
        for total, amounts in zip(sums, (1, sizes[targets[scored]], *measure(batch, scored)), strict=True):
            np.add.at(total, passages[scored], np.asarray(amounts, np.float64))
        advance(int(scored.sum()))
    return sums
