"""Sizing a recipe for a given time, by timing steps on this machine."""

import logging
import math
import tempfile
import time
from pathlib import Path

import mlx.core as mx
import numpy as np

from gabctl.errors import InputError
from gabctl.model import Batch, count_parameters
from gabctl.train import budget
from gabctl.train.job import Job, Request, resolve
from gabctl.train.recipe import overlay, to_recipe, to_toml
from gabctl.train.recipe.sizing import DIMS, Corpus, Plan, for_size, most_tokens, shape, suited_tokens, tables
from gabctl.train.step import Trainer

log = logging.getLogger(__name__)

_FEWEST_STEPS = 20
_TIMED_SECONDS = 1.5
_START_SECONDS, _TRAINING_SHARE = 3, 0.9  # the rest goes to held-out losses and checkpoints


def _job(plan: Plan, corpus: Corpus) -> Job:
    written = overlay(tables(plan, corpus), {"model": {"vocab": plan.config.vocab}})
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "recipe.toml")
        path.write_text(to_toml(to_recipe(written)), "utf-8")
        return resolve(Request("pretrain", str(path)), dry=True)


def tokens_per_second(job: Job) -> float:
    """Time real steps, on random ids."""
    log.info(f"Timing a model of {count_parameters(job.config):,} parameters.")
    stage, random = job.stages[0], np.random.default_rng(0)
    rows = min(max(job.recipe.train.micro_tokens // stage.context, 1), stage.rows)
    ids = random.integers(job.config.vocab, size=(stage.rows // rows, 2, rows, stage.context), dtype=np.int32)
    batches = [Batch(mx.array(inputs), mx.array(targets)) for inputs, targets in ids]
    trainer, lr = Trainer(job.config, job.parameters.initial(), job.recipe), job.recipe.optimizer.lr / 100
    for _ in range(job.recipe.optimizer.experts_every):  # until every kernel is compiled
        trainer.step(batches[:1], lr)
    began, steps = time.monotonic(), 0
    while not steps or (took := time.monotonic() - began) < _TIMED_SECONDS:
        trainer.step(batches, lr)
        steps += 1
    return steps * stage.rows * stage.context / took


def _timed(plan: Plan, seconds: float, corpus: Corpus) -> Plan:
    """The plan's shape with as many tokens as fit the time."""
    job = _job(plan, corpus)
    if budget.memory_shortfall(job.parameters, 1):
        needed = budget.estimate(job.parameters).memory / 1e9
        raise InputError(f"this model needs about {needed:,.1f} GB, so it cannot be timed here. Lower --size.")
    speed = tokens_per_second(job)
    tokens = speed * (seconds - _START_SECONDS) * _TRAINING_SHARE
    if tokens < (fewest := _FEWEST_STEPS * job.recipe.train.tokens_per_step):
        least = fewest / speed / _TRAINING_SHARE + _START_SECONDS
        raise InputError(f"{_FEWEST_STEPS} steps take {math.ceil(least):,} s here. Raise --time, or lower --size.")
    return Plan(plan.config, int(min(tokens, most_tokens(corpus))), speed)


def for_time(seconds: float, parameters: float | None, corpus: Corpus, *, dense: bool) -> Plan:
    """The given size, or else the largest that fits the memory and gets its share of tokens."""
    if parameters:
        return _timed(for_size(parameters, corpus, dense=dense), seconds, corpus)
    family = [shape(dim, corpus.vocab, dense=dense) for dim in DIMS]
    plan = _timed(Plan(family[0], suited_tokens(family[0])), seconds, corpus)
    while True:
        # A wider model does more work a second, so one timing's estimate for the next errs on the safe side.
        assert plan.tokens_per_second
        work = plan.tokens_per_second * count_parameters(plan.config, active=True) * seconds * _TRAINING_SHARE
        wider = (
            Plan(config, int(min(work / count_parameters(config, active=True), most_tokens(corpus))))
            for config in reversed(family)
            if config.dim > plan.config.dim
        )
        fed = (other for other in wider if other.tokens >= suited_tokens(other.config))
        fitting = (other for other in fed if not budget.memory_shortfall(_job(other, corpus).parameters, 1))
        if not (widest := next(fitting, None)):
            return plan
        plan = _timed(widest, seconds, corpus)
