"""Working memory for the kernels, reused so that a step does not pay for fresh pages."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

type Workspace = dict[tuple[Any, ...], np.ndarray]

_ALIGNMENT = 64
_reused: ContextVar[tuple[Workspace, Iterator[int]] | None] = ContextVar("reused", default=None)


class _FreeList:
    """Idle blocks by size. The latest one returned goes out first, while it may still be in a cache."""

    def __init__(self) -> None:
        self.idle: defaultdict[int, list[np.ndarray]] = defaultdict(list)
        self.held = self.lent = self.peak = 0

    def take(self, size: int) -> np.ndarray:
        self.lent += size
        self.peak = max(self.peak, self.lent)
        try:
            return self.idle[size].pop()
        except IndexError:
            self.held += size
            if self.held > 2 * self.peak:  # the shapes in use have changed
                self.idle.clear()
                self.held = self.lent
            return np.empty(size, np.uint8)

    def give_back(self, block: np.ndarray) -> None:
        self.lent -= block.size
        self.idle[block.size].append(block)


class _Loan:
    """What an array's views keep alive; when the last one goes, its block returns to the free list."""

    free_list = _FreeList()

    def __init__(self, size: int, interface: dict[str, Any]) -> None:
        step = max(1 << max(size.bit_length() - 3, 0), 256)  # four sizes to each doubling
        self.block = self.free_list.take(-(-size // step) * step + _ALIGNMENT)
        start = self.block.ctypes.data
        self.__array_interface__ = {"version": 3, "data": (start + -start % _ALIGNMENT, False), **interface}

    def __del__(self) -> None:
        self.free_list.give_back(self.block)


@contextmanager
def reusing(workspace: Workspace | None) -> Iterator[None]:
    """Inside, `empty` gives the same matrices as it did to earlier operations that had this workspace.

    A recorded program keeps all of its memory for good, so its layers share theirs.
    """
    token = _reused.set(None if workspace is None else (workspace, count()))
    try:
        yield
    finally:
        _reused.reset(token)


def empty(rows: int, columns: int, dtype: DTypeLike = np.float32) -> np.ndarray:
    """A matrix whose rows start on cache lines, so that a kernel may store a whole vector over a row's end."""
    kind = np.dtype(dtype)
    stride = -(-columns * kind.itemsize // _ALIGNMENT) * _ALIGNMENT
    if stride % 2048 == 0:
        stride += _ALIGNMENT  # or a column would fall into one set of the cache
    interface = {"shape": (rows, columns), "strides": (stride, kind.itemsize), "typestr": kind.str}
    matrix = np.asarray(_Loan(rows * stride, interface))
    if reused := _reused.get():
        workspace, numbers = reused
        return workspace.setdefault((next(numbers), rows, columns, kind), matrix)
    return matrix


def empty_like(matrix: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    return empty(len(matrix), matrix.shape[1], dtype)
