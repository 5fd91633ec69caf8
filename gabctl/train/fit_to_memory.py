"""Choosing the parameters and the micro-batch by the memory there is."""

import logging
import math
from typing import NamedTuple

from msgspec.structs import replace as changed

from gabctl import ops
from gabctl.formats import StoredModel
from gabctl.model import ModelConfig, count_parameters
from gabctl.train import budget
from gabctl.train.methods.base import Method
from gabctl.train.parameters import choose_parameters
from gabctl.train.recipe import Recipe, defaults
from gabctl.train.recipe.schema import Notes

_RANK = 16
_SPARE_MEMORY = 0.8  # all weights are chosen only if they leave room for other programs
# Adapters hold all that so few tokens can teach, and save time that matters from this many parameters on.
_LITTLE_DATA, _LARGE_MODEL = 10_000_000, 100_000_000
_LIGHT_ACTIVATIONS = 1_000_000_000  # bytes. A CPU gains little from more, and adapters are chosen to save memory
_SHORTEST_ROW, _ROW_SHARE = 512, 0.4


class Workers(NamedTuple):
    total: int = 1
    local: int = 1  # those that share this machine's memory


ONE_WORKER = Workers()


def light_row(config: ModelConfig) -> int:
    """Conversations are not packed into longer rows than this, since a micro-batch cannot be less than a row."""
    return _LIGHT_ACTIVATIONS // (budget.token_bytes(config) + 4 * config.vocab)


def fitting_row(config: ModelConfig, row: int) -> int:
    """A row of text, halved until it leaves most of the memory to the model."""
    while row > _SHORTEST_ROW and budget.activation_bytes(config, row, row) > _ROW_SHARE * budget.memory_available():
        row //= 2
    return row


def _with_micro_batch(model: StoredModel, recipe: Recipe, method: Method, workers: Workers) -> tuple[Recipe, int]:
    """The default is halved until it fits, down to one row. Also returns the memory that it then needs."""
    tokens = recipe.train.micro_tokens or defaults.largest_micro_batch(recipe.train, workers.total)
    smallest = recipe.train.micro_tokens or recipe.train.longest_context
    most = _LIGHT_ACTIVATIONS if recipe.lora.rank and ops.current_device() == "cpu" else math.inf
    while True:
        fitted = changed(recipe, train=changed(recipe.train, micro_tokens=tokens))
        needs = budget.estimate(choose_parameters(model, fitted, "", method.held_bytes))
        fits = needs.memory * workers.local <= budget.memory_available() and needs.activations <= most
        if fits or tokens <= smallest:
            return fitted, needs.memory * workers.local
        tokens = max(tokens // 2, smallest)


def fit(model: StoredModel, recipe: Recipe, method: Method, workers: Workers, notes: Notes) -> Recipe:
    """The recipe with its [lora] table and its micro-batch worked out."""
    rank = recipe.lora.rank
    if rank == "auto":
        _, memory = _with_micro_batch(model, defaults.with_adapters(recipe, 0, tunes=method.tunes), method, workers)
        if memory > _SPARE_MEMORY * budget.memory_available():
            rank, reason = _RANK, f"all weights would take {memory / 1e9:,.1f} GB of memory"
        elif method.tokens < _LITTLE_DATA and count_parameters(model.config) >= _LARGE_MODEL:
            rank, reason = _RANK, "they learn this much data as well as all weights do, and sooner"
        else:
            rank, reason = 0, "they fit the memory"
        choice, other = (
            ("LoRA adapters", "0 trains all weights") if rank else ("All weights", f"{_RANK} trains adapters")
        )
        notes.append((logging.INFO, f"{choice} are trained, because {reason}. --set lora.rank={other}."))
    return _with_micro_batch(model, defaults.with_adapters(recipe, rank, tunes=method.tunes), method, workers)[0]
