"""Read-only maps of files that another program may overwrite or truncate while they are in use.

A map shows whatever its file holds now, and only a private copy could prevent that. So the rule is: read, then call
`check`, then use the result. The system stamps a file before it changes its bytes, so a result that passes the check
was computed from the bytes that were there when the file was opened.

Reading past the end of a truncated file raises SIGBUS, in the middle of a kernel and on any thread. The handler here
puts zero pages in the map's place, so the step runs to its end, and the check after it refuses the result.
"""

import ctypes
import mmap
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

from gabctl.errors import FileChangedError

_MAP_FIXED = 0x10  # on Linux and macOS
_libc = ctypes.CDLL(None)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_libc.signal.argtypes = ctypes.c_int, ctypes.c_void_p
_open_maps: weakref.WeakValueDictionary[int, MappedFile] = weakref.WeakValueDictionary()  # by their address


class MappedFile(mmap.mmap):
    """All of a file that is not empty. It stays mapped for as long as anything refers to it."""

    path: Path
    address: int
    _descriptor: int
    _status: os.stat_result | None  # None once the file has changed
    _rescued: set[int]  # the threads that have met SIGBUS since then

    def __new__(cls, path: Path) -> Self:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            self = super().__new__(cls, file.fileno(), status.st_size, access=mmap.ACCESS_READ)
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self.path, self._status, self._rescued = path.absolute(), status, set()
        self.address = np.frombuffer(self, np.uint8).ctypes.data
        _open_maps[self.address] = self
        _libc.signal(signal.SIGBUS, _on_bus_error)
        return self

    def _has_changed(self) -> bool:
        before, now = self._status, None
        with suppress(OSError):  # a network file that is gone
            now = os.fstat(self._descriptor)
        if before is None or now is None or self._was_written(before, now):
            self._status = None
        elif now.st_ctime_ns != before.st_ctime_ns:
            self._status = now
        return self._status is None

    def _was_written(self, before: os.stat_result, now: os.stat_result) -> bool:
        if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            return True
        # `cp -p` can set the modification time back, but not the change time. Renaming, deleting, linking and `chmod`
        # move that one too, and do no harm.
        touched = now.st_ctime_ns != before.st_ctime_ns
        return touched and _attributes(now) == _attributes(before) and self.is_at_its_path()

    def is_at_its_path(self) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.fstat(self._descriptor), self.path.stat())
        return False

    def check(self) -> None:
        """Raise if what was read from the map so far may differ from what the file held when it was opened."""
        if self._has_changed():
            raise FileChangedError(
                f"{self.path} was overwritten or cut short while it was in use. Put it back or wait for the copy to "
                "finish, then run the command again. Replacing a file with `mv` does not disturb a running command."
            )

    def _rescue(self) -> bool:
        """Put zeros in the place of a changed file. False if this map cannot be why this thread met SIGBUS."""
        if threading.get_ident() in self._rescued or not self._has_changed():
            return False
        self._rescued.add(threading.get_ident())
        _libc.mmap(self.address, len(self), mmap.PROT_READ, mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED, -1, 0)
        return True


def _attributes(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _on_bus_error(number: int) -> None:
    """Runs at once on the thread that faulted, which then repeats its read. A handler set with `signal.signal` would
    wait for the kernel to return to Python, which it never does."""
    maps = (reference() for reference in _open_maps.valuerefs())
    if not any(mapped._rescue() for mapped in maps if mapped is not None):
        _libc.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def map_behind(array: Any) -> MappedFile | None:
    """The map that an array is a view of, if it is one."""
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, MappedFile) else None


def guard(arrays: Iterable[np.ndarray]) -> Callable[[], None]:
    """The check of every file behind these arrays. It keeps none mapped, and skips those that no longer are."""
    maps = weakref.WeakSet(mapped for mapped in map(map_behind, arrays) if mapped is not None)

    def check() -> None:
        for mapped in maps:
            mapped.check()

    return check
