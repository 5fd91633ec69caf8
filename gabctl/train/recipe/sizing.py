"""The faster recipe for a given size."""

import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gabctl.errors import InputError
from gabctl.model import ModelConfig, count_parameters
from gabctl.train.recipe import Tables, built_in, overlay, read_tables

TOKENS_PER_PARAMETER = 20  # active ones; about the best use of a fixed amount of compute
MOST_PASSES = 4  # text that is seen more often than this adds little
MIXTURE_FROM = 3  # different tokens for each active parameter; docs/faster-training.md has the measurement
_HEAD = 64
DIMS = range(_HEAD, 4096 + 1, _HEAD)
_CLOSE_ENOUGH = 0.05  # as a log ratio of parameter counts


class Corpus(NamedTuple):
    path: Path
    vocab: int
    tokens: int | None  # None if the data is not there yet


class Plan(NamedTuple):
    config: ModelConfig
    tokens: int
    tokens_per_second: float | None = None  # if it was measured


def shape(dim: int, vocab: int, *, dense: bool) -> ModelConfig:
    """The family of shapes that runs through `mini` and Gab 1B."""
    return ModelConfig(
        vocab=vocab,
        dim=dim,
        layers=max(2, round(4 + (dim - 256) * 9 / 512)),
        heads=dim // _HEAD,
        hidden=(4 if dense else 2) * dim,
        experts=0 if dense else min(max(8 * (dim // 192), 8), 32),
        context=min(max(1 << int(math.log2(dim**2 / 256)), 256), 2048),
    )


def fast_tables(config: ModelConfig, tokens: int, tokens_per_step: int = 0) -> Tables:
    """`gab1b-fast` for another shape and length.

    The step and the learning rate follow power laws from the measured runs of `mini` to Gab 1B's.
    """
    suited = 1 << round(math.log2(2048 * (tokens / 2e6) ** 0.31))
    tokens_per_step = tokens_per_step or min(max(suited, 1024, config.context), 32_768)
    steps = max(tokens // tokens_per_step, 1)
    lr = 8e-3 * (256 / config.dim) ** 0.5 * (max(steps, 200) / 200) ** -0.2
    keys = "vocab", "dim", "layers", "heads", "hidden", "experts", "context"
    fast = read_tables(built_in()["gab1b-fast"])
    return {
        "model": {key: getattr(config, key) for key in keys},
        "train": {"steps": steps, "tokens_per_step": tokens_per_step, "init": fast["train"]["init"]},
        "optimizer": fast["optimizer"] | {"lr": float(f"{lr:.2g}"), "warmup": 0.05 if steps < 10_000 else 0.01},
    }


def tables(plan: Plan, corpus: Corpus) -> Tables:
    held_out = min(max(plan.tokens // 100, 8192), 262_144)
    changes: Tables = {"data": {"path": str(corpus.path)}, "train": {"eval_tokens": held_out}}
    written = overlay(fast_tables(plan.config, plan.tokens), changes)
    if corpus.tokens is None:
        del written["model"]["vocab"]  # so that it takes the data's
    return written


def suited_tokens(config: ModelConfig) -> int:
    return TOKENS_PER_PARAMETER * count_parameters(config, active=True)


def most_tokens(corpus: Corpus) -> float:
    return math.inf if corpus.tokens is None else MOST_PASSES * corpus.tokens


def mixture_pays(plan: Plan, corpus: Corpus) -> bool:
    """Each expert sees only part of the text, so they need enough of it. Text that is repeated counts once."""
    different = min(plan.tokens, corpus.tokens or math.inf)
    return different >= MIXTURE_FROM * count_parameters(plan.config, active=True)


def for_size(parameters: float, corpus: Corpus, *, dense: bool) -> Plan:
    """The nearest `dim` of the family that comes close enough through its `layers`, or else its `hidden`."""

    def miss(config: ModelConfig) -> float:
        return abs(math.log(count_parameters(config) / parameters))

    def fitted(width: ModelConfig) -> ModelConfig:
        config = min((replace(width, layers=layers) for layers in range(1, 4 * width.layers + 1)), key=miss)
        if miss(config) <= _CLOSE_ENOUGH:
            return config
        return min((replace(config, hidden=config.hidden * eighths // 8) for eighths in range(4, 13)), key=miss)

    family = [shape(dim, corpus.vocab, dense=dense) for dim in DIMS]
    smallest, largest = map(count_parameters, (replace(family[0], layers=1), family[-1]))
    if not 0.8 * smallest <= parameters <= largest:
        raise InputError(
            f"--size must be from {smallest:,} to {largest:,} parameters with {corpus.vocab:,} ids, as in --size 25M."
        )
    config = min(map(fitted, sorted(family, key=miss)[:2]), key=lambda config: max(miss(config), _CLOSE_ENOUGH))
    return Plan(config, int(min(suited_tokens(config), most_tokens(corpus))))
