"""`gabctl chat`"""

import sys
from typing import Annotated

import typer

from gabctl.cli.options import DeviceOption, DtypeOption, JsonFlag, ModelOption, QuietFlag, ThreadsOption, sampling
from gabctl.cli.options.model import open_model
from gabctl.errors import InputError
from gabctl.infer.settings import DEFAULTS

EXAMPLES = {"chat": 'gabctl chat -m runs/chat --think\necho "What is 3 plus 4?" | gabctl chat -m runs/chat --json'}


def chat(
    model: ModelOption = None,
    think: sampling.ThinkFlag = False,
    think_budget: sampling.ThinkBudgetOption = None,
    system: Annotated[str, typer.Option(metavar="TEXT", help="A system message, which opens the first turn.")] = "",
    max_tokens: sampling.MaxTokensOption = DEFAULTS.max_tokens,
    temperature: sampling.TemperatureOption = DEFAULTS.temperature,
    top_k: sampling.TopKOption = DEFAULTS.top_k,
    top_p: sampling.TopPOption = DEFAULTS.top_p,
    min_p: sampling.MinPOption = DEFAULTS.min_p,
    repetition_penalty: sampling.RepetitionOption = DEFAULTS.repetition_penalty,
    stop: sampling.StopOption = None,
    seed: sampling.SeedOption = None,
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
    from gabctl import ops
    from gabctl.cli.chat.turns import Chat
    from gabctl.infer.conversation import TooLongError, require_chat
    from gabctl.infer.prompts import text_lines

    settings = sampling.settings_from_flags(
        max_tokens=max_tokens,
        think_budget=think_budget,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        stop=stop,
        seed=seed,
    )
    ops.use_device(device)
    loaded = open_model(model, dtype)
    require_chat(loaded.vocabulary, loaded.path, f"Continue a text with: gabctl generate -m {loaded.path} PROMPT")
    interactive = sys.stdin.isatty()
    opened = Chat(loaded, settings, system, think=think, as_json=as_json, traces=interactive or not quiet)
    if interactive:
        from gabctl.cli.chat.terminal import converse

        converse(opened, history=history)
        return
    for number, line in text_lines(sys.stdin.buffer, "stdin"):
        try:
            opened.answer(line)
        except TooLongError as error:
            raise InputError(f"stdin, line {number}: {error}") from None
