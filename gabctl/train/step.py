"""One training step: micro-batches, the sum over workers, clipping and the update."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from gabctl import ops
from gabctl.infer.estimates import Ratio
from gabctl.model import Batch, ModelConfig, Transformer
from gabctl.train.distributed.team import Team
from gabctl.train.objectives import NextToken, Objective
from gabctl.train.objectives.next_token import held_out_loss
from gabctl.train.optimizers import make_optimizer
from gabctl.train.parameters import Parameters, zeros
from gabctl.train.recipe import Recipe


class StepResult(NamedTuple):
    loss: float  # the objective's alone, without the routing losses
    gradient_norm: float  # before clipping
    applied: bool  # False if the loss or the gradient was not finite
    metrics: dict[str, Any]  # the objective's own and a mixture's, named as in `metrics.jsonl`


class Trainer:
    """Trains float32 `weights`, in place on a CPU, with the recipe's precision, optimizer and routing.

    `state` is the optimizer's, on a resume. `parameters` says what the weights are, if not a whole model's.
    """

    def __init__(
        self,
        config: ModelConfig,
        weights: ops.Tree,
        recipe: Recipe,
        *,
        state: dict[str, ops.Tree] | None = None,
        parameters: Parameters | None = None,
        objective: Objective | None = None,
        team: Team | None = None,
    ) -> None:
        self.config, self.weights, self.recipe = config, weights, recipe
        self._assemble = parameters.assembler() if parameters else dict
        self._initial = parameters.initial if parameters else None
        self._check = parameters.check if parameters else lambda: None
        self.objective: Objective = objective or NextToken(recipe)
        self.team = team or Team()
        self._optimizer = make_optimizer(recipe)
        self._shapes = shapes = {name: weight.shape for name, weight in weights.items()}
        self.state = state or {name: zeros(tree) for name, tree in self._optimizer.state_shapes(shapes).items()}
        self.updates = 0
        self._gradients = zeros(shapes)
        self._accumulator: Any = cache(lambda batch_type: ops.accumulator(partial(self._loss, batch_type)))

    def free_activations(self) -> None:
        """Their memory is otherwise kept for the next step."""
        self._accumulator.cache_clear()
        mx.clear_cache()

    @property
    def model(self) -> Transformer:
        """Over the weights themselves, so it is good only until the next step."""
        return self._model(self.weights)

    def starting_model(self) -> Transformer:
        """As it was before the first step, to the bit."""
        return self._model(self._initial() if self._initial and self.updates else self.weights)

    def _model(self, weights: ops.Tree) -> Transformer:
        return Transformer(self.config, self._assemble(weights), self.recipe.train.precision, self._check)

    def _loss(
        self, batch_type: type, weights: ops.Tree, scale: mx.array, share: mx.array, seed: mx.array, *arrays: mx.array
    ) -> tuple[mx.array, ops.Tree]:
        """What one micro-batch, which is `share` of the step, adds to the step's loss, and what it reports."""
        loss, metrics, routing = self.objective.loss(self._model(weights), batch_type(*arrays), scale, seed)
        if routing is None:
            return loss, {"loss": loss} | metrics
        routing_loss = self.recipe.routing.balance_loss * routing.balance + self.recipe.routing.z_loss * routing.z
        return loss + share * routing_loss, {"loss": loss} | metrics | routing._asdict()

    def _metrics(self, report: ops.Tree, batch: Any, share: float) -> dict[str, Any]:
        """What one micro-batch adds to the step's metrics."""
        metrics = {name: np.array(value, np.float64) for name, value in report.items()}
        if (load := metrics.pop("load", None)) is not None:  # [blocks, experts]
            dropped = np.zeros(())
            if factor := self.recipe.routing.capacity_factor:
                tokens = batch.ids.size if batch.real is None else int(np.count_nonzero(ops.view(batch.real)))
                assignments = tokens * self.config.experts_per_token
                capacity = ops.expert_capacity(factor, assignments, self.config.experts)
                dropped = np.maximum(np.rint(load * assignments) - capacity, 0).sum(axis=1).mean() / assignments
            routing = {"balance_loss": metrics.pop("balance"), "z_loss": metrics.pop("z"), "dropped": dropped}
            routing |= {"expert_load": np.sort(load).mean(axis=0)[::-1], "block_load": load}
            metrics |= {name: share * value for name, value in routing.items()}
        return {name: value.tolist() for name, value in metrics.items()}

    def step(
        self,
        batches: Sequence[Any],
        lr: float,
        *,
        seed: int = 0,
        total: int | None = None,
        complete: Callable[[Any], Any] | None = None,
        stop: Callable[[], bool] = bool,
    ) -> StepResult | None:
        """One update from these micro-batches. Every worker is given all of them, and computes its own share.

        `seed` chooses the dropout. The loss is a mean over `total`, if that is more than the batches hold.
        `complete` adds to a micro-batch what is too costly to make on every worker, or for all of them at once.
        Once `stop()` holds on any worker, the step is abandoned and None is returned.
        """
        if not batches:
            return None if any(self.team.gather(stop(), "step")) else StepResult(0.0, 0.0, True, {})
        counts = [self.objective.count(batch) for batch in batches]
        shares, scale, reports = [own / sum(counts) for own in counts], 1 / (total or sum(counts)), {}
        for index in self.team.share(len(batches), stop):
            dropout_seed = np.random.SeedSequence([seed, index]).generate_state(1)[0]
            inputs = mx.array(scale), mx.array(shares[index]), mx.array(int(dropout_seed), mx.uint32)
            batch = complete(batches[index]) if complete else batches[index]
            add = self._accumulator(type(batch))
            reports[index], self._gradients = add(self.weights, self._gradients, *inputs, *batch)
        self._check()
        if (collected := self.team.collect(reports, len(batches), "step")) is None:
            self._clear_gradients()
            return None

        self.team.sum_tree(self._gradients)
        loss = sum(report["loss"] for report in collected)
        norm, factor = ops.clipping(self._gradients, loss, self.recipe.optimizer.clip)
        self._update(lr, factor)

        # Results are read only now that a GPU has been given the whole step.
        parts = list(map(self._metrics, collected, batches, shares, strict=True))
        metrics = {name: np.sum([part[name] for part in parts], axis=0).tolist() for name in parts[0]}
        applied = not math.isnan(factor)
        self.updates += applied
        return StepResult(metrics.pop("loss"), float(norm), applied, metrics)

    def _clear_gradients(self) -> None:
        self._gradients.clear()  # first, so that two trees never exist at once
        self._gradients = zeros(self._shapes)

    def _update(self, lr: float, factor: ops.Scalar) -> None:
        if isinstance(factor, float) and math.isnan(factor):  # given an array, the operations skip the update
            self._clear_gradients()
            return
        settings = self.recipe.optimizer
        step = ops.AdamWStep(self.updates + 1, lr, settings.betas, settings.epsilon, settings.weight_decay, factor)
        updated = self._optimizer.update(self.weights, self._gradients, self.state, step)
        self.weights, self._gradients, self.state = updated
        mx.async_eval(updated)  # only now that the old arrays are free can a GPU reuse them

    def score(self, batches: Sequence[Batch], *, stop: Callable[[], bool] = bool) -> Ratio | None:
        """The held-out loss of the next token, example by example. None if `stop()` cut it short."""
        columns = self.measure(partial(held_out_loss, self.model), batches, stop)
        return None if columns is None else Ratio(*columns)

    def measure[Item](
        self, measure: Callable[[Item], Sequence[np.ndarray]], batches: Sequence[Item], stop: Callable[[], bool]
    ) -> list[np.ndarray] | None:
        """Share the batches among the workers, and join each of the arrays that `measure` gives for them."""
        share = self.team.share(len(batches), stop)
        mine = {index: [column.tolist() for column in measure(batches[index])] for index in share}
        parts = self.team.collect(mine, len(batches), "evaluation")
        return None if parts is None else [np.concatenate(column) for column in zip(*parts, strict=True)]
