"""A conversation, and the prompt that it makes within a model's context."""

import datetime
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple

from gabctl.errors import InputError
from gabctl.infer.reply import Reply
from gabctl.tokenizer import Chat, Message, Vocabulary, read_trace


class TooLongError(InputError):
    """A prompt leaves no room for a reply."""

    def __init__(self, what: str, tokens: int, context: int) -> None:
        super().__init__(
            f"{what} takes {tokens:,} tokens, which leaves no room for a reply in the model's context of {context:,}. "
            "Shorten it."
        )


class Prompt(NamedTuple):
    ids: list[int]
    room: int  # for the reply
    dropped: int  # the oldest messages, which did not fit


def require_chat(vocabulary: Vocabulary, model: object, instead: str) -> None:
    if not vocabulary.can_chat:
        raise InputError(f"{model} has no chat markers in its vocabulary, so it cannot chat. {instead}")


class Conversation:
    """It keeps every turn. Only the prompt leaves old ones out, so taking a turn back brings them in again."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        context: int,
        messages: Iterable[Message] = (),
        tools: Sequence[dict[str, Any]] = (),
        date: datetime.date | None = None,
    ) -> None:
        """A template that writes the `date` is told today's, unless another is given."""
        self.vocabulary, self.context, self.tools, self.date = vocabulary, context, tools, date or datetime.date.today()
        listed = [read_trace(message) for message in messages if message.content or message.role != "system"]
        self.system = list(takewhile(lambda message: message.role == "system", listed))
        self.turns = listed[len(self.system) :]

    @property
    def messages(self) -> list[Message]:
        return [*self.system, *self.turns]

    def ask(self, text: str) -> None:
        self.turns.append(Message("user", text))

    def record(self, reply: Reply) -> None:
        message = Message("assistant", reply.text, reply.thinking)
        if not reply.met_stop_string:  # whose ids hold text that nobody saw
            message = self.vocabulary.template.generated(message, reply.history_ids)
        self.turns.append(message)

    def undo(self) -> str | None:
        """Take back the last question and what followed it, and return the question."""
        for index in reversed(range(len(self.turns))):
            if (message := self.turns[index]).role == "user":
                del self.turns[index:]
                return message.content
        return None

    def prompt(self, max_tokens: int, *, think: bool | None = None) -> Prompt:
        """The ids to reply to. If the last turn is the assistant's own, the reply goes on from it.

        Old turns give way until the reply has room for `max_tokens`, or for a quarter of the context if that is less.
        """
        most = self.context - max(min(max_tokens, self.context // 4), 1)
        starts = self._starts()

        @cache
        def encode(earlier: int) -> list[int]:
            """The prompt with this many exchanges before the last."""
            first = starts[earlier]
            kept = [message for message in self.turns[:first] if message.role == "system"] + self.turns[first:]
            return self.vocabulary.template.prompt(Chat(self.system + kept, self.tools, self.date), think)

        # Growing by a factor and then bisecting never encodes much more than fits, however long the history is.
        fits, tried = 0, min(8, len(starts) - 1)
        while fits < tried and len(encode(tried)) <= most:
            fits, tried = tried, min(4 * tried, len(starts) - 1)
        fits += bisect_left(range(fits + 1, tried), True, key=lambda earlier: len(encode(earlier)) > most)
        ids = encode(fits)
        if len(ids) >= self.context:
            raise TooLongError("the message" + ", with the system message," * bool(self.system), len(ids), self.context)
        dropped = sum(message.role != "system" for message in self.turns[: starts[fits]])
        return Prompt(ids, self.context - len(ids), dropped)

    def _starts(self) -> list[int]:
        """The turns that a prompt may begin with, latest first: each question that follows a reply, and the first."""
        starts, replied = [0], False
        for index, message in enumerate(self.turns):
            if message.role == "user" and replied:
                starts.append(index)
            replied = message.role != "user" and (replied or message.role == "assistant")
        return starts[::-1]
