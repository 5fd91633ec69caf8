"""The cross-entropy of each scored token, mixed with the KL divergence of the predictions from a teacher's."""

from typing import NamedTuple

import mlx.core as mx

from gabctl import ops
from gabctl.model import Batch, Transformer
from gabctl.train.objectives.next_token import NextToken
from gabctl.train.recipe import Recipe


class TaughtBatch(NamedTuple):
    tokens: Batch
    states: mx.array  # the teacher's final ones, in place of its logits, which are many times as large


class Distillation(NextToken):
    def __init__(self, recipe: Recipe, teacher: Transformer) -> None:
        super().__init__(recipe)
        self._teacher, self._share = teacher, recipe.train.teacher_share

    def taught(self, batch: Batch) -> TaughtBatch:
        states = self._teacher.hidden(batch)
        mx.async_eval(states)  # so that a GPU lets go of the teacher's activations before the student's build up
        return TaughtBatch(batch, states)

    def loss(
        self, model: Transformer, batch: Batch | TaughtBatch, scale: mx.array, seed: mx.array
    ) -> tuple[mx.array, ops.Tree, ops.RoutingStats | None]:
        """The run's `loss` stays the cross-entropy, which can be set beside `val_loss`."""
        assert isinstance(batch, TaughtBatch)
        h, routing = model.training_states(batch.tokens, self._capacity_factor, seed)
        targets = batch.tokens.targets.flatten()
        states, _ = ops.scored_only(batch.states, targets, batch.tokens.most_scored)
        h, targets = ops.scored_only(h, targets, batch.tokens.most_scored)
        teacher = ops.Teacher(states, self._teacher.output, self._teacher.precision, self._share)
        loss, cross_entropy, kl = ops.distillation(h, model.output, targets, scale, model.precision, teacher)
        return loss, {"loss": cross_entropy, "teacher_kl": kl}, routing
