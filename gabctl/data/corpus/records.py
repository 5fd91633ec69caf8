"""From a JSON record or a table's row to a document or a conversation."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from gabctl.errors import InputError
from gabctl.tokenizer import ROLES, Chat, Message
from gabctl.tokenizer.markers import ASSISTANT, END, USER

_TEXT_FIELDS = ("text", "content", "document", "body", "article", "story", "code", "markdown", "raw_content")
_LIST_FIELDS = ("messages", "conversations", "conversation", "dialogue", "turns", "chat")
_EXCHANGES = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("query", "response"),
    ("input", "output"),
)
_THINKING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_ROLE_NAMES = {
    **{role: role for role in ROLES[:3]},
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
}
_END, _USER, _ASSISTANT = map(re.escape, (END, USER, ASSISTANT))
_TURN_MARKER = re.compile(f"({_USER}|{_ASSISTANT}|{_END})")


class BadRecord(Exception):
    """A record's fault, then a full stop and its remedy."""


@dataclasses.dataclass(frozen=True)
class Reading:
    """How a corpus is read."""

    chat: bool | None = False  # None takes documents and conversations alike
    field: str | None = None
    roles: Mapping[str, str] = dataclasses.field(default_factory=dict)
    skip_bad: bool = False
    prompt_field: str | None = None
    reply_field: str | None = None
    include: tuple[str, ...] = ()  # patterns for the files of a folder
    exclude: tuple[str, ...] = ()


def parse_roles(pairs: Iterable[str] | None) -> dict[str, str]:
    """The mapping that `THEIRS=OURS` arguments give."""
    roles = {}
    for pair in pairs or ():
        theirs, _, ours = pair.lower().rpartition("=")
        if not theirs or ours not in ROLES:
            raise InputError(f"--role {pair}: write THEIRS=OURS, where OURS is one of {', '.join(ROLES)}.")
        roles[theirs] = ours
    return roles


class Layout(NamedTuple):
    """Which fields of a record hold what."""

    text: str | None = None
    whole: str | None = None  # a list of messages, or text with the markers written out
    system: str | None = None
    history: str | None = None
    question: str | None = None
    context: str | None = None
    thinking: str | None = None
    answer: str | None = None


@lru_cache(1024)
def find_layout(names: tuple[str, ...], chat: bool | None, chosen: str | None) -> Layout:
    spelt = {name.strip().lower(): name for name in names} | {name: name for name in names}
    listed = f"the fields are: {', '.join(names[:40]) or '(none)'}"

    def first(*wanted: str) -> str | None:
        return next((spelt[name] for name in wanted if name in spelt), None)

    system = first("system", "system_prompt")
    if chosen is not None:
        if (name := first(chosen, chosen.lower())) is None:
            raise BadRecord(f'there is no field "{chosen}"; {listed}. Choose one with --field')
        return Layout(whole=name, system=system) if chat else Layout(text=name)
    text = first(*_TEXT_FIELDS)
    conversation = None
    if whole := first(*_LIST_FIELDS):
        conversation = Layout(whole=whole, system=system)
    elif exchange := next((pair for pair in _EXCHANGES if set(pair) <= spelt.keys()), None):
        question, answer = exchange
        context = first("input", "context") if question != "input" else None
        thinking = first(*_THINKING_FIELDS)
        conversation = Layout(None, None, system, first("history"), spelt[question], context, thinking, spelt[answer])
    if chat:
        if conversation or text:
            return conversation or Layout(whole=text)
        raise BadRecord(f"no conversation was found; {listed}. Name its list of messages with --field")
    if text:
        return Layout(text=text)
    if conversation and chat is None:
        return conversation
    remedy = "Read conversations with --chat, choose" if conversation else "Choose"
    raise BadRecord(f"no usual text field was found; {listed}. {remedy} one with --field")


def _kind(value: Any) -> str:
    names = {type(None): "null", dict: "an object", list: "a list", str: "text", bool: "a truth value"}
    return names.get(type(value), "a number" if isinstance(value, int | float) else type(value).__name__)


def _content(value: Any, name: str) -> str:
    """A message's text, which may be given as a list of parts."""
    if type(value) is str:
        return value.replace("\r\n", "\n")
    if type(value) in (int, float):
        return str(value)
    if type(value) is not list:
        raise BadRecord(f'"{name}" is {_kind(value)}, not text. Mend the record')
    parts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in value]
    if not all(type(part) is str for part in parts):
        raise BadRecord(f'"{name}" has a part that is not text, such as an image. Remove the record')
    return "".join(parts)


@lru_cache(1024)
def _message_fields(names: tuple[str, ...]) -> tuple[str, str, list[str]]:
    """The names of a message's role, of its content, and of any trace."""
    spelt = {name.strip().lower(): name for name in names}
    role, content, thinking = (
        [spelt[name] for name in wanted if name in spelt]
        for wanted in (("role", "from", "speaker"), ("content", "value", "text"), _THINKING_FIELDS)
    )
    if not role or not content:
        raise BadRecord(f"a message needs a role and content, but has: {', '.join(names) or 'no fields'}. Mend it")
    return role[0], content[0], thinking


def _messages(items: list[Any], roles: Mapping[str, str]) -> list[Message]:
    messages = []
    for item in items:
        if type(item) is not dict:
            raise BadRecord(f"a message is {_kind(item)}, not an object with a role and content. Mend the record")
        role_field, content_field, thinking_fields = _message_fields(tuple(item))
        given = str(item[role_field]).strip().lower()
        role = roles.get(given) or _ROLE_NAMES.get(given)
        if role is None:
            raise BadRecord(f'the role "{item[role_field]}" has no Gab marker. Map it with --role')
        thinking = None
        for name in thinking_fields:
            if item[name] and role == "assistant":
                thinking = _content(item[name], name)
                break
        messages.append(Message(role, _content(item[content_field], content_field), thinking))
    return messages


def parse_written(text: str) -> list[Message]:
    """The messages of a conversation whose markers are written out."""
    parts = _TURN_MARKER.split(text)
    gaps, openings, contents, closings = parts[0::4], parts[1::4], parts[2::4], parts[3::4]
    if END in openings or closings != [END] * len(openings):
        raise BadRecord(f"a turn must open with {USER} or {ASSISTANT} and close with {END}. Mend the markers")
    if stray := next(filter(None, map(str.strip, gaps)), None):
        raise BadRecord(f"the text {stray[:40]!r} is outside any turn. Write {USER}…{END}{ASSISTANT}…{END}")
    return [Message(marker.strip("<|>"), content) for marker, content in zip(openings, contents, strict=True)]


def _exchange(record: dict[str, Any], layout: Layout, roles: Mapping[str, str]) -> list[Message]:
    """Alpaca's form and its like. Either side may be a list of messages, as in conversational prompt/completion."""

    def side(role: str, name: str, thinking: str | None = None) -> list[Message]:
        value = record[name]
        if type(value) is list and value and type(value[0]) is dict and "role" in value[0]:
            return _messages(value, roles)
        return [Message(role, _content(value, name), thinking)]

    assert layout.question
    assert layout.answer
    messages: list[Message] = []
    if layout.history and record[layout.history]:
        earlier = record[layout.history]
        if type(earlier) is not list or any(type(pair) is not list or len(pair) != 2 for pair in earlier):
            raise BadRecord(f'"{layout.history}" is not a list of [question, answer] pairs. Mend the record')
        for question, answer in earlier:
            messages += (
                Message("user", _content(question, "history")),
                Message("assistant", _content(answer, "history")),
            )
    messages += side("user", layout.question)
    if layout.context and record[layout.context]:
        messages += side("user", layout.context)
    thinking = layout.thinking and record[layout.thinking] and _content(record[layout.thinking], layout.thinking)
    return messages + side("assistant", layout.answer, thinking or None)


def _whole(value: Any, name: str, roles: Mapping[str, str]) -> list[Message]:
    if type(value) is list:
        return _messages(value, roles)
    if type(value) is str:
        return parse_written(value)
    raise BadRecord(f'"{name}" is {_kind(value)}, not a list of messages. Mend the record')


def unix_lines(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n") if b"\r" in text else text


def conversation(messages: list[Message]) -> Chat:
    if not any(message.role == "assistant" for message in messages):
        raise BadRecord("the conversation has no assistant reply to learn from. Remove it")
    return Chat(messages)


def read_record(record: Any, reading: Reading) -> str | Chat:
    """A record as a document or a conversation."""
    if type(record) is not dict:
        if type(record) not in (str, list):
            raise BadRecord(f"the record is {_kind(record)}, not an object. Remove it")
        record = {reading.field or ("text" if type(record) is str else "messages"): record}
    layout = find_layout(tuple(record), reading.chat, reading.field)
    if layout.text:
        value = record[layout.text]
        if type(value) is str:
            return value
        if reading.chat is not None or type(value) is not list:
            raise BadRecord(f'"{layout.text}" is {_kind(value)}, not text. Choose another field with --field')
        layout = Layout(whole=layout.text)
    if layout.whole:
        messages = _whole(record[layout.whole], layout.whole, reading.roles)
    else:
        messages = _exchange(record, layout, reading.roles)
    if layout.system and record[layout.system] and not (messages and messages[0].role == "system"):
        messages.insert(0, Message("system", _content(record[layout.system], layout.system)))
    return conversation(messages)
