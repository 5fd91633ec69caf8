"""Whether a job may go on from the run in its folder, and which of that run's defaults it inherits."""

from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from gabctl.runs.folder import Identity, Run
from gabctl.train.recipe import Recipe, Tables, differences, overlay, read_tables, to_recipe, values
from gabctl.train.recipe.schema import READING_KEYS

# Keys that may differ on a resume. Data and other models are compared by content, wherever they lie.
_FREE_KEYS = {"train.checkpoint_minutes", "train.keep_checkpoints", "train.stall_seconds", "train.from"}
_FREE_KEYS |= {"train.tensorboard", "train.teacher"} | {
    f"data.{key}" for key in ("path", "files", "val_fraction", *READING_KEYS)
}
_EVALUATION_KEYS = {"train.eval_every", "train.eval_tokens"}


class RunSpec(NamedTuple):
    """All that decides a run's result: what its `recipe.toml` and `run.json` hold."""

    recipe: Recipe
    identity: Identity

    @classmethod
    def of(cls, run: Run) -> RunSpec:
        tables, identity = read_tables(run.recipe_file), run.identity()
        if identity.version == 1:  # it had neither key
            adapters = {"init_scale": 1.0} if tables.get("lora", {}).get("rank") else {}
            tables = overlay(tables, {"train": {"share_prefixes": False}, "lora": adapters})
        return cls(to_recipe(tables), identity)

    def _defaulted(self, key: str) -> bool:
        return self.identity.defaulted is None or key in self.identity.defaulted

    def inherited(self, defaulted: Collection[str]) -> Tables:
        """This run's values for the keys that a later command leaves to defaults.

        A key that was given then and is not now gets none, so that it shows as a change, unless it hardly matters.
        """
        keys = {key for key in defaulted if self._defaulted(key) or key in ("train.micro_tokens", "train.eval_every")}
        if "train.steps" not in defaulted:  # whether a length is given decides keep_best's default
            keys.discard("train.keep_best")
        tables: Tables = {}
        for key, value in values(self.recipe).items():
            if key in keys and value is not None:
                table, name = key.split(".")
                tables.setdefault(table, {})[name] = value
        return tables

    def with_mended_reward(self, new: RunSpec) -> RunSpec:
        """An unfinished run goes on with its reward function, even if that file's checksum has changed."""
        old, now = self.recipe.grpo, new.recipe.grpo.reward
        if old.reward.rpartition("@")[0] != now.rpartition("@")[0]:
            return self
        return self._replace(recipe=replace(self.recipe, grpo=replace(old, reward=now)))

    def changes(self, new: RunSpec) -> dict[str, str]:
        """How `new` differs, in all that can alter the result: a phrase for each key or input."""
        recipe, identity = self
        free = _FREE_KEYS if recipe.train.keep_best else _FREE_KEYS | _EVALUATION_KEYS
        if list(recipe.data.mix.values()) == list(new.recipe.data.mix.values()):
            free = free | {"data.mix"}
        if self._defaulted("train.keep_best") and new._defaulted("train.keep_best"):
            free = free | {"train.keep_best"}
        changes = {}
        if identity.kind != new.identity.kind:
            changes["kind"] = f"the command was {identity.kind} and is now {new.identity.kind}"
        if identity.data != new.identity.data:
            then, now = (", ".join(side.data.mix or side.data.files) or side.data.path for side in (recipe, new.recipe))
            changes["data"] = f"the data in {now} is not what {then} held"
        if identity.start != new.identity.start:
            then, now = (side.train.start or "no model" for side in (recipe, new.recipe))
            changes["start"] = f"the weights from {now} are not those that came from {then}"
        if identity.teacher != new.identity.teacher:
            then, now = (side.train.teacher or "none" for side in (recipe, new.recipe))
            changes["teacher"] = f"the teacher ({now}) is not the one that it was ({then})"
        return changes | {key: phrase for key, phrase in differences(recipe, new.recipe).items() if key not in free}

    def refusal(self, new: RunSpec, *, extend: bool) -> tuple[str, str] | None:
        """Why `new` cannot go on from this run, and what to do about it."""
        changes = self.changes(new)
        only_longer = list(changes) == ["train.steps"] and new.recipe.train.steps > self.recipe.train.steps
        if not changes or (only_longer and extend):
            return None
        return "; ".join(changes.values()), "Pass --extend to go on to the new length" if only_longer else "Undo that"
