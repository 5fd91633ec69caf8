"""A group of flags that reaches a command as one value."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Command = Callable[..., None]


def flag_group(name: str, build: Callable[..., Any]) -> Callable[[Command], Command]:
    """A decorator that shows Typer the parameters of `build` in place of the command's parameter `name`.

    The command receives what `build` returns for them.
    """
    flags = inspect.signature(build).parameters

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            value = build(**{flag: arguments.pop(flag) for flag in flags})
            command(**arguments, **{name: value})

        shown = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for own in inspect.signature(command).parameters.values()
            for parameter in (flags.values() if own.name == name else [own])
        ]
        run.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in shown}
        return run

    return decorate
