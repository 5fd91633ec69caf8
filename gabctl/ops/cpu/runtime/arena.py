"""MLX arrays for the kernels to fill."""

import ctypes
import math
import mmap
from collections import defaultdict

import mlx.core as mx
import numpy as np

_LINE = 16  # float32 values in a cache line
_HUGE_PAGE = 2 << 20


def allocate(shape: tuple[int, ...]) -> mx.array:
    """An unset float32 array that starts on a cache line and asks for huge pages. MLX's own do neither."""
    size = math.prod(shape)
    larger = mx.empty((size + _LINE,))
    start = np.asarray(larger).ctypes.data
    if larger.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        first = start + -start % mmap.PAGESIZE
        length = start + larger.nbytes - first
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    skip = -start // 4 % _LINE
    array = larger[skip : skip + size].reshape(shape)
    mx.eval(array)
    return array


class Arena:
    """The arrays of one forward and backward pass, which the next pass fills again.

    Making an array costs a round trip to MLX's thread and fresh pages: a fifth of a small model's step.
    """

    def __init__(self) -> None:
        self._used: defaultdict[tuple[int, ...], list[mx.array]] = defaultdict(list)
        self._free = self._used.copy()

    def restart(self) -> None:
        self._free, self._used = self._used, defaultdict(list)

    def take(self, shape: tuple[int, ...]) -> mx.array:
        if not self._free[shape]:
            self._free.clear()  # the shapes have changed
        array = self._free[shape].pop() if self._free[shape] else allocate(shape)
        self._used[shape].append(array)
        return array
