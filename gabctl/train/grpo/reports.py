"""What the user learns of the replies: their figures, some of them to read, and a word when they teach nothing."""

import logging
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from gabctl.runs.metrics import MetricsLog
from gabctl.train.grpo.questions import Prompted
from gabctl.train.grpo.sampling import Sample

log = logging.getLogger(__name__)

_WATCHED_GROUPS, _NEARLY_ALL = 60, 0.95


def has_no_signal(group: Sequence[Sample]) -> bool:
    return len({sample.reward for sample in group}) == 1


def figures(groups: Sequence[Sequence[Sample]]) -> dict[str, float]:
    means = np.mean([(sample.reward, len(sample.ids), sample.cut_off) for group in groups for sample in group], axis=0)
    return dict(zip(("reward", "reply_tokens", "cut_off"), means.tolist(), strict=True))


class Reporter:
    def __init__(self, path: Path, *, best_reward: float | None) -> None:
        self._path, self._best_reward = path, best_reward
        self._recent: deque[Sequence[Sample]] | None = deque(maxlen=_WATCHED_GROUPS)  # None once the user is told

    def keep(self, step: int, questions: Sequence[Prompted], groups: Sequence[Sequence[Sample]]) -> None:
        """One group of each step, with unequal rewards if any has them. A step that is taken again replaces its own."""
        question, group = min(zip(questions, groups, strict=True), key=lambda pair: has_no_signal(pair[1]))
        asked = {"step": step, "question": question.entry.text}
        asked |= {"expected": expected.content} if (expected := question.entry.expected) else {}
        lines = [
            asked | ({"thinking": trace} if trace else {}) | {"reply": text, "reward": reward, "cut_off": cut_off}
            for _, text, trace, cut_off, reward in group
        ]
        with self._path.open("ab") as file:
            file.truncate(MetricsLog(self._path).end_before(step))
            file.write(msgspec.json.Encoder().encode_lines(lines))

    def watch(self, groups: Sequence[Sequence[Sample]], *, last: bool) -> None:
        """Say, once, why nearly nothing is being learnt."""
        if (recent := self._recent) is None:
            return
        recent += groups
        idle = sum(map(has_no_signal, recent))
        if idle < _NEARLY_ALL * len(recent) or not (last or len(recent) == recent.maxlen):
            return
        self._recent, means = None, figures(recent)
        found = f"{idle} of the last {len(recent)} groups had equal rewards, {means['reward']:.3g} on average"
        if self._best_reward and means["reward"] >= _NEARLY_ALL * self._best_reward:
            log.info(f"{found}, so there is little left to learn from these questions.")
            return
        advice = "Fine-tune on some good replies first, vary the questions, or reward replies that are partly good"
        if means["cut_off"] > 0.5:
            advice = "Most replies are cut off, so raise grpo.max_tokens"
        log.warning(f"{found}, and taught nothing. {advice}. Some replies are in {self._path}.")
