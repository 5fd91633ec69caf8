"""Log-probabilities as the model gives them, before temperature, penalties and cuts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Chance(NamedTuple):
    logprob: float
    likeliest: list[tuple[int, float]]  # ids and their log-probabilities, best first


def chances(logits: np.ndarray, tokens: Sequence[int], alternatives: int, size: int) -> list[Chance]:
    """The chance of each token under its row of logits, beside the likeliest ids below `size`."""
    count = min(alternatives, size)
    found = []
    for row, token in zip(logits, tokens, strict=True):
        row = row - row.max()
        row -= np.log(np.exp(row).sum())
        best = np.argpartition(row[:size], -count)[-count:].tolist() if count else []
        ranked = sorted(((other, float(row[other])) for other in best), key=lambda pair: -pair[1])
        found.append(Chance(float(row[token]), ranked))
    return found
