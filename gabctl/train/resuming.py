"""Whether a job is the one that a run was started with."""

from typing import NamedTuple

from gabctl.runs.folder import Identity, Run
from gabctl.train.job import Job
from gabctl.train.recipe import Recipe, differences, read_tables, to_recipe

# Data and starting weights are compared by content, so their paths are free too.
_FREE_KEYS = {"train.checkpoint_minutes", "train.keep_checkpoints", "train.stall_seconds", "train.from", "data.path"}
_MEASURING_KEYS = {"train.eval_every", "train.eval_tokens"}


class Record(NamedTuple):
    """What a run was started with."""

    recipe: Recipe
    identity: Identity

    @classmethod
    def of(cls, run: Run) -> "Record":
        return cls(to_recipe(read_tables(run.recipe_file)), run.identity())

    def changes(self, job: Job) -> dict[str, str]:
        """How the job differs, in all that can alter the result: a phrase for each key or input."""
        recipe, identity = self
        free = _FREE_KEYS if recipe.train.keep_best else _FREE_KEYS | _MEASURING_KEYS
        if list(recipe.data.mix.values()) == list(job.recipe.data.mix.values()):
            free = free | {"data.mix"}
        changes = {}
        if identity.kind != job.identity.kind:
            changes["kind"] = f"the command was {identity.kind} and is now {job.identity.kind}"
        if identity.data != job.identity.data:
            then, now = (", ".join(side.data.mix) or side.data.path for side in (recipe, job.recipe))
            changes["data"] = f"the data in {now} is not what {then} held"
        if identity.start != job.identity.start:
            then, now = (side.train.start or "no model" for side in (recipe, job.recipe))
            changes["start"] = f"the weights from {now} are not those that came from {then}"
        return changes | {key: phrase for key, phrase in differences(recipe, job.recipe).items() if key not in free}
