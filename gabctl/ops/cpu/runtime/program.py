"""Queueing kernels as a program, which the thread pool runs without returning to Python."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gabctl.ops.cpu.runtime import pool


@dataclass
class Arguments:
    """A kernel's arguments as the machine passes them."""

    owners: Any  # the Python objects, which keep the memory alive
    words: list[int] = field(default_factory=list)  # integers and addresses
    doubles: list[float] = field(default_factory=list)
    dtypes: list[np.dtype] = field(default_factory=list)  # of the parameters that take either float32 or bf16


class Program:
    """Stages that run together, and can run again on whatever their buffers then hold."""

    def __init__(self) -> None:
        self._stages: list[tuple[list[int], Arguments]] = []
        self._tasks = self._after = self._scratch = 0

    def add(self, function: int, tasks: int, arguments: Arguments, scratch: int, wait: bool) -> None:
        self._after = self._tasks if wait else self._after
        self._stages.append(([function, self._tasks, self._tasks + tasks, self._after], arguments))
        self._tasks += tasks
        self._scratch = max(self._scratch, scratch)

    @cached_property
    def _table(self) -> np.ndarray:
        table = np.zeros((len(self._stages), pool.STAGE), np.int64)
        integers, floats = table[:, : -pool.DOUBLES], table[:, -pool.DOUBLES :].view(np.float64)
        for row, (header, arguments) in enumerate(self._stages):
            integers[row, : pool.HEADER + len(arguments.words)] = header + arguments.words
            floats[row, : len(arguments.doubles)] = arguments.doubles
        return table

    def run(self) -> None:
        if self._tasks:
            pool.run(self._table.ctypes.data, self._tasks, self._scratch)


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
