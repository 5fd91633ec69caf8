"""The table of corpus formats. A new format is a module here and a line in `FORMATS`."""

import os
import re
from collections.abc import Iterator
from functools import cache
from pkgutil import resolve_name
from typing import NamedTuple

from gabctl.data.corpus.sources import Stream, Unreadable
lazy from gabctl.data.corpus.blocks import Block
lazy from gabctl.data.corpus.records import Reading


class Format(NamedTuple):
    name: str
    reader: str  # "module:function"; it takes the arguments of `read_blocks`, and is imported when needed
    suffixes: str
    magic: bytes | None = None  # a pattern for the first bytes, which decide where the suffix says nothing
    records: bool = True  # it holds records with fields, not running text
    conversations: bool = True


_JSON = rb'(\xef\xbb\xbf)?\s*((\[\s*)?\{\s*"(\\.|[^"\\\n])*"\s*:|\[\s*"(\\.|[^"\\\n])*"\s*,)'
_HTML = rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html[\s>])"
_PROSE = (
    ".txt .text .md .markdown .mdx .qmd .rmd .rst .org .tex .adoc .asciidoc .textile .wiki .pod .srt .vtt .fountain"
)
_CODE = (
    ".py .pyi .pyx .js .mjs .cjs .jsx .ts .tsx .vue .svelte .css .scss .less .c .h .cc .cpp .cxx .hh .hpp .cu .m .mm "
    ".rs .go .zig .java .kt .kts .scala .groovy .gradle .cs .fs .swift .dart .rb .php .pl .pm .lua .r .jl .hs .ml .ex "
    ".exs .erl .clj .lisp .el .scm .nim .f90 .asm .s .sh .bash .zsh .fish .ps1 .bat .sql .graphql .proto .tf .nix "
    ".cmake .mk .toml .yaml .yml .ini .cfg .xml"
)
FORMATS = (
    Format("JSON", "json_records:read_json", ".jsonl .ndjson .json", _JSON),
    Format("Parquet", "arrow:read_parquet", ".parquet", rb"PAR1[\x00-\x08\x15\x19]"),
    Format("Arrow", "arrow:read_arrow", ".arrow .feather .ipc", rb"ARROW1\0\0|\xff\xff\xff\xff(?s:..)\0\0"),
    Format("CSV", "delimited:read_delimited", ".csv .tsv .tab", rb'(\xef\xbb\xbf)?"?sep=."?\r?\n'),
    Format("Excel", "workbooks:read_workbook", ".xlsx .xlsm", rb"PK\x03\x04"),
    Format("HTML", "web_pages:read_page", ".html .htm .xhtml", _HTML, records=False, conversations=False),
    Format("source code", "text:read_code", _CODE, records=False, conversations=False),
    Format("text", "text:read_text", _PROSE, b"", records=False),
)
# What would otherwise pass for text, or be called merely binary.
_FOREIGN = {
    rb"%PDF-\d": "a PDF. Save it as text",
    rb"\{\\rtf\d": "rich text. Save it as plain text",
    rb"\xd0\xcf\x11\xe0": "in Office's old format, or locked with a password. Save it as .xlsx, CSV or text",
    rb"BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|(?s:.{257})ustar[\0 ]": "an archive that is not gzip or zstd alone. Unpack it",
    rb"version https://git-lfs": "only a pointer to its content. Fetch that with git lfs pull",
}
_IS_FOREIGN = re.compile(b"|".join(b"(%b)" % magic for magic in _FOREIGN))
_reader = cache(resolve_name)
_BARE_NAMES = {
    **dict.fromkeys(("makefile", "dockerfile", "gemfile", "rakefile"), ".mk"),
    **dict.fromkeys(("readme", "license", "changelog"), ".txt"),
}
SUFFIXES = {suffix: entry for entry in FORMATS for suffix in entry.suffixes.split()}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd)$")


@cache  # a folder may have many thousand files, and each is asked about several times
def suffix_of(name: str) -> str:
    """In lower case, and under any suffix of compression."""
    return os.path.splitext(_COMPRESSED.sub("", name.lower()))[1]  # noqa: PTH122 - it is a name


def format_of(name: str) -> Format | None:
    return SUFFIXES.get(suffix_of(name) or _BARE_NAMES.get(name.lower().rpartition("/")[2], ""))


def read_blocks(stream: Stream, reading: Reading, vocabulary: object) -> Iterator[Block]:
    if foreign := _IS_FOREIGN.match(stream.head):
        raise Unreadable(f"the file is {list(_FOREIGN.values())[(foreign.lastindex or 1) - 1]}")
    guesses = (entry for entry in FORMATS if entry.magic is not None and re.match(entry.magic, stream.head))
    chosen = format_of(stream.source.name) or next(guesses)
    if reading.chat and not chosen.conversations:
        raise Unreadable(f"the file is {chosen.name}, which holds no conversations. Leave it out")
    return _reader(f"{__name__}.{chosen.reader}")(stream, reading, vocabulary)
