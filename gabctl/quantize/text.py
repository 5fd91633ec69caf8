"""The text that calibration runs a model on: its own samples, or the user's documents."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import cycle

import mlx.core as mx
import numpy as np

from gabctl import ops
from gabctl.data import Continuation, Reading, is_shard_folder, open_shards, read_documents
from gabctl.errors import InputError
from gabctl.formats import ModelFile, StoredModel, runnable
from gabctl.formats.reader import own_vocabulary
from gabctl.model import ModelConfig
from gabctl.quantize.moments import NOT_FINITE
from gabctl.tokenizer import Chat, Message, Vocabulary

_LENGTH = 256  # tokens in a row
_TOKENS_PER_INPUT = 8  # enough to estimate the second moments of a matrix's inputs
_LEAST_TOKENS, _MOST_TOKENS = 1024, 8192
_SPARSE = 8  # a mixture with more than this many experts for each one in use may take twice the most
_SAMPLED_TOGETHER = 32
_SHARD_PASSAGES = 256  # read from all over a shard folder

# Left to itself, a model keeps to its favourite subjects. These send it to others.
_OPENINGS = (
    "The river rises in the northern hills and",
    "def read_table(path):\n",
    "On Tuesday the city council voted",
    '"You never told me," she said,',
    "Born in 1887, the composer",
    "Theorem. Let n be a positive integer.",
    "The patients in the second group",
    "The band's third album was",
    "La ville est connue pour",
    "ok so i finally tried it and",
    "The siege began in the spring of",
    '{"orders": [{"id":',
    "In the second half of the match,",
    "The court held that",
    "This species is found in",
    "Shares of the company fell",
    "#include <stdio.h>\n",
    "Heat the oil in a large pan and",
    "The film tells the story of",
    "Die Geschichte der Stadt",
    "| Year | Name | Result |\n",
    "To install the driver,",
    "这个问题的答案",
    "The temple, which stands on",
)
_QUESTIONS = (
    "Why is the sea salty?",
    "Write a function that merges two sorted lists.",
    "A train covers 180 km in 2.5 hours. How fast does it go? Show your steps.",
    "Draft an email asking my landlord to mend the heating.",
    "Tell me a story about a lighthouse.",
    "¿Qué puedo visitar en Lima en dos días?",
    "Give me five planets as JSON, with their sizes.",
    "I can't sleep before exams. Any advice?",
)


def text_shape(config: ModelConfig) -> tuple[int, int]:
    """The rows of text that suit a model, and their length. An expert sees only its share of them."""
    sparsity, length = max(config.experts // config.experts_per_token, 1), min(_LENGTH, config.context)
    wanted = max(_TOKENS_PER_INPUT * max(config.dim, config.hidden) * sparsity, _LEAST_TOKENS)
    return min(wanted, _MOST_TOKENS * (2 if sparsity > _SPARSE else 1)) // length, length


def _openings(vocabulary: Vocabulary | None, chats: bool, length: int) -> list[list[int]]:
    """Every fourth is a question, for a model that chats. None takes more than half of a row."""
    if vocabulary is None:
        return []
    openings = [vocabulary.with_start(vocabulary.encode(text).tolist()) for text in _OPENINGS]
    if chats and vocabulary.can_chat and not vocabulary.template.improvised:
        for number, question in enumerate(_QUESTIONS):
            openings.insert(4 * number + 3, vocabulary.template.prompt(Chat([Message("user", question)])))
    return [ids[: length // 2] for ids in openings]


def sample_text(stored: StoredModel, shape: tuple[int, int], advance: Callable[[int], None]) -> np.ndarray:
    """Rows of ids from the model's whole distribution. A row goes on past the end of a reply or a document."""
    model, (count, length) = runnable(stored, "q8"), shape
    vocabulary, chats = stored.vocabulary, stored.provenance.tuned_to_chat is not False
    size, random = vocabulary.size if vocabulary else model.config.vocab, np.random.default_rng(0)
    rows = np.full((count, length), -1, np.int32)
    rows[:, 0] = random.integers(size, size=count)
    for row, opening in zip(rows, cycle(_openings(vocabulary, chats, length)), strict=False):
        row[: len(opening)] = opening
    for batch in np.array_split(rows, -(-count // _SAMPLED_TOGETHER)):
        caches = [model.new_cache() for _ in batch]
        advance(len(batch))
        for position in range(1, length):
            logits = model.extend(caches, mx.array(batch[:, position - 1].copy()), [1] * len(batch))
            draws = [ops.Draw(1.0, size, 1.0, 0.0, uniform) for uniform in random.random(len(batch))]
            drawn = ops.view(ops.sample(logits, size, draws))
            if drawn.min() < 0:
                raise InputError(NOT_FINITE)
            np.copyto(batch[:, position], drawn, where=batch[:, position] < 0)
            advance(len(batch))
    return rows


def read_text(inputs: Sequence[str], reading: Reading, model: ModelFile) -> Iterator[np.ndarray]:
    """The ids of files and shard folders, with documents marked off as the model knows them."""
    vocabulary = own_vocabulary(model)
    for shards in map(open_shards, filter(is_shard_folder, inputs)):
        shards.require_vocabulary(vocabulary, model.files[0])
        step = max(shards.train.tokens // _SHARD_PASSAGES, _LENGTH)
        yield from (shards.train.read(start, _LENGTH) for start in range(0, shards.train.tokens, step))
    if files := [name for name in inputs if not is_shard_folder(name)]:
        between = [] if vocabulary.separator is None else [vocabulary.separator]
        for number, document in enumerate(read_documents(files, vocabulary, reading)):
            if not reading.chat and not isinstance(document, Continuation):
                yield np.array([*(between if number else ()), *vocabulary.start_ids], np.int32)
            yield document.ids


def choose_text(documents: Iterable[np.ndarray], config: ModelConfig) -> np.ndarray:
    """Rows drawn evenly from all the documents, joined end to end. There are fewer if the text is short."""
    count, length = text_shape(config)
    rows, rest, seen, random = list[np.ndarray](), np.empty(0, np.int32), 0, np.random.default_rng(0)
    for ids in documents:
        rest = np.concatenate([rest, ids.astype(np.int32)])
        while len(rest) >= length:
            row, rest, seen = rest[:length].copy(), rest[length:], seen + 1
            if len(rows) < count:
                rows.append(row)
            elif (replaced := random.integers(seen)) < count:
                rows[replaced] = row
    if len(rest) and len(rows) < count:
        rows.append(np.resize(rest, length))
    return np.array(rows, np.int32).reshape(-1, length)
