"""Groups of replies as rows to train on, holding only what has a gradient."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import mlx.core as mx

from gabctl import ops
from gabctl.tokenizer.texts import shared_length
from gabctl.train.objectives.policy_gradient import Rollouts

_SHORTEST_GPU_ROW = 128

type Ids = tuple[int, ...]


class Group(NamedTuple):
    prompt: Sequence[int]
    replies: Sequence[Sequence[int]]
    advantages: Sequence[float]


class _Token(NamedTuple):
    """The fields of `Rollouts`. The defaults are those of an opening that the whole row shares."""

    id: int
    target: int = -1
    start: int = 0
    real: bool = True
    shared: int = 0
    hole: tuple[int, int] = 0, 0
    advantage: float = 0.0


def _common(sequences: Sequence[Ids]) -> Ids:
    """What all of them open with."""
    first, last = min(sequences, default=()), max(sequences, default=())
    return first[: shared_length(first, last)]


def _forked(group: Group) -> tuple[Ids, dict[Ids, float]]:
    """A group's opening, and each way that it goes on, from the last token that all have, with its advantage.

    Equal replies are one. A group's advantages add up to 0, so tokens that all its replies open with have no gradient.
    """
    summed: defaultdict[Ids, float] = defaultdict(float)
    for reply, advantage in zip(group.replies, group.advantages, strict=True):
        summed[*group.prompt, *reply] += advantage
    if len(distinct := [ids for ids in summed if summed[ids]]) < 2:
        return (), {}
    fork = len(_common(distinct)) - 1
    return distinct[0][:fork], {ids[fork:]: summed[ids] for ids in distinct}


def _rows(groups: Sequence[Group], longest: int) -> Iterator[list[_Token]]:
    """What all prompts open with, then each prompt and its replies. A group that overflows repeats its prompt."""
    forked = [(opening, replies) for opening, replies in map(_forked, groups) if replies]
    common = _common([opening for opening, _ in forked])
    row, shared = list(map(_Token, common)), len(common)
    for opening, replies in forked:
        start = first = -1  # of the prompt and of its first reply, once they are in the row
        for ids, advantage in replies.items():
            if len(row) > shared and len(row) + (len(opening) - shared) * (start < 0) + len(ids) - 1 > longest:
                yield row
                row, start = row[:shared], -1
            if start < 0:
                start, first = len(row), len(row) + len(opening) - shared
                row += [_Token(token, start=start, shared=shared) for token in opening[shared:]]
            hole = first, len(row)
            row += [_Token(token, target, start, True, shared, hole, advantage) for token, target in pairwise(ids)]
    if forked:
        yield row


def micro_batches(groups: Sequence[Group], longest: int) -> list[Rollouts]:
    """Each is a row. A GPU compiles the step again for each length, so there it is padded to a power of two."""
    batches, padded = [], ops.current_device() == "gpu"
    for row in _rows(groups, 1 << longest.bit_length() - 1 if padded else longest):
        if padded:
            length = max(1 << (len(row) - 1).bit_length(), _SHORTEST_GPU_ROW)
            row = row + [_Token(0, real=False)] * (length - len(row))
        batches.append(Rollouts(*(mx.array([column]) for column in zip(*row, strict=True))))
    return batches
