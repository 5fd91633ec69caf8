"""Cached sequences, and the choice of one for a new prompt."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from gabctl import ops
from gabctl.model import Transformer

WORTH_SHARING = 16  # tokens; a shorter prefix is computed again rather than copied or waited for


@dataclass(eq=False)
class Slot:
    """A sequence of `length` ids, of which the cache holds the first `cache.length`."""

    cache: ops.Cache
    ids: np.ndarray
    length: int = 0
    prompt_length: int = 0
    owner: Hashable = None

    @property
    def pending(self) -> int:
        return self.length - self.cache.length

    def shared(self, prompt: np.ndarray, owner: Hashable) -> int:
        """How many of the first ids are the same. Another owner shares none, so cannot learn what this one sent."""
        most = min(self.length, len(prompt)) if owner == self.owner else 0
        different = np.flatnonzero(self.ids[:most] != prompt[:most])
        return int(different[0]) if len(different) else most

    def cached(self, prompt: np.ndarray, owner: Hashable) -> int:
        return min(self.shared(prompt, owner), self.cache.length)

    def rewind(self) -> None:
        """Drop what the cache was given beyond the accepted ids, so that the last of them is fed next."""
        self.cache.length = min(self.cache.length, self.length - 1)

    def append(self, token: int, pinned: int) -> None:
        """Past the context, start again from the latest three quarters: one pass then serves many tokens.

        The first `pinned` ids stay, since a model that expects a start token goes astray without it.
        """
        self.ids[self.length] = token
        self.length += 1
        if self.length > self.cache.capacity:
            kept = max(self.cache.capacity * 3 // 4, pinned + 1)
            self.ids[pinned:kept] = self.ids[self.length - kept + pinned : self.length]
            self.length, self.cache.length = kept, 0


class Slots:
    """Never more than `count` caches. An idle one keeps its text until its memory is needed."""

    def __init__(self, transformer: Transformer, count: int) -> None:
        self._transformer, self.count = transformer, count
        self._idle: list[Slot] = []  # least recently used first
        self._busy: list[Slot] = []

    @property
    def free(self) -> int:
        return self.count - len(self._busy)

    def worth_waiting(self, prompt: np.ndarray, owner: Hashable) -> bool:
        """Whether much more of this prompt is about to be cached by another sequence than is cached now."""
        coming = max((slot.shared(prompt, owner) for slot in self._busy if slot.pending > 1), default=0)
        return coming >= WORTH_SHARING and coming >= self._best(prompt, owner)[1] + WORTH_SHARING

    def take(self, prompt: np.ndarray, owner: Hashable, reusable: int) -> Slot:
        """A slot for this prompt, with as many of its first `reusable` tokens cached as can be had."""
        best, cached = self._best(prompt[:reusable], owner)
        full = len(self._idle) + len(self._busy) == self.count
        # A prompt that repeats or extends a slot's last one is the same conversation, which may overwrite it.
        if best is not None and best in self._idle and cached >= max(best.prompt_length - 1, 1):
            slot = best
        else:
            slot = self._idle[0] if full else self._new_slot()
        if best is not None and best is not slot and cached >= WORTH_SHARING:
            slot.cache = ops.copy_cache(best.cache, cached)
        else:
            slot.cache.length = slot.cached(prompt[:reusable], owner)
        slot.ids[: len(prompt)], slot.owner = prompt, owner
        slot.length = slot.prompt_length = len(prompt)
        self._idle.remove(slot)
        self._busy.append(slot)
        return slot

    def release(self, slot: Slot) -> None:
        slot.length = slot.cache.length = min(slot.length, slot.cache.length)
        self._busy.remove(slot)
        self._idle.append(slot)

    def _best(self, prompt: np.ndarray, owner: Hashable) -> tuple[Slot | None, int]:
        offers = ((slot, slot.cached(prompt, owner)) for slot in [*self._idle, *self._busy])
        return max(offers, key=lambda offer: offer[1], default=(None, 0))

    def _new_slot(self) -> Slot:
        cache = self._transformer.new_cache()
        self._idle.append(Slot(cache, np.zeros(cache.capacity + 1, np.int32)))
        return self._idle[-1]
