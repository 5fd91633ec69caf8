"""Learning how a Jinja template lays a conversation out, by giving it samples."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from gabctl.errors import InputError
from gabctl.tokenizer.calls import CallFormat, json_list
from gabctl.tokenizer.markers import END_THINK, THINK
from gabctl.tokenizer.template import Padding
from gabctl.tokenizer.texts import shared_length

Render = Callable[..., str]

_QUESTION, _ANSWER, _SAMPLE = "Zq1", "Zq2", "Zq3"  # words that no template has of its own
_ASKED = {"role": "user", "content": _QUESTION}
_ANSWERED = {"role": "assistant", "content": _ANSWER}
_MORE = [{"role": "user", "content": "More?"}, {"role": "assistant", "content": "No."}]
_CALL_ID = "a1b2c3d4e"  # some templates insist on nine characters
_ARGUMENTS = r'\{\s*"n":\s*1\s*\}'
# Some templates write no calls themselves, but tell the model to use a tag, whose format is then known.
_ASKED_FORMATS = (
    json_list("<|tool_call|>", "<tool_call>"),  # Granite 3.1 is asked for the first, and mostly spells the second
    CallFormat(
        '<tool_call>\n{"name": "', '", "arguments": ', '}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"
    ),
)


class Layout(NamedTuple):
    headers: set[str]  # what comes before a reply, after a question or after a tool's result
    prompt: str  # for a reply to a question
    answered: str  # the same question and its reply, as they are written once the conversation has gone on
    ending: str  # what comes after the last reply
    padding: Padding
    trace_field: bool  # a trace goes in `reasoning_content`, not in the content
    holds_traces: bool
    holds_system: bool
    holds_tools: bool
    holds_calls: bool  # as a message's `tool_calls`, not in its content
    holds_results: bool
    call_format: CallFormat | None


def _tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"n": {"type": "integer", "description": "A number."}}}
    return {"type": "function", "function": {"name": name, "description": "Counts.", "parameters": parameters}}


def _call(name: str, count: int = 1) -> dict[str, Any]:
    call = {"type": "function", "id": _CALL_ID, "function": {"name": name, "arguments": {"n": 1}}}
    return {"role": "assistant", "content": "", "tool_calls": [call] * count}


def _header(render: Render, messages: list[dict[str, Any]]) -> str:
    """What the prompt for a reply to these messages has in common with that reply in a longer conversation."""
    closed, opened, answered = (
        text.partition(messages[-1]["content"])[2]
        for text in (render(messages), render(messages, prompt=True), render([*messages, _ANSWERED, *_MORE]))
    )
    opening = opened[: shared_length(opened, answered)]
    return opening[shared_length(closed, opening) :] or opening.rpartition(_CALL_ID)[2]


def _written_format(attempt: Render) -> CallFormat | None:
    """The text that a template puts round calls, if it writes each as its name and then its arguments in JSON."""
    tools = [_tool(_SAMPLE)]
    before, _, after = attempt([_ASKED, _ANSWERED], tools).partition(_ANSWER)
    for count in 2, 1:
        text = attempt([_ASKED, _call(_SAMPLE, count)], tools)
        calls = text[shared_length(before, text) :].removesuffix(after).strip()
        if found := re.fullmatch("(?s)(.+?)" + f"{_SAMPLE}(.+?){_ARGUMENTS}(.*?)" * count, calls):
            return CallFormat(found[1], found[2], found[3] if count == 2 else None, found[2 * count + 1])
    return None


def probe(render: Render) -> Layout:
    """`render(messages, tools=None, prompt=False)` runs the template."""

    def attempt(messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None = None) -> str:
        try:
            return render(messages, tools)
        except InputError:
            return ""

    ending = render([_ASKED, _ANSWERED]).partition(_ANSWER)[2]
    result = {"role": "tool", "content": _SAMPLE, "tool_call_id": _CALL_ID, "name": "count"}
    holds_results = _SAMPLE in attempt([_ASKED, _call("count"), result, _ANSWERED, *_MORE])
    headers = {_header(render, [_ASKED])}
    if holds_results:
        headers.add(_header(render, [_ASKED, _call("count"), result]))
    traced = attempt([_ASKED, _ANSWERED | {"reasoning_content": _SAMPLE, "thinking": _SAMPLE}])
    written = attempt([_ASKED, _ANSWERED | {"content": THINK + _SAMPLE + END_THINK + _ANSWER}])
    spaces = re.search(rf"{THINK}(\s*){_SAMPLE}(\s*){END_THINK}(\s*){_ANSWER}", traced)
    offered, holds_calls = attempt([_ASKED], [_tool(_SAMPLE)]), _SAMPLE in attempt([_ASKED, _call(_SAMPLE)])
    asked_format = next((form for form in _ASKED_FORMATS if form.tag in offered), None)
    return Layout(
        headers={header for header in headers if header.strip()},
        prompt=render([_ASKED], prompt=True),
        answered=render([_ASKED, _ANSWERED, *_MORE]).partition(_ANSWER)[0] + _ANSWER,
        ending=ending,
        padding=Padding(*spaces.groups()) if spaces else Padding(),
        trace_field=_SAMPLE in traced,
        holds_traces=_SAMPLE in traced + written,
        holds_system=_SAMPLE in attempt([{"role": "system", "content": _SAMPLE}, _ASKED]),
        holds_tools=_SAMPLE in offered,
        holds_calls=holds_calls,
        holds_results=holds_results,
        call_format=_written_format(attempt) if holds_calls else asked_format,
    )
