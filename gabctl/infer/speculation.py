"""Speculative decoding with no second model: guessing the next tokens from the text so far, when that pays."""

from collections import deque
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np

# By the length of a match less one: how often the token that followed it follows again, before a reply shows otherwise.
_USUAL_CHANCES = 0.12, 0.35, 0.55, 0.66, 0.76, 0.83, 0.87, 0.9, 0.92, 0.93, 0.94, 0.95
_LONGEST_MATCH = len(_USUAL_CHANCES)
_TRUST = 6  # the guesses that the usual chance counts as
_BENEFIT = 4  # right guesses that a reply is credited with at its start
_MEMORY = 0.98  # what each guess leaves of the earlier ones' weight

_ROWS = 2, 4, 8, 12, 16  # the sizes of a step with drafts
LONGEST_DRAFT = _ROWS[-1] - 1
_LEAST_GAIN = 1.15  # the estimates are rough
# Recording a size takes about four plain steps. So a young engine keeps to two, and charges a first use one step.
_YOUNG_STEPS, _YOUNG_ROWS = 600, (4, 12)
_DENSE_ROW, _MIXTURE_ROW = 0.2, 0.4  # what a further row costs until that is measured, in steps of one row
_FORGET_AFTER = 2000  # steps, since costs move with the length of the text and the machine's load


class Guess(NamedTuple):
    ids: list[int]
    chances: list[float]  # for each id, that it and all before it are right


class Drafter:
    """It finds where the end of a text came before, and guesses that the same tokens follow.

    Every guess is compared with the real token, whether or not it was used, so a reply's own hit rate is known free.
    """

    def __init__(self) -> None:
        self._hits, self._tries = [0.0] * _LONGEST_MATCH, [0.0] * _LONGEST_MATCH  # by the length of the match
        self._all_hits = self._usual_hits = 0.0
        self._expected: deque[int] = deque()
        self._matched = 0

    def guess(self, text: np.ndarray, most: int) -> Guess:
        ends, matched = np.flatnonzero(text[:-1] == text[-1]), 1
        self._expected.clear()
        if not len(ends) or most <= 0:
            return Guess([], [])
        while matched < _LONGEST_MATCH:
            longer = ends[ends >= matched]
            if not len(longer := longer[text[longer - matched] == text[-1 - matched]]):
                break
            ends, matched = longer, matched + 1
        following = text[ends[-1] + 1 :][:most].tolist()
        ids = (following * most)[:most]  # a match that runs into the end of the text is a loop
        self._expected.extend(ids)
        self._matched = matched
        # Where matches of other lengths have been disappointing, less is expected of this one too.
        trust = _TRUST * min((self._all_hits + _BENEFIT) / (self._usual_hits + _BENEFIT), 1)
        counts = zip(self._hits, self._tries, _USUAL_CHANCES, strict=True)
        chances = [(hits + trust * usual) / (tries + _TRUST) for hits, tries, usual in counts][matched - 1 :]
        return Guess(ids, list(accumulate((chances + chances[-1:] * most)[:most], mul)))

    def learn(self, token: int) -> None:
        if not self._expected:
            return
        right, index = self._expected.popleft() == token, min(self._matched, _LONGEST_MATCH) - 1
        self._hits[index] = self._hits[index] * _MEMORY + right
        self._tries[index] = self._tries[index] * _MEMORY + 1
        self._all_hits = self._all_hits * _MEMORY + right
        self._usual_hits = self._usual_hits * _MEMORY + _USUAL_CHANCES[index]
        self._matched += 1
        if not right:
            self._expected.clear()


class Planner:
    """It chooses the drafts that give the most tokens a second, from what steps of each size have cost.

    A GPU's steps are not timed: a step with drafts may round differently there, and timings would not repeat.
    """

    def __init__(self, *, timed: bool, mixture: bool) -> None:
        self._timed, self._steps = timed, 0
        self._row = _MIXTURE_ROW if mixture else _DENSE_ROW  # each token brings experts of its own to read
        self._seconds: dict[int, deque[float]] = {}  # by rows: the latest few steps
        self._used: set[int] = set()

    def note(self, rows: int, seconds: float) -> None:
        self._steps += 1
        if self._steps % _FORGET_AFTER == 0:
            self._seconds.clear()
        if rows in self._used:
            self._seconds.setdefault(rows, deque(maxlen=4)).append(seconds)
        self._used.add(rows)

    def too_many(self, sequences: int) -> bool:
        """Whether a batch is so large that drafts would not pay even if all were right, so need not be looked for."""
        return sequences > 1 and _ROWS[-1] / sequences <= _LEAST_GAIN * self._cost(_ROWS[-1], sequences)

    def choose[Key](self, guesses: dict[Key, Guess], sequences: int) -> dict[Key, list[int]]:
        offers = [(chance, key) for key, guess in guesses.items() for chance in guess.chances]
        offers.sort(key=lambda offer: -offer[0])
        best, chosen = _LEAST_GAIN, []
        for rows in _YOUNG_ROWS if self._steps < _YOUNG_STEPS else _ROWS:
            if len(taken := offers[: rows - sequences]) == rows - sequences > 0:
                gain = (1 + sum(chance for chance, _ in taken) / sequences) / self._cost(rows, sequences)
                if gain > best:
                    best, chosen = gain, [key for _, key in taken]
        return {key: guesses[key].ids[: chosen.count(key)] for key in dict.fromkeys(chosen)}

    def _cost(self, rows: int, sequences: int) -> float:
        """In plain steps."""
        if not self._timed:
            return 1 + sequences  # it cannot be queued ahead, and every sequence is padded to the longest draft
        unrecorded = rows not in self._used and self._steps < _YOUNG_STEPS
        return self._estimate(rows) / self._estimate(sequences) + unrecorded

    def _estimate(self, rows: int) -> float:
        timed = [size for size, steps in self._seconds.items() if len(steps) > 1]  # one may have been interrupted
        nearest = min(timed, key=lambda size: abs(size - rows), default=rows)
        usual, usual_nearest = (1 + self._row * (size - 1) for size in (rows, nearest))
        return min(self._seconds[nearest]) * usual / usual_nearest if timed else usual
