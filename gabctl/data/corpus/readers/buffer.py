"""Reading a UTF-8 file a megabyte at a time, for the readers that cut it up themselves."""

import codecs
from collections.abc import Iterator

import numpy as np

from gabctl.data.corpus.blocks import BLOCK_BYTES, unix_lines
from gabctl.data.corpus.sources import BYTE_ORDER_MARK, Stream, Unreadable

_WIDE_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE


def is_binary(head: bytes) -> bool:
    return b"\0" in head and (head.count(0) > len(head) / 20 or head.decode(errors="replace").count("\ufffd") > 1)


def _check_text(head: bytes) -> None:
    """Refuse a file that is no UTF-8 text at all, for which the first bad line would be a poor explanation."""
    if head.startswith(_WIDE_MARKS):
        raise Unreadable("the file is UTF-16 or UTF-32. Save it as UTF-8")
    if is_binary(head):
        raise Unreadable("the file is binary, or UTF-16: it has NUL bytes. Save it as UTF-8 text, CSV or .xlsx")


def count_lines(text: bytes | memoryview) -> int:
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))


class TextBuffer:
    """Reads on from what is `pending`, with CRLF as LF and no byte-order mark."""

    def __init__(self, stream: Stream, limit: int, unit: str) -> None:
        _check_text(stream.head)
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
            self.line += count_lines(memoryview(text)[: len(text) - len(self.pending)])


def invalid_utf8(error: UnicodeDecodeError) -> str:
    return f"the byte 0x{error.object[error.start]:02x} is not valid UTF-8. Save the file as UTF-8"
