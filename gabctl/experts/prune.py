"""Keeping the experts that a text needs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gabctl import ops
from gabctl.data import Document
from gabctl.errors import InputError
from gabctl.experts.observing import Observation, observe
from gabctl.experts.passages import count_tokens, cut
from gabctl.formats import StoredModel, runnable
from gabctl.infer.scoring import Comparison, compare_documents, token_sizes
from gabctl.model import ModelConfig, tensors
from gabctl.progress import ShowProgress, no_progress

_HELD_OUT_EVERY = 5  # passages


class Pruning(NamedTuple):
    model: StoredModel
    kept: np.ndarray  # [blocks, experts]: their numbers in the whole model, rising
    observation: Observation  # of the whole model, on the passages that ranked the experts
    cost: Comparison  # of the whole model with the pruned one, on the other passages


def pruned_config(config: ModelConfig, experts: int) -> ModelConfig:
    least, most = config.experts_per_token, config.experts - 1
    if not least <= experts <= most:
        way_out = f"Set --experts from {least} to {most}." if least <= most else "It cannot be pruned."
        raise InputError(f"the model has {config.experts} experts in a block, and a token needs {least}. {way_out}")
    return replace(config, experts=experts)


def importance(observation: Observation) -> np.ndarray:
    """`[blocks, experts]`: the energy that each added to the tokens' states. A rare expert can matter by being loud."""
    return observation.sums(np.square(observation.shares * observation.norms, dtype=np.float64))


def highest(scores: np.ndarray, count: int) -> np.ndarray:
    return np.sort(np.argsort(-scores, kind="stable")[:, :count])


def keep(stored: StoredModel, kept: np.ndarray) -> StoredModel:
    """The model with only these experts, `[blocks, experts]`. Their weights stay where they are stored."""
    weights = dict(stored.weights)
    for name, tensor in tensors(stored.config).items():
        if tensor.stacked or tensor.role == "router":
            weight, numbers = weights[name], kept[int(name.split(".")[2])].tolist()
            weights[name] = tuple(weight[e] for e in numbers) if tensor.stacked else ops.to_float32(weight)[numbers]
    return replace(stored, config=pruned_config(stored.config, kept.shape[1]), weights=weights)


def hold_out(passages: Sequence[Document]) -> tuple[list[Document], list[Document]]:
    """Those to rank the experts on, and those to measure the cost on. A short text is cut finer for it."""
    if len(passages) < _HELD_OUT_EVERY and passages[0].scored is None:
        length = max(count_tokens(passages) // _HELD_OUT_EVERY, 2)
        passages = [piece for passage in passages for piece in cut(passage, length)]
    ranking, held_out = list(passages), list(passages[1::_HELD_OUT_EVERY])
    del ranking[1::_HELD_OUT_EVERY]
    if not any(len(ids) > 1 and (scored is None or scored[1:].any()) for ids, scored in held_out):
        raise InputError("the text is too short to rank the experts on one part and score another. Give more text.")
    return ranking, held_out


def prune(
    stored: StoredModel, experts: int, passages: Sequence[Document], progress: ShowProgress = no_progress
) -> Pruning:
    assert stored.vocabulary is not None
    ranking, held_out = hold_out(passages)
    observation = observe(stored, ranking, progress)
    kept = highest(importance(observation), experts)
    pruned, sizes = keep(stored, kept), token_sizes(stored.vocabulary, markers=False)
    scored = sum(len(ids) - 1 if scored is None else int(scored[1:].sum()) for ids, scored in held_out)
    with progress("Scoring", scored, "tokens") as advance:
        cost = compare_documents(runnable(stored), runnable(pruned), held_out, sizes, advance=lambda n: advance(int(n)))
    return Pruning(pruned, kept, observation, cost)
