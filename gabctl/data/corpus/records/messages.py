"""Lists of messages: their roles, their content and its parts, and the fields that change what they mean."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from gabctl.data.corpus.records.layout import WEIGHTS
from gabctl.data.corpus.records.tools import read_calls
from gabctl.data.corpus.records.values import BadRecord, as_flag, as_text, is_empty, kind_of
from gabctl.tokenizer import ROLES, Message, ToolCall
from gabctl.tokenizer.messages import TRACES

_CALLER = "function_call"  # the assistant, with calls as its content
_SPEAKERS = {
    **{role: role for role in ROLES},
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("function", "function_response", "observation", "ipython"), "tool"),
}
_ROLE_NAMES = _SPEAKERS | dict.fromkeys(("function_call", "tool_call"), _CALLER)
_ROLE_FIELDS = ("role", "from", "speaker")
_CONTENT_FIELDS = ("content", "value", "text")
_CALLS = ("tool_calls", "function_call")
_PARTLY = "scores only part of a message, and replies are scored whole. Remove it, or give the message a weight"
_REFUSED = {
    **dict.fromkeys(("train_detail", "training_detail"), _PARTLY),
    **dict.fromkeys(("audio", "images"), "is not text. Remove the record"),
}
_MEANINGFUL = (*TRACES, *WEIGHTS, *_CALLS, *_REFUSED, "refusal", "channel", "name", "tool_call_id")
_TEXT_PARTS = (None, "text", "input_text", "output_text", "refusal")
_TRACE_PARTS = ("reasoning", "thinking")


@lru_cache(1024)
def _message_fields(names: tuple[str, ...]) -> tuple[str, str | None, list[tuple[str, str]]]:
    """The spellings of the role and the content, and each of `_MEANINGFUL` with its own."""
    spelt = {name.strip().lower(): name for name in names}
    role, content = (next(filter(None, map(spelt.get, wanted)), None) for wanted in (_ROLE_FIELDS, _CONTENT_FIELDS))
    if not role or not (content or spelt.keys() & {*_CALLS, "refusal"}):
        raise BadRecord(f"a message needs a role and content, but has: {', '.join(names) or 'no fields'}. Mend it")
    return role, content, [(name, spelt[name]) for name in _MEANINGFUL if name in spelt]


def is_message(value: Any) -> bool:
    return type(value) is dict and bool(value.keys() & _ROLE_FIELDS and value.keys() & {*_CONTENT_FIELDS, *_CALLS})


def is_parts(value: Any) -> bool:
    """Whether a value is a list of OpenAI's content parts, as opposed to data."""
    return type(value) is list and any(type(part) is dict and part.get("type") == "text" for part in value)


def _is_data(content: Any) -> bool:
    """Whether a message's content is JSON to be learnt as it is, such as extracted fields, and not parts."""
    items = content if type(content) is list else [content]
    return any(type(item) is dict and "type" not in item and not item.keys() <= {"text", *WEIGHTS} for item in items)


def _weight(fields: Mapping[str, Any]) -> bool | None:
    """Whether a message or a part is to be scored, if it says."""
    for name in WEIGHTS:
        if not is_empty(value := fields.get(name)):
            if (flag := as_flag(value, name)) is None:
                raise BadRecord(f'"{name}" is {as_text(value, name)}, but a reply is scored or not. Make it 0 or 1')
            return flag
    return None


class _Content:
    """Gathers the text, the trace and the calls of one message."""

    def __init__(self, weight: bool | None = None) -> None:
        self.text: list[str] = []
        self.trace: list[str] = []
        self.calls: list[ToolCall] = []
        self.weights: set[bool | None] = set()
        self._weight = weight

    def add(self, value: Any, name: str, target: list[str]) -> None:
        for part in value if type(value) is list else [value]:
            weight = None
            if type(part) is dict:
                self._add_part(part, name, target)
                weight = _weight(part)
            elif type(value) is list and type(part) is not str:
                raise BadRecord(f'"{name}" has a part that is {kind_of(part)}, not text. Mend the record')
            else:
                target.append(as_text(part, name))
            self.weights.add(self._weight if weight is None else weight)

    def _add_part(self, part: dict[str, Any], name: str, target: list[str]) -> None:
        kind = part.get("type")
        keys = ("text", "content", "value", "refusal", "thinking")
        value = next((part[key] for key in keys if part.get(key) is not None), None)
        if value is None or kind not in (*_TEXT_PARTS, *_TRACE_PARTS, "tool_call"):
            raise BadRecord(f'"{name}" has a part that is not text, such as an image. Remove the record')
        if kind == "tool_call":
            self.calls += read_calls(value, name)
        else:
            (self.trace if kind in _TRACE_PARTS else target).append(as_text(value, name))


def parts_text(value: list[Any], name: str) -> str:
    content = _Content()
    content.add(value, name, content.text)
    return "".join(content.text)


def _full_message(role: str, value: Any, others: dict[str, Any]) -> Message:
    """A message that has more than a role and a string. `others` are its meaningful fields that are filled in."""
    for name in others.keys() & _REFUSED.keys():
        raise BadRecord(f'a message\'s "{name}" {_REFUSED[name]}')
    if others.get("channel", "final") != "final":
        raise BadRecord(f'a message is on the channel "{others["channel"]}". Put its text in the reply\'s "thinking"')
    content = _Content(_weight(others))
    if role == _CALLER:
        role, value, content.calls = "assistant", None, read_calls(value, _CALLER)
    elif (role == "tool" and not is_parts(value)) or _is_data(value):
        value = as_text(value, "content")
    content.add(others.get("refusal") if is_empty(value) and "refusal" in others else value, "content", content.text)
    if not content.trace and (trace := next((name for name in TRACES if name in others), None)):
        content.add(others[trace], trace, content.trace)
    for name in _CALLS:
        if name in others and not content.calls:
            content.calls = read_calls(others[name], name)
    text = "".join(content.text)
    if role == "assistant":
        if False in content.weights and len(content.weights) > 1:
            raise BadRecord(f"a part's flag {_PARTLY}")
        return Message(role, text, "".join(content.trace) or None, False not in content.weights, content.calls)
    if True in content.weights or content.calls:
        what = "calls a tool" if content.calls else "is marked to be scored"
        raise BadRecord(f"a message of the role {role} {what}, which is for replies only. Mend the record")
    if role == "tool":
        call, tool = (as_text(others.get(name), name) or None for name in ("tool_call_id", "name"))
        return Message(role, text, tool_call_id=call, name=tool)
    return Message(role, text)


def _message(item: Any, roles: Mapping[str, str]) -> Message:
    if type(item) is not dict:
        raise BadRecord(f"a message is {kind_of(item)}, not an object with a role and content. Mend the record")
    role_field, content_field, other_fields = _message_fields(tuple(item))
    given = str(item[role_field]).strip().lower()
    if (role := roles.get(given) or _ROLE_NAMES.get(given)) is None:
        raise BadRecord(f'the role "{item[role_field]}" is not one of {", ".join(ROLES)}. Map it with --role')
    content = item.get(content_field)
    others = {name: value for name, spelt in other_fields if (value := item[spelt]) is not None and not is_empty(value)}
    if others or type(content) is not str or role == _CALLER or "\r" in content:
        return _full_message(role, content, others)
    return Message(role, content)


def read_messages(items: list[Any], roles: Mapping[str, str]) -> list[Message]:
    """Objects with a role and content, or strings that alternate from the user."""
    if items and type(items[0]) is str and all(type(item) is str for item in items):
        return [Message(("user", "assistant")[index % 2], as_text(item, "")) for index, item in enumerate(items)]
    messages = []
    for item in items:
        if type(item) is dict and len(item) == 2 and not roles:  # nearly every message, so it takes the shortest way
            role, content = item.get("role") or item.get("from"), item.get("content") or item.get("value")
            if type(role) is type(content) is str and role in _SPEAKERS and "\r" not in content:
                messages.append(Message(_SPEAKERS[role], content))
                continue
        messages.append(_message(item, roles))
    return messages
