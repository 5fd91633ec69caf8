"""Whose cached prefix a chat may reuse, when its request does not say who sends it."""

import hashlib
from collections.abc import Hashable, Sequence

import msgspec

from gabctl.tokenizer import Message

REMEMBERED = 1024  # replies


def _digest(messages: Sequence[Message]) -> bytes:
    """Of what apps send back unchanged."""
    said = [(one.role, one.content.strip(), [call.id for call in one.tool_calls]) for one in messages]
    return hashlib.sha256(msgspec.json.encode(said)).digest()


class Continuations:
    """A request takes over another's cache only by bringing all of its messages and its reply, and only once.

    So a conversation stays cached from turn to turn, and nobody can feel their way along somebody else's text.
    """

    def __init__(self) -> None:
        self._owners: dict[bytes, Hashable] = {}  # oldest first

    def owner(self, messages: Sequence[Message]) -> Hashable:
        replied = max((count for count, one in enumerate(messages, 1) if one.role == "assistant"), default=0)
        return self._owners.pop(_digest(messages[:replied]), None) or object()

    def remember(self, messages: Sequence[Message], owner: Hashable) -> None:
        """`messages` end with the reply that was just given."""
        self._owners[_digest(messages)] = owner
        for digest in list(self._owners)[:-REMEMBERED]:
            self._owners.pop(digest, None)
