"""The weights with the lowest held-out loss so far, and whether a run should end with them."""

import logging
import math
import zlib
from contextlib import suppress
from functools import cached_property
from typing import Literal

import msgspec
import numpy as np

from gabctl.errors import InputError
from gabctl.formats import read_tensors, release, write_tensors
from gabctl.infer.estimates import Ratio
from gabctl.runs.writer import RunWriter
from gabctl.train.parameters import Arrays
from gabctl.train.recipe.schema import KeepBest

log = logging.getLogger(__name__)

type Judged = Literal["loss", "reward"]

_FEWEST_EXAMPLES = 10  # a standard error from fewer is itself mostly noise
_STANDARD_ERRORS = 2  # the best of several steps beats the last by one too often by chance


class _Best(msgspec.Struct):
    step: int
    val_loss: float
    crc32: int
    # Each held-out example's summed loss and count. Version 1 has neither.
    losses: list[float] = []
    counts: list[int] = []


def _checksum(arrays: Arrays) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].data, checksum)
        release(arrays[name])
    return checksum


class BestWeights:
    def __init__(self, run: RunWriter) -> None:
        self._run = run

    @cached_property
    def _best(self) -> _Best | None:
        """It may be from after the checkpoint that the run resumed from. It was seen all the same."""
        if not self._run.best.exists():
            return None
        with suppress(InputError, msgspec.DecodeError):
            weights, metadata = read_tensors(self._run.best)
            best = msgspec.json.decode(metadata.get("best", ""), type=_Best)
            if best.crc32 == _checksum(weights):
                return best
        log.warning(f"{self._run.best} is damaged, so the best model is chosen among those still to come.")
        return None

    def offer(self, arrays: Arrays, step: int, loss: Ratio) -> None:
        if loss.value < (self._best.val_loss if self._best else math.inf):
            best = _Best(step, loss.value, _checksum(arrays), loss.amounts.tolist(), loss.counts.tolist())
            with self._run.publishing(self._run.best) as path:
                write_tensors(path, arrays, {"best": msgspec.json.encode(best).decode()})
            self._best = best

    def read(self) -> Arrays:
        return read_tensors(self._run.best)[0]

    def step_to_keep(self, last_step: int, last: Ratio | None, keep_best: KeepBest, judged: Judged) -> int:
        """The last step, or the best one if the rule prefers it. The user is told why."""
        if not (keep_best and last and (best := self._best) and best.step != last_step):
            return last_step
        sign, extreme, improved = (1, "lowest", "lowered") if judged == "loss" else (-1, "highest", "raised")
        figures = f"{sign * best.val_loss:.4f}, and {sign * last.value:.4f} at the end"
        lowest = f"The held-out {judged} was {extreme} at step {best.step:,} ({figures})"
        if keep_best == "significant":
            if len(last.counts) < _FEWEST_EXAMPLES or best.counts != last.counts.tolist():
                log.info(f"{lowest}. Too few examples are held out to judge by, so the run's model is the last step's.")
                return last_step
            difference, error = last.minus(Ratio(np.array(best.losses), last.counts))
            if difference <= _STANDARD_ERRORS * error:
                log.info(f"{lowest}. That is within two standard errors, so the run's model is the last step's.")
                return last_step
        if best.step:
            log.info(f"{lowest}, so that is the run's model.")
        else:
            log.warning(
                f"training never {improved} the held-out {judged}, so the run's model is the one it started from."
            )
        return best.step
