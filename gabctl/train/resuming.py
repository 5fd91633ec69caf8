"""What a run was started with, and whether a job is the same."""

from collections.abc import Collection
from typing import NamedTuple

from gabctl.runs.folder import Identity, Run
from gabctl.train.recipe import Recipe, Tables, differences, read_tables, to_recipe, values
from gabctl.train.recipe.schema import READING_KEYS

# Data and starting weights are compared by content, so where they lie and how they are read is free too.
_FREE_KEYS = {"train.checkpoint_minutes", "train.keep_checkpoints", "train.stall_seconds", "train.from"}
_FREE_KEYS |= {f"data.{key}" for key in ("path", "files", "val_fraction", *READING_KEYS)}
_MEASURING_KEYS = {"train.eval_every", "train.eval_tokens"}


class Record(NamedTuple):
    recipe: Recipe
    identity: Identity

    @classmethod
    def of(cls, run: Run) -> Record:
        return cls(to_recipe(read_tables(run.recipe_file)), run.identity())

    def kept(self, open_keys: Collection[str]) -> Tables:
        """The values of the keys that were left open then, and are now."""
        keys = set(open_keys).intersection(open_keys if self.identity.defaulted is None else self.identity.defaulted)
        keys |= {"train.micro_tokens", "train.eval_every"}.intersection(open_keys)
        if "train.steps" not in open_keys:  # its default follows from whether the length is given
            keys.discard("train.keep_best")
        tables: Tables = {}
        for key, value in values(self.recipe).items():
            if key in keys and value is not None:
                table, name = key.split(".")
                tables.setdefault(table, {})[name] = value
        return tables

    def changes(self, job: Record) -> dict[str, str]:
        """How the job differs, in all that can alter the result: a phrase for each key or input."""
        recipe, identity = self
        free = _FREE_KEYS if recipe.train.keep_best else _FREE_KEYS | _MEASURING_KEYS
        if list(recipe.data.mix.values()) == list(job.recipe.data.mix.values()):
            free = free | {"data.mix"}
        if all(
            "train.keep_best" in (side.defaulted or ()) or side.defaulted is None for side in (identity, job.identity)
        ):
            free = free | {"train.keep_best"}
        changes = {}
        if identity.kind != job.identity.kind:
            changes["kind"] = f"the command was {identity.kind} and is now {job.identity.kind}"
        if identity.data != job.identity.data:
            then, now = (", ".join(side.data.mix or side.data.files) or side.data.path for side in (recipe, job.recipe))
            changes["data"] = f"the data in {now} is not what {then} held"
        if identity.start != job.identity.start:
            then, now = (side.train.start or "no model" for side in (recipe, job.recipe))
            changes["start"] = f"the weights from {now} are not those that came from {then}"
        return changes | {key: phrase for key, phrase in differences(recipe, job.recipe).items() if key not in free}
