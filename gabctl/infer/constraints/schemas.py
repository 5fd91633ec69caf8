"""Checking a JSON schema, and narrowing it to what a program expects to read."""

import json
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

from gabctl.errors import InputError

MOST_BYTES = 200_000
MOST_LEVELS = 64  # of objects and arrays in the schema's own JSON
MOST_CHAINED = 600  # levels that references could add up to; llguidance follows them until its stack overflows
# llguidance's time grows with the square of these.
MOST_PROPERTIES = 500  # in one object
MOST_IN_ALL = {"properties": 5000, "required": 5000, "patternProperties": 50}  # since allOf can merge objects

_NAMED = "properties", "patternProperties", "$defs", "definitions"  # each holds schemas by name
_NESTED = "items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"
_RULES = (
    *("type", "enum", "const", "$ref", "required", "minProperties", "maxProperties", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
)
_ANNOTATIONS = (
    *("$schema", "$id", "$anchor", "$comment", "title", "description", "default", "example", "examples"),
    *("deprecated", "readOnly", "writeOnly", "discriminator"),
)
_KEYWORDS = frozenset(_NAMED + _NESTED + _RULES + _ANNOTATIONS)
_OPTIONS = "x-guidance"  # llguidance's own, one of which would have it ignore keywords
_SPACING = {"whitespace_pattern": r" |\n[ \t]{0,32}"}  # all that may stand between two of JSON's tokens
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

# llguidance's formats let in the year 0, any 29 February and any leap second, which most parsers refuse.
_LEAP_YEAR = "[1-9].(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
_DAY = f"([1-9]...-(0[^2]-..|1.-..|02-([01].|2[0-8]))|({_LEAP_YEAR})-02-29)"
_REAL_TIMES = {"date": f"^{_DAY}$", "time": "^..:..:[0-5]", "date-time": f"^{_DAY}T..:..:[0-5]"}


def json_rule(given: dict[str, Any], *, one_line: bool = False) -> str:
    """A schema as the right side of a grammar's rule. Whatever satisfies the rule satisfies the schema."""
    if not isinstance(given, dict):
        raise InputError('a schema must be a JSON object, such as {"type": "object"}.')
    schema = _copied(given)
    parts = list(_parts(schema, "#"))
    for keyword, most in MOST_IN_ALL.items():
        if (count := sum(len(part[keyword]) for part in parts if isinstance(part.get(keyword), dict | list))) > most:
            raise InputError(f"the schema has {count:,} entries under {keyword}. Cut them to {most:,}.")
    # Where schemas are combined, one part's properties may be another's additional ones.
    combined = any(
        part.keys() & {"allOf", "oneOf"}
        or (part.keys() & {"anyOf", "$ref", "enum", "const"} and part.keys() & {"properties", "required"})
        for part in parts
    )
    for part in parts:
        if not combined and _lists_its_properties(part):
            part["additionalProperties"] = False
        if pattern := _REAL_TIMES.get(str(part.get("format"))):
            part.setdefault("pattern", pattern)
    return "%json " + json.dumps(schema | {_OPTIONS: _ONE_LINE if one_line else _SPACING}, ensure_ascii=False)


def _copied(schema: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [schema]
    deepest: dict[str, int] = {}  # by target, the level of its deepest reference; a chain visits each target once
    for depth in range(1, MOST_LEVELS + 1):
        objects = [one for one in level if isinstance(one, dict)]
        if (widest := max(map(len, objects), default=0)) > MOST_PROPERTIES:
            raise InputError(f"the schema has {widest:,} properties in one object. Cut them to {MOST_PROPERTIES}.")
        deepest |= {one["$ref"]: depth for one in objects if isinstance(one.get("$ref"), str)}
        inner = (item for one in level for item in (one.values() if isinstance(one, dict) else one))
        level = list({id(item): item for item in inner if isinstance(item, dict | list | tuple)}.values())
    if level:
        raise InputError(f"the schema is nested more than {MOST_LEVELS} levels deep. Move parts of it to $defs.")
    if sum(deepest.values()) > MOST_CHAINED:
        raise InputError(f"the schema's references could nest it over {MOST_CHAINED} levels deep. Use fewer $defs.")
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
    except (TypeError, ValueError) as error:
        raise InputError(f"the schema is not JSON: {error}.") from None
    if len(text) > MOST_BYTES:
        raise InputError(f"the schema is too large, at {len(text):,} bytes. Cut it to {MOST_BYTES:,}.")
    return json.loads(text)


def _parts(schema: Any, path: str) -> Iterator[dict[str, Any]]:
    """The schema and all those inside it. A keyword that would not be enforced is refused."""
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            yield from _parts(item, f"{path}/{index}")
    elif isinstance(schema, dict):
        _check_min_properties(schema, path)
        yield schema
        for keyword, value in schema.items():
            if keyword in _NAMED and isinstance(value, dict):
                for name, item in value.items():
                    yield from _parts(item, f"{path}/{keyword}/{name}")
            elif keyword in _NESTED:
                yield from _parts(value, f"{path}/{keyword}")
            elif keyword == _OPTIONS or not (keyword in _KEYWORDS or keyword.startswith("x-")):
                fix = next((f"Did you mean {near}?" for near in get_close_matches(keyword, _KEYWORDS, 1, 0.85)), None)
                raise InputError(
                    f"the schema's keyword {keyword!r}, at {path}, is not supported. {fix or 'Remove it.'}"
                )


def _check_min_properties(schema: dict[str, Any], path: str) -> None:
    required, least = schema.get("required"), schema.get("minProperties")
    # No grammar can keep a model from writing one key twice.
    if isinstance(least, int | float) and least > max(len(required) if isinstance(required, list) else 0, 1):
        raise InputError(f"the schema's minProperties, at {path}, is supported only up to 1. Name keys in required.")


def _lists_its_properties(part: dict[str, Any]) -> bool:
    """Whether it names every property that it asks for, and says nothing of others. A model then invents none."""
    properties, required = part.get("properties"), part.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return False
    others = part.keys() & {"additionalProperties", "patternProperties", "minProperties"}
    return not others and all(str(name) in properties for name in required)
