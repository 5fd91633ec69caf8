"""A chat template in Ollama's language, Go's. It is made from what gabctl's own template writes round sample texts."""

import datetime
import re
from typing import NamedTuple

from gabctl.errors import InputError
from gabctl.formats.gguf.tokenizer import adds_space, adds_start
from gabctl.tokenizer import Vocabulary
from gabctl.tokenizer.markers import END_THINK, THINK
from gabctl.tokenizer.messages import FIXED_DATE, Chat, Message

PLAIN = "{{ .Prompt }}"
_SAMPLE, _DATE = "Zq1", "Zq2"  # words that no template has of its own
_SYSTEM, _USER, _ASSISTANT = (Message(role, _SAMPLE) for role in ("system", "user", "assistant"))


def _month(directive: str) -> str:
    names = (f"{datetime.date(2000, month, 1):{directive}}" for month in range(1, 13))
    cases = (f'if eq (slice currentDate 5 7) "{month:02}" }}}}{name}{{{{ ' for month, name in enumerate(names, 1))
    return "{{- " + "else ".join(cases) + "end }}"


# Ollama gives a template the date only as YYYY-MM-DD.
_DIRECTIVES = {
    "%Y": "{{- slice currentDate 0 4 }}",
    "%m": "{{- slice currentDate 5 7 }}",
    "%d": "{{- slice currentDate 8 10 }}",
    "%B": _month("%B"),
    "%b": _month("%b"),
}


class _AnyDay(datetime.date):
    """Leaves a mark in a prompt for each part of the date that Ollama can fill in."""

    def strftime(self, format: str) -> str:
        return FIXED_DATE.strftime(re.sub("%[YmdBb]", lambda directive: f"{_DATE}%{directive[0]}", format))


class Layout(NamedTuple):
    """The texts that stand between a conversation's messages."""

    opening: str  # before the first question, without a system message
    system: tuple[str, str] | None  # before a system message, and from there to the first question
    to_reply: str
    to_question: str
    trace: tuple[str, str] | None  # in place of `to_reply`, round an earlier reply's trace, if that is kept
    thinking: str  # after the last question, with thinking on
    answering: str  # and with it off


def _between(vocabulary: Vocabulary, *messages: Message, think: bool | None = None) -> list[str]:
    ids = vocabulary.template.prompt(Chat(messages, date=_AnyDay.today()), think)
    text = vocabulary.decode(ids[adds_start(vocabulary) :]).decode()
    for marker in vocabulary.markers if adds_space(vocabulary) else ():
        text = text.replace(f"{marker} ", marker)
    return text.split(_SAMPLE)


def find_layout(vocabulary: Vocabulary) -> Layout | None:
    """None if the template does more than put the same texts between messages."""
    think = True if vocabulary.template.trace else None
    try:
        opening, to_reply, to_question, ending = _between(vocabulary, _USER, _ASSISTANT, _USER)
        turns = [to_reply, to_question, to_reply, to_question, ending]
        longer = _USER, _ASSISTANT, _USER, _ASSISTANT, _USER
        if _between(vocabulary, *longer) != [opening, *turns] or _between(vocabulary, _USER) != [opening, ending]:
            return None
    except InputError, ValueError:
        return None
    try:
        before, after, *rest = _between(vocabulary, _SYSTEM, *longer)
        system: tuple[str, str] | None = before, after
    except InputError:  # it has no system message
        system, rest = None, turns
    if rest != turns:
        return None
    traced = _between(vocabulary, _USER, Message("assistant", _SAMPLE, _SAMPLE), _USER) if think else []
    trace = (traced[1], traced[2]) if len(traced) == 5 else None
    thinking, answering = (_between(vocabulary, _USER, think=think and on)[-1] for on in (True, False))
    return Layout(opening, system, to_reply, to_question, trace, thinking, answering)


def _quoted(text: str) -> str:
    """As a Go string of visible ASCII, in which nothing can end the string, its action or the Modelfile's quotes."""
    escaped = re.sub(r'[^ -~]|["\\]', lambda one: "\\n" if one[0] == "\n" else f"\\U{ord(one[0]):08x}", text)
    return f'{{{{- "{escaped}" }}}}'


def _literal(text: str) -> str:
    parts = re.split(f"{_DATE}(%.)", text)
    return "".join(_DIRECTIVES[part] if index % 2 else _quoted(part) for index, part in enumerate(parts))


def go_template(vocabulary: Vocabulary, *, may_think: bool) -> str:
    layout = find_layout(vocabulary)
    assert layout is not None
    # Where the template has no system message, one opens the first question, so that it is not lost.
    before, after = layout.system or (layout.opening, "\n\n")
    to_reply = _literal(layout.to_reply)
    if layout.trace:
        opening, closing = map(_literal, layout.trace)
        to_reply = (
            f"{{{{- if .Thinking }}}}{opening}{{{{- .Thinking }}}}{closing}{{{{- else }}}}{to_reply}{{{{- end }}}}"
        )
    # Ollama looks for this pattern to learn that a model thinks, and between which tags.
    tags = f"{{{{- if false }}}}{THINK}{{{{ .Thinking }}}}{END_THINK}{{{{ end }}}}" if vocabulary.template.trace else ""
    return "\n".join(
        [
            "{{- if .System }}" + _literal(before) + "{{- .System }}" + _literal(after),
            "{{- else }}" + _literal(layout.opening) + "{{- end }}",
            '{{- $last := "" }}',
            '{{- range .Messages }}{{- if ne .Role "system" }}',
            '{{- if eq .Role "assistant" }}' + to_reply,
            '{{- else if eq $last "assistant" }}' + _literal(layout.to_question),
            '{{- else if $last }}{{- "\\n\\n" }}{{- end }}',
            "{{- .Content }}{{- $last = .Role }}" + tags,
            "{{- end }}{{- end }}",
            '{{- if ne $last "assistant" }}',
            "{{- if .Think }}" + _literal(layout.thinking if may_think else layout.answering),
            "{{- else }}" + _literal(layout.answering) + "{{- end }}",
            "{{- end }}",
        ]
    )


def trims(vocabulary: Vocabulary) -> bool:
    """Whether the template strips white space from a message, which Ollama's cannot."""
    return _between(vocabulary, Message("user", f"{_SAMPLE} ")) == _between(vocabulary, _USER)
