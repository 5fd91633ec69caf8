"""Running a mixture on passages, and noting which experts each token went to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from gabctl import ops
from gabctl.data import Document
from gabctl.data.batches.prefixes import common_prefixes
from gabctl.errors import InputError
from gabctl.experts.passages import count_tokens
from gabctl.formats import ModelFile, StoredModel, runnable
from gabctl.model.transformer import Pass
from gabctl.progress import ShowProgress, no_progress
from gabctl.quantize.moments import NOT_FINITE

_ROW_TOKENS = 1024  # enough for each of many experts to multiply at speed


@dataclass(frozen=True)
class Observation:
    """An opening that conversations share, such as a system message, is here once, as it is in training."""

    ids: np.ndarray  # [tokens]
    starts: np.ndarray  # [passages]: where each begins among those
    experts: int
    chosen: np.ndarray  # [blocks, tokens, choices]: the experts, with the likeliest first
    shares: np.ndarray  # the same shape: what each one's output was multiplied by
    norms: np.ndarray  # the same shape: the L2 norm of that output

    def sums(self, amounts: np.ndarray) -> np.ndarray:
        """`[blocks, experts]`, from an amount for each assignment."""
        pairs = zip(self.chosen, amounts, strict=True)
        return np.stack([np.bincount(chosen.ravel(), own.ravel(), self.experts) for chosen, own in pairs])

    @property
    def load(self) -> np.ndarray:
        """`[blocks, experts]`: each one's share of its block's assignments."""
        return self.sums(np.ones_like(self.shares)) / self.chosen[0].size


def require_mixture(model: ModelFile) -> None:
    if not model.config.experts:
        raise InputError(f"{model.files[0]} is dense, so it has no experts. `gabctl experts grow` makes it a mixture.")


def _groups(pieces: Sequence[np.ndarray]) -> Iterator[slice]:
    first = tokens = 0
    for number, piece in enumerate(pieces, 1):
        tokens += len(piece)
        if tokens >= _ROW_TOKENS or number == len(pieces):
            yield slice(first, number)
            first, tokens = number, 0


def observe(stored: StoredModel, passages: Sequence[Document], progress: ShowProgress = no_progress) -> Observation:
    conversations = [passage for passage in passages if passage.scored is not None]
    opening = np.array(next(iter(common_prefixes(conversations)), ()), np.int32)
    shared = [len(opening) * np.array_equal(ids[: len(opening)], opening) for ids, _ in passages]
    pieces = [ids[skipped:] for (ids, _), skipped in zip(passages, shared, strict=True)]
    model, rows = runnable(stored), []

    def run(group: slice) -> list[np.ndarray]:
        """One row, in which the group's passages follow the opening."""
        ids, blocks = np.concatenate([opening, *pieces[group]]), []
        lengths = [len(opening), *map(len, pieces[group])]
        starts, skips = (
            mx.array(np.repeat(np.array(values, np.int32), lengths)[None])
            for values in (np.cumsum([0, *lengths[:-1]]), [0, *shared[group]])
        )
        routing = ops.Routing(0, observe=lambda *arrays: blocks.append(arrays))
        model(mx.array(ids), Pass(ops.Rows(1, starts, skips if len(opening) else None), model.precision, routing))
        return [np.stack(arrays)[:, len(opening) if group.start else 0 :] for arrays in zip(*blocks, strict=True)]

    with progress("Observing the experts", count_tokens(passages) - sum(shared), "tokens") as advance:
        for group in _groups(pieces):
            rows.append(run(group))
            advance(sum(map(len, pieces[group])))
    stored.check()
    chosen, shares, norms = (np.concatenate(arrays, axis=1) for arrays in zip(*rows, strict=True))
    if not np.isfinite(shares * norms).all():
        raise InputError(NOT_FINITE)
    starts = np.unique(np.cumsum([0, len(opening), *map(len, pieces[:-1])]))
    return Observation(np.concatenate([opening, *pieces]), starts, stored.config.experts, chosen, shares, norms)
