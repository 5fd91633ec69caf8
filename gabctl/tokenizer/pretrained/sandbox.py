"""Running a chat template, which is a program from a stranger, as Transformers does but within limits.

Jinja's sandbox keeps it from Python's insides. A meter keeps it from taking the machine's time and memory: each turn
of a loop, each call and each value that it makes is paid for, from a budget that grows with the conversation.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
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
# The work that is allowed, in characters written. A step costs as much as _STEP of them.
_STEP, _FREE_WORK, _WORK_PER_CHARACTER = 128, 64 << 20, 512
_FREE_SIZE, _SIZE_PER_CHARACTER = 1 << 20, 8  # of the output, and of any value on the way
_ITEM = 16  # the size of a number, or of a place in a list
_WIDEST = 1000  # a number's digits, or a field that is padded to a width
_PADDING = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "tojson", "batch", "slice", "round"}
_REPEATING = {"replace", "join", "indent", "translate", "wordwrap"}
_FORMATTING = {"format", "format_map", "%", "strftime_now"}


class _Meter:
    def __init__(self, given: Any) -> None:
        self.largest = self._work = 1 << 62
        size = self.size(given)
        self.largest, self._work = _FREE_SIZE + _SIZE_PER_CHARACTER * size, _FREE_WORK + _WORK_PER_CHARACTER * size

    def spend(self, work: int) -> None:
        self._work -= work
        if self._work < 0:
            raise TemplateError("it does too much work")

    def allow(self, size: int) -> int:
        if size > self.largest:
            raise TemplateError("it writes too much text")
        return size

    def size(self, value: Any) -> int:
        """About the length of a value when it is written out, however much of it is shared in memory."""
        if isinstance(value, str | bytes):
            self.spend(_STEP + len(value))
            return self.allow(len(value))
        self.spend(_STEP)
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
        meter.spend(_STEP)
        yield item


def _foresee(name: str, arguments: list[Any]) -> None:
    """Refuse one operation whose result could be huge, before it is made."""
    meter = _meter.get()
    texts = sorted((value for value in arguments if isinstance(value, str)), key=len)
    numbers = [abs(value) for value in arguments if isinstance(value, int)]
    if name in _FORMATTING and texts:
        if any(
            "*" in text or re.search(r"[%{][^\s}]*(\d{4}|:.?.?\{)", text) for text in arguments[:1] if text in texts
        ):
            raise TemplateError("it pads text to too great a width")
        meter.allow((texts[0].count("%") + texts[0].count("{")) * meter.size(arguments[1:]))
    if name in _PADDING and max(numbers, default=0) > _WIDEST:
        raise TemplateError("it pads text to too great a width")
    if name == "replace" and len(texts) == 3:
        text, old, new = (value for value in arguments if isinstance(value, str))
        meter.allow(text.count(old) * len(new))
    elif name in _REPEATING and texts:
        counts = [len(value) for value in arguments if isinstance(value, list | tuple | dict | range)]
        meter.allow(max(counts) * len(texts[-1]) if counts else len(texts[-1]) * sum(map(len, texts[:-1])))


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
