"""The flags that say how replies are sampled, shared by `chat`, `generate` and `serve`."""

from typing import Annotated, Any

import typer

from gabctl.errors import InputError
from gabctl.infer.settings import SettingError, Settings

TemperatureOption = Annotated[float, typer.Option("--temperature", help="Higher is more varied; 0 is greedy.")]
TopKOption = Annotated[int, typer.Option("--top-k", help="Keep this many of the likeliest tokens; 0 keeps all.")]
TopPOption = Annotated[float, typer.Option("--top-p", help="Keep the likeliest tokens up to this total probability.")]
MinPOption = Annotated[
    float, typer.Option("--min-p", help="Drop tokens below this fraction of the likeliest one's probability.")
]
RepetitionOption = Annotated[
    float, typer.Option("--repetition-penalty", help="Above 1, discourages the latest 64 tokens. Try 1.1.")
]
MaxTokensOption = Annotated[
    int, typer.Option("--max-tokens", min=1, help="The most tokens in a reply, trace included.")
]
StopOption = Annotated[
    list[str] | None, typer.Option("--stop", metavar="TEXT", help="End before this text. May be repeated.")
]
SeedOption = Annotated[int | None, typer.Option("--seed", help="The same seed gives the same text.")]
ThinkFlag = Annotated[bool, typer.Option("--think", help="Think in a trace before answering.")]
ThinkBudgetOption = Annotated[
    int | None,
    typer.Option(
        "--think-budget",
        metavar="N",
        help="Close a trace after N tokens. Default: three quarters of the reply's limit.",
    ),
]
ParallelOption = Annotated[int, typer.Option("--parallel", min=1, max=256, help="Replies generated together.")]
PARALLEL = 16


def settings_from_flags(stop: list[str] | None = None, **flags: Any) -> Settings:
    try:
        return Settings(stop=tuple(stop or ()), **flags)
    except SettingError as error:
        raise InputError(f"--{error.name.replace('_', '-')} {error.problem}") from None
