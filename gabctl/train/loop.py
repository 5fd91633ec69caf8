"""The training loop: steps, held-out losses, checkpoints and the way out."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from gabctl import ops
from gabctl.errors import FileChangedError, GabError, InputError
from gabctl.runs.folder import Run
from gabctl.runs.metrics import Metrics
from gabctl.train.budget import memory_in_use
from gabctl.train.checkpoints import Checkpoints, Progress
from gabctl.train.distributed.team import WorkerLostError
from gabctl.train.job import Job
from gabctl.train.methods.base import Evaluation, Turn
from gabctl.train.monitor import Monitor
from gabctl.train.schedule import next_step
from gabctl.train.signals import kept_awake, stop_on_signals
from gabctl.train.step import Trainer

log = logging.getLogger(__name__)

_MOST_SKIPPED_STEPS = 5


class DivergedError(GabError):
    pass


class Outcome(NamedTuple):
    step: int
    model_step: int  # the step whose weights are the run's model
    steps_run: int = 0
    tokens: int = 0
    loss: float | None = None  # at `model_step`
    val_loss: float | None = None  # of a finished run's model; otherwise the latest
    finished: bool = False
    interrupted: bool = False
    metrics: Mapping[str, Any] = frozendict()  # the whole line of `model_step`


def finished_outcome(run: Run, step: int, steps_run: int) -> Outcome:
    """It is read from the run's metrics, so it outlasts the checkpoints."""
    kept, tokens = run.final_metrics(), run.metrics.latest().get("tokens", 0)
    losses = kept.get("loss"), kept.get("val_loss")
    return Outcome(step, kept.get("step", step), steps_run, tokens, *losses, finished=True, metrics=kept)


class Loop:
    """Takes a job from `progress` to `last_step`. Only the leading worker has `checkpoints`, and writes."""

    def __init__(
        self, job: Job, trainer: Trainer, progress: Progress, last_step: int, checkpoints: Checkpoints | None
    ) -> None:
        self.job, self.method, self.settings, self.last_step = job, job.method, job.recipe.train, last_step
        self.trainer, self.team, self.progress, self.checkpoints = trainer, trainer.team, progress, checkpoints
        self.stop: Callable[[], bool] = bool
        self._saved_at, self._unsaved = time.monotonic(), False
        usual_lr = self.method.learning_rate(job.recipe)
        self._monitor = checkpoints and Monitor(checkpoints.run, job.recipe, progress.health, usual_lr)
        trainer.updates = progress.updates
        if progress.step:
            for tree in trainer.weights, *(trainer.state[name] for name in sorted(trainer.state)):
                self.team.broadcast_tree(tree)
        self.method.prepare(trainer, job.identity.start)

    def train(self, on_step: Callable[[Metrics], None]) -> Outcome:
        """Train until the last step is done or a worker is told to stop, and save."""
        with stop_on_signals() as stop, kept_awake():
            self.stop, progress, first = stop.is_set, self.progress, self.progress.step
            with self._saving_on_failure():
                measured = self._report()
                while measured and progress.step < self.last_step and self._step():
                    measured = self._report()
                    on_step(progress.metrics)
                    due = time.monotonic() - self._saved_at >= 60 * self.settings.checkpoint_minutes
                    if self.team.gather(due, "clock")[0] and not progress.skipped:
                        self._save()
            return self._end(progress.step - first, measured)

    def _end(self, steps_run: int, measured: bool) -> Outcome:
        progress = self.progress
        finished = measured and progress.step == self.settings.steps
        if finished and (progress.skipped == progress.step or not math.isfinite(progress.val_loss or 0)):
            raise self._diverged("the loss is not finite at the end of the run")
        self.trainer.free_activations()
        if self._unsaved and self.checkpoints:
            with suppress(OSError):  # the signal that stops a run often ends its terminal or `tee` as well
                log.info(f"Saving step {progress.step:,}.")
        self._save()
        if finished and self.checkpoints:
            self.checkpoints.write_final_model(self.trainer.weights, progress)
            return finished_outcome(self.checkpoints.run, progress.step, steps_run)
        interrupted = not measured or progress.step < self.last_step
        step, metrics = progress.step, progress.metrics
        losses = metrics.get("loss"), progress.val_loss
        return Outcome(step, step, steps_run, progress.tokens, *losses, finished, interrupted, metrics)

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """A lost worker, a changed file or a closed stderr never strikes in mid-update, so the last step is whole."""
        try:
            yield
        except WorkerLostError, FileChangedError, InputError, OSError:
            if self.checkpoints and self._unsaved:
                with suppress(GabError):
                    self._write_checkpoint(self.checkpoints)
            raise

    def _diverged(self, cause: str) -> DivergedError:
        return DivergedError(
            f"{cause}, so training stopped at step {self.progress.step:,} and left its checkpoints as they were."
            " Lower optimizer.lr, and pass --restart or start from the last checkpoint with --from."
        )

    def _step(self) -> bool:
        """Take the next step, unless a worker is told to stop."""
        began, progress, number = time.monotonic(), self.progress, self.progress.step + 1
        lr, context, rows = next_step(self.job.recipe, number, progress.metrics)
        lesson = self.method.take(self.trainer, Turn(number, progress.position, context, rows), self.stop)
        if lesson is None:
            return False
        seed = self.settings.seed << 64 | number
        result = self.trainer.step(
            lesson.batches, lr, seed=seed, total=lesson.total, complete=lesson.complete, stop=self.stop
        )
        if result is None:
            return False

        seconds, tokens = time.monotonic() - began, lesson.tokens
        progress.step, progress.position, progress.updates = number, lesson.position, self.trainer.updates
        progress.tokens += tokens
        progress.seconds += seconds
        progress.skipped = 0 if result.applied else progress.skipped + 1
        progress.metrics = {
            "step": number,
            "tokens": progress.tokens,
            "loss": result.loss,
            "lr": lr,
            "context": context,
            "gradient_norm": result.gradient_norm,
            "seconds": round(progress.seconds, 3),
            "tokens_per_second": round(tokens / seconds, 1),
            "memory": memory_in_use(),
            **lesson.metrics,
            **result.metrics,
        }
        if load := result.metrics.get("expert_load"):
            progress.metrics["expert_load"] = [round(share, 4) for share in load]
        if not result.applied:
            progress.metrics["skipped"] = True
            log.warning(f"step {number:,} was not applied, because its loss or gradient is not finite.")
        self._unsaved = True
        return True

    def _report(self) -> bool:
        """Measure what is due after the latest step, and write its line. False if a stop cut the measuring short."""
        progress, settings = self.progress, self.settings
        if progress.step == 0:
            if not (settings.keep_best or self.method.tunes):
                return True
            progress.metrics = {"step": 0, "tokens": 0, "loss": None, "lr": 0.0, "context": self.job.stages[0].context}
        progress.metrics.pop("model_step", None)  # from before the run was extended
        due = progress.step % settings.eval_every == 0 and not any(name.startswith("val_") for name in progress.metrics)
        evaluation = self._evaluate() if due or progress.step == settings.steps else Evaluation(None, {})
        if self._monitor:
            self._monitor.record(progress.metrics, evaluation.loss if evaluation else None)
        if progress.skipped >= _MOST_SKIPPED_STEPS:
            raise self._diverged(f"{progress.skipped} steps in a row had a loss or gradient that is not finite")
        return evaluation is not None

    def _evaluate(self) -> Evaluation | None:
        progress, settings = self.progress, self.settings
        evaluation = self.method.evaluate(self.trainer, progress.step, progress.metrics["context"], self.stop)
        if evaluation is None:
            return None
        progress.metrics |= evaluation.metrics
        progress.val_loss = evaluation.metrics.get("val_loss")
        if val_loss := evaluation.loss:
            if self.settings.keep_best and self.checkpoints:
                self.checkpoints.offer_best(self.trainer.weights, progress.step, val_loss)
            self.team.gather(None, "best")
        if progress.step == settings.steps and self.checkpoints:
            progress.metrics["model_step"] = self.checkpoints.best.step_to_keep(
                progress.step, val_loss, settings.keep_best, self.method.judged
            )
        return evaluation

    def _write_checkpoint(self, checkpoints: Checkpoints) -> None:
        if not math.isfinite(ops.squared_norm(self.trainer.weights)):
            raise self._diverged("the weights are no longer finite")
        checkpoints.save(self.trainer, self.progress)

    def _save(self) -> None:
        if self._unsaved:
            if self.checkpoints:
                self._write_checkpoint(self.checkpoints)
            self._unsaved = False
            self.team.gather(None, "checkpoint")
        self._saved_at = time.monotonic()
