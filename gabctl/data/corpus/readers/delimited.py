"""CSV and TSV, in the dialects that spreadsheets and scripts write."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, pairwise
from statistics import mode
from typing import Any, NamedTuple

lazy import clevercsv

from gabctl.data.corpus.blocks import BLOCK_BYTES, LARGEST_RECORD, Block
from gabctl.data.corpus.readers import suffix_of
from gabctl.data.corpus.readers.buffer import is_binary
from gabctl.data.corpus.readers.sheets import TOP_ROWS, Header, Row, find_header, sheet_blocks
from gabctl.data.corpus.records import BadRecord, Reading, find_layout
from gabctl.data.corpus.sources import Stream, Unreadable

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\uffff"  # for a table of one column, whose commas a spreadsheet may leave unquoted
_DECLARED = re.compile(r'"?sep=(.)"?\W*$', re.IGNORECASE)  # Excel's first line
_COLUMN_NAME = re.compile(r"(\w[\w .#/-]{0,40})?")
_DETECTED_CHARACTERS = 8 << 10
Dialect = dict[str, Any]  # arguments of `csv.reader`


def _decoder(head: bytes) -> io.IncrementalNewlineDecoder:
    decoder = codecs.getincrementaldecoder(json.detect_encoding(head))  # UTF-8, or by the byte-order mark
    return io.IncrementalNewlineDecoder(decoder("surrogateescape"), translate=True)


def _line_lists(stream: Stream) -> Iterator[list[str]]:
    if json.detect_encoding(stream.head).startswith("utf-8") and is_binary(stream.head):
        raise Unreadable('the file is binary: it has NUL bytes. Save it as "CSV UTF-8" or .xlsx')
    decoder, pending, ended = _decoder(stream.head), "", False
    while not ended:
        ended = len(data := stream.read(BLOCK_BYTES)) < BLOCK_BYTES
        try:
            text = pending + decoder.decode(data, ended)
        except UnicodeError:
            raise Unreadable('the file is cut off, or is not text. Save it as "CSV UTF-8"') from None
        lines = io.StringIO(text).readlines()
        pending = "" if ended or not lines or text.endswith("\n") else lines.pop()
        if len(pending) > LARGEST_RECORD:
            raise Unreadable(f"a line is over {LARGEST_RECORD >> 20} MiB long. Split it")
        if lines:
            yield lines


def _rows(lines: Iterable[str], dialect: Dialect, number: int = 1) -> Iterator[Row]:
    """Each row with the number of its first line."""
    reader, first = csv.reader(lines, strict=True, **dialect), number
    while True:
        try:
            for cells in reader:
                yield number, cells
                number = first + reader.line_num
            return
        except csv.Error as error:
            cause = f"a cell is over {LARGEST_RECORD >> 20} MiB" if "limit" in str(error) else "a quote is out of place"
            yield number, BadRecord(f'{cause}. Close each quoted cell, and write a quote inside one as ""')
            number = first + reader.line_num


def _dialects(sample: str) -> Iterator[Dialect]:
    """The likeliest first. For each delimiter, the usual quoting comes before any other."""
    start = sample[:_DETECTED_CHARACTERS].encode(errors="replace").decode()
    detected = None
    with suppress(clevercsv.Error):
        detected = clevercsv.Detector().detect(start[: start.rfind("\n") + 1] or start, list(_DELIMITERS))
    for delimiter in sorted(_DELIMITERS, key=lambda one: not detected or one != detected.delimiter):
        if delimiter in sample:
            usual = {"delimiter": delimiter}
            yield usual
            if f'{delimiter} "' in sample:
                yield usual | {"skipinitialspace": True}
            if detected and detected.delimiter == delimiter and detected.quotechar:
                yield usual | {"quotechar": detected.quotechar, "escapechar": detected.escapechar or None}
            if delimiter == "\t" and '""' not in sample:  # many programs write TSV without quoting
                yield usual | {"quoting": csv.QUOTE_NONE}
    yield {"delimiter": _NO_DELIMITER}


class _Table(NamedTuple):
    """One way to read a file."""

    dialect: Dialect
    header: Header
    named: int  # cells in the header
    usual: int  # cells in most rows, which is more if they end in a delimiter

    def body(self, lines: Iterable[str]) -> Iterator[Row]:
        """The rows under the header. One of another length has probably been cut in the wrong places."""
        layout, named = self.header.layout, self.named
        main = layout.text or layout.messages or layout.answer or layout.question[0]
        fewest = max(layout.fields.index(main) + 1, 2)  # some programs leave off empty cells at the end
        for row in islice(_rows(lines, self.dialect), self.header.position + 1, None):
            number, cells = row
            if isinstance(cells, BadRecord) or len(cells) == named or fewest <= len(cells) < named:
                yield row
                continue
            padded = named < len(cells) == self.usual and not any(cells[named:])
            if padded or not "".join(cells).strip():
                yield row
            else:
                counts = f"the row has {len(cells)} cell{'s' * (len(cells) > 1)}, but the header has {named}"
                yield number, BadRecord(f"{counts}. Put quotes round a cell that holds the delimiter or a line break")


def _choose(lines: list[str], ended: bool, dialects: Iterable[Dialect], reading: Reading) -> _Table:
    """The first dialect under which the header names the columns to read and, if possible, no row is broken."""
    fits, faults = [], []
    for dialect in dialects:
        top = list(islice(_rows(lines, dialect), TOP_ROWS))
        lengths = [0 if isinstance(cells, BadRecord) else len(cells) for _, cells in top]
        try:
            header = find_header(top, reading)
        except Unreadable as fault:
            split = [length for length in lengths if length > 1]
            faults.append((split.count(split[0]) if split else 0, fault))
            continue
        names = top[header.position][1]
        assert not isinstance(names, BadRecord)
        if len(names) == 1:
            dialect = dialect | {"delimiter": _NO_DELIMITER}
        elif all(name.startswith(" ") for name in names[1:]):
            dialect = dialect | {"skipinitialspace": True}
        table = _Table(dialect, header, len(names), mode(lengths))
        rows = list(table.body(lines))[: None if ended else -1]  # the lines may end inside a cell
        if not any(isinstance(cells, BadRecord) for _, cells in rows):
            return table
        fits.append(table)
    if fits:
        return fits[0]
    raise max(faults, key=lambda fault: fault[0])[1]  # of the dialect that cuts the rows most evenly


def read_delimited(stream: Stream, reading: Reading, _: object) -> Iterator[Block]:
    csv.field_size_limit(LARGEST_RECORD)
    line_lists = _line_lists(stream)
    sample, following = next(line_lists, [""]), next(line_lists, [])
    if declared := _DECLARED.match(sample[0]):
        sample[0] = "\n"
    dialects = [{"delimiter": declared[1]}] if declared else _dialects("".join(sample))
    table = _choose(sample, not following, dialects, reading)
    rows = table.body(chain(sample, following, chain.from_iterable(line_lists)))
    return sheet_blocks(stream, f"{stream.source.name}, line", table.header, rows)


def holds_table(stream: Stream, reading: Reading) -> bool:
    """Whether what is named as text, or not named at all, is a table.

    Spreadsheets save tabs under the suffix .txt.
    """
    suffix = suffix_of(stream.source.name)
    asked_for = reading.chat or reading.prompt_fields or reading.reply_field
    delimiters = _DELIMITERS if asked_for or reading.field or suffix != ".txt" else "\t"
    if suffix not in ("", ".txt") or b"<|" in stream.head or not any(map(stream.head.count, delimiters.encode())):
        return False
    with suppress(UnicodeError):
        lines = io.StringIO(_decoder(stream.head).decode(stream.head)).readlines()[:TOP_ROWS]
        for delimiter in delimiters:
            for (_, names), (_, below) in pairwise(islice(_rows(lines, {"delimiter": delimiter}), 5)):
                if not isinstance(names, BadRecord) and _looks_like_header(names, below):
                    with suppress(BadRecord):
                        return bool(asked_for or find_layout(tuple(names), reading))
    return False


def _looks_like_header(names: Sequence[str], below: Sequence[str] | BadRecord) -> bool:
    are_names = sum(map(bool, names)) > 1 and all(map(_COLUMN_NAME.fullmatch, names))
    return are_names and (isinstance(below, BadRecord) or len(below) in (0, len(names)))
