"""Noticing that a run is sick, and saying once which setting to change."""

import math
from collections.abc import Iterator

import msgspec
import numpy as np

from gabctl.infer.estimates import Ratio
from gabctl.runs.metrics import Metrics, figures
from gabctl.train.recipe import Recipe

type Load = list[list[float]]  # each block's shares of its assignments, by expert
type Findings = Iterator[tuple[str, str]]  # a fault's name, and what to tell the user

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


def stretch_steps(recipe: Recipe) -> int:
    return min(max(recipe.train.steps // 1000 * 10, 20), 500)


class Health(msgspec.Struct):
    """What has been seen and said so far. Checkpoints hold it, so a resumed run neither forgets nor repeats itself."""

    step: int = 0
    said: list[str] = []
    stretch: _Stretch = msgspec.field(default_factory=_Stretch)
    first_load: Load = []
    lowest_loss: float | None = None
    lowest_held_out: HeldOut | None = None

    def observe(self, line: Metrics, held_out: HeldOut | None, recipe: Recipe) -> dict[str, str]:
        """The faults that this step shows for the first time. Its `block_load` stays only at the end of a stretch."""
        found: dict[str, str] = {}
        if line["step"] > self.step:  # a resumed run reports its last step again
            self.step = line["step"]
            self._add(line)
            if self.stretch.steps and (self.step % stretch_steps(recipe) == 0 or self.step == recipe.train.steps):
                found |= self._end_stretch(line, recipe)
        if held_out:
            found |= self._turned(held_out, "reward" if "val_reward" in line else "loss", recipe)
        new = {}
        for name, text in found.items():
            if not {name, "diverged"} & set(self.said):  # whatever follows a divergence is only its symptom
                self.said.append(name)
                new[name] = text
        return new

    def _add(self, line: Metrics) -> None:
        load, stretch = line.pop("block_load", []), self.stretch
        if line.get("skipped"):
            return
        stretch.steps += 1
        stretch.loss += line["loss"]
        stretch.dropped += line.get("dropped", 0)
        stretch.load = np.add(stretch.load or 0, load).tolist()
        self.first_load = self.first_load or load
        if self.lowest_loss is None:
            self.lowest_loss = line["loss"]

    def _end_stretch(self, line: Metrics, recipe: Recipe) -> Findings:
        stretch, self.stretch = self.stretch, _Stretch()
        load = np.array(stretch.load) / stretch.steps
        if load.size:
            line["block_load"] = load.round(4).tolist()
        if stretch.steps < _FEWEST_STEPS:
            return
        if "loss" in figures(line):
            yield from self._diverged(stretch.loss / stretch.steps, recipe)
        if load.size and self.step >= min(max(recipe.train.steps // 4, 100), 2000):  # routers take a while to settle
            yield from self._dead(load, recipe)
            yield from _dropping(stretch.dropped / stretch.steps)

    def _diverged(self, loss: float, recipe: Recipe) -> Findings:
        assert self.lowest_loss is not None
        if loss > 1.1 * self.lowest_loss + 0.5:
            cause = f"the loss has diverged: it was {self.lowest_loss:.2f} and is now {loss:.2f}"
            yield "diverged", _advice(cause, f"optimizer.lr={recipe.optimizer.lr / 10:.2g}")
        self.lowest_loss = min(self.lowest_loss, loss)

    def _dead(self, load: np.ndarray, recipe: Recipe) -> Findings:
        """A trained model has experts that narrow data never needs. Only those that this run has starved count."""
        even = 1 / load.shape[1]
        dead = (load < _DEAD * even) & (np.array(self.first_load) > _ALIVE * even)
        if dead.mean() >= _MANY_DEAD and not recipe.lora.rank:
            cause = f"{dead.sum()} of the {dead.size} experts in all blocks no longer get tokens"
            stronger = max(10 * recipe.routing.balance_loss, 0.1)
            yield "dead_experts", _advice(cause, f"routing.balance_loss={stronger:.2g}")

    def _turned(self, now: HeldOut, measure: str, recipe: Recipe) -> Findings:
        """A run that keeps its best step needs no advice."""
        lowest, ratio = self.lowest_held_out, now.ratio
        if not math.isfinite(ratio.value):
            return
        if not lowest or ratio.value < lowest.ratio.value:
            self.lowest_held_out = now
        elif not recipe.train.keep_best and lowest.counts == now.counts and len(now.counts) >= _FEWEST_EXAMPLES:
            rise, error = ratio.minus(lowest.ratio)
            if rise > max(_STANDARD_ERRORS * error, _CLEAR_RISE):
                cause = f"the held-out {measure} has turned: it is {rise:.2f} worse than at step {lowest.step:,}"
                yield "turned", _advice(cause, "train.keep_best=true")


def _dropping(share: float) -> Findings:
    if share > _MANY_DROPPED:
        cause = f"{share:.0%} of the assignments are dropped, because their experts are full"
        yield "dropped", _advice(cause, "routing.capacity_factor=0")


def _advice(cause: str, change: str) -> str:
    return f"{cause}. Train again with --restart --set {change}"
