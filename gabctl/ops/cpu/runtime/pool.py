"""The threads that run kernels.

A program is a list of stages, each a kernel and a number of tasks. Threads take tasks in order from one counter, and
before running one they wait for the tasks of earlier stages. No thread ever waits for a task that nobody has taken,
so a late or descheduled thread slows a program but cannot block it. Between stages nothing returns to Python and
nothing sleeps, which a decode step of 150 stages in 3 ms needs and OpenMP's or Numba's own pools do not promise.
"""

import os
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from gabctl import jit, threads
from gabctl.ops.cpu.runtime.buffers import empty, reusing
from gabctl.ops.cpu.simd.codegen import INT32, INT64, Code, primitive
from gabctl.ops.cpu.simd.pointers import I64, call_address, pointer

# A stage is one row of int64: its kernel, its tasks as a range of the program's, and the tasks that it waits for;
# then the kernel's integers and pointers, then its floats.
FUNCTION, FIRST, END, AFTER, HEADER = range(5)
WORDS, DOUBLES = 54, 6
STAGE = HEADER + WORDS + DOUBLES

# What the threads share. Counters only grow, from one program to the next, and each has its own cache line.
_TAKEN, _DONE, _ASLEEP, _LIMIT = 0, 16, 32, 48  # tasks taken, tasks done, threads asleep, tasks offered
# The running program: how many have started, the number of its first task and its address; then the scratch memory.
_STARTS, _BASE, _PROGRAM, _SCRATCH, _SCRATCH_SIZE = range(_LIMIT + 1, _LIMIT + 6)
_SPINS = 2000  # checks before a waiting thread starts offering its core to others
_PATIENCE = 2000  # offers before an idle thread sleeps: about a millisecond


def argument_format(words: int, doubles: int) -> struct.Struct:
    """How a stage holds so many integers and floats, after its header."""
    return struct.Struct(f"{words}q{8 * (WORDS - words)}x{doubles}d{8 * (DOUBLES - doubles)}x")


_STAGE_FORMAT = struct.Struct(f"{HEADER}q{8 * (WORDS + DOUBLES)}s")


def write_stage(stages: np.ndarray, index: int, *header_and_arguments: int | bytes) -> None:
    _STAGE_FORMAT.pack_into(stages.data, index * _STAGE_FORMAT.size, *header_and_arguments)


@primitive(types.int64)
def _atomic_load(code: Code, target: Any) -> Any:
    return code.load_atomic(target, "acquire", 8)


@primitive(types.int64)
def _atomic_add(code: Code, target: Any, amount: Any) -> Any:
    return code.atomic_rmw("add", target, amount, "acq_rel")


@primitive(types.boolean)
def _take_ticket(code: Code, target: Any, ticket: Any) -> Any:
    return code.extract_value(code.cmpxchg(target, ticket, code.add(ticket, INT64(1)), "acq_rel", "acquire"), 1)


@primitive()
def _yield_core(code: Code) -> None:
    code.llvm("sched_yield", INT32)


@primitive(types.int64)
def _pipe(code: Code, name: Any, descriptor: Any, target: Any, count: Any) -> Any:
    """C's `read` or `write`. A thread sleeps by reading one byte from a pipe, and any byte wakes it."""
    return code.llvm(code.kinds[0].literal_value, INT64, code.trunc(descriptor, INT32), target, count)


@primitive()
def _run_task(code: Code, stage: Any, task: Any, scratch: Any) -> None:
    """Every kernel is called with a whole row of arguments; the C calling conventions let it ignore the extra ones."""
    words = [code.load(code.at(stage, HEADER + slot)) for slot in range(WORDS)]
    doubles = [code.get(code.at(stage, HEADER + WORDS + slot), ir.DoubleType()) for slot in range(DOUBLES)]
    tasks = code.sub(code.load(code.at(stage, END)), code.load(code.at(stage, FIRST)))
    call_address(code, code.load(code.at(stage, FUNCTION)), [task, tasks, scratch, *words, *doubles])


@jit.inlined
def _wait(shared: I64, done: int) -> None:
    spins = 0
    while _atomic_load(shared + _DONE) < done:
        spins += 1
        if spins > _SPINS:
            _yield_core()


@jit.compiled(no_cfunc_wrapper=True, nogil=False)
def _offer(state: int, pipe: int, tasks: int) -> None:
    shared = pointer(state, np.int64)
    _atomic_add(shared + _LIMIT, tasks)
    asleep = _atomic_load(shared + _ASLEEP)
    if asleep:
        _atomic_add(shared + _ASLEEP, -asleep)
        _pipe("write", pipe, pointer(shared[_SCRATCH], np.int64), asleep)


@jit.compiled(no_cfunc_wrapper=True)
def _work(state: int, thread: int, pipe: int) -> None:
    """Thread 0 returns when all that was offered is done. The others serve until the pipe is closed."""
    shared = pointer(state, np.int64)
    starts, base, stage, idle = -1, 0, shared, 0
    while True:
        ticket = _atomic_load(shared + _TAKEN)
        if ticket < _atomic_load(shared + _LIMIT):
            if _take_ticket(shared + _TAKEN, ticket):
                if starts != shared[_STARTS]:
                    starts, base, stage = shared[_STARTS], shared[_BASE], pointer(shared[_PROGRAM], np.int64)
                while ticket - base >= stage[END]:
                    stage += STAGE
                _wait(shared, base + stage[AFTER])
                _run_task(stage, ticket - base - stage[FIRST], shared[_SCRATCH] + thread * shared[_SCRATCH_SIZE])
                _atomic_add(shared + _DONE, 1)
                idle = 0
        elif thread == 0:
            _wait(shared, shared[_LIMIT])
            return
        elif idle < _PATIENCE:
            idle += 1
            _yield_core()
        else:
            idle = 0
            _atomic_add(shared + _ASLEEP, 1)
            if _pipe("read", pipe, shared + (_ASLEEP + 1), 1) == 0:
                return


class Pool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.state = np.zeros(64, np.int64)
        self.state_address = self.state.ctypes.data
        self.scratch = empty(size, 0, np.uint8)
        self.running: object = None  # owns the memory that the offered tasks use
        _offer.compile((types.int64,) * 3)
        _work.compile((types.int64,) * 3)
        self.sleep, self.wake = os.pipe()
        self.workers = [
            threading.Thread(target=_work, args=(self.state_address, thread, self.sleep), daemon=True)
            for thread in range(1, size)
        ]
        for worker in self.workers:
            worker.start()

    def start(self, stages: np.ndarray, done: int, scratch: int) -> None:
        """Turn to a program of which `done` tasks have run, with `scratch` bytes for each thread. All must be idle."""
        if scratch > self.scratch.shape[1] or not self.state[_SCRATCH]:
            with reusing(None):
                self.scratch = empty(self.size, max(scratch, 4096), np.uint8)
            self.state[_SCRATCH], self.state[_SCRATCH_SIZE] = self.scratch.ctypes.data, self.scratch.strides[0]
        self.state[_STARTS] += 1
        self.state[_BASE], self.state[_PROGRAM] = self.state[_LIMIT] - done, stages.ctypes.data

    def offer(self, program: object, tasks: int) -> None:
        """Let the threads take the program's next tasks."""
        self.running = program
        _offer(self.state_address, self.wake, tasks)

    def finish(self) -> None:
        _work(self.state_address, 0, self.sleep)
        self.running = None

    def close(self) -> None:
        os.close(self.wake)
        for worker in self.workers:
            worker.join()
        os.close(self.sleep)


_pool: Pool | None = None
_lock = threading.Lock()


@contextmanager
def claimed() -> Iterator[Pool]:
    """The threads, for one program. They have finished by the end, even after an error."""
    global _pool
    with _lock:
        size = threads.count()
        if _pool is not None and _pool.running is not None:  # Ctrl-C came just before the last `finish`
            _pool.finish()
        if _pool is not None and _pool.size != size:
            _pool.close()
            _pool = None
        _pool = _pool or Pool(size)
        try:
            yield _pool
        finally:
            _pool.finish()
