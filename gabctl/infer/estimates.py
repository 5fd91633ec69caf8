"""Scores with standard errors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Estimate(NamedTuple):
    value: float
    standard_error: float  # NaN for fewer than two units


@dataclass(frozen=True)
class Ratio:
    """A ratio of two sums over units of data, such as nats over tokens. The units count as independent samples."""

    amounts: np.ndarray
    counts: np.ndarray

    @property
    def value(self) -> float:
        return float(self.amounts.sum() / self.counts.sum()) if self.counts.any() else math.nan

    def estimate(self) -> Estimate:
        return Estimate(self.value, self._error(self._influences()))

    def minus(self, other: Ratio) -> Estimate:
        """The difference on the same units. What makes a unit hard for both cancels, so its error is far smaller."""
        return Estimate(self.value - other.value, self._error(self._influences() - other._influences()))

    def _influences(self) -> np.ndarray:
        """How far each unit moves the ratio."""
        if not math.isfinite(self.value):
            return np.full(len(self.counts), math.nan)
        return (self.amounts - self.value * self.counts) / self.counts.sum()

    def _error(self, influences: np.ndarray) -> float:
        units = np.count_nonzero(self.counts)
        return math.sqrt(np.square(influences).sum() * units / (units - 1)) if units > 1 else math.nan


def mix(ratios: Sequence[Ratio], shares: Sequence[float]) -> Ratio:
    """The mean of several ratios by their shares, whatever their sizes. One that counts nothing is left out."""
    parts = [(ratio, float(share)) for ratio, share in zip(ratios, shares, strict=True) if ratio.counts.any()]
    if not parts:
        return ratios[0]
    counts, whole = np.concatenate([ratio.counts for ratio, _ in parts]), sum(share for _, share in parts)
    value = sum(ratio.value * share for ratio, share in parts) / whole
    # A unit moves the mean only by moving its own part, so the gaps between the parts add nothing to the error.
    influences = np.concatenate([ratio._influences() * share / whole for ratio, share in parts])
    return Ratio(value * counts + influences * counts.sum(), counts)
