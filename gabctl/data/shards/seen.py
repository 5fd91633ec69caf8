"""Finding out whether questions were in a model's training data."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from gabctl.data.shards.folder import Shards
from gabctl.tokenizer import Chat, Message, Vocabulary

_PROBE = "QUESTION"
_OPENING_BYTES = 6  # only the end of a turn's opening is the same in the first turn and in later ones


def _round_a_question(vocabulary: Vocabulary) -> tuple[bytes, bytes]:
    """What the template writes just before a user's message, and just after it."""
    prompt = vocabulary.decode(vocabulary.template.prompt(Chat([Message("user", _PROBE)])))
    before, _, after = prompt.rpartition(_PROBE.encode())
    return before.strip()[-_OPENING_BYTES:], after.strip().partition(b"\n")[0]


def _prompts(shards: Shards) -> Iterator[bytes]:
    """The text before each scored reply, back to the one before it."""
    for ids, scored in shards.train:
        if scored is not None:
            edges = [0, *(np.flatnonzero(scored[1:] != scored[:-1]) + 1).tolist()]
            for begin, end in zip(edges[::2], edges[1::2], strict=False):
                yield shards.vocabulary.decode(ids[begin:end])


def seen_questions(shards: Shards, questions: Sequence[str]) -> list[bool]:
    """For each question, whether the training split has a reply to it, in any turn and after any system message."""
    if not shards.chat:
        return [False] * len(questions)
    vocabulary = shards.vocabulary  # which may have normalised or dropped some characters
    wanted = [vocabulary.decode(vocabulary.encode(question, plain=True)).strip() for question in questions]
    unseen, longest = set(wanted), max(map(len, wanted), default=0)
    opening, closing = _round_a_question(vocabulary)
    # Some templates put the system message into the first turn, before a blank line.
    starts = re.compile(b"(?:^|%b|\n\n)\\s*" % re.escape(opening))
    for prompt in _prompts(shards):
        turn = (prompt.rpartition(closing)[0] if closing else prompt).rstrip()
        unseen -= {turn[start.end() :] for start in starts.finditer(turn) if len(turn) - start.end() <= longest}
    return [question not in unseen for question in wanted]
