"""Attaching kernels to MLX's automatic differentiation.

MLX carries the activations' gradients from one operation to the next. A weight's gradient never enters MLX: the
kernels add it straight into the weight's total, which saves a second copy of the model for every micro-batch.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import mlx.core as mx
import numpy as np

from gabctl.ops.cpu.launch import program

# Takes the gradient of each output; returns that of each input, or None for an input that has none.
Backward: TypeAlias = Callable[..., Sequence[mx.array | None]]
Forward: TypeAlias = Callable[..., tuple[Sequence[mx.array], Backward]]

# While gradients are taken: a traced scalar. Every operation depends on it, so MLX visits them all on the way back.
anchor: ContextVar[mx.array | None] = ContextVar("anchor", default=None)


def training() -> bool:
    return anchor.get() is not None


def fresh(*shape: int) -> tuple[mx.array, np.ndarray]:
    """A float32 array for a kernel to fill, and its memory."""
    array = mx.empty(shape)
    return array, np.asarray(array)


def memory(array: mx.array) -> np.ndarray:
    return np.ascontiguousarray(array)


def attach(forward: Forward, *inputs: mx.array) -> Sequence[mx.array]:
    """Run `forward` on the inputs' memory, as one program and one node of MLX's graph."""
    tracer = anchor.get()
    pending: list[Backward] = []

    def run(*arrays: mx.array) -> tuple[mx.array, ...]:
        with program():
            outputs, backward = forward(*map(memory, arrays[: len(inputs)]))
        if tracer is not None:
            pending.append(backward)
        return tuple(outputs)

    node: Any = mx.custom_function(run)

    @node.vjp
    def _(primals: Any, cotangents: Sequence[mx.array], outputs: Any) -> tuple[Any, ...]:
        if not pending:
            raise RuntimeError("the CPU kernels give gradients only through ops.accumulator")
        with program():
            gradients = pending.pop()(*cotangents)  # popping frees what the forward pass saved
        return (*(mx.zeros_like(x) if d is None else d for d, x in zip(gradients, inputs, strict=True)), tracer)

    return node(*inputs) if tracer is None else node(*inputs, tracer)
