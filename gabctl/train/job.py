"""Resolving a request into a job: a recipe with every value worked out, its data and its parameters."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from msgspec.structs import replace as changed

from gabctl.data.batches.feed import Feed
from gabctl.errors import InputError
from gabctl.formats import Provenance, StoredModel, find_model, fingerprint, read_model
from gabctl.model import GAB_1B, ModelConfig
from gabctl.runs.folder import Identity, Kind
from gabctl.train.datasets import open_data, repeats
from gabctl.train.parameters import Parameters, choose_parameters
from gabctl.train.recipe import Recipe, built_in, defaults, find_recipe, overlay, parse_changes, read_tables, to_recipe
from gabctl.train.recipe.schema import Notes
from gabctl.train.recipe.shape import inherited_config, model_table, new_config
from gabctl.train.resuming import Record
from gabctl.train.schedule import Stage, stages

_ASSUMED_TOKENS = 1_000_000


class Request(NamedTuple):
    kind: Kind
    recipe: str  # a file or a built-in name
    changes: Sequence[str] = ()  # as `--set` takes them


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    parameters: Parameters
    feed: Feed | None  # only a dry run goes without
    identity: Identity
    notes: Notes

    @property
    def config(self) -> ModelConfig:
        return self.parameters.model.config

    @property
    def record(self) -> Record:
        return Record(self.recipe, self.identity)

    @property
    def stages(self) -> list[Stage]:
        return stages(self.recipe.train, self.recipe.train.steps)


def resolve(request: Request, earlier: Record | None = None, workers: int = 1, *, dry: bool = False) -> Job:
    """Work out all that the recipe leaves open. What an `earlier` sitting worked out stays as it was.

    A `dry` job assumes whatever data or starting model is missing, and says so in its notes.
    """
    kind, file, notes = request.kind, find_recipe(request.recipe), Notes()
    tables, changes = read_tables(file), parse_changes(request.changes)
    if not tables:
        raise InputError(f"{file} is empty, so it is no recipe. `gabctl recipe show mini` prints one to start from.")
    given = overlay(tables, changes)
    open_keys = defaults.open_keys(given)
    recipe = to_recipe(overlay(earlier.kept(open_keys) if earlier else {}, given))

    settings, base = recipe.train, None
    if settings.start:
        path = find_model(settings.start)
        base, settings = read_model(path), changed(settings, start=str(path.parent.resolve() / path.name))
    elif kind == "finetune" or recipe.lora.rank or (file in built_in().values() and "model" not in tables):
        if not dry:
            raise InputError("fine-tuning needs a model to start from. Pass one with --from, as in --from runs/mini.")
        notes.append((logging.INFO, "Without --from, these figures are for Gab 1B."))
        base, settings = StoredModel(GAB_1B, {}), changed(settings, start="MODEL")

    data = open_data(kind, changed(recipe, train=settings), base, notes, optional=dry)
    vocabulary = data and data.vocabulary
    if base:
        config = inherited_config(base.config, tables, changes, notes)
        model = replace(base, config=config, vocabulary=vocabulary, provenance=Provenance())
    else:
        model = StoredModel(new_config(recipe.model, vocabulary and vocabulary.size, notes), {}, vocabulary)
    if vocabulary and vocabulary.size > model.config.vocab:
        way_out = "Shard with the model's own vocabulary" if base else "Raise model.vocab, or leave it out"
        raise InputError(f"the data has {vocabulary.size:,} ids and the model only {model.config.vocab:,}. {way_out}.")

    settings = defaults.with_contexts(settings, kind, model.config.context)
    feed = data.feed(settings, notes) if data else None
    by_passes = not given.get("train", {}).keys() & {"steps", "tokens"}
    settings = defaults.with_keep_best(settings, kind, length_given="train.steps" not in open_keys)
    if not data and (by_passes or not settings.tokens_per_step):
        notes.append((logging.INFO, f"Without the data, these figures assume {_ASSUMED_TOKENS:,} tokens of it."))
    settings = defaults.with_steps(settings, kind, feed.tokens if feed else _ASSUMED_TOKENS, workers, notes)
    if feed:
        notes += repeats(feed, settings, intended=by_passes)
    shape = model_table(model.config, None if base else recipe.model)
    recipe = changed(recipe, model=shape, data=data.settings if data else recipe.data, train=settings)
    recipe = defaults.with_learning_rate(recipe, kind)

    start = fingerprint(base) if base and not dry else ""
    identity = Identity(kind, data.fingerprints if data else (), start, open_keys)
    return Job(recipe, choose_parameters(model, recipe, start), feed, identity, notes)
