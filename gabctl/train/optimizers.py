"""Turning gradients into new weights."""

from collections.abc import Mapping
from typing import Protocol

from gabctl import ops
from gabctl.train.settings import OptimizerSettings

Shapes = Mapping[str, tuple[int, ...]]


def zeros(shapes: Shapes) -> ops.Tree:
    return {name: ops.zeros(shape) for name, shape in shapes.items()}


class Optimizer(Protocol):
    """It holds no arrays itself. Its state is named float32 trees that start at zero, which checkpoints store."""

    def state_shapes(self, weights: Shapes) -> dict[str, Shapes]: ...

    def update(
        self, weights: ops.Tree, totals: ops.Tree, state: dict[str, ops.Tree], step: ops.AdamWStep
    ) -> tuple[ops.Tree, ops.Tree, dict[str, ops.Tree]]:
        """The new weights, the totals back at zero, and the new state. Any of them may be changed in place."""


class AdamW:
    def state_shapes(self, weights: Shapes) -> dict[str, Shapes]:
        return {"first": weights, "second": weights}

    def update(
        self, weights: ops.Tree, totals: ops.Tree, state: dict[str, ops.Tree], step: ops.AdamWStep
    ) -> tuple[ops.Tree, ops.Tree, dict[str, ops.Tree]]:
        weights, totals, first, second = ops.adamw(weights, totals, state["first"], state["second"], step)
        return weights, totals, {"first": first, "second": second}


def make_optimizer(settings: OptimizerSettings) -> Optimizer:
    return {"adamw": AdamW}[settings.name]()
