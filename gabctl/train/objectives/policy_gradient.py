"""GRPO's loss: every token of a reply becomes likelier by the reply's advantage.

The weights that are trained are those that sampled, so the ratio of their probabilities is 1 and is never clipped.
"""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from gabctl import ops
from gabctl.model import Batch, Transformer


class Rollouts(NamedTuple):
    """The arrays of a `Batch`, and each target's advantage."""

    ids: mx.array
    targets: mx.array
    starts: mx.array
    real: mx.array
    shared: mx.array
    holes: mx.array
    advantages: mx.array


class PolicyGradient:
    def __init__(self, temperature: float) -> None:
        self._temperature = temperature

    def count(self, batch: Rollouts) -> int:
        return int(np.count_nonzero(ops.view(batch.targets) >= 0))

    def loss(
        self, model: Transformer, batch: Rollouts, scale: mx.array, seed: mx.array
    ) -> tuple[mx.array, ops.Tree, ops.RoutingStats | None]:
        tokens = Batch(batch.ids, batch.targets, batch.starts, batch.real, batch.shared, holes=batch.holes)
        logprobs, routing = model.training_logprobs(tokens, self._temperature)
        ratios = mx.exp(logprobs - mx.stop_gradient(logprobs))
        return -(ratios * batch.advantages).sum() * scale, {}, routing
