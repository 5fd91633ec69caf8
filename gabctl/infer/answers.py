"""Scoring generated answers by exact match."""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from gabctl.errors import InputError
from gabctl.infer.conversation import Conversation, TooLongError
from gabctl.infer.engine import Engine
from gabctl.infer.estimates import Ratio
from gabctl.infer.reply import Reply
from gabctl.infer.settings import Settings
from gabctl.tokenizer.chat import Message

log = logging.getLogger(__name__)


class Question(NamedTuple):
    messages: list[Message]
    answer: Message


def pose(conversations: Iterable[list[Message]], source: object) -> list[Question]:
    """Each conversation up to its last reply, which is the answer to expect."""
    questions = []
    for number, messages in enumerate(conversations, 1):
        last = max((place for place, message in enumerate(messages) if message.role == "assistant"), default=0)
        if not last:
            raise InputError(f"{source}, conversation {number}: it needs a question and then the assistant's answer.")
        questions.append(Question(messages[:last], messages[last]))
    return questions


def score_answers(
    engine: Engine,
    questions: list[Question],
    max_tokens: int,
    *,
    think: bool | None = None,
    advance: Callable[[float], None] = lambda questions: None,
) -> Ratio:
    """The share of greedy answers that equal the expected ones, but for white space at their ends.

    Unless `think` decides for all, the model thinks where the expected answer has a trace.
    """
    settings = Settings(temperature=0, max_tokens=max_tokens)
    expected: dict[Reply, int] = {}
    right = np.zeros(len(questions))

    def replies() -> Iterator[Reply]:
        for place, (messages, answer) in enumerate(questions):
            conversation = Conversation(engine.vocabulary, engine.context, messages)
            try:
                prompt = conversation.prompt(max_tokens, think=answer.thinking is not None if think is None else think)
            except TooLongError:
                too_long.append(place)
                continue
            reply = Reply(engine.vocabulary, prompt.ids, settings, room=prompt.room, chat=True)
            expected[reply] = place
            yield reply

    too_long: list[int] = []
    for reply in engine.finish_all(replies()):
        place = expected.pop(reply)
        right[place] = reply.text.strip() == questions[place].answer.content.strip()
        advance(1)
    if too_long:
        log.warning(
            f"{len(too_long):,} questions do not fit the context and count as wrong, first number {too_long[0] + 1}."
        )
    return Ratio(right, np.ones(len(questions)))
