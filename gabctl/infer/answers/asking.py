"""Asking a model many questions, each on its own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from gabctl.infer.conversation import TooLongError
from gabctl.infer.engine import Engine
from gabctl.infer.one_shot import checked, last_question, reply_to
from gabctl.infer.reply import Reply
from gabctl.infer.settings import Settings
from gabctl.tokenizer import Chat, ChatTemplate, Message, read_trace


class Question(NamedTuple):
    chat: Chat  # up to the reply
    expected: Message

    @classmethod
    def of(cls, chat: Chat) -> Question:
        """A conversation's last reply, and all that comes before it. A reply marked as context is never the one."""
        last = max(i for i, message in enumerate(chat.messages) if message.role == "assistant" and message.scored)
        return cls(Chat(chat.messages[:last], chat.tools), read_trace(chat.messages[last]))

    @property
    def text(self) -> str:
        return last_question(self.chat)


class Answer(NamedTuple):
    question: str
    expected: str
    text: str | None  # None if the question was too long to ask
    thinking: str | None = None
    cut_off: bool = False


def usual_thinking(template: ChatTemplate, expected: Message | None) -> bool | None:
    """A model is asked to think where the expected reply has a trace.

    Elsewhere it may still open a trace itself, unless its template has a way to ask for none.
    """
    if not template.trace:
        return None
    if expected and (expected.thinking or "").strip():
        return True
    return False if template.spells_traces else None


def answer_all(
    engine: Engine,
    questions: Sequence[Question],
    settings: Settings,
    *,
    think: bool | None = None,
    advance: Callable[[float], None] = lambda questions: None,
) -> list[Answer]:
    """`think` decides for all questions, in place of `usual_thinking`."""
    answers = [Answer(question.text, question.expected.content.strip(), None) for question in questions]
    asked: dict[Reply, int] = {}

    def replies() -> Iterator[Reply]:
        # In this order, questions that start alike follow each other, and what they share is read once.
        for index in sorted(range(len(questions)), key=lambda i: [m.content for m in questions[i].chat.messages]):
            chat, expected = questions[index]
            usual = usual_thinking(engine.vocabulary.template, expected)
            with suppress(TooLongError):
                asked[reply := reply_to(engine, chat, settings, think=usual if think is None else think)] = index
                yield reply

    for reply in checked(engine.finish_all(replies())):
        index = asked.pop(reply)
        answers[index] = answers[index]._replace(
            text=reply.text.strip(), thinking=reply.thinking, cut_off=reply.finish == "length"
        )
        advance(1)
    return answers
