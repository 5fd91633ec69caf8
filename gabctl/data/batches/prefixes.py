"""The tokens that many conversations open with, such as a system message. A row computes them only once."""

from collections.abc import Iterable, Sequence
from itertools import chain, count
from statistics import mode

import numpy as np

from gabctl.data.shards.folder import Document

type Prefix = tuple[int, ...]

_LEAST_SAVING = 0.05  # of all tokens


def _unscored_opening(conversation: Document) -> Prefix:
    """The ids before the first one whose target is scored."""
    assert conversation.scored is not None
    return tuple(conversation.ids[: max(conversation.scored.argmax() - 1, 0)].tolist())


def _best_prefix(openings: list[Prefix]) -> tuple[int, Prefix]:
    """Follow the commonest token at each position. Returns the most tokens that a prefix on that path saves, and it."""
    best: tuple[int, Prefix] = 0, ()
    for position in count():
        if len(openings := [opening for opening in openings if len(opening) > position]) < 2:
            break
        token = mode(opening[position] for opening in openings)
        openings = [opening for opening in openings if opening[position] == token]
        if (saving := (position + 1) * (len(openings) - 1)) > best[0]:
            best = saving, openings[0][: position + 1]
    return best


def common_prefixes(sample: Sequence[Document]) -> list[Prefix]:
    """Those that are worth sharing, the longest first."""
    openings, tokens = list(map(_unscored_opening, sample)), sum(len(ids) for ids, _ in sample)
    prefixes: list[Prefix] = []
    while (best := _best_prefix(openings))[0] > _LEAST_SAVING * tokens:
        prefixes.append(prefix := best[1])
        openings = [opening for opening in openings if opening[: len(prefix)] != prefix]
    return sorted(prefixes, key=len, reverse=True)


def match_prefixes(conversations: Iterable[Document], prefixes: Sequence[Prefix]) -> tuple[np.ndarray, np.ndarray]:
    """Each conversation's prefix, by its number or -1, and its length up to the last id that is scored."""
    patterns = [(len(prefix), np.array(prefix, np.int32).tobytes()) for prefix in prefixes]

    def match(conversation: Document) -> tuple[int, int]:
        assert conversation.scored is not None
        ids, scored = conversation.ids.tobytes(), conversation.scored.tobytes()  # many times faster than NumPy on these
        first = scored.find(True)
        matching = (number for number, (size, start) in enumerate(patterns) if size < first and ids.startswith(start))
        return next(matching, -1), scored.rfind(True) + 1

    pairs = np.fromiter(chain.from_iterable(map(match, conversations)), np.int32)
    return pairs[0::2], pairs[1::2]
