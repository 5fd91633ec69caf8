"""The table of corpus formats. A new format is a module here and a line in `FORMATS`."""

import os
import re
from collections.abc import Iterator
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from gabctl.data.corpus.blocks import Block
    from gabctl.data.corpus.records import Reading
    from gabctl.data.corpus.sources import Stream


class Format(NamedTuple):
    name: str
    reader: str  # "module:function"; it takes the arguments of `read_blocks`, and is imported when needed
    suffixes: str
    magic: bytes | None = None  # a pattern for the first bytes, which decide where the suffix says nothing
    records: bool = True  # it holds records with fields, not running text
    conversations: bool = True


_JSON = rb'(\xef\xbb\xbf)?\s*((\[\s*)?\{\s*"(\\.|[^"\\\n])*"\s*:|\[\s*"(\\.|[^"\\\n])*"\s*,)'
FORMATS = (
    Format("JSON", "json_records:read_json", ".jsonl .ndjson .json", _JSON),
    Format("Parquet", "arrow:read_parquet", ".parquet", rb"PAR1[\x00-\x08\x15\x19]"),
    Format("Arrow", "arrow:read_arrow", ".arrow .feather .ipc", rb"ARROW1\0\0|\xff\xff\xff\xff(?s:..)\0\0"),
    Format("text", "text:read_text", ".txt .text .md .markdown", b"", records=False),
)
SUFFIXES = {suffix: entry for entry in FORMATS for suffix in entry.suffixes.split()}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd)$")


def suffix_of(name: str) -> str:
    """In lower case, and under any suffix of compression."""
    return os.path.splitext(_COMPRESSED.sub("", name.lower()))[1]  # noqa: PTH122 - it is a name


def format_of(name: str) -> Format | None:
    return SUFFIXES.get(suffix_of(name))


def read_blocks(stream: "Stream", reading: "Reading", vocabulary: object) -> Iterator["Block"]:
    guesses = (entry for entry in FORMATS if entry.magic is not None and re.match(entry.magic, stream.head))
    chosen = format_of(stream.source.name) or next(guesses)
    return resolve_name(f"{__name__}.{chosen.reader}")(stream, reading, vocabulary)
