"""A workbook's cell as the text that was typed, from the value and the number format that are stored."""

import datetime
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

from openpyxl.utils.escape import unescape

# In a number format: a [bracket], "quoted" or \escaped text, padding, and the codes.
_TOKEN = re.compile(
    r'\[\$([^]-]*)[^]]*\]|\[[^]]*\]|"([^"]*)"|\\(.)|[_*].|(AM/PM|y+|m+|d+|h+|s+|[0#?][0#?,]*(?:\.[0#?]*)?|.)',
    re.IGNORECASE,
)
# Each reader's own settings spell these, so the file does not say how they were typed.
_REGIONAL = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
_DATE_CODES = {
    **{"yyyy": "%Y", "yy": "%y", "mmmm": "%B", "mmm": "%b", "mm": "%m", "m": "%-m"},
    **{"dddd": "%A", "ddd": "%a", "dd": "%d", "d": "%-d", "ss": "%S", "s": "%-S", "am/pm": "%p"},
}


@lru_cache(1024)
def _tokens(number_format: str) -> list[tuple[str, bool]]:
    """The parts of a format's first section, and whether each is a code."""
    tokens = []
    for currency, quoted, escaped, code in _TOKEN.findall(number_format):
        if code == ";":
            break
        tokens.append((code or currency or quoted or escaped, bool(code)))
    return tokens


def _number(value: float, number_format: str) -> str:
    """With the format's sign, padding and separators, but never rounded."""
    number = Decimal(f"{value:.15g}")  # all that a spreadsheet keeps
    tokens = _tokens(number_format)
    places = [index for index, (text, is_code) in enumerate(tokens) if is_code and text[0] in "0#?"]
    pattern = "".join(tokens[index][0] for index in places)
    if len(places) > 1 and not pattern.strip("0") and number == int(number) and 0 <= number < 10 ** len(pattern):
        digits = iter(str(int(number)).zfill(len(pattern)))  # a postcode or a telephone number
        parts = (re.sub("0", lambda _: next(digits), text) if is_code else text for text, is_code in tokens)
        return "".join(parts)
    if len(places) != 1:  # General, text, a fraction or an exponent
        return f"{number:f}"
    if ("%", True) in tokens:
        number = (number * 100).normalize()
    whole, _, fraction = pattern.partition(".")
    decimals = max(fraction.count("0"), -int(number.as_tuple().exponent))
    written = f"{abs(number):{',' * (',' in whole.rstrip(','))}.{decimals}f}"
    written = "0" * (whole.count("0") - len(written.partition(".")[0])) + written
    parts = (written if index in places else text for index, (text, _) in enumerate(tokens))
    return "-" * (number < 0) + "".join(parts).strip()


def _date(value: datetime.date | datetime.time, number_format: str) -> str:
    regional = "yyyy-mm-dd" if "[$-F800]" in number_format.upper() else number_format
    tokens = _tokens(_REGIONAL.get(number_format, regional))
    codes = [text.lower() if is_code and text[0].isalpha() else "" for text, is_code in tokens]
    parts = []
    for index, ((text, _), code) in enumerate(zip(tokens, codes, strict=True)):
        before, after = "".join(codes[:index]), "".join(codes[index + 1 :])
        if code in ("m", "mm") and (before.endswith("h") or after.startswith("s")):
            directive = "%M"
        elif code.startswith("h"):
            directive = "%" + "-" * (code == "h") + ("I" if "am/pm" in codes else "H")
        else:
            directive = _DATE_CODES.get(code, "")
        if code and not directive:
            return str(value)
        parts.append(value.strftime(directive) if directive else text)
    return "".join(parts)


def cell_text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n") if "_x" in value else value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}" + f":{seconds:02}" * ("s" in cell.number_format.lower())
    return _date(value, cell.number_format)
