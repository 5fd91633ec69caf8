"""How fast this machine's threads can read memory, which bounds decoding."""

import numba
import numpy as np

from benchmarks.harness import Measure, Sample, seconds, warmed
from gabctl import threads

_BYTES = 2**30  # far more than any cache holds


@numba.njit(parallel=True, fastmath=True)
def _read_in_one_stream(shares: np.ndarray) -> float:
    total = 0.0
    for thread in numba.prange(len(shares)):
        share, subtotal = shares[thread], np.float32(0)
        for i in range(len(share)):
            subtotal += share[i]
        total += subtotal
    return total


@numba.njit(parallel=True, fastmath=True)
def _read_in_four_streams(shares: np.ndarray) -> float:
    total = 0.0
    for thread in numba.prange(len(shares)):
        quarter, subtotal = shares.shape[1] // 4, np.float32(0)
        a, b, c, d = (
            shares[thread],
            shares[thread, quarter:],
            shares[thread, 2 * quarter :],
            shares[thread, 3 * quarter :],
        )
        for i in range(quarter):
            subtotal += a[i] + b[i] + c[i] + d[i]
        total += subtotal
    return total


def reading() -> Measure:
    """GB/s, by whichever way of reading suits this processor's prefetchers best."""
    numba.set_num_threads(threads.count())
    shares = np.ones((threads.count(), _BYTES // 16 // threads.count() * 4), np.float32)

    def measure() -> Sample:
        took = [seconds(lambda read=read: read(shares)) for read in (_read_in_one_stream, _read_in_four_streams) * 2]
        return {"bandwidth": shares.nbytes / min(took) / 1e9}

    return warmed(measure)
