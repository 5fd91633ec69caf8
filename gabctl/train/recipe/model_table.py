"""Between a recipe's [model] table and a model's config."""

import logging
from dataclasses import asdict, replace

import msgspec

from gabctl import ops
from gabctl.errors import InputError
from gabctl.model import WIKIGPT_25M, ModelConfig, family_of, preset
from gabctl.train.recipe.schema import MAIN_SHAPE, ModelSettings, Notes
from gabctl.train.recipe.tables import Tables, overlay

ASSUMED_VOCAB = 4096


def _intermediate_size(settings: ModelSettings) -> int:
    if settings.experts or settings.family == "gab":
        return (2 if settings.experts else 4) * settings.dim
    size = 8 * settings.dim // 3  # so that SwiGLU's three matrices weigh as much as GELU's two
    return size if settings.family == "wikigpt" else -(-size // ops.GROUP) * ops.GROUP


def new_config(settings: ModelSettings, data_vocab: int | None, notes: Notes) -> ModelConfig:
    given = {key: value for key, value in msgspec.structs.asdict(settings).items() if value is not None}
    vocab = data_vocab or (WIKIGPT_25M.vocab if settings.family == "wikigpt" else ASSUMED_VOCAB)
    if not data_vocab and not settings.vocab:
        notes.append((logging.INFO, f"Without the data, these figures assume {vocab:,} ids."))
    return preset(given.pop("family"), **{"vocab": vocab, "hidden": _intermediate_size(settings)} | given)


def inherited_config(base: ModelConfig, tables: Tables, changes: Tables, notes: Notes) -> ModelConfig:
    """The starting model's shape. `--set`, or a recipe that names the model, may change what no weight depends on."""
    asked = (overlay(tables, changes) if "from" in tables.get("train", {}) else changes).get("model", {})
    shape = asdict(base) | {"family": family_of(base)}
    free = {key: value for key, value in asked.items() if key in ("context", "dropout")}
    for key, value in asked.items():
        if key not in free and value != shape[key]:
            raise InputError(f"model.{key} cannot be {value}: the starting model's weights fix it at {shape[key]}.")
    if any(key not in asked and value != shape[key] for key, value in tables.get("model", {}).items()):
        notes.append((logging.INFO, "The shape is the starting model's, so the recipe's [model] table is not used."))
    return replace(base, **free)


def model_table(config: ModelConfig, given: ModelSettings | None) -> ModelSettings:
    """The main figures of a config, over those that were `given` for a new one."""
    figures = {name: getattr(config, name) for name in MAIN_SHAPE}
    return msgspec.structs.replace(given or ModelSettings(family=family_of(config)), **figures)
