"""Declaring kernels, and queueing calls to them as a program for the thread pool."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, get_args

import numba
import numpy as np
from numba import types

from gabctl import jit, threads
from gabctl.ops.cpu import pool

_SCALARS = {int: types.int64, float: types.float64}


class Routine:
    """A compiled function that other compiled code calls by address. Its annotations are its signature."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._dispatcher = jit.compiled(function, no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)
        self._kinds = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
        self._addresses: dict[tuple[np.dtype, ...], int] = {}

    def address(self, *dtypes: np.dtype) -> int:
        """Compile or load it. `dtypes` are those of its `Floats` parameters."""
        if dtypes not in self._addresses:
            open_types = map(numba.from_dtype, dtypes)
            signature = tuple(
                _SCALARS.get(kind) or types.CPointer(get_args(kind)[1] or next(open_types)) for kind in self._kinds
            )
            self._dispatcher.compile(signature)
            result = self._dispatcher.overloads[signature]
            self._addresses[dtypes] = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
        return self._addresses[dtypes]


class Kernel(Routine):
    """A routine `(part, scratch, ...)` that does one part of a job. Parts write to separate places, in any order."""

    @cached_property
    def _elements(self) -> list[Any]:
        """For each of the caller's arguments: int, float, the dtype that it points to, or None for either float."""
        elements = (kind if kind in _SCALARS else get_args(kind)[1] for kind in self._kinds[2:])
        return [np.dtype(element.name) if isinstance(element, types.Type) else element for element in elements]

    def __call__(self, parts: int, *arguments: Any, scratch: int = 0, wait: bool = True) -> None:
        """Queue it. Arrays, or None, stand for pointers. Without `wait` it may overlap the stage before it."""
        words, doubles, dtypes = [], [], []
        for element, argument in zip(self._elements, arguments, strict=True):
            if element is float:
                doubles.append(argument)
            elif element is int:
                words.append(argument)
            elif argument is None:
                words.append(0)
            else:
                if element is None:
                    dtypes.append(argument.dtype)
                elif argument.dtype != element:
                    raise TypeError(f"{self._dispatcher.__name__} takes {element}, not {argument.dtype}")
                words.append(argument.ctypes.data)
        _current.get().add(self.address(*dtypes), parts, words, doubles, arguments, scratch, wait)


class Program:
    """Stages that run together, and can run again on whatever their buffers then hold."""

    def __init__(self) -> None:
        self.stages: list[tuple[list[int], list[float]]] = []
        self.held: list[Any] = []
        self.parts = self.after = self.scratch = 0

    def add(
        self, function: int, parts: int, words: list[int], doubles: list[float], held: Any, scratch: int, wait: bool
    ) -> None:
        self.after = self.parts if wait else self.after
        self.stages.append(([function, self.parts, self.parts + parts, self.after, *words], doubles))
        self.parts += parts
        self.scratch = max(self.scratch, scratch)
        self.held.append(held)

    @cached_property
    def _address(self) -> int:
        table = np.zeros((len(self.stages), pool.STAGE), np.int64)
        integers, floats = table[:, : -pool.DOUBLES], table[:, -pool.DOUBLES :].view(np.float64)
        for row, (words, doubles) in enumerate(self.stages):
            integers[row, : len(words)] = words
            floats[row, : len(doubles)] = doubles
        self.held.append(table)
        return table.ctypes.data

    def run(self) -> None:
        if self.parts:
            pool.run(self._address, self.parts, self.scratch)


_current: ContextVar[Program] = ContextVar("program")


@contextmanager
def program() -> Iterator[Program]:
    """Queue the kernels called inside, and run them at the end. Inside another program, join that one."""
    if (outer := _current.get(None)) is not None:
        yield outer
        return
    queued = Program()
    token = _current.set(queued)
    try:
        yield queued
    finally:
        _current.reset(token)
    queued.run()


def hold(*owners: Any) -> None:
    """Keep alive, as long as the program, memory that its kernels reach through a table of addresses."""
    _current.get().held.append(owners)


def pieces(size: int, each: int) -> int:
    return -(-size // each)


def rows_per_part(rows: int, columns: int) -> int:
    """For elementwise work: enough to be worth handing to a thread, and few enough to keep all threads busy."""
    return max(pieces(8192, columns), pieces(rows, 8 * threads.count()))
