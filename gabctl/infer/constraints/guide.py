"""One answer's way through its constraint."""

import re
from collections import deque
from collections.abc import Collection

import numpy as np

from gabctl.infer.constraints.constraint import Constraint, cause

_NEAR_THE_LIMIT = 256  # tokens, besides those of the shortest answer; further from it, no ending is kept ready
_LAST_STRETCH = 48  # tokens; before it, an answer may pass through a string for which no ending is found
_LONG_NUMBER = re.compile(rb"(\d{20}|\d[eE][-+]?\d\d)\Z")  # more digits than these add nothing to a float64
_ESCAPE = re.compile(rb"\\.")


class Guide:
    """It says which tokens may come next, and takes over if one would leave too few to complete the answer."""

    def __init__(self, constraint: Constraint, ends: Collection[int]) -> None:
        self._tokens, self._endings, self._ends = constraint.tokens, constraint.endings, list(ends)
        self._matcher = constraint.matcher.deep_copy()
        self._ending = constraint.shortest  # what completes the answer from here, if that is known
        self._near = _NEAR_THE_LIMIT + len(self._ending or ())
        self._closing: deque[int] = deque()
        self._text = bytearray()
        self.reserve = len(self._endings.merged(self._ending or []))  # the tokens that the shortest answer takes
        self.took_over = False
        self.error: str | None = None

    @property
    def done(self) -> bool:
        """Whether nothing more can follow."""
        return not self._closing if self.took_over else self._matcher.is_stopped()

    def allowed(self, *, spaced: bool) -> np.ndarray:
        """For each id, whether it may come next. If `spaced`, white space may lead the answer."""
        tokens = self._tokens
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=tokens.size, bitorder="little").view(bool)
        allowed[self._ends] = self._matcher.is_accepting()
        if not (self._text or spaced):
            allowed &= ~tokens.spaced
        elif self._in_long_number() and (others := allowed & ~tokens.numeric & ~tokens.spaced).any():
            allowed = others
        if self._matcher.is_error() or not allowed.any():
            self._fail()
            allowed[:] = True  # the draw is made, and then dropped
        return allowed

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
        if before is None or (left > _LAST_STRETCH if after is None else self._fits(after, left)):
            return True
        if not self._fits(before, left + 1):  # the limit is too low for any answer
            return True
        self._closing, self.took_over = deque(self._endings.merged(before) or self._ends[:1]), True
        return False

    def _next_ending(self, token: int, left: int) -> list[int] | None:
        """Most tokens either spell the start of the last ending or leave nearly all of it as good as it was."""
        if (last := self._ending) is not None:
            for skipped in range(min(len(self._tokens.texts[token]), len(last)), -1, -1):
                if self._endings.completes(self._matcher, last[skipped:]):
                    return last[skipped:]
        # A search that fails is slow, so it is not made at every token.
        return self._endings.find(self._matcher) if last is not None or left % 8 == 0 else None

    def _fits(self, ending: list[int], room: int) -> bool:
        return len(ending) <= room or len(self._endings.merged(ending)) <= room

    def _in_long_number(self) -> bool:
        return bool(_LONG_NUMBER.search(self._text[-20:])) and _ESCAPE.sub(b"", self._text).count(b'"') % 2 == 0

    def _fail(self) -> None:
        reason = cause(self._matcher) or "the vocabulary has no token that may come next"
        self.error = f"the answer could not be held to its schema: {reason}. Simplify the schema."
