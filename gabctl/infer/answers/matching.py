"""The rules that say whether an answer is the expected one."""

import json
import re
from collections.abc import Callable
from decimal import Decimal, DecimalException
from typing import Any, Literal

from gabctl.errors import InputError

type Match = Literal["exact", "number", "json", "contains"]

# Digits with whatever joins them, so that the end of 1/2, 3:30 or 2024-05-01 is never taken for a number of its own.
_NUMERAL = re.compile(r"(?:(?<![\w)])-)?[$€£]?(?:\d+|(?<![\w.])\.\d+)(?:[.,:/-]\d+)*(?:[eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"(?<![\d.,])\d{1,3}(?:,\d{3})+(?![\d,])")
_FINAL = re.compile(r"^####|\\boxed\{", re.MULTILINE)
_FRACTION = re.compile(r"\\d?frac\{(\d+)\}\{(\d+)\}")
_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_LETTER = "[^\\W\u0e00-\u0eff\u2e80-\ud7ff]"  # of a script that puts spaces between words


def final_number(text: str) -> Decimal | str | None:
    """The number after `####` or in `\\boxed{}`, or else the last one. A date or a time stays text."""
    *before, last = _FINAL.split(_FRACTION.sub(r"\1/\2", text).replace("−", "-").replace(" ####", "\n####"))
    if not (numerals := _NUMERAL.findall(last) or _NUMERAL.findall(" ".join(before))[-1:]):
        return None
    numeral = _THOUSANDS.sub(lambda digits: digits[0].replace(",", ""), numerals[0 if before else -1])
    numerator, slash, denominator = re.sub("[$€£]", "", numeral).partition("/")
    try:
        return Decimal(numerator) / Decimal(denominator) if slash else Decimal(numerator)
    except DecimalException:
        return numeral


def _number(digits: str) -> tuple[Decimal]:
    return (Decimal(digits),)  # bare, it would equal true or false


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def json_fields(text: str) -> dict[str, Any] | None:
    """The values of a JSON text by their dotted paths, or None if it is not JSON. A code fence may surround it."""
    fenced = _FENCE.fullmatch(text.strip())
    try:
        value = json.loads(
            fenced[1] if fenced else text, parse_int=_number, parse_float=_number, parse_constant=_refuse_constant
        )
        return _flattened(value, "")
    except ValueError, RecursionError, DecimalException:
        return None


def _flattened(value: Any, path: str) -> dict[str, Any]:
    if not (isinstance(value, dict) and value):
        return {path: value}
    parts = (_flattened(inner, f"{path}.{_step(key)}" if path else _step(key)) for key, inner in value.items())
    return {name: leaf for part in parts for name, leaf in part.items()}


def _step(key: str) -> str:
    return key if key and not {".", '"'} & set(key) else json.dumps(key)


def _contains(answer: str, expected: str) -> bool:
    """As whole words: 4 is not in 42 or 4.5, nor relevant in irrelevant."""
    wanted, said = (" ".join(text.casefold().split()) for text in (expected, answer))
    start = f"(?<!{_LETTER})" * bool(re.match(_LETTER, wanted)) + r"(?<!\d[.,])" * wanted[:1].isdigit()
    end = f"(?!{_LETTER})" * bool(re.match(_LETTER, wanted[-1:])) + r"(?![.,]\d)" * wanted[-1:].isdigit()
    return bool(re.search(start + re.escape(wanted) + end, said)) if wanted else not said


_READERS: dict[Match, Callable[[str], Any]] = {"number": final_number, "json": json_fields}


def can_match(rule: Match, expected: str) -> bool:
    """Whether any answer could be right: `number` and `json` need the expected one to be of their kind."""
    return _READERS.get(rule, str.strip)(expected) is not None


def check_expected(rule: Match, expected: list[str], source: str) -> None:
    for number, text in enumerate(expected, 1):
        if not can_match(rule, text):
            kind = "is not JSON" if rule == "json" else "holds no number"
            raise InputError(
                f"{source}: the reply to question {number:,}, {text[:60]!r}, {kind}. "
                "Correct it, or choose another --match."
            )


def matches(rule: Match, answer: str, expected: str) -> bool:
    if rule == "contains":
        return _contains(answer, expected)
    read = _READERS.get(rule, str.strip)
    return (value := read(answer)) is not None and value == read(expected)


def natural_rule(expected: list[str]) -> Match:
    """The rule that these expected answers call for."""
    if all(
        _NUMERAL.fullmatch(text.strip()) or (_FINAL.search(text) and can_match("number", text)) for text in expected
    ):
        return "number"
    return "json" if all(text.strip()[:1] in "{[`" and can_match("json", text) for text in expected) else "exact"
