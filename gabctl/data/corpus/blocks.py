"""A block is a megabyte or so of one file. Files are read in order, and blocks are parsed on any thread."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gabctl.data.corpus.records import (
    HELD_OUT_NAMES,
    BadRecord,
    Layout,
    LeftOut,
    Reading,
    as_object,
    find_layout,
    read_conversation,
    read_pair,
    with_floats,
)
from gabctl.errors import InputError
from gabctl.tokenizer import Chat, ChatTemplate, Vocabulary, chat_row
from gabctl.tokenizer.texts import CLOSES, CONTINUES, LONGEST_WHOLE, MARKED, Texts, to_utf8

BLOCK_BYTES = 1 << 20
LARGEST_RECORD = 64 << 20
RECORD_FAULTS = BadRecord, InputError


def unix_lines(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n") if b"\r" in text else text


@dataclass
class Parsed:
    """Collects the rows of some blocks."""

    reading: Reading
    vocabulary: Vocabulary | None  # it cuts long documents
    template: ChatTemplate | None = None  # it must be able to hold each conversation
    texts: list[bytes] = field(default_factory=list)
    flags: list[int] = field(default_factory=list)
    prepared: list[Any] = field(default_factory=list)
    skipped: int = 0
    first_fault: str | None = None
    left_out: Counter[str] = field(default_factory=Counter)  # sound records that are not to be learnt, by reason
    layout: Layout = Layout()  # of the last record  # noqa: RUF009 - it is a tuple
    _layouts: dict[tuple[str, ...], Layout] = field(default_factory=dict)

    def add(self, text: bytes, flags: int = CLOSES) -> None:
        """Add a document, or a section of one. A blank document is no document."""
        if len(text) > LONGEST_WHOLE and flags & CLOSES and self.vocabulary:
            *sections, text = self.vocabulary.cut(text, marked=bool(flags & MARKED))
            for section in sections:
                self.texts.append(section)
                self.flags.append(flags & ~CLOSES)
                flags |= CONTINUES
        elif (not text or text.isspace()) and flags & (CLOSES | CONTINUES) == CLOSES:
            return
        self.texts.append(text)
        self.flags.append(flags)

    def add_chat(self, chat: Chat) -> None:
        text, prepared = chat_row(chat, self.template)
        if not self.reading.chat:
            self.add(text)
            return
        self.texts.append(text)
        self.flags.append(CLOSES)
        self.prepared.append(prepared)

    def _add_conversation(self, record: dict[str, Any], layout: Layout) -> None:
        if layout.rejected:
            assert self.vocabulary
            self.prepared.append(pair := read_pair(record, layout, self.reading, self.vocabulary))
            self.texts.append(to_utf8(pair.prompt))
            self.flags.append(CLOSES)
            return
        self.add_chat(read_conversation(record, layout, self.reading))
        if layout.whole:
            self.prepared[-1] = self.prepared[-1], with_floats(record)

    def add_record(self, record: Any, layout: Layout | None = None) -> None:
        """A table knows its `layout` beforehand."""
        if layout is None:
            if type(record) is not dict:
                record = as_object(record, self.reading)
            names = tuple(record)
            layout = self._layouts.get(names) or self._layouts.setdefault(names, find_layout(names, self.reading))
        self.layout = layout
        if layout.split and self.reading.training and str(record[layout.split]).strip().lower() in HELD_OUT_NAMES:
            self.left_out[f'whose "{layout.split}" is test or validation'] += 1
        elif (name := layout.text) is None or type(value := record[name]) is not str:
            if name and (value is None or value != value):
                self.left_out["with no text"] += 1
                return
            try:
                self._add_conversation(record, layout)
            except LeftOut as reason:
                self.left_out[str(reason)] += 1
        elif not (text := to_utf8(value)) or text.isspace():
            self.left_out["with no text"] += 1
        elif len(text) > LONGEST_WHOLE or "\r" in value:
            self.add(unix_lines(text))
        else:
            self.texts.append(text)
            self.flags.append(CLOSES)

    def add_records(
        self, place: str, records: Iterable[tuple[int, Any]], layout: Layout | None = None, restore: Any = None
    ) -> None:
        """Numbered records, each of which `restore` makes from what was stored. In errors a number follows `place`."""
        for number, record in records:
            try:
                self.add_record(restore(record) if restore else record, layout)
            except RECORD_FAULTS as error:
                self.reject(f"{place} {number}", error)

    def rows(self) -> Texts:
        return Texts.of(self.texts, self.flags, self.prepared)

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
