"""`dpo`: learning from pairs of a chosen and a rejected reply."""

import logging
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any, ClassVar

import numpy as np
from msgspec.structs import replace as changed
from xxhash import xxh3_64

from gabctl.data import Pair, read_pairs
from gabctl.data.batches.feed import Dataset, Feed, deal
from gabctl.data.batches.packing import Profile
from gabctl.data.batches.pairs import JoinedPairs, PairBlocks, pairs_in, reply_logprobs
from gabctl.data.shards.holdout import held_out_prompts
from gabctl.errors import InputError
from gabctl.infer.estimates import Ratio
from gabctl.model import ModelConfig
from gabctl.train.datasets import named_files, reading_of, repeats, with_absolute_files
from gabctl.train.fit_to_memory import light_row
from gabctl.train.methods.base import Data, Evaluation, Lesson, Method, Sources, Stop, Turn
from gabctl.train.objectives.preference import Preference, pair_batches
from gabctl.train.recipe import Recipe, Tables, defaults
from gabctl.train.reference import Reference
from gabctl.train.step import Trainer

_ENOUGH_STEPS, _MOST_PASSES = 40, 3
_LR_SHARE = 0.1  # of fine-tuning's


def _fingerprint(pairs: list[Pair]) -> str:
    digest = xxh3_64()
    for pair in pairs:
        for column in *pair.chosen, *pair.rejected:
            digest.update(column.tobytes())
    return digest.hexdigest()


class Dpo(Method):
    table = "dpo"
    defaults: ClassVar[Tables] = {"lora": {"markers": False}}
    shown = "loss", "margin", "val_loss", "val_margin", "val_accuracy", "val_preferred"

    def __init__(self, recipe: Recipe, sources: Sources) -> None:
        self._sources, self.data = sources, Data(recipe.data)
        self._splits: list[list[Pair]] = []
        files, vocabulary = named_files(recipe.data), sources.base and sources.base.vocabulary
        if sources.dry and not (files and vocabulary):
            return
        if not files:
            raise InputError(
                'dpo reads files of records with "prompt", "chosen" and "rejected". Name them with --data.'
            )
        if not vocabulary:
            raise InputError(f"{recipe.train.start} has no vocabulary. Give it one with `gabctl convert --vocab`.")
        self._name = ", ".join(files)
        pairs = read_pairs(files, vocabulary, replace(reading_of(recipe.data, chat=True), training=True))
        fraction = None if recipe.data.val_fraction == "auto" else recipe.data.val_fraction
        held = held_out_prompts([pair.prompt for pair in pairs], fraction)
        self._splits = [[pair for pair, own in zip(pairs, held, strict=True) if own == side] for side in (False, True)]
        self.data = Data(with_absolute_files(recipe.data, files), tuple(map(_fingerprint, self._splits)))
        self.teaches_chat = not all(pair.plain for pair in pairs)
        if self.teaches_chat and vocabulary.template.improvised:
            advice = "was never tuned to chat, and dpo only shifts what a model does already. Run `finetune` first."
            sources.notes.append((logging.WARNING, f"{recipe.train.start} {advice}"))

    def _joined(self, context: int, longest_row: int) -> tuple[JoinedPairs, JoinedPairs]:
        train, val = (JoinedPairs(split, context, longest_row) for split in self._splits)
        if not train:
            raise InputError(f"{self._name}: {train.shortfall} Shorten the prompts, or raise that limit.")
        self._sources.notes.append((logging.INFO, f"{len(train):,} pairs are trained on, and {len(val):,} held out."))
        for name, split in ("trained on", train), ("held out", val):
            if split.shortfall:
                self._sources.notes.append((logging.WARNING, f"of what is {name}, {split.shortfall}"))
        return train, val

    def plan(self, recipe: Recipe, config: ModelConfig, *, by_passes: bool) -> Recipe:
        settings, notes, limit, held_out = recipe.train, self._sources.notes, recipe.model.context, 0
        if self._splits:
            train, val = self._pairs = self._joined(limit, settings.longest_row)
            profile, limit = Profile.of(train, share_prefixes=settings.share_prefixes), train.longest_row
            settings = defaults.with_conversation_rows(settings, [profile], limit, light_row(config))
        else:
            notes.append((logging.INFO, f"Without the data, these figures assume {self.tokens:,} tokens of it."))
        settings = defaults.with_contexts(settings, limit, defaults.text_row(recipe, self.tokens), packed=True)
        if self._splits:
            row = settings.longest_context
            self._train = PairBlocks(train, row, settings.seed, profile.prefixes)
            self._val = PairBlocks(val, row, 0, profile.prefixes, first=len(train))
            self._feed = Feed([Dataset(self._name, Fraction(1), self._train, self._val)], row, settings.seed)
            self.tokens, held_out = self._feed.tokens, min(self._val.tokens, settings.eval_tokens)
            longest = limit if train.shortfall or val.shortfall else max(self._train.longest, self._val.longest)
            settings = changed(settings, longest_row=longest)
        passes = round(_ENOUGH_STEPS * settings.tokens_per_step / self.tokens)
        settings = changed(settings, epochs=settings.epochs or min(max(passes, 1), _MOST_PASSES))
        settings = defaults.with_eval_every(defaults.with_steps(settings, self.tokens, notes, tunes=True), held_out)
        if self._splits:
            notes += repeats(self._feed, settings, intended=by_passes)
        return changed(recipe, train=settings, routing=changed(recipe.routing, capacity_factor=0.0))

    def learning_rate(self, recipe: Recipe) -> float:
        return _LR_SHARE * super().learning_rate(recipe)

    def describe(self, recipe: Recipe) -> dict[str, Any]:
        return dict(zip(("pairs", "val_pairs"), map(len, self._pairs), strict=True)) if self._splits else {}

    def objective(self, recipe: Recipe) -> Preference:
        return Preference(recipe)

    def prepare(self, trainer: Trainer, start: str) -> None:
        """Only the pairs that the run will come to are scored."""
        recipe, run, row = trainer.recipe, self._sources.run, trainer.recipe.train.longest_context
        key = repr((self.data.fingerprints, start, recipe.model, recipe.train.precision, recipe.train.longest_row))
        self._reference = Reference(sum(map(len, self._pairs)), key, run)
        count = min(recipe.train.steps * (recipe.train.tokens_per_step // row), self._train.count)
        train, val = map(self._feed.block, range(count)), self._val.sample(row, recipe.train.eval_tokens)
        self._reference.complete(trainer, [val, train], count + len(val), self._sources.progress)

    def take(self, trainer: Trainer, turn: Turn, stop: Stop) -> Lesson:
        rows = list(self._feed.rows(turn.position, turn.rows, turn.context))
        batches = pair_batches(deal(rows, trainer.recipe.train.micro_tokens), self._reference.logprobs)
        tokens, pairs = turn.rows * turn.context, sum(map(trainer.objective.count, batches))
        return Lesson(batches, turn.position + tokens, tokens, {"pairs": pairs})

    def evaluate(self, trainer: Trainer, step: int, context: int, stop: Stop) -> Evaluation | None:
        settings = trainer.recipe.train
        if not (groups := deal(self._val.sample(context, settings.eval_tokens), settings.micro_tokens)):
            return Evaluation(None, {})
        if step:
            if (found := trainer.measure(partial(reply_logprobs, trainer.model), groups, stop)) is None:
                return None
            numbers, logprobs = found[0], found[1].astype(np.float32)
        else:  # the model is its own reference
            numbers = np.concatenate([pairs_in(rows)[0] for rows in groups])
            logprobs = self._reference.logprobs[numbers]
        margins = trainer.recipe.dpo.beta * (logprobs - self._reference.logprobs[numbers]) @ [1.0, -1.0]
        loss = Ratio(np.logaddexp(0, -margins), np.ones(len(margins), int))
        each = {"val_margin": margins, "val_accuracy": margins > 0, "val_preferred": logprobs[:, 0] > logprobs[:, 1]}
        return Evaluation(loss, {"val_loss": loss.value} | {name: float(own.mean()) for name, own in each.items()})
