"""Outputs that appear whole or not at all."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from gabctl.errors import InputError


def check_output(path: Path, *, force: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuse to write over an input, or over anything else without `force`."""
    if not path.exists():
        return
    if any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path} is also an input, and writing would destroy it. Choose another output.")
    if not (path.is_file() or path.is_dir()) or path.absolute().parent == Path("/dev"):
        raise InputError(f"{path} is a device or a pipe, and writing would replace it. Name an ordinary file.")
    if not force:
        raise InputError(f"{path} already exists. Choose another output, or pass --force to replace it.")


def sync_folder(folder: Path) -> None:
    """Make a rename in this folder survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def write_whole(path: Path, *, sync: bool = True) -> Iterator[BinaryIO]:
    """Write to a hidden file beside `path`, which takes its place only if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            with suppress(OSError):  # a private file stays private when it is replaced
                os.fchmod(file.fileno(), path.stat().st_mode & 0o777)
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
        if sync:
            sync_folder(path.parent)
    except OSError as error:
        if error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)
