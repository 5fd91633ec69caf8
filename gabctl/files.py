"""Outputs that appear whole or not at all."""

import fcntl
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from gabctl.errors import InputError

_PARTIAL = re.compile(r"\..*\.gabctl-(?P<process>\d{1,9})-[0-9a-f]{8}\.partial", re.DOTALL)


def check_link(path: Path) -> None:
    """Raise if the path goes round in a circle of links, which `Path.exists` takes for a free name."""
    with suppress(FileNotFoundError):
        path.stat()


def check_output(path: Path, *, force: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuse to write over an input, or over anything else without `force`."""
    check_link(path)
    if not path.exists():
        return
    if any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path} is also an input, and writing would destroy it. Choose another output.")
    if not (path.is_file() or path.is_dir()) or path.absolute().parent == Path("/dev"):
        raise InputError(f"{path} is a device or a pipe, and writing would replace it. Name an ordinary file.")
    if not force:
        raise InputError(f"{path} already exists. Choose another output, or pass --force to replace it.")


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync_file(descriptor: int) -> None:
    """Wait until a file's bytes would survive a power cut. On macOS `fsync` leaves them in the drive's cache."""
    if sys.platform == "darwin":
        with suppress(OSError):  # network file systems have only the plain kind
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    """Make a rename in this folder survive a power cut."""
    with _opened(folder, os.O_RDONLY) as descriptor:
        sync_file(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _is_another_process(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return process != os.getpid()


def remove_abandoned(folder: Path) -> None:
    """Remove the partial outputs that killed processes left in a folder.

    A writer holds a lock that ends with it. That alone speaks for one in another container or on another machine; its
    process id speaks for it where locks are not shared.
    """
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if (match := _PARTIAL.fullmatch(entry.name)) and not _is_another_process(int(match["process"])):
                with suppress(OSError), _opened(Path(entry), os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW) as descriptor:
                    fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    _remove(Path(entry))


@contextmanager
def partial_output(path: Path, within: Path, *, is_folder: bool = False) -> Iterator[Path]:
    """A hidden file or folder to build `path` in. What is left of it at the end is removed, and errors name `path`."""
    within.mkdir(parents=True, exist_ok=True)
    remove_abandoned(within)
    partial = within / f".{path.name[:50]}.gabctl-{os.getpid()}-{os.urandom(4).hex()}.partial"
    try:
        while True:
            if is_folder:
                partial.mkdir()
            with _opened(partial, os.O_RDONLY if is_folder else os.O_RDWR | os.O_CREAT) as descriptor:
                with suppress(OSError):  # a file system without locks, on which nothing is taken for abandoned either
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                if partial.exists():  # unless it was taken for abandoned in the instant before the lock
                    yield partial
                    return
    except OSError as error:
        if error.filename is None or str(error.filename).startswith(str(partial)):
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            _remove(partial)


@contextmanager
def write_whole(path: Path, *, sync: bool = True) -> Iterator[BinaryIO]:
    """Write to a hidden file beside `path`, which takes its place only if the block ends without an error."""
    with partial_output(path, path.parent) as partial:
        with partial.open("wb") as file:
            with suppress(OSError):  # a private file stays private when it is replaced
                os.fchmod(file.fileno(), path.stat().st_mode & 0o777)
            yield file
            if sync:
                file.flush()
                sync_file(file.fileno())
        partial.replace(path)
        if sync:
            sync_folder(path.parent)
