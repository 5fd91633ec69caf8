"""Pairs of replies packed into rows. Both replies of a pair follow one copy of its prompt."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gabctl import ops
from gabctl.data.batches.feed import Row, stacked
from gabctl.data.batches.packing import ChatBlocks, Profile
from gabctl.data.batches.prefixes import Prefix
from gabctl.data.corpus.records.pairs import Pair, Side
from gabctl.data.shards.folder import Document
from gabctl.model import Transformer
from gabctl.tokenizer.texts import shared_length


class _Fork(NamedTuple):
    """Where the two replies begin among a pair's joined ids. Each opens with the prompt's last id."""

    chosen: int
    rejected: int


def _side(side: Side, most: int) -> Side:
    """Up to the last id that is scored among the first `most`."""
    end = int(np.flatnonzero(side[1][:most]).max(initial=-1)) + 1
    return side[0][:end], side[1][:end]


class JoinedPairs(list[Document]):
    """Each pair as one document: the prompt, the chosen reply, then the rejected one.

    Replies are cut where a side passes the `context`, or both pass the `longest_row`. A pair with no difference left
    after that is left out.
    """

    def __init__(self, pairs: Sequence[Pair], context: int, longest_row: int = 0) -> None:
        self.forks: list[_Fork] = []
        self.places: list[int] = []  # of those that are kept, among all the pairs
        self.longest_row, cut = longest_row or 2 * context + 1, 0
        for place, pair in enumerate(pairs):
            sides, most = (pair.chosen, pair.rejected), context + 1
            fork = (
                min(
                    shared_length(pair.chosen[0].data, pair.rejected[0].data),
                    *(int(side[1].argmax()) for side in sides),
                )
                - 1
            )
            if sum(len(_side(side, most)[0]) for side in sides) - fork - 1 > self.longest_row:
                most = min((self.longest_row + 1 + fork) // 2, most)
            (chosen, in_chosen), (rejected, in_rejected) = (_side(side, most) for side in sides)
            if len(chosen) and len(rejected) and not np.array_equal(chosen, rejected):
                cut += any(scored[most:].any() for _, scored in sides)
                self.places.append(place)
                self.forks.append(_Fork(fork, len(chosen)))
                self.append(Document(np.append(chosen, rejected[fork:]), np.append(in_chosen, in_rejected[fork:])))
        self.shortfall = ""  # what to tell the user
        if (left_out := len(pairs) - len(self)) or cut:
            limit = f"a row of {longest_row:,}" if 0 < longest_row <= context else f"the context of {context:,}"
            self.shortfall = (
                f"{cut + left_out:,} of {len(pairs):,} pairs are too long for {limit} tokens: {cut:,} cut,"
                f" and {left_out:,} left out because their replies do not differ within it."
            )

    def lengths(self) -> np.ndarray:
        return np.array([len(ids) for ids, _ in self], np.int32)


class PairBlocks(ChatBlocks):
    """In a row's `replies`, 2n is the chosen reply of pair n and 2n + 1 the rejected one. n starts at `first`."""

    def __init__(
        self, pairs: JoinedPairs, length: int, seed: int, prefixes: Sequence[Prefix] = (), first: int = 0
    ) -> None:
        shortest = min((fork.chosen for fork in pairs.forks), default=0)  # no prefix may reach past a prompt
        prefixes = list(dict.fromkeys(prefix[:shortest] for prefix in prefixes if shortest))
        super().__init__(pairs, length, seed, pairs.longest_row, prefixes)
        self._forks, self._first = pairs.forks, first

    @classmethod
    def for_scoring(cls, pairs: JoinedPairs, suited_row: int) -> PairBlocks:
        profile = Profile.of(pairs, share_prefixes=True)
        return cls(pairs, profile.row_length(pairs.longest_row, suited_row), 0, profile.prefixes)

    def block(self, index: int, key: int = 0) -> Row:
        row, (members, prefix) = super().block(index), self.contents(index)
        holes, replies, end = np.zeros((len(row.ids), 2), np.int32), np.full(len(row.ids), -1), len(prefix)
        for member in members:
            chosen, rejected = (end + place - len(prefix) for place in self._forks[member])
            end += int(self._lengths[member]) - len(prefix) - 1
            holes[rejected:end] = chosen, rejected
            replies[chosen:end] = 2 * (self._first + member) + (np.arange(chosen, end) >= rejected)
        return row._replace(holes=holes, replies=replies)


def pairs_in(rows: Sequence[Row]) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the rows' pairs, and each token's reply, counted among those pairs alone; or -1.

    A row that comes twice, as where one pass ends and the next begins, counts twice.
    """
    numbers: list[np.ndarray] = []
    slots = []
    for row in rows:
        assert row.replies is not None
        own = np.unique(row.replies[row.replies >= 0] // 2)
        first = sum(len(earlier) for earlier in numbers) + np.searchsorted(own, row.replies // 2)
        numbers.append(own)
        slots.append(np.where(row.targets >= 0, 2 * first + row.replies % 2, -1))
    return np.concatenate(numbers), np.stack(slots).astype(np.int32)


def reply_logprobs(model: Transformer, rows: Sequence[Row]) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the pairs in rows of one shape, and the log-probabilities of their replies, `[pairs, 2]`."""
    numbers, slots = pairs_in(rows)
    losses = ops.view(model.token_losses(stacked(rows)))
    return numbers, -np.bincount(slots[slots >= 0], losses[slots >= 0], 2 * len(numbers)).reshape(-1, 2)
