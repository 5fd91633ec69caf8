"""Direct preference optimisation: against a reference model, a chosen reply should gain more than a rejected one."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from gabctl import ops
from gabctl.data.batches.feed import Row, stacked
from gabctl.data.batches.pairs import pairs_in
from gabctl.model import Batch, Transformer
from gabctl.train.recipe import Recipe

_FEWEST_SLOTS = 32  # a GPU compiles the step again for each number of them


class PairBatch(NamedTuple):
    """Each pair has a slot. Slots to spare are not `used`."""

    tokens: Batch
    replies: mx.array  # int32 [rows, length]: twice the slot, plus 1 in a rejected reply; -1 where nothing is scored
    reference: mx.array  # [slots, 2]: the reference model's log-probabilities
    used: mx.array  # bool [slots]
    chosen_length: mx.array  # the mean over the whole step, in tokens


def pair_batches(groups: Sequence[Sequence[Row]], reference: np.ndarray) -> list[PairBatch]:
    """One step's micro-batches, from the rows of each and the reference log-probabilities of all pairs."""
    found, batches = list(map(pairs_in, groups)), []
    chosen_tokens = sum(np.count_nonzero(replies % 2 == 0) for _, replies in found)
    chosen_length = mx.array(float(chosen_tokens / sum(len(numbers) for numbers, _ in found)))
    for rows, (numbers, replies) in zip(groups, found, strict=True):
        used = np.arange(max(1 << (len(numbers) - 1).bit_length(), _FEWEST_SLOTS)) < len(numbers)
        own = np.pad(reference[numbers], ((0, len(used) - len(numbers)), (0, 0))).astype(np.float32)
        batches.append(
            PairBatch(stacked(rows), mx.array(replies), mx.array(own), mx.array(used.tolist()), chosen_length)
        )
    return batches


class Preference:
    def __init__(self, recipe: Recipe) -> None:
        self._settings = recipe.dpo

    def count(self, batch: PairBatch) -> int:
        return int(np.count_nonzero(ops.view(batch.used)))

    def loss(
        self, model: Transformer, batch: PairBatch, scale: mx.array, seed: mx.array
    ) -> tuple[mx.array, ops.Tree, ops.RoutingStats | None]:
        """The run's `loss` leaves out the chosen replies' cross-entropy, so that it starts at ln 2."""
        logprobs, routing = model.training_logprobs(batch.tokens)
        belongs = batch.replies.flatten() == mx.arange(batch.reference.size)[:, None]
        replies = mx.where(belongs, logprobs.flatten(), 0).sum(axis=1).reshape(-1, 2)
        gains = replies - batch.reference
        margins = self._settings.beta * (gains[:, 0] - gains[:, 1])
        each = {"loss": mx.logaddexp(0, -margins), "margin": margins, "accuracy": margins > 0}
        metrics = {name: (values * batch.used).sum() * scale for name, values in each.items()}
        cross_entropy = -replies[:, 0].sum() * scale / batch.chosen_length
        return metrics["loss"] + self._settings.sft_weight * cross_entropy, metrics, routing
