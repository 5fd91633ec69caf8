"""Whose cached prefix a chat may reuse, when its request does not say who sends it."""

import hashlib
from collections.abc import Callable, Hashable, Sequence

import msgspec

from gabctl.tokenizer import Message

REMEMBERED = 1024  # replies


def _digest(messages: Sequence[Message]) -> bytes:
    """Of what apps send back unchanged."""
    said = [(one.role, one.content.strip(), [call.id for call in one.tool_calls]) for one in messages]
    return hashlib.sha256(msgspec.json.encode(said)).digest()


class Continuations:
    """A request takes over another's cache only by bringing all of its messages and its reply, and only once.

    So a conversation stays cached from turn to turn, and nobody can feel their way along somebody else's text. A
    request's replies share one claim: with two, a caller could hand one to somebody else and look on through the other.
    """

    def __init__(self) -> None:
        self._claims: dict[bytes, list[Hashable]] = {}  # oldest first; each holds an owner until that is taken

    def join(self, messages: Sequence[Message]) -> tuple[Hashable, Callable[[Message], None]]:
        """The owner for a request, and what to call with each of its replies."""
        replied = max((count for count, one in enumerate(messages, 1) if one.role == "assistant"), default=0)
        earlier = self._claims.pop(_digest(messages[:replied]), None)
        claim = [earlier.pop() if earlier else object()]

        def remember(reply: Message) -> None:
            self._claims[_digest([*messages, reply])] = claim
            for digest in list(self._claims)[:-REMEMBERED]:
                self._claims.pop(digest, None)

        return claim[0], remember
