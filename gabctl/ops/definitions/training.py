"""Adding up gradients and applying them.

These take trees of arrays and return the new ones. The CPU kernels update in place and return the same trees, so a
caller must go on with what is returned, and must give every weight, gradient and moment a buffer of its own.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import mlx.core as mx

from gabctl.ops.arguments import AdamWStep, Scalar, Tree
from gabctl.ops.backend import limit_buffer_cache, operation
from gabctl.ops.weights import Weight

type Objective = Callable[..., tuple[mx.array, Tree]]

_SMALL = 2**19  # elements
_ROW = 1024  # one long float32 sum would lose its small terms
_IDLE = 1, 1, 1, 0, 1  # AdamW's coefficients after the first, for an update that changes nothing


@operation
def accumulator(objective: Objective) -> Callable[..., tuple[Tree, Tree]]:
    """From `objective(weights, *inputs) -> (loss, report)`, make `add(weights, gradients, *inputs)`.

    `add` returns the report, and the gradients with the loss's added. The inputs are arrays or None, and each new shape
    compiles again. The objective may only hand its weights to the operations; whatever else it uses is frozen.
    """

    @mx.compile
    def add(weights: Mapping[str, Weight], gradients: Tree, *inputs: Any) -> tuple[Tree, Tree]:
        (_, report), new = mx.value_and_grad(objective)(weights, *inputs)
        return report, new | {name: gradient + new[name] for name, gradient in gradients.items()}

    def add_now(weights: Tree, gradients: Tree, *inputs: Any) -> tuple[Tree, Tree]:
        limit_buffer_cache(1)  # steps repeat their shapes, so they reuse all that is kept
        result = add(weights, {name: g for name, g in gradients.items() if g is not _zero(g.shape)}, *inputs)
        gradients.clear()  # so that the new gradients can take over their buffers
        mx.async_eval(result)  # or every micro-batch's activations would be held at once
        return result

    return add_now


@operation
def squared_norm(tree: Tree) -> Scalar:
    """Large arrays go row by row as dot products, which store no squares. Small ones, like adapters, go together."""
    rows = [array.reshape(-1, 1, array.shape[-1]) for array in tree.values() if array.size > _SMALL]
    squares = [(row @ row.swapaxes(1, 2)).flatten() for row in rows]
    if small := [array.flatten() for array in tree.values() if array.size <= _SMALL]:
        filler = mx.zeros(-sum(array.size for array in small) % _ROW)
        squares.append(mx.concatenate([*small, filler]).reshape(-1, _ROW).square().sum(axis=1))
    return mx.concatenate(squares).sum()


def clipping(gradients: Tree, loss: Scalar, limit: float) -> tuple[Scalar, Scalar]:
    """The gradients' norm, and the factor that brings it within `limit`, unless that is 0.

    The factor is NaN if the norm or the loss is not finite. A GPU is not waited for, so there both are arrays.
    """
    squared = squared_norm(gradients)
    if isinstance(squared, float):
        norm = math.sqrt(squared)
        return norm, math.nan if not math.isfinite(norm + float(loss)) else limit / norm if 0 < limit < norm else 1.0
    root = squared.sqrt()
    factor = mx.where(mx.isfinite(root + loss), mx.minimum(limit / root, 1) if limit else 1, mx.nan)
    mx.async_eval(root, factor)  # on their own, so that reading them does not wait for the update
    return root, factor


@cache
def _zero(shape: tuple[int, ...]) -> mx.array:
    return mx.broadcast_to(mx.array(0.0), shape)


def cleared(tree: Tree) -> Tree:
    """Zeros of the same shapes that take no memory, and that the next micro-batch replaces without reading them."""
    return {name: _zero(array.shape) for name, array in tree.items()}


@mx.compile
def _adamw(
    weight: mx.array, gradient: mx.array, first: mx.array, second: mx.array, *coefficients: mx.array
) -> tuple[mx.array, mx.array, mx.array]:
    scale, beta1, beta2, decay, size, epsilon = coefficients
    gradient = mx.where(mx.isnan(scale), 0, gradient * scale)
    first = beta1 * first + (1 - beta1) * gradient
    second = beta2 * second + (1 - beta2) * gradient.square()
    return weight * decay - size * first / (second.sqrt() + epsilon), first, second


@operation
def adamw(weights: Tree, gradients: Tree, first: Tree, second: Tree, step: AdamWStep) -> tuple[Tree, Tree, Tree, Tree]:
    """The weights and both moments after one update, with the gradients back at zero; in the order of the arguments."""
    scale, *others = map(mx.array, step.coefficients())  # as arrays, so that nothing compiles again
    coefficients = scale, *(mx.where(mx.isnan(scale), idle, value) for idle, value in zip(_IDLE, others, strict=True))
    updated = {
        name: _adamw(weights[name], gradients[name], first[name], second[name], *coefficients) for name in weights
    }
    weights, first, second = ({name: new[index] for name, new in updated.items()} for index in range(3))
    return weights, cleared(weights), first, second
