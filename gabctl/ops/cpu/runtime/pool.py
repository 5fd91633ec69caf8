"""The threads that run kernels.

A program is a list of stages, each a kernel and a number of tasks. Threads take tasks in order from one counter, and
before running one they wait for the tasks of earlier stages. No thread ever waits for a task that nobody has taken,
so a late or descheduled thread slows a program but cannot block it. Between stages nothing returns to Python and
nothing sleeps, which a decode step of 150 stages in 3 ms needs and OpenMP's or Numba's own pools do not promise.
"""

import os
import struct
import threading
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from gabctl import jit, threads
from gabctl.ops.cpu.runtime.buffers import empty
from gabctl.ops.cpu.simd.codegen import INT32, INT64, Code, primitive
from gabctl.ops.cpu.simd.pointers import I64, call_address, pointer

# A stage is one row of int64: its kernel, its tasks as a range of the program's, and the tasks that it waits for;
# then the kernel's integers and pointers, then its floats.
FUNCTION, FIRST, END, AFTER, HEADER = range(5)
WORDS, DOUBLES = 54, 6
STAGE = HEADER + WORDS + DOUBLES

# What the threads share. Counters only grow, from one program to the next, and each has its own cache line.
_TAKEN, _DONE, _ASLEEP, _LIMIT = 0, 16, 32, 48  # tasks taken, tasks done, threads asleep, tasks offered
# The running program: the number of its first task and its address; then the threads' scratch memory.
_BASE, _PROGRAM, _SCRATCH, _SCRATCH_SIZE = range(_LIMIT + 1, _LIMIT + 5)
_SPINS = 2000  # checks before a waiting thread starts offering its core to others
_PATIENCE = 2000  # offers before an idle thread sleeps: about a millisecond


def argument_format(words: int, doubles: int) -> struct.Struct:
    """How a stage holds so many integers and floats, after its header."""
    return struct.Struct(f"{words}q{8 * (WORDS - words)}x{doubles}d{8 * (DOUBLES - doubles)}x")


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


@jit.compiled(no_cfunc_wrapper=True)
def _work(state: int, thread: int, pipe: int, tasks: int) -> None:
    """Thread 0 opens a program of `tasks` and returns when it is done. The others serve until the pipe is closed."""
    shared = pointer(state, np.int64)
    if thread == 0:
        _atomic_add(shared + _LIMIT, tasks)
        asleep = _atomic_load(shared + _ASLEEP)
        if asleep:
            _atomic_add(shared + _ASLEEP, -asleep)
            _pipe("write", pipe, pointer(shared[_SCRATCH], np.int64), asleep)
    base, stage, idle = -1, shared, 0
    while True:
        ticket = _atomic_load(shared + _TAKEN)
        if ticket < _atomic_load(shared + _LIMIT):
            if _take_ticket(shared + _TAKEN, ticket):
                if base != shared[_BASE]:
                    base, stage = shared[_BASE], pointer(shared[_PROGRAM], np.int64)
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


class _Pool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.state = np.zeros(64, np.int64)
        self.state_address = self.state.ctypes.data
        self.scratch = empty(size, 0, np.uint8)
        _work.compile((types.int64,) * 4)
        self.sleep, self.wake = os.pipe()
        self.workers = [
            threading.Thread(target=_work, args=(self.state_address, thread, self.sleep, 0), daemon=True)
            for thread in range(1, size)
        ]
        for worker in self.workers:
            worker.start()

    def run(self, stages: int, tasks: int, scratch: int) -> None:
        if scratch > self.scratch.shape[1]:
            self.scratch = empty(self.size, scratch, np.uint8)
            self.state[_SCRATCH], self.state[_SCRATCH_SIZE] = self.scratch.ctypes.data, self.scratch.strides[0]
        self.state[_BASE], self.state[_PROGRAM] = self.state[_LIMIT], stages
        _work(self.state_address, 0, self.wake, tasks)

    def close(self) -> None:
        os.close(self.wake)
        for worker in self.workers:
            worker.join()
        os.close(self.sleep)


_pool: _Pool | None = None
_lock = threading.Lock()


def run(stages: int, tasks: int, scratch: int) -> None:
    """Run the program at the address `stages`, giving each thread `scratch` bytes of its own."""
    global _pool
    with _lock:
        size = threads.count()
        if _pool is not None and _pool.size != size:
            _pool.close()
            _pool = None
        _pool = _pool or _Pool(size)
        _pool.run(stages, tasks, max(scratch, 4096))
