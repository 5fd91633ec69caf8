"""One training step: micro-batches, the sum over workers, clipping and the update."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from gabctl import ops
from gabctl.model import Batch, ModelConfig, Transformer
from gabctl.train.optimizers import make_optimizer, zeros
from gabctl.train.settings import Recipe
from gabctl.train.workers import Team

Assemble = Callable[[ops.Tree], Mapping[str, ops.Weight]]


class RoutingReport(NamedTuple):
    balance_loss: float
    z_loss: float
    dropped: float  # share of the assignments that did not fit their expert
    expert_load: list[float]  # each block's shares from its busiest expert to its idlest, averaged over the blocks


class StepResult(NamedTuple):
    loss: float  # the cross-entropy alone, per scored token
    gradient_norm: float  # before clipping
    applied: bool  # False if the loss or the gradient was not finite
    routing: RoutingReport | None


def _scored(batch: Batch) -> int:
    return int(np.count_nonzero(ops.view(batch.targets) >= 0))


class Trainer:
    """Trains float32 `weights`, in place on a CPU, with the recipe's precision, optimizer and routing.

    `state` is the optimizer's, on a resume. `assemble` makes the model's weights from the trained ones, if they differ.
    """

    def __init__(
        self,
        config: ModelConfig,
        weights: ops.Tree,
        recipe: Recipe,
        *,
        state: dict[str, ops.Tree] | None = None,
        assemble: Assemble = dict,
        team: Team | None = None,
    ) -> None:
        self.config, self.weights, self.recipe = config, weights, recipe
        self._assemble, self._team = assemble, team or Team()
        self._optimizer = make_optimizer(recipe)
        shapes = {name: weight.shape for name, weight in weights.items()}
        self.state = state or {name: zeros(tree) for name, tree in self._optimizer.state_shapes(shapes).items()}
        self.updates = 0
        self._totals = zeros(shapes)
        self._add = ops.accumulator(self._objective)

    def _model(self, weights: ops.Tree) -> Transformer:
        return Transformer(self.config, self._assemble(weights), self.recipe.train.precision)

    def _objective(
        self, weights: ops.Tree, scale: mx.array, share: mx.array, seed: mx.array, *batch: mx.array
    ) -> tuple[mx.array, ops.Tree]:
        settings = self.recipe.routing
        loss, stats = self._model(weights).training_losses(Batch(*batch), scale, settings.capacity_factor, seed)
        if stats is None:
            return loss, {"loss": loss}
        routing_loss = settings.balance_loss * stats.balance + settings.z_loss * stats.z
        return loss + share * routing_loss, {"loss": loss, **stats._asdict()}

    def _routing_figures(self, report: ops.Tree, batch: Batch) -> np.ndarray:
        """One micro-batch's `RoutingReport` as a vector."""
        load, dropped = ops.view(report["load"]), 0.0
        if factor := self.recipe.routing.capacity_factor:
            tokens = batch.ids.size if batch.real is None else int(np.count_nonzero(ops.view(batch.real)))
            assignments = tokens * self.config.experts_per_token
            capacity = math.ceil(factor * assignments / self.config.experts)
            dropped = np.maximum(np.rint(load * assignments) - capacity, 0).sum(axis=1).mean() / assignments
        return np.array([report["balance"].item(), report["z"].item(), dropped, *np.sort(load).mean(axis=0)[::-1]])

    def step(
        self, batches: Sequence[Batch], lr: float, *, seed: int = 0, stop: Callable[[], bool] = bool
    ) -> StepResult | None:
        """One update from these micro-batches. Every worker is given all of them, and computes its own share.

        `seed` chooses the dropout. Once `stop()` holds on any worker, the step is abandoned and None is returned.
        """
        counts = [_scored(batch) for batch in batches]
        scored, reports = sum(counts), {}
        mine = self._team.share(range(len(batches)))
        for index in mine:
            if stop():
                break
            dropout_seed = np.random.SeedSequence([seed, index]).generate_state(1)[0]
            inputs = mx.array(1 / scored), mx.array(counts[index] / scored), mx.array(int(dropout_seed), mx.uint32)
            reports[index], self._totals = self._add(self.weights, self._totals, *inputs, *batches[index])

        sums = np.zeros(2 + (3 + self.config.experts if self.config.experts else 0))
        sums[0] = len(mine) - len(reports)
        for index, report in reports.items():
            sums[1] += ops.view(report["loss"])
            if self.config.experts:
                sums[2:] += counts[index] / scored * self._routing_figures(report, batches[index])
        left_out, loss, *routing = self._team.sum(sums, "step").tolist()
        if left_out:
            self._clear_totals()
            return None

        self._team.sum_tree(self._totals)
        norm = math.sqrt(ops.squared_norm(self._totals))
        if applied := math.isfinite(loss) and math.isfinite(norm):
            self._update(lr, norm)
        else:
            self._clear_totals()
        summary = RoutingReport(routing[0], routing[1], routing[2], routing[3:]) if routing else None
        return StepResult(loss, norm, applied, summary)

    def _clear_totals(self) -> None:
        shapes = {name: total.shape for name, total in self._totals.items()}
        self._totals.clear()  # first, so that two trees never exist at once
        self._totals = zeros(shapes)

    def _update(self, lr: float, norm: float) -> None:
        settings = self.recipe.optimizer
        scale = settings.clip / norm if 0 < settings.clip < norm else 1.0
        self.updates += 1
        step = ops.AdamWStep(self.updates, lr, settings.betas, settings.epsilon, settings.weight_decay, scale)
        self.weights, self._totals, self.state = self._optimizer.update(self.weights, self._totals, self.state, step)
        mx.eval(self.weights, self._totals, self.state)  # only now that the old arrays are free can a GPU reuse them

    def score(self, batches: Sequence[Batch], *, stop: Callable[[], bool] = bool) -> float | None:
        """The loss per scored token, with no dropout and no token dropped. None if `stop()` cut it short."""
        model, total, scored, stopped = self._model(self.weights), 0.0, 0, False
        for index in self._team.share(range(len(batches))):
            if stopped := stop():
                break
            batch = batches[index]
            total += ops.view(model.token_losses(batch)).sum(dtype=np.float64)
            scored += _scored(batch)
        stopped, total, scored = self._team.sum(np.array([stopped, total, scored]), "evaluation").tolist()
        return None if stopped else total / scored
