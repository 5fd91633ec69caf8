"""Queueing kernels as a program. The other threads start on each at once, while Python goes on to queue the next."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from gabctl.ops.cpu.runtime import pool


class Program:
    """Stages that run together, and can run again on whatever their buffers then hold."""

    def __init__(self, threads: pool.Pool) -> None:
        self._threads = threads
        self._stages = np.empty((64, pool.STAGE), np.int64)
        self._owners: list[Any] = []  # of the memory that each stage points to
        self._tasks = self._after = self._scratch = 0
        threads.start(self._stages, 0, 0)

    def add(self, function: int, tasks: int, arguments: bytes, owners: Any, scratch: int, wait: bool) -> None:
        count, self._scratch = len(self._owners), max(self._scratch, scratch)
        if count == len(self._stages) or scratch > self._threads.scratch.shape[1]:
            self._threads.finish()  # before anything that they use can move
            self._stages = np.resize(self._stages, (max(2 * count, len(self._stages)), pool.STAGE))
            self._threads.start(self._stages, self._tasks, self._scratch)
        self._after = self._tasks if wait else self._after
        self._owners.append(owners)
        pool.write_stage(self._stages, count, function, self._tasks, self._tasks + tasks, self._after, arguments)
        self._tasks += tasks
        self._threads.offer(self, tasks)

    def run(self) -> None:
        """Run it again."""
        with pool.claimed() as threads:
            threads.start(self._stages, 0, self._scratch)
            threads.offer(self, self._tasks)


current_program: ContextVar[Program] = ContextVar("program")


@contextmanager
def program() -> Iterator[Program]:
    """Queue the kernels called inside, which have all run by the end. Inside another program, join that one."""
    if (outer := current_program.get(None)) is not None:
        yield outer
        return
    with pool.claimed() as threads:
        token = current_program.set(queued := Program(threads))
        try:
            yield queued
        finally:
            current_program.reset(token)
