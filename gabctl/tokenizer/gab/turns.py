"""Gab's chat format: alternating turns between markers."""

from collections.abc import Iterable

import msgspec

from gabctl.tokenizer.markers import ASSISTANT, END, END_THINK, STAND_INS, THINK, USER
from gabctl.tokenizer.messages import Message, read_trace
from gabctl.tokenizer.texts import to_utf8

_USER, _ASSISTANT, _END, _THINK, _END_THINK = (STAND_INS[name] for name in (USER, ASSISTANT, END, THINK, END_THINK))


def _joined(messages: list[Message]) -> Message:
    content = "\n\n".join(message.content for message in messages if message.content)
    thinking = "\n\n".join(message.thinking for message in messages if message.thinking)
    calls = [call for message in messages for call in message.tool_calls]
    return Message(messages[-1].role, content, thinking or None, messages[-1].scored, calls)


def arrange(messages: Iterable[Message]) -> list[Message]:
    """Alternating turns: system messages open the first user turn, neighbours of one role join, traces are found."""
    turns: list[Message] = []
    system: list[Message] = []
    runs: dict[int, list[Message]] = {}  # by turn, where several messages make one
    role = None
    for message in messages:
        if message.role == "system":
            if message.content:
                system.append(message)
            continue
        if "<" in message.content:  # far quicker than looking for the whole tag
            message = read_trace(message)
        if message.role == role:
            runs.setdefault(len(turns) - 1, [turns[-1]]).append(message)
        else:
            turns.append(message)
            role = message.role
    for index in runs:
        turns[index] = _joined(runs[index])
    if system:
        for index, turn in enumerate(turns):
            if turn.role == "user":
                turns[index] = Message("user", "\n\n".join([part.content for part in (*system, turn) if part.content]))
                return turns
        turns.insert(0, Message("user", _joined(system).content))
    return turns


def render(turns: Iterable[Message]) -> bytes:
    """Arranged turns as UTF-8, with stand-ins for their markers."""
    parts: list[bytes] = []
    for turn in turns:
        try:
            text = turn.content.encode()  # a call less than `to_utf8`, for each message of a corpus
        except UnicodeEncodeError:
            text = to_utf8(turn.content)
        if turn.tool_calls:  # no Gab model reads these, but they tell one conversation from another
            text += msgspec.json.encode([(call.name, call.arguments) for call in turn.tool_calls])
        if turn.role != "assistant":
            parts += _USER, text, _END
        elif turn.thinking is None:
            parts += _ASSISTANT, text, _END
        else:
            parts += _ASSISTANT, _THINK, to_utf8(turn.thinking), _END_THINK, text, _END
    return b"".join(parts)
