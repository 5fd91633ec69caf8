"""Writing the faster recipe for a given size, or for a given time on this machine."""

import logging
import math
import tempfile
import time
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from gabctl.errors import InputError
from gabctl.model import Batch, ModelConfig, count_parameters
from gabctl.train import budget
from gabctl.train.job import Job, Request, prepare
from gabctl.train.recipe import Tables, built_in, overlay, read_tables, to_recipe, to_toml
from gabctl.train.step import Trainer

log = logging.getLogger(__name__)

TOKENS_PER_PARAMETER = 20  # active ones; about the best use of a fixed amount of compute
MOST_PASSES = 4  # text that is seen more often than this adds little
_HEAD = 64
_WIDTHS = range(_HEAD, 4096 + 1, _HEAD)
_CLOSE_ENOUGH = 0.05  # as a log ratio of parameter counts
_FEWEST_STEPS = 20
_TIMED_SECONDS = 1.5
_START_SECONDS, _TRAINING_SHARE = 3, 0.9  # the rest goes to held-out losses and checkpoints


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

    The step and the rate follow power laws from the measured runs of `mini` to Gab 1B's.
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


def _suited_tokens(config: ModelConfig) -> int:
    return TOKENS_PER_PARAMETER * count_parameters(config, active=True)


def _most_tokens(corpus: Corpus) -> float:
    return math.inf if corpus.tokens is None else MOST_PASSES * corpus.tokens


def for_size(parameters: float, corpus: Corpus, *, dense: bool) -> Plan:
    """The nearest width of the family that comes close enough through its number of blocks, or else its `hidden`."""

    def miss(config: ModelConfig) -> float:
        return abs(math.log(count_parameters(config) / parameters))

    def fitted(width: ModelConfig) -> ModelConfig:
        config = min((replace(width, layers=layers) for layers in range(1, 4 * width.layers + 1)), key=miss)
        if miss(config) <= _CLOSE_ENOUGH:
            return config
        return min((replace(config, hidden=config.hidden * eighths // 8) for eighths in range(4, 13)), key=miss)

    family = [shape(dim, corpus.vocab, dense=dense) for dim in _WIDTHS]
    smallest, largest = map(count_parameters, (replace(family[0], layers=1), family[-1]))
    if not 0.8 * smallest <= parameters <= largest:
        raise InputError(
            f"--size must be from {smallest:,} to {largest:,} parameters with {corpus.vocab:,} ids, as in --size 25M."
        )
    config = min(map(fitted, sorted(family, key=miss)[:2]), key=lambda config: max(miss(config), _CLOSE_ENOUGH))
    return Plan(config, int(min(_suited_tokens(config), _most_tokens(corpus))))


def _job(plan: Plan, corpus: Corpus) -> Job:
    written = overlay(tables(plan, corpus), {"model": {"vocab": plan.config.vocab}})
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "recipe.toml")
        path.write_text(to_toml(to_recipe(written)), "utf-8")
        return prepare(Request("pretrain", str(path)), None, 1, dry=True)


def tokens_per_second(job: Job) -> float:
    """Time real steps, on random ids."""
    log.info(f"Timing a model of {count_parameters(job.config):,} parameters.")
    stage, random = job.stages[0], np.random.default_rng(0)
    rows = min(max(job.recipe.train.micro_tokens // stage.context, 1), stage.rows)
    ids = random.integers(job.config.vocab, size=(stage.rows // rows, 2, rows, stage.context), dtype=np.int32)
    batches = [Batch(mx.array(inputs), mx.array(targets)) for inputs, targets in ids]
    trainer, lr = Trainer(job.config, job.weights(), job.recipe), job.recipe.optimizer.lr / 100
    for _ in range(job.recipe.optimizer.experts_every):  # until every kernel is compiled
        trainer.step(batches[:1], lr)
    began = time.monotonic()
    for steps in count(1):
        trainer.step(batches, lr)
        if (took := time.monotonic() - began) >= _TIMED_SECONDS:
            return steps * stage.rows * stage.context / took
    raise AssertionError("the clock stands still")


def _timed(plan: Plan, seconds: float, corpus: Corpus) -> Plan:
    """The plan's shape with as many tokens as fit the time."""
    job = _job(plan, corpus)
    if budget.memory_shortfall(job, 1):
        needed = budget.estimate(job).memory / 1e9
        raise InputError(f"this model needs about {needed:,.1f} GB, so it cannot be timed here. Lower --size.")
    speed = tokens_per_second(job)
    tokens = speed * (seconds - _START_SECONDS) * _TRAINING_SHARE
    if tokens < (fewest := _FEWEST_STEPS * job.recipe.train.tokens_per_step):
        least = fewest / speed / _TRAINING_SHARE + _START_SECONDS
        raise InputError(f"{_FEWEST_STEPS} steps take {math.ceil(least):,} s here. Raise --time, or lower --size.")
    return Plan(plan.config, int(min(tokens, _most_tokens(corpus))), speed)


def for_time(seconds: float, parameters: float | None, corpus: Corpus, *, dense: bool) -> Plan:
    """The given size, or else the largest that fits the memory and gets its share of tokens."""
    if parameters:
        return _timed(for_size(parameters, corpus, dense=dense), seconds, corpus)
    family = [shape(dim, corpus.vocab, dense=dense) for dim in _WIDTHS]
    plan = _timed(Plan(family[0], _suited_tokens(family[0])), seconds, corpus)
    while True:
        # A wider model does more work a second, so one timing's estimate for the next errs on the safe side.
        assert plan.tokens_per_second
        work = plan.tokens_per_second * count_parameters(plan.config, active=True) * seconds * _TRAINING_SHARE
        wider = (
            Plan(config, int(min(work / count_parameters(config, active=True), _most_tokens(corpus))))
            for config in reversed(family)
            if config.dim > plan.config.dim
        )
        fed = (other for other in wider if other.tokens >= _suited_tokens(other.config))
        if not (fitting := next((other for other in fed if not budget.memory_shortfall(_job(other, corpus), 1)), None)):
            return plan
        plan = _timed(fitting, seconds, corpus)
