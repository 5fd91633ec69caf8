"""An open model's Jinja chat template.

A reply is found in the rendered text, from a header that opens one to the next stop token. Neither can be forged,
since those in messages are hidden while the template runs. So a conversation is rendered once, whatever the template
does to earlier turns.
"""

import json
import re
import secrets
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from gabctl.errors import InputError
from gabctl.tokenizer.markers import END_THINK, THINK
from gabctl.tokenizer.messages import FIXED_DATE, Chat, Message, ToolCall, read_trace, write_trace
from gabctl.tokenizer.pretrained.backend import any_of
from gabctl.tokenizer.pretrained.probing import probe
from gabctl.tokenizer.pretrained.sandbox import SandboxedTemplate
from gabctl.tokenizer.template import ChatTemplate, Trace
from gabctl.tokenizer.texts import Texts, fingerprint_of, shared_length, to_utf8
lazy from gabctl.tokenizer.pretrained.vocabulary import PretrainedVocabulary

# While a template runs, a typed marker is this number and its own bytes in hexadecimal, which no filter disturbs.
_SECRET = secrets.randbits(128)
_HIDDEN = re.compile(f"{_SECRET}x([0-9a-f]+)x", re.IGNORECASE)
_ENDING_TOKENS = 32  # more than any header takes
# For a base model. It has only plain words and the tokens round a document, which such a model knows already.
_DEFAULT = """{{- START -}}
{%- for message in messages -%}
    {%- if message.role == "system" -%}
        {{- message.content + "\\n\\n" -}}
    {%- elif message.role == "user" -%}
        {{- "User: " + message.content + "\\n\\n" -}}
    {%- elif message.role == "assistant" -%}
        {{- "Assistant: " + message.content + STOP -}}
    {%- else -%}
        {{- raise_exception("it has no role " + message.role) -}}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- "Assistant:" -}}
{%- endif -%}"""


def _default_template(vocabulary: PretrainedVocabulary) -> str:
    start, stop = (
        json.dumps("".join(name for name, number in vocabulary.markers.items() if number in ids), ensure_ascii=False)
        for ids in (vocabulary.start_ids, [vocabulary.separator])
    )
    return _DEFAULT.replace("STOP", stop).replace("START", start, 1)


def _revealed(text: str) -> str:
    return _HIDDEN.sub(lambda hidden: bytes.fromhex(hidden[1]).decode(), text)


class JinjaTemplate(ChatTemplate):
    spells_traces = True

    def __init__(self, vocabulary: PretrainedVocabulary, source: str | None) -> None:
        self._vocabulary, self._backend, markers = vocabulary, vocabulary.backend, vocabulary.markers
        self.improvised, self.jinja = source is None, source or _default_template(vocabulary)
        self.fingerprint = fingerprint_of(json.dumps([self.jinja, vocabulary.special_tokens], sort_keys=True).encode())
        self._program = SandboxedTemplate(self.jinja)
        self._layout = layout = probe(self._run)
        self.call_format = layout.call_format if layout.holds_tools and layout.holds_results else None
        added = vocabulary.added
        self.trace = Trace(added[THINK], added[END_THINK]) if added.keys() >= {THINK, END_THINK} else None

        in_use = self._backend.marker_pattern.findall(layout.answered + layout.ending)
        ending = self._backend.marker_pattern.findall(layout.ending)[:1]
        self.marker_ids = frozenset([*(markers[name] for name in in_use), *(self.trace or ())])
        self.stop_ids = vocabulary.stop_ids | {markers[name] for name in ending}
        self._edges = any_of([*layout.headers, *(name for name in markers if markers[name] in self.stop_ids)])
        self._forgeable = any_of([*markers, *(header.strip() for header in layout.headers)])
        self.padding = layout.padding

    def _ending(self, prompt: Sequence[int]) -> str:
        return self._vocabulary.decode(prompt[-_ENDING_TOKENS:]).decode(errors="replace")

    def primes(self, prompt: Sequence[int]) -> bool:
        return self._ending(prompt).rstrip().endswith(THINK)

    def lead(self, prompt: Sequence[int]) -> str:
        return self._lead if self._ending(prompt).endswith(tuple(self._layout.headers)) else ""

    @cached_property
    def _lead(self) -> str:
        texts = [self._layout.prompt, self._layout.answered]
        prompt, answered = (self._vocabulary.decode(ids) for ids in self._backend.encode(texts, [False] * 2))
        reply = answered[shared_length(prompt, answered) :].decode(errors="replace")
        return reply.removesuffix(reply.lstrip())

    def _run(self, messages: Any, tools: Any = None, prompt: bool = False, date: Any = FIXED_DATE, **more: Any) -> str:
        given = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": prompt}
        return self._program.render(self._vocabulary.special_tokens | given | more | {"strftime_now": date.strftime})

    def _hidden(self, value: Any) -> Any:
        """A value in which the markers and headers that someone typed cannot be recognised."""
        if isinstance(value, str):
            to_utf8(value)  # refuses half of a surrogate pair
            return self._forgeable.sub(lambda typed: f"{_SECRET}x{typed[0].encode().hex()}x", value)
        if isinstance(value, dict):
            return {self._hidden(key): self._hidden(item) for key, item in value.items()}
        return [self._hidden(item) for item in value] if isinstance(value, list | tuple) else value

    def _fields(self, message: Message) -> dict[str, Any]:
        """A message as Transformers gives it to a template."""
        layout, message = self._layout, read_trace(message)
        _require(message.role != "system" or layout.holds_system, "a system message")
        _require(message.role != "tool" or layout.holds_results, "a tool's result")
        content, thinking = self._hidden(message.content), self._hidden(message.thinking)
        calls = [ToolCall(*self._hidden([call.name, call.arguments, call.id])) for call in message.tool_calls]
        if calls and not layout.holds_calls and layout.call_format:
            content, calls = content + layout.call_format.write(calls), []
        _require(not calls or layout.holds_calls, "tool calls")
        fields = {"role": message.role, "content": content}
        if thinking is not None and layout.trace_field:  # the template sets the trace off with its own newlines
            fields |= dict.fromkeys(("reasoning_content", "thinking"), thinking.strip("\n"))
            fields["content"] = content.lstrip("\n")
        elif thinking is not None:
            fields["content"] = write_trace(Message(message.role, content, thinking))
        if calls:
            fields["tool_calls"] = [
                ({} if call.id is None else {"id": call.id})
                | {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in calls
            ]
        extras = {"tool_call_id": message.tool_call_id, "name": message.name}
        return fields | {name: self._hidden(value) for name, value in extras.items() if value}

    def _render(self, chat: Chat, **more: Any) -> str:
        _require(not chat.tools or self._layout.holds_tools, "tool definitions")
        messages = [self._fields(message) for message in chat.messages]
        return self._run(messages, self._hidden(chat.tools) or None, date=chat.date, **more)

    def _replies(self, text: str, chat: Chat) -> list[tuple[int, int, int]]:
        """For each reply: where it starts, where its stop token does, and where that ends."""
        replies, start = [], None
        for edge in self._edges.finditer(text):
            if edge[0] in self._layout.headers:
                start = edge.end()
            elif start is not None:
                replies.append((start, *edge.span()))
                start = None
        if len(replies) != sum(message.role == "assistant" for message in chat.messages):
            raise InputError(
                "the model's chat template does not write each reply between a header and a stop token. "
                "Let questions and replies alternate, or use another model."
            )
        return replies

    def _tokenize(self, parts: list[str]) -> tuple[list[int], list[int]]:
        """The ids of the parts as one text, and how many come before each part but the first."""
        backend = self._backend
        typed = (_revealed(hidden[0]) for part in parts for hidden in _HIDDEN.finditer(part))
        literal = any(map(backend.marker_pattern.search, typed))
        return backend.encode_parts([_revealed(backend.alias(part) if literal else part) for part in parts], literal)

    def prompt(self, chat: Chat, think: bool | None = None) -> list[int]:
        continues = bool(chat.messages) and chat.messages[-1].role == "assistant"
        text = self._render(chat, prompt=not continues, **({} if think is None else {"enable_thinking": think}))
        return self._tokenize([text[: self._replies(text, chat)[-1][1]] if continues else text])[0]

    def prepare(self, chat: Chat) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and which are scored."""
        replies = [message for message in chat.messages if message.role == "assistant"]
        _require(self._layout.holds_traces or not any(read_trace(one).thinking for one in replies[-1:]), "a trace")
        text = self._render(chat)
        spans = zip(replies, self._replies(text, chat), strict=True)
        edges = [edge for reply, (start, _, end) in spans if reply.scored for edge in (start, end)]
        ids, counts = self._tokenize([text[begin:end] for begin, end in pairwise([0, *edges, len(text)])])
        scored = np.zeros(len(ids), bool)
        for begin, end in zip(counts[::2], counts[1::2], strict=True):
            scored[begin:end] = True
        return np.array(ids, self._vocabulary.dtype), scored

    def encode_rows(self, rows: Texts) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        empty = np.empty(0, self._vocabulary.dtype), np.empty(0, bool)
        ids, scored = zip(empty, *(rows.prepared if len(rows) else ()), strict=True)
        return np.concatenate(ids), np.cumsum([len(row) for row in ids]), np.concatenate(scored)


def _require(held: bool, what: str) -> None:
    if not held:
        raise InputError(f"the model's chat template cannot hold {what}. Leave that out, or use another model.")
