"""Running an operation's kernels: plainly, under MLX's automatic differentiation, or in a recorded decode step.

MLX carries the activations' gradients from one operation to the next. A weight's gradient never enters MLX: the
kernels add it straight into the sum over micro-batches, which saves a second copy of the model.
"""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import mlx.core as mx
import numpy as np

from gabctl.errors import InputError
from gabctl.ops.cpu.runtime.arena import Arena
from gabctl.ops.cpu.runtime.buffers import Workspace, reusing
from gabctl.ops.cpu.runtime.program import program

# Takes the gradient of each output; returns that of each input.
type Backward = Callable[..., Sequence[mx.array]]
type Forward = Callable[..., tuple[Sequence[mx.array], Backward]]

_SMALL = 1 << 16  # up to this many values, copying unset memory into MLX is quicker than asking its thread for some


@dataclass
class Trace:
    """A pass whose gradients are being taken."""

    anchor: mx.array  # a traced scalar. Every operation depends on it, so MLX visits them all on the way back
    arena: Arena
    # Outputs by identity, with their memory. Asking MLX for it would be a round trip to its thread.
    known: dict[int, tuple[mx.array, np.ndarray]] = field(default_factory=dict)
    unconfirmed: int = 0  # losses whose gradients were added in the forward pass, and that MLX has not come back to
    first: bool = False  # an objective's first pass, in which `known` is checked against MLX


@dataclass
class Recorder:
    """A decode step that is being recorded."""

    # The arrays that a replay fills again, by address. Holding them keeps MLX from computing in their memory.
    arrays: dict[int, mx.array]
    id_limit: int = 2**31  # the rows of the smallest table that the ids index
    workspace: Workspace = field(default_factory=dict)


trace: ContextVar[Trace | None] = ContextVar("trace", default=None)
recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)
# Results that no gradient can be asked through, by identity. They need no node, whose evaluation is a round trip.
_plain = WeakValueDictionary[int, mx.array]()


def training() -> bool:
    return trace.get() is not None


def decoding() -> bool:
    """In a decode step a token's results must be the same bits whatever other tokens share the step."""
    return recorder.get() is not None


def new_output(*shape: int) -> tuple[mx.array, np.ndarray]:
    """A float32 array for a kernel to fill, and its memory."""
    if current := trace.get():
        array = current.arena.take(shape)
    else:
        array = mx.array(np.empty(shape, np.float32)) if math.prod(shape) <= _SMALL else mx.empty(shape)
    memory = np.asarray(array)
    if recorded := recorder.get():
        recorded.arrays[memory.ctypes.data] = copy(array)
    return array, memory


def memory_of(array: mx.array) -> np.ndarray:
    """An operation's input, for kernels to read."""
    current = trace.get()
    if current and id(array) in current.known:
        memory = current.known[id(array)][1]
        if current.first and np.asarray(array).ctypes.data != memory.ctypes.data:
            raise RuntimeError("an operation's result was changed in place. Write `h = h + x`, not `h += x`")
        return memory
    memory = np.ascontiguousarray(array)
    if (recorded := recorder.get()) and memory.ctypes.data not in recorded.arrays:
        raise RuntimeError("a decode step may use only the results of operations: a replay would skip other arithmetic")
    return memory


def checked_ids(ids: mx.array, limit: int) -> np.ndarray:
    """The kernels check no bounds, and an id from a damaged file must not make them write outside a table."""
    values = memory_of(ids).astype(np.int32, copy=False)
    if recorded := recorder.get():
        recorded.id_limit = min(recorded.id_limit, limit)
    if (highest := values.max(initial=0)) >= limit:
        raise InputError(f"token id {highest:,} is outside the model's {limit:,} ids. The data may be damaged.")
    return values


def attach(forward: Forward, *inputs: mx.array) -> Sequence[mx.array]:
    """Run `forward` on the inputs' memory, as one program and one node of MLX's graph.

    `forward` queues kernels, and returns its outputs and the function that queues the backward pass.
    """
    current, recorded = trace.get(), recorder.get()
    with program(), reusing(recorded.workspace if recorded else None):
        outputs, backward = forward(*map(memory_of, inputs))
    if current is None and all(id(array) in _plain for array in inputs):
        _plain.update((id(array), array) for array in outputs)
        return outputs
    pending = [backward] if current else []
    node: Any = mx.custom_function(lambda *_: tuple(outputs))

    @node.vjp
    def _(primals: Any, cotangents: Sequence[mx.array], _: Any) -> tuple[Any, ...]:
        if current is None:
            raise RuntimeError("the CPU kernels give gradients only through ops.accumulator")
        with program():
            gradients = pending.pop()(*cotangents)  # popping frees what the forward pass saved
        return (*gradients, current.anchor)

    if current is None:
        return node(*inputs)
    traced = node(*inputs, current.anchor)
    current.known |= {id(array): (array, np.asarray(output)) for array, output in zip(traced, outputs, strict=True)}
    return traced
