"""A block is a megabyte or so of one file. Files are read in order, and blocks are parsed on any thread."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from gabctl.data.corpus.records import BadRecord, Reading
from gabctl.data.corpus.sections import LONGEST_WHOLE, cut_sections
from gabctl.errors import InputError
from gabctl.tokenizer.gab.splitting import Rules
from gabctl.tokenizer.texts import CLOSES, MARKED

BLOCK_BYTES = 1 << 20
LARGEST_RECORD = 64 << 20
RECORD_FAULTS = BadRecord, InputError


@dataclass
class Parsed:
    """Collects the rows of some blocks."""

    reading: Reading
    rules: Rules
    texts: list[bytes] = field(default_factory=list)
    flags: list[int] = field(default_factory=list)
    skipped: int = 0
    first_fault: str | None = None
    left_out: Counter[str] = field(default_factory=Counter)  # sound records that are not to be learnt, by reason

    def add(self, text: bytes, flags: int = CLOSES, *, continued: bool = False) -> None:
        """Add a document, or the rest of a `continued` one. A blank document is no document."""
        if len(text) > LONGEST_WHOLE and not self.reading.chat and flags & CLOSES:
            *sections, text = cut_sections(text, self.rules, marked=bool(flags & MARKED))
            self.texts += sections
            self.flags += [flags & MARKED] * len(sections)
        elif not continued and (not text or text.isspace()):
            return
        self.texts.append(text)
        self.flags.append(flags)

    def reject(self, place: str, fault: object) -> None:
        message = f"{place}: {str(fault).removesuffix('.')}"
        if not self.reading.skip_bad:
            raise InputError(f"{message}, or pass --skip-bad.") from None
        self.skipped += 1
        self.first_fault = self.first_fault or f"{message}."


class Block(NamedTuple):
    parse: Callable[[Parsed], None]
    size: int  # roughly the memory that it holds
    stored: int  # how far into its file, as stored, reading has come
