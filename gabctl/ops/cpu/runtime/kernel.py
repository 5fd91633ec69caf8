"""Declaring kernels, and binding their arguments by name.

A parameter is annotated as int, float, one of the types in `simd.pointers`, or a NamedTuple of those. Binding flattens
the arguments into machine words when a kernel is queued, so a program that is replayed pays nothing for it.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, get_args

import numba
import numpy as np
from numba import types

from gabctl import jit, threads
from gabctl.ops.cpu.runtime.program import Arguments, current_program
from gabctl.ops.cpu.simd.pointers import ArrayType, Bytes


class Task(NamedTuple):
    """A kernel's first parameter: which piece of the work this call does."""

    number: int
    out_of: int
    scratch: Bytes  # this thread's own memory, of the size that the caller asked for


@jit.inlined
def share(task: Task, count: int) -> range:
    """This task's even share of `range(count)`."""
    return range(count * task.number // task.out_of, count * (task.number + 1) // task.out_of)


@jit.inlined
def ceil_div(size: int, each: int) -> int:
    return (size + each - 1) // each


def row_tasks(array: np.ndarray) -> int:
    """How many tasks share elementwise work on an array's rows: each worth handing over, and every thread busy."""
    return min(ceil_div(array.size, 8192), len(array), 8 * threads.count())


def _numba_type(annotation: Any, dtypes: Iterator[np.dtype]) -> Any:
    if annotation in (int, float):
        return types.int64 if annotation is int else types.float64
    if isinstance(annotation, type):
        members = [_numba_type(member, dtypes) for member in annotation.__annotations__.values()]
        return types.BaseTuple.from_types(members, annotation)
    memory = get_args(annotation)[1]
    return (ArrayType if memory.is_array else types.CPointer)(numba.from_dtype(memory.dtype or next(dtypes)))


def _bind(name: str, annotation: Any, value: Any, bound: Arguments) -> None:
    if annotation is int:
        bound.words.append(value)
    elif annotation is float:
        bound.doubles.append(value)
    elif isinstance(annotation, type):  # any object with the NamedTuple's fields will do
        for field, member in annotation.__annotations__.items():
            _bind(field, member, getattr(value, field), bound)
    else:
        dtype, is_array, checked = annotation.__metadata__[0]
        if dtype is None:
            bound.dtypes.append(bound.dtypes[-1] if value is None else value.dtype)
        elif checked and value is not None and value.dtype != dtype:
            raise TypeError(f"a kernel's `{name}` must be {dtype.__name__}, not {value.dtype}")
        bound.words.append(0 if value is None else value.ctypes.data)
        if is_array:
            rows, columns = (0, 0) if value is None else value.shape
            bound.words += rows, columns, rows and value.strides[0] // value.itemsize


class Routine:
    """A compiled function that other compiled code calls by address. Its annotations are its signature."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.dispatcher = jit.compiled(function, no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)
        self._parameters = [(name, kind) for name, kind in function.__annotations__.items() if name != "return"]
        self._addresses: dict[tuple[np.dtype, ...], int] = {}

    def address(self, *dtypes: np.dtype) -> int:
        """Compile or load it. `dtypes` are those of its `Floats` and `FloatArray` parameters."""
        if dtypes not in self._addresses:
            unused = iter(dtypes)
            signature = tuple(_numba_type(annotation, unused) for _, annotation in self._parameters)
            self._addresses[dtypes] = jit.entry_point(self.dispatcher, signature)
        return self._addresses[dtypes]


class Kernel(Routine):
    """A routine `(task, ...)`. Its tasks write to separate memory, so they may run at once and in any order."""

    def __call__(self, tasks: int, *, scratch: int = 0, wait: bool = True, **arguments: Any) -> None:
        """Queue it in the current program. Without `wait` it may overlap the kernel before it."""
        if len(arguments) != len(self._parameters) - 1:
            raise TypeError(f"{self.dispatcher.__name__} takes {[name for name, _ in self._parameters[1:]]}")
        bound = Arguments(arguments)
        for name, annotation in self._parameters[1:]:
            _bind(name, annotation, arguments[name], bound)
        current_program.get().add(self.address(*bound.dtypes), tasks, bound, scratch, wait)
