"""Running a chat template, which is a program from a stranger, as Transformers does but within limits.

Jinja's sandbox keeps it from Python's insides. A meter keeps it from taking the machine's time and memory: each turn
of a loop, each call and each value that it makes is paid for, from a budget that grows with the conversation.
"""

import json
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextvars import ContextVar
from functools import wraps
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from gabctl.errors import InputError

LONGEST_TEMPLATE = 256 << 10
# Work is counted in characters written, and a step costs as much as _STEP of them.
_STEP, _FREE_WORK = 128, 16 << 20
_WORK_PER_CHARACTER, _STEPS_PER_VALUE = 64, 256  # of the conversation
_SECONDS_PER_STEP = 50e-6  # of the processor's time, for work that the count misses, such as searching a long text
_FREE_SIZE, _SIZE_PER_CHARACTER = 1 << 20, 8  # of the output, and of any value on the way
_ITEM = 16  # the size of a number, or of an item's share of a list
_WIDEST = 1000  # a number's bits, or a field that is padded to a width
_WIDE_FIELD = re.compile(r"%(\([^()]*\))?[-+ #]*[\d.]*(\*|\d{4})|\{[^{}:]*:[^{}]*(\{|\d{4})")
# The filters and methods of strings whose results can be far larger than their arguments.
_PADDING = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "tojson", "batch", "slice", "round"}
_REPEATING = {"replace", "join", "indent", "wordwrap"}
_FORMATTING = {"format", "format_map", "%"}
_UNMETERED = {"translate", "encode", "to_bytes"}


class _Meter:
    def __init__(self, given: Any) -> None:
        self._steps, self._largest, self._work, self._deadline = 0, math.inf, math.inf, math.inf
        size = self.size(given)
        self._largest = _FREE_SIZE + _SIZE_PER_CHARACTER * size
        self._work = _FREE_WORK + _WORK_PER_CHARACTER * size + self._steps * _STEPS_PER_VALUE * _STEP
        self._deadline = time.thread_time() + self._work / _STEP * _SECONDS_PER_STEP

    def step(self, characters: int = 0) -> None:
        self._steps += 1
        self._work -= _STEP + characters
        if self._work < 0 or (self._steps % 256 == 0 and time.thread_time() > self._deadline):
            raise TemplateError("it does too much work")

    def allow(self, size: int) -> int:
        if size > self._largest:
            raise TemplateError("it writes too much text")
        return size

    def size(self, value: Any) -> int:
        """About the length of a value when it is written out, however much of it is shared in memory."""
        if isinstance(value, str | bytes):
            self.step(len(value))
            return self.allow(len(value))
        self.step()
        if isinstance(value, dict):
            value = value.values()
        elif isinstance(value, int) and value.bit_length() > _WIDEST:
            raise TemplateError("it makes too large a number")
        elif not isinstance(value, list | tuple):
            return _ITEM
        return self.allow(sum(_ITEM + self.size(item) for item in value))


_meter: ContextVar[_Meter] = ContextVar("meter")


def _made(value: Any) -> Any:
    _meter.get().size(value)
    return value


def _turns(items: Iterable[Any]) -> Iterator[Any]:
    meter = _meter.get()
    for item in items:
        meter.step()
        yield item


def _foresee(name: str, arguments: list[Any]) -> None:
    """Refuse one operation whose result could be huge, before it is made."""
    meter = _meter.get()
    texts = [value for value in arguments if isinstance(value, str)]
    widths = [abs(value) for value in arguments if isinstance(value, int) and name in _PADDING]
    formats = texts[0] if texts and name in _FORMATTING else ""
    if max(widths, default=0) > _WIDEST or _WIDE_FIELD.search(formats):
        raise TemplateError("it pads text to too great a width")
    if formats:
        meter.allow((formats.count("%") + formats.count("{")) * (_WIDEST + meter.size(arguments[1:])))
    elif name == "replace" and len(texts) == 3:
        meter.allow(texts[0].count(texts[1]) * len(texts[2]))
    elif name in _REPEATING:  # each item of one argument may bring a copy of another
        meter.allow(math.prod(len(value) for value in arguments if isinstance(value, Sized)))


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def guarded(*given: Any, **named: Any) -> Any:
        listed = [list(value) if isinstance(value, Iterator) else value for value in given]
        _foresee(name, [*listed, *named.values()])
        return function(*listed, **named)

    return guarded


class _Metered(NodeTransformer):
    """Rewrites a template so that its loops and the values that it makes pass the meter."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _filtered(node.iter, "_turns")
        elif isinstance(node, nodes.Output):
            node.nodes = [_filtered(child, "_made") for child in node.nodes]
        elif isinstance(node, nodes.CallBlock):
            node.call = node.call.node  # type: ignore[assignment]  # it must stay a bare call
        elif isinstance(node, nodes.Concat | nodes.Add | nodes.Call | nodes.Filter | nodes.List | nodes.Dict) or (
            isinstance(node, nodes.Tuple) and node.ctx == "load"
        ):
            return _filtered(node, "_made")
        return node


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Generation(Extension):
    """Transformers' `{% generation %}`, which only tags what it holds."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its contents change after the meter has seen it


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**", "%"])

    def is_safe_attribute(self, owner: Any, name: str, value: Any) -> bool:
        return name not in _UNMETERED and super().is_safe_attribute(owner, name, value)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        meter = _meter.get()
        if operator == "%":
            _foresee(operator, [left, right])
        elif operator == "**":
            meter.allow(abs(right) * _WIDEST)
        elif isinstance(left, int) != isinstance(right, int):
            meter.allow(left * meter.size(right) if isinstance(left, int) else right * meter.size(left))
        return _made(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *given: Any, **named: Any) -> Any:
        if isinstance(text := getattr(getattr(function, "__wrapped__", function), "__self__", None), str):
            given = tuple(list(value) if isinstance(value, Iterator) else value for value in given)
            _foresee(function.__name__, [text, *given, *named.values()])
        return super().call(context, function, *given, **named)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _environment() -> _Environment:
    # Unoptimized, or the compiler would work out constant expressions with no meter running.
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[_Generation, loopcontrols]
    )
    filters = environment.filters
    filters |= {"tojson": _to_json, "_made": _made, "_turns": _turns}
    filters |= {name: _guarded(name, filters[name]) for name in (_PADDING | _REPEATING | _FORMATTING) & filters.keys()}
    environment.globals |= {"raise_exception": _raise_exception, "namespace": _Namespace}
    del environment.globals["lipsum"], filters["random"], filters["urlize"]
    return environment


class SandboxedTemplate:
    def __init__(self, source: str) -> None:
        environment = _environment()
        try:
            if len(source) > LONGEST_TEMPLATE:
                raise TemplateError(f"it is longer than {LONGEST_TEMPLATE >> 10} KiB")
            tree = _Metered().visit(environment.parse(source)).set_environment(environment)
            self._template = environment.from_string(tree)
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise InputError(f"the model's chat template cannot be read: {error}. Mend it in its folder.") from None

    def render(self, variables: dict[str, Any]) -> str:
        try:
            _meter.set(_Meter(variables))
            return _made(self._template.render(variables))
        except Exception as error:  # a template can cause nearly any of Python's errors
            cause = str(error)[:300].rstrip(".!")
            raise InputError(f"the model's chat template fails: {cause}. Change the messages to suit it.") from None
