"""Text files: documents, or conversations with their markers written out."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from gabctl.data.corpus.blocks import LARGEST_RECORD, RECORD_FAULTS, Block, Parsed
from gabctl.data.corpus.readers.buffer import TextBuffer, invalid_utf8
from gabctl.data.corpus.readers.delimited import holds_table, read_delimited
from gabctl.data.corpus.records import Reading, read_written
from gabctl.data.corpus.sources import Stream
from gabctl.tokenizer import END_OF_TEXT, Vocabulary
from gabctl.tokenizer.gab.kernels import kernel
from gabctl.tokenizer.gab.merging import LONGEST_PIECE
from gabctl.tokenizer.texts import CLOSES, CONTINUES, MARKED

_SEPARATOR = END_OF_TEXT.encode()


@kernel
def _is_utf8(text: Any) -> bool:
    """For a text with three ASCII bytes at each end. Having no branch, this runs on vectors, unlike `bytes.decode`."""
    wrong = False
    for at in range(len(text) - 3):
        third, second, last, byte = text[at], text[at + 1], text[at + 2], text[at + 3]
        wrong |= ((last >= 0xC0) | (second >= 0xE0) | (third >= 0xF0)) != ((byte >= 0x80) & (byte < 0xC0))
        wrong |= (byte == 0xC0) | (byte == 0xC1) | ((last == 0xE0) & (byte < 0xA0)) | ((last == 0xF0) & (byte < 0x90))
        wrong |= (byte > 0xF4) | ((last == 0xED) & (byte >= 0xA0)) | ((last == 0xF4) & (byte >= 0x90))
    return not wrong


def _parse_text(
    name: str, line: int, texts: list[bytes], whole: int, continued: bool, marked: bool, parsed: Parsed
) -> None:
    """The first `whole` of `texts` end a document, and the rest are sections of one that goes on."""
    valid = _is_utf8(np.frombuffer(b"   ".join([b"", *texts, b""]), np.uint8))
    for index, text in enumerate(texts):
        try:
            if parsed.reading.chat:
                if text.strip():
                    parsed.add_chat(read_written(text.decode(), parsed.reading))
                continue
            if not valid:
                text.decode()
            continues = index > whole or (continued and index == 0)
            parsed.add(text, MARKED * marked | CLOSES * (index < whole) | CONTINUES * continues)
        except (UnicodeDecodeError, *RECORD_FAULTS) as error:
            invalid = isinstance(error, UnicodeDecodeError)
            offset = error.start if isinstance(error, UnicodeDecodeError) else len(text) - len(text.lstrip())
            if not parsed.first_fault:
                line += sum(earlier.count(b"\n") for earlier in texts[:index]) + text.count(b"\n", 0, offset)
            parsed.reject(f"{name}, line {line}", invalid_utf8(error) if invalid else error)  # type: ignore[arg-type]


def _split_documents(text: bytes) -> list[bytes]:
    """`text.split(_SEPARATOR)`, several times as fast."""
    if b"|" not in text:
        return [text]
    array = np.frombuffer(text, np.uint8)
    likely = np.flatnonzero((array[:-12] == _SEPARATOR[0]) & (array[12:] == _SEPARATOR[12]))
    ends = [at for at in likely.tolist() if text.startswith(_SEPARATOR, at)]
    begins = [0, *(end + len(_SEPARATOR) for end in ends)]
    return [text[begin:end] for begin, end in zip(begins, [*ends, len(text)], strict=True)]


def _text_blocks(stream: Stream, chat: bool, vocabulary: Vocabulary | None, marked: bool) -> Iterator[Block]:
    buffer = TextBuffer(stream, *((LARGEST_RECORD, "conversation") if chat else (LONGEST_PIECE, "word")))
    continued = False
    for text in buffer:
        texts = _split_documents(text) if marked else [text]
        whole = len(texts) - (not buffer.ended)
        if not buffer.ended:
            if vocabulary and not chat:
                texts += vocabulary.cut(texts.pop(), marked=marked, undecided=len(_SEPARATOR))
            buffer.pending = texts.pop()
        if texts:
            parse = partial(_parse_text, stream.source.name, buffer.line, texts, whole, continued, marked)
            yield Block(parse, len(text), stream.position)
            continued = len(texts) > whole


def read_text(stream: Stream, reading: Reading, vocabulary: Vocabulary | None) -> Iterator[Block]:
    if holds_table(stream, reading):
        return read_delimited(stream, reading, vocabulary)
    return _text_blocks(stream, bool(reading.chat), vocabulary, marked=True)


def read_code(stream: Stream, reading: Reading, vocabulary: Vocabulary | None) -> Iterator[Block]:
    """One document, in which a marker is text like any other."""
    return _text_blocks(stream, False, vocabulary, marked=False)
