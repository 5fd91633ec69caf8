"""Noticing that a run is sick, and saying once which setting to change."""

import math
from collections.abc import Iterator

import msgspec
import numpy as np

from gabctl.infer.estimates import Ratio
from gabctl.runs.metrics import Metrics, figures
from gabctl.train.recipe import Recipe

type Load = list[list[float]]  # each block's shares of its assignments, by expert
type Finding = tuple[str, str, str]  # a fault's name, what shows it, and the change that cures it

_MANY_DROPPED = 0.15
_ALIVE, _DEAD = 0.25, 0.02  # of an even share
_MANY_DEAD = 0.05  # of all experts
_FEWEST_STEPS = 5  # that a mean is judged by
_FEWEST_EXAMPLES, _STANDARD_ERRORS, _CLEAR_RISE = 5, 3, 0.05


class HeldOut(msgspec.Struct):
    """One held-out measurement, example by example."""

    step: int
    amounts: list[float]
    counts: list[float]

    @property
    def ratio(self) -> Ratio:
        return Ratio(np.array(self.amounts), np.array(self.counts))


class _Stretch(msgspec.Struct):
    """Sums over some steps in a row. One step alone says more about its data than about the run."""

    steps: int = 0
    loss: float = 0.0
    dropped: float = 0.0
    load: Load = []


class Health(msgspec.Struct):
    """What has been seen and said so far. Checkpoints hold it, so a resumed run neither forgets nor repeats itself."""

    step: int = 0
    said: list[str] = []
    since: dict[str, int] = {}  # the first step of each fault that has lasted until now
    stretch: _Stretch = msgspec.field(default_factory=_Stretch)
    first_load: Load = []
    first_loss: float | None = None
    lowest_loss: float | None = None  # of a stretch
    lowest_held_out: HeldOut | None = None


class Examiner:
    """Follows a run, and keeps what it learns in `health`. `usual_lr` is the default for the run's kind and model."""

    def __init__(self, health: Health, recipe: Recipe, usual_lr: float) -> None:
        self.health, self._recipe, self._usual_lr = health, recipe, usual_lr
        self._steps = recipe.train.steps
        self._stretch_steps = min(max(self._steps // 1000 * 10, 20), 500)

    def observe(self, line: Metrics, held_out: HeldOut | None) -> dict[str, str]:
        """The faults that this step shows for the first time. Its `block_load` stays only at the end of a stretch."""
        health, found = self.health, list[Finding]()
        if line["step"] > health.step:  # a resumed run reports its last step again
            health.step = line["step"]
            self._add(line)
            if health.step % self._stretch_steps == 0 or health.step == self._steps:
                found += self._end_stretch(line)
        if held_out:
            found += self._turned(held_out, "reward" if "val_reward" in line else "loss")
        new = {}
        for fault, cause, change in found:
            if not {fault, "diverged"} & set(health.said):  # whatever follows a divergence is only its symptom
                health.said.append(fault)
                new[fault] = f"{cause}. Train again with --restart-if-changed --set {change}"
        return new

    def _lasts(self, fault: str, present: bool, steps: int) -> bool:
        """Whether the fault has been present at every look for this many steps."""
        if not present:
            self.health.since.pop(fault, None)
        return present and self.health.step - self.health.since.setdefault(fault, self.health.step) >= steps

    def _add(self, line: Metrics) -> None:
        load, health, stretch = line.pop("block_load", []), self.health, self.health.stretch
        if line.get("skipped"):
            return
        stretch.steps += 1
        stretch.loss += line["loss"]
        stretch.dropped += line.get("dropped", 0)
        if load:
            stretch.load, health.first_load = np.add(stretch.load or 0, load).tolist(), health.first_load or load
        if health.first_loss is None:
            health.first_loss = line["loss"]

    def _end_stretch(self, line: Metrics) -> Iterator[Finding]:
        stretch, self.health.stretch = self.health.stretch, _Stretch()
        if stretch.steps >= _FEWEST_STEPS and "loss" in figures(line):
            yield from self._diverged(stretch.loss / stretch.steps)
        if stretch.load:
            load = np.array(stretch.load) / np.sum(stretch.load, axis=1, keepdims=True)
            line["block_load"] = load.round(4).tolist()
            yield from self._routing(load, stretch.dropped / stretch.steps)

    def _diverged(self, loss: float) -> Iterator[Finding]:
        """The first step is all there is to compare an early rise with. Its data may be easy, so its margin is wide."""
        first, lowest = self.health.first_loss or 0.0, self.health.lowest_loss or loss
        if loss > min(first + 2, 1.1 * lowest + 0.5):
            cause = f"the loss has diverged: it was {min(first, lowest):.2f} and is now {loss:.2f}"
            yield "diverged", cause, f"optimizer.lr={min(self._recipe.optimizer.lr / 3, self._usual_lr):.2g}"
        self.health.lowest_loss = min(lowest, loss)

    def _routing(self, load: np.ndarray, dropped: float) -> Iterator[Finding]:
        """Routers take a while to settle, so only what lasts is a fault."""
        patience = min(max(self._steps * 2 // 3, 80), 500) + int(self._recipe.optimizer.warmup * self._steps)
        even = 1 / load.shape[1]
        dead = load < _DEAD * even
        if self._recipe.train.start:  # it has experts that narrow data never needs, and this run did not starve those
            dead &= np.array(self.health.first_load) > _ALIVE * even
        if self._lasts("dead_experts", dead.mean() >= _MANY_DEAD, patience) and not self._recipe.lora.rank:
            cause = f"{dead.sum()} of the {dead.size} experts in all blocks no longer get tokens"
            stronger = max(10 * self._recipe.routing.balance_loss, 0.1)
            yield "dead_experts", cause, f"routing.balance_loss={stronger:.2g}"
        if self._lasts("dropped", dropped > _MANY_DROPPED, patience):
            cause = f"{dropped:.0%} of the assignments are dropped, because their experts are full"
            yield "dropped", cause, "routing.capacity_factor=0"

    def _turned(self, now: HeldOut, measure: str) -> Iterator[Finding]:
        """One bad measurement may be a passing spike, unless it is the last."""
        lowest, rise, error = self.health.lowest_held_out, 0.0, 0.0
        if now.ratio.value < (lowest.ratio.value if lowest else math.inf):
            self.health.lowest_held_out = now
        elif lowest and lowest.counts == now.counts and len(now.counts) >= _FEWEST_EXAMPLES:
            rise, error = now.ratio.minus(lowest.ratio)
        clear = rise > max(_STANDARD_ERRORS * error, _CLEAR_RISE)
        if self._lasts("turned", clear, int(now.step < self._steps)) and lowest and not self._recipe.train.keep_best:
            cause = f"the held-out {measure} has turned: it is {rise:.2f} worse than at step {lowest.step:,}"
            yield "turned", cause, "train.keep_best=true"
