"""What an observation says about the experts: which are dead or overloaded, and what each one favours."""

from dataclasses import dataclass

import numpy as np

from gabctl.experts.observing import Observation
from gabctl.tokenizer import Vocabulary

DEAD_BELOW = 0.02  # of an even share
_OVERLOADED_ABOVE = 3.0
_FAVOURITES = 8
_DOUBT = 3  # occurrences added to each token's, so that one which came once does not lead by chance


@dataclass(frozen=True)
class Usage:
    name: str
    observation: Observation
    load: np.ndarray  # [blocks, experts]
    overloaded_above: float  # times an even share
    favourites: list[list[list[str]]]  # by block and expert, the most favoured token first

    @property
    def relative_load(self) -> np.ndarray:
        """1 is an even share."""
        return self.load * self.observation.experts

    @property
    def dead(self) -> list[list[int]]:
        return [np.flatnonzero(block < DEAD_BELOW).tolist() for block in self.relative_load]

    @property
    def overloaded(self) -> list[list[int]]:
        return [np.flatnonzero(block > self.overloaded_above).tolist() for block in self.relative_load]

    def difference(self, other: Usage) -> np.ndarray:
        """For each block, the share of the assignments that would have to move to make the two loads equal."""
        return np.abs(self.load - other.load).sum(axis=1) / 2


def _favourites(observation: Observation, vocabulary: Vocabulary) -> list[list[list[str]]]:
    """The tokens that gave an expert the most weight beyond what chance would, in standard errors."""
    ids, kinds, counts = np.unique(observation.ids, return_inverse=True, return_counts=True)
    texts, blocks = [vocabulary.tokens[i].decode(errors="backslashreplace") for i in ids], []
    for chosen, shares in zip(observation.chosen, observation.shares, strict=True):
        weights = np.zeros((observation.experts, len(ids)))
        np.add.at(weights, (chosen, kinds[:, None]), shares)
        expected = weights.sum(axis=1, keepdims=True) * counts / counts.sum()
        scores = (weights - expected) / np.sqrt(counts + _DOUBT)
        best = np.argsort(-scores, kind="stable")[:, :_FAVOURITES]
        blocks.append([[texts[i] for i in own if row[i] > 1e-9] for row, own in zip(scores, best, strict=True)])
    return blocks


def usage_of(name: str, observation: Observation, vocabulary: Vocabulary) -> Usage:
    """No expert can have more than every token, so with few experts the limit is halfway from even to that."""
    most = observation.experts / observation.chosen.shape[-1]
    limit = min(_OVERLOADED_ABOVE, (1 + most) / 2 if most > 1 else np.inf)
    return Usage(name, observation, observation.load, limit, _favourites(observation, vocabulary))


def telling_block(usages: list[Usage]) -> int:
    """The one in which two texts differ most, or in which one text's load is least even."""
    first, *others = usages
    return int((first.difference(others[0]) if others else first.load.std(axis=1)).argmax())
