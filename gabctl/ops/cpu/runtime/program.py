"""Queueing kernels as a program, which the thread pool runs without returning to Python."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import numpy as np

from gabctl.ops.cpu.runtime import pool


class Program:
    """Stages that run together, and can run again on whatever their buffers then hold."""

    def __init__(self) -> None:
        self._stages = bytearray()
        self._owners: list[Any] = []  # of the memory that the stages point to
        self._tasks = self._after = self._scratch = 0

    def add(self, function: int, tasks: int, arguments: bytes, owners: Any, scratch: int, wait: bool) -> None:
        self._after = self._tasks if wait else self._after
        self._stages += struct.pack("4q", function, self._tasks, self._tasks + tasks, self._after) + arguments
        self._owners.append(owners)
        self._tasks += tasks
        self._scratch = max(self._scratch, scratch)

    @cached_property
    def _table(self) -> tuple[int, np.ndarray]:
        table = np.frombuffer(self._stages, np.int64)  # which also keeps the bytes from moving
        return table.ctypes.data, table

    def run(self) -> None:
        if self._tasks:
            pool.run(self._table[0], self._tasks, self._scratch)


current_program: ContextVar[Program] = ContextVar("program")


@contextmanager
def program() -> Iterator[Program]:
    """Queue the kernels called inside, and run them at the end. Inside another program, join that one."""
    if (outer := current_program.get(None)) is not None:
        yield outer
        return
    queued = Program()
    token = current_program.set(queued)
    try:
        yield queued
    finally:
        current_program.reset(token)
    queued.run()
