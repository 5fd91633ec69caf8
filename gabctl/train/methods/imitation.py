"""`pretrain` and `finetune`: learning the next token of text, or of the assistant's replies."""

import logging
from typing import ClassVar

from msgspec.structs import replace

from gabctl.data.batches.feed import Feed
from gabctl.infer.estimates import mix
from gabctl.model import ModelConfig
from gabctl.runs.folder import Kind
from gabctl.train.datasets import open_data, repeats
from gabctl.train.fit_to_memory import fitting_row, light_row
from gabctl.train.methods.base import Data, Evaluation, Lesson, Method, Sources, Stop, Turn
from gabctl.train.objectives import NextToken, Objective
from gabctl.train.objectives.distillation import Distillation
from gabctl.train.recipe import Recipe, defaults
from gabctl.train.step import Trainer
from gabctl.train.teacher import Teacher


class _Imitation(Method):
    kind: ClassVar[Kind]
    teachable = True
    feed: Feed  # only a dry run goes without

    def __init__(self, recipe: Recipe, sources: Sources) -> None:
        base, _, self._notes, run, progress, dry = sources
        self._opened = opened = open_data(self.kind, recipe, base, self._notes, run, progress, optional=dry)
        self.data = Data(recipe.data)
        if opened:
            self.data = Data(opened.settings, opened.fingerprints, opened.vocabulary, opened.key)
            self.tokens = opened.tokens
        self._teacher = None
        if name := recipe.train.teacher:
            self._teacher = Teacher(name, self.data.vocabulary or (base.vocabulary if base else None), dry=dry)
            self.data, self.held_bytes = self.data._replace(teacher=self._teacher.fingerprint), self._teacher.bytes
            self.shown = *self.shown, "teacher_kl"

    def plan(self, recipe: Recipe, config: ModelConfig, *, by_passes: bool) -> Recipe:
        settings, context, opened, notes = recipe.train, recipe.model.context, self._opened, self._notes
        if opened and self.tunes:
            settings = defaults.with_conversation_rows(settings, opened.profiles, context, light_row(config))
        row = defaults.text_row(recipe, self.tokens)
        row = fitting_row(config, row) if settings.start else row  # a new model must learn its whole context
        settings = defaults.with_contexts(settings, context, row, packed=self.tunes)
        if opened:
            self.feed, settings = opened.feed(settings, context, notes)
            self.tokens = self.feed.tokens
        elif by_passes or not settings.tokens_per_step:
            notes.append((logging.INFO, f"Without the data, these figures assume {self.tokens:,} tokens of it."))
        settings, held_out = defaults.with_steps(settings, self.tokens, notes, tunes=self.tunes), 0
        if opened:
            held_out = sum(min(dataset.val.tokens, settings.eval_tokens) for dataset in self.feed.datasets)
            notes += repeats(self.feed, settings, intended=by_passes)
        settings = self._teacher.settled(settings, replies=self.tunes) if self._teacher else settings
        return replace(recipe, train=defaults.with_eval_every(settings, held_out))

    def objective(self, recipe: Recipe) -> Objective:
        return Distillation(recipe, self._teacher.load()) if self._teacher else NextToken(recipe)

    def take(self, trainer: Trainer, turn: Turn, stop: Stop) -> Lesson:
        batches, position = self.feed.take(turn.position, turn.rows, turn.context, trainer.recipe.train.micro_tokens)
        taught = trainer.objective.taught if isinstance(trainer.objective, Distillation) else None
        return Lesson(batches, position, turn.rows * turn.context, complete=taught)

    def evaluate(self, trainer: Trainer, step: int, context: int, stop: Stop) -> Evaluation | None:
        settings, losses, shares = trainer.recipe.train, {}, []
        for dataset in self.feed.datasets:
            if batches := dataset.held_out(context, settings.eval_tokens, settings.micro_tokens):
                if (loss := trainer.score(batches, stop=stop)) is None:
                    return None
                losses[dataset.name] = loss
                shares.append(float(dataset.share))
        if not losses:
            return Evaluation(None, {})
        each = {"val_losses": {name: loss.value for name, loss in losses.items()}}
        loss = mix(list(losses.values()), shares)
        return Evaluation(loss, {"val_loss": loss.value} | (each if len(self.feed.datasets) > 1 else {}))


class Pretraining(_Imitation):
    kind, tunes = "pretrain", False


class FineTuning(_Imitation):
    kind = "finetune"
