"""`gabctl chat`"""

import sys
from typing import Annotated, Any

import typer

from gabctl.cli.chat.tuning import check_chats
from gabctl.cli.options import DeviceOption, DtypeOption, JsonFlag, ModelOption, QuietFlag, ThreadsOption
from gabctl.cli.options.constraints import constraint_flags
from gabctl.cli.options.model import open_model
from gabctl.cli.options.sampling import SystemOption, ThinkFlag, sampling_flags
from gabctl.errors import InputError
from gabctl.infer.settings import settings_for
lazy from gabctl import ops
lazy from gabctl.cli.chat.repl import Repl
lazy from gabctl.cli.chat.terminal import converse
lazy from gabctl.infer.conversation import TooLongError
lazy from gabctl.infer.prompts import text_lines

EXAMPLES = {"chat": 'gabctl chat -m runs/chat --think\necho "What is 3 plus 4?" | gabctl chat -m runs/chat --json'}


@constraint_flags
@sampling_flags()
def chat(
    *,
    model: ModelOption = None,
    think: ThinkFlag = None,
    system: SystemOption = "",
    sampling: dict[str, Any],
    constraint: dict[str, Any],
    history: Annotated[bool, typer.Option(help="Remember what you type, for the Up key in later chats.")] = True,
    dtype: DtypeOption = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: JsonFlag = False,
    quiet: QuietFlag = False,
) -> None:
    """Chat with a model. Type /help for the commands.

    From a pipe, each line is one turn of one conversation, and stdout holds only the answers.
    """
    ops.use_device(device)
    loaded = open_model(model, dtype)
    name = model or str(loaded.path)
    check_chats(loaded, name)
    interactive = sys.stdin.isatty()
    repl = Repl(
        loaded,
        name,
        settings_for(loaded, sampling | constraint, chat=True),
        system,
        think=think,
        as_json=as_json,
        traces=interactive or not quiet,
    )
    if interactive:
        converse(repl, history=history)
        return
    for number, line in text_lines(sys.stdin.buffer, "stdin"):
        try:
            repl.answer(line)
        except TooLongError as error:
            raise InputError(f"stdin, line {number}: {error}") from None
