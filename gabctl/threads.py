"""How many threads do the work."""

import os

_chosen: int | None = None


def available() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count() -> int:
    return _chosen or available()


def use(threads: int | None) -> None:
    """Work on this many threads, or on every available core for None."""
    global _chosen
    _chosen = threads
