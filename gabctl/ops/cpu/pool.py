"""The threads that run kernels.

A program is a list of stages, each a kernel and a number of parts. Threads take parts in order from one counter, and
before running one they wait for the parts of earlier stages. No thread ever waits for a part that nobody has taken,
so a late or descheduled thread slows a program but cannot block it. Between stages nothing returns to Python and
nothing sleeps, which a decode step of 150 stages in 3 ms needs and OpenMP's or Numba's own pools do not promise.
"""

import os
import threading
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from gabctl import jit, threads
from gabctl.ops.cpu.buffers import empty
from gabctl.ops.cpu.primitives import I64, INT32, INT64, Code, call_address, pointer, primitive

# A stage is one row of int64: these fields, then a kernel's integers and pointers, then its floats.
FUNCTION, FIRST, END, AFTER, HEADER = range(5)
WORDS, DOUBLES = 26, 6
STAGE = HEADER + WORDS + DOUBLES

# What the threads share. Counters only grow, from one program to the next, and each has its own cache line.
_TAKEN, _DONE, _ASLEEP, _LIMIT = 0, 16, 32, 48
_BASE, _PROGRAM, _SCRATCH, _SCRATCH_SIZE = range(_LIMIT + 1, _LIMIT + 5)
_SPINS = 2000  # checks before a waiting thread starts offering its core to others
_PATIENCE = 2000  # offers before an idle thread sleeps: about a millisecond


@primitive(types.int64)
def _see(code: Code, place: Any) -> Any:
    return code.load_atomic(place, "acquire", 8)


@primitive(types.int64)
def _increase(code: Code, place: Any, amount: Any) -> Any:
    return code.atomic_rmw("add", place, amount, "acq_rel")


@primitive(types.boolean)
def _take(code: Code, place: Any, ticket: Any) -> Any:
    return code.extract_value(code.cmpxchg(place, ticket, code.add(ticket, INT64(1)), "acq_rel", "acquire"), 1)


@primitive()
def _yield_core(code: Code) -> None:
    code.llvm("sched_yield", INT32)


@primitive(types.int64)
def _pipe(code: Code, name: Any, descriptor: Any, place: Any, count: Any) -> Any:
    return code.llvm(code.kinds[0].literal_value, INT64, code.trunc(descriptor, INT32), place, count)


@primitive()
def _run_part(code: Code, stage: Any, part: Any, scratch: Any) -> None:
    """Every kernel is called with all of a stage's slots; the C calling conventions let it ignore the extra ones."""
    words = [code.load(code.at(stage, HEADER + slot)) for slot in range(WORDS)]
    doubles = [code.get(code.at(stage, HEADER + WORDS + slot), ir.DoubleType()) for slot in range(DOUBLES)]
    call_address(code, code.load(code.at(stage, FUNCTION)), [part, scratch, *words, *doubles])


@jit.compiled(no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _wait(shared: I64, done: int) -> None:
    spins = 0
    while _see(shared + _DONE) < done:
        spins += 1
        if spins > _SPINS:
            _yield_core()


@jit.compiled(no_cfunc_wrapper=True)
def _work(state: int, thread: int, pipe: int, parts: int) -> None:
    """Thread 0 opens a program of `parts` and returns when it is done. The others serve until the pipe is closed."""
    shared = pointer(state, np.int64)
    if thread == 0:
        _increase(shared + _LIMIT, parts)
        asleep = _see(shared + _ASLEEP)
        if asleep:
            _increase(shared + _ASLEEP, -asleep)
            _pipe("write", pipe, pointer(shared[_SCRATCH], np.int64), asleep)
    base, stage, idle = -1, shared, 0
    while True:
        ticket = _see(shared + _TAKEN)
        if ticket < _see(shared + _LIMIT):
            if _take(shared + _TAKEN, ticket):
                if base != shared[_BASE]:
                    base, stage = shared[_BASE], pointer(shared[_PROGRAM], np.int64)
                while ticket - base >= stage[END]:
                    stage += STAGE
                _wait(shared, base + stage[AFTER])
                _run_part(stage, ticket - base - stage[FIRST], shared[_SCRATCH] + thread * shared[_SCRATCH_SIZE])
                _increase(shared + _DONE, 1)
                idle = 0
        elif thread == 0:
            _wait(shared, shared[_LIMIT])
            return
        elif idle < _PATIENCE:
            idle += 1
            _yield_core()
        else:
            idle = 0
            _increase(shared + _ASLEEP, 1)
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

    def run(self, stages: int, parts: int, scratch: int) -> None:
        if scratch > self.scratch.shape[1]:
            self.scratch = empty(self.size, scratch, np.uint8)
            self.state[_SCRATCH], self.state[_SCRATCH_SIZE] = self.scratch.ctypes.data, self.scratch.strides[0]
        self.state[_BASE], self.state[_PROGRAM] = self.state[_LIMIT], stages
        _work(self.state_address, 0, self.wake, parts)

    def close(self) -> None:
        os.close(self.wake)
        for worker in self.workers:
            worker.join()
        os.close(self.sleep)


_pool: _Pool | None = None
_lock = threading.Lock()


def run(stages: int, parts: int, scratch: int) -> None:
    """Run the program at the address `stages`, giving each thread `scratch` bytes of its own."""
    global _pool
    with _lock:
        size = threads.count()
        if _pool is not None and _pool.size != size:
            _pool.close()
            _pool = None
        _pool = _pool or _Pool(size)
        _pool.run(stages, parts, max(scratch, 4096))
