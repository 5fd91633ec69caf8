"""A conversation, as it is before any chat template has written it out."""

import datetime
import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from gabctl.tokenizer.markers import END_THINK, THINK

ROLES = ("system", "user", "assistant", "tool")
# What a template that asks for today's date is told in training and scoring, whose results must repeat.
FIXED_DATE = datetime.date(2025, 1, 1)
_MENTIONED = re.compile(f"{THINK}|[ `'\"]{END_THINK}(?!\n)")  # a tag that a sentence talks about


class ToolCall(msgspec.Struct, frozen=True, gc=False):
    name: str
    arguments: dict[str, Any]
    id: str | None = None


class Message(msgspec.Struct, frozen=True, gc=False):
    """`role` is one of `ROLES`. Only the assistant has `thinking`, its trace, and `tool_calls`."""

    role: str
    content: str
    thinking: str | None = None
    scored: bool = True  # False makes a reply context only
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None  # the call that a tool's message answers
    name: str | None = None  # of that tool
    ids: list[int] | None = None  # of a generated turn, whose text might encode to others


class Chat(msgspec.Struct, frozen=True, gc=False):
    messages: Sequence[Message]
    tools: Sequence[dict[str, Any]] = ()  # definitions, in OpenAI's form
    date: datetime.date = FIXED_DATE


class Traced(msgspec.Struct, kw_only=True):
    """The fields in which other programs send or save a reply's trace."""

    reasoning_content: str | None = None
    thinking: str | None = None
    reasoning: str | None = None

    @property
    def trace(self) -> str | None:
        return next(filter(None, (getattr(self, name) for name in TRACES)), None)


TRACES = Traced.__struct_fields__


def read_trace(message: Message) -> Message:
    """Move a trace that opens a reply's content to `thinking`.

    Its `<think>` may be missing, as in the output of a model whose prompt ended with it. If `thinking` already holds
    another trace, the content stays as it is.
    """
    if END_THINK not in message.content or message.role != "assistant":
        return message
    before, _, answer = message.content.partition(END_THINK)
    opened = before.lstrip().startswith(THINK)
    if not opened and (message.thinking == "" or _MENTIONED.search(before + END_THINK + answer[:1])):
        return message
    trace = before.partition(THINK)[2] if opened else before
    if message.thinking and trace.strip() not in ("", message.thinking.strip()):
        return message
    return replace(message, content=answer, thinking=message.thinking or trace)


def write_trace(message: Message) -> str:
    """A message's content with its trace, as `read_trace` reads it."""
    return message.content if message.thinking is None else f"{THINK}{message.thinking}{END_THINK}{message.content}"
