"""Gab's chat format: alternating turns between markers."""

from collections.abc import Iterable

import msgspec

from gabctl.tokenizer.markers import ASSISTANT, END, END_THINK, STAND_INS, THINK, USER
from gabctl.tokenizer.messages import Message, read_trace
from gabctl.tokenizer.texts import to_utf8

_USER_TURN = STAND_INS[USER] + b"%b" + STAND_INS[END]
_REPLY = STAND_INS[ASSISTANT] + b"%b" + STAND_INS[END]
_TRACE = STAND_INS[THINK] + b"%b" + STAND_INS[END_THINK] + b"%b"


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
        if END_THINK in message.content:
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


def render_turn(turn: Message) -> bytes:
    """A turn as UTF-8, with stand-ins for its markers."""
    text = to_utf8(turn.content)
    if turn.role != "assistant":
        return _USER_TURN % text
    if turn.tool_calls:  # no Gab model reads these, but they tell one conversation from another
        text += msgspec.json.encode([(call.name, call.arguments) for call in turn.tool_calls])
    return _REPLY % (text if turn.thinking is None else _TRACE % (to_utf8(turn.thinking), text))


def render(messages: Iterable[Message]) -> bytes:
    return b"".join([render_turn(turn) for turn in arrange(messages)])
