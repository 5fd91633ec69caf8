"""Log-probabilities as the model gives them, before temperature, penalties and cuts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class TokenLogprob(NamedTuple):
    logprob: float
    top: list[tuple[int, float]]  # the likeliest ids and their log-probabilities, best first


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def logprobs_of(logits: np.ndarray, tokens: Sequence[int], alternatives: int, size: int) -> list[TokenLogprob]:
    """Each token's log-probability under its row of logits, beside the likeliest ids below `size`."""
    count = min(alternatives, size)
    found = []
    for row, token in zip(map(log_softmax, logits), tokens, strict=True):
        best = np.argpartition(row[:size], -count)[-count:].tolist() if count else []
        ranked = sorted(((other, float(row[other])) for other in best), key=lambda pair: -pair[1])
        found.append(TokenLogprob(float(row[token]), ranked))
    return found
