"""Adding up gradients and applying them, in place."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from gabctl.ops.arguments import AdamWStep, Tree
from gabctl.ops.cpu.matmul.matrix import Trained
from gabctl.ops.cpu.runtime.arena import Arena
from gabctl.ops.cpu.runtime.autodiff import Trace, trace
from gabctl.ops.cpu.runtime.kernel import Kernel, Task, ceil_div
from gabctl.ops.cpu.runtime.program import program
from gabctl.ops.cpu.simd.pointers import F32
from gabctl.ops.cpu.simd.processor import LANES
from gabctl.ops.cpu.simd.vector import lane_sum, load, splat, sqrt, store
from gabctl.ops.definitions.training import Objective

_EACH = 1 << 16  # elements in a task: fixed, so that sums come out the same for any number of threads


def writable(tree: Tree) -> dict[str, np.ndarray]:
    mx.eval(tree)
    views = {name: np.asarray(array) for name, array in tree.items()}
    if wrong := [name for name, view in views.items() if not view.flags.c_contiguous or view.dtype != np.float32]:
        raise ValueError(f"{wrong[0]} must be a float32 array with a buffer of its own")
    return views


def accumulator(objective: Objective) -> Callable[..., tuple[Tree, Tree]]:
    arena, passes = Arena(), itertools.count()

    def add(weights: Tree, gradients: Tree, *inputs: Any) -> tuple[Tree, Tree]:
        values, sums = writable(weights), writable(gradients)
        trained = {name: Trained(values[name], sums[name]) for name in weights}

        current = Trace(mx.array(0.0), arena, first=next(passes) == 0)

        def traced(anchor: mx.array) -> tuple[mx.array, Tree]:
            current.anchor = anchor
            trace.set(current)
            return objective(trained, *inputs)

        try:
            (_, report), _ = mx.value_and_grad(traced)(current.anchor)
        finally:
            trace.set(None)
            arena.restart()
        if current.unconfirmed:
            raise RuntimeError(
                "`cross_entropy` must be a term of the loss. To score without a gradient, use `logprobs`"
            )
        mx.eval(report)
        return {name: mx.array(np.asarray(value)) for name, value in report.items()}, gradients  # clear of the arena

    return add


@Kernel
def _squares(task: Task, values: F32, size: int, out: F32) -> None:
    total, end = splat(0), min((task.number + 1) * _EACH, size)
    for index in range(task.number * _EACH, end, LANES):
        value = load(values, index, end)
        total += value * value
    out[task.number] = lane_sum(total)


def squared_norm(tree: Tree) -> float:
    sums = []
    with program():
        for values in writable(tree).values():
            sums.append(np.empty(ceil_div(values.size, _EACH), np.float32))
            _squares(len(sums[-1]), values=values, size=values.size, out=sums[-1], wait=False)
    return float(np.concatenate(sums).sum(dtype=np.float64))


class _Coefficients(NamedTuple):
    """As `AdamWStep.coefficients` gives them."""

    scale: float
    beta1: float
    beta2: float
    decay: float
    size: float
    epsilon: float


@Kernel
def _adamw(task: Task, weight: F32, gradient: F32, first: F32, second: F32, count: int, step: _Coefficients) -> None:
    """Clipping, both moments, the update and clearing the gradient, in one pass over memory."""
    end = min((task.number + 1) * _EACH, count)
    for index in range(task.number * _EACH, end, LANES):
        clipped = load(gradient, index, end) * step.scale
        mean = load(first, index, end) * step.beta1 + clipped * (1 - step.beta1)
        square = load(second, index, end) * step.beta2 + clipped * clipped * (1 - step.beta2)
        change = mean * step.size / (sqrt(square) + step.epsilon)
        store(load(weight, index, end) * step.decay - change, weight, index, end)
        store(mean, first, index, end)
        store(square, second, index, end)
        store(0, gradient, index, end)


def adamw(weights: Tree, gradients: Tree, first: Tree, second: Tree, step: AdamWStep) -> tuple[Tree, Tree, Tree, Tree]:
    trees, factors = (
        [writable(tree) for tree in (weights, gradients, first, second)],
        _Coefficients(*step.coefficients()),
    )
    with program():
        for name in weights:
            w, g, m, v = (tree[name] for tree in trees)
            tasks = ceil_div(w.size, _EACH)
            _adamw(tasks, weight=w, gradient=g, first=m, second=v, count=w.size, step=factors, wait=False)
    return weights, gradients, first, second
