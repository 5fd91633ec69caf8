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
from gabctl.progress import ShowProgress, no_progress
from gabctl.runs.folder import Identity, Kind, Run
from gabctl.train.datasets import TrainingData, open_data, repeats
from gabctl.train.fit_to_memory import ONE_WORKER, Workers, fit, light_row
from gabctl.train.parameters import Parameters, choose_parameters
from gabctl.train.recipe import Recipe, built_in, defaults, find_recipe, overlay, parse_changes, read_tables, to_recipe
from gabctl.train.recipe.model_table import inherited_config, model_table, new_config
from gabctl.train.recipe.schema import Notes
from gabctl.train.resuming import RunSpec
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
    def spec(self) -> RunSpec:
        return RunSpec(self.recipe, self.identity)

    @property
    def stages(self) -> list[Stage]:
        return stages(self.recipe.train, self.recipe.train.steps)


def resolve(
    request: Request,
    earlier: RunSpec | None = None,
    workers: Workers = ONE_WORKER,
    run: Run | None = None,
    progress: ShowProgress = no_progress,
    *,
    dry: bool = False,
) -> Job:
    """Work out all that the recipe leaves to defaults. What the `earlier` run worked out stays as it was.

    Data that comes as files is sharded into the `run`. A `dry` job assumes whatever data or starting model is missing,
    and says so in its notes.
    """
    kind, file = request.kind, find_recipe(request.recipe)
    notes: Notes = []
    tables, changes = read_tables(file), parse_changes(request.changes)
    if not tables:
        raise InputError(f"{file} is empty, so it is no recipe. `gabctl recipe show mini` prints one to start from.")
    given = overlay(tables, changes)
    defaulted = defaults.defaulted_keys(given)
    settled = overlay(given, earlier.inherited(defaulted)) if earlier else given
    recipe = defaults.with_keep_best(to_recipe(settled), kind, length_given="train.steps" not in defaulted)

    # The starting model and the data, which decide the shape.
    needs_start = kind == "finetune" or recipe.lora.rank or (file in built_in().values() and "model" not in tables)
    recipe, base = _with_start(recipe, notes, needed=bool(needs_start), dry=dry)
    data = open_data(kind, recipe, base, notes, run, progress, optional=dry)
    if base:
        config = inherited_config(base.config, tables, changes, notes)
    else:
        config = new_config(recipe.model, data.vocabulary.size if data else None, notes)
    model = _model(kind, config, base, data)
    shape = model_table(config, None if base else recipe.model)
    recipe = changed(recipe, model=shape, data=data.settings if data else recipe.data)

    # Each of these defaults depends on those before it.
    by_passes = not given.get("train", {}).keys() & {"steps", "tokens"}
    recipe, feed = _with_length(recipe, kind, config, data, notes, by_passes=by_passes)
    recipe = fit(model, recipe, kind, feed.tokens if feed else _ASSUMED_TOKENS, workers, notes)
    recipe = defaults.with_learning_rate(defaults.with_routing(recipe, settled.get("routing", {})), kind)

    start = fingerprint(base) if base and not dry else ""
    identity = Identity(kind, data.fingerprints if data else (), start, defaulted, data.key if data else "")
    return Job(recipe, choose_parameters(model, recipe, start), feed, identity, notes)


def _with_start(recipe: Recipe, notes: Notes, *, needed: bool, dry: bool) -> tuple[Recipe, StoredModel | None]:
    if recipe.train.start:
        path = find_model(recipe.train.start)
        base, start = read_model(path), str(path.parent.resolve() / path.name)
    elif not needed:
        return recipe, None
    elif dry:
        notes.append((logging.INFO, "Without --from, these figures are for Gab 1B."))
        base, start = StoredModel(GAB_1B, {}), "MODEL"
    else:
        raise InputError("fine-tuning needs a model to start from. Pass one with --from, as in --from runs/mini.")
    return changed(recipe, train=changed(recipe.train, start=start)), base


def _model(kind: Kind, config: ModelConfig, base: StoredModel | None, data: TrainingData | None) -> StoredModel:
    """The weights to start from, if any, with the config, vocabulary and origin that the result will have."""
    vocabulary = (base.vocabulary if base else None) or (data.vocabulary if data else None)
    if vocabulary and vocabulary.size > config.vocab:
        way_out = "Shard with the model's own vocabulary" if base else "Raise model.vocab, or leave it out"
        raise InputError(f"the data has {vocabulary.size:,} ids and the model only {config.vocab:,}. {way_out}.")
    provenance = Provenance()
    if kind == "finetune":
        vocabulary, provenance = vocabulary and vocabulary.tuned(), Provenance(tuned_to_chat=True)
    return replace(base or StoredModel(config, {}), config=config, vocabulary=vocabulary, provenance=provenance)


def _with_length(
    recipe: Recipe, kind: Kind, config: ModelConfig, data: TrainingData | None, notes: Notes, *, by_passes: bool
) -> tuple[Recipe, Feed | None]:
    """The rows, the steps and the evaluations, and the data in such rows."""
    settings, context, feed = recipe.train, recipe.model.context, None
    if data and kind == "finetune":
        settings = defaults.with_conversation_rows(settings, data.profiles, context, light_row(config))
    row = defaults.text_row(recipe, data.tokens if data else _ASSUMED_TOKENS)
    settings = defaults.with_contexts(settings, kind, context, row)
    if data:
        feed, settings = data.feed(settings, context, notes)
    elif by_passes or not settings.tokens_per_step:
        notes.append((logging.INFO, f"Without the data, these figures assume {_ASSUMED_TOKENS:,} tokens of it."))
    settings = defaults.with_steps(settings, kind, feed.tokens if feed else _ASSUMED_TOKENS, notes)
    held_out = sum(min(dataset.val.tokens, settings.eval_tokens) for dataset in feed.datasets) if feed else 0
    if feed:
        notes += repeats(feed, settings, intended=by_passes)
    return changed(recipe, train=defaults.with_eval_every(settings, held_out)), feed
