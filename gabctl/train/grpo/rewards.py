"""What a reply is worth: by a rule of `eval --answers`, or by the user's function."""

import copy
import math
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from typing import SupportsFloat

import numpy as np
from xxhash import xxh32_hexdigest

from gabctl.errors import InputError
from gabctl.infer.answers.matching import Match, matches
from gabctl.infer.reply import Reply
from gabctl.train.grpo.questions import Entry

type Reward = Callable[[Reply, Entry], float]

_LEAST_SPREAD = 1e-4  # added to the standard deviation, as TRL does


class ReplyText(str):
    """What the user's function is given: the answer, with any trace beside it."""

    thinking: str | None = None


def matching(rule: Match) -> Reward:
    return lambda reply, entry: float(bool(entry.expected and matches(rule, reply.text, entry.expected.content)))


class UserReward:
    """`FILE.py:FUNCTION`. The file is run at once, and may import its neighbours as a script may."""

    def __init__(self, name: str) -> None:
        file, _, function = name.rpartition(":")
        if not file or not function.isidentifier():
            raise InputError(f"--reward {name}: write FILE.py:FUNCTION, as in --reward rewards.py:score.")
        self._path, self.name = Path(file).absolute(), f"{Path(file).name}:{function}"
        if not self._path.is_file():
            raise InputError(f"--reward {name}: there is no file {file}. Check its path.")
        loader = SourceFileLoader("gabctl_reward", str(self._path))
        source, module = self._path.read_bytes(), module_from_spec(ModuleSpec(loader.name, loader))
        self.checksum = xxh32_hexdigest(source)
        module.__file__, sys.modules[module.__name__] = str(self._path), module
        sys.path.append(str(self._path.parent))
        try:
            with redirect_stdout(sys.stderr):
                exec(loader.source_to_code(source, self._path), vars(module))  # never from stale bytecode
        except (Exception, SystemExit) as error:
            raise InputError(f"{file} could not be loaded: {self._described(error)}. Mend it.") from None
        if not callable(vars(module).get(function)):
            raise InputError(
                f"{file} has no function {function}. Add `def {function}(reply, record)`, or name another."
            )
        self._function = vars(module)[function]

    def _described(self, error: BaseException) -> str:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(self._path)
        ]
        return f"{type(error).__name__}: {error}" + "".join(f", at line {line}" for line in lines[-1:])

    def __call__(self, reply: Reply, entry: Entry) -> float:
        text = ReplyText(reply.text)
        text.thinking = reply.thinking
        try:
            with redirect_stdout(sys.stderr):
                value = self._function(text, copy.deepcopy(entry.record))
            if isinstance(value, SupportsFloat) and math.isfinite(value):
                return float(value)
            fault = f"returned {value!r:.60}, not a finite number,"
        except (Exception, SystemExit) as error:
            fault = f"raised {self._described(error)},"
        raise InputError(
            f"{self.name} {fault} for {entry.place} and the reply {reply.text[:200]!r}.\n"
            "Mend the function, and run the same command to go on."
        )


def group_rewards(replies: Sequence[Reply], entry: Entry, reward: Reward) -> list[float]:
    """A reply that was cut off gets the group's lowest reward, and never more than 0."""
    rewards = [reward(reply, entry) for reply in replies]
    return [own if reply.finish == "stop" else min(0.0, *rewards) for reply, own in zip(replies, rewards, strict=True)]


def advantages(rewards: Sequence[float]) -> list[float]:
    """How much better each reply is than its group, in standard deviations. Equal rewards give exactly 0."""
    above_first = np.subtract(rewards, rewards[0])
    return ((above_first - above_first.mean()) / (above_first.std(ddof=1) + _LEAST_SPREAD)).tolist()
