"""JSON Lines and JSON."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from gabctl.data.corpus.blocks import LARGEST_RECORD, RECORD_FAULTS, Block, Parsed
from gabctl.data.corpus.readers import suffix_of
from gabctl.data.corpus.readers.buffer import TextBuffer, count_lines, invalid_utf8
from gabctl.data.corpus.records import BadRecord, Number, Reading, find_layout, is_message
from gabctl.data.corpus.sources import BYTE_ORDER_MARK, Stream, Unreadable
from gabctl.tokenizer.gab.kernels import kernel

_OPENS_ARRAY = re.compile(rb"(\xef\xbb\xbf)?\s*\[")
# The first record goes on past its line or shares it, or a later one opens with a line to itself.
_SPREAD = re.compile(
    rb"""(\xef\xbb\xbf)? \s*+ (?=[\[{]) (
        [^\n]* [\[{,] [ \t\r]* \n
        | [^\n]* \n [ \t]* [\]},]
        | [^\n]* \} [ \t\r]* \{"
        | (?s:.*) \n \{ \r? \n
    )""",
    re.VERBOSE,
)
_decode_document = msgspec.json.Decoder().decode
_decode_exactly = msgspec.json.Decoder(float_hook=Number).decode


def _decode_slowly(text: bytes) -> Any:
    """Python's own parser takes the NaN that Python's own writer emits, and says better what is wrong."""
    try:
        return json.loads(text.decode("utf-8-sig"), parse_float=Number)
    except UnicodeDecodeError as error:
        raise BadRecord(invalid_utf8(error)) from None
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").lower()
        raise BadRecord(f"the record is not valid JSON ({cause} at character {error.pos + 1}). Mend it") from None
    except ValueError, RecursionError:
        raise BadRecord("the record is nested too deeply, or has a number that is too long. Remove it") from None


def _holds_records(value: Any) -> bool:
    return type(value) is list and bool(value) and type(value[0]) is dict and not is_message(value[0])


def _unwrapped(whole: Any, reading: Reading) -> list[Any]:
    """The records in a .json file that is one object: a table as pandas writes it, a list under some key, or itself."""
    if type(whole) is not dict or not whole:
        return [whole]
    first = next(iter(whole.values()))
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        if "columns" in whole:
            return [dict(zip(map(str, whole["columns"]), row, strict=True)) for row in whole["data"]]
        if first and all(map(str.isdigit, first.keys())):
            return [{name: column[row] for name, column in whole.items()} for row in first]
    lists = [name for name, value in whole.items() if _holds_records(value)]
    with suppress(BadRecord):
        if find_layout(tuple(whole), reading).needed != lists:
            return [whole]
    return whole[lists[0]] if len(lists) == 1 else [whole]


def _parse_json(name: str, line: int, records: list[bytes], lines_between: int, parsed: Parsed) -> None:
    decode = _decode_document if parsed.reading.chat is False else _decode_exactly
    alone = line == 1 and suffix_of(name) == ".json" and not any(map(bytes.strip, records[1:]))
    for index, text in enumerate(records):
        try:
            try:
                record = decode(text)
            except ValueError, RecursionError:
                if not text.removeprefix(BYTE_ORDER_MARK).strip():
                    continue
                record = _decode_slowly(text)
            if alone and (inner := _unwrapped(record, parsed.reading)) != [record]:
                parsed.add_records(f"{name}, record", enumerate(inner, 1))
                return
            parsed.add_record(record)
        except RECORD_FAULTS as error:
            if not parsed.first_fault:
                line += index * lines_between + sum(earlier.count(b"\n") for earlier in records[:index])
                line += text.count(b"\n", 0, len(text) - len(text.lstrip()))
            parsed.reject(f"{name}, line {line}", error)


def _line_blocks(stream: Stream) -> Iterator[Block]:
    buffer = TextBuffer(stream, LARGEST_RECORD, "record")
    for text in buffer:
        end = len(text) if buffer.ended else text.rfind(b"\n") + 1
        buffer.pending = text[end:]
        if end:
            lines = text[:end].split(b"\n")
            yield Block(partial(_parse_json, stream.source.name, buffer.line, lines, 1), end, stream.position)


@kernel
def _find_ends(text: Any, depth: int, in_array: bool, found: Any) -> tuple[int, int, int]:
    """List where records end: at the outer array's brackets and commas, or else at each outermost closing brace.

    Returns their number, the depth after the last, and the position of a line that ends inside a string or -1.
    """
    count = at = 0
    depth_after = depth
    while at < len(text):
        byte = text[at]
        if byte == 34:
            at += 1
            while at < len(text) and text[at] != 34:
                if text[at] == 10:
                    return count, depth_after, at
                at += 2 if text[at] == 92 else 1
        else:
            opens, closes = byte == 91 or byte == 123, byte == 93 or byte == 125
            depth += opens - closes
            if in_array:
                ends = (byte == 91 and depth == 1) or (byte == 44 and depth == 1) or (byte == 93 and depth == 0)
            else:
                ends = depth == 0 and (closes or byte == 44)
            if ends:
                found[count] = at
                count += 1
                depth_after = depth
        at += 1
    return count, depth_after, -1


def _spread_blocks(stream: Stream, in_array: bool) -> Iterator[Block]:
    """Records that may take any number of lines."""
    buffer = TextBuffer(stream, LARGEST_RECORD, "record")
    depth = 0
    for text in buffer:
        found = np.empty(len(text), np.int64)
        count, depth, broken = _find_ends(np.frombuffer(text, np.uint8), depth, in_array, found)
        begins = [0, *(found[:count] + 1).tolist()]
        buffer.pending = text[begins[-1] :]
        if in_array:
            records = [text[begin : end - 1] for begin, end in pairwise(begins)]
        else:
            records = [text[begin:end].removesuffix(b",") for begin, end in pairwise(begins)]
        if records:
            yield Block(partial(_parse_json, stream.source.name, buffer.line, records, 0), len(text), stream.position)
        if broken >= 0:
            line = buffer.line + text.count(b"\n", 0, broken)
            raise Unreadable(f"the JSON is broken at line {line}, where a string is not closed. Mend it")
    if depth or buffer.pending.strip():
        line = buffer.line - count_lines(buffer.pending.lstrip()) + count_lines(buffer.pending)
        raise Unreadable(f"the JSON is cut off or broken from line {line} on. Mend it")


def read_json(stream: Stream, *_: object) -> Iterator[Block]:
    """An array of records, records spread over lines, or JSON Lines. People give each of them either suffix."""
    spread = _SPREAD.match(stream.head)
    named_lines = suffix_of(stream.source.name) in (".jsonl", ".ndjson")  # where a line may be a list of messages
    if _OPENS_ARRAY.match(stream.head) and (spread or not named_lines):
        return _spread_blocks(stream, True)
    return _spread_blocks(stream, False) if spread else _line_blocks(stream)
