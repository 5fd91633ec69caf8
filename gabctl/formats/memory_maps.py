"""Files as read-only arrays, and arrays into files, in little memory."""

import errno
import mmap
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import BinaryIO

import numpy as np

from gabctl import ops
from gabctl.errors import InputError
from gabctl.mapped import MappedFile, map_behind

_STRIP = 16  # columns of float32 in a cache line
_MAPPED_AT_ONCE = 2 << 20  # touching one byte can map the whole huge page around it
_COMPARED_AT_ONCE = 16 << 20
_WRITES_IN_FLIGHT = 3


def refuse_stand_in(path: Path, start: bytes) -> None:
    """Refuse what a failed clone or download leaves in a file's place."""
    if not start:
        raise InputError(f"{path} is empty. Download or copy it again.")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise InputError(f"{path} is a web page, not the file itself. Download it again, from its direct link.")


def map_file(path: Path) -> MappedFile:
    with path.open("rb") as file:
        refuse_stand_in(path, file.read(64))
    return MappedFile(path)


def arrays_of(weight: ops.Stored) -> list[np.ndarray]:
    if isinstance(weight, tuple):
        return [array for part in weight for array in arrays_of(part)]
    return [weight.codes, weight.scales, weight.biases] if isinstance(weight, ops.Quantized) else [weight]


def release(part: ops.Stored) -> None:
    """Stop counting a mapped part's pages as this process's memory. It stays readable."""
    for array in arrays_of(part):
        if (owner := map_behind(array)) is not None and array.size:
            start, stop = (address - owner.address for address in np.lib.array_utils.byte_bounds(array))
            start, stop = start - start % _MAPPED_AT_ONCE, stop + -stop % _MAPPED_AT_ONCE
            owner.madvise(mmap.MADV_DONTNEED, start, min(stop, len(owner)) - start)


def row_major(array: np.ndarray) -> np.ndarray:
    """The array itself, or a row-major copy. Transposing in strips is twice as fast as NumPy's own copy."""
    if array.flags.c_contiguous or array.ndim != 2:
        return np.asarray(array, order="C")
    copy = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[1], _STRIP):
        copy[:, start : start + _STRIP] = array[:, start : start + _STRIP]
    return copy


def same_bits(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Compared a piece at a time, which is then released. NaN equals itself."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if ours.flags.f_contiguous:
        ours, theirs = ours.T, theirs.T
    count, bits = 1 + ours.nbytes // _COMPARED_AT_ONCE, f"u{ours.itemsize}"
    for first, second in zip(np.array_split(ours, count), np.array_split(theirs, count), strict=True):
        if not np.array_equal(row_major(first).view(bits), row_major(second).view(bits)):
            return False
        release((first, second))
    return True


def _write_at(descriptor: int, offset: int, array: np.ndarray) -> int:
    data, done = array.reshape(-1).view(np.uint8), 0
    while done < data.size:
        done += os.pwrite(descriptor, data[done:].data, offset + done)
    release(array)
    return done


def write_arrays(
    file: BinaryIO,
    size: int,
    placed: Iterable[tuple[int, np.ndarray]],
    advance: Callable[[int], None],
    check: Callable[[], None],
) -> None:
    """Fill a file of `size` bytes with arrays at their offsets. A second thread writes while this one prepares.

    `check` raises if the file that the arrays come from has changed.
    """
    free = shutil.disk_usage(file.name).free
    if size > free:
        raise OSError(errno.ENOSPC, f"the disk has {free:,} bytes free and this needs {size:,}. Make room")
    pending: deque[Future[int]] = deque()

    def finish_one() -> None:
        write = pending.popleft()
        wait([write])
        check()  # before the result, which is only "Bad address" if the source was truncated
        advance(write.result())

    with ThreadPoolExecutor(1) as writer:
        for offset, array in placed:
            ready = row_major(array)
            if ready is not array:
                release(array)
            pending.append(writer.submit(_write_at, file.fileno(), offset, ready))
            if len(pending) >= _WRITES_IN_FLIGHT:
                finish_one()
        while pending:
            finish_one()
