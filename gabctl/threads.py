"""How many threads do the work."""

import math
import os
from functools import cache
from pathlib import Path

_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_chosen: int | None = None


@cache
def available() -> int:
    """The cores that this process may use, within a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota, period = _QUOTA.read_text().split() if _QUOTA.exists() else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


def count() -> int:
    return _chosen or available()


def use(threads: int | None) -> None:
    """Work on this many threads, or on every available core for None."""
    global _chosen
    _chosen = threads
