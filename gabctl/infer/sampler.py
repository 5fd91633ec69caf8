"""What one reply's draws depend on: its settings, its random numbers and the tokens so far."""

from collections import deque
from collections.abc import Collection, Sequence

import numpy as np

from gabctl import ops
from gabctl.infer.settings import SettingError, Settings

REPETITION_WINDOW = 64  # the latest tokens, which the repetition penalty looks at


class Sampler:
    """Each token takes one random number, so a seed gives one text however the tokens are grouped into steps."""

    def __init__(
        self, settings: Settings, size: int, prompt: Sequence[int], ends: frozenset[int], variant: int
    ) -> None:
        self._settings, self._size, self._ends = settings, size, ends
        self._random = np.random.default_rng(None if settings.seed is None else [settings.seed % 2**64, variant])
        self._recent = deque(prompt[-REPETITION_WINDOW:], REPETITION_WINDOW)
        self._seen: set[int] = set()
        self._shifts: np.ndarray | None = None
        for token, bias in settings.logit_bias.items():
            if not 0 <= token < size:
                raise SettingError("logit_bias", f"names the id {token}, but the vocabulary ends at {size - 1}.")
            self._shift(token, bias)

    def forbid(self, tokens: Collection[int]) -> None:
        for token in tokens:
            self._shift(token, -np.inf)

    def draw(self, mask: np.ndarray | None = None) -> ops.Draw:
        """A `mask` is added to the logits."""
        settings, repeated, shifts = self._settings, None, self._shifts
        # Penalising the tokens that ended earlier turns would discourage ending this one.
        if settings.repetition_penalty != 1 and (recent := set(self._recent) - self._ends):
            repeated = np.fromiter(recent, np.int32)
        if mask is not None:
            shifts = mask if shifts is None else mask + shifts
        top_k = min(settings.top_k or self._size, self._size)
        cuts = float(settings.temperature), top_k, float(settings.top_p), float(settings.min_p)
        return ops.Draw(*cuts, self._random.random(), repeated, settings.repetition_penalty, shifts)

    def note(self, token: int) -> None:
        if penalty := self._settings.frequency_penalty + self._settings.presence_penalty * (token not in self._seen):
            self._shift(token, -penalty)
        self._recent.append(token)
        self._seen.add(token)

    def _shift(self, token: int, amount: float) -> None:
        if self._shifts is None:
            self._shifts = np.zeros(self._size, np.float32)
        self._shifts[token] += amount
