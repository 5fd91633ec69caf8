"""What changes as a run goes on: the learning rate, the context and the size of a step. Steps count from 1."""

import math
from bisect import bisect_left
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from gabctl.runs.metrics import Metrics
from gabctl.train.recipe.schema import OptimizerSettings, Recipe, TrainSettings

# How much of the fall from the peak to the final learning rate is left, by the share done of the fall's steps.
DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
}
_FEWEST_CLIMBING_STEPS = 50


def warmup_steps(settings: OptimizerSettings, steps: int) -> int:
    return max(1, round(settings.warmup * steps))


def last_peak_step(settings: OptimizerSettings, steps: int) -> int:
    return max(warmup_steps(settings, steps), int(settings.hold_until * steps))


def learning_rate(settings: OptimizerSettings, step: int, steps: int) -> float:
    warmup, peak = warmup_steps(settings, steps), last_peak_step(settings, steps)
    if step <= peak:
        return settings.lr * min(step, warmup) / warmup
    left = DECAYS[settings.schedule]((step - peak) / (steps - peak))
    return settings.lr * (settings.final_lr_fraction + (1 - settings.final_lr_fraction) * left)


class Stage(NamedTuple):
    """Steps of one shape."""

    steps: range
    context: int
    rows: int

    @property
    def tokens(self) -> int:
        return len(self.steps) * self.rows * self.context


def stages(settings: TrainSettings, steps: int) -> list[Stage]:
    """The shapes of a run of this length. A step holds as many whole rows as fit, and one at least."""
    # A share is read as the decimal that was typed, so that 0.7 of 10 steps is exactly 7.
    # Rounding down lets even the shortest run end at its last context.
    firsts = [1 + int(Fraction(str(share)) * steps) for share, _ in settings.context_schedule]
    return [
        Stage(range(first, end), context, max(1, settings.tokens_per_step // context))
        for first, end, (_, context) in zip(firsts, [*firsts[1:], steps + 1], settings.context_schedule, strict=True)
        if first < end
    ]


def _stage_at(settings: TrainSettings, step: int) -> Stage:
    return next(stage for stage in stages(settings, settings.steps) if step in stage.steps)


def total_tokens(settings: TrainSettings, steps: int) -> int:
    return sum(stage.tokens for stage in stages(settings, steps))


def steps_for(settings: TrainSettings, tokens: int) -> int:
    """The fewest steps that hold this many tokens."""
    return 1 + bisect_left(range(1, min(tokens, 2**53)), tokens, key=lambda steps: total_tokens(settings, steps))


def next_step(recipe: Recipe, step: int, previous: Metrics) -> tuple[float, int, int]:
    """A step's learning rate, context and rows, given the metrics of the step before.

    That one was off the schedule if the run has been extended. The learning rate then climbs to the longer schedule
    no faster than in a warm-up, and the context stays as long as it has become.
    """
    optimizer, settings = recipe.optimizer, recipe.train
    lr, context = learning_rate(optimizer, step, settings.steps), _stage_at(settings, step).context
    if step > 1:
        if previous["lr"] < 0.999 * learning_rate(optimizer, step - 1, settings.steps):
            climb = optimizer.lr / max(warmup_steps(optimizer, settings.steps), _FEWEST_CLIMBING_STEPS)
            lr = min(lr, previous["lr"] + climb)
        if previous["context"] > _stage_at(settings, step - 1).context:
            context = max(context, previous["context"])
    return lr, context, max(1, settings.tokens_per_step // context)
