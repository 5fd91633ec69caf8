"""A conversation, and the prompt that it makes within a model's context."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gabctl.errors import InputError
from gabctl.infer.reply import Reply
from gabctl.tokenizer import Vocabulary
from gabctl.tokenizer.chat import ASSISTANT, END, USER, Message, arrange, encode_conversation, encode_turn, open_reply


class TooLongError(InputError):
    """A prompt leaves no room for a reply."""

    def __init__(self, what: str, tokens: int, context: int) -> None:
        super().__init__(
            f"{what} takes {tokens:,} tokens, which leaves no room for a reply in the model's context of {context:,}. "
            "Shorten it."
        )


@dataclass
class Turn:
    message: Message
    ids: list[int] | None = None  # as generated, or encoded when first needed


class Prompt(NamedTuple):
    ids: list[int]
    room: int  # for the reply
    dropped: int  # the oldest messages, which did not fit


def can_chat(vocabulary: Vocabulary) -> bool:
    return all(vocabulary.marker(name) is not None for name in (USER, ASSISTANT, END))


def require_chat(vocabulary: Vocabulary, model: object, instead: str) -> None:
    if not can_chat(vocabulary):
        raise InputError(f"{model} has no chat markers in its vocabulary, so it cannot chat. {instead}")


class Conversation:
    """It keeps every turn. Only the prompt leaves old ones out, so taking a turn back brings them in again."""

    def __init__(self, vocabulary: Vocabulary, context: int, messages: Iterable[Message] = ()) -> None:
        self.vocabulary, self.context = vocabulary, context
        listed = list(messages)
        self.system = [message for message in listed if message.role == "system" and message.content]
        self.turns = [Turn(message) for message in arrange(m for m in listed if m.role != "system")]

    @property
    def messages(self) -> list[Message]:
        return [*self.system, *(turn.message for turn in self.turns)]

    def ask(self, text: str) -> None:
        self.turns.append(Turn(Message("user", text)))

    def record(self, reply: Reply) -> None:
        turn = Turn(Message("assistant", reply.text, reply.thinking))
        if not reply.met_stop_string:  # whose ids hold text that nobody saw
            first, last = encode_turn(self.vocabulary, Message("assistant", "")).tolist()
            turn.ids = [first, *reply.history_ids, last]
        self.turns.append(turn)

    def undo(self) -> str | None:
        """Take back the last question and what followed it, and return the question."""
        for place in reversed(range(len(self.turns))):
            if (message := self.turns[place].message).role == "user":
                del self.turns[place:]
                return message.content
        return None

    def prompt(self, max_tokens: int, *, think: bool = False) -> Prompt:
        """The ids to reply to. If the last turn is the assistant's own, the reply goes on from it.

        Old turns give way until the reply has room for `max_tokens`, or for a quarter of the context if that is less.
        """
        continues = bool(self.turns) and self.turns[-1].message.role == "assistant"
        opening = open_reply(self.vocabulary, think=think).tolist()
        most = self.context - max(min(max_tokens, self.context // 4), 1)

        def from_turn(first: int) -> list[int]:
            history = self._encode(self.turns[first:])
            return history[:-1] if continues else history + opening

        # Each turn takes two markers at least, which bounds the search however many there are.
        candidates = range(max(len(self.turns) - self.context // 2, 0), len(self.turns))
        starts = [place for place in candidates if not place or self.turns[place].message.role == "user"] or [0]
        first = starts.pop()
        ids = from_turn(first)
        while starts and len(ids) <= most and len(longer := from_turn(starts[-1])) <= most:
            ids, first = longer, starts.pop()
        if len(ids) >= self.context:
            raise TooLongError("the message" + ", with the system message," * bool(self.system), len(ids), self.context)
        return Prompt(ids, self.context - len(ids), first)

    def _encode(self, turns: Sequence[Turn]) -> list[int]:
        ids: list[int] = []
        if self.system:
            joins = int(bool(turns) and turns[0].message.role == "user")
            opening = [*self.system, *(turn.message for turn in turns[:joins])]
            ids, turns = encode_conversation(self.vocabulary, opening)[0].tolist(), turns[joins:]
        for turn in turns:
            if turn.ids is None:
                turn.ids = encode_turn(self.vocabulary, turn.message).tolist()
            ids += turn.ids
        return ids
