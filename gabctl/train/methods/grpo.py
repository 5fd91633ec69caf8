"""`grpo`: sampling a group of replies to each question, and learning from those that beat their group."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from msgspec.structs import replace as changed

from gabctl.data.batches.feed import evenly_spaced, shuffled
from gabctl.data.shards.holdout import held_out_prompts
from gabctl.errors import InputError
from gabctl.infer.answers.matching import check_expected, natural_rule
from gabctl.infer.conversation import require_chat
from gabctl.infer.estimates import Ratio
from gabctl.infer.settings import Settings
from gabctl.model import ModelConfig
from gabctl.train.datasets import named_files, reading_of, with_absolute_files
from gabctl.train.grpo.questions import Entry, Prompted, answered_questions, fingerprint, open_questions, prompted
from gabctl.train.grpo.reports import Reporter, figures, has_no_signal
from gabctl.train.grpo.rewards import Reward, UserReward, advantages, matching
from gabctl.train.grpo.rows import Group, micro_batches
from gabctl.train.grpo.sampling import Sampling
from gabctl.train.methods.base import Data, Evaluation, Lesson, Method, Sources, Stop, Turn
from gabctl.train.objectives import Objective
from gabctl.train.objectives.policy_gradient import PolicyGradient
from gabctl.train.recipe import Recipe, Tables
from gabctl.train.recipe.grpo_table import GrpoSettings
from gabctl.train.step import Trainer

_FEWEST_STEPS, _MOST_STEPS = 60, 500
_EVALUATIONS = 4
_LONGEST_ROW = 2048


class Grpo(Method):
    table, shown, judged, even_steps = "grpo", ("reward", "val_reward"), "reward", False
    defaults: ClassVar[Tables] = {
        "data": {"val_fraction": "auto"},
        "routing": {"capacity_factor": 0, "balance_loss": 0, "z_loss": 0},
        "lora": {"markers": False},
    }

    def __init__(self, recipe: Recipe, sources: Sources) -> None:
        self._sources, self.data = sources, Data(recipe.data)
        self._settings = settings = recipe.grpo
        function = sources.options.get("reward")
        if function and settings.match:
            raise InputError("there is both --match and --reward. Give one of them.")
        if settings.reward and not function:
            raise InputError(f"only the command line may name code to run. Pass --reward, as {settings.reward} was.")
        self._entries, self._train, self._val = list[Entry](), list[Prompted](), list[Prompted]()
        self._reporter = sources.run and Reporter(sources.run.samples, best_reward=None if function else 1.0)
        files, base = named_files(recipe.data), sources.base
        if not files and (recipe.data.path or recipe.data.mix or not sources.dry):
            raise InputError("grpo reads questions from files, not shards. Name them, as in --data questions.jsonl.")
        if files and base and base.weights:
            self._open(recipe, files, function)

    def _open(self, recipe: Recipe, files: Sequence[str], function: str | None) -> None:
        base, notes, settings = self._sources.base, self._sources.notes, self._settings
        if not (base and base.vocabulary):
            raise InputError(f"{recipe.train.start} has no vocabulary. Give it one with `gabctl convert --vocab`.")
        require_chat(base.vocabulary, recipe.train.start, "Start from a chat model.")
        self._vocabulary = base.vocabulary
        reading = replace(reading_of(recipe.data, chat=True), training=True)
        self._entries = entries = list((open_questions if function else answered_questions)(files, reading))
        self._reward: Reward
        if function:
            self._reward = reward = UserReward(function)
            self._settings = changed(settings, reward=f"{reward.name}@{reward.checksum}")
        else:
            expected = [entry.expected.content for entry in entries if entry.expected]
            rule = settings.match or natural_rule(expected)
            check_expected(rule, expected, ", ".join(files))
            self._reward, self._settings = matching(rule), changed(settings, match=rule)
            notes.append((logging.INFO, f"A reply is rewarded if it is right by --match {rule}."))
        fraction = None if recipe.data.val_fraction == "auto" else recipe.data.val_fraction
        self._held = held_out_prompts([entry.wording for entry in entries], fraction)
        self.data = Data(with_absolute_files(recipe.data, files), (fingerprint(entries, self._held),))

    def plan(self, recipe: Recipe, config: ModelConfig, *, by_passes: bool) -> Recipe:
        settings, train = self._settings, recipe.train
        if train.tokens:
            raise InputError("the length of the replies is not known beforehand. Give train.steps or train.epochs.")
        longest = self._prompt(config) if self._entries else min(2 * settings.max_tokens, config.context)
        one_pass = len(self._train) / settings.questions_per_step
        suited = min(max(math.ceil(one_pass), _FEWEST_STEPS), _MOST_STEPS)
        steps = train.steps or math.ceil(train.epochs * one_pass) or suited
        train = changed(
            train,
            steps=steps,
            epochs=0.0,
            context_schedule=((0.0, longest),),
            tokens_per_step=settings.questions_per_step * settings.group_size * longest,  # at most
            eval_every=train.eval_every or min(math.ceil(steps / _EVALUATIONS), _MOST_STEPS),
        )
        return changed(recipe, train=train, grpo=settings)

    def _prompt(self, config: ModelConfig) -> int:
        """Make the questions ready to ask. Returns the most tokens that one may have with its reply."""
        notes, context = self._sources.notes, config.context
        with self._sources.progress("Tokenizing", len(self._entries), "questions") as advance:
            for question in prompted(self._entries, self._vocabulary, context, self._settings, notes):
                (self._val if self._held[question.entry.number - 1] else self._train).append(question)
                advance(1)
        if not self._train:
            raise InputError(f"no question leaves room for a reply in the context of {context:,} tokens. Shorten them.")
        notes.append((logging.INFO, f"{len(self._train):,} questions are trained on, and {len(self._val):,} held out."))
        longest = min(
            max(len(question.ids) for question in self._train + self._val) + self._settings.max_tokens, context
        )
        self._sampling = Sampling(self._vocabulary, config, longest, self._reward)
        self.held_bytes = self._sampling.cache_bytes
        return longest

    def learning_rate(self, recipe: Recipe) -> float:
        """A step of a few rewards is far noisier than one of fine-tuning."""
        return super().learning_rate(recipe) / (5 if recipe.lora.rank else 10)

    def describe(self, recipe: Recipe) -> dict[str, Any]:
        settings = self._settings
        counts = {"questions": len(self._train), "held_out_questions": len(self._val)} if self._train else {}
        return counts | {"questions_per_step": settings.questions_per_step, "group_size": settings.group_size}

    def objective(self, recipe: Recipe) -> Objective:
        return PolicyGradient(self._settings.temperature)

    def take(self, trainer: Trainer, turn: Turn, stop: Stop) -> Lesson | None:
        settings, train, count = self._settings, trainer.recipe.train, len(self._train)
        end = turn.position + settings.questions_per_step
        passes = (divmod(position, count) for position in range(turn.position, end))
        questions = [self._train[shuffled(index, count, train.seed << 32 | epoch)] for epoch, index in passes]
        seed = int(np.random.SeedSequence([train.seed, turn.step]).generate_state(1, np.uint64)[0])
        groups = self._sampling.groups(trainer, questions, settings.group_size, _drawing(settings, seed), stop)
        if groups is None:
            return None
        judged = [
            Group(question.ids.tolist(), [one.ids for one in group], advantages([one.reward for one in group]))
            for question, group in zip(questions, groups, strict=True)
        ]
        if self._reporter:
            self._reporter.keep(turn.step, questions, groups)
            self._reporter.watch(groups, last=turn.step == train.steps)
        tokens = sum(len(sample.ids) for group in groups for sample in group)
        metrics = figures(groups) | {"no_signal": sum(map(has_no_signal, groups)) / len(groups)}
        # A mean over the tokens that were sampled would make a step of short replies a violent one.
        most = len(groups) * settings.group_size * settings.max_tokens
        return Lesson(micro_batches(judged, min(train.micro_tokens, _LONGEST_ROW)), end, tokens, metrics, most)

    def evaluate(self, trainer: Trainer, step: int, context: int, stop: Stop) -> Evaluation | None:
        if not self._val:
            return Evaluation(None, {})
        greedy = replace(_drawing(self._settings, 0), temperature=0)
        most = max(trainer.recipe.train.eval_tokens // greedy.max_tokens, 1)
        questions = [self._val[index] for index in evenly_spaced(len(self._val), most)]
        if (groups := self._sampling.groups(trainer, questions, 1, greedy, stop)) is None:
            return None
        metrics = {f"val_{name}": value for name, value in figures(groups).items()}
        if self._settings.match:
            metrics["val_accuracy"] = metrics["val_reward"]
        return Evaluation(Ratio(-np.array([sample.reward for (sample,) in groups]), np.ones(len(groups))), metrics)


def _drawing(settings: GrpoSettings, seed: int) -> Settings:
    """No token is ruled out, so the replies come from the probabilities that the loss works with."""
    return Settings(
        temperature=settings.temperature, top_k=0, top_p=1, max_tokens=settings.max_tokens, seed=seed, speculate=False
    )
