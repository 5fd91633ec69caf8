"""Resolving a request into a job: a recipe with every value worked out, its data and its parameters."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace as changed

from gabctl.errors import InputError
from gabctl.formats import Provenance, StoredModel, find_model, fingerprint, open_model_file, read_model
from gabctl.formats.provenance import tuned_to_chat
from gabctl.model import GAB_1B, ModelConfig
from gabctl.progress import ShowProgress, no_progress
from gabctl.runs.folder import Identity, Kind
from gabctl.runs.writer import RunWriter
from gabctl.train.fit_to_memory import ONE_WORKER, Workers, fit
from gabctl.train.methods import method_of
from gabctl.train.methods.base import Method, Sources
from gabctl.train.parameters import Parameters, choose_parameters
from gabctl.train.recipe import (
    Recipe,
    built_in,
    defaults,
    find_recipe,
    overlay,
    parse_changes,
    read_tables,
    to_recipe,
    to_toml,
)
from gabctl.train.recipe.model_table import inherited_config, model_table, new_config
from gabctl.train.recipe.schema import METHOD_TABLES, Notes
from gabctl.train.resuming import RunSpec
from gabctl.train.schedule import Stage, stages


class Request(NamedTuple):
    kind: Kind
    recipe: str  # a file or a built-in name
    changes: Sequence[str] = ()  # as `--set` takes them
    options: Mapping[str, str] = {}  # flags that no recipe may give, such as code to run, by their names


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    parameters: Parameters
    method: Method
    identity: Identity
    notes: Notes

    @property
    def config(self) -> ModelConfig:
        return self.parameters.model.config

    @property
    def spec(self) -> RunSpec:
        return RunSpec(self.recipe, self.identity)

    @property
    def recipe_text(self) -> str:
        return to_toml(self.recipe, method_table=self.method.table)

    @property
    def stages(self) -> list[Stage]:
        return stages(self.recipe.train, self.recipe.train.steps)


def resolve(
    request: Request,
    earlier: RunSpec | None = None,
    workers: Workers = ONE_WORKER,
    run: RunWriter | None = None,
    progress: ShowProgress = no_progress,
    *,
    dry: bool = False,
) -> Job:
    """Work out all that the recipe leaves to defaults. What the `earlier` run worked out stays as it was.

    Data that comes as files is sharded into the `run`. A `dry` job assumes whatever data or starting model is missing,
    and says so in its notes.
    """
    kind, file = request.kind, find_recipe(request.recipe)
    method_type = method_of(kind)
    notes: Notes = []
    tables, changes = read_tables(file), parse_changes(request.changes)
    if not tables:
        raise InputError(f"{file} is empty, so it is no recipe. `gabctl recipe show mini` prints one to start from.")
    given = overlay(tables, changes)
    if foreign := sorted(given.keys() & METHOD_TABLES - {method_type.table}):
        raise InputError(f"the [{foreign[0]}] keys are for `gabctl {foreign[0]}`. Run that, or leave them out.")
    defaulted = defaults.defaulted_keys(given, method_type.table)
    settled = overlay(method_type.defaults, overlay(given, earlier.inherited(defaulted)) if earlier else given)
    recipe = defaults.with_keep_best(to_recipe(settled), suited=method_type.tunes and "train.steps" in defaulted)

    if recipe.train.teacher and not method_type.teachable:
        raise InputError(f"{kind} takes no teacher. Leave out train.teacher, or use it with `gabctl finetune`.")
    if "teacher_share" in given.get("train", {}) and not recipe.train.teacher:
        raise InputError("train.teacher_share has no teacher to go with. Name one with --teacher.")

    # The starting model and the data, which decide the shape.
    needs_start = method_type.tunes or recipe.lora.rank or (file in built_in().values() and "model" not in tables)
    recipe, base = _with_start(recipe, notes, needed=bool(needs_start), dry=dry)
    method = method_type(recipe, Sources(base, request.options, notes, run, progress, dry))
    data = method.data
    if base:
        config = inherited_config(base.config, tables, changes, notes)
    else:
        config = new_config(recipe.model, data.vocabulary.size if data.vocabulary else None, notes)
    model = _model(method, config, base, recipe.train.start)
    recipe = changed(recipe, model=model_table(config, None if base else recipe.model), data=data.settings)

    # Each of these defaults depends on those before it.
    recipe = method.plan(recipe, config, by_passes=not given.get("train", {}).keys() & {"steps", "tokens"})
    recipe = defaults.with_routing(fit(model, recipe, method, workers, notes), settled.get("routing", {}))
    lr = recipe.optimizer.lr or float(f"{method.learning_rate(recipe):.2g}")
    recipe = changed(recipe, optimizer=changed(recipe.optimizer, lr=lr))

    start = fingerprint(base) if base and not dry else ""
    identity = Identity(kind, data.fingerprints, start, defaulted, data.shards, data.teacher)
    return Job(recipe, choose_parameters(model, recipe, start, method.held_bytes), method, identity, notes)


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


def _model(method: Method, config: ModelConfig, base: StoredModel | None, start: str) -> StoredModel:
    """The weights to start from, if any, with the config, vocabulary and origin that the result will have."""
    vocabulary = (base.vocabulary if base else None) or method.data.vocabulary
    if vocabulary and vocabulary.size > config.vocab:
        way_out = "Shard with the model's own vocabulary" if base else "Raise model.vocab, or leave it out"
        raise InputError(f"the data has {vocabulary.size:,} ids and the model only {config.vocab:,}. {way_out}.")
    provenance = Provenance()
    if method.tunes and not method.teaches_chat:
        provenance = Provenance(tuned_to_chat=tuned_to_chat(open_model_file(Path(start))))
    elif method.tunes:
        vocabulary, provenance = vocabulary and vocabulary.tuned(), Provenance(tuned_to_chat=True)
    return replace(base or StoredModel(config, {}), config=config, vocabulary=vocabulary, provenance=provenance)
