"""The cross-entropy of each scored token."""

import mlx.core as mx
import numpy as np

from gabctl import ops
from gabctl.model import Batch, Transformer
from gabctl.train.recipe import Recipe


class NextToken:
    def __init__(self, recipe: Recipe) -> None:
        self._capacity_factor = recipe.routing.capacity_factor

    def count(self, batch: Batch) -> int:
        return int(np.count_nonzero(ops.view(batch.targets) >= 0))

    def loss(
        self, model: Transformer, batch: Batch, scale: mx.array, seed: mx.array
    ) -> tuple[mx.array, ops.Tree, ops.RoutingStats | None]:
        loss, routing = model.training_losses(batch, scale, self._capacity_factor, seed)
        return loss, {}, routing


def held_out_loss(model: Transformer, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Each example's summed loss and its scored tokens. An example is a conversation, or a row of text."""
    starts = 0 if batch.starts is None else ops.view(batch.starts)
    firsts = np.flatnonzero(np.broadcast_to(np.arange(batch.ids.shape[1]) == starts, batch.ids.shape))
    losses = np.add.reduceat(ops.view(model.token_losses(batch)).ravel(), firsts, dtype=np.float64)
    counts = np.add.reduceat(ops.view(batch.targets).ravel() >= 0, firsts, dtype=np.int64)
    return losses[counts > 0], counts[counts > 0]
