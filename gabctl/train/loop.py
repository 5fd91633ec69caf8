"""The training loop: steps, held-out losses, checkpoints and the way out."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np

from gabctl import ops
from gabctl.errors import GabError, InputError
from gabctl.train.budget import memory_in_use
from gabctl.train.checkpoints import Checkpoints, Progress
from gabctl.train.job import Job
from gabctl.train.run import Metrics, Run
from gabctl.train.schedule import learning_rate
from gabctl.train.step import Trainer
from gabctl.train.workers import Team, WorkerLostError

log = logging.getLogger(__name__)

_MOST_SKIPPED_STEPS = 5


class Outcome(NamedTuple):
    step: int
    steps_run: int
    tokens: int
    loss: float | None
    val_loss: float | None  # of a finished run's model; otherwise the latest
    finished: bool
    interrupted: bool


def outcome(progress: Progress, steps_run: int, *, finished: bool, interrupted: bool = False) -> Outcome:
    loss = progress.metrics.get("loss")
    return Outcome(progress.step, steps_run, progress.tokens, loss, progress.val_loss, finished, interrupted)


class Loop:
    """Takes a job from `progress` onwards. Only the leading worker has a `run` to write to."""

    def __init__(
        self, job: Job, trainer: Trainer, progress: Progress, team: Team, run: Run | None, stop: Callable[[], bool]
    ) -> None:
        self.job, self.trainer, self.progress, self.team, self.run, self.stop = job, trainer, progress, team, run, stop
        self.settings = job.recipe.train
        self.checkpoints = run and Checkpoints(run, job)
        self._saved_at, self._unsaved = time.monotonic(), False

    def train(self, last_step: int, on_step: Callable[[Metrics], None]) -> Outcome:
        """Train until `last_step` is done or a worker is told to stop, and save."""
        progress, first = self.progress, self.progress.step
        with self._saving_on_failure():
            settled = self._settle()
            while settled and progress.step < last_step and self._step():
                settled = self._settle()
                on_step(progress.metrics)
                due = time.monotonic() - self._saved_at >= 60 * self.settings.checkpoint_minutes
                if self.team.sum(np.array([due and self.team.leads]), "clock")[0] and not progress.skipped:
                    self._save()
        finished = settled and progress.step == self.settings.steps
        if finished and (progress.skipped == progress.step or not math.isfinite(progress.val_loss or 0)):
            raise self._diverged("the loss is not finite at the end of the run")
        if self._unsaved and self.run:
            with suppress(OSError):  # the signal that stops a run often ends its terminal or `tee` as well
                log.info(f"Saving step {progress.step:,}.")
        self._save()
        if finished and self.checkpoints:
            progress.val_loss = self.checkpoints.write_final_model(self.trainer.weights, progress)
        interrupted = not settled or progress.step < last_step
        return outcome(progress, progress.step - first, finished=finished, interrupted=interrupted)

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """A lost worker, a bad shard or a closed stderr never strikes in mid-update, so the last step is whole."""
        try:
            yield
        except (WorkerLostError, InputError, OSError):
            if self.checkpoints and self._unsaved:
                with suppress(GabError):
                    self._write_checkpoint(self.checkpoints)
            raise

    def _diverged(self, cause: str) -> GabError:
        return GabError(
            f"{cause}, so training stopped at step {self.progress.step:,} and left its checkpoints as they were."
            " Lower optimizer.lr, and pass --restart or start from the last checkpoint with --from."
        )

    def _step(self) -> bool:
        """Take the next step, unless a worker is told to stop."""
        began, progress, number = time.monotonic(), self.progress, self.progress.step + 1
        stage = self.job.stage_at(number)
        batches, position = self.job.feed.take(progress.position, stage.rows, stage.context, self.settings.micro_tokens)
        lr = learning_rate(self.job.recipe.optimizer, number, self.settings.steps)
        result = self.trainer.step(batches, lr, seed=self.settings.seed << 64 | number, stop=self.stop)
        if result is None:
            return False

        seconds, tokens = time.monotonic() - began, stage.rows * stage.context
        progress.step, progress.position, progress.updates = number, position, self.trainer.updates
        progress.tokens += tokens
        progress.seconds += seconds
        progress.skipped = 0 if result.applied else progress.skipped + 1
        progress.metrics = {
            "step": number,
            "tokens": progress.tokens,
            "loss": result.loss,
            "lr": lr,
            "context": stage.context,
            "gradient_norm": result.gradient_norm,
            "seconds": round(progress.seconds, 3),
            "tokens_per_second": round(tokens / seconds, 1),
            "memory": memory_in_use(),
        }
        if routing := result.routing:
            progress.metrics |= routing._asdict() | {"expert_load": [round(share, 4) for share in routing.expert_load]}
        if not result.applied:
            progress.metrics["skipped"] = True
            log.warning(f"step {number:,} was not applied, because its loss or gradient is not finite.")
        self._unsaved = True
        return True

    def _settle(self) -> bool:
        """Measure what is due after the latest step, and write its line. False if a stop cut the measuring short."""
        progress, settings = self.progress, self.settings
        if progress.step == 0:
            if not settings.keep_best:
                return True
            progress.metrics = {"step": 0, "tokens": 0, "loss": None, "lr": 0.0, "context": self.job.stages[0].context}
        due = progress.step % settings.eval_every == 0 or progress.step == settings.steps
        settled = not due or "val_loss" in progress.metrics or self._evaluate()
        if self.run:
            self.run.append_metrics(progress.metrics)
        if progress.skipped >= _MOST_SKIPPED_STEPS:
            raise self._diverged(f"{progress.skipped} steps in a row had a loss or gradient that is not finite")
        return settled

    def _evaluate(self) -> bool:
        progress, losses, shares = self.progress, {}, {}
        for part in self.job.feed.parts:
            if batches := part.held_out(
                progress.metrics["context"], self.settings.eval_tokens, self.settings.micro_tokens
            ):
                if (loss := self.trainer.score(batches, stop=self.stop)) is None:
                    return False
                losses[part.name], shares[part.name] = loss, float(part.share)
        if losses:
            progress.val_loss = sum(losses[name] * shares[name] for name in losses) / sum(shares.values())
            progress.metrics["val_loss"] = progress.val_loss
            if len(self.job.feed.parts) > 1:
                progress.metrics["val_losses"] = losses
            if self.settings.keep_best and self.checkpoints:
                self.checkpoints.offer_best(self.trainer.weights, progress)
            self.team.sum(np.zeros(1), "best")
        return True

    def _write_checkpoint(self, checkpoints: Checkpoints) -> None:
        if not math.isfinite(ops.squared_norm(self.trainer.weights)):
            raise self._diverged("the weights are no longer finite")
        checkpoints.save(self.trainer, self.progress)

    def _save(self) -> None:
        if self._unsaved:
            if self.checkpoints:
                self._write_checkpoint(self.checkpoints)
            self._unsaved = False
            self.team.sum(np.zeros(1), "checkpoint")
        self._saved_at = time.monotonic()
