"""The values in a record, as text, as a flag or as JSON."""

import datetime
import json
from decimal import Decimal
from typing import Any

import msgspec

Number = msgspec.Raw  # a JSON number with a fraction or exponent, as it was written
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class BadRecord(Exception):
    """A record's fault, then a full stop and its remedy."""


class LeftOut(Exception):
    """Why a sound record is not to be learnt, in words that follow a count."""


def kind_of(value: Any) -> str:
    names = {type(None): "null", dict: "an object", list: "a list", str: "text", bool: "a truth value"}
    return names.get(type(value), "a number" if isinstance(value, int | float | Number) else type(value).__name__)


def is_empty(value: Any) -> bool:
    """Null, NaN, white space, or an empty list or object, which a table's cell may spell out."""
    if type(value) is str:
        return value.strip() in ("", "[]", "{}")
    return value is None or value != value or (type(value) in (list, dict) and not value)


def as_text(value: Any, name: str) -> str:
    """A value as it was written, with LF for CRLF. An object or a list becomes JSON."""
    if type(value) is str:
        return value.replace("\r\n", "\n") if "\r" in value else value
    if value is None or value != value:
        return ""
    if type(value) is Number:
        return bytes(value).decode()
    if type(value) is float:  # from a table of typed columns, which has not kept how it was written
        return f"{Decimal(repr(value)):f}"
    if isinstance(value, Decimal | datetime.date | datetime.time):
        return str(value)
    if not isinstance(value, int | list | dict):
        raise BadRecord(f'"{name}" is {kind_of(value)}, not text. Mend the record')
    return msgspec.json.format(_encoded(value, name), indent=0).decode()


def _encoded(value: Any, name: str) -> bytes:
    try:
        return msgspec.json.encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRecord(f'"{name}" cannot be written as JSON ({error}). Mend the record') from None


def as_flag(value: Any, name: str) -> bool | None:
    """True or 1, false or 0, in JSON or as a table's text. None for any other value."""
    return _FLAGS.get(as_text(value, name).strip().lower())


def with_floats(value: Any) -> Any:
    """A record in plain Python types."""
    if type(value) is dict:
        return {name: with_floats(inner) for name, inner in value.items()}
    if type(value) is list:
        return list(map(with_floats, value))
    return float(bytes(value)) if type(value) is Number else value


def as_json(value: Any, name: str) -> Any:
    """A structure, which may be given as JSON text, in plain Python types."""
    try:
        return json.loads(value if type(value) is str else _encoded(value, name))
    except ValueError, RecursionError:
        raise BadRecord(
            f'"{name}" is not valid JSON. Mend it, or rename the field if it means something else'
        ) from None
