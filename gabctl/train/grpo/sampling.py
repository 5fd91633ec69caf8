"""Replies of the model that is being trained, with their rewards. The workers share the questions."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from gabctl import ops
from gabctl.errors import InputError
from gabctl.infer.engine import Engine
from gabctl.infer.reply import Reply
from gabctl.infer.settings import Settings
from gabctl.model import ModelConfig
from gabctl.tokenizer import Vocabulary
from gabctl.train.grpo.questions import Prompted
from gabctl.train.grpo.rewards import Reward, group_rewards
from gabctl.train.step import Trainer

_MOST_SLOTS = 64
_CACHE_BYTES = 2_000_000_000


class Sample(NamedTuple):
    ids: list[int]  # with the one that ended it
    text: str
    thinking: str | None
    cut_off: bool
    reward: float


def _sample(reply: Reply, reward: float) -> Sample:
    ending = [] if reply.end_token is None else [reply.end_token]
    return Sample(reply.tokens + ending, reply.text, reply.thinking, not ending, reward)


class _Unaided(Reply):
    """Its trace is never closed for it, so every token is the model's own draw."""

    @property
    def forced(self) -> None:
        return None


class Sampling:
    def __init__(self, vocabulary: Vocabulary, config: ModelConfig, longest: int, reward: Reward) -> None:
        """No question has more than `longest` tokens with its reply."""
        self._vocabulary, self._context, self._reward = vocabulary, config.context, reward
        # A GPU rounds a cache's length up, and holds it twice while replies join or leave.
        positions = 2 * (longest + -longest % 256) if ops.current_device() == "gpu" else longest
        each = 4 * config.layers * config.kv_heads * config.head_dim * positions
        self._slots = min(max(_CACHE_BYTES // each, 1), _MOST_SLOTS)
        self.cache_bytes = self._slots * each

    def groups(
        self, trainer: Trainer, questions: Sequence[Prompted], size: int, settings: Settings, stop: Callable[[], bool]
    ) -> list[list[Sample]] | None:
        """`size` replies to each question. None if a stop on any worker cut it short."""
        # A new engine has no cached prefix and no recorded step from earlier weights.
        engine, mine = Engine(trainer.model, self._vocabulary, self._slots), {}
        for index in trainer.team.share(len(questions), stop):
            mine[index] = self._replies(questions[index], range(index * size, (index + 1) * size), settings)
            engine.start(*mine[index])
        while engine.busy and not stop():
            engine.step()
        own = {} if engine.busy else {index: self._judged(mine[index], questions[index]) for index in mine}
        if (groups := trainer.team.collect(own, len(questions), f"sampling {size}")) is None:
            return None
        if fault := next((group for group in groups if isinstance(group, str)), None):
            raise InputError(fault)
        return msgspec.convert(groups, list[list[Sample]])

    def _replies(self, question: Prompted, variants: range, settings: Settings) -> list[Reply]:
        ids, think = question.ids.tolist(), question.think
        room = self._context - len(ids)
        return [
            _Unaided(self._vocabulary, ids, settings, room=room, chat=True, think=think, variant=n) for n in variants
        ]

    def _judged(self, replies: list[Reply], question: Prompted) -> list[Sample] | str:
        """A fault of the reward comes back as its message, so that every worker stops at the same place."""
        try:
            rewards = group_rewards(replies, question.entry, self._reward)
        except InputError as error:
            return str(error)
        return list(map(_sample, replies, rewards, strict=True))
