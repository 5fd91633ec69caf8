"""The chat on a terminal: editing a message, and what surrounds a reply."""

import math
import os
import signal
from collections.abc import Iterator
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.output.vt100 import Vt100_Output

from gabctl.cli import output
from gabctl.cli.chat.repl import Exchange, Repl
from gabctl.cli.chat.slash_commands import COMMANDS, run_command
from gabctl.errors import FileChangedError, InputError, explained

_FENCE = '"""'


class _SlashCompleter(Completer):
    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        name, space, argument = document.text_before_cursor.partition(" ")
        if name.startswith("/") and not space:
            for other, command in COMMANDS.items():
                if f"/{other}".startswith(name):
                    yield Completion(f"/{other}", -len(name), display_meta=command.help)
        elif name in ("/save", "/load") and complete_event.completion_requested:
            yield from PathCompleter(expanduser=True).get_completions(Document(argument), complete_event)


def _history() -> History:
    """Kept where only its owner can read it, or for this chat alone if that place cannot be written."""
    try:
        path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "gabctl", "history")
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
    except OSError, RuntimeError:
        return InMemoryHistory()
    return FileHistory(path)


def _editor(history: bool) -> PromptSession[str]:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send_or_continue(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.text.startswith(_FENCE) and not buffer.text[3:].rstrip().endswith(_FENCE):
            buffer.insert_text("\n")
        elif buffer.text.endswith("\\"):
            buffer.document = Document(buffer.text[:-1] + "\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def add_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    screen = create_output(always_prefer_tty=True)
    if isinstance(screen, Vt100_Output):
        screen.enable_cpr = False  # nothing here needs the cursor's row, and a terminal may never answer
    editor: PromptSession[str] = PromptSession(
        [("bold fg:ansicyan", "> ")],
        prompt_continuation=[("fg:ansibrightblack", ". ")],
        multiline=True,
        history=_history() if history else InMemoryHistory(),
        completer=_SlashCompleter(),
        complete_while_typing=Condition(lambda: editor.default_buffer.text.startswith("/")),
        key_bindings=keys,
        output=screen,
    )
    return editor


def _status(exchange: Exchange, context: int) -> str:
    reply, rate = exchange
    cut = "reached /limit" if reply.limit == reply.settings.max_tokens else "filled the context"
    parts = [
        {"cancelled": "stopped", "length": cut}.get(reply.finish or ""),
        f"{len(reply.tokens):,} token{'s' * (len(reply.tokens) != 1)}",
        None if math.isnan(rate) else f"{rate:,.0f} tokens/s",
        f"context {len(reply.prompt) + len(reply.tokens):,}/{context:,}",
    ]
    return " · ".join(filter(None, parts))


def _question(repl: Repl, typed: str) -> str | None:
    """What to ask the model for this input, after running it if it is a command."""
    text = typed.strip()
    if text.startswith(_FENCE) and text[3:].endswith(_FENCE):
        return text[3:-3].strip("\n")
    if text.startswith("/system ") or (text.startswith("/") and "\n" not in text):
        return text[1:] if text.startswith("//") else run_command(repl, text)
    return typed.strip("\n") if text else None


def _read(editor: PromptSession[str]) -> str:
    try:
        return editor.prompt(handle_sigint=False)
    except KeyboardInterrupt:
        if not editor.default_buffer.text:
            output.say("Ctrl-D or /quit leaves.", "dim")
        return ""


def converse(repl: Repl, *, history: bool) -> None:
    """Chat until the user leaves."""
    repl.engine.warm_up()
    editor = _editor(history)
    output.say(f"Chatting with {repl.name}. /help lists the commands; Ctrl-D leaves.\n", "dim")
    # Raised inside a step, Ctrl-C would leave the cache half written, so it is only noted.
    interrupts: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    failure = None
    while True:
        turns = list(repl.conversation.turns)
        try:
            if question := _question(repl, _read(editor)):
                interrupts.clear()
                exchange = repl.answer(question, lambda: bool(interrupts))
                output.say(_status(exchange, repl.engine.context), "dim")
        except EOFError:
            break
        except FileChangedError as error:
            repl.conversation.turns, failure = turns, error
            output.error(f"{error}\nThis chat cannot go on. /save FILE keeps it, for /load in the next one.")
        except InputError as error:
            repl.conversation.turns = turns  # a refused message or /retry changes nothing
            output.error(str(error))
        except BrokenPipeError:
            raise
        except OSError as error:
            output.error(str(explained(error)))
        output.say("")
    if failure:
        raise failure
