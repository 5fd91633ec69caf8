"""The chat's slash commands."""

import shlex
from collections.abc import Callable
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gabctl.cli import output
from gabctl.cli.chat.repl import Repl
from gabctl.cli.options.sampling import FLAGS
from gabctl.errors import InputError
from gabctl.files import check_output
from gabctl.infer.saved import load_chat, save_chat
from gabctl.infer.settings import SettingError
from gabctl.tokenizer import Message

KEYS = {
    "Enter": "Send",
    "Alt-Enter, \\ Enter": "Add a line",
    '"""': "Open or close a block of lines",
    "Up, Ctrl-R": "Recall or search what you typed before",
    "Ctrl-C": "Stop a reply, or clear the line",
    "Ctrl-D": "Leave",
    "//": "Start a message with a slash",
}


class Command(NamedTuple):
    argument: str
    help: str
    run: Callable[[Repl, str], str | None]  # returns a question, if there is one to ask next


def _tell(text: str) -> None:
    output.console(stderr=True).print(output.inert(text))


def _table(rows: dict[str, Any]) -> None:
    width = max(map(len, rows))
    _tell("\n".join(f"  {name:<{width}}  {value}" for name, value in rows.items()))


def _think(repl: Repl, argument: str) -> None:
    choices = {"": not repl.think, "on": True, "off": False}
    if argument.lower() not in choices:
        raise InputError(f"/think takes on or off, not {argument}.")
    repl.set_think(choices[argument.lower()])
    _tell(f"Thinking is {'on' if repl.think else 'off'}.")


def _system_text(repl: Repl) -> str:
    return "\n\n".join(message.content for message in repl.conversation.system)


def _system(repl: Repl, argument: str) -> None:
    if argument:
        text = "" if argument.lower() in ("none", "off", '""') else argument
        repl.conversation.system = [Message("system", text)] if text else []
    _tell(f"The system message is: {text}" if (text := _system_text(repl)) else "There is no system message.")


def _set(name: str, field: str, repl: Repl, argument: str) -> None:
    if argument:
        kind = FLAGS[field].kind
        try:
            repl.settings = replace(repl.settings, **{field: kind(argument)})
        except ValueError:
            raise InputError(f"/{name} takes a {'whole ' * (kind is int)}number, not {argument}.") from None
        except SettingError as error:
            raise InputError(f"/{name} {error.problem}") from None
    _tell(f"{name} is {getattr(repl.settings, field)}.")


def _settings(repl: Repl, _: str) -> None:
    settings = repl.settings
    _table(
        {
            "model": repl.name,
            "system": _system_text(repl) or "none",
            "think": "as the model's template has it" if repl.think is None else "on" if repl.think else "off",
            "think budget": "3/4 of the limit" if settings.think_budget is None else settings.think_budget,
            **{name: getattr(settings, field) for name, field in _NUMBERS.items()},
            "stop": ", ".join(map(repr, settings.stop)) or "none",
            "seed": "random" if settings.seed is None else settings.seed,
        }
    )


def _retry(repl: Repl, _: str) -> str:
    if (question := repl.conversation.undo()) is None:
        raise InputError("there is nothing to retry yet.")
    return question


def _undo(repl: Repl, _: str) -> None:
    if repl.conversation.undo() is None:
        raise InputError("there is nothing to undo.")
    _tell("Took back the last exchange.")


def _reset(repl: Repl, _: str) -> None:
    repl.conversation.turns.clear()
    _tell("Started a new chat.")


def _path(text: str, usage: str) -> Path:
    """A path as typed, or as a terminal quotes a file that is dropped on it."""
    try:
        words = shlex.split(text)
        if words and (path := Path(words[0] if len(words) == 1 else text).expanduser()).name and not path.is_dir():
            return path
    except ValueError, RuntimeError:
        return Path(text)
    raise InputError(f"name a file, as in: {usage}")


def _save(repl: Repl, argument: str) -> None:
    name = argument.removeprefix("--force ").removesuffix(" --force")
    path = _path(name.strip(), "/save chat.jsonl")
    if not repl.conversation.turns:
        raise InputError("there is nothing to save yet.")
    path = path if path.suffix else Path(f"{path}.jsonl")
    check_output(path, force=name != argument, inputs=[repl.model.path])
    save_chat(path, repl.conversation)
    _tell(f"Saved {len(repl.conversation.turns)} messages to {path}.")


def _load(repl: Repl, argument: str) -> None:
    path = _path(argument, "/load chat.jsonl")
    path = path if path.suffix or path.exists() else Path(f"{path}.jsonl")
    loaded = load_chat(path, repl.model.vocabulary, repl.engine.context)
    repl.conversation = loaded
    for turn in loaded.turns[-2:]:
        _tell("> " * (turn.role == "user") + turn.content)
    _tell(f"Loaded {len(loaded.turns)} messages from {path}.")


def _help(_repl: Repl, _: str) -> None:
    commands = {f"/{name} {command.argument}": command.help for name, command in COMMANDS.items()}
    _table(commands | {"": ""} | KEYS)


def _quit(_repl: Repl, _: str) -> None:
    raise EOFError


_NUMBERS = {name.replace("_", "-"): name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
_NUMBERS["limit"] = "max_tokens"

COMMANDS = {
    "system": Command("[TEXT|none]", "Set the system message, remove it, or show it", _system),
    "think": Command("[on|off]", "Think before answering, or stop doing so", _think),
    **{
        name: Command("[N]", FLAGS[field].help.partition(". Default")[0].rstrip("."), partial(_set, name, field))
        for name, field in _NUMBERS.items()
    },
    "settings": Command("", "Show the settings", _settings),
    "retry": Command("", "Answer the last message again", _retry),
    "undo": Command("", "Take back the last exchange", _undo),
    "reset": Command("", "Start a new chat", _reset),
    "save": Command("FILE", "Save the chat, for /load or for shard --chat", _save),
    "load": Command("FILE", "Go on from a saved chat", _load),
    "help": Command("", "Show this", _help),
    "quit": Command("", "Leave", _quit),
}
_ALIASES = {"exit": "quit", "bye": "quit", "clear": "reset", "?": "help"}


def run_command(repl: Repl, line: str) -> str | None:
    """Run a line that starts with a slash. The start of a name will do, if only one command has it."""
    name, _, argument = line.removeprefix("/").partition(" ")
    matches = [full for full in COMMANDS if full.startswith(_ALIASES.get(name, name.lower()))]
    if name and len(matches) > 1:
        raise InputError(f"/{name} could be {' or '.join(f'/{full}' for full in matches)}. Type more of it.")
    if len(matches) != 1:
        hint = "".join(f" Did you mean /{near}?" for near in get_close_matches(name, COMMANDS, 1))
        raise InputError(f"there is no command /{name}.{hint} /help lists them; // starts a message with a slash.")
    command = COMMANDS[matches[0]]
    if argument.strip() and not command.argument:
        raise InputError(f"/{name} takes nothing after it.")
    return command.run(repl, argument.strip())
