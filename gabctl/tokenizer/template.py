"""What every chat template does: messages in; ids, scored spans and stop ids out."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gabctl.errors import InputError
from gabctl.tokenizer.calls import CallFormat
from gabctl.tokenizer.gab.turns import arrange, render
from gabctl.tokenizer.messages import Chat, Message
from gabctl.tokenizer.texts import CLOSES, Texts


class Trace(NamedTuple):
    """The ids round a trace."""

    open: int
    close: int


class Padding(NamedTuple):
    """The white space that a template puts round a trace. A model writes it too, but it is no part of the text."""

    before_trace: str = ""
    after_trace: str = ""
    before_answer: str = ""


class ChatTemplate(ABC):
    """It refuses what it cannot hold with an `InputError`, and never drops it."""

    jinja: str  # the same template, for other programs
    fingerprint: str  # with the vocabulary's, it says whether shards suit a model
    marker_ids: frozenset[int]  # the markers that it writes round turns
    stop_ids: frozenset[int]  # each of them ends a reply
    trace: Trace | None
    spells_traces = False  # <think> and </think> frame a trace even where several tokens spell them
    padding = Padding()
    call_format: CallFormat | None = None  # if it takes tools and their results, and the model's calls can be read
    improvised = False  # the model came with no template, so it was never tuned on this one

    def check_think(self, think: bool | None) -> None:
        if think and self.trace is None:
            raise InputError("the model's chat template has no <think> marker, so it cannot think. Turn thinking off.")

    def encode(self, chat: Chat) -> tuple[np.ndarray, np.ndarray]:
        """A conversation's ids, and the mask of those that fine-tuning scores."""
        text, prepared = chat_row(chat, self)
        ids, _, scored = self.encode_rows(Texts.of([text], [CLOSES], [prepared]))
        return ids.astype(np.int32), scored

    def primes(self, prompt: Sequence[int]) -> bool:
        """Whether a prompt ends by opening a trace."""
        return self.trace is not None and prompt[-1] == self.trace.open

    def lead(self, prompt: Sequence[int]) -> str:
        """The white space that a model writes between this prompt and its reply."""
        return ""

    def generated(self, message: Message, ids: list[int]) -> Message:
        """A reply as a conversation keeps it, given the ids that the model wrote."""
        return message

    def restored(self, message: Message, ids: list[int]) -> Message:
        """A saved reply, with the `ids` that `generated` gave it if they still spell it."""
        return message

    @abstractmethod
    def prompt(self, chat: Chat, think: bool | None = None) -> list[int]:
        """The ids that a reply follows. If the last message is the assistant's own, the reply goes on from it.

        With `think` None, the template decides.
        """

    @abstractmethod
    def prepare(self, chat: Chat) -> Any:
        """Check a conversation, and return what `encode_rows` needs beside its text."""

    @abstractmethod
    def encode_rows(self, rows: Texts) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For rows from `chat_row`: all their ids, the offsets that bound each row's, and which ids are scored."""


def chat_row(chat: Chat, template: ChatTemplate | None) -> tuple[bytes, Any]:
    """A conversation's text and its `prepared` form, for `Texts`. Without a template that is the conversation itself.

    The text is in Gab's format whatever the template, so every model holds out the same conversations.
    """
    return render(arrange(chat.messages)), template.prepare(chat) if template else chat
