"""Reading text, JSON Lines and JSON, a block at a time."""

import codecs
import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec
import numpy as np

from gabctl.data.corpus.blocks import BLOCK_BYTES, LARGEST_RECORD, RECORD_FAULTS, Block, Parsed
from gabctl.data.corpus.records import BadRecord, conversation_row, parse_written, record_row, unix_lines
from gabctl.data.corpus.sections import cut_sections
from gabctl.data.corpus.sources import BYTE_ORDER_MARK, JSON, Stream, Unreadable
from gabctl.tokenizer import END_OF_TEXT
from gabctl.tokenizer.gab.kernels import kernel
from gabctl.tokenizer.gab.merging import LONGEST_PIECE
from gabctl.tokenizer.gab.splitting import Rules
from gabctl.tokenizer.texts import CLOSES, MARKED

_SEPARATOR = END_OF_TEXT.encode()
_WIDE_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE
_JSON_SPACE = b" \t\r\n"
_OPENS_ARRAY = re.compile(rb"(\xef\xbb\xbf)?\s*\[")
_SPREAD = re.compile(rb"(\xef\xbb\xbf)?\s*[\[{][ \t\r]*\n")
_decode_json = msgspec.json.Decoder().decode


def check_text(stream: Stream) -> None:
    """Refuse a file that is no UTF-8 text at all, for which the first bad line would be a poor explanation."""
    head = stream.head
    if head.startswith(_WIDE_MARKS):
        raise Unreadable("the file is UTF-16 or UTF-32. Save it as UTF-8")
    if b"\0" in head and (head.count(0) > len(head) / 20 or head.decode(errors="replace").count("\ufffd") > 1):
        raise Unreadable("the file is binary, or UTF-16: it has NUL bytes. Give UTF-8 text, JSON, Parquet or Arrow")


def _count_lines(text: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))


class _Chunks:
    """Reads on from what is `pending`, with CRLF as LF and no byte-order mark."""

    def __init__(self, stream: Stream, limit: int, unit: str) -> None:
        self._stream, self._limit, self._unit = stream, limit, unit
        self._carried = stream.read(len(BYTE_ORDER_MARK)).removeprefix(BYTE_ORDER_MARK)
        self.pending = b""
        self.line = 1  # where `pending` starts
        self.ended = False

    def __iter__(self) -> Iterator[bytes]:
        while not self.ended:
            if len(self.pending) > self._limit:
                raise Unreadable(f"the {self._unit} at line {self.line} is over {self._limit >> 20} MiB long. Split it")
            wanted = max(BLOCK_BYTES, len(self.pending) // 2)  # growing, so that a long record is not searched often
            data = self._stream.read(wanted)
            self.ended = len(data) < wanted
            data, self._carried = self._carried + data, b""
            if data.endswith(b"\r") and not self.ended:
                data, self._carried = data[:-1], b"\r"
            text = self.pending + unix_lines(data)
            self.pending = b""
            yield text
            self.line += _count_lines(text) - _count_lines(self.pending)


def _invalid_utf8(error: UnicodeDecodeError) -> str:
    return f"the byte 0x{error.object[error.start]:02x} is not valid UTF-8. Save the file as UTF-8"


def _parse_text(name: str, line: int, texts: list[bytes], whole: int, continued: bool, parsed: Parsed) -> None:
    """The first `whole` of `texts` end a document, and the rest are sections of one that goes on."""
    for index, text in enumerate(texts):
        try:
            if parsed.reading.chat:
                if text.strip():
                    parsed.add(conversation_row(parse_written(text.decode())))
                continue
            if not text.isascii():
                text.decode()
            closes = index < whole
            parsed.add(text, MARKED | CLOSES * closes, continued=not closes or (continued and index == 0))
        except (UnicodeDecodeError, *RECORD_FAULTS) as error:
            invalid = isinstance(error, UnicodeDecodeError)
            offset = error.start if isinstance(error, UnicodeDecodeError) else len(text) - len(text.lstrip())
            if not parsed.first_fault:
                line += sum(earlier.count(b"\n") for earlier in texts[:index]) + text.count(b"\n", 0, offset)
            parsed.reject(f"{name}, line {line}", _invalid_utf8(error) if invalid else error)  # type: ignore[arg-type]


def _split_documents(text: bytes) -> list[bytes]:
    """`text.split(_SEPARATOR)`, several times as fast."""
    array = np.frombuffer(text, np.uint8)
    likely = np.flatnonzero((array[:-12] == _SEPARATOR[0]) & (array[12:] == _SEPARATOR[12]))
    ends = [at for at in likely.tolist() if text.startswith(_SEPARATOR, at)]
    begins = [0, *(end + len(_SEPARATOR) for end in ends)]
    return [text[begin:end] for begin, end in zip(begins, [*ends, len(text)], strict=True)]


def text_blocks(stream: Stream, rules: Rules, chat: bool) -> Iterator[Block]:
    chunks = _Chunks(stream, *((LARGEST_RECORD, "conversation") if chat else (LONGEST_PIECE, "word")))
    continued = False
    for text in chunks:
        texts = _split_documents(text)
        whole = len(texts) - (not chunks.ended)
        if not chunks.ended:
            if not chat:
                texts += cut_sections(texts.pop(), rules, marked=True, undecided=len(_SEPARATOR))
            chunks.pending = texts.pop()
        if texts:
            parse = partial(_parse_text, stream.source.name, chunks.line, texts, whole, continued)
            yield Block(parse, len(text), stream.position)
            continued = len(texts) > whole


def _decode_slowly(text: bytes) -> Any:
    """Python's own parser takes the NaN that Python's own writer emits, and says better what is wrong."""
    try:
        return json.loads(text.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise BadRecord(_invalid_utf8(error)) from None
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").lower()
        raise BadRecord(f"the record is not valid JSON ({cause} at character {error.pos + 1}). Mend it") from None
    except (ValueError, RecursionError):
        raise BadRecord("the record is nested too deeply, or has a number that is too long. Remove it") from None


def _parse_json(name: str, line: int, records: list[bytes], lines_between: int, parsed: Parsed) -> None:
    for index, text in enumerate(records):
        try:
            try:
                record = _decode_json(text)
            except (ValueError, RecursionError):
                if not text.removeprefix(BYTE_ORDER_MARK).strip():
                    continue
                record = _decode_slowly(text)
            parsed.add(record_row(record, parsed.reading))
        except RECORD_FAULTS as error:
            if not parsed.first_fault:
                line += index * lines_between + sum(earlier.count(b"\n") for earlier in records[:index])
                line += text.count(b"\n", 0, len(text) - len(text.lstrip()))
            parsed.reject(f"{name}, line {line}", error)


def _parse_lines(name: str, line: int, text: bytes, parsed: Parsed) -> None:
    _parse_json(name, line, text.split(b"\n"), 1, parsed)


def _line_blocks(stream: Stream) -> Iterator[Block]:
    chunks = _Chunks(stream, LARGEST_RECORD, "record")
    for text in chunks:
        end = len(text) if chunks.ended else text.rfind(b"\n") + 1
        chunks.pending = text[end:]
        if end:
            yield Block(partial(_parse_lines, stream.source.name, chunks.line, text[:end]), end, stream.position)


@kernel
def _find_delimiters(text: Any, depth: int, found: Any) -> tuple[int, int, int]:
    """List the brackets of the outer array and the commas between its items.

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
            if (byte == 91 and depth == 1) or (byte == 44 and depth == 1) or (byte == 93 and depth == 0):
                found[count] = at
                count += 1
                depth_after = depth
        at += 1
    return count, depth_after, -1


def _array_blocks(stream: Stream) -> Iterator[Block]:
    chunks = _Chunks(stream, LARGEST_RECORD, "record")
    depth = 0
    for text in chunks:
        found = np.empty(len(text), np.int64)
        count, depth, broken = _find_delimiters(np.frombuffer(text, np.uint8), depth, found)
        ends = found[:count].tolist()
        begins = [0, *(end + 1 for end in ends)]
        chunks.pending = text[begins.pop() :]
        if ends:
            records = [text[begin:end] for begin, end in zip(begins, ends, strict=True)]
            yield Block(partial(_parse_json, stream.source.name, chunks.line, records, 0), len(text), stream.position)
        if broken >= 0:
            line = chunks.line + text.count(b"\n", 0, broken)
            raise Unreadable(f"the JSON is broken at line {line}, where a string is not closed. Mend it")
    if depth or chunks.pending.strip(_JSON_SPACE):
        line = chunks.line - _count_lines(chunks.pending.lstrip()) + _count_lines(chunks.pending)
        raise Unreadable(f"the JSON array is cut off or broken from line {line} on. Mend it")


def _object_blocks(stream: Stream) -> Iterator[Block]:
    chunks = _Chunks(stream, LARGEST_RECORD, "record")
    for text in chunks:
        chunks.pending = text
    yield Block(partial(_parse_json, stream.source.name, 1, [chunks.pending], 0), len(chunks.pending), stream.position)


def json_blocks(stream: Stream) -> Iterator[Block]:
    """An array of records, one record spread over lines, or JSON Lines. People give each of them either suffix."""
    spread = _SPREAD.match(stream.head)
    if _OPENS_ARRAY.match(stream.head) and (spread or stream.form == JSON):  # a line may be a list of messages
        return _array_blocks(stream)
    return _object_blocks(stream) if spread else _line_blocks(stream)
