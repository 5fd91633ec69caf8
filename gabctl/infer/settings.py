"""How a reply is sampled and where it ends. `chat`, `generate` and `serve` share these."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gabctl.errors import InputError
lazy from gabctl.formats import LoadedModel
lazy from gabctl.infer.constraints import Constraint

PARALLEL = 16  # replies that run together, unless the user says otherwise
ROOMY_REPLY = 1024  # tokens: models with a long context are tuned to write longer answers than Gab
MOST_STOPS = 64
LONGEST_STOP = 1000

type OptionalConstraint = Constraint | None  # a dataclass reads its annotations, which would load llguidance

RANGES = {
    "temperature": (0, 100),
    "top_k": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "max_tokens": (0, math.inf),
    "think_budget": (0, math.inf),
}


class SettingError(InputError):
    """A setting is out of range. Each front end spells its `name` in its own way."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name} {problem}")
        self.name, self.problem = name, problem


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The defaults are those of Gab's own chat program."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 50  # 0 is off
    top_p: float = 0.9
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    max_tokens: int = 256  # a trace counts
    think_budget: int | None = None
    stop: Sequence[str] = ()
    seed: int | None = None  # -1 is random too, as in llama.cpp
    speculate: bool = True
    constraint: OptionalConstraint = None  # on the answer, after any trace

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", (self.stop,))
        if self.seed == -1:
            object.__setattr__(self, "seed", None)
        for name, (least, most) in RANGES.items():
            value = getattr(self, name)
            if value is not None and not least <= value <= most:
                bounds = f"at least {least}" if most == math.inf else f"between {least} and {most}"
                raise SettingError(name, f"must be {bounds}, not {value}.")
        if len(self.stop) > MOST_STOPS or not all(0 < len(stop) <= LONGEST_STOP for stop in self.stop):
            raise SettingError("stop", f"takes up to {MOST_STOPS} strings of 1 to {LONGEST_STOP:,} characters each.")
        if not all(-100 <= bias <= 100 for bias in self.logit_bias.values()):
            raise SettingError("logit_bias", "takes values between -100 and 100.")

    def thinks(self, think: bool | None) -> bool | None:
        """Whether to think, given what was asked for. A budget of 0 turns thinking off."""
        return False if self.think_budget == 0 else think


DEFAULTS = Settings()


def settings_for(model: LoadedModel, chosen: Mapping[str, Any], *, chat: bool = False) -> Settings:
    """What the user chose, then the model's own defaults, then those of `Settings`.

    A `schema` or `choices` among the chosen become the constraint.
    """
    roomy = {"max_tokens": ROOMY_REPLY} if chat and model.config.context > 2 * ROOMY_REPLY else {}
    given = {**roomy, **model.sampling, **chosen}
    schema, choices = given.pop("schema", None), given.pop("choices", None)
    if schema is not None and choices is not None:
        raise InputError("there is both a schema and choices. Give one of them.")
    if given.get("stop") and (schema is not None or choices is not None):
        raise InputError("a stop string could cut short an answer that has a schema or choices. Leave it out.")
    if schema is not None:
        given["constraint"] = Constraint.json(model.vocabulary, schema)
    if choices is not None:
        given["constraint"] = Constraint.choices(model.vocabulary, choices)
    return Settings(**given)
