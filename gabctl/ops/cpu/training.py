"""Adding up gradients and applying them, in place."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from gabctl.ops.arguments import AdamWStep, Tree
from gabctl.ops.cpu.arrays import Arena
from gabctl.ops.cpu.autodiff import Trace, trace
from gabctl.ops.cpu.launch import Kernel, pieces, program
from gabctl.ops.cpu.matrix import Trained
from gabctl.ops.cpu.primitives import F32, Bytes
from gabctl.ops.cpu.processor import LANES
from gabctl.ops.cpu.vector import lane_sum, load, splat, sqrt, store
from gabctl.ops.definitions.training import Objective

_EACH = 1 << 16  # elements in a part: fixed, so that sums come out the same for any number of threads


def writable(tree: Tree) -> dict[str, np.ndarray]:
    mx.eval(tree)
    views = {name: np.asarray(array) for name, array in tree.items()}
    if wrong := [name for name, view in views.items() if not view.flags.c_contiguous or view.dtype != np.float32]:
        raise ValueError(f"{wrong[0]} must be a float32 array with a buffer of its own")
    return views


def accumulator(objective: Objective) -> Callable[..., tuple[Tree, Tree]]:
    arena = Arena()

    def add(weights: Tree, totals: Tree, *inputs: Any) -> tuple[Tree, Tree]:
        values, sums = writable(weights), writable(totals)
        trained = {name: Trained(values[name], sums[name]) for name in weights}

        current = Trace(mx.array(0.0), arena)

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
        return {name: mx.array(np.asarray(value)) for name, value in report.items()}, totals  # clear of the arena

    return add


@Kernel
def _squares(part: int, scratch: Bytes, values: F32, size: int, out: F32) -> None:
    total, end = splat(0), min((part + 1) * _EACH, size)
    for index in range(part * _EACH, end, LANES):
        value = load(values, index, end)
        total += value * value
    out[part] = lane_sum(total)


def squared_norm(tree: Tree) -> float:
    sums = []
    with program():
        for values in writable(tree).values():
            sums.append(np.empty(pieces(values.size, _EACH), np.float32))
            _squares(len(sums[-1]), values, values.size, sums[-1], wait=False)
    return float(np.concatenate(sums).sum(dtype=np.float64))


@Kernel
def _adamw(
    part: int, scratch: Bytes, weight: F32, total: F32, first: F32, second: F32, size: int,
    scale: float, beta1: float, beta2: float, decay: float, step: float, epsilon: float,
) -> None:  # fmt: skip
    """Clipping, both moments, the update and clearing the total, in one pass over memory."""
    end = min((part + 1) * _EACH, size)
    for index in range(part * _EACH, end, LANES):
        gradient = load(total, index, end) * scale
        mean = load(first, index, end) * beta1 + gradient * (1 - beta1)
        square = load(second, index, end) * beta2 + gradient * gradient * (1 - beta2)
        store(load(weight, index, end) * decay - mean * step / (sqrt(square) + epsilon), weight, index, end)
        store(mean, first, index, end)
        store(square, second, index, end)
        store(0, total, index, end)


def adamw(weights: Tree, totals: Tree, first: Tree, second: Tree, step: AdamWStep) -> tuple[Tree, Tree, Tree, Tree]:
    trees, coefficients = [writable(tree) for tree in (weights, totals, first, second)], step.coefficients()
    with program():
        for name, weight in trees[0].items():
            _adamw(pieces(weight.size, _EACH), *(tree[name] for tree in trees), weight.size, *coefficients, wait=False)
    return weights, totals, first, second
