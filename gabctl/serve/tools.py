"""A request's tools: what the model is shown of them, and the grammar that holds its calls to their schemas."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from gabctl.errors import InputError
from gabctl.infer.constraints import LEAD, Constraint, json_rule
from gabctl.serve.refusals import Refusal, blaming
from gabctl.tokenizer import Message, Vocabulary
from gabctl.tokenizer.calls import CallFormat, CallReader, json_list

MOST_TOOLS = 128

_ANYTHING = "/(?s:.*)/"
_LEXEME = re.compile(r'("[^"]*"|[:,] ?|\s)')


class _Function(Struct):
    name: Annotated[str, Meta(pattern=r'^[^\s"\\]+\Z', max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def schema(self) -> dict[str, Any]:
        schema = {"type": "object"} | (self.parameters or {"additionalProperties": False})
        if schema["type"] != "object":
            raise InputError('they must be a schema with "type": "object".')
        return schema


class _Tool(Struct):
    function: _Function | None = None  # other kinds, such as OpenAI's custom tools, are never called


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _Chosen(_Tool):
    allowed_tools: _Allowed | None = None


type ToolChoice = Literal["none", "auto", "required"] | _Chosen


class Tools(NamedTuple):
    definitions: list[dict[str, Any]]  # for the template
    functions: list[_Function]  # those that may be called
    forced: bool
    form: CallFormat

    def reader(self, *, after_text: bool) -> CallReader:
        return CallReader(self.form, {function.name for function in self.functions}, after_text=after_text)

    def introduced(self, messages: list[Message]) -> list[Message]:
        """A model that must choose among tools that its template cannot show is told of them in the system message."""
        if self.definitions or len(self.functions) < 2:
            return messages
        listed = "\n".join(f"- {one.name}: {one.description or ''}".removesuffix(": ") for one in self.functions)
        own = [message.content for message in messages[:1] if message.role == "system"]
        return [Message("system", "\n\n".join([*own, f"Call one of these tools:\n{listed}"])), *messages[len(own) :]]

    def constraint(self, vocabulary: Vocabulary, answer: dict[str, Any] | None) -> Constraint:
        """Unless a call is forced, the reply may be an answer instead: any text, or JSON that fits that schema."""

        def compiled(schemas: list[dict[str, Any]]) -> Constraint:
            # Apps run whatever call parses, so one that the model chose to make is never completed for it.
            closes = self.forced or answer is not None
            return Constraint(vocabulary, self._grammar(vocabulary, schemas, answer), closes=closes)

        with suppress(InputError):
            return compiled([function.schema for function in self.functions])
        with blaming("response_format"):
            Constraint.json(vocabulary, answer)
        schemas = [self._enforceable(vocabulary, function) for function in self.functions]
        with blaming("tools"):
            return compiled(schemas)

    def _enforceable(self, vocabulary: Vocabulary, function: _Function) -> dict[str, Any]:
        try:
            Constraint.json(vocabulary, function.schema)
        except InputError as error:
            if self.forced or function.strict:
                raise Refusal(f"the parameters of {function.name}: {error}", param="tools") from None
            return {"type": "object"}  # the app may have sent this tool unasked
        return function.schema

    def _grammar(self, vocabulary: Vocabulary, schemas: list[dict[str, Any]], answer: dict[str, Any] | None) -> str:
        form, literal = self.form, partial(_literal, vocabulary=vocabulary)
        free, openings, answers, rules = not self.forced and answer is None, [], [], []
        if free:
            tagged = " | ".join(f"{_ANYTHING} {json.dumps(tag)}" for tag in form.openings)
            announcing = f"({tagged})" if form.tag else rf"/\s*/ {json.dumps(form.opening)}"
            answers, rules = ["TEXT?"], [f"TEXT: /(?s:.+)/ & ~({announcing} {_ANYTHING})"]
        elif answer is not None and not self.forced:
            answers, rules = [f"{LEAD} answer"], [f"answer: {json_rule(answer, one_line=not form.tag)}"]

        def call(opening: str = "") -> str:
            """After an opening it is spelt in JSON's own lexemes, since an answer may start in the same way."""
            heads = (opening + function.name + form.middle for function in self.functions)
            spelt = (" ".join(map(literal, _LEXEME.split(head) if opening else [head])) for head in heads)
            return " | ".join(f"{head} arguments{number}" for number, head in enumerate(spelt))

        for number, (tag, opening) in enumerate(form.openings.items()):
            if not free:
                openings.append(f"{LEAD} ({call(opening)})")
            elif tag and tag not in vocabulary.markers:  # one lexeme: the lexer never gives back what TEXT has taken
                rules.append(f"TAGGED{number}: TEXT? {json.dumps(tag)}")
                openings.append(f"TAGGED{number} {literal(opening.removeprefix(tag))} call")
            else:
                openings.append(f"{'TEXT? ' * bool(tag)}{literal(opening)} call")
        if self.functions:
            more = "" if form.separator is None else f"({literal(form.separator)} call)*"
            answers += [f"{opening} {more} {literal(form.closing)}" for opening in openings]
            rules.append(f"call: {call()}")
            rules += [f"arguments{n}: {json_rule(schema)}" for n, schema in enumerate(schemas)]
        return "\n".join(["start: " + " | ".join(answers), *rules])


def _literal(text: str, vocabulary: Vocabulary) -> str:
    """Lark for a fixed text, in which a marker is its token."""
    markers = [name for name in vocabulary.markers if name in text]
    parts = re.split(f"({'|'.join(map(re.escape, markers))})", text) if markers else [text]
    return " ".join(
        f"<[{vocabulary.markers[part]}]>" if part in markers else json.dumps(part, ensure_ascii=False)
        for part in filter(None, parts)
    )


def choose_tools(
    given: Sequence[dict[str, Any]], choice: ToolChoice | None, form: CallFormat | None, *, parallel: bool
) -> Tools | None:
    """`form` is the template's. A model without one is offered tools only when it must call one."""
    chosen = choice if isinstance(choice, _Chosen) else None
    allowed = chosen.allowed_tools if chosen else None
    forced = allowed.mode == "required" if allowed else bool(chosen) or choice == "required"
    if not (forced or (given and form)):
        return None
    try:
        tools = msgspec.convert(given, Annotated[list[_Tool], Meta(max_length=MOST_TOOLS)])
    except msgspec.ValidationError as error:
        raise Refusal(f"tools: {error}.", param="tools") from None
    functions = {tool.function.name: tool.function for tool in tools if tool.function}
    if chosen:
        names = [tool.function.name for tool in (allowed.tools if allowed else [chosen]) if tool.function]
        if unknown := [name for name in names if name not in functions]:
            raise Refusal(
                f"tool_choice names {unknown[0]}, which is not in tools. Define it there.", param="tool_choice"
            )
        functions = {name: functions[name] for name in names}
    if forced and not functions:
        raise Refusal("tool_choice demands a call, but has no function to call. Put one in tools.", param="tool_choice")
    shown = [definition for definition, tool in zip(given, tools, strict=True) if tool.function]
    if choice == "none":
        shown, functions = [], {}
    if form is None:
        shown, form, parallel = [], json_list(), False
    several = parallel and (allowed or not chosen)
    return Tools(shown, list(functions.values()), forced, form if several else form._replace(separator=None))
