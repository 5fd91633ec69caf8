"""Excel workbooks."""

import warnings
import zipfile
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

import openpyxl

from gabctl.data.corpus.blocks import Block
from gabctl.data.corpus.readers.cell_text import cell_text
from gabctl.data.corpus.readers.sheets import TOP_ROWS, Row, find_header, left_out_block, sheet_blocks
from gabctl.data.corpus.records import HELD_OUT_NAMES, Reading
from gabctl.data.corpus.sources import Stream, Unreadable

LARGEST_WORKBOOK = 2 << 30  # unpacked; its distinct strings are all held in memory
_DAMAGE = zipfile.BadZipFile, zlib.error, SyntaxError, LookupError, ValueError, TypeError, EOFError, OSError

# openpyxl warns of each feature that it would lose in saving.
warnings.filterwarnings("ignore", module="openpyxl")


def _rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some programs state them wrongly
    for number, cells in enumerate(sheet.iter_rows(), 1):
        yield number, [cell_text(cell) for cell in cells]


def _left_out(sheet: Any, why: str) -> Iterator[Block]:
    if rows := sum(any(value is not None for value in row) for row in sheet.iter_rows(values_only=True)):
        yield left_out_block(f'in the sheet "{sheet.title}", {why}', rows)


def _workbook_blocks(stream: Stream, file: IO[bytes], reading: Reading) -> Iterator[Block]:
    parts = zipfile.ZipFile(file).infolist()
    if not any(part.filename.startswith("xl/") for part in parts):
        raise Unreadable("the file is a ZIP archive, but no .xlsx workbook. Unpack it, or save it as text or CSV")
    if sum(part.file_size for part in parts) > LARGEST_WORKBOOK:
        raise Unreadable(f'the workbook unpacks to over {LARGEST_WORKBOOK >> 30} GiB. Save it as "CSV UTF-8"')
    sheets = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False).worksheets
    headers, faults = {}, []
    for sheet in sheets:
        top = list(islice(_rows(sheet), TOP_ROWS))
        if sheet.sheet_state == "visible" and any(any(cells) for _, cells in top if isinstance(cells, list)):
            try:
                headers[sheet] = find_header(top, reading)
            except Unreadable as fault:
                faults.append(f'sheet "{sheet.title}": {fault}')
    if not headers:
        raise Unreadable(faults[0] if faults else "the workbook is empty. Leave it out")
    held_out = [sheet for sheet in headers if sheet.title.strip().lower() in HELD_OUT_NAMES]
    trained = [sheet for sheet in headers if sheet.title.strip().lower() in ("train", "training")]
    other_split = held_out if reading.training else trained if held_out else []
    for sheet in sheets:
        if sheet not in headers:
            yield from _left_out(sheet, "which has other columns" if sheet.sheet_state == "visible" else "hidden")
        elif sheet in other_split and len(other_split) < len(headers):
            yield from _left_out(sheet, "which is held out" if reading.training else "which is for training")
        else:
            rows = islice(_rows(sheet), headers[sheet].position + 1, None)
            yield from sheet_blocks(stream, f'{stream.source.name}, sheet "{sheet.title}", row', headers[sheet], rows)


def read_workbook(stream: Stream, reading: Reading, _: object) -> Iterator[Block]:
    with stream.seekable() as file:
        try:
            yield from _workbook_blocks(stream, file, reading)
        except _DAMAGE as error:
            raise Unreadable(
                f"the file is damaged, locked with a password or not a workbook ({error}). Save it again as .xlsx"
            ) from None
