"""Scoring generated answers by exact match."""

import logging
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from gabctl.infer.conversation import Conversation, TooLongError
from gabctl.infer.engine import Engine
from gabctl.infer.estimates import Ratio
from gabctl.infer.reply import Reply
from gabctl.infer.settings import Settings
from gabctl.tokenizer import Message

log = logging.getLogger(__name__)


def score_answers(
    engine: Engine,
    conversations: Iterable[list[Message]],
    max_tokens: int,
    *,
    think: bool | None = None,
    advance: Callable[[float], None] = lambda questions: None,
) -> Ratio:
    """The share of conversations whose last reply the model gives greedily, but for white space at its ends.

    Unless `think` decides for all, the model thinks where that reply has a trace.
    """
    vocabulary, settings = engine.vocabulary, Settings(temperature=0, max_tokens=max_tokens)
    right: list[bool] = []
    expected: dict[Reply, tuple[int, str]] = {}
    too_long = []

    def replies() -> Iterator[Reply]:
        for messages in conversations:
            conversation = Conversation(vocabulary, engine.context, messages)
            while (answer := conversation.turns.pop()).role != "assistant":
                pass
            right.append(False)
            try:
                prompt = conversation.prompt(max_tokens, think=answer.thinking is not None if think is None else think)
            except TooLongError:
                too_long.append(len(right))
                continue
            reply = Reply(vocabulary, prompt.ids, settings, room=prompt.room, chat=True)
            expected[reply] = len(right) - 1, answer.content.strip()
            yield reply

    for reply in engine.finish_all(replies()):
        index, wanted = expected.pop(reply)
        right[index] = reply.text.strip() == wanted
        advance(1)
    if too_long:
        log.warning(f"too long for the context, and counted as wrong: {len(too_long):,}, from question {too_long[0]}.")
    return Ratio(np.array(right, float), np.ones(len(right)))
