"""Declaring kernels, and binding their arguments by name.

A parameter is annotated as int, float, one of the types in `simd.pointers`, or a NamedTuple of those. Binding flattens
the arguments into machine words when a kernel is queued, so a program that is replayed pays nothing for it.
"""

from collections.abc import Callable, Iterator
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple, get_args

import numba
import numpy as np
from numba import types

from gabctl import jit, threads
from gabctl.ops.cpu.runtime import pool
from gabctl.ops.cpu.runtime.program import current_program
from gabctl.ops.cpu.simd.pointers import ArrayType, Bytes, Memory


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
    memory = get_args(annotation.__value__)[1]
    return (ArrayType if memory.is_array else types.CPointer)(numba.from_dtype(memory.dtype or next(dtypes)))


def _leaves(path: str, annotation: Any) -> list[tuple[str, Any]]:
    """A parameter's members by dotted path, one for each value that the machine passes.

    Each comes with int, float or its `Memory`. An array is followed by three Nones: for its rows, columns and stride.
    """
    if annotation in (int, float):
        return [(path, annotation)]
    if isinstance(annotation, type):
        return [leaf for name, kind in annotation.__annotations__.items() for leaf in _leaves(f"{path}.{name}", kind)]
    memory = get_args(annotation.__value__)[1]
    return [(path, memory)] + [(path, None)] * (3 * memory.is_array)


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

    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(function)
        leaves = [leaf for parameter in self._parameters[1:] for leaf in _leaves(*parameter)]
        leaves.sort(key=lambda leaf: leaf[1] is float)  # a stage holds the integers and addresses first
        doubles = sum(kind is float for _, kind in leaves)
        self._values = attrgetter(*(path for path, _ in leaves))  # so any object with a NamedTuple's fields will do
        self._memories = [(i, path, *kind) for i, (path, kind) in enumerate(leaves) if isinstance(kind, Memory)]
        self._format = pool.argument_format(len(leaves) - doubles, doubles)

    def __call__(self, tasks: int, *, scratch: int = 0, wait: bool = True, **arguments: Any) -> None:
        """Queue it in the current program. Without `wait` it may overlap the kernel before it."""
        if len(arguments) != len(self._parameters) - 1:
            raise TypeError(f"{self.dispatcher.__name__} takes {[name for name, _ in self._parameters[1:]]}")
        values, dtypes = list(self._values(SimpleNamespace(**arguments))), list[np.dtype]()
        for index, path, dtype, is_array, checked in self._memories:
            array = values[index]
            if dtype is None:  # None stands for an array of the same type as the one before
                dtypes.append(dtypes[-1] if array is None else array.dtype)
            elif checked and array is not None and array.dtype != dtype:
                raise TypeError(f"{self.dispatcher.__name__} takes `{path}` as {dtype.__name__}, not {array.dtype}")
            values[index] = 0 if array is None else array.ctypes.data
            if is_array:
                shape = (0, 0, 0) if array is None else (*array.shape, array.strides[0] // array.itemsize)
                values[index + 1], values[index + 2], values[index + 3] = shape
        current_program.get().add(self.address(*dtypes), tasks, self._format.pack(*values), arguments, scratch, wait)
