"""One file or pipe of a corpus, and its bytes."""

import io
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from xxhash import xxh3_64
lazy import pyarrow as pa

from gabctl.errors import FileChangedError

BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_CODECS = {"gzip": re.compile(rb"\x1f\x8b"), "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")}
_HEAD_BYTES = 4096


class Unreadable(Exception):
    """The cause, as a sentence, of a file that cannot be read any further."""


class Source(NamedTuple):
    name: str
    path: Path | None  # None is stdin
    size: int | None = None  # None for a pipe, which can be read only once
    named: bool = True  # given by its own name, not found in a folder or by a pattern
    identity: object = None  # the same for all links to a file
    modified: int = 0
    changed: int = 0  # the time that any write moves, even one that puts `modified` back


def printable(path: Path) -> str:
    name = str(path)
    return name if name.isascii() else os.fsencode(name).decode(errors="replace")


def file_source(path: Path, *, named: bool = True) -> Source:
    status = path.stat()
    size = status.st_size if stat.S_ISREG(status.st_mode) else None
    identity = (status.st_dev, status.st_ino) if status.st_ino else path.resolve()
    return Source(printable(path), path, size, named, identity, status.st_mtime_ns, status.st_ctime_ns)


def stored_bytes(sources: Sequence[Source]) -> int | None:
    """The size of all the files, unless one is a pipe."""
    sizes = [source.size for source in sources if source.size is not None]
    return sum(sizes) if len(sizes) == len(sources) else None


class _Rewound(io.RawIOBase):
    """A stream whose first bytes were read to see what it holds, and are given back."""

    def __init__(self, stream: Any, hashed: xxh3_64 | None = None) -> None:
        self._stream, self._hashed = stream, hashed
        self.head = self._unread = stream.read(_HEAD_BYTES)
        self._ended = len(self.head) < _HEAD_BYTES
        self.position = 0

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        data, self._unread = self._unread[:size], self._unread[size:]
        if not self._ended and (wanted := size - len(data)):
            more = self._stream.read(wanted)
            data, self._ended = data + more, len(more) < wanted
        self.position += len(data)
        if self._hashed is not None:
            self._hashed.update(data)
        return data


class Stream:
    """A source's content, decompressed."""

    def __init__(self, source: Source, file: IO[bytes]) -> None:
        self.source = source
        self._file = file
        self.hash = xxh3_64()  # of the stored bytes up to `position`
        self._stored = self._content = _Rewound(file, self.hash)
        self._codec = next((name for name, magic in _CODECS.items() if magic.match(self._stored.head)), None)
        if self._codec:
            with self._decompressing():
                self._content = _Rewound(pa.CompressedInputStream(pa.PythonFile(self._stored, "r"), self._codec))
        self.head = self._content.head
        self.is_blank = len(self.head) < _HEAD_BYTES and not self.head.removeprefix(BYTE_ORDER_MARK).strip()

    @contextmanager
    def _decompressing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._codec or error.errno:
                raise
            raise Unreadable(f"the {self._codec} archive is cut off or damaged ({error}). Fetch it again") from None

    @property
    def position(self) -> int:
        """How many of the stored bytes have been read."""
        return self._stored.position

    def read(self, size: int) -> bytes:
        """Exactly `size` bytes, unless the content ends first."""
        with self._decompressing():
            return self._content.read(size)

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """The content as a file on disk, which a pipe or an archive is first copied to."""
        if self.source.size is not None and not self._codec:
            yield self._file
            return
        with tempfile.NamedTemporaryFile() as copy:
            copy.writelines(iter(lambda: self.read(1 << 20), b""))
            copy.flush()
            yield copy


@contextmanager
def open_source(source: Source) -> Iterator[IO[bytes]]:
    """A file that has changed since it was listed is refused once it is read, also in place of being unreadable."""
    if source.path is None:
        yield sys.stdin.buffer
        return
    # With its size given, the buffer costs no system calls to set up, which counts where files are many and small.
    with source.path.open("rb", io.DEFAULT_BUFFER_SIZE) as file:
        try:
            yield file
        except Unreadable:
            _require_unchanged(source, file)
            raise
        _require_unchanged(source, file)


def _require_unchanged(source: Source, file: IO[bytes]) -> None:
    status = os.fstat(file.fileno())
    if source.size is not None and (status.st_size, status.st_mtime_ns) != (source.size, source.modified):
        raise FileChangedError(
            f"{source.name} changed while it was in use. Run the command again when it is complete, or on a copy."
        )


@contextmanager
def rereadable(sources: Sequence[Source]) -> Iterator[list[Source]]:
    """The same sources, with each pipe copied to a temporary file."""
    with tempfile.TemporaryDirectory() as folder:
        copies = list(sources)
        for index, source in enumerate(sources):
            if source.size is None:
                path = Path(folder, str(index))
                with open_source(source) as pipe, path.open("wb") as copy:
                    shutil.copyfileobj(pipe, copy)
                copies[index] = file_source(path)._replace(name=source.name)
        yield copies
