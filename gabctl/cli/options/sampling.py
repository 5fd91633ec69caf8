"""The flags that say how replies are sampled, shared by `chat`, `generate` and `serve`."""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Annotated, Any, NamedTuple

import typer

from gabctl.cli.options.groups import Command, flag_group
from gabctl.errors import InputError
from gabctl.infer.settings import DEFAULTS, SettingError, Settings


class Flag(NamedTuple):
    kind: Any
    metavar: str
    help: str


FLAGS = {  # by field of `Settings`
    "think_budget": Flag(int, "N", "Close a trace after N tokens. Default: three quarters of the reply's limit."),
    "max_tokens": Flag(
        int,
        "N",
        "The most tokens in a reply, trace included. Default: 256, or 1,024 for an answer in a context above 2,048.",
    ),
    "temperature": Flag(float, "X", "Higher is more varied; 0 is greedy."),
    "top_k": Flag(int, "N", "Keep this many of the likeliest tokens; 0 keeps all."),
    "top_p": Flag(float, "X", "Keep the likeliest tokens up to this total probability."),
    "min_p": Flag(float, "X", "Drop tokens below this fraction of the likeliest one's probability."),
    "repetition_penalty": Flag(float, "X", "Above 1, discourages the latest 64 tokens. Try 1.1."),
    "stop": Flag(list[str], "TEXT", "End before this text. May be repeated."),
    "seed": Flag(int, "N", "The same seed gives the same text."),
    "speculate": Flag(bool, "", "Guess ahead from the text so far, which speeds up copying. Default: on."),
}

ThinkFlag = Annotated[
    bool | None, typer.Option(help="Think in a trace before answering. Default: as the model's template has it.")
]
SystemOption = Annotated[str, typer.Option(metavar="TEXT", help="A system message.")]
ParallelOption = Annotated[int, typer.Option("--parallel", min=1, max=256, help="Replies generated together.")]


def _parameter(name: str) -> Parameter:
    kind, metavar, text = FLAGS[name]
    if "Default:" not in text and (default := getattr(DEFAULTS, name)) not in (None, ()):
        text += f" Default: the model's own, or {default:g}."
    option = typer.Option(metavar=metavar or None, help=text, min=1 if name == "max_tokens" else None)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option])


def sampling_flags(*, without: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Give a command the flags. Its parameter `sampling` receives those that were set, by field of `Settings`."""

    def chosen(**flags: Any) -> dict[str, Any]:
        given = {name: value for name, value in flags.items() if value is not None}
        try:
            Settings(**given)  # a mistake shows before the model loads
        except SettingError as error:
            raise InputError(f"--{error.name.replace('_', '-')} {error.problem}") from None
        return given

    chosen.__signature__ = Signature([_parameter(name) for name in FLAGS if name not in without])  # type: ignore[attr-defined]
    return flag_group("sampling", chosen)
