"""Putting a record's fields together as a conversation, and checking that there is something to learn from it."""

import re
from typing import Any

from msgspec.structs import replace

from gabctl.data.corpus.records.layout import WEIGHTS, Layout, find_layout, no_conversation
from gabctl.data.corpus.records.messages import is_message, is_parts, parts_text, read_messages
from gabctl.data.corpus.records.reading import Reading
from gabctl.data.corpus.records.tools import read_tools
from gabctl.data.corpus.records.values import BadRecord, LeftOut, as_flag, as_json, as_text, is_empty, kind_of
from gabctl.tokenizer import Chat, Message, read_trace
from gabctl.tokenizer.markers import ASSISTANT, END, END_THINK, THINK, USER

_TURN_MARKER = re.compile("({})".format("|".join(map(re.escape, (USER, ASSISTANT, END)))))
_TAG = re.compile("|".join(map(re.escape, (USER, THINK, END_THINK))))
_JSON_LIST = re.compile(r"""\s*\[\s*(\{\s*['"]|")""")
_BAD_VERDICTS = ("false", "bad", "wrong", "incorrect", "rejected", "undesirable")
_GOOD_VERDICTS = ("yes", "good", "right", "correct", "desirable")
_LABELS = ("label", "label_text")


def _parse_written(text: str) -> list[Message]:
    parts = _TURN_MARKER.split(text)
    gaps, openings, contents, closings = parts[0::4], parts[1::4], parts[2::4], parts[3::4]
    if END in openings or closings != [END] * len(openings):
        raise BadRecord(f"a turn must open with {USER} or {ASSISTANT} and close with {END}. Mend the markers")
    if stray := next(filter(None, map(str.strip, gaps)), None):
        raise BadRecord(f"the text {stray[:40]!r} is outside any turn. Write {USER}…{END}{ASSISTANT}…{END}")
    return [Message(marker.strip("<|>"), content) for marker, content in zip(openings, contents, strict=True)]


def _whole(record: dict[str, Any], layout: Layout, name: str, reading: Reading) -> list[Message]:
    """The messages in one field."""
    value = record[name]
    if type(value) is str:
        if not _JSON_LIST.match(value):
            if len(layout.fields) > 1 and not _TURN_MARKER.search(value):
                raise no_conversation(layout.fields)
            return _parse_written(as_text(value, name))
        value = as_json(value, name)
    if type(value) is not list:
        raise BadRecord(f'"{name}" is {kind_of(value)}, not a list of messages. Mend the record')
    return read_messages(value, reading.roles)


def _as_context(messages: list[Message]) -> list[Message]:
    return [replace(message, scored=False) if message.role == "assistant" else message for message in messages]


def _last_reply_only(messages: list[Message]) -> list[Message]:
    last = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    return _as_context(messages[:last]) + messages[last:]


def _text(value: Any, name: str) -> str:
    return parts_text(value, name) if is_parts(value) else as_text(value, name)


def _history(value: Any, name: str) -> list[Message]:
    pairs = as_json(value, name) if type(value) is str else value
    if type(pairs) is not list or any(type(pair) is not list or len(pair) != 2 for pair in pairs):
        raise BadRecord(f'"{name}" is not a list of [question, answer] pairs. Mend the record')
    return read_messages([_text(side, name) for pair in pairs for side in pair], {})


def _question(record: dict[str, Any], layout: Layout, reading: Reading) -> list[Message]:
    """The user's turn, or the messages that a prompt consists of."""
    messages: list[Message] = []
    parts: list[str] = []
    for name in layout.question:
        value = record[name]
        if type(value) is not str:
            if type(value) is list and value and is_message(value[0]):
                messages += _as_context(read_messages(value, reading.roles))
                continue
            are_passages = type(value) is list and all(type(part) is str for part in value)
            value = "\n\n".join(value) if are_passages else _text(value, name)
        # A "text" that has the question in it is the whole example, formatted for another tool.
        if value and not (parts and name.lower() == "text" and parts[0] in value):
            parts.append(value)
    if parts or not messages:
        messages.append(Message("user", as_text("\n\n".join(parts), "question")))
    return messages


def _reply(record: dict[str, Any], layout: Layout, name: str, reading: Reading) -> list[Message]:
    value = record[name]
    if type(value) is not str:
        if is_message(value[0] if type(value) is list and value else value):
            return read_messages(value if type(value) is list else [value], reading.roles)
        if type(value) is list and not (reading.reply_field or name.lower() in _LABELS):
            if len(value) > 1 and type(value[0]) is str:
                raise BadRecord(f'"{name}" lists several replies. Keep one, or learn the list with --reply-field')
            value = value[0] if value and type(value[0]) is str else value or None
        value = _text(value, name)
    thinking = layout.thinking and _text(record[layout.thinking], layout.thinking)
    return [Message("assistant", as_text(value, name), thinking if thinking and thinking.strip() else None)]


def _messages(record: dict[str, Any], layout: Layout, reading: Reading) -> list[Message]:
    if layout.messages:
        messages = _whole(record, layout, layout.messages, reading)
        # Beside a finished conversation, a field such as "answer" is a copy of its last reply or a key to it.
        if not layout.answer or (messages and messages[-1].role == "assistant" and not reading.reply_field):
            return messages
        messages = _last_reply_only(messages)
        while messages and messages[-1].role == "assistant":  # the named reply stands in for it
            messages.pop()
    else:
        messages = _question(record, layout, reading) if layout.question else []
    if layout.history and not is_empty(record[layout.history]):
        messages = _history(record[layout.history], layout.history) + messages
    if not layout.answer:
        return messages
    reply = _reply(record, layout, layout.answer, reading)
    if len(reply) > 1 and reply[0].role != "assistant":  # it repeats the prompt, as in many preference pairs
        return _last_reply_only(reply)
    return messages + reply


def _is_judged_good(record: dict[str, Any], layout: Layout, name: str, reading: Reading) -> bool:
    """Whether a label calls the last reply good. It may also be a class, which says nothing of the reply."""
    written = as_text(record[name], name).strip().lower()
    flag = as_flag(written, name)
    is_verdict = name.lower() != "label" or (layout.answer or "").lower() == "completion"
    is_weight = name.lower() in WEIGHTS
    if written in _BAD_VERDICTS or (is_verdict and (flag is False or written in ("no", "-1"))):
        raise LeftOut(f'marked as bad by "{name}"')
    # A quiz's "correct" may hold the right answer, of which the reply is only an attempt.
    is_unclear = flag is None and written and name.lower() != "label" and (is_weight or written not in _GOOD_VERDICTS)
    if (flag is False or is_unclear) and not (reading.prompt_fields and reading.reply_field):
        doubt = "but a reply is scored or not" if is_weight else "which may mark the reply as bad or be a class"
        raise BadRecord(f'"{name}" is {written[:40]}, {doubt}. Write true and false, or rename the field')
    return not is_weight and (written == "true" or bool(is_verdict and flag))


def _check_reply(messages: list[Message], index: int) -> None:
    reply = messages[index] = read_trace(messages[index])
    if reply.content.lstrip().startswith(THINK):
        raise BadRecord(f"a reply's {THINK} is not closed, or differs from its other trace. Mend the record")
    goes_on = reply.thinking and index + 1 < len(messages) and messages[index + 1].role == "assistant"
    if not (reply.content.strip() or reply.tool_calls or goes_on):
        raise BadRecord("a reply is empty. Fill it in or remove the record")


def _checked(messages: list[Message], reading: Reading) -> list[Message]:
    """The messages with their traces read, if they hold a question and a reply to learn."""
    asked = scored = replied = False
    if not reading.replies and messages and messages[-1] == Message("assistant", ""):
        messages.pop()
    for index, message in enumerate(messages):
        content = message.content
        blank = not content or content.isspace()
        if message.role == "assistant":
            replied, scored = True, scored or message.scored
            if blank or ("<" in content and (THINK in content or END_THINK in content)):
                _check_reply(messages, index)
        elif not blank:
            asked = True
        elif message.role == "user":
            raise BadRecord("a question is empty. Fill it in or remove the record")
    if not asked:
        raise BadRecord("the conversation has no question. Remove it")
    if reading.replies and not replied:
        raise BadRecord("the conversation has no assistant reply to learn from. Remove it")
    if reading.replies and not scored:
        raise LeftOut("with no reply to be scored")
    return messages


def read_written(text: str, reading: Reading) -> Chat:
    """A conversation whose markers are written out."""
    return Chat(_checked(_parse_written(text), reading))


def _plain_exchange(record: dict[str, Any], layout: Layout) -> Chat | None:
    """The short way for the commonest record: strings that need no mending, and nothing that could be a tag."""
    try:
        question = "\n\n".join([record[name] for name in layout.question if record[name] != ""])
        reply = record[layout.answer or ""]
        both = question + reply
    except TypeError:
        return None
    if ("<" in both and _TAG.search(both)) or "\r" in both or not question.strip() or not reply.strip():
        return None
    return Chat([Message("user", question), Message("assistant", reply)])


def read_conversation(record: dict[str, Any], layout: Layout, reading: Reading) -> Chat:
    """A record that is not a document."""
    if layout.plain and (exchange := _plain_exchange(record, layout)):
        return exchange
    if layout.text is not None:
        if reading.chat is not None or type(record[layout.text]) is not list:
            kind = kind_of(record[layout.text])
            raise BadRecord(f'"{layout.text}" is {kind}, not text. Choose another field with --field')
        layout = Layout(messages=layout.text)
    for name, reason in layout.refused:
        if not is_empty(record[name]):
            raise BadRecord(f'"{name}" {reason}')
    if layout.question:
        asked = record[name := layout.question[-1]]
        if type(asked) is dict and "messages" in asked:  # OpenAI's preference format nests its prompt
            flat = {key: value for key, value in record.items() if key != name} | asked
            return read_conversation(flat, find_layout(tuple(flat), reading), reading)
        if type(asked) is str and USER in asked and name.lower() == "text" and asked.lstrip().startswith(USER):
            layout = Layout(messages=name, system=layout.system, verdict=layout.answer)  # written out, and labelled
    judged = layout.verdict and reading.replies and _is_judged_good(record, layout, layout.verdict, reading)
    messages = _messages(record, layout, reading)
    if judged:
        messages = _last_reply_only(messages)
    if layout.system and not (messages and messages[0].role == "system") and not is_empty(record[layout.system]):
        messages.insert(0, Message("system", _text(record[layout.system], layout.system)))
    if layout.tools and not is_empty(record[layout.tools]):
        return Chat(_checked(messages, reading), read_tools(record[layout.tools], layout.tools))
    return Chat(_checked(messages, reading))


def as_object(record: Any, reading: Reading) -> dict[str, Any]:
    """A record that is a bare text, or a bare list of messages."""
    if type(record) not in (str, list):
        raise BadRecord(f"the record is {kind_of(record)}, not an object. Remove it")
    return {reading.field or ("text" if type(record) is str else "messages"): record}
