"""Turning gradients into new weights."""

from collections.abc import Collection
from typing import Protocol

from gabctl import ops
from gabctl.train.parameters import Shapes
from gabctl.train.recipe import Recipe


class Optimizer(Protocol):
    """It holds no arrays itself. Its state is named float32 trees that start at zero, which checkpoints store."""

    def state_shapes(self, weights: Shapes) -> dict[str, Shapes]: ...

    def update(
        self, weights: ops.Tree, gradients: ops.Tree, state: dict[str, ops.Tree], step: ops.AdamWStep
    ) -> tuple[ops.Tree, ops.Tree, dict[str, ops.Tree]]:
        """The new weights, the gradients back at zero, and the new state. Any of them may be changed in place."""


class AdamW:
    def state_shapes(self, weights: Shapes) -> dict[str, Shapes]:
        return {"first": weights, "second": weights}

    def update(
        self, weights: ops.Tree, gradients: ops.Tree, state: dict[str, ops.Tree], step: ops.AdamWStep
    ) -> tuple[ops.Tree, ops.Tree, dict[str, ops.Tree]]:
        weights, gradients, first, second = ops.adamw(weights, gradients, state["first"], state["second"], step)
        return weights, gradients, {"first": first, "second": second}


class Muon:
    """Muon for the matrices of attention and of each expert, or their adapters, and AdamW for the rest.

    Orthogonalising every expert in every step takes about as long as the gradients do, and a momentum changes slowly.
    So stacks of experts take turns, and each moves as far as it would have since its last turn.
    """

    _SIZE = 0.2  # about the root mean square of AdamW's change at a learning rate of 1, so that both take the same one

    def __init__(self, recipe: Recipe) -> None:
        self._settings, self._precision = recipe.optimizer, recipe.train.precision

    def state_shapes(self, weights: Shapes) -> dict[str, Shapes]:
        return {"first": weights, "second": {name: weights[name] for name in weights if "_proj.weight" not in name}}

    def update(
        self, weights: ops.Tree, gradients: ops.Tree, state: dict[str, ops.Tree], step: ops.AdamWStep
    ) -> tuple[ops.Tree, ops.Tree, dict[str, ops.Tree]]:
        trees = weights, gradients, state["first"]

        def parts(names: Collection[str]) -> tuple[ops.Tree, ops.Tree, ops.Tree]:
            some_weights, some_gradients, some_first = ({name: tree[name] for name in names} for tree in trees)
            return some_weights, some_gradients, some_first

        def keep(*updated: ops.Tree) -> None:
            for tree, part in zip(trees, updated, strict=True):
                tree.update(part)

        *updated, second = ops.adamw(*parts(state["second"]), state["second"], step)
        keep(*updated)
        matrices = sorted(weights.keys() - second.keys())
        for dimensions, every in (2, 1), (3, self._settings.experts_every):
            names, lr = [name for name in matrices if weights[name].ndim == dimensions], step.lr * every
            move = ops.MuonStep(
                due=names[step.number % every :: every],
                size=self._SIZE * lr,
                decay=(1 - step.lr * step.weight_decay) ** every,
                momentum=self._settings.momentum,
                gradient_scale=step.gradient_scale,
                precision=self._precision,
            )
            keep(*ops.muon(*parts(names), move))
        return weights, gradients, {"first": state["first"], "second": second}


def make_optimizer(recipe: Recipe) -> Optimizer:
    return Muon(recipe) if recipe.optimizer.name == "muon" else AdamW()
