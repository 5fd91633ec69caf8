"""What CSV files and workbooks share: finding the header, and making records of the rows under it."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from statistics import median_low
from typing import NamedTuple

from gabctl.data.corpus.blocks import BLOCK_BYTES, RECORD_FAULTS, Block, Parsed
from gabctl.data.corpus.records import BadRecord, Layout, Reading, find_layout
from gabctl.data.corpus.sources import Stream, Unreadable

TOP_ROWS = 50  # the header is among these
_TABLE_ROWS = 3  # so many full rows are a table, not a title
_FAILED = frozenset(("#N/A", "#REF!", "#NAME?", "#VALUE!", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#ERROR!"))
Row = tuple[int, Sequence[str] | BadRecord]  # its number, and its cells or why they cannot be read


class Header(NamedTuple):
    position: int  # among the rows
    layout: Layout
    table_rows: int = 0  # of another table, above it


def _width(cells: Sequence[str]) -> int:
    """Up to the last cell that is filled."""
    return max((index for index, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _names(cells: Sequence[str]) -> tuple[str, ...]:
    return tuple(cell.lstrip("\ufeff").strip() for cell in cells[: _width(cells)])


def find_header(top: Sequence[Row], reading: Reading) -> Header:
    """The first row that names the columns to be read. Rows above it are a title.

    Straight under a table it is a row of that table, as "question, answer" may be in a list of opposites.
    """
    rows = [() if isinstance(cells, BadRecord) else cells for _, cells in top]
    widths = [_width(cells) for cells in rows]
    usual = median_low([width for width in widths if width] or [0])
    are_full = [width >= max(usual, 1) for width in widths]
    fault, fits = None, []
    full_rows = 0  # one after another, just above
    for position, cells in enumerate(rows):
        full, above = are_full[position], are_full[:position]
        try:
            layout = find_layout(_names(cells), reading)
        except BadRecord as error:
            fault = error if full and not full_rows else fault
        else:
            if len({*layout.needed} - {layout.split}) > 1 or (full and (reading.field or reading.prompt_fields)):
                if above[-_TABLE_ROWS:] != [True] * _TABLE_ROWS or reading.field or reading.prompt_fields:
                    return Header(position, layout, sum(above) * (sum(above) >= _TABLE_ROWS))
            # One usual word, such as "Story", may as well be a title or a cell of the table.
            elif not full_rows and (full or sum(map(bool, layout.fields)) > 1):
                fits.append(Header(position, layout))
        full_rows = full_rows + 1 if full or full_rows > 1 else 0
    if fits:
        return fits[0]
    raise Unreadable(f"in the header, {fault}" if fault else "no row names the columns to read. Add a header")


def _check_cells(cells: Iterable[str]) -> None:
    """A reader puts a surrogate where it met a byte that is not text."""
    for cell in cells:
        if not cell.isascii() and (byte := next((ord(c) & 255 for c in cell if "\udc80" <= c <= "\udcff"), None)):
            raise BadRecord(f'the byte 0x{byte:02x} is not valid UTF-8. Save the file as "CSV UTF-8"')


def _parse_rows(place: str, layout: Layout, rows: list[Row], parsed: Parsed) -> None:
    width = len(layout.fields)
    columns = [(name, layout.fields.index(name)) for name in layout.columns]
    first_name, first_column = columns[0]
    for number, cells in rows:
        try:
            if isinstance(cells, BadRecord):
                raise cells
            if len(cells) < width:
                cells = [*cells, *[""] * (width - len(cells))]
            key = cells[first_column]
            # Files that were joined repeat their header.
            if (not key.strip() and not _width(cells)) or (first_name in key and _names(cells) == layout.fields):
                continue
            record: dict[str, str] = {name: cells[column] for name, column in columns}
            for name, cell in record.items():
                if cell[:1] == "#" and cell in _FAILED:
                    raise BadRecord(f'"{name}" is {cell}, the result of a formula that failed. Mend the cell')
            try:
                parsed.add_record(record, layout)
            except RECORD_FAULTS:
                _check_cells(record.values())
                raise
        except RECORD_FAULTS as error:
            parsed.reject(f"{place} {number}", error)


def left_out_block(reason: str, rows: int) -> Block:
    return Block(lambda parsed: parsed.left_out.update({reason: rows}), 0, 0)


def sheet_blocks(stream: Stream, place: str, header: Header, rows: Iterable[Row]) -> Iterator[Block]:
    """Blocks of the rows under a header. In errors, a row's number follows `place`."""
    layout = header.layout
    folded = [name.lower() for name in layout.fields]
    if twice := next((name for name in layout.needed if folded.count(name.lower()) > 1), None):
        raise Unreadable(f'two columns are named "{twice}". Rename one')
    if header.table_rows:
        yield left_out_block("above the header", header.table_rows)
    block: list[Row] = []
    size = 0
    for row in rows:
        block.append(row)
        size += 64 if isinstance(row[1], BadRecord) else sum(map(len, row[1])) + len(row[1]) + 64
        if size >= BLOCK_BYTES:
            yield Block(partial(_parse_rows, place, layout, block), size, stream.position)
            block, size = [], 0
    yield Block(partial(_parse_rows, place, layout, block), size, stream.position)
