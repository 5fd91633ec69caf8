"""One answer's way through its constraint."""

import re
from collections import deque
from collections.abc import Collection

import numpy as np

from gabctl.infer.constraints.constraint import Constraint, cause

_NEAR_THE_LIMIT = 256  # tokens, besides those of the shortest answer; further from it, no ending is kept ready
_LAST_STRETCH = 48  # tokens; before it, an answer may pass through a string for which no ending is found
_SLACK = 8  # tokens that the tail of an ending may take beyond the whole's, since it is split differently
# For each byte of a mask, what is added to its eight tokens' logits.
_SHIFTS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.float32(0), np.float32(-np.inf))
_LONG_NUMBER = re.compile(rb"(\d{40}|\d[eE][-+]?\d{3})\Z")  # beyond 128-bit integers and float64's exponents
_ESCAPE = re.compile(rb"\\.")


class Guide:
    """It says which tokens may come next, and takes over if one would leave too few to complete the answer."""

    def __init__(self, constraint: Constraint, ends: Collection[int]) -> None:
        self._tokens, self._endings, self._ends = constraint.tokens, constraint.endings, list(ends)
        self._matcher = constraint.matcher.deep_copy()
        self._ending = constraint.shortest  # what completes the answer from here, if that is known
        self._near = _NEAR_THE_LIMIT + len(self._ending or ()) if constraint.closes else 0
        self._closing: deque[int] = deque()
        self._text = bytearray()
        self.reserve = len(self._endings.merged(self._ending or []))  # the tokens that the shortest answer takes
        self._size = self.reserve  # those of the ending, when it was last counted
        self.took_over = False
        self.error: str | None = None

    @property
    def done(self) -> bool:
        """Whether nothing more can follow."""
        if self.took_over:
            return not self._closing
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def shifts(self, *, spaced: bool) -> np.ndarray:
        """0 for each id that may come next, and -inf for the rest. If `spaced`, white space may lead the answer."""
        tokens, mask = self._tokens, np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        shifts = _SHIFTS.take(mask, axis=0).ravel()[: tokens.size]
        shifts[self._ends] = 0 if self._matcher.is_accepting() else -np.inf
        if not (self._text or spaced):
            shifts[tokens.spaced] = -np.inf
        elif self._in_long_number() and shifts[~(tokens.numeric | tokens.spaced)].max() == 0:
            shifts[tokens.numeric] = -np.inf
        if self._matcher.is_error() or shifts.max() < 0:
            self._fail()
            shifts[:] = 0  # the draw is made, and then dropped
        return shifts

    def take(self, token: int, left: int) -> int:
        """Go on by the token that was drawn, or by the one returned in its place. At most `left` more may follow."""
        if not self.took_over:
            if token in self._ends or self.error:
                return token
            if self._leaves_room(token, left):
                self._text += self._tokens.texts[token]
                return token
        return self._closing.popleft()

    def _leaves_room(self, token: int, left: int) -> bool:
        if not self._matcher.consume_token(token):
            self._fail()
            return True
        before = self._ending
        self._ending = after = self._next_ending(token, left) if left < self._near else None
        if before is None or not self._near or (left > _LAST_STRETCH if after is None else self._fits(after, left)):
            return True
        closing = self._endings.merged(before) or self._ends[:1]
        if not 0 < len(closing) <= left + 1:  # the limit is too low for any answer
            return True
        self._closing, self.took_over = deque(closing), True
        return False

    def _next_ending(self, token: int, left: int) -> list[int] | None:
        """Most tokens either spell the start of the last ending or leave nearly all of it as good as it was."""
        if (last := self._ending) is not None:
            text = self._tokens.texts[token]
            if self._endings.starts_with(last, text):
                return last[len(text) :]
            for skipped in range(min(len(text), len(last)), -1, -1):
                if self._endings.completes(self._matcher, last[skipped:]):
                    return last[skipped:]
        elif left % 8:  # a search that fails is slow, so it is not made at every token
            return None
        found = self._endings.find(self._matcher)
        self._size = len(found or ())
        return found

    def _fits(self, ending: list[int], room: int) -> bool:
        if min(len(ending), self._size + _SLACK) <= room:
            return True
        self._size = len(self._endings.merged(ending))
        return self._size <= room

    def _in_long_number(self) -> bool:
        """Digits in free text or in a string are left alone."""
        if not _LONG_NUMBER.search(self._text[-40:]) or self._endings.in_text(self._matcher):
            return False
        return _ESCAPE.sub(b"", self._text).count(b'"') % 2 == 0

    def _fail(self) -> None:
        reason = cause(self._matcher) or "the vocabulary has no token that may come next"
        self.error = f"the answer could not be held to its schema: {reason}. Simplify the schema."
